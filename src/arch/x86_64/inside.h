/* What the recorder needs of the processor, and the frames that stubs.S builds for it. Freestanding. */
#pragma once

#define ARCH_PAGE_BYTES 4096
#define ARCH_MAX_ARGS 7
#define ARCH_FRAME_BYTES 72
#define ARCH_FP_FRAME_BYTES 128
#define ARCH_FRAME_COOKIE 0x5e3a91c7
#define ARCH_FILTER_BITS 18
#define ARCH_FILTER_SHIFT 10
#define ARCH_COUNTDOWN_BITS 12
#define ARCH_MULTIPLIER 0x9e3779b97f4a7c15

#ifndef __ASSEMBLER__
#include <stdint.h>

/** The frame that a stub keeps while the real function runs. */
struct arch_call_frame {
	uint64_t outgoing_stack_arg;
	uint64_t cookie; /* ARCH_FRAME_COOKIE until the stub leaves, so that a stale frame is told from a live
			    one */
	uint64_t args[ARCH_MAX_ARGS];
};
static_assert(sizeof(struct arch_call_frame) == ARCH_FRAME_BYTES, "stubs.S lays this out");

/** The registers that survive a call, which is all that a stack walk starts from. */
struct arch_kept_regs {
	uint64_t r15, r14, r13, r12, rbx, fp;
};

/** The stack as the recorder finds it at an entry. @kept is there only for ARCH_REPORT_REGISTERS. */
struct arch_entry_state {
	struct arch_kept_regs kept;
	uint64_t args[6];
	uint64_t r11, r10, rax;
	uint64_t return_address;
	uint64_t stack_arg;
};

/** The stack as the recorder finds it once the real function has returned. */
struct arch_return_state {
	struct arch_kept_regs kept;
	uint64_t scratch[6];
	uint64_t r11, r10, result;
	struct arch_call_frame call;
};

/** Tells a passing stub how much to copy from above its return address; if negative, to step aside. */
static inline void arch_pass_bytes(struct arch_call_frame *frame, int64_t size_bytes)
{
	frame->args[ARCH_MAX_ARGS - 1] = (uint64_t)size_bytes;
}

/* What the stubs of sampled probes compute before they trouble the recorder. */

/** Neighbours share a line of the filter, where a hash would cost each free a cache miss. */
static inline uint64_t arch_filter_index(uint64_t block)
{
	return (block >> ARCH_FILTER_SHIFT) % (1 << ARCH_FILTER_BITS);
}

/** Any countdown would do, since none remembers its past. Going by the stack keeps threads apart. */
static inline uint64_t arch_countdown_index(const struct arch_call_frame *frame)
{
	return ((uint64_t)frame >> 16) * ARCH_MULTIPLIER >> (64 - ARCH_COUNTDOWN_BITS);
}

/** One more than the size, so that an empty block has its chance. */
static inline uint64_t arch_sampled_bytes(uint64_t size_bytes)
{
	return (size_bytes << 16 >> 16) + 1;
}

static inline uint64_t arch_thread_pointer(void)
{
	uint64_t base;
	__asm__ volatile("rdfsbase %0" : "=r"(base));
	return base;
}

/** Without the fence, the counter can be read before the load that made the event possible. */
static inline uint64_t arch_stamp(void)
{
	uint32_t low, high;
	__asm__ volatile("lfence; rdtsc" : "=a"(low), "=d"(high) : : "memory");
	return (uint64_t)high << 32 | low;
}

/** Keeps later loads from running ahead of arch_stamp(). */
static inline void arch_stamp_fence(void)
{
	__asm__ volatile("lfence" : : : "memory");
}

/** Linux keeps the processor's number in the limit of a segment. Where it does not, all seem to be one. */
static inline uint32_t arch_processor(void)
{
	uint32_t limit = 0;
	__asm__ volatile("lsl %1, %0" : "+r"(limit) : "r"(0x7bU) : "cc");
	return limit;
}

static inline void arch_spin_hint(void)
{
	__asm__ volatile("pause" : : : "memory");
}

static inline void arch_prefetch_for_write(const void *address)
{
	__asm__ volatile("prefetchw (%0)" : : "r"(address));
}

static inline void arch_copy_words(uint64_t *to, const uint64_t *from, uint64_t count)
{
	uint64_t size_bytes = count * sizeof *to;
	__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size_bytes) : : "memory");
}

/** The kernel marks the vector state of each signal frame, at this place in a 64-byte line. */
static inline int arch_may_hold_signal_frame(uint64_t start, uint64_t end)
{
	for (uint64_t at = ((start + 63) & ~63ULL) + 16; at + sizeof(uint32_t) <= end; at += 64)
		if (*(const uint32_t *)at == 0x46505853)
			return 1;
	return 0;
}

static inline long arch_syscall(long number, long a, long b, long c, long d)
{
	register long r10 __asm__("r10") = d;
	__asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
	return number;
}
#endif
