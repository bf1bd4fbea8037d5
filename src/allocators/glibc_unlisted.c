/*
 * What glibc keeps no list of: blocks with a mapping of their own, and the pieces of a main arena that could
 * not grow in place. The kernel joins their mappings, so any anonymous page that nobody has claimed may start
 * one. The program's own data can look the same, so what is found is held against glibc's totals.
 */
#include "allocators/entry_points.h"
#include "allocators/glibc.h"

#include <string.h>

enum { WORD = sizeof(uint64_t), MAX_CACHED_BYTES = 8 << 20, MAX_PADDING_PAGES = 512 };

static bool are_plausible(const struct glibc_totals *totals, const struct maps *list)
{
	// The thread cache has a list for each 16 bytes up to its limit, or from 2.42, for the small sizes
	// among those.
	uint64_t sizes =
		CLAMP((totals->cached_bytes + WORD) / CHUNK_HEADER_BYTES, 2, SMALL_CACHED_SIZES + 1) - 1;
	return totals->cached_sizes - sizes <= 1 && totals->cached_bytes <= MAX_CACHED_BYTES &&
	       totals->cached_chunks <= UINT16_MAX && totals->mapped_bytes <= totals->most_mapped_bytes &&
	       totals->most_mapped_bytes >> 47 == 0 &&
	       (totals->mapped_bytes | totals->most_mapped_bytes) % ARCH_PAGE_BYTES == 0 &&
	       (!totals->main_start || maps_find(list, totals->main_start));
}

bool glibc_find_totals(struct reading *reading, struct remote_range data, struct glibc_totals *totals)
{
	// A mere 1 among zeros would pass for a cache of one size.
	*totals = (struct glibc_totals){ .cached_sizes = 2 };
	for_each_page (step, &reading->tally, data) {
		uint64_t words[(ARCH_PAGE_BYTES + sizeof *totals) / WORD];
		if (step.run->state != PAGES_ANONYMOUS)
			continue;
		residency_read(reading->tally.residency, step.start, words, sizeof words);
		for (size_t i = 0; i < (step.end - step.start) / WORD; i++) {
			struct glibc_totals here;
			memcpy(&here, words + i, sizeof here);
			if (here.cached_sizes > totals->cached_sizes &&
			    are_plausible(&here, reading->tally.residency->maps))
				*totals = here;
		}
		if (totals->cached_sizes == SMALL_CACHED_SIZES)
			break;
	}
	return totals->cached_bytes > 0;
}

/** Is shown a page's first two words, and returns the end of what it has found there, or 0. */
typedef remote_addr page_test(struct reading *reading, const struct mapping *row, remote_addr page,
			      uint64_t field, void *data);

/** Puts up to @limit pages from the start of @rest that nobody has claimed in @pages, and takes them off @rest.
 */
static size_t next_unclaimed(struct tally *tally, struct remote_range *rest, remote_addr *pages, size_t limit)
{
	size_t count = 0;
	for_each_page (step, tally, *rest) {
		rest->start = step.end;
		pages[count] = step.start;
		count += !step.page->rest && page_unclaimed_bytes(step.page) == ARCH_PAGE_BYTES;
		if (count == limit)
			break;
	}
	return count;
}

static void visit_unclaimed_pages(struct reading *reading, page_test *test, void *data)
{
	const struct residency *residency = reading->tally.residency;
	const struct maps *list = residency->maps;
	remote_addr done_to = 0, pages[MAX_GATHERED];
	for (const struct mapping *row = list->rows; row < list->rows + list->count; row++) {
		if (row->inode || !row->writable || row->executable ||
		    (*row->path && !g_str_has_prefix(row->path, "[anon")))
			continue;
		struct remote_range rest = row->range;
		// The pages within a find need not be read, so few are taken at a time after one.
		for (size_t count = 1, limit = 1; count;
		     limit = done_to >= rest.start ? 1 : MIN(2 * limit, MAX_GATHERED)) {
			uint64_t headers[MAX_GATHERED][2];
			rest.start = MAX(rest.start, align_up(done_to, ARCH_PAGE_BYTES));
			count = next_unclaimed(&reading->tally, &rest, pages, limit);
			residency_gather(residency, pages, count, headers, sizeof *headers);
			for (size_t i = 0; i < count; i++)
				if (pages[i] >= done_to && !headers[i][0] && headers[i][1])
					done_to = test(reading, row, pages[i], headers[i][1], data);
		}
	}
}

