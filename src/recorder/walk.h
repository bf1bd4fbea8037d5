/*
 * The recorder's stack walk, for recorder.c to inline. It reads only between the stack pointer and a bound that
 * memspy has given, so a wrong rule gives a wrong stack at worst.
 *
 * On a thread's own stack it first finds how much of the last stack is still in memory, with loads that do not
 * depend on each other, and then walks outward only until it meets that part.
 */
#pragma once

#include "recorder/recorder.h"

enum walk_end { WALK_DONE, WALK_NESTED, WALK_ASK };

struct walk {
	remote_addr sp;
	remote_addr fp_at; /* where the frame pointer of the frame at @sp is stored */
	remote_addr limit;
	uint32_t valid;   /* frames of the last stack that are still in memory */
	uint32_t anchors; /* anchors that those depend on */
	uint32_t fresh;
	uint32_t fresh_anchors;
	// Whole words: gcc spills a bool as a byte and loads a word, which waits for all of the program's
	// stores.
	uint32_t own_stack;
	uint32_t memorable;
	uint32_t hidden_words; /* that it has depended on, in frames which it has left out */
	uint32_t inner;        /* it goes on through other probed calls, and keeps the allocator's frames */
};

static inline uint64_t word_at(remote_addr address)
{
	return *(const uint64_t *)address;
}

static inline uint64_t frame_damage(const struct recorder_frame *frame)
{
	return word_at(frame->sp - 8) ^ frame->pc;
}

static inline void walk_confirm(struct walk *walk, const struct recorder_slot *slot)
{
	// Four frames with an sp of 0 follow the last one.
	const struct recorder_frame *frame = slot->frames + 1;
	while (frame[3].sp >= walk->sp && !(frame_damage(frame) | frame_damage(frame + 1) |
					    frame_damage(frame + 2) | frame_damage(frame + 3)))
		frame += 4;
	while (frame->sp >= walk->sp && !frame_damage(frame))
		frame++;
	walk->valid = (uint32_t)(frame - slot->frames - 1);

	for (; walk->anchors < slot->own.anchor_count; walk->anchors++) {
		const struct recorder_anchor *anchor = &slot->anchors[walk->anchors];
		if (anchor->depth > walk->valid)
			break;
		if (anchor->at < walk->sp || word_at(anchor->at) != anchor->value) {
			walk->valid = (uint32_t)anchor->depth - 1;
			break;
		}
	}
}

/** How far a coroutine's or signal handler's stack may be read from @sp; 0 if that is not known. */
static inline remote_addr other_stack_end(struct recorder_shared *shared, remote_addr sp)
{
	uint64_t known = peek(shared->stack_pages[recorder_stack_page_index(sp)]);
	uint64_t page = known >> STACK_PAGE_COUNT_BITS;
	return page == sp / ARCH_PAGE_BYTES
		       ? (page + (known & ((1 << STACK_PAGE_COUNT_BITS) - 1))) * ARCH_PAGE_BYTES
		       : 0;
}

static inline bool walk_begin(struct walk *walk, struct recorder_shared *shared, struct recorder_slot *slot)
{
	struct remote_range *stack = &slot->own.stack;
	if (unlikely(walk->sp < stack->start && walk->sp >= stack->start - ARCH_PAGE_BYTES))
		stack->start -= ARCH_PAGE_BYTES;
	if (likely(range_contains(*stack, walk->sp))) {
		walk->limit = stack->end;
		walk->own_stack = walk->memorable = true;
		if (likely(slot->own.depth))
			walk_confirm(walk, slot);
		return true;
	}
	walk->limit = other_stack_end(shared, walk->sp);
	return walk->limit;
}

/** Whether the rest of the stack is the remembered one, given that its frame @valid is at the walk's sp. */
static inline bool walk_joins(struct walk *walk, struct recorder_slot *slot)
{
	while (walk->anchors && slot->anchors[walk->anchors - 1].depth > walk->valid)
		walk->anchors--;
	if (unlikely(walk->valid + walk->fresh > RECORDER_MAX_FRAMES))
		return false;
	if (!walk->anchors)
		return true;
	// A frame pointer that was stored in a frame which is now gone must be found again.
	struct recorder_anchor *anchor = &slot->anchors[walk->anchors - 1];
	if (anchor->at >= walk->sp)
		return true;
	if (word_at(walk->fp_at) != anchor->value)
		return false;
	anchor->at = walk->fp_at;
	return true;
}

static inline union recorder_rule rule_find(const struct recorder_rule_entry *table, uint64_t mask,
					    remote_addr pc)
{
	for (uint64_t index = recorder_rule_home(pc, mask);; index = (index + 1) & mask) {
		uint64_t found = peek(table[index].pc);
		if (unlikely(!found))
			return (union recorder_rule){ .kind = RULE_ASK };
		if (likely(found == pc))
			return (union recorder_rule){ .word = peek(table[index].rule) };
	}
}

static inline void walk_anchor(struct walk *walk, struct recorder_slot *slot, remote_addr at, uint64_t value)
{
	if (unlikely(walk->fresh_anchors == RECORDER_MAX_ANCHORS))
		walk->memorable = false;
	else if (walk->fresh)
		slot->fresh_anchors[walk->fresh_anchors++] = (struct recorder_anchor){ at, value, walk->fresh };
	else
		walk->hidden_words++;
}

static inline bool walk_can_read(const struct walk *walk, remote_addr address)
{
	return address >= walk->sp && address <= walk->limit - 8;
}

