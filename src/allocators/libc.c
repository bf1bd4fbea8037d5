/* The functions of C and POSIX, which every allocator has some of; and glibc and musl, which have no others. */
#include "allocators/entry_points.h"

#define RETURNS(args) .arg_count = (args), .at_return = true
#define RESIZES(args) RETURNS(args), .at_entry = true, .needed_arg = ARG0

const struct signature sig_malloc = { { RETURNS(1) }, OP_ALLOC, .size = ARG0 };
const struct signature sig_calloc = { { RETURNS(2) }, OP_ALLOC, .size = ARG1, .count = ARG0 };
const struct signature sig_memalign = { { RETURNS(2) }, OP_ALLOC, .size = ARG1 };
const struct signature sig_posix_memalign = { { RETURNS(3), .pointee_arg = ARG0 }, OP_ALLOC, .size = ARG2 };
const struct signature sig_realloc = { { RESIZES(2) }, OP_RESIZE, .size = ARG1, .block = ARG0 };
const struct signature sig_reallocarray = {
	{ RESIZES(3) }, OP_RESIZE, .size = ARG2, .count = ARG1, .block = ARG0
};
const struct signature sig_free = { { .arg_count = 1, .at_entry = true, .needed_arg = ARG0 },
				    OP_FREE,
				    .block = ARG0 };

const struct entry_point malloc_family[] = {
	{ "malloc", &sig_malloc },
	{ "calloc", &sig_calloc },
	{ "realloc", &sig_realloc },
	{ "reallocarray", &sig_reallocarray },
	{ "free", &sig_free },
	{ "free_sized", &sig_free },
	{ "free_aligned_sized", &sig_free },
	{ "cfree", &sig_free },
	{ "posix_memalign", &sig_posix_memalign },
	{ "aligned_alloc", &sig_memalign },
	{ "memalign", &sig_memalign },
	{ "valloc", &sig_malloc },
	{ "pvalloc", &sig_malloc },
	{ 0 },
};

#define MAPS .changes_mappings = true, .optional = true

static const struct signature sig_mmap = { { RETURNS(4), MAPS }, OP_MAP, .size = ARG1, .block = ARG0 };
static const struct signature sig_munmap = { { RESIZES(2), MAPS }, OP_UNMAP, .size = ARG1, .block = ARG0 };
static const struct signature sig_mremap = { { RESIZES(4), MAPS }, OP_REMAP, .size = ARG2, .block = ARG0 };
static const struct signature sig_mprotect = { { .arg_count = 2, .at_entry = true, MAPS },
					       OP_PROTECT,
					       .block = ARG0 };

const struct entry_point mapping_functions[] = {
	{ "mmap", &sig_mmap },     { "mmap64", &sig_mmap },       { "munmap", &sig_munmap },
	{ "mremap", &sig_mremap }, { "mprotect", &sig_mprotect }, { 0 },
};

const struct allocator glibc_allocator = {
	"glibc", (const char *const[]){ "gnu_get_libc_version", "_int_malloc", "__libc_setup_tls", NULL }, NULL,
	true
};
const struct allocator musl_allocator = { "musl",
					  (const char *const[]){ "__dls3", "__dls2b", "__init_libc", NULL },
					  NULL, true };
