/* How a call gets its thread's slot, for recorder.c to inline. slot.c has the slow paths. */
#pragma once

#include "recorder/recorder.h"

#include <asm/unistd.h>

/** The slot that the thread with @key has used last, if it is not busy; or NULL. */
static inline struct recorder_slot *slot_at_hand(struct recorder_shared *shared, uint64_t key)
{
	// The first thread to allocate is often the only one, and need not wait for a hint to be loaded.
	const struct recorder_seat *seat = shared->seats;
	if (peek(seat->key) != key)
		seat += peek(shared->hints[recorder_hint_index(key)]);
	struct recorder_slot *slot = (struct recorder_slot *)seat->slot;
	return likely(peek(seat->key) == key && !slot->own.busy_at) ? slot : NULL;
}

/** Makes @slot busy until slot_release(). Returns whether its ring is known to have room. */
static inline bool slot_occupy(struct recorder_slot *slot, const void *call)
{
	slot->own.busy_at = (uint64_t)call;
	atomic_signal_fence(memory_order_seq_cst);
	return likely(slot->own.position < slot->own.room_until);
}

static inline void slot_release(struct recorder_slot *slot)
{
	atomic_signal_fence(memory_order_seq_cst);
	slot->own.busy_at = 0;
}

/** A slot with room in its ring, busy until slot_release(); or NULL, and the event is counted as lost. */
[[gnu::noinline]] static struct recorder_slot *slot_acquire(struct recorder_shared *shared, const void *call)
{
	uint64_t key = recorder_key(peek(shared->keyed_by_tid) ? (uint64_t)arch_syscall(__NR_gettid, 0, 0, 0, 0)
							       : arch_thread_pointer());
	struct recorder_slot *slot = slot_at_hand(shared, key);
	if (!slot)
		slot = slot_find(shared, key, (uint64_t)call);
	if (slot && (slot_occupy(slot, call) || slot_make_room(shared, slot)))
		return slot;
	if (slot)
		slot_release(slot);
	count_loss(shared);
	return NULL;
}

/** The same if that needs no call, and the probe is @plain; else NULL, and nothing is counted. */
static inline struct recorder_slot *slot_acquire_quickly(union recorder_tag tag, const void *call)
{
	struct recorder_shared *shared = likely(tag.plain) ? recorder_if_on() : NULL;
	struct recorder_slot *slot = likely(shared && !peek(shared->keyed_by_tid))
					     ? slot_at_hand(shared, recorder_key(arch_thread_pointer()))
					     : NULL;
	if (unlikely(!slot) || slot_occupy(slot, call))
		return slot;
	slot_release(slot);
	return NULL;
}
