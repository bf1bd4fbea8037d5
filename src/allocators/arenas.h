/* Arenas and their operations, in the same terms for every allocator. */
#pragma once

#include "allocators/tally.h"
#include "target/bulk.h"

/** In the order of jemalloc's table of hooks. */
enum extent_operation {
	EXTENT_ALLOC,
	EXTENT_DALLOC,
	EXTENT_DESTROY,
	EXTENT_COMMIT,
	EXTENT_DECOMMIT,
	EXTENT_PURGE_LAZY,
	EXTENT_PURGE_FORCED,
	EXTENT_SPLIT,
	EXTENT_MERGE,
	EXTENT_OPERATIONS,
};
enum extent_purpose { PURPOSE_NONE, PURPOSE_METADATA, PURPOSE_GROWTH, PURPOSE_EXACT, EXTENT_PURPOSES };
enum extent_cause {
	CAUSE_ALLOCATION,
	CAUSE_FREE,
	CAUSE_DECAY,
	CAUSE_BACKGROUND,
	CAUSE_EXPLICIT,
	CAUSE_UNKNOWN,
	EXTENT_CAUSES
};
/** The in/out flags of an alloc hook. */
enum { FLAG_ZERO_IN = 1, FLAG_COMMIT_IN = 2, FLAG_ZERO_OUT = 4, FLAG_COMMIT_OUT = 8, FLAGS_KNOWN = 16 };

/** Each ends with NULL. */
extern const char *const operation_names[], *const purpose_names[], *const cause_names[];

/** In place of an index: glibc's blocks that have a mapping of their own, and whatever could not be placed. */
enum { ARENA_MMAPPED = -2, ARENA_UNKNOWN = -1 };

struct extent_event {
	uint64_t ms;
	remote_addr address;
	uint64_t size_bytes;
	uint64_t alignment;     /* asked of an alloc hook */
	int64_t resident_bytes; /* of the range, just before a release; negative if not known */
	const char *allocator;
	const char *call; /* what the application had called; NULL if that is not known */
	uint32_t tid;
	uint32_t node; /* the application's stack */
	int32_t arena;
	uint8_t operation, purpose, cause, flags;
	bool from_hook, ok;
	bool keeps_pages; /* it is half of an mremap(), or a hook that has left them resident */
};

static inline bool operation_releases(enum extent_operation operation)
{
	return operation != EXTENT_ALLOC && operation != EXTENT_COMMIT && operation < EXTENT_SPLIT;
}

enum extent_state {
	STATE_ACTIVE,
	STATE_DIRTY,
	STATE_MUZZY,
	STATE_RETAINED,
	STATE_RESERVED,
	STATE_METADATA,
	STATE_HEAP,
	EXTENT_STATES
};

struct extent {
	struct remote_range range;
	uint8_t state;
};

struct size_class {
	uint64_t blocks, slots, slabs;
	uint64_t live_bytes, resident_bytes, pinned_bytes;
};

enum arena_figure {
	ARENA_RESERVED,
	ARENA_COMMITTED,
	ARENA_RESIDENT,
	ARENA_ACTIVE,
	ARENA_DIRTY,
	ARENA_MUZZY,
	ARENA_RETAINED,
	ARENA_METADATA,
	ARENA_ABANDONED,
	ARENA_LIVE,
	ARENA_FREE,
	ARENA_CACHED,
	ARENA_PINNED,
	ARENA_RETURNABLE,
	ARENA_UNTRIMMABLE_TOP,
	ARENA_RESIDENT_RETAINED,
	ARENA_THREADS,
	ARENA_DIRTY_DECAY_MS,
	ARENA_MUZZY_DECAY_MS,
	ARENA_IDLE_MS, /* since its decay last advanced */
	ARENA_FIGURES,
};
#define FIGURE_UNKNOWN INT64_MIN

struct arena {
	const char *allocator;
	int32_t index;
	int64_t figures[ARENA_FIGURES];
	struct remote_range record; /* its own structure, if that lies among the variables of a module */
	remote_addr hook_table;     /* 0 unless it has one of the application's */
	remote_addr hooks[EXTENT_OPERATIONS];
	GArray *extents; /* struct extent; neighbours in one state are joined */
	GArray *classes; /* struct size_class, by class_index(); most are empty */
};

