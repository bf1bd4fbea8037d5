/* Copies a stack that has no rules yet into the ring, so that its thread need not wait for memspy to walk it.
 */
#include "recorder/recorder.h"

#include <asm/errno.h>
#include <asm/unistd.h>
#include <linux/time_types.h>

enum {
	MAX_COPY_WORDS =
		(RECORDER_MAX_FRAMES * sizeof(uint32_t) - sizeof(struct recorder_copy)) / sizeof(uint64_t)
};

/** An array in some frame may have a guard page in it. A wait that is over at once tells that without a fault.
 */
static bool is_readable(struct remote_range range)
{
	const struct __kernel_timespec no_time = {};
	for (remote_addr page = align_down(range.start, ARCH_PAGE_BYTES) + ARCH_PAGE_BYTES; page < range.end;
	     page += ARCH_PAGE_BYTES)
		if (arch_syscall(__NR_futex, (long)page, FUTEX_WAIT, ARCH_FRAME_COOKIE + 1, (long)&no_time) !=
		    -EAGAIN)
			return false;
	return true;
}

/** memspy answers a question before it reads on, which spares it many more copies. */
static bool is_repeated(struct recorder_slot *slot, remote_addr new_pc)
{
	struct recorder_copies *copies = &slot->own.copies;
	if (peek(slot->tail) >= copies->until)
		*copies = (struct recorder_copies){};
	return ++copies->repeats[new_pc % sizeof copies->repeats] % RECORDER_COPY_REPEATS == 0;
}

uint32_t copy_stack(struct recorder_slot *slot, const struct arch_kept_regs *kept, remote_addr caller_sp,
		    remote_addr new_pc, struct recorder_copy *copy)
{
	const struct remote_range stack = { caller_sp - sizeof caller_sp, slot->own.stack.end };
	uint64_t count = (stack.end - stack.start) / sizeof *copy->words;
	// A handler's stack may be an array in some frame, with the frames that it has interrupted below it.
	if (!range_contains(slot->own.stack, caller_sp) || count > MAX_COPY_WORDS ||
	    is_repeated(slot, new_pc) || !is_readable(stack) ||
	    arch_may_hold_signal_frame(stack.start, stack.end))
		return 0;
	copy->start = stack.start;
	copy->kept = *kept;
	arch_copy_words(copy->words, (const uint64_t *)stack.start, count);
	slot->own.depth = 0;
	slot->own.copies.count++;
	slot->own.copies.until = slot->own.position + 1;
	return (uint32_t)((sizeof *copy + count * sizeof *copy->words) / sizeof(uint32_t));
}
