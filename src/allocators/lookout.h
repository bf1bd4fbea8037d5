/*
 * Keeps track of the allocators in one program, and tells from their hooks and system calls what they do with
 * their arenas. For the tracing thread.
 */
#pragma once

#include "allocators/entry_points.h"
#include "allocators/jemalloc.h"
#include "probes/probes.h"

/** An allocator that is loaded. It is plain data, which another thread may be given. */
struct tenant {
	const char *name;
	const struct module *module;
	struct remote_range range, data;
	bool is_only_allocator;
	bool is_guess; /* the program has no symbols, and may or may not have glibc's malloc in it */
	bool is_jemalloc;
	bool has_unprobed_entries; /* a call with no probed frame need not be a free() */
	struct jemalloc jemalloc;
};

/** What the stack of a call says of it. */
struct call_context {
	struct location caller;
	const struct module *owner; /* of the innermost frame that is an allocator's; NULL if there is none */
	const struct signature
		*inside; /* the innermost probed call that encloses it, other than a pool's; or NULL */
	const struct signature *origin; /* the outermost */
	const char *call;               /* the name of that */
	uint32_t node;                  /* the stack from the first frame outside the allocator */
};

typedef void extent_listener(void *data, const struct extent_event *event);

struct lookout;

/** @listener may be NULL. */
struct lookout *lookout_new(const struct target *target, const struct catalog *catalog,
			    extent_listener *listener, void *data);
void lookout_free(struct lookout *lookout);

/** @probes is NULL, here and below, for a process that is only read. */
void lookout_add_module(struct lookout *lookout, struct probes *probes, const struct loaded_module *module,
			const struct survey *survey);
void lookout_remove_module(struct lookout *lookout, const struct loaded_module *module);
/** Finds what has been set up since, and asks for probes on any new hooks. @hard tries again what has often
 * failed. */
void lookout_refresh(struct lookout *lookout, struct probes *probes, bool hard);

/** The `struct tenant`s, libc's last. */
const GArray *lookout_tenants(const struct lookout *lookout);
/** Whether some table of hooks may have been in use before it was probed, other than at the attach. */
bool lookout_was_late(const struct lookout *lookout);
/** Whether calls of the hook at @function are probed. */
bool lookout_sees_hook(const struct lookout *lookout, const struct probes *probes, remote_addr function);

/** For a waiting thread, once all earlier events have been interpreted. */
void lookout_look(struct lookout *lookout, struct probes *probes, const struct waiting_call *call,
		  uint64_t now_ms);
/**
 * Takes the return of a hook or of a mapping function. @base has its time and thread and, if an allocator is
 * known to have mapped its address, that allocator and arena. Returns whether the call was an allocator's.
 */
bool lookout_interpret(struct lookout *lookout, const struct raw_event *event,
		       const struct call_context *context, struct extent_event base);
/** Tells of the events that were waiting for their arena to be known. With @final, none waits longer. */
void lookout_settle(struct lookout *lookout, uint64_t now_ms, bool final);
/** What the last call that was interpreted for thread @tid has done; NULL if that was no operation on an arena.
 */
const struct extent_event *lookout_last_event(struct lookout *lookout, uint32_t tid);
/** The arena that @call resets or destroys; negative for any other call. */
int32_t lookout_discarded_arena(const struct lookout *lookout, const struct waiting_call *call);
/** False unless @address is in an active extent of some jemalloc. */
bool lookout_active_extent(const struct lookout *lookout, remote_addr address, struct jemalloc_extent *extent);
void lookout_thread_ends(struct lookout *lookout, uint32_t tid);
/** For a thread that the process's end takes along, so that the last census still knows what it was for. */
void lookout_thread_is_killed(struct lookout *lookout, pid_t tid);
bool lookout_lost_background_thread(const struct lookout *lookout);
/** Whether @range starts in memory that is mapped now, and runs out of it. */
bool lookout_overruns(const struct lookout *lookout, struct remote_range range);
bool lookout_is_anonymous(const struct lookout *lookout, remote_addr address);