/* Blocks with a mapping of their own */

struct mapped_block {
	struct remote_range range;
	remote_addr chunk;
	bool is_anchored; /* it borders on the end of a mapping, or on another block that is anchored */
};

struct block_search {
	uint64_t limit_bytes;
	GArray *blocks;
};

/** The size of a mapping whose chunk lies @offset into it, or 0. From 2.43, @field leaves out a header. */
static uint64_t mapping_bytes(uint64_t offset, uint64_t field)
{
	uint64_t size_bytes = offset + field - CHUNK_IS_MMAPPED,
		 whole_bytes = align_up(size_bytes, ARCH_PAGE_BYTES);
	return field >> 47 == 0 && (whole_bytes == size_bytes || whole_bytes == size_bytes + CHUNK_HEADER_BYTES)
		       ? whole_bytes
		       : 0;
}

static bool try_offset(struct residency *residency, struct mapped_block *block, uint64_t offset)
{
	uint64_t header[2];
	if (!residency_read_cached(residency, block->range.start + offset, header, sizeof header) ||
	    header[0] != offset || !mapping_bytes(offset, header[1]))
		return false;
	block->chunk = block->range.start + offset;
	block->range.end = block->range.start + mapping_bytes(offset, header[1]);
	return true;
}

/** An aligned block has a second header, just before itself, and realloc() keeps only that one right. */
static void find_aligned_chunk(struct tally *tally, struct mapped_block *block)
{
	uint64_t words[ARCH_PAGE_BYTES / WORD];
	residency_read(tally->residency, block->range.start, words, sizeof words);
	// The padding before it is all zeros, and is resident only if it is locked or in a huge page.
	size_t at = CHUNK_HEADER_BYTES / WORD;
	while (at < G_N_ELEMENTS(words) && !words[at])
		at++;
	if (at < G_N_ELEMENTS(words)) {
		try_offset(tally->residency, block, at * WORD);
		return;
	}
	// The first header has the size of the mapping as it was made, and the padding lies within that.
	unsigned pages = 0;
	uint64_t word = 0;
	for_each_page (step, tally,
		       ((struct remote_range){ block->range.start + ARCH_PAGE_BYTES, block->range.end }))
		if (try_offset(tally->residency, block, step.end - CHUNK_HEADER_BYTES - block->range.start) ||
		    ++pages == MAX_PADDING_PAGES ||
		    (residency_read_cached(tally->residency, step.start, &word, sizeof word) && word))
			return;
}

static remote_addr test_for_block(struct reading *reading, const struct mapping *row, remote_addr page,
				  uint64_t field, void *data)
{
	const struct block_search *search = data;
	const struct maps *list = reading->tally.residency->maps;
	struct mapped_block block = { { page, page + mapping_bytes(0, field) },
				      page,
				      page == row->range.start };
	if (block.range.end == page)
		return 0;
	find_aligned_chunk(&reading->tally, &block);
	while (row + 1 < list->rows + list->count && row->range.end < block.range.end &&
	       row[1].range.start == row->range.end && !row[1].inode)
		row++;
	if (block.range.end > row->range.end || block.range.end - page > search->limit_bytes)
		return 0;
	block.is_anchored |= block.range.end == row->range.end;
	g_array_append_val(search->blocks, block);
	return block.range.end;
}

static void spread_anchors(struct mapped_block *blocks, guint count)
{
	for (guint i = 1; i < count; i++)
		blocks[i].is_anchored |=
			blocks[i - 1].is_anchored && blocks[i - 1].range.end == blocks[i].range.start;
	for (guint i = count; i-- > 1;)
		blocks[i - 1].is_anchored |=
			blocks[i].is_anchored && blocks[i - 1].range.end == blocks[i].range.start;
}

static void add_block(struct reading *reading, struct arena *arena, const struct mapped_block *block)
{
	uint64_t size_bytes = block->range.end - block->range.start;
	const enum arena_figure counted_in[] = { ARENA_RESERVED, ARENA_COMMITTED, ARENA_LIVE };
	for (size_t i = 0; i < G_N_ELEMENTS(counted_in); i++)
		arena->figures[counted_in[i]] += (int64_t)size_bytes;
	struct size_class *class = arena_class(arena, size_bytes);
	class->blocks++;
	class->live_bytes += size_bytes;
	arena_claim(reading, arena, block->range, ROW_LIVE);
	arena_add_extent(arena, block->range, STATE_ACTIVE);
	block_list_add(
		reading->blocks,
		block_row_of((struct remote_range){ block->chunk + CHUNK_HEADER_BYTES, block->range.end }, 1));
}

