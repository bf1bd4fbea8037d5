/* mimalloc's own functions. The prefix "mi_" also finds those of malloc_family. */
#include "allocators/entry_points.h"

#define RETURNS(args) .arg_count = (args), .at_return = true
#define RESIZES(args, block_arg) RETURNS(args), .at_entry = true, .needed_arg = (block_arg)

static const struct signature sig_new_n = { { RETURNS(2), .may_throw = true, .size = ARG1, .count = ARG0 },
					    .operation = OP_ALLOC };
static const struct signature sig_reallocf = {
	{ RESIZES(2, ARG0), .size = ARG1 }, .operation = OP_RESIZE, .block = ARG0, .null_frees = true
};
static const struct signature sig_expand = { { RETURNS(2), .size = ARG1, .needs_every_block = true },
					     .operation = OP_RESIZE_IN_PLACE,
					     .block = ARG0 };
static const struct signature sig_heap_calloc = { { RETURNS(3), .size = ARG2, .count = ARG1 },
						  .operation = OP_ALLOC };
static const struct signature sig_heap_realloc = { { RESIZES(3, ARG1), .size = ARG2 },
						   .operation = OP_RESIZE,
						   .block = ARG1 };
static const struct signature sig_heap_reallocn = { { RESIZES(4, ARG1), .size = ARG3, .count = ARG2 },
						    .operation = OP_RESIZE,
						    .block = ARG1 };

#define ALIGNED_FORMS(name, signature)                                                                         \
	{ name "_aligned", signature },                                                                        \
	{                                                                                                      \
		name "_aligned_at", signature                                                                  \
	}

static const struct entry_point extras[] = {
	{ "mi_malloc_small", &sig_malloc },
	{ "mi_zalloc", &sig_malloc },
	{ "mi_zalloc_small", &sig_malloc },
	{ "mi_mallocn", &sig_calloc },
	{ "mi_reallocn", &sig_reallocarray },
	{ "mi_reallocf", &sig_reallocf },
	{ "mi_rezalloc", &sig_realloc },
	{ "mi_recalloc", &sig_reallocarray },
	{ "mi_expand", &sig_expand },
	ALIGNED_FORMS("mi_malloc", &sig_malloc),
	ALIGNED_FORMS("mi_zalloc", &sig_malloc),
	ALIGNED_FORMS("mi_calloc", &sig_calloc),
	ALIGNED_FORMS("mi_realloc", &sig_realloc),
	ALIGNED_FORMS("mi_rezalloc", &sig_realloc),
	ALIGNED_FORMS("mi_recalloc", &sig_reallocarray),
	{ "mi_collect", &sig_trim },
	{ "mi_free_size", &sig_free },
	{ "mi_free_size_aligned", &sig_free },
	{ "mi_free_aligned", &sig_free },
	{ "mi_new", &sig_new },
	{ "mi_new_nothrow", &sig_new },
	{ "mi_new_aligned", &sig_new },
	{ "mi_new_aligned_nothrow", &sig_new },
	{ "mi_new_n", &sig_new_n },
	// strdup() and its kin come through these too.
	{ "mi_heap_malloc", &sig_memalign },
	{ "mi_heap_malloc_small", &sig_memalign },
	{ "mi_heap_zalloc", &sig_memalign },
	{ "mi_heap_calloc", &sig_heap_calloc },
	{ "mi_heap_mallocn", &sig_heap_calloc },
	{ "mi_heap_realloc", &sig_heap_realloc },
	{ "mi_heap_rezalloc", &sig_heap_realloc },
	{ "mi_heap_reallocn", &sig_heap_reallocn },
	{ "mi_heap_recalloc", &sig_heap_reallocn },
	ALIGNED_FORMS("mi_heap_malloc", &sig_memalign),
	ALIGNED_FORMS("mi_heap_zalloc", &sig_memalign),
	ALIGNED_FORMS("mi_heap_calloc", &sig_heap_calloc),
	ALIGNED_FORMS("mi_heap_realloc", &sig_heap_realloc),
	{},
};

const struct allocator mimalloc_allocator = {
	"mimalloc", (const char *const[]){ "mi_malloc", "mi_malloc_aligned", "mi_free", NULL }, extras, false
};
