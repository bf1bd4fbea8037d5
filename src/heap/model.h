/* The insides of a heap, and the steps that every event takes. For this folder alone. */
#pragma once

#include "allocators/entry_points.h"
#include "heap/heap.h"
#include "heap/live_table.h"

#include <math.h>

enum { COHORT_MS = 100, COHORT_CACHE_SIZE = 1 << 12, MAX_PENDING_RESIZES = 8 };
enum { SITE_LOSS_COUNTERS = SITE_INDIRECT_BYTES - SITE_LOST_BLOCKS + 1 };

struct site {
	uint64_t calls, bytes, largest, live_blocks, live_bytes, peak_bytes, temporary, lifetime_ms;
	/* @bytes_at_peak holds only if the heap has not peaked since; if it has, the answer is @live_bytes. */
	uint64_t bytes_at_peak, heap_peak_seen;
	uint32_t node;
	uint32_t newest_cohort;
	uint32_t histogram; /* 0 while all its blocks are in one size class */
	uint8_t heap;
	uint8_t ending;
	bool changed;
	bool has_findings : 1;
	bool has_past_losses : 1;
};

/**
 * The live blocks that one thread has made at one site at about one time. A block needs to name only this. A
 * site's cohorts form a ring by age, which gives its oldest block without a search.
 */
struct cohort {
	uint64_t born_ms : 40;
	uint64_t thread : 24;
	uint32_t site;
	uint32_t live_blocks;
	uint32_t older, newer;
};

/** A block whose address is free for reuse while its realloc has not returned. */
struct pending_block {
	remote_addr address;
	struct live_block block;
};

struct thread_record {
	struct thread_view view;
	remote_addr last_made[HEAP_KINDS];
	uint32_t lane_count;
	uint32_t serial;
	bool unlisted; /* it is added to the sum of ended threads once it has no live block */
	uint32_t pending_count;
	struct pending_block pending[MAX_PENDING_RESIZES];
	struct pool_resize {
		remote_addr address;
		struct live_block block;
		uint64_t key;
		uint8_t kind;
	} resizing;        /* the same for a pool */
	GArray *unmapping; /* the same for munmap() and mremap(); may be NULL */
};

struct heap_lane {
	uint32_t thread;
	uint32_t depth;
	uint32_t latest; /* the node of its last return */
	uint32_t *memos; /* RECORDER_MEMOS nodes; NULL until one is used */
	uint32_t
		nodes[RECORDER_STACK_CAPACITY + 1]; /* of the last stack that was not recalled, from the root */
};

struct heap {
	const struct catalog *catalog;
	struct heap_setup setup;
	uint64_t now_ms;
	uint64_t sealed_ms; /* no block joins a cohort from before this, and @now_ms does not stay behind it */
	uint64_t open_ms;   /* the birth of the oldest cohorts that take blocks */
	uint64_t random;
	struct heap_totals totals[HEAP_KINDS];
	uint64_t recent_peak_bytes;
	uint64_t damaged_events;

	struct stack_tree stacks;
	struct segment sites, changed_sites, histograms, cohorts;
	uint32_t site_count, changed_count, histogram_count, cohort_count, free_cohort;
	uint32_t cohort_cache[COHORT_CACHE_SIZE];
	struct live_table live;

	GArray *threads;                     /* struct thread_record */
	GHashTable *living;                  /* tid to index */
	GArray *free_threads;                /* indexes */
	uint32_t listed_ended;               /* ended threads that keep a record of their own */
	GPtrArray *lanes;                    /* struct heap_lane, or NULL */
	GTree *mappings;                     /* struct pending_block, by range */
	GHashTable *other_sites[HEAP_KINDS]; /* node to site, for each heap but malloc */
	GHashTable *findings;                /* site to struct findings */
	GHashTable *discards;                /* a thread to the blocks of the arena that it is resetting */
	GHashTable *contexts;                /* node to struct call_context */
	struct pool_heap *pools;
	struct lookout *lookout;
	struct extents extents;
	uint32_t thread_serial, inherited_serial; /* threads up to the latter were those of a parent */
};

static inline struct site *site_at(const struct heap *heap, uint32_t id)
{
	return (struct site *)heap->sites.base + id;
}

static inline struct cohort *cohort_at(const struct heap *heap, uint32_t id)
{
	return (struct cohort *)heap->cohorts.base + id;
}

static inline struct thread_record *thread_at(const struct heap *heap, uint32_t index)
{
	return &g_array_index(heap->threads, struct thread_record, index);
}

static inline uint64_t event_arg(const struct raw_event *event, uint8_t argument)
{
	return event->args[argument - ARG0];
}

/* sites.c */

