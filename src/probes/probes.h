/* The probes in one program of one target, and the ordered stream of their events. For the tracing thread. */
#pragma once

#include "probes/changes.h"
#include "probes/event.h"

enum probe_kind { PROBES_JUMP, PROBES_BREAK };

/** The survey of each module, made once however many targets load it. */
struct surveys;

struct surveys *surveys_new(struct catalog *catalog, survey_function *survey);
void surveys_free(struct surveys *surveys);
const struct survey *surveys_get(struct surveys *surveys, const struct loaded_module *module);
/** For what does not depend on the module's role. It is quick where a program has mapped its own code again, as
 * V8 does. */
const struct survey *surveys_get_of_file(struct surveys *surveys, const struct loaded_module *module);

struct probes;

/** A probed call whose thread waits for memspy. */
struct waiting_call {
	const struct probe_spec *spec;
	pid_t tid;
	bool returned;
	bool on_watched_stack; /* at a tripwire: one of its frames is watched */
	uint64_t args[ARCH_MAX_ARGS];
	uint64_t result;
	remote_addr caller_sp, return_address;
	struct arch_kept_regs kept;
};

/** These may read events and add probes, and must not stop the target. */
struct probes_client {
	/** Told of each module before its probes are planned, and when it has gone. */
	bool (*module_loaded)(void *data, struct probes *probes, const struct loaded_module *module,
			      GError **error);
	void (*module_unloaded)(void *data, const struct loaded_module *module);
	/** The program and the libraries that it starts with are loaded. Called once. */
	bool (*program_loaded)(void *data, struct probes *probes, GError **error);
	/** Reads all events up to now. */
	void (*catch_up)(void *data);
	/** For a probe that waits. The call's own return is not among the events yet. */
	void (*look)(void *data, const struct waiting_call *call);
	/** The call's return is among the events. If this is true, the process is to be left stopped there. */
	bool (*trips)(void *data, const struct waiting_call *call);
	/** Whether calls with this frame in their stack are put to @trips. May be NULL. */
	bool (*watches)(void *data, const struct location *location);
	/** A thread is about to try an exec. This one may stop the target. May be NULL. */
	void (*before_exec)(void *data, const struct waiting_call *call);
	void *data;
};

/** Which returns are put to the client's @trips, at least. */
struct tripwire {
	bool is_set;
	bool inner_calls;
	uint64_t size_bytes; /* those of this size or more; UINT64_MAX for none */
};

struct probes_setup {
	enum probe_kind kind;
	uint64_t sample_bytes; /* 0 to report every call; else for jump probes */
	uint64_t seed;
	struct tripwire tripwire;
	struct probes_client client;
};

/** Reads the target's modules and plans their probes. Neither stops nor changes the target. */
struct probes *probes_new(struct target *target, struct surveys *surveys, const struct probes_setup *setup,
			  GError **error);
/** Changes nothing in the target: call probes_remove() first, unless the program is gone. */
void probes_free(struct probes *probes);

/** Stops the target, clears out what an earlier memspy has left, and places the probes. Leaves it stopped. */
bool probes_place(struct probes *probes, GError **error);
/**
 * Stops the target and undoes every change, also after a failure. Leaves it stopped. Sets @whole to false if
 * inert mappings had to stay.
 */
bool probes_remove(struct probes *probes, bool *whole, GError **error);

/**
 * Asks for one more probe, to be placed before a waiting thread goes on, or else at the next probes_serve().
 * Where one of a @group ends in a jump to another, that is one call.
 */
void probes_add(struct probes *probes, const struct loaded_module *module, const void *group,
		const struct probe_request *request);
/** Whether the function at @address, which was asked for, could not be probed. */
bool probes_miss(const struct probes *probes, remote_addr address);
/** Calls made from @code wait if their probe says WAIT_IF_WATCHED. Those from elsewhere may too. */
void probes_watch_callers(struct probes *probes, struct remote_range code);
/** Has a return put to the client's @trips before malloc has handed out @size_bytes more. */
void probes_allow(struct probes *probes, uint64_t size_bytes);
/** The thread that has been left in a call for the client's @trips, or 0. Nothing but probes_remove() may
 * follow. */
pid_t probes_caught(const struct probes *probes);
/** Up to @count return addresses of @call, innermost first. Returns how many there are. */
size_t probes_callers(struct probes *probes, const struct waiting_call *call, remote_addr *callers,
		      size_t count);
/** As unwinder_caller_of_exit(). */
bool probes_caller_of_exit(struct probes *probes, const struct arch_regs *regs,
			   uint64_t caller[ARCH_DWARF_REGS]);
struct space *probes_space(const struct probes *probes);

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
/** For probes that were placed at an exec: whether that is so, and the loader has not finished either. */
bool probes_are_early(const struct probes *probes);

/** Rung by a thread that needs memspy. */
struct doorbell {
	_Atomic uint32_t *rings; /* a futex; NULL if these probes have none */
	_Atomic uint32_t *sleeping, *ringer_processor, *memspy_processor;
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
/** Keeps threads that wait for memspy from taking it for stalled. */
void probes_beat(const struct probes *probes);
uint64_t probes_lost_events(const struct probes *probes);
/** The `struct remote_range` of each of memspy's own mappings in the target. */
GArray *probes_mappings(const struct probes *probes);
/** What those add to its RSS. */
uint64_t probes_resident_bytes(const struct probes *probes);