/** The CFA by a rule that uses the frame pointer, or 0 if that leads off the stack. */
static inline remote_addr walk_cfa_from_fp(struct walk *walk, struct recorder_slot *slot,
					   union recorder_rule rule)
{
	remote_addr fp = word_at(walk->fp_at);
	if (!walk_can_read(walk, fp))
		return 0;
	walk_anchor(walk, slot, walk->fp_at, fp);
	if (likely(rule.kind != RULE_REALIGNED))
		return fp + rule.offset;
	if (!walk_can_read(walk, fp - rule.offset))
		return 0;
	remote_addr cfa = word_at(fp - rule.offset);
	walk_anchor(walk, slot, fp - rule.offset, cfa);
	walk->fp_at = fp;
	return cfa;
}

/** Ends a stack that is not whole with the stand-in @why. */
static inline enum walk_end walk_give_up(struct walk *walk, uint32_t *locations, uint32_t why)
{
	locations[walk->fresh++] = why;
	walk->valid = 0;
	walk->memorable = false;
	return WALK_DONE;
}

/** Passes the frames that need nothing but the stack pointer, up to @stop_at, with few enough variables for
 * registers. */
static inline void walk_plain_frames(struct walk *walk, struct recorder_slot *slot, uint32_t *locations,
				     const struct recorder_rule_entry *table, uint64_t mask,
				     remote_addr stop_at)
{
	remote_addr sp = walk->sp, fp_at = walk->fp_at;
	uint64_t fresh = walk->fresh;
	while (sp < stop_at && fresh < RECORDER_MAX_FRAMES) {
		remote_addr pc = word_at(sp - 8);
		union recorder_rule rule = rule_find(table, mask, pc);
		remote_addr cfa = sp + rule.offset;
		if (unlikely(rule.kind != RULE_FROM_SP || rule.plumbing || cfa > walk->limit))
			break;
		slot->fresh_frames[fresh] = (struct recorder_frame){ sp, pc };
		locations[fresh++] = rule.location;
		fp_at = rule.fp_words ? cfa - 8ULL * rule.fp_words : fp_at;
		sp = cfa;
	}
	walk->sp = sp;
	walk->fp_at = fp_at;
	walk->fresh = (uint32_t)fresh;
}

static inline enum walk_end walk_outward(struct walk *walk, struct recorder_shared *shared,
					 struct recorder_slot *slot, uint32_t *locations)
{
	uint64_t count = peek(shared->rule_count);
	const struct recorder_rule_entry *table = shared->rules + count;
	slot->frames[0].sp = UINT64_MAX;
	for (remote_addr meet_at = slot->frames[walk->valid].sp;;) {
		walk_plain_frames(walk, slot, locations, table, count - 1, meet_at);
		if (likely(walk->sp >= meet_at)) {
			if (likely(walk->sp == meet_at && walk_joins(walk, slot)))
				return WALK_DONE;
			meet_at = slot->frames[--walk->valid].sp;
			continue;
		}
		remote_addr pc = word_at(walk->sp - 8);
		union recorder_rule rule = rule_find(table, count - 1, pc);
		if (unlikely(rule.kind >= RULE_STUB)) {
			bool nested =
				rule.kind == RULE_STUB || (rule.kind == RULE_THROWING_STUB && !walk->fresh);
			if (!walk->inner || rule.kind == RULE_ASK)
				return nested ? WALK_NESTED : WALK_ASK;
			// A later walk that joined this stack would not notice that it is nested.
			walk->memorable = false;
			rule.kind = RULE_FROM_SP;
		}
		if (unlikely(walk->fresh == RECORDER_MAX_FRAMES))
			return walk_give_up(walk, locations, LOCATION_TOO_DEEP);
		slot->fresh_frames[walk->fresh] = (struct recorder_frame){ walk->sp, pc };
		locations[walk->fresh] = rule.location;
		walk->fresh += (walk->fresh | (rule.plumbing ^ 1U) | walk->inner) != 0;
		walk->hidden_words += !walk->fresh;

		remote_addr cfa = walk->sp + rule.offset;
		if (rule.kind != RULE_FROM_SP) {
			if (rule.kind == RULE_OUTERMOST) {
				walk->valid = walk->anchors = 0;
				return WALK_DONE;
			}
			// The bounds of another stack may have outlived it, which only a true rule is safe
			// from.
			if (rule.kind == RULE_GUESS && !walk->own_stack)
				return WALK_ASK;
			cfa = walk_cfa_from_fp(walk, slot, rule);
			if (unlikely(cfa <= walk->sp || cfa - 8ULL * rule.fp_words < walk->sp ||
				     cfa > walk->limit))
				return rule.kind == RULE_GUESS
					       ? walk_give_up(walk, locations, LOCATION_UNWINDING_FAILED)
					       : WALK_ASK;
		}
		if (unlikely(cfa > walk->limit))
			return WALK_ASK;
		walk->fp_at = rule.fp_words ? cfa - 8ULL * rule.fp_words : walk->fp_at;
		walk->sp = cfa;
	}
}

static inline void walk_remember(const struct walk *walk, struct recorder_slot *slot)
{
	if (unlikely(!walk->memorable || walk->anchors + walk->fresh_anchors > RECORDER_MAX_ANCHORS)) {
		slot->own.depth = 0;
		return;
	}
	uint32_t depth = walk->valid + walk->fresh;
	for (uint32_t i = 0; i < walk->fresh; i++)
		slot->frames[depth - i] = slot->fresh_frames[i];
	for (uint32_t i = 1; i <= 4; i++)
		slot->frames[depth + i].sp = 0;
	slot->own.depth = depth;

	uint32_t anchor_count = walk->anchors + walk->fresh_anchors;
	for (uint32_t i = 0; i < walk->fresh_anchors; i++) {
		struct recorder_anchor anchor = slot->fresh_anchors[i];
		anchor.depth = depth + 1 - anchor.depth;
		slot->anchors[anchor_count - 1 - i] = anchor;
	}
	slot->own.anchor_count = anchor_count;
}
