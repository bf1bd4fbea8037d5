#include "allocators/entry_points.h"

static const struct signature sig_xallocx = {
	{ .arg_count = 2, .at_return = true, .size = ARG1, .needs_every_block = true },
	.operation = OP_RESIZE_IN_PLACE,
	.block = ARG0
};

/** A call that writes may install hooks, and @block is the argument that points to what it writes. */
#define CONTROL(args, written)                                                                                 \
	{                                                                                                      \
		{ .arg_count = (args),                                                                         \
		  .at_return = true,                                                                           \
		  .inner = true,                                                                               \
		  .nesting = NESTING_SHOWS,                                                                    \
		  .optional = true,                                                                            \
		  .waits = WAIT_ALWAYS,                                                                        \
		  .waits_at_return = true,                                                                     \
		  .needed_arg = (written) },                                                                   \
			.operation = OP_CONTROL, .block = (written)                                            \
	}

static const struct signature sig_mallctl = CONTROL(5, ARG3), sig_mallctlbymib = CONTROL(6, ARG4);

static const struct entry_point extras[] = {
	{ "mallctl", &sig_mallctl }, { "mallctlbymib", &sig_mallctlbymib },
	{ "mallocx", &sig_malloc },  { "rallocx", &sig_realloc },
	{ "xallocx", &sig_xallocx }, { "dallocx", &sig_free },
	{ "sdallocx", &sig_free },   { 0 },
};

const struct allocator jemalloc_allocator = { "jemalloc",
					      (const char *const[]){ "mallctl", "mallocx", "sdallocx", NULL },
					      extras, false };
