/* Where jemalloc keeps things, version by version, and how to find them in a stripped process. */
#include "allocators/jemalloc.h"

#include <string.h>
#include <time.h>

enum {
	WORD = sizeof(uint64_t),
	BASE_IN_BLOCK = 0xc0,
	HOOKS_IN_BASE = 8,
	DEFAULT_HOOKS_IN_BASE = 24,
	MAX_BASE_BYTES = 8 << 10,
	MAX_ARENA_WORDS = 20 << 10,
	MAX_METADATA_BLOCKS = 4096,
	DECAY_STEPS = 200,
	MUTEX_WORDS = 14,
	RECORD_BITMAP_AT = 8,
	MIN_CLASSES = 200,
};

typedef void offset_finder(struct jemalloc *jemalloc, remote_addr arena, const uint64_t *words,
			   remote_addr base);

struct jemalloc_layout {
	const char *version; /* how it starts */
	uint64_t leaf_flags;
	uint8_t state_shift, state_mask, class_shift;
	bool has_hpa; /* and a second table of hooks, for metadata */
	uint32_t blocks_in_base;
	offset_finder *find_offsets;
};

/** The index of the first of @words that is @value, or 0. */
static uint32_t index_of(const uint64_t *words, uint32_t from, uint64_t value)
{
	while (from < MAX_ARENA_WORDS && words[from] != value)
		from++;
	return from < MAX_ARENA_WORDS ? from : 0;
}

/** Each decay_t ends with a pointer to its statistics, which are at a fixed place. */
static void find_offsets_5_2(struct jemalloc *jemalloc, remote_addr arena, const uint64_t *words,
			     remote_addr base)
{
	enum { STATS_AT = 24, ABANDONED_AT = STATS_AT + 19 * WORD, TIME_BEFORE_STATS = 6 + DECAY_STEPS };
	jemalloc->base_at = index_of(words, 0, base) * WORD;
	jemalloc->mapped_at = STATS_AT;
	jemalloc->abandoned_at = ABANDONED_AT;
	for (size_t i = 0; i < 2; i++) {
		uint32_t at = index_of(words, TIME_BEFORE_STATS, arena + STATS_AT + (i + 1) * 3 * WORD);
		jemalloc->decay_at[i] = at ? (at - TIME_BEFORE_STATS) * WORD : 0;
	}
}

/** The page allocator ends with pointers to its statistics, the tree and the base; the index and the base
 * follow. */
static void find_offsets_5_3(struct jemalloc *jemalloc, remote_addr arena, const uint64_t *words,
			     remote_addr base)
{
	enum { WORDS_FROM_TIME = 8 + DECAY_STEPS, DECAY_WORDS = MUTEX_WORDS + 1 + WORDS_FROM_TIME };
	uint32_t at = 3;
	do
		at = index_of(words, at + 1, base);
	while (at && (words[at - 2] != base || words[at - 4] - arena >= (uint64_t)at * WORD));
	if (!at)
		return;
	jemalloc->base_at = at * WORD;
	remote_addr stats = words[at - 4] + WORD;
	jemalloc->mapped_at = (uint32_t)(stats - arena) + 7 * WORD;
	jemalloc->abandoned_at = jemalloc->mapped_at + WORD;
	at = index_of(words, 2 * DECAY_WORDS, stats);
	jemalloc->decay_at[1] = at ? (at - 1 - WORDS_FROM_TIME) * WORD : 0;
	jemalloc->decay_at[0] = at ? jemalloc->decay_at[1] - DECAY_WORDS * WORD : 0;
}

static const struct jemalloc_layout layouts[] = {
	{ "5.2.1-", 0x01, 16, 3, 18, false, (4 + MUTEX_WORDS) * WORD, find_offsets_5_2 },
	{ "5.3.", 0x7f, 17, 7, 20, true, (6 + MUTEX_WORDS) * WORD, find_offsets_5_3 },
};

void jemalloc_init(struct jemalloc *jemalloc, const char *version, struct remote_range data)
{
	*jemalloc = (struct jemalloc){ .version = version, .data = data };
	for (size_t i = 0; i < G_N_ELEMENTS(layouts); i++)
		if (g_str_has_prefix(version, layouts[i].version))
			jemalloc->layout = &layouts[i];
}

static bool read_block_header(const struct peeker *peeker, remote_addr address, struct remote_range *block,
			      remote_addr *next)
{
	uint64_t header[2];
	if (!peeker->read(peeker->data, address, header, sizeof header) || !header[0] ||
	    header[0] % METADATA_UNIT_BYTES || header[0] >> 40)
		return false;
	*block = (struct remote_range){ address, address + header[0] };
	*next = header[1];
	return true;
}

