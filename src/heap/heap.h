/* The model of one process's heaps, built from raw events. For the tracing thread alone. */
#pragma once

#include "allocators/lookout.h"
#include "allocators/pools.h"
#include "heap/extents.h"
#include "heap/stack_tree.h"

enum heap_kind { HEAP_MALLOC, HEAP_MMAP, HEAP_FIRST_POOL, HEAP_KINDS = HEAP_FIRST_POOL + MAX_POOLS };

/** Class 0 is up to 16 bytes, and each next one twice that. The last has no limit. */
enum { SIZE_CLASSES = 32 };

static inline unsigned size_class_of(uint64_t size_bytes)
{
	unsigned class = 60 - (unsigned)__builtin_clzll((size_bytes - (size_bytes != 0)) | 15);
	return MIN(class, SIZE_CLASSES - 1);
}

/** How a site's stack ends. */
enum stack_ending { STACK_WHOLE, STACK_TOO_DEEP, STACK_UNWINDING_FAILED, STACK_RECLAIMED, STACK_ENDINGS };

enum site_counter {
	SITE_CALLS,
	SITE_BYTES,
	SITE_LARGEST,
	SITE_LIVE_BLOCKS,
	SITE_LIVE_BYTES,
	SITE_PEAK_BYTES,
	SITE_BYTES_AT_PEAK,
	SITE_TEMPORARY,
	SITE_LIFETIME_MS, /* of all its freed blocks together */
	SITE_OLDEST_MS,   /* when its oldest and newest live blocks were made */
	SITE_NEWEST_MS,
	/* The rest come from a look at the process, and few sites have any. */
	SITE_RESIDENT_BYTES,
	SITE_PINNED_BYTES,
	SITE_LOST_BLOCKS,
	SITE_LOST_BYTES,
	SITE_INDIRECT_BYTES,
	SITE_SEGMENT_OF, /* a bit for each pool, by its heap, that carves up its blocks */
	SITE_COUNTERS,
	SITE_FIRST_FINDING = SITE_RESIDENT_BYTES,
};

/** A site as others see it. */
struct site_view {
	uint64_t counters[SITE_COUNTERS];
	const uint64_t
		*class_calls; /* SIZE_CLASSES of them; NULL if all its blocks are in the class of the largest */
	uint32_t node;
	uint8_t heap;
};

struct heap_totals {
	uint64_t calls, bytes, largest, live_blocks, live_bytes, peak_bytes, peak_ms, temporary;
	uint64_t calls_by_ending[STACK_ENDINGS];
	uint64_t resets, failed_calls; /* of a pool */
	uint64_t unseen_frees;         /* blocks whose address was handed out again with no free in between */
};

enum thread_counter {
	THREAD_CALLS,
	THREAD_BYTES,
	THREAD_FREES,
	THREAD_LIVE_BLOCKS,
	THREAD_LIVE_BYTES,
	THREAD_COUNTERS
};

/** Of the malloc heap. Live blocks belong to the thread that made them. */
struct thread_view {
	uint64_t counters[THREAD_COUNTERS];
	uint32_t tid; /* 0 for the sum of ended threads that are no longer listed */
	bool ended;
	char name[THREAD_NAME_BYTES];
};

struct heap;

struct heap_setup {
	uint64_t sample_bytes;  /* if not 0, each block of the malloc heap stands for several */
	const GPtrArray *pools; /* may be NULL */
};

/** Borrows @catalog and the pools. */
struct heap *heap_new(const struct catalog *catalog, struct heap_setup setup);
/** Has @lookout, which may be NULL, tell what hooks and mapping functions mean. It is to report to
 * heap_extents(). */
void heap_set_lookout(struct heap *heap, struct lookout *lookout);
struct extents *heap_extents(struct heap *heap);
size_t heap_kind_count(const struct heap *heap);
const char *heap_name(const struct heap *heap, size_t kind);
/** The stack of the last return that thread @tid has reported. */
uint32_t heap_last_stack(const struct heap *heap, uint32_t tid);
/** Whether a call with this stack is no allocator's. */
bool heap_stack_is_applications(struct heap *heap, uint32_t node);
/** Whether some thread is in the middle of a realloc(). */
bool heap_is_moving_a_block(const struct heap *heap);
/**
 * Drops the sites that have no live block, and their stacks. Sites and nodes get new numbers, and all count as
 * changed. Returns the old numbers, as uint32_t, of the sites that are now the first.
 */
GArray *heap_reclaim(struct heap *heap);
/** What its stacks and sites take. */
uint64_t heap_stack_bytes(const struct heap *heap);
/** How many mappings its tables take. */
unsigned heap_segment_count(const struct heap *heap);
/** The model for a forked child: the same blocks and counters, all of them changed, and no thread alive. */
struct heap *heap_fork(const struct heap *heap);
void heap_free(struct heap *heap);

/** @now_ms never decreases. */
void heap_apply(struct heap *heap, const struct raw_event *events, size_t count, uint64_t now_ms);
/** For a waiting thread, once all earlier events have been applied: its call may free a whole arena. */
void heap_note_discard(struct heap *heap, const struct waiting_call *call);
/** The size of the block at @address that a call with the arguments @given has returned. */
uint64_t heap_size_of_call(struct heap *heap, const struct probe_spec *spec, const uint64_t *given,
			   remote_addr address);
/** Returns a time before which all blocks so far were born, and no later one will be. */
uint64_t heap_seal(struct heap *heap);
/** The process has called exec: its blocks are gone and its threads have ended. */
void heap_end_program(struct heap *heap, uint64_t now_ms, bool keeps_losses);
/** The live blocks of the malloc heap that were not inherited at a fork. */
uint64_t heap_own_blocks(const struct heap *heap);
/** The allocations and frees of all threads that have had the id @tid and are still listed. */
uint64_t heap_thread_events(const struct heap *heap, uint32_t tid);

const struct heap_totals *heap_totals(const struct heap *heap, size_t kind);
/** The most that the malloc heap has held since this was last called. */
uint64_t heap_take_recent_peak(struct heap *heap);
/** Events that named a location which does not exist. */
uint64_t heap_damaged_events(const struct heap *heap);
const struct stack_tree *heap_stacks(const struct heap *heap);

/** Sites are numbered from 1, in order of appearance. */
uint32_t heap_site_count(const struct heap *heap);
struct site_view heap_site(const struct heap *heap, uint32_t id);
/** The numbers, as uint32_t, of the @count sites of @kind that are highest in @counter and not at 0; highest
 * first. */
GArray *heap_top_sites(const struct heap *heap, size_t kind, enum site_counter counter, size_t count);
/** The sites that have changed since this was last called, in the order in which they first did. */
const uint32_t *heap_take_changed_sites(struct heap *heap, size_t *count);

uint32_t heap_thread_count(const struct heap *heap);
struct thread_view *heap_thread(const struct heap *heap, uint32_t index);
