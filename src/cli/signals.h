/* memspy's own signals, and its one place of sleep. For the tracing thread. */
#pragma once

#include "probes/probes.h"

/** Catches the signals that matter and ignores those that would kill or stop memspy by accident. */
void signals_install(void);
/** Whether @signal has come since it was last taken. @info may be NULL. */
bool signals_take(int signal, siginfo_t *info);
/** Stops memspy as Ctrl-Z would have. */
void signals_suspend(void);

enum { MAX_DOORBELLS = 127 };

/** Doorbells, and how often each had been rung before memspy last looked for work. */
struct vigil {
	size_t count;
	bool incomplete; /* there were more than MAX_DOORBELLS */
	uint32_t signals_seen;
	struct doorbell bells[MAX_DOORBELLS];
	uint32_t seen[MAX_DOORBELLS];
};

void vigil_begin(struct vigil *vigil);
void vigil_add(struct vigil *vigil, struct doorbell bell);
/** Whether a signal has come or a bell has been rung since. The bells must still exist. */
bool vigil_is_over(const struct vigil *vigil);
/** Waits without sleeping, unless that would take the processor from a target. */
void vigil_spin(const struct vigil *vigil, int64_t until_us);
/** Sleeps until that is so, for @limit_us at most. */
void vigil_sleep(const struct vigil *vigil, int64_t limit_us);