/** Follows the blocks from the newest to the first, which it returns; or 0. @blocks may be NULL. */
static remote_addr follow_blocks(const struct peeker *peeker, remote_addr next, GArray *blocks)
{
	struct remote_range block;
	for (int count = 0; count < MAX_METADATA_BLOCKS && read_block_header(peeker, next, &block, &next);
	     count++) {
		if (blocks)
			g_array_append_val(blocks, block);
		if (!next)
			return block.start;
	}
	return 0;
}

bool jemalloc_list_metadata(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr base,
			    GArray *blocks)
{
	guint before = blocks->len;
	remote_addr first =
		follow_blocks(peeker, peek_word(peeker, base + jemalloc->layout->blocks_in_base), blocks);
	if (first && base - first < ARCH_PAGE_BYTES)
		return true;
	g_array_set_size(blocks, before);
	return false;
}

int32_t jemalloc_metadata_owner(const struct peeker *peeker, remote_addr address)
{
	remote_addr first = follow_blocks(peeker, address, NULL);
	uint64_t base[2];
	// The index and the table are written after the block's header.
	return first && peeker->read(peeker->data, first + BASE_IN_BLOCK, base, sizeof base) &&
			       (uint32_t)base[0] < JEMALLOC_MAX_ARENAS && base[1]
		       ? (int32_t)base[0]
		       : ARENA_UNKNOWN;
}

/** A decay_t has its time, then a 200th of that in nanoseconds, then when it last advanced. */
static int64_t read_decay(const struct peeker *peeker, remote_addr address, int64_t *idle_ms)
{
	int64_t decay[3];
	if (!peeker->read(peeker->data, address, decay, sizeof decay) || decay[0] < -1 ||
	    decay[0] > INT32_MAX || (decay[0] > 0 && decay[1] != decay[0] * 1000000 / DECAY_STEPS))
		return FIGURE_UNKNOWN;
	int64_t now_ms = g_get_monotonic_time() / 1000;
	if (idle_ms && decay[0] > 0 && decay[2] > 0)
		*idle_ms = MAX(now_ms - decay[2] / 1000000, 0);
	return decay[0];
}

static bool read_arena(const struct jemalloc *jemalloc, const struct peeker *peeker, uint32_t index,
		       remote_addr address, struct jemalloc_arena *arena)
{
	remote_addr base = address ? peek_word(peeker, address + jemalloc->base_at) : 0;
	uint64_t start[2];
	if (!base || !peeker->read(peeker->data, base, start, sizeof start) || (uint32_t)start[0] != index)
		return false;
	*arena = (struct jemalloc_arena){ address,
					  base,
					  start[1],
					  index,
					  (uint32_t)peek_word(peeker, address),
					  { FIGURE_UNKNOWN, FIGURE_UNKNOWN },
					  FIGURE_UNKNOWN,
					  FIGURE_UNKNOWN };
	for (size_t i = 0; i < 2; i++)
		if (jemalloc->decay_at[i])
			arena->decay_ms[i] =
				read_decay(peeker, address + jemalloc->decay_at[i], i ? NULL : &arena->idle_ms);
	// A build without statistics counts nothing. The default hooks abandon nothing.
	uint64_t abandoned_bytes = peek_word(peeker, address + jemalloc->abandoned_at);
	bool counts = abandoned_bytes || peek_word(peeker, address + jemalloc->mapped_at) ||
		      peek_word(peeker, peek_word(peeker, jemalloc->arenas) + jemalloc->mapped_at);
	if (counts || arena->hooks == jemalloc->default_hooks)
		arena->abandoned_bytes = abandoned_bytes >> 47 ? FIGURE_UNKNOWN : (int64_t)abandoned_bytes;
	return true;
}

bool jemalloc_arena(const struct jemalloc *jemalloc, const struct peeker *peeker, uint32_t index,
		    struct jemalloc_arena *arena)
{
	return jemalloc->found && index < JEMALLOC_MAX_ARENAS &&
	       read_arena(jemalloc, peeker, index, peek_word(peeker, jemalloc->arenas + (uint64_t)index * WORD),
			  arena);
}

