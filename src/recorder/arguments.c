/*
 * A stub's frame comes between a function and its stack arguments, so the stub copies them. Where the
 * function's code does not tell how many there are, the caller's frame does: they lie within it.
 */
#include "recorder/acquire.h"
#include "recorder/walk.h"

enum { STEP_ASIDE = -1 };

/** Where the arguments in the caller's frame end at the latest; 0 if only memspy can tell. */
static remote_addr frame_end(struct recorder_shared *shared, const struct recorder_slot *slot,
			     const struct wrapped_call *call)
{
	const remote_addr sp = call->caller_sp, fp = call->state->kept.fp;
	uint64_t count = peek(shared->rule_count);
	union recorder_rule rule = rule_find(shared->rules + count, count - 1, word_at(sp - 8));
	remote_addr end = rule.kind == RULE_FROM_SP     ? sp + rule.offset - 8
			  : rule.kind == RULE_FROM_FP   ? fp + rule.offset - 8
			  : rule.kind == RULE_REALIGNED ? fp
							: 0;
	remote_addr limit =
		range_contains(slot->own.stack, sp) ? slot->own.stack.end : other_stack_end(shared, sp);
	return end >= sp && end <= limit ? end : 0;
}

/** @frame_bytes is how much of the caller's frame can be read. */
static uint64_t bytes_needed(struct recorder_shared *shared, union recorder_tag tag, uint64_t frame_bytes)
{
	uint64_t size_bytes = frame_bytes & -8ULL;
	if (tag.reach_words != RECORDER_ANY_REACH && size_bytes > 8ULL * tag.reach_words)
		return 8ULL * tag.reach_words;
	if (tag.may_be_variadic)
		return size_bytes;
	_Atomic uint32_t *known = &shared->least_frames[tag.probe];
	uint32_t least_bytes = peek(*known) - 1;
	if (size_bytes < least_bytes)
		publish(*known, (uint32_t)size_bytes + 1);
	return size_bytes > RECORDER_SMALL_COPY_BYTES && size_bytes > least_bytes ? least_bytes : size_bytes;
}

static bool has_room(const struct recorder_slot *slot, remote_addr sp, uint64_t size_bytes)
{
	return size_bytes <= RECORDER_SMALL_COPY_BYTES ||
	       (size_bytes <= RECORDER_MAX_COPY_BYTES && range_contains(slot->own.stack, sp) &&
		sp - slot->own.stack.start >= RECORDER_ROOM_FOR_COPY * size_bytes);
}

static int64_t bytes_to_pass(struct recorder_shared *shared, struct recorder_slot *slot,
			     const struct wrapped_call *call)
{
	remote_addr end = frame_end(shared, slot, call);
	uint64_t size_bytes = end ? bytes_needed(shared, call->tag, end - call->caller_sp) : UINT64_MAX;
	if (has_room(slot, call->caller_sp, size_bytes))
		return (int64_t)size_bytes;
	if (!slot_ask_of_call(shared, slot, QUESTION_FRAME, call))
		return STEP_ASIDE;
	size_bytes = bytes_needed(shared, call->tag, slot->answer.frame_bytes);
	if (has_room(slot, call->caller_sp, size_bytes))
		return (int64_t)size_bytes;
	slot_ask_of_call(shared, slot, QUESTION_TOO_LARGE, call);
	return STEP_ASIDE;
}

void recorder_measure(uint64_t tag_word, struct arch_return_state *state, remote_addr caller_sp)
{
	const struct wrapped_call call = { { tag_word }, state, caller_sp };
	struct recorder_shared *shared = call.tag.reach_words ? recorder_if_on() : NULL;
	struct recorder_slot *slot = shared ? slot_acquire(shared, state) : NULL;
	arch_pass_bytes(&state->call, slot                   ? bytes_to_pass(shared, slot, &call)
				      : call.tag.reach_words ? STEP_ASIDE
							     : 0);
	if (slot)
		slot_release(slot);
}
