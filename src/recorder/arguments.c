/*
 * A stub's frame comes between a function and its stack arguments, so the stub copies them. Where the
 * function's code does not tell how many there are, the caller's frame does: they lie within it.
 */
#include "recorder/acquire.h"
#include "recorder/walk.h"

enum { STEP_ASIDE = -1 };

/** Where the arguments in the caller's frame end at the latest; 0 if only memspy can tell. */
static remote_addr frame_end(struct recorder_shared *shared, const struct recorder_slot *slot,
			     const struct wrapped_call *call, union recorder_rule rule)
{
	const remote_addr sp = call->caller_sp, fp = call->state->kept.fp;
	remote_addr end = rule.kind == RULE_FROM_SP     ? sp + rule.offset - 8
			  : rule.kind == RULE_FROM_FP   ? fp + rule.offset - 8
			  : rule.kind == RULE_REALIGNED ? fp
							: 0;
	remote_addr limit =
		range_contains(slot->own.stack, sp) ? slot->own.stack.end : other_stack_end(shared, sp);
	return end >= sp && end <= limit ? end : 0;
}

static int64_t bytes_to_pass(struct recorder_shared *shared, struct recorder_slot *slot,
			     const struct wrapped_call *call)
{
	uint64_t count = peek(shared->rule_count);
	union recorder_rule rule = rule_find(shared->rules + count, count - 1, word_at(call->caller_sp - 8));
	remote_addr end = frame_end(shared, slot, call, rule);
	if (!end && !slot_ask_of_call(shared, slot, QUESTION_FRAME, call))
		return STEP_ASIDE;
	uint64_t size_bytes = (end ? end - call->caller_sp : slot->answer.frame_bytes) & -8ULL;
	_Atomic uint16_t *known = &shared->least_frames[call->tag.probe];
	uint16_t least_bytes = (uint16_t)(peek(*known) - 1);
	if (size_bytes <= RECORDER_MAX_COPY_BYTES && size_bytes < least_bytes)
		publish(*known, (uint16_t)(size_bytes + 1));
	if (size_bytes > RECORDER_MAX_COPY_BYTES && least_bytes < size_bytes && !call->tag.may_be_variadic)
		size_bytes = least_bytes;
	if (size_bytes > 8ULL * call->tag.reach_words)
		size_bytes = 8ULL * call->tag.reach_words;
	if (size_bytes <= RECORDER_MAX_COPY_BYTES)
		return (int64_t)size_bytes;
	return rule.passes_little || slot_ask_of_call(shared, slot, QUESTION_TOO_LARGE, call)
		       ? RECORDER_MAX_COPY_BYTES
		       : STEP_ASIDE;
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
