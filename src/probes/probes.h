/* The probes in one program of one target, and the ordered stream of their events. For the tracing thread. */
#pragma once

#include "probes/changes.h"
#include "probes/event.h"

enum probe_kind { PROBES_JUMP, PROBES_BREAK };

/** The survey of each module, made once however many targets load it. */
struct surveys;

struct surveys *surveys_new(struct catalog *catalog, survey_function *survey);
void surveys_free(struct surveys *surveys);

struct probes;

/** Reads the target's modules and plans their probes. Neither stops nor changes the target. */
struct probes *probes_new(struct target *target, struct surveys *surveys, enum probe_kind kind, GError **error);
/** Changes nothing in the target: call probes_remove() first, unless the program is gone. */
void probes_free(struct probes *probes);

/** Stops the target, clears out what an earlier memspy has left, and places the probes. Leaves it stopped. */
bool probes_place(struct probes *probes, GError **error);
/**
 * Stops the target and undoes every change, also after a failure. Leaves it stopped. Sets @whole to false if
 * inert mappings had to stay.
 */
bool probes_remove(struct probes *probes, bool *whole, GError **error);

/** Answers the threads that wait for memspy. Call it often: it is also the heartbeat. */
bool probes_serve(struct probes *probes, GError **error);
/**
 * Gives up to EVENT_BATCH events, each after all that caused it. With @final, none is held back for a thread
 * that may be about to report an earlier one.
 */
size_t probes_read(struct probes *probes, bool final, struct raw_event *events);

/** Rises with each pass over the threads, which takes in what they had reported when it began. */
uint64_t probes_rounds(const struct probes *probes);
/** Whether the program's libraries are yet to be loaded, as just after an exec. */
bool probes_await_loader(const struct probes *probes);

/** Rung by a thread that needs memspy. */
struct doorbell {
	_Atomic uint32_t *rings; /* a futex; NULL if these probes have none */
	_Atomic uint32_t *sleeping;
};
struct doorbell probes_doorbell(const struct probes *probes);

/* For the target's hooks. */

void probes_thread_pointer_shared(struct probes *probes);
void probes_thread_ends(struct probes *probes, pid_t tid, remote_addr thread_pointer);
enum trap_verdict probes_trap(struct probes *probes, pid_t tid, struct arch_regs *regs, bool watched);

/** The probes as a forked child has inherited them. */
struct inheritance {
	struct changes *changes;
	remote_addr scratch;
};
struct inheritance probes_inheritance(const struct probes *probes, pid_t forking_thread);
/** Takes them out of the stopped @child, as far as that can be done at once, and frees them. */
bool inheritance_undo(struct inheritance *inheritance, struct target *child, GError **error);

/* What is probed. */

struct probed_module {
	const char *path;
	const struct survey *survey;
	GArray *ids; /* uint16_t */
};

/** `struct probed_module`s: those with an allocator that are or were loaded. */
const GPtrArray *probes_allocators(const struct probes *probes);
const char *probes_symbol(const struct probes *probes, uint16_t id);
uint64_t probes_returns(const struct probes *probes, uint16_t id);
uint64_t probes_lost_events(const struct probes *probes);
/** What memspy's own mappings add to the target's RSS. */
uint64_t probes_resident_bytes(const struct probes *probes);
