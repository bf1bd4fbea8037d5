/* The recorder's slow paths: taking a slot, and waiting for memspy. */
#include "recorder/recorder.h"

#include <asm/errno.h>
#include <asm/unistd.h>
#include <linux/time_types.h>

struct patience {
	uint32_t heartbeat;
	uint32_t waited_ms; /* since that heartbeat */
	uint32_t slept_ms;  /* in all */
};

void slot_ring_doorbell(struct recorder_shared *shared)
{
	publish(shared->ringer_processor, arch_processor());
	shared->doorbell++;
	if (shared->sleeping)
		arch_syscall(__NR_futex, (long)&shared->doorbell, FUTEX_WAKE, 1, 0);
}

/**
 * Sleeps a little, unless @word is no longer @seen. False once memspy is gone or has stalled. The kernel wakes
 * at most one waiter when memspy dies, so no sleep is without a timeout.
 */
static bool wait_a_little(struct recorder_shared *shared, _Atomic uint32_t *word, uint32_t seen,
			  struct patience *patience)
{
	uint32_t heartbeat = shared->heartbeat;
	if (heartbeat != patience->heartbeat)
		*patience = (struct patience){ heartbeat, 0, patience->slept_ms };
	if (patience->waited_ms >= RECORDER_STALL_MS)
		shared->stalled_at = heartbeat;
	if (!recorder_if_on() || shared->stalled_at == heartbeat)
		return false;
	// Thousands of threads that each woke often would leave memspy no processor to serve them with.
	uint32_t nap_ms = RECORDER_WAIT_MS +
			  (patience->slept_ms < RECORDER_BACKOFF_MS ? patience->slept_ms : RECORDER_BACKOFF_MS);
	const struct __kernel_timespec timeout = { 0, nap_ms * 1000000LL };
	long result = arch_syscall(__NR_futex, (long)word, FUTEX_WAIT, seen, (long)&timeout);
	if (result == -ETIMEDOUT) {
		patience->waited_ms += nap_ms;
		patience->slept_ms += nap_ms;
	}
	return result == 0 || result == -ETIMEDOUT || result == -EAGAIN || result == -EINTR;
}

typedef bool slot_condition(const struct recorder_slot *slot);

static inline bool wait_until(struct recorder_shared *shared, struct recorder_slot *slot, slot_condition *holds)
{
	if (shared->stalled_at == shared->heartbeat)
		return false;
	slot_ring_doorbell(shared);
	uint32_t spins = peek(shared->memspy_processor) == arch_processor() ? 0 : RECORDER_SPINS;
	for (uint32_t spin = 0; spin < spins && !holds(slot); spin++)
		arch_spin_hint();
	struct patience patience = {};
	bool alive = true;
	while (alive && !holds(slot)) {
		uint32_t seen = slot->signal;
		slot->waiting = true;
		alive = holds(slot) || wait_a_little(shared, &slot->signal, seen, &patience);
		slot->waiting = false;
	}
	return alive;
}

static bool is_answered(const struct recorder_slot *slot)
{
	return slot->answered == slot->asked;
}

bool slot_ask(struct recorder_shared *shared, struct recorder_slot *slot)
{
	slot->asked++;
	shared->asking[slot->index / 64] |= 1ULL << slot->index % 64;
	return wait_until(shared, slot, is_answered);
}

static uint64_t room_until(const struct recorder_slot *slot)
{
	return slot->tail + slot->ring_mask - RECORDER_MAX_EVENT_BYTES;
}

static bool has_room(const struct recorder_slot *slot)
{
	return slot->own.position < room_until(slot);
}

bool slot_make_room(struct recorder_shared *shared, struct recorder_slot *slot)
{
	// A signal handler may have left the recorder by longjmp, halfway through an event.
	slot->own.position = slot->head;
	uint64_t stretch = slot->ring_mask / 8;
	if (!has_room(slot) && !wait_until(shared, slot, has_room))
		return false;
	if (slot->own.position - slot->tail >= stretch && shared->sleeping)
		slot_ring_doorbell(shared);
	uint64_t next_look = slot->own.position + stretch;
	uint64_t limit = room_until(slot);
	slot->own.room_until = next_look < limit ? next_look : limit;
	return true;
}

