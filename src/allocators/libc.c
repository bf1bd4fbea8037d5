/* The functions of C and POSIX, which every allocator has some of; and glibc and musl, which have no others. */
#include "allocators/entry_points.h"

#define RETURNS(args) .arg_count = (args), .at_return = true
#define RESIZES(args) RETURNS(args), .at_entry = true, .needed_arg = ARG0

const struct signature sig_malloc = { { RETURNS(1), .size = ARG0 }, .operation = OP_ALLOC };
const struct signature sig_calloc = { { RETURNS(2), .size = ARG1, .count = ARG0 }, .operation = OP_ALLOC };
const struct signature sig_memalign = { { RETURNS(2), .size = ARG1 }, .operation = OP_ALLOC };
const struct signature sig_posix_memalign = { { RETURNS(3), .pointee_arg = ARG0, .size = ARG2 },
					      .operation = OP_ALLOC };
const struct signature sig_realloc = { { RESIZES(2), .size = ARG1 }, .operation = OP_RESIZE, .block = ARG0 };
const struct signature sig_reallocarray = { { RESIZES(3), .size = ARG2, .count = ARG1 },
					    .operation = OP_RESIZE,
					    .block = ARG0 };
const struct signature sig_free = { { .arg_count = 1, .at_entry = true, .needed_arg = ARG0 },
				    .operation = OP_FREE,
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
	{},
};

#define INNER .inner = true, .optional = true
#define MAPS INNER, .changes_mappings = true
#define WATCHED .waits = WAIT_IF_WATCHED

static const struct signature sig_mmap = { { RETURNS(4), MAPS, WATCHED, .size = ARG1 }, .operation = OP_MAP };
static const struct signature sig_munmap = { { RESIZES(2), MAPS, WATCHED }, .operation = OP_UNMAP };
static const struct signature sig_mremap = { { RESIZES(4), MAPS, .size = ARG2 }, .operation = OP_REMAP };
static const struct signature sig_mprotect = { { RESIZES(3), MAPS }, .operation = OP_PROTECT };
static const struct signature sig_madvise = { { RETURNS(3), INNER, WATCHED }, .operation = OP_ADVISE };
static const struct signature sig_sbrk = { { RETURNS(1), INNER }, .operation = OP_MOVE_BREAK };
const struct signature sig_trim = { { RETURNS(1), INNER, .nesting = NESTING_SHOWS }, .operation = OP_CONTROL };

const struct entry_point mapping_functions[] = {
	{ "mmap", &sig_mmap },     { "mmap64", &sig_mmap },       { "munmap", &sig_munmap },
	{ "mremap", &sig_mremap }, { "mprotect", &sig_mprotect }, {},
};

/** A static program has only the names that libc itself uses. */
const struct entry_point libc_mapping_functions[] = {
	{ "madvise", &sig_madvise },
	{ "__madvise", &sig_madvise },
	{ "sbrk", &sig_sbrk },
	{ "__sbrk", &sig_sbrk },
	{},
};

static const struct entry_point glibc_extras[] = { { "malloc_trim", &sig_trim }, {} };

const struct allocator glibc_allocator = {
	"glibc", (const char *const[]){ "gnu_get_libc_version", "_int_malloc", "__libc_setup_tls", NULL },
	glibc_extras, true
};
const struct allocator musl_allocator = { "musl",
					  (const char *const[]){ "__dls3", "__dls2b", "__init_libc", NULL },
					  NULL, true };