enum { BLOCK_LIST_ROWS = 1 << 14 };

/** Blocks of one size, side by side. */
struct block_row {
	remote_addr start;
	uint64_t shape; /* not bit-fields, which gcc would read before it writes them */
};

enum { BLOCK_COUNT_BITS = 16 };

/** @count is at most 2^BLOCK_COUNT_BITS. Blocks that are absurdly large come out empty. */
static inline struct block_row block_row_of(struct remote_range first, uint64_t count)
{
	uint64_t size_bytes = first.end - first.start;
	return (struct block_row){ first.start, size_bytes >> (64 - BLOCK_COUNT_BITS)
							? 0
							: size_bytes << BLOCK_COUNT_BITS | (count - 1) };
}

static inline uint64_t block_row_size(const struct block_row *row)
{
	return row->shape >> BLOCK_COUNT_BITS;
}

static inline struct remote_range block_row_span(const struct block_row *row)
{
	return (struct remote_range){
		row->start, row->start + block_row_size(row) * (row->shape % (1 << BLOCK_COUNT_BITS) + 1)
	};
}

/** The blocks that an allocator has handed out, a part at a time. */
struct block_list {
	struct block_row *rows;
	size_t count;
	/** Takes the rows, and leaves room for BLOCK_LIST_ROWS. */
	void (*hand_over)(struct block_list *list);
	GArray *cached; /* struct remote_range: those that have turned out to be in a thread's cache */
};

/** @list may be NULL. */
static inline void block_list_add(struct block_list *list, struct block_row row)
{
	if (!list)
		return;
	list->rows[list->count] = row;
	if (++list->count == BLOCK_LIST_ROWS)
		list->hand_over(list);
}

/** What the readers of one process fill in. */
struct reading {
	struct tally tally;
	GPtrArray *arenas;
	GPtrArray *notes; /* each says what is wrong with the figures, in a sentence */
	bool partial;
	bool missed_heaps;            /* any anonymous memory may be the allocator's */
	struct block_list *blocks;    /* NULL unless somebody wants them */
	struct glibc_bins *late_bins; /* if not NULL, long fast bins are left to this, and count as live */
	const GArray
		*skipped; /* struct remote_range: heaps within one of these count as live, unread; or NULL */
	GArray *gaps;     /* struct remote_range: within an arena's extents, but the program's own */
	memory_room room;
};

/** With the figures in the mask @measured at 0, and the others unknown. */
struct arena *reading_add_arena(struct reading *reading, const char *allocator, int32_t index,
				uint32_t measured);
void arena_free(void *arena);
void arena_add_extent(struct arena *arena, struct remote_range range, enum extent_state state);
/** Claims for @arena, and returns, what is resident of @range. */
uint64_t arena_claim(struct reading *reading, struct arena *arena, struct remote_range range,
		     enum ledger_row row);
/** Says once that the figures are incomplete, and why. */
[[gnu::format(printf, 2, 3)]] void reading_fall_short(struct reading *reading, const char *format, ...);

/** Classes are 8 bytes apart up to 128, and then four to each doubling, which includes all of jemalloc's. */
enum { CLASS_COUNT = 16 + 4 * 41 };

static inline unsigned class_index(uint64_t size_bytes)
{
	uint64_t last = CLAMP(size_bytes, 1, 1ULL << 48) - 1;
	if (last < 128)
		return (unsigned)last / 8;
	unsigned top = 63 - (unsigned)__builtin_clzll(last);
	return 16 + 4 * (top - 7) + (unsigned)(last >> (top - 2) & 3);
}

uint64_t class_size(unsigned index);

static inline struct size_class *arena_class(struct arena *arena, uint64_t size_bytes)
{
	return &g_array_index(arena->classes, struct size_class, class_index(size_bytes));
}

/** A way to read the target that brings no page in. */
struct peeker {
	bool (*read)(void *data, remote_addr address, void *buffer, size_t size_bytes);
	void *data;
};

struct peeker peeker_of_target(const struct target *target);
struct peeker peeker_of_residency(struct residency *residency);
/** For many small reads that are close together. */
struct peeker peeker_with_cache(struct residency *residency);
/** 0 if it cannot be read. */
uint64_t peek_word(const struct peeker *peeker, remote_addr address);
