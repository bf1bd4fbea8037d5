/* A growing array in a mapping of its own: it starts as zeros, grows without copying, and uses huge pages. */
#pragma once

#include "target/bulk.h"

#include <glib.h>
#include <stddef.h>

struct segment {
	void *base;
	size_t size_bytes;
};

/** May move @base. Aborts if there is no memory, as g_malloc() does. */
void segment_grow(struct segment *segment, size_t size_bytes);
/** The memory that a segment takes for so much. */
size_t segment_footprint(size_t used_bytes);
struct segment segment_copy(const struct segment *segment, size_t used_bytes);
/** Gives back the pages behind @used_bytes. */
void segment_shrink(struct segment *segment, size_t used_bytes);
/** Frees @segment, whose first @used_bytes go to the page boundary @to in another, with no copy. */
void segment_move(struct segment *segment, size_t used_bytes, void *to);
void segment_free(struct segment *segment);

static inline void *segment_reserve(struct segment *segment, size_t size_bytes)
{
	if (G_UNLIKELY(size_bytes > segment->size_bytes))
		segment_grow(segment, size_bytes);
	return segment->base;
}
