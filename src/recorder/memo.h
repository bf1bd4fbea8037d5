/*
 * The stacks that a thread has sent before, for recorder.c to inline. Recalling one needs no walk.
 *
 * Each return address decides where the next one lies, together with any saved frame pointer. So if those
 * places of an earlier stack hold the same words again, it is the same stack. The places are the stack's shape,
 * and are guessed from its innermost frame; the words are compared by a 64-bit hash.
 */
#pragma once

#include "recorder/walk.h"

/** A miss costs about what a hit saves. A thread whose stacks do not repeat stops trying for a while. */
enum { MEMO_MOST_MISSES = 1024, MEMO_REST_CALLS = 16384 };

struct memo_key {
	uint64_t value;
	remote_addr sp;
};

static inline struct memo_key memo_key_of(const struct recorder_slot *slot, uint32_t probe, remote_addr sp)
{
	uint64_t mixed = (word_at(sp - 8) + ((uint64_t)probe << 48)) * ARCH_MULTIPLIER + slot->generation;
	return (struct memo_key){ (mixed ^ sp) * 0xd6e8feb86659fd93, sp };
}

static inline struct recorder_shape *memo_shape(struct recorder_slot *slot, struct memo_key key)
{
	return &slot->shapes[key.value >> (64 - RECORDER_SHAPE_BITS)];
}

/** Four sums, so that no multiplication waits for the last one. */
static inline uint64_t memo_hash(const struct recorder_shape *shape, struct memo_key key)
{
	const uint64_t *stack = (const uint64_t *)key.sp;
	uint64_t a = shape->seed, b = 0, c = 0, d = 0;
	for (const int16_t *at = shape->places, *end = at + shape->count; at < end; at += 4) {
		a = a * ARCH_MULTIPLIER + stack[at[0]];
		b = b * ARCH_MULTIPLIER + stack[at[1]];
		c = c * ARCH_MULTIPLIER + stack[at[2]];
		d = d * ARCH_MULTIPLIER + stack[at[3]];
	}
	return a * 0xbf58476d1ce4e5b9 + b * 0x94d049bb133111eb + c * 0xd6e8feb86659fd93 +
	       d * 0xff51afd7ed558ccd;
}

static inline uint32_t memo_index(uint64_t hash)
{
	return (uint32_t)(hash >> (64 - RECORDER_MEMO_BITS));
}

/** The event's memo if memspy has been sent the stack at @sp, or 0. */
static inline uint32_t memo_recall(struct recorder_slot *slot, uint32_t probe, remote_addr sp)
{
	if (unlikely(slot->own.memo_credit <= 0))
		return 0;
	const struct memo_key key = memo_key_of(slot, probe, sp);
	const struct recorder_shape *shape = memo_shape(slot, key);
	if (likely(shape->key == key.value && shape->sp == key.sp)) {
		uint64_t hash = memo_hash(shape, key);
		if (likely(slot->memos[memo_index(hash)] == hash)) {
			slot->own.memo_credit += slot->own.memo_credit < MEMO_MOST_MISSES;
			return MEMO_RECALLS | memo_index(hash);
		}
	}
	return 0;
}

/** Call for each stack that has had to be walked. */
static inline bool memo_is_worth_storing(struct recorder_slot *slot)
{
	if (--slot->own.memo_credit == -MEMO_REST_CALLS)
		slot->own.memo_credit = MEMO_MOST_MISSES;
	return slot->own.memo_credit > 0;
}

/** Takes the slot's last stack, which is the one at @key. Returns the event's memo, or 0 if it does not fit. */
[[gnu::noinline]] static uint32_t memo_store(struct recorder_slot *slot, struct memo_key key)
{
	uint32_t depth = slot->own.depth, count = depth + slot->own.anchor_count;
	if (!depth || count > RECORDER_SHAPE_PLACES || slot->frames[1].sp - key.sp > INT16_MAX * 8ULL)
		return 0;
	struct recorder_shape *shape = memo_shape(slot, key);
	int16_t *place = shape->places;
	for (uint32_t i = 1; i <= depth; i++)
		*place++ = (int16_t)((slot->frames[i].sp - key.sp) / 8 - 1);
	uint64_t misalignment = 0;
	for (const struct recorder_anchor *anchor = slot->anchors; place < shape->places + count; anchor++) {
		*place++ = (int16_t)((int64_t)(anchor->at - key.sp) / 8);
		misalignment |= anchor->at;
	}
	for (uint32_t i = 1; i <= depth; i++)
		misalignment |= slot->frames[i].sp;
	for (; count % 4; count++)
		*place++ = -1;
	// Stale words in the places of one shape can spell a stack of another.
	uint64_t seed = key.value;
	for (uint32_t i = 0; i < count; i++)
		seed = (seed + (uint64_t)shape->places[i]) * ARCH_MULTIPLIER;
	shape->seed = seed ^ seed >> 32;
	shape->count = count;
	shape->key = key.value;
	shape->sp = (misalignment | key.sp) % 8 ? 0 : key.sp;
	if (!shape->sp)
		return 0;
	uint64_t hash = memo_hash(shape, key);
	slot->memos[memo_index(hash)] = hash;
	return MEMO_STORES | memo_index(hash);
}
