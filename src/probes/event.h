/* What is asked of a probe, and what comes out of it, whichever kind it is. */
#pragma once

#include "modules/space.h"
#include "recorder/shared.h"

/** An argument's number. */
enum argument { NO_ARG, ARG0, ARG1, ARG2, ARG3, ARG4, ARG5, ARG6 };

struct probe_spec {
	uint8_t arg_count; /* the first so many are reported; at least one */
	bool at_entry;
	bool at_return; /* with the caller's stack, and only if no other such probed call encloses it */
	bool may_throw;
	bool synchronous; /* the thread waits at the entry until memspy has looked, and no event comes out */
	bool changes_mappings; /* of the range that the first two arguments give */
	bool optional;         /* the heap's figures are right without it */
	uint8_t needed_arg;    /* an entry is not reported if this is 0 */
	uint16_t only_arg0;    /* if not 0, an entry is reported only with this first argument */
	uint8_t pointee_arg;   /* what it points to is reported if the function returns int 0 */
};

struct probe_request {
	const struct probe_spec *spec;
	char *symbol;
	struct remote_range function; /* as the file has it */
};

/** What the allocators' tables say of one module. */
struct survey {
	const char *allocator; /* NULL if it has none */
	bool is_libc, allocator_is_libc;
	bool is_only_allocator; /* it holds nothing else */
	GArray *requests;       /* struct probe_request */
	GArray *plumbing;       /* struct remote_range: functions with which no stack should start */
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
 * frames of its lane's previous stack, then the @fresh ones in @frames, which are innermost first.
 */
struct raw_event {
	const struct probe_spec *spec;
	const uint64_t *args; /* on a return, followed by the result and the pointee */
	const uint32_t *frames;
	uint16_t lane;
	uint16_t kept;
	uint16_t fresh;
	uint8_t kind;
};

enum { EVENT_BATCH = 128, MAX_LANES = RECORDER_MAX_SLOTS };
