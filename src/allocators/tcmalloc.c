/* gperftools' own functions. The prefix "tc_" also finds those of malloc_family. */
#include "allocators/entry_points.h"

static const struct entry_point extras[] = {
	{ "tc_malloc_skip_new_handler", &sig_malloc },
	{ "MallocExtension_ReleaseFreeMemory", &sig_trim },
	{ "MallocExtension_ReleaseToSystem", &sig_trim },
	{ "tc_new", &sig_new },
	{ "tc_new_nothrow", &sig_new },
	{ "tc_new_aligned", &sig_new },
	{ "tc_new_aligned_nothrow", &sig_new },
	{ "tc_newarray", &sig_new },
	{ "tc_newarray_nothrow", &sig_new },
	{ "tc_newarray_aligned", &sig_new },
	{ "tc_newarray_aligned_nothrow", &sig_new },
	{ "tc_delete", &sig_free },
	{ "tc_delete_nothrow", &sig_free },
	{ "tc_delete_sized", &sig_free },
	{ "tc_delete_aligned", &sig_free },
	{ "tc_delete_aligned_nothrow", &sig_free },
	{ "tc_delete_sized_aligned", &sig_free },
	{ "tc_deletearray", &sig_free },
	{ "tc_deletearray_nothrow", &sig_free },
	{ "tc_deletearray_sized", &sig_free },
	{ "tc_deletearray_aligned", &sig_free },
	{ "tc_deletearray_aligned_nothrow", &sig_free },
	{ "tc_deletearray_sized_aligned", &sig_free },
	{},
};

const struct allocator tcmalloc_allocator = { "tcmalloc", (const char *const[]){ "tc_malloc", NULL }, extras,
					      false };
