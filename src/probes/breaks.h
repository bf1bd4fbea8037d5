/* What the two halves of break probes share. */
#pragma once

#include "probes/engine.h"

struct breakpoint {
	uint16_t id;
	remote_addr displaced;
};

struct breaks {
	GHashTable *breakpoints; /* by address */
	GHashTable *threads;     /* by tid */
	GArray *free_lanes;
	uint32_t lane_count;
	GQueue waiting;
	GPtrArray *lent;
	remote_addr return_trap;
	bool loader_ran; /* or probes have been added */
	bool leaving;
	struct waiting_call exec; /* of a thread that is held for the client; else its id is 0 */
	GError *failure;
};

bool breaks_start(struct probes *probes, GError **error);
const char *breaks_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			struct arch_entry_plan *plan);
bool breaks_place(struct probes *probes, GPtrArray *placements, GError **error);
