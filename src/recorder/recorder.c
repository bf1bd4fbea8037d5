/* The recorder's two main entry points: each puts one event into the calling thread's ring. */
#include "recorder/acquire.h"
#include "recorder/memo.h"

#include <asm/unistd.h>

enum { PREFETCH_AHEAD_BYTES = 512 };

static inline uint64_t *event_start(struct recorder_slot *slot)
{
	return (uint64_t *)(slot->ring + (slot->own.position & slot->ring_mask));
}

/** Writes the stamp and the arguments behind the header's place, and returns the next word. */
static inline uint64_t *event_fill(struct recorder_shared *shared, uint64_t *start, union recorder_event *event,
				   union recorder_tag tag, const uint64_t *args)
{
	uint64_t *word = start + 1;
	arch_prefetch_for_write((const uint8_t *)start + PREFETCH_AHEAD_BYTES);
	uint32_t stamps = peek(shared->stamps);
	if (stamps != STAMPS_NONE) {
		event->stamped = true;
		*word++ = likely(stamps == STAMPS_CLOCK) ? arch_stamp() : ++shared->counter;
	}
	word[0] = args[0];
	for (uint32_t i = 1; unlikely(i < tag.arg_count); i++)
		word[i] = args[i];
	return word + tag.arg_count;
}

static inline void event_publish(struct recorder_slot *slot, uint64_t *start, union recorder_event event,
				 const uint64_t *end)
{
	*start = event.word;
	slot->own.position += (uint64_t)(end - start) * sizeof *start;
	publish(slot->head, slot->own.position);
}

[[gnu::noinline]] static void wait_at_entry(struct recorder_shared *shared, union recorder_tag tag,
					    const uint64_t *args)
{
	const struct arch_entry_state *state = (const void *)((const struct arch_kept_regs *)args - 1);
	if (tag.waits == WAIT_IF_WATCHED && !range_contains(shared->watched, state->return_address))
		return;
	struct recorder_slot *slot = slot_acquire(shared, args);
	if (!slot)
		return;
	slot->ask.question = QUESTION_ENTRY;
	slot->ask.tid = tag.waits == WAIT_ALWAYS ? (int32_t)arch_syscall(__NR_gettid, 0, 0, 0, 0) : 0;
	slot->ask.probe = tag.probe;
	for (uint32_t i = 0; i < tag.arg_count; i++)
		slot->ask.args[i] = i < sizeof state->args / sizeof *args ? args[i] : state->stack_arg;
	slot->ask.sp = (remote_addr)&state->stack_arg;
	slot->ask.state = (remote_addr)state;
	slot->ask.kept = state->kept;
	if (!slot_ask(shared, slot))
		count_loss(shared);
	slot_release(slot);
}

static inline void report_entry(struct recorder_slot *slot, union recorder_tag tag, const uint64_t *args)
{
	union recorder_event event = { .probe = tag.probe };
	uint64_t *start = event_start(slot);
	const uint64_t *end = event_fill(&recorder_memory, start, &event, tag, args);
	event.fixed_words = (uint64_t)(end - start - 1);
	event_publish(slot, start, event, end);
	slot_release(slot);
}

[[gnu::noinline]] static void enter_slowly(union recorder_tag tag, const uint64_t *args)
{
	struct recorder_shared *shared = recorder_if_on();
	if (!shared || !recorder_call_matters(tag.needed_arg, tag.unless_arg, args) ||
	    (tag.only_arg0 && (uint32_t)args[0] != tag.only_arg0))
		return;
	if (tag.waits)
		wait_at_entry(shared, tag, args);
	if (!tag.reports_entry ||
	    (tag.sampled && !sampling_forget(&shared->sampling, args[tag.needed_arg - 1])))
		return;
	struct recorder_slot *slot = slot_acquire(shared, args);
	if (slot)
		report_entry(slot, tag, args);
}

/** Its common case makes no call, and so saves no register. */
void recorder_enter(uint64_t tag_word, const uint64_t *args)
{
	const union recorder_tag tag = { tag_word };
	if (tag.plain && !args[0])
		return;
	struct recorder_slot *slot = slot_acquire_quickly(tag, args);
	if (likely(slot))
		report_entry(slot, tag, args);
	else
		enter_slowly(tag, args);
}

/** Has memspy walk the stack from outside. Returns the number of locations, or -1 if there is no event. */
[[gnu::noinline]] static int stack_from_memspy(struct recorder_shared *shared, struct recorder_slot *slot,
					       const struct wrapped_call *call, uint32_t *locations)
{
	if (!slot_ask_of_call(shared, slot, QUESTION_STACK, call))
		return -1;
	const struct recorder_answer *answer = &slot->answer;
	for (uint32_t i = 0; i < answer->count; i++)
		locations[i] = answer->locations[i];
	return answer->nested ? -1 : (int)answer->count;
}

static inline uint64_t size_of(const struct wrapped_call *call)
{
	const uint64_t *args = call->state->call.args;
	return args[call->tag.size_arg - 1] * (call->tag.count_arg ? args[call->tag.count_arg - 1] : 1);
}

static bool trips(struct recorder_shared *shared, const struct wrapped_call *call)
{
	if (call->tag.inner && shared->trips_if_inner)
		return true;
	if (!call->tag.size_arg)
		return false;
	uint64_t size_bytes = size_of(call);
	int64_t spent_bytes = (int64_t)arch_sampled_bytes(size_bytes);
	return size_bytes >= shared->trip_bytes ||
	       (!call->tag.inner && atomic_fetch_sub(&shared->allowance_bytes, spent_bytes) <= spent_bytes);
}