void glibc_read_mapped_blocks(struct reading *reading, const struct glibc_totals *totals)
{
	g_autoptr(GArray) found = g_array_new(FALSE, FALSE, sizeof(struct mapped_block));
	uint64_t left_bytes = totals ? totals->mapped_bytes : UINT64_MAX;
	if (left_bytes)
		visit_unclaimed_pages(reading, test_for_block, &(struct block_search){ left_bytes, found });
	struct mapped_block *blocks = (struct mapped_block *)found->data;
	spread_anchors(blocks, found->len);
	struct arena *arena = NULL;
	for (int anchored = 1; anchored >= 0; anchored--) {
		for (guint i = 0; i < found->len; i++) {
			uint64_t size_bytes = blocks[i].range.end - blocks[i].range.start;
			if (blocks[i].is_anchored != anchored || size_bytes > left_bytes)
				continue;
			left_bytes -= size_bytes;
			arena = arena ? arena
				      : reading_add_arena(reading, glibc_allocator.name, ARENA_MMAPPED,
							  GLIBC_FIGURES);
			add_block(reading, arena, &blocks[i]);
		}
	}
	if (totals ? left_bytes > 0 : arena != NULL)
		g_ptr_array_add(reading->notes,
				g_strdup(totals ? "Not all of glibc's blocks that have a mapping of their own "
						  "were found, as when they change or are in swap. The rest "
						  "count as other anonymous memory."
						: "glibc's count of its blocks that have a mapping of their "
						  "own was not found, so they are told by their shape alone."));
}

/* Pieces of the main arena */

struct piece_search {
	remote_addr top, top_end;
	GArray *pieces;
};

/** Follows chunks from @chunk. Returns the end of their piece, or 0, and leaves in @chunk how far they led. */
static remote_addr follow_to_end(struct residency *residency, const struct piece_search *search,
				 remote_addr *chunk)
{
	for (uint64_t field = 0; *chunk != search->top; *chunk += field & ~(uint64_t)CHUNK_FLAGS) {
		if (!residency_read_cached(residency, *chunk + WORD, &field, sizeof field) || field >> 47 ||
		    (field & CHUNK_FLAGS) > CHUNK_FOLLOWS_USED || field < CHUNK_HEADER_BYTES)
			return 0;
		// Two headers with no chunks fence off its end.
		if (field < CHUNK_MIN_BYTES && (*chunk + CHUNK_MIN_BYTES) % ARCH_PAGE_BYTES == 0)
			return *chunk + CHUNK_MIN_BYTES;
	}
	return search->top_end;
}

static remote_addr test_for_piece(struct reading *reading, const struct mapping *row, remote_addr page,
				  uint64_t field, void *data)
{
	const struct piece_search *search = data;
	remote_addr chunk = page, end = field & CHUNK_FOLLOWS_USED
						? follow_to_end(reading->tally.residency, search, &chunk)
						: 0;
	if (end)
		g_array_append_vals(search->pieces, &(struct remote_range){ page, end }, 1);
	// Chunks that have led nowhere would do so again from each later page.
	return end ? end : chunk < row->range.end ? chunk : 0;
}

GArray *glibc_find_pieces(struct reading *reading, remote_addr first, struct remote_range top)
{
	struct piece_search search = { top.start, top.end,
				       g_array_new(FALSE, FALSE, sizeof(struct remote_range)) };
	const struct mapping *row = maps_find(reading->tally.residency->maps, first);
	remote_addr chunk = align_up(first, CHUNK_HEADER_BYTES);
	remote_addr end = row && strcmp(row->path, "[heap]") == 0
				  ? follow_to_end(reading->tally.residency, &search, &chunk)
				  : 0;
	if (end)
		g_array_append_vals(search.pieces, &(struct remote_range){ first, end }, 1);
	visit_unclaimed_pages(reading, test_for_piece, &search);
	return search.pieces;
}
