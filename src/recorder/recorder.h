/*
 * The only code of memspy that runs in the target. It uses no libc, TLS or vector register, and it must come
 * out of every wait by itself, because memspy may be killed at any instruction.
 */
#pragma once

#include "recorder/shared.h"

#include <linux/futex.h>

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define peek(variable) atomic_load_explicit(&(variable), memory_order_acquire)
#define publish(variable, value) atomic_store_explicit(&(variable), value, memory_order_release)

#pragma GCC visibility push(hidden)

/** Alone in a private page that a fork wipes, so that a child finds the recorder off. */
extern volatile uint64_t recorder_gate;
extern struct recorder_shared recorder_memory;

/** NULL when calls are only to be passed on. */
static inline struct recorder_shared *recorder_if_on(void)
{
	return likely(recorder_gate && (peek(recorder_memory.owner) & FUTEX_TID_MASK)) ? &recorder_memory
										       : NULL;
}

/** An event that comes as memspy leaves is past the end of the recording, not missing from it. */
static inline void count_loss(struct recorder_shared *shared)
{
	if (recorder_if_on())
		shared->lost_events++;
}

static inline size_t recorder_hint_index(uint64_t key)
{
	return (key * 0x9e3779b97f4a7c15) >> (64 - RECORDER_HINT_BITS);
}

/** Returns the size of @copy as a number of locations, or 0 if the thread has to ask. @new_pc has no rule. */
uint32_t copy_stack(struct recorder_slot *slot, const struct arch_kept_regs *kept, remote_addr caller_sp,
		    remote_addr new_pc, struct recorder_copy *copy);

void slot_ring_doorbell(struct recorder_shared *shared);

/** A call in its stub's frame, as the slow paths need it. */
struct wrapped_call {
	union recorder_tag tag;
	const struct arch_return_state *state;
	remote_addr caller_sp;
};

/* Each of these may wait for memspy, and fails if it has gone or stalled. */

/** Finds or takes a slot for the thread with @key that no interrupted call is using. */
struct recorder_slot *slot_find(struct recorder_shared *shared, uint64_t key, uint64_t call_at);
/** Makes sure that the ring has room for the largest event. */
bool slot_make_room(struct recorder_shared *shared, struct recorder_slot *slot);
/** Puts `slot->ask` to memspy. */
bool slot_ask(struct recorder_shared *shared, struct recorder_slot *slot);
/** The same about @call, whose event is counted as lost if it fails. */
bool slot_ask_of_call(struct recorder_shared *shared, struct recorder_slot *slot,
		      enum recorder_question question, const struct wrapped_call *call);

/** Starts the countdown of @frame afresh, which its stub has found run out. Returns whether the block is a
 * sample. */
bool sampling_decide(struct recorder_sampling *sampling, const struct arch_call_frame *frame,
		     uint64_t size_bytes);
void sampling_remember(struct recorder_sampling *sampling, remote_addr block);
/** Returns whether @block may have been a sample. */
bool sampling_forget(struct recorder_sampling *sampling, remote_addr block);

void *memset(void *start, int value, size_t size_bytes);

void recorder_enter(uint64_t tag_word, const uint64_t *args);
void recorder_leave(uint64_t tag_word, const struct arch_return_state *state, remote_addr caller_sp);
void recorder_measure(uint64_t tag_word, struct arch_return_state *state, remote_addr caller_sp);

#pragma GCC visibility pop