/** Walks the stack of @call into @locations, for @event. Returns false if there is to be no event. */
static inline bool find_stack(struct recorder_shared *shared, struct recorder_slot *slot,
			      const struct wrapped_call *call, union recorder_event *event, uint32_t *locations,
			      bool *has_asked)
{
	struct walk walk = { .sp = call->caller_sp,
			     .fp_at = (remote_addr)&call->state->kept.fp,
			     .inner = call->tag.inner };
	enum walk_end end =
		walk_begin(&walk, shared, slot) ? walk_outward(&walk, shared, slot, locations) : WALK_ASK;
	int fresh = -1;
	if (likely(end == WALK_DONE)) {
		walk_remember(&walk, slot);
		// The key has the innermost return address, whether or not its frame is left out.
		if (call->tag.plain && memo_is_worth_storing(slot) && walk.hidden_words <= 1)
			event->memo = memo_store(slot, memo_key_of(slot, call->tag.probe, call->caller_sp));
		event->kept = walk.valid;
		fresh = (int)walk.fresh;
	} else if (end == WALK_ASK) {
		// A tripwire needs the answer at once.
		fresh = shared->has_tripwire
				? 0
				: (int)copy_stack(slot, &call->state->kept, call->caller_sp,
						  word_at(walk.sp - 8), (struct recorder_copy *)locations);
		event->is_copy = fresh != 0;
		*has_asked = !fresh;
		fresh = fresh ? fresh : stack_from_memspy(shared, slot, call, locations);
	}
	event->fresh = (uint64_t)fresh;
	return fresh >= 0;
}

/** Writes all of a return but its header and its stack, and gives the place for that. */
static inline uint64_t *return_fill(uint64_t *start, union recorder_event *event, union recorder_tag tag,
				    const struct arch_return_state *state)
{
	uint64_t *word = event_fill(&recorder_memory, start, event, tag, state->call.args);
	*word++ = state->result;
	if (unlikely(tag.pointee_arg))
		*word++ = (uint32_t)state->result ? 0 : word_at(state->call.args[tag.pointee_arg - 1]);
	event->fixed_words = (uint64_t)(word - start - 1);
	return word;
}

/** @slot is NULL if it is yet to be acquired. */
[[gnu::noinline]] static void leave_slowly(union recorder_tag tag, const struct arch_return_state *state,
					   remote_addr caller_sp, struct recorder_slot *slot)
{
	const struct wrapped_call call = { tag, state, caller_sp };
	struct recorder_shared *shared = &recorder_memory;
	if (unlikely(!slot)) {
		if (!recorder_if_on() ||
		    (tag.sampled && !sampling_decide(&shared->sampling, &state->call, size_of(&call))) ||
		    !(slot = slot_acquire(shared, state)))
			return;
		if (tag.waits_at_return &&
		    recorder_call_matters(tag.needed_arg, tag.unless_arg, state->call.args))
			slot_ask_of_call(shared, slot, QUESTION_RETURN, &call);
	}
	uint32_t epoch = peek(shared->epoch);
	// Where earlier frames have been, there may now be a guard page.
	const uint64_t *args = state->call.args;
	if (unlikely(slot->own.epoch != epoch ||
		     (tag.changes_mappings &&
		      range_overlaps(slot->own.stack, (struct remote_range){ args[0], args[0] + args[1] })))) {
		slot->own.epoch = epoch;
		slot->own.depth = 0;
		slot->generation += ARCH_MULTIPLIER;
	}

	union recorder_event event = { .probe = tag.probe, .returned = true };
	uint64_t *start = event_start(slot), *word = return_fill(start, &event, tag, state);
	bool has_asked = false;
	if (likely(find_stack(shared, slot, &call, &event, (uint32_t *)word, &has_asked))) {
		if (unlikely(tag.sampled) && word[-1])
			sampling_remember(&shared->sampling, word[-1]);
		event_publish(slot, start, event, word + (event.fresh + 1) / 2);
		if (unlikely(event.is_copy) && slot->own.copies.count == RECORDER_COPIES_TO_RING)
			slot_ring_doorbell(shared);
		if (unlikely(shared->has_tripwire) &&
		    (trips(shared, &call) || (has_asked && slot->answer.trips)))
			slot_ask_of_call(shared, slot, QUESTION_TRIPWIRE, &call);
	}
	slot_release(slot);
}

void recorder_leave(uint64_t tag_word, const struct arch_return_state *state, remote_addr caller_sp)
{
	const union recorder_tag tag = { tag_word };
	struct recorder_slot *slot = slot_acquire_quickly(tag, state);
	uint32_t memo = likely(slot && slot->own.epoch == peek(recorder_memory.epoch))
				? memo_recall(slot, tag.probe, caller_sp)
				: 0;
	if (unlikely(!memo)) {
		leave_slowly(tag, state, caller_sp, slot);
		return;
	}
	union recorder_event event = { .probe = tag.probe, .returned = true, .memo = memo };
	uint64_t *start = event_start(slot);
	const uint64_t *end = return_fill(start, &event, tag, state);
	event_publish(slot, start, event, end);
	slot_release(slot);
}
