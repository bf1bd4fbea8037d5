#include "target/stack_scan.h"

#include "target/thread.h"

enum { FIRST_READ_BYTES = 64 << 10, MAX_STACKS = 8 };
/** How far a stack is followed when it is known to be the thread's own, and when it may be part of a heap. */
enum { OWN_STACK_BYTES = 256 << 20, OTHER_STACK_BYTES = 1 << 20 };

static size_t scan_limit(remote_addr start, remote_addr thread_pointer, remote_addr first_stack)
{
	// A thread's control block lies just above its stack, and the program's arguments above the first one.
	const remote_addr ends[] = { thread_pointer, first_stack };
	for (size_t i = 0; i < G_N_ELEMENTS(ends); i++)
		if (ends[i] - start < OWN_STACK_BYTES)
			return ends[i] - start;
	return OTHER_STACK_BYTES;
}

/** Reads until @limit_bytes, or until a page cannot be read. */
static size_t read_stack(const struct target *target, remote_addr start, size_t limit_bytes, uint64_t **words)
{
	size_t got = 0;
	for (size_t wanted = 0; got == wanted && got < limit_bytes;) {
		wanted = MIN(MAX(4 * wanted, FIRST_READ_BYTES), limit_bytes);
		*words = g_realloc(*words, wanted);
		got += target_read_some(target, start + got, (uint8_t *)*words + got, wanted - got);
	}
	return got / sizeof **words;
}

bool stack_scan(const struct target *target, const struct arch_regs *regs, struct remote_range wanted,
		stack_word_visitor *visit, void *data, GError **error)
{
	g_autofree uint64_t *words = NULL;
	remote_addr thread_pointer = arch_thread_pointer_of(regs);
	struct remote_range stacks[MAX_STACKS] = { { arch_sp(regs), 0 } };
	size_t stack_count = 1;
	for (size_t s = 0; s < stack_count; s++) {
		remote_addr start = align_down(stacks[s].start, sizeof *words);
		size_t count = read_stack(target, start, scan_limit(start, thread_pointer, target->first_stack),
					  &words);
		stacks[s] = (struct remote_range){ start, start + count * sizeof *words };
		for (size_t i = 0; i + STACK_SCAN_LOOKAHEAD < count; i++) {
			bool signal_frame = i > 0 && arch_is_signal_pc(&words[i]);
			if ((signal_frame || range_contains(wanted, words[i])) &&
			    !visit(data, start + i * sizeof *words, &words[i], error))
				return false;
			if (!signal_frame || stack_count == MAX_STACKS)
				continue;
			remote_addr interrupted = (&words[i])[ARCH_SIGNAL_SP_FROM_PC];
			bool seen = false;
			for (size_t other = 0; other <= s; other++)
				seen |= range_contains(stacks[other], interrupted);
			if (!seen)
				stacks[stack_count++].start = interrupted;
		}
	}
	return true;
}
