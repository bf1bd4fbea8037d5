/* Walks jemalloc's radix tree, and accounts for every extent in it. */
#include "allocators/entry_points.h"
#include "allocators/jemalloc.h"

enum { WORD = sizeof(uint64_t), WORDS_IN_PAGE = ARCH_PAGE_BYTES / WORD };
/** From 5.3.0, a thread's cache of pointers starts with this. */
static constexpr uint64_t thread_cache_mark = 0x7a7a7a7a7a7a7a7a;
enum { MIN_THREAD_CACHE_BYTES = 16 << 10, MAX_THREAD_CACHE_BYTES = 64 << 10 };

struct walk {
	const struct jemalloc *jemalloc;
	struct reading *reading;
	struct peeker records;
	struct arena *arenas[JEMALLOC_MAX_ARENAS + 1];
	remote_addr done_to;
};

static void add_arena(struct walk *walk, const struct jemalloc_arena *found)
{
	struct reading *reading = walk->reading;
	struct peeker peeker = peeker_of_residency(reading->tally.residency);
	struct arena *arena = walk->arenas[found->index] =
		reading_add_arena(reading, jemalloc_allocator.name, (int32_t)found->index,
				  ~(1U << ARENA_CACHED | 1U << ARENA_FREE));
	int64_t *figures = arena->figures;
	figures[ARENA_ABANDONED] = found->abandoned_bytes;
	figures[ARENA_RESERVED] = MAX(found->abandoned_bytes, 0);
	figures[ARENA_THREADS] = found->threads;
	figures[ARENA_DIRTY_DECAY_MS] = found->decay_ms[0];
	figures[ARENA_MUZZY_DECAY_MS] = found->decay_ms[1];
	figures[ARENA_IDLE_MS] = found->idle_ms;
	if (found->hooks != walk->jemalloc->default_hooks) {
		arena->hook_table = found->hooks;
		peeker.read(peeker.data, found->hooks, arena->hooks, sizeof arena->hooks);
	}
	g_autoptr(GArray) blocks = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	if (!jemalloc_list_metadata(walk->jemalloc, &peeker, found->base, blocks))
		reading_fall_short(reading, "The metadata of jemalloc's arena %u could not be read.",
				   found->index);
	for (guint i = blocks->len; i-- > 0;) {
		struct remote_range block = g_array_index(blocks, struct remote_range, i);
		const enum arena_figure counted_in[] = { ARENA_METADATA, ARENA_RESERVED, ARENA_COMMITTED };
		for (size_t j = 0; j < G_N_ELEMENTS(counted_in); j++)
			figures[counted_in[j]] += (int64_t)(block.end - block.start);
		arena_claim(reading, arena, block, ROW_METADATA);
		arena_add_extent(arena, block, STATE_METADATA);
	}
}

static bool slot_is_free(const struct jemalloc_extent *slab, uint64_t slot)
{
	return slot >= (uint64_t)SLAB_BITMAP_WORDS * 64 || slab->free_slots[slot / 64] >> slot % 64 & 1;
}

/** How many of the first @offset bytes of @slab are in slots that have been handed out. */
static uint64_t used_bytes_before(const struct jemalloc_extent *slab, uint64_t offset)
{
	uint64_t slots = MIN(offset / slab->class_bytes, (uint64_t)SLAB_BITMAP_WORDS * 64), used = 0;
	for (uint64_t word = 0; word * 64 < slots; word++)
		used += (uint64_t)__builtin_popcountll(~slab->free_slots[word] &
						       UINT64_MAX >> (64 - MIN(slots - word * 64, 64)));
	uint64_t part_bytes = offset % slab->class_bytes;
	return used * slab->class_bytes + (part_bytes && !slot_is_free(slab, slots) ? part_bytes : 0);
}

/** The first slot from @slot on that is free, or that is not; at most @end. */
static uint64_t find_slot(const struct jemalloc_extent *slab, uint64_t slot, uint64_t end, bool is_free)
{
	for (; slot < end; slot = align_up(slot + 1, 64)) {
		uint64_t bits =
			(is_free ? slab->free_slots[slot / 64] : ~slab->free_slots[slot / 64]) >> slot % 64;
		if (bits)
			return MIN(slot + (uint64_t)__builtin_ctzll(bits), end);
	}
	return end;
}

