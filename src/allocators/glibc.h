/*
 * glibc's malloc, from 2.31 on, found with no symbols. Every pointer and size in it may be wrong, or be
 * changing.
 */
#pragma once

#include "allocators/arenas.h"

enum { GLIBC_HEAP_BYTES = 64 << 20, CHUNK_HEADER_BYTES = 16, CHUNK_MIN_BYTES = 32 };
enum { CHUNK_FOLLOWS_USED = 1, CHUNK_IS_MMAPPED = 2, CHUNK_IN_THREAD_ARENA = 4, CHUNK_FLAGS = 15 };

enum { SMALL_CACHED_SIZES = 64 };
enum {
	GLIBC_FIGURES = 1U << ARENA_RESERVED | 1U << ARENA_COMMITTED | 1U << ARENA_RESIDENT | 1U << ARENA_LIVE |
			1U << ARENA_FREE | 1U << ARENA_CACHED | 1U << ARENA_PINNED | 1U << ARENA_RETURNABLE |
			1U << ARENA_UNTRIMMABLE_TOP
};

/** Adds its arenas to @reading. False if there is none among the variables in @data. */
bool glibc_read(struct remote_range data, struct reading *reading);
/** The arena of the thread heap at @heap, counting in the order of creation; or ARENA_UNKNOWN. */
int32_t glibc_arena_of_heap(const struct peeker *peeker, struct remote_range data, remote_addr heap);

/** Whether a thread's function has returned, or has called pthread_exit(). False under another libc. */
bool glibc_thread_has_finished(const struct peeker *peeker, remote_addr control_block);
/** Where an ended thread's control block has its result and argument, if it was joined or detached; else empty.
 */
struct remote_range glibc_reaped_result(const struct peeker *peeker, remote_addr control_block);

static inline uint64_t glibc_block_bytes(uint64_t size_bytes)
{
	return MAX(align_up(size_bytes + sizeof(uint64_t), CHUNK_HEADER_BYTES), CHUNK_MIN_BYTES);
}

/* glibc_chunks.c */

/** Chunks that follow each other with no gap. */
struct chunk_row {
	struct arena *arena;
	struct remote_range range;     /* from the first chunk to the end of the last */
	remote_addr top;               /* the last chunk, if that is the arena's top; else 0 */
	GArray *fast;                  /* the chunks in fast bins, by address */
	const struct glibc_bins *bins; /* if not NULL, the walk fills @fast from these */
};

/** Accounts for each chunk. Appends to @caches the address of each that has the size of a thread's cache. */
void glibc_walk_chunks(struct reading *reading, const struct chunk_row *row, GArray *caches);

/* glibc_lists.c */

/** From 2.32, a link is mixed with this for the address at which it is stored. */
static inline uint64_t glibc_link_mask(remote_addr block)
{
	return block >> 12;
}

/** A list of chunks of one size, whose links lead to @link_offset from their chunks. */
struct glibc_list {
	remote_addr first;
	uint64_t link_offset, size_bytes, limit;
};

enum list_end { LIST_WHOLE, LIST_BROKEN, LIST_LONGER };

/** Appends its chunks, up to its limit. Finds out whether links @are_plain, and starts from that guess. */
enum list_end glibc_follow_list(const struct peeker *peeker, struct glibc_list list, bool *are_plain,
				GArray *chunks);

/* glibc_unlisted.c */

/** The end of glibc's parameters, whose start has varied. */
struct glibc_totals {
	uint64_t mapped_bytes, most_mapped_bytes;
	remote_addr main_start;
	uint64_t cached_sizes, cached_bytes, cached_chunks;
};

bool glibc_find_totals(struct reading *reading, struct remote_range data, struct glibc_totals *totals);
/** Call once all heaps are claimed. @totals is NULL if they were not found. */
void glibc_read_mapped_blocks(struct reading *reading, const struct glibc_totals *totals);
/** The `struct remote_range`s of a main arena that started at @first, which may be 0. */
GArray *glibc_find_pieces(struct reading *reading, remote_addr first, struct remote_range top);
