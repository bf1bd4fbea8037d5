/* Walks a thread's stack from outside, and compiles what it learns into rules for the recorder. */
#pragma once

#include "modules/cfi.h"
#include "probes/event.h"

struct unwinder;

struct unwinder_client {
	const struct survey *(*survey_of)(void *data, const struct loaded_module *module);
	/** Gets the rule for each new return address, and RULE_ASK for each that is forgotten. May be NULL. */
	void (*rule_changed)(void *data, remote_addr pc, union recorder_rule rule);
	/** The recorder gets no rule for a watched frame, so every stack that has one is walked here. */
	bool (*is_watched)(void *data, const struct location *location);
	void *data;
};

/** A probed call as a walk meets it. */
struct enclosure {
	uint32_t marker;
	uint8_t nesting;
	const struct loaded_module *thrower; /* the module of an operator new; else NULL */
};

/** A probed call that has not returned, where the stack does not show it. */
struct open_call {
	remote_addr caller_sp;
	remote_addr return_address;
	remote_addr on_stack; /* what stands in its place */
	struct enclosure enclosure;
};

struct unwind_start {
	remote_addr caller_sp;
	remote_addr return_address; /* 0 to read it from the stack */
	struct arch_kept_regs kept;
	const struct open_call *open_calls;
	size_t open_call_count;
	bool inner;           /* as in its probe_spec */
	uint32_t frame_limit; /* 0 for the whole stack */
	const uint8_t *copy;  /* if not NULL, this is read in place of the target */
	struct remote_range copied;
};

struct unwound_stack {
	bool nested; /* the call is part of another probed one */
	bool watched;
	uint32_t count;
	remote_addr pcs[8];          /* of the innermost frames */
	remote_addr first_frame_end; /* its return address lies there; 0 if that was not found */
	remote_addr top;             /* how far the walk went up the stack on which it began */
	uint32_t locations[RECORDER_STACK_CAPACITY]; /* innermost first */
};

struct unwinder *unwinder_new(struct target *target, struct space *space, struct catalog *catalog,
			      const struct unwinder_client *client);
void unwinder_free(struct unwinder *unwinder);

/** Frames in @code are memspy's own and are left out of stacks. */
void unwinder_add_own_code(struct unwinder *unwinder, struct remote_range code);
/** Probed functions return to @pc, in the frame of @stub. */
void unwinder_add_return_point(struct unwinder *unwinder, remote_addr pc, const struct arch_stub *stub,
			       struct enclosure enclosure);
/** The code in @range has changed. */
void unwinder_forget(struct unwinder *unwinder, struct remote_range range);

/** If the stopped thread is inside exit() or its kin, gives the registers of the frame that called that. */
bool unwinder_caller_of_exit(struct unwinder *unwinder, const struct arch_regs *regs,
			     uint64_t caller[ARCH_DWARF_REGS]);
/** Unless there is a copy, the thread must not be running. The result is good until the next walk. */
const struct unwound_stack *unwinder_walk(struct unwinder *unwinder, const struct unwind_start *start);
/** Call after a walk. While new return addresses come one behind the other, as those of a long initializer do,
 * it learns the next ones too. */
void unwinder_learn_ahead(struct unwinder *unwinder);
/** Whether the call that returns to @pc has no more stack arguments than a stub copies. Its rule then says so.
 */
bool unwinder_call_passes_little(struct unwinder *unwinder, remote_addr pc);
