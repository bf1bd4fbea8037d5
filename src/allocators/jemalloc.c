#include "allocators/entry_points.h"

static const struct signature sig_xallocx = {
	{ .arg_count = 2, .at_return = true }, OP_RESIZE_IN_PLACE, .size = ARG1, .block = ARG0
};

static const struct entry_point extras[] = {
	{ "mallocx", &sig_malloc }, { "rallocx", &sig_realloc }, { "xallocx", &sig_xallocx },
	{ "dallocx", &sig_free },   { "sdallocx", &sig_free },   { 0 },
};

const struct allocator jemalloc_allocator = { "jemalloc",
					      (const char *const[]){ "mallctl", "mallocx", "sdallocx", NULL },
					      extras, false };
