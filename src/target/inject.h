/* System calls that a stopped target makes on memspy's behalf. If memspy dies meanwhile, the thread goes on. */
#pragma once

#include "target/target.h"

struct injection;

/**
 * Borrows a thread of the stopped @target. @scratch is ARCH_INJECTOR_BYTES of executable memory that nothing
 * uses. Every injection that begins must be ended.
 */
struct injection *injection_begin(struct target *target, remote_addr scratch, GError **error);
/** Closes the descriptor if one is open, puts the thread and the scratch bytes back, and frees @injection. */
bool injection_end(struct injection *injection, GError **error);

/** Makes a call that does not block, unless a seccomp filter forbids it. @result may be NULL. */
bool injection_call(struct injection *injection, const char *name, struct arch_syscall call, uint64_t *result,
		    GError **error);
/** Makes a memory file named "memspy" in the target. Gives its descriptor there, and one of our own. */
bool injection_create_file(struct injection *injection, int *remote_fd, int *local_fd, GError **error);
/** @size_bytes of the borrowed thread's stack that it is not using. */
remote_addr injection_spare_stack(const struct injection *injection, size_t size_bytes);
