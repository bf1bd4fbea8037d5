/*
 * jemalloc's private structures, found with no symbols and no calls. Every pointer in them may be wrong, or be
 * changing.
 */
#pragma once

#include "probes/event.h"

#include "allocators/arenas.h"

enum { JEMALLOC_MAX_ARENAS = 4095, JEMALLOC_MAX_CLASSES = 256 };
enum { RTREE_BITS = 18, RTREE_LEAF_SPAN_BITS = 30, METADATA_UNIT_BYTES = 2 << 20, SLAB_BITMAP_WORDS = 8 };

/** One copy of jemalloc in a process. It is plain data, which another thread may be given. */
struct jemalloc {
	const char *version;
	const struct jemalloc_layout *layout; /* NULL for a version that memspy does not know */
	struct remote_range data;             /* its module's variables */
	/* What jemalloc_discover() finds. The offsets are within an arena, and 0 if not found. */
	bool found;
	remote_addr root, arenas, default_hooks;
	uint32_t base_at, mapped_at, abandoned_at, decay_at[2];
	uint32_t class_count;
	uint64_t class_sizes[JEMALLOC_MAX_CLASSES];
};

/** An extent's record. */
struct jemalloc_extent {
	struct remote_range range;
	remote_addr block;    /* where a large block starts within it */
	uint64_t class_bytes; /* 0 unless the application has it */
	uint64_t free_slots[SLAB_BITMAP_WORDS];
	uint16_t arena;
	uint8_t state; /* enum extent_state; EXTENT_STATES while it is being changed */
	bool is_slab, committed, from_hpa;
};

struct jemalloc_arena {
	remote_addr address, base, hooks;
	uint32_t index, threads;
	int64_t decay_ms[2], abandoned_bytes, idle_ms; /* each may be FIGURE_UNKNOWN */
};

void jemalloc_init(struct jemalloc *jemalloc, const char *version, struct remote_range data);
/** Fails before jemalloc's first use, and if its structures are not as its version promises. */
bool jemalloc_discover(struct jemalloc *jemalloc, const struct target *target);

/** Appends a `struct jemalloc_arena` for each arena that exists. */
void jemalloc_list_arenas(const struct jemalloc *jemalloc, const struct peeker *peeker, GArray *arenas);
bool jemalloc_arena(const struct jemalloc *jemalloc, const struct peeker *peeker, uint32_t index,
		    struct jemalloc_arena *arena);
/** Appends the `struct remote_range` of each metadata block of the arena with @base. */
bool jemalloc_list_metadata(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr base,
			    GArray *blocks);
/** The arena whose metadata block starts at @address, or ARENA_UNKNOWN. */
int32_t jemalloc_metadata_owner(const struct peeker *peeker, remote_addr address);

/** The address of the record in a word of the radix tree. */
remote_addr jemalloc_record_in(const struct jemalloc *jemalloc, uint64_t leaf_word);
bool jemalloc_extent_at(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr record,
			struct jemalloc_extent *extent);
/** The extent that has the page at @address as its first or last. */
bool jemalloc_extent_of(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr address,
			struct jemalloc_extent *extent);

static inline bool jemalloc_is_background_thread(const char *thread_name)
{
	return g_str_has_prefix(thread_name, "jemalloc_bg_thd");
}

/** Adds its arenas to @reading. */
void jemalloc_read(const struct jemalloc *jemalloc, struct reading *reading);
/** The size that it gives a request for @size_bytes. */
uint64_t jemalloc_block_bytes(const struct jemalloc *jemalloc, uint64_t size_bytes);

/** The arena that a call of mallctl() or mallctlbymib() resets or destroys; negative if it does neither. */
int32_t jemalloc_discarded_arena(const struct target *target, const struct probe_spec *spec,
				 const uint64_t *args);

/** Such as "5.3.0-0-g54eaed1d8b56b1aa528be3bdd1877e59c56fa90c", interned; NULL if @image holds no jemalloc. It
 * survives stripping and static linking. Any thread may call this. */
const char *jemalloc_find_version(const struct image *image);