/** Returns whether every entry is an arena or empty. */
static bool list_from(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr table,
		      GArray *arenas)
{
	g_autofree uint64_t *entries = g_new0(uint64_t, JEMALLOC_MAX_ARENAS);
	bool clean = true;
	peeker->read(peeker->data, table, entries, (size_t)JEMALLOC_MAX_ARENAS * WORD);
	for (uint32_t index = 0; index < JEMALLOC_MAX_ARENAS; index++) {
		struct jemalloc_arena arena;
		if (read_arena(jemalloc, peeker, index, entries[index], &arena))
			g_array_append_val(arenas, arena);
		else
			clean &= !entries[index];
	}
	return clean;
}

void jemalloc_list_arenas(const struct jemalloc *jemalloc, const struct peeker *peeker, GArray *arenas)
{
	if (jemalloc->found)
		list_from(jemalloc, peeker, jemalloc->arenas, arenas);
}

remote_addr jemalloc_record_in(const struct jemalloc *jemalloc, uint64_t leaf_word)
{
	return leaf_word << 16 >> 16 & ~jemalloc->layout->leaf_flags;
}

bool jemalloc_extent_at(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr record,
			struct jemalloc_extent *extent)
{
	enum { SLAB = 1 << 12, COMMITTED = 1 << 13, HPA = 1 << 14 };
	const struct jemalloc_layout *layout = jemalloc->layout;
	uint64_t words[RECORD_BITMAP_AT + SLAB_BITMAP_WORDS];
	if (!record || !peeker->read(peeker->data, record, words, sizeof words) || words[1] >> 47 ||
	    words[2] >> 47)
		return false;
	unsigned state = words[0] >> layout->state_shift & layout->state_mask;
	uint8_t class = (uint8_t)(words[0] >> layout->class_shift);
	remote_addr start = align_down(words[1], ARCH_PAGE_BYTES);
	*extent = (struct jemalloc_extent){
		.range = { start, start + align_down(words[2], ARCH_PAGE_BYTES) },
		.block = words[1],
		.class_bytes = state == STATE_ACTIVE && class < jemalloc->class_count
				       ? jemalloc->class_sizes[class]
				       : 0,
		.arena = words[0] & JEMALLOC_MAX_ARENAS,
		.state = (uint8_t)(state <= STATE_RETAINED ? state : EXTENT_STATES),
		.is_slab = words[0] & SLAB,
		.committed = words[0] & COMMITTED,
		.from_hpa = layout->has_hpa && (words[0] & HPA),
	};
	memcpy(extent->free_slots, words + RECORD_BITMAP_AT, sizeof extent->free_slots);
	return extent->range.start < extent->range.end;
}

static uint64_t leaf_index(remote_addr address)
{
	return address / ARCH_PAGE_BYTES % (1 << RTREE_BITS);
}

bool jemalloc_extent_of(const struct jemalloc *jemalloc, const struct peeker *peeker, remote_addr address,
			struct jemalloc_extent *extent)
{
	if (!jemalloc->found || address >> 47)
		return false;
	remote_addr leaf = peek_word(peeker, jemalloc->root + (address >> RTREE_LEAF_SPAN_BITS) * WORD);
	uint64_t word = leaf ? peek_word(peeker, leaf + leaf_index(address) * WORD) : 0;
	return jemalloc_extent_at(jemalloc, peeker, jemalloc_record_in(jemalloc, word), extent) &&
	       range_contains(extent->range, address);
}

uint64_t jemalloc_block_bytes(const struct jemalloc *jemalloc, uint64_t size_bytes)
{
	// Its classes are ours, less those that are no multiple of its quantum.
	uint64_t rounded = class_size(class_index(size_bytes));
	return rounded > 8 && jemalloc->class_sizes[2] == 32 ? align_up(rounded, 16) : rounded;
}

/* Discovery */

struct search {
	struct jemalloc *jemalloc;
	const struct target *target;
	struct peeker peeker;
	remote_addr base; /* arena 0's */
	GArray *blocks;   /* its metadata, which holds the leaves of the tree */
};

/** Each is shown the words of the module's variables until it is true. */
typedef bool variable_test(struct search *search, remote_addr address, uint64_t word);

static bool find_word(struct search *search, struct remote_range range, variable_test *test)
{
	g_autoptr(GArray) runs = target_pages(search->target, range);
	for (const struct page_run *run = (const void *)runs->data;
	     run < (const struct page_run *)runs->data + runs->len; run++) {
		for (remote_addr page = run->range.start;
		     run->state == PAGES_ANONYMOUS && page < run->range.end; page += ARCH_PAGE_BYTES) {
			uint64_t words[ARCH_PAGE_BYTES / WORD];
			if (!target_read(search->target, page, words, sizeof words, NULL))
				return false;
			for (size_t i = 0; i < G_N_ELEMENTS(words); i++)
				if (words[i] && test(search, page + i * WORD, words[i]))
					return true;
		}
	}
	return false;
}

