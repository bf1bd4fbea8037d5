/* What each function of an allocator does, as tables. */
#pragma once

#include "probes/event.h"

#include <stdckdint.h>

enum operation {
	OP_ALLOC,
	OP_FREE,
	OP_RESIZE,          /* may move the block; to a size of 0 it may free it */
	OP_RESIZE_IN_PLACE, /* returns the size that the block has now */
	OP_RESET,           /* frees all of a pool's blocks */
	OP_MAP,
	OP_UNMAP,
	OP_REMAP,
	OP_PROTECT,
	OP_ADVISE,
	OP_MOVE_BREAK,
	OP_CONTROL, /* the application tells its allocator what to do */
	OP_HOOK,
};

/** One signature, shared by every function that has it. */
struct signature {
	struct probe_spec spec;
	uint8_t operation;
	uint8_t block;   /* an `enum argument` */
	bool null_frees; /* a resize that fails has freed the block all the same */
	uint8_t pool;    /* 1 + the number of its pool; else 0 */
	uint8_t owner;   /* the argument that says which instance of the pool */
};

static inline const struct signature *signature_of(const struct probe_spec *spec)
{
	return (const struct signature *)spec;
}

/** A table of them ends with an empty row. */
struct entry_point {
	const char *name;
	const struct signature *signature;
};

struct allocator {
	const char *name;
	const char *const
		*markers; /* it defines one of these functions, perhaps with a prefix; ends with NULL */
	const struct entry_point *extras; /* what it has beyond malloc_family, with any prefix; may be NULL */
	bool is_libc;
};

extern const struct signature sig_malloc, sig_calloc, sig_memalign, sig_posix_memalign, sig_realloc,
	sig_reallocarray, sig_free, sig_new, sig_trim;

extern const struct entry_point malloc_family[], mapping_functions[], libc_mapping_functions[], cxx_operators[];
extern const struct allocator glibc_allocator, musl_allocator, jemalloc_allocator, mimalloc_allocator,
	tcmalloc_allocator;

/** Finds the allocator in @module, if it has one, and all else that is to be probed there. */
survey_function allocators_survey;

/** The size that a call with @args asks for. */
static inline uint64_t spec_size(const struct probe_spec *spec, const uint64_t *args)
{
	uint64_t size_bytes = args[spec->size - ARG0];
	if (spec->count && ckd_mul(&size_bytes, size_bytes, args[spec->count - ARG0]))
		return UINT64_MAX;
	return size_bytes;
}