static void list_slots(struct block_list *blocks, const struct jemalloc_extent *slab, uint64_t slots)
{
	slots = MIN(slots, (uint64_t)SLAB_BITMAP_WORDS * 64);
	for (uint64_t first = 0, end = 0; (first = find_slot(slab, end, slots, false)) < slots;) {
		end = find_slot(slab, first, slots, true);
		remote_addr start = slab->range.start + first * slab->class_bytes;
		block_list_add(blocks, block_row_of((struct remote_range){ start, start + slab->class_bytes },
						    end - first));
	}
}

static void add_slab(struct reading *reading, struct arena *arena, const struct jemalloc_extent *slab)
{
	uint64_t size_bytes = slab->range.end - slab->range.start, slots = size_bytes / slab->class_bytes;
	uint64_t live_bytes = used_bytes_before(slab, slots * slab->class_bytes), resident_bytes = 0,
		 pinned_bytes = 0;
	for_each_page (step, &reading->tally, slab->range) {
		uint64_t used_bytes = size_bytes == ARCH_PAGE_BYTES
					      ? live_bytes
					      : used_bytes_before(slab, step.end - slab->range.start) -
							used_bytes_before(slab, step.start - slab->range.start);
		resident_bytes += page_claim(step.page, ROW_LIVE, used_bytes);
		pinned_bytes += page_claim(step.page, ROW_PINNED, ARCH_PAGE_BYTES);
	}
	for_each_page (step, &reading->tally, slab->range) {
		step.page->in_slab = true;
		step.page->burden = resident_bytes ? (float)pinned_bytes / (float)resident_bytes : 0;
	}
	struct size_class *class = arena_class(arena, slab->class_bytes);
	class->slabs++;
	class->slots += slots;
	class->blocks += live_bytes / slab->class_bytes;
	class->live_bytes += live_bytes;
	class->resident_bytes += resident_bytes + pinned_bytes;
	class->pinned_bytes += pinned_bytes;
	arena->figures[ARENA_LIVE] += (int64_t)live_bytes;
	arena->figures[ARENA_RESIDENT] += (int64_t)(resident_bytes + pinned_bytes);
	arena->figures[ARENA_PINNED] += (int64_t)pinned_bytes;
	if (reading->blocks)
		list_slots(reading->blocks, slab, slots);
}

static void add_large_block(struct reading *reading, struct arena *arena, const struct jemalloc_extent *extent)
{
	struct remote_range block = { extent->block, extent->block + MIN(extent->class_bytes,
									 extent->range.end - extent->block) };
	uint64_t size_bytes = block.end - block.start;
	struct peeker peeker = peeker_of_residency(reading->tally.residency);
	if (extent->arena == 0 && block.start == extent->range.start && size_bytes >= MIN_THREAD_CACHE_BYTES &&
	    size_bytes <= MAX_THREAD_CACHE_BYTES && peek_word(&peeker, block.start) == thread_cache_mark) {
		arena_claim(reading, arena, extent->range, ROW_METADATA);
		return;
	}
	struct size_class *class = arena_class(arena, size_bytes);
	class->blocks++;
	class->live_bytes += size_bytes;
	class->resident_bytes += arena_claim(reading, arena, block, ROW_LIVE);
	// A large block starts at a random place in its first page.
	uint64_t padding_bytes = arena_claim(reading, arena, extent->range, ROW_PINNED);
	class->resident_bytes += padding_bytes;
	class->pinned_bytes += padding_bytes;
	arena->figures[ARENA_LIVE] += (int64_t)size_bytes;
	block_list_add(reading->blocks, block_row_of(block, 1));
}