static bool is_first_base(struct search *search, remote_addr, uint64_t word)
{
	search->base = word;
	return word % ARCH_PAGE_BYTES == BASE_IN_BLOCK &&
	       jemalloc_metadata_owner(&search->peeker, word - BASE_IN_BLOCK) == 0 &&
	       jemalloc_list_metadata(search->jemalloc, &search->peeker, word, search->blocks);
}

static bool is_arena_table(struct search *search, remote_addr address, uint64_t word)
{
	struct jemalloc *jemalloc = search->jemalloc;
	if (address % 64 || word <= search->base || word - search->base > MAX_BASE_BYTES)
		return false;
	g_autofree uint64_t *words = g_new(uint64_t, MAX_ARENA_WORDS);
	g_autoptr(GArray) arenas = g_array_new(FALSE, FALSE, sizeof(struct jemalloc_arena));
	target_peek(search->target, word, words, (size_t)MAX_ARENA_WORDS * WORD);
	jemalloc->base_at = 0;
	jemalloc->layout->find_offsets(jemalloc, word, words, search->base);
	jemalloc->arenas = address;
	return jemalloc->base_at && list_from(jemalloc, &search->peeker, address, arenas);
}

static bool is_class_table(struct search *search, remote_addr address, uint64_t word)
{
	struct jemalloc *jemalloc = search->jemalloc;
	if (word != 8 || address % 64)
		return false;
	uint64_t *sizes = jemalloc->class_sizes;
	target_peek(search->target, address, sizes, sizeof jemalloc->class_sizes);
	uint32_t count = 1;
	while (count < JEMALLOC_MAX_CLASSES && sizes[count] > sizes[count - 1] &&
	       sizes[count] - sizes[count - 1] <= sizes[count - 1])
		count++;
	jemalloc->class_count = count;
	return count >= MIN_CLASSES;
}

struct leaf_search {
	struct search search;
	remote_addr slot, leaf;
};

static bool is_leaf_entry(struct search *search, remote_addr address, uint64_t word)
{
	const struct leaf_search *at = (const struct leaf_search *)search;
	struct jemalloc *jemalloc = search->jemalloc;
	struct jemalloc_extent extent;
	if (!jemalloc_extent_at(jemalloc, &search->peeker, jemalloc_record_in(jemalloc, word), &extent) ||
	    leaf_index(extent.range.start) != (address - at->leaf) / WORD)
		return false;
	jemalloc->root = at->slot - (extent.range.start >> RTREE_LEAF_SPAN_BITS) * WORD;
	return range_contains(jemalloc->data, jemalloc->root);
}

static bool is_root_slot(struct search *search, remote_addr address, uint64_t word)
{
	struct remote_range leaf = { word, word + ((uint64_t)WORD << RTREE_BITS) };
	for (guint i = 0; i < search->blocks->len; i++) {
		struct remote_range block = g_array_index(search->blocks, struct remote_range, i);
		// A leaf does not fit into the first block, which has all of the other things that variables
		// point to.
		if (leaf.start > block.start && leaf.start < block.end && leaf.end <= block.end)
			return find_word(&(&(struct leaf_search){ *search, address, word })->search,
					 (struct remote_range){ align_down(leaf.start, ARCH_PAGE_BYTES),
								align_up(leaf.end, ARCH_PAGE_BYTES) },
					 is_leaf_entry);
	}
	return false;
}

bool jemalloc_discover(struct jemalloc *jemalloc, const struct target *target)
{
	if (jemalloc->found || !jemalloc->layout)
		return jemalloc->found;
	g_autoptr(GArray) blocks = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	struct search search = { jemalloc, target, peeker_of_target(target), 0, blocks };
	if (!find_word(&search, jemalloc->data, is_first_base))
		return false;
	jemalloc->default_hooks =
		peek_word(&search.peeker,
			  search.base + (jemalloc->layout->has_hpa ? DEFAULT_HOOKS_IN_BASE : HOOKS_IN_BASE));
	return jemalloc->found = find_word(&search, jemalloc->data, is_arena_table) &&
				 find_word(&search, jemalloc->data, is_class_table) &&
				 find_word(&search, jemalloc->data, is_root_slot);
}