/** @node is the latest of @lane. */
uint32_t site_new(struct heap *heap, size_t kind, uint32_t node, const struct heap_lane *lane);
/** Its calls by size class. If it had no such table, one is made, and is all zeros. */
uint64_t *site_histogram(struct heap *heap, struct site *site);
void site_count_class(struct heap *heap, struct site *site, unsigned class, uint64_t calls);
void site_set_finding(struct heap *heap, uint32_t id, enum site_counter counter, uint64_t value);
/** Sets what a site has lost in this program; what it has lost in earlier ones is added. */
void site_set_losses(struct heap *heap, uint32_t id, const uint64_t losses[SITE_LOSS_COUNTERS]);
/** Drops its findings. With @keeps_losses, its losses so far stay through all later programs. */
void site_end_program(struct heap *heap, uint32_t id, bool keeps_losses);
void sites_change_all(struct heap *heap);

/* pools.c */
void pools_init(struct heap *heap);
void pools_copy(struct heap *copy, const struct heap *heap);
void pools_clear(struct heap *heap);
void pools_apply(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane, uint32_t node);
/** 1 + the number of the pool, or of the pool @only if that is not 0, inside whose call the stack @node is; or
 * 0. */
uint8_t pools_enclosing(const struct heap *heap, uint32_t node, uint8_t only);
/** NULL for the mmap heap. */
const struct live_table *heap_live_table(const struct heap *heap, size_t kind);

/* contexts.c */
/** Hands a return to the lookout. Returns whether the call was not the application's own. */
bool context_interpret(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
		       uint32_t node);

/*
 * A sample stands for 1/p blocks, where p was its chance. Counters are whole numbers, so that is rounded up or
 * down at random, with the right odds, and the top bit of the block's size remembers which.
 */
static constexpr uint64_t ROUNDED_UP = 1ULL << 47;
static constexpr uint64_t MAX_BLOCK_BYTES = ROUNDED_UP - 1;

static inline double sample_weight(const struct heap *heap, uint64_t size_bytes)
{
	return -1 / expm1(-(double)arch_sampled_bytes(size_bytes) / (double)heap->setup.sample_bytes);
}

/** For a block of the malloc heap. Leaves its plain size in @block. */
static inline uint64_t block_weight(const struct heap *heap, struct live_block *block)
{
	if (G_LIKELY(!heap->setup.sample_bytes))
		return 1;
	bool rounded_up = block->size_bytes & ROUNDED_UP;
	block->size_bytes &= MAX_BLOCK_BYTES;
	return (uint64_t)sample_weight(heap, block->size_bytes) + rounded_up;
}

/* threads.c */

void threads_init(struct heap *heap);
void threads_copy_as_ended(struct heap *copy, const struct heap *heap);
void threads_clear(struct heap *heap);
void threads_open_lane(struct heap *heap, uint16_t lane, uint32_t tid);
/** @name may be NULL. */
void threads_close_lane(struct heap *heap, uint16_t lane, const char *name);
void threads_unlist(struct heap *heap, uint32_t index);

/* mappings.c */

void mappings_init(struct heap *heap);
void mappings_copy(struct heap *copy, const struct heap *heap);
void mappings_clear(struct heap *heap);
/** @node is the stack of a return. */
void mappings_apply(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
		    uint32_t node);

static inline uint64_t site_bytes_at_peak(const struct site *site, const struct heap_totals *totals)
{
	return site->heap_peak_seen == totals->peak_bytes ? site->bytes_at_peak : site->live_bytes;
}

/** Call before a site's live bytes change. */
static inline void site_touch(struct heap *heap, struct site *site, uint32_t id,
			      const struct heap_totals *totals)
{
	site->bytes_at_peak = site_bytes_at_peak(site, totals);
	site->heap_peak_seen = totals->peak_bytes;
	if (G_UNLIKELY(!site->changed)) {
		site->changed = true;
		((uint32_t *)heap->changed_sites.base)[heap->changed_count++] = id;
	}
}

static inline bool cohort_takes(const struct heap *heap, const struct cohort *cohort, uint32_t site,
				uint32_t thread)
{
	return cohort->site == site && cohort->thread == thread && cohort->born_ms >= heap->open_ms;
}

