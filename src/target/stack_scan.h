/* Looks through the stacks of a stopped target for what its threads will return to. Needs no unwinding. */
#pragma once

#include "target/target.h"

enum { STACK_SCAN_LOOKAHEAD = 2 };

/** Sees the word at @address, which may be stale. STACK_SCAN_LOOKAHEAD more words follow @word. */
typedef bool stack_word_visitor(void *data, remote_addr address, const uint64_t *word, GError **error);

/**
 * Visits the words of a thread's stack that point into @wanted, and the saved pc of each signal frame, which it
 * follows onto the stack that was interrupted. Stops at a visitor's failure.
 */
bool stack_scan(const struct target *target, const struct arch_regs *regs, struct remote_range wanted,
		stack_word_visitor *visit, void *data, GError **error);