static void add_extent(struct walk *walk, const struct jemalloc_extent *extent)
{
	struct reading *reading = walk->reading;
	struct arena *arena = walk->arenas[extent->arena];
	if (extent->from_hpa)
		reading_fall_short(
			reading, "jemalloc's huge page allocator (hpa) is on. Its free pages are in no arena's "
				 "figures, and its purges have no arena.");
	if (!arena || extent->state == EXTENT_STATES) {
		tally_claim(&reading->tally, extent->range, ROW_UNEXPLAINED);
		return;
	}
	int64_t size_bytes = (int64_t)(extent->range.end - extent->range.start);
	arena->figures[ARENA_ACTIVE + extent->state] += size_bytes;
	arena->figures[ARENA_RESERVED] += size_bytes;
	arena->figures[ARENA_COMMITTED] += extent->committed ? size_bytes : 0;
	arena_add_extent(arena, extent->range,
			 extent->state == STATE_RETAINED && !extent->committed ? STATE_RESERVED
									       : extent->state);
	if (extent->class_bytes) {
		(extent->is_slab ? add_slab : add_large_block)(reading, arena, extent);
		return;
	}
	// No purge looks at what is retained: a hook has failed to give it back, or it is the rest of a huge
	// page.
	uint64_t resident_bytes = arena_claim(reading, arena, extent->range, ROW_RETURNABLE);
	bool purgeable = !arena->hook_table || arena->hooks[EXTENT_DALLOC] || arena->hooks[EXTENT_DECOMMIT] ||
			 arena->hooks[EXTENT_PURGE_FORCED];
	if (extent->state == STATE_RETAINED)
		arena->figures[ARENA_RESIDENT_RETAINED] += (int64_t)resident_bytes;
	else if (purgeable)
		arena->figures[ARENA_RETURNABLE] += (int64_t)resident_bytes;
}

/** Calls @visit for each word of the resident pages of @table, a level of the tree, that is not 0. */
static void visit_level(struct walk *walk, remote_addr table, remote_addr first, unsigned span_bits,
			void (*visit)(struct walk *walk, remote_addr covered, uint64_t word))
{
	struct remote_range range = { table, table + ((uint64_t)WORD << RTREE_BITS) };
	struct tally *tally = &walk->reading->tally;
	if (table % WORD || table >> 47)
		return;
	for_each_page (step, tally, range) {
		uint64_t words[WORDS_IN_PAGE];
		residency_read(tally->residency, step.start, words, step.end - step.start);
		for (size_t i = 0; i < (step.end - step.start) / WORD; i++)
			if (words[i])
				visit(walk, first + (((step.start - table) / WORD + i) << span_bits), words[i]);
	}
}

static void visit_entry(struct walk *walk, remote_addr page, uint64_t word)
{
	struct jemalloc_extent extent;
	if (page < walk->done_to ||
	    !jemalloc_extent_at(walk->jemalloc, &walk->records, jemalloc_record_in(walk->jemalloc, word),
				&extent) ||
	    extent.range.start != page)
		return;
	if (!maps_find(walk->reading->tally.residency->maps, extent.range.end - 1) &&
	    extent.state != STATE_RETAINED) {
		reading_fall_short(walk->reading, "Some of jemalloc's extents are not mapped: they are newer "
						  "than this look, or damaged.");
		return;
	}
	walk->done_to = extent.range.end;
	add_extent(walk, &extent);
}

static void visit_leaf(struct walk *walk, remote_addr first, uint64_t leaf)
{
	visit_level(walk, leaf, first, RTREE_LEAF_SPAN_BITS - RTREE_BITS, visit_entry);
}

void jemalloc_read(const struct jemalloc *jemalloc, struct reading *reading)
{
	struct residency *residency = reading->tally.residency;
	g_autofree struct walk *walk = g_new(struct walk, 1);
	*walk = (struct walk){ .jemalloc = jemalloc,
			       .reading = reading,
			       .records = peeker_with_cache(residency) };
	struct peeker peeker = peeker_of_residency(residency);
	g_autoptr(GArray) arenas = g_array_new(FALSE, FALSE, sizeof(struct jemalloc_arena));
	jemalloc_list_arenas(jemalloc, &peeker, arenas);
	if (arenas->len == 0)
		reading_fall_short(reading, "jemalloc's table of arenas is damaged.");
	for (guint i = 0; i < arenas->len; i++)
		add_arena(walk, &g_array_index(arenas, struct jemalloc_arena, i));
	tally_claim(&reading->tally,
		    (struct remote_range){ jemalloc->root, jemalloc->root + ((uint64_t)WORD << RTREE_BITS) },
		    ROW_METADATA);
	visit_level(walk, jemalloc->root, 0, RTREE_LEAF_SPAN_BITS, visit_leaf);
}
