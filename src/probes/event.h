/* What is asked of a probe, and what comes out of it, whichever kind it is. */
#pragma once

#include "modules/space.h"
#include "recorder/shared.h"

/** An argument's number. */
enum argument { NO_ARG, ARG0, ARG1, ARG2, ARG3, ARG4, ARG5, ARG6 };

/** What becomes of the probed calls that are made inside a call. */
enum nesting {
	NESTING_HIDES,  /* they are part of it, and are not reported */
	NESTING_SHOWS,  /* they are reported as if it were not probed */
	NESTING_RESETS, /* they are reported even if another call encloses it */
};

struct probe_spec {
	uint8_t arg_count; /* the first so many are reported; at least one */
	bool at_entry;
	bool at_return; /* with the caller's stack, in which each enclosing probed call has a marker */
	bool inner;     /* no enclosing call hides it, and it is never sampled */
	uint8_t nesting;
	bool may_throw;
	uint8_t waits; /* enum recorder_wait: whether the thread waits at the entry until memspy has looked */
	bool waits_at_return;
	bool changes_mappings;  /* of the range that the first two arguments give */
	bool optional;          /* the heap's figures are right without it */
	bool needs_every_block; /* it is left out when sampling */
	bool execs;             /* it is probed only for a client that wants to know */
	bool guards_recorder;   /* break probes do without it */
	uint8_t needed_arg;     /* if this is 0, the entry is not reported and the thread does not wait */
	uint8_t unless_arg;     /* if this is 0 too, it is and does after all */
	uint16_t only_arg0;     /* if not 0, the same unless this is the first argument */
	uint8_t pointee_arg;    /* what it points to is reported if the function returns int 0 */
	uint8_t size, count;    /* the arguments whose product is the size of what it returns */
};

struct probe_request {
	const struct probe_spec *spec;
	const char *symbol;           /* interned */
	struct remote_range function; /* as the file has it */
};

/** What the allocators' tables say of one module. */
struct survey {
	const char *allocator; /* NULL if it has none */
	bool is_libc, allocator_is_libc;
	bool is_only_allocator;       /* it holds nothing else */
	const char *jemalloc_version; /* if it has that string, with or without symbols; interned */
	GArray *requests;             /* struct probe_request */
	GArray *plumbing;             /* struct remote_range: functions with which no stack should start */
};

typedef void survey_function(const struct loaded_module *module, struct survey *survey);

enum event_kind {
	EVENT_ENTRY,
	EVENT_RETURN,
	EVENT_LANE_OPENS,  /* args[0] is the thread's id */
	EVENT_LANE_CLOSES, /* the thread has ended; args holds its name, in THREAD_NAME_BYTES */
};

/**
 * The pointers are good until the next events are read. What they point to may be memory that the target can
 * write: read each value once, and check it.
 *
 * A lane carries the events of one thread; a thread may have several. A return's stack is the outermost @kept
 * frames of its lane's previous stack, then the @fresh ones in @frames, which are innermost first; or else one
 * that its @memo recalls, as in a recorder_event.
 */
struct raw_event {
	const struct probe_spec *spec;
	const uint64_t *args; /* on a return, followed by the result and the pointee */
	const uint32_t *frames;
	uint16_t lane;
	uint16_t memo;
	uint16_t kept;
	uint16_t fresh;
	uint8_t kind;
	bool is_copy; /* @frames is a recorder_copy, which no event is once it has been read */
};

enum { EVENT_BATCH = 128, MAX_LANES = RECORDER_MAX_SLOTS };