static struct recorder_slot *slot_if_usable(const struct recorder_seat *seat, uint64_t key, uint64_t call_at)
{
	if (peek(seat->key) != key)
		return NULL;
	struct recorder_slot *slot = (struct recorder_slot *)seat->slot;
	if (slot->own.busy_at == call_at) {
		// Two calls cannot be at one place on the stack: the earlier one was abandoned.
		slot->own = (struct recorder_own){};
	}
	return slot->own.busy_at ? NULL : slot;
}

/** A program's first thread gets its thread pointer late. Keeping its slot keeps its events in order unstamped.
 */
static struct recorder_slot *slot_rekey(struct recorder_shared *shared, uint64_t key, int32_t tid)
{
	struct recorder_seat *seat = &shared->seats[0];
	struct recorder_slot *slot = (struct recorder_slot *)seat->slot;
	if (!(peek(seat->key) & 1) || slot->tid != tid || slot->own.busy_at)
		return NULL;
	seat->key = key;
	return slot;
}

static struct recorder_slot *slot_take(struct recorder_shared *shared, uint64_t key, uint32_t count)
{
	int32_t tid = (int32_t)arch_syscall(__NR_gettid, 0, 0, 0, 0);
	struct recorder_slot *first = slot_rekey(shared, key, tid);
	if (first)
		return first;
	for (uint32_t index = 0; index < count; index++) {
		struct recorder_seat *seat = &shared->seats[index];
		uint64_t expected = KEY_FREE;
		// The seat stays unfindable until it is whole, in case a signal handler looks for it meanwhile.
		if (peek(seat->key) != KEY_FREE ||
		    !atomic_compare_exchange_strong(&seat->key, &expected, KEY_RETIRED))
			continue;
		if (index > 0)
			shared->stamps = shared->stamps_with_threads;
		uint32_t used = shared->slots_used;
		while (used <= index && !atomic_compare_exchange_weak(&shared->slots_used, &used, index + 1))
			continue;
		struct recorder_slot *slot = (struct recorder_slot *)seat->slot;
		slot->tid = tid;
		seat->key = key;
		return slot;
	}
	return NULL;
}

struct recorder_slot *slot_find(struct recorder_shared *shared, uint64_t key, uint64_t call_at)
{
	// Two threads whose keys collide share a pair of hints.
	size_t hint = recorder_hint_index(key);
	struct recorder_slot *slot = slot_if_usable(&shared->seats[shared->hints[hint ^ 1]], key, call_at);
	if (slot)
		return slot;
	for (uint32_t index = 0; !slot && index < shared->slots_used; index++)
		slot = slot_if_usable(&shared->seats[index], key, call_at);
	struct patience patience = {};
	while (!slot) {
		uint32_t count = shared->slot_count;
		slot = slot_take(shared, key, count);
		if (slot)
			break;
		shared->wants_slots = true;
		slot_ring_doorbell(shared);
		if (!wait_a_little(shared, &shared->slot_count, count, &patience))
			return NULL;
	}
	shared->hints[hint ^ 1] = shared->hints[hint];
	shared->hints[hint] = (uint16_t)slot->index;
	return slot;
}

bool slot_ask_of_call(struct recorder_shared *shared, struct recorder_slot *slot,
		      enum recorder_question question, const struct wrapped_call *call)
{
	slot->ask.question = question;
	slot->ask.probe = call->tag.probe;
	for (uint32_t i = 0; i < call->tag.arg_count; i++)
		slot->ask.args[i] = call->state->call.args[i];
	slot->ask.result = call->state->result;
	slot->ask.sp = call->caller_sp;
	slot->ask.state = (remote_addr)call->state;
	slot->ask.thread_pointer = shared->keyed_by_tid ? 0 : arch_thread_pointer();
	slot->ask.kept = call->state->kept;
	if (!slot_ask(shared, slot)) {
		count_loss(shared);
		return false;
	}
	if (question == QUESTION_STACK || question == QUESTION_FRAME) {
		slot->own.depth = 0;
		if (slot->answer.own_stack.end)
			slot->own.stack = slot->answer.own_stack;
	}
	return true;
}