static inline uint32_t cohort_join(struct heap *heap, uint32_t site_id, uint32_t thread)
{
	struct site *site = site_at(heap, site_id);
	uint32_t newest = site->newest_cohort;
	if (cohort_takes(heap, cohort_at(heap, newest), site_id, thread))
		return newest;
	// Threads that take turns at a site would otherwise start a cohort with each block.
	uint32_t *cached = &heap->cohort_cache[(site_id + thread * 0x9e3779b9) % COHORT_CACHE_SIZE];
	if (newest && cohort_takes(heap, cohort_at(heap, *cached), site_id, thread))
		return *cached;
	uint32_t id = heap->free_cohort;
	if (id) {
		heap->free_cohort = cohort_at(heap, id)->older;
	} else {
		id = heap->cohort_count++;
		segment_reserve(&heap->cohorts, heap->cohort_count * sizeof(struct cohort));
	}
	uint32_t oldest = newest ? cohort_at(heap, newest)->newer : id;
	newest = newest ? newest : id;
	*cohort_at(heap, id) = (struct cohort){ heap->now_ms, thread, site_id, 0, newest, oldest };
	cohort_at(heap, newest)->newer = cohort_at(heap, oldest)->older = id;
	return *cached = site->newest_cohort = id;
}

static inline void cohort_dissolve(struct heap *heap, struct site *site, uint32_t id)
{
	struct cohort *cohort = cohort_at(heap, id);
	cohort_at(heap, cohort->older)->newer = cohort->newer;
	cohort_at(heap, cohort->newer)->older = cohort->older;
	if (site->newest_cohort == id)
		site->newest_cohort = cohort->older == id ? 0 : cohort->older;
	cohort->site = 0;
	cohort->older = heap->free_cohort;
	heap->free_cohort = id;
}

/** Counts a new block at @address, as @weight blocks. */
static inline struct live_block block_make(struct heap *heap, size_t kind, uint32_t site_id, uint32_t maker,
					   remote_addr address, uint64_t size_bytes, uint64_t weight)
{
	struct heap_totals *totals = &heap->totals[kind];
	struct site *site = site_at(heap, site_id);
	site_touch(heap, site, site_id, totals);
	unsigned class = size_class_of(size_bytes);
	if (site->histogram || (site->calls && class != size_class_of(site->largest)))
		site_count_class(heap, site, class, weight);
	site->calls += weight;
	site->bytes += weight * size_bytes;
	site->largest = MAX(site->largest, size_bytes);
	site->live_blocks += weight;
	site->live_bytes += weight * size_bytes;
	site->peak_bytes = MAX(site->peak_bytes, site->live_bytes);

	totals->calls += weight;
	totals->calls_by_ending[site->ending] += weight;
	totals->bytes += weight * size_bytes;
	totals->largest = MAX(totals->largest, size_bytes);
	totals->live_blocks += weight;
	totals->live_bytes += weight * size_bytes;
	totals->peak_ms = totals->live_bytes > totals->peak_bytes ? heap->now_ms : totals->peak_ms;
	totals->peak_bytes = MAX(totals->peak_bytes, totals->live_bytes);

	struct thread_record *thread = thread_at(heap, maker);
	thread->last_made[kind] = address;
	if (kind == HEAP_MALLOC) {
		heap->recent_peak_bytes = MAX(heap->recent_peak_bytes, totals->live_bytes);
		thread->view.counters[THREAD_CALLS] += weight;
		thread->view.counters[THREAD_BYTES] += weight * size_bytes;
		thread->view.counters[THREAD_LIVE_BLOCKS] += weight;
		thread->view.counters[THREAD_LIVE_BYTES] += weight * size_bytes;
	}
	uint32_t cohort = cohort_join(heap, site_id, maker);
	cohort_at(heap, cohort)->live_blocks++;
	return (struct live_block){ size_bytes, cohort };
}

/** Counts the end of the block at @address. With an address of 0 it is never a temporary. */
static inline void block_end(struct heap *heap, size_t kind, remote_addr address, struct live_block block,
			     uint64_t weight)
{
	struct heap_totals *totals = &heap->totals[kind];
	struct cohort *cohort = cohort_at(heap, block.cohort);
	uint32_t maker = cohort->thread;
	struct thread_record *thread = thread_at(heap, maker);
	struct site *site = site_at(heap, cohort->site);
	bool temporary = address && thread->last_made[kind] == address;
	site_touch(heap, site, cohort->site, totals);
	site->live_blocks -= weight;
	site->live_bytes -= weight * block.size_bytes;
	site->temporary += temporary;
	site->lifetime_ms += weight * (heap->now_ms - cohort->born_ms);
	totals->live_blocks -= weight;
	totals->live_bytes -= weight * block.size_bytes;
	totals->temporary += temporary;
	if (--cohort->live_blocks == 0)
		cohort_dissolve(heap, site, block.cohort);
	if (kind == HEAP_MALLOC) {
		thread->view.counters[THREAD_LIVE_BYTES] -= weight * block.size_bytes;
		if ((thread->view.counters[THREAD_LIVE_BLOCKS] -= weight) == 0 && G_UNLIKELY(thread->unlisted))
			threads_unlist(heap, maker);
	}
}

/** Counts as freed any block of the malloc heap at @address. */
void heap_drop_block(struct heap *heap, remote_addr address);
