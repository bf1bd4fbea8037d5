/* Arrays of millions of rows, for which page faults and qsort() would be most of what a process or a user
 * waits. */
#pragma once

#include <glib.h>
#include <stdatomic.h>
#include <stdint.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

/** The bytes that some work may still use, on any of its threads. */
typedef _Atomic int64_t memory_room;

/** False once too much has been used. */
static inline bool room_take(memory_room *room, uint64_t size_bytes)
{
	return (*room -= (int64_t)size_bytes) >= 0;
}

/** Once too much has been used, something has been left out, so the room stays negative. */
static inline void room_give_back(memory_room *room, uint64_t size_bytes)
{
	for (int64_t left = *room;
	     left >= 0 && !atomic_compare_exchange_weak(room, &left, left + (int64_t)size_bytes);)
		continue;
}

/** For a large table, before it is touched. */
void prefer_huge_pages(void *start, size_t size_bytes);
/** The same for all of a block from malloc(). */
void bulk_prefer_huge_block(void *block);
/** For @count more rows and a spare one, in an array that does not clear them. */
void bulk_make_room(GArray *array, size_t count);
/** Unlike g_array_set_size(), this frees the rest. */
void bulk_truncate(GArray *array, guint length);
/** Sorts rows by the uint64_t with which each starts. It is stable. */
void bulk_sort(GArray *array);
/** The same, with no memory for a second copy, and on several threads. */
void bulk_sort_unstably(GArray *array);
