/* What a scan for leaks has read. For this folder alone. */
#pragma once

#include "heap/graph.h"
#include "heap/leaks.h"

enum fate { FATE_LOST, FATE_REACHED, FATE_SUPPRESSED, FATE_INDIRECT };

struct root {
	remote_addr at;
	uint32_t node;
	uint8_t kind;
};

struct leak_scan {
	struct census *census;
	struct graph graph;
	GArray *roots; /* the first for each node that has one */
	uint8_t *fates;
	uint32_t *parents; /* a node; or, with the top bit, an index into @roots */
	struct root next_root;
	enum scan_moment moment;
	const struct leak_client *client;
	uint64_t steps;
	bool is_void;
};

static constexpr uint32_t ROOT_BIT = 1U << 31;
