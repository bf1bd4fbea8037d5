/* What the allocators of one process have done with their arenas. */
#pragma once

#include "allocators/arenas.h"
#include "heap/range_set.h"

enum { EXTENT_LOG_SIZE = 10240 };

struct arena_history {
	const char *allocator;
	int32_t index;
	struct operation_count {
		uint64_t calls, ok, bytes;
	} operations[EXTENT_OPERATIONS];
	uint64_t purged_bytes;    /* given back at once, by any operation */
	uint64_t refaulted_bytes; /* an estimate of how much of that has been touched again */
	uint64_t suspected_bytes; /* given back twice, with no look in between */
	uint64_t explicitly_purged_bytes;
	uint64_t uncommitted_growths, misaligned_allocs;
	remote_addr first_metadata;
	bool is_destroyed;
};

struct extents {
	GPtrArray *arenas;
	GTree *mapped;            /* what each arena has got from the kernel or a hook, and not given up */
	GTree *purged;            /* what each has purged, and is not known to have touched since */
	struct extent_event *log; /* a ring */
	uint64_t event_count, faults;
	uint64_t purged_bytes, refaulted_bytes;
};

void extents_init(struct extents *extents);
void extents_clear(struct extents *extents);
/** The program is gone, and its arenas with it. The log stays. */
void extents_end_program(struct extents *extents);
/** For a forked child: takes over one of the parent's @mapped ranges. */
void extents_inherit(struct extents *extents, const struct owned_range *mapped);
/** An extent_listener. */
void extents_add(void *extents, const struct extent_event *event);
/** Counts as refaulted what was suspected of it, as far as the process's count of page @faults has risen. */
void extents_note_faults(struct extents *extents, uint64_t faults);
/** Counts as refaulted what @residency, which was taken at @taken_ms, shows to be back. */
void extents_note_residency(struct extents *extents, const struct residency *residency, uint64_t taken_ms);
/** NULL if that arena has done nothing. */
struct arena_history *extents_history(const struct extents *extents, const char *allocator, int32_t index);

/** @number is one of the last EXTENT_LOG_SIZE. */
static inline struct extent_event *extents_event(const struct extents *extents, uint64_t number)
{
	return &extents->log[number % EXTENT_LOG_SIZE];
}
