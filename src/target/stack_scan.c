#include "target/stack_scan.h"

enum { SCAN_BYTES = 256 << 10, MAX_STACKS = 8 };

bool stack_scan(const struct target *target, const struct arch_regs *regs, struct remote_range wanted,
		stack_word_visitor *visit, void *data, GError **error)
{
	g_autofree uint64_t *words = g_malloc(SCAN_BYTES);
	remote_addr thread_pointer = arch_thread_pointer_of(regs);
	struct remote_range stacks[MAX_STACKS] = { { arch_sp(regs), 0 } };
	size_t stack_count = 1;
	for (size_t s = 0; s < stack_count; s++) {
		// A thread's control block lies just above its stack.
		remote_addr start = align_down(stacks[s].start, sizeof *words);
		size_t size_bytes =
			thread_pointer > start ? MIN(thread_pointer - start, SCAN_BYTES) : SCAN_BYTES;
		size_t count = target_read_some(target, start, words, size_bytes) / sizeof *words;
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
