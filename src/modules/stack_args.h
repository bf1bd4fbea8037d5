/* What a function takes on the stack, which a stub that wraps its calls would move away from it. */
#pragma once

#include "modules/image.h"

enum { STACK_ARGS_UNBOUNDED = INT32_MAX };

struct stack_args {
	/* How far above the return address they may reach: by the function's code and all that it jumps to, its
	 * debug information, or a caller. */
	uint32_t reach_bytes;
	bool may_vary; /* else it reads none, so it is not variadic, and one caller speaks for all */
};

struct stack_args stack_args_of(struct image *image, struct remote_range function);
/** Whether the caller's code shows that a call has no more than @size_bytes of them. */
bool stack_args_of_call_fit(struct image *image, remote_addr return_address, uint64_t size_bytes);
