/* Finds glibc's arenas, their heaps and bins, and the threads' caches. */
#include "allocators/entry_points.h"
#include "allocators/glibc.h"
#include "allocators/glibc_bins.h"

#include <string.h>

/* Within an arena. Its start has varied, so these count from its last bin, which is always empty. */
enum {
	WORD = sizeof(uint64_t),
	FAST_BINS = 10,
	TOP_FROM_LAST_BIN = -254 * WORD,
	FAST_FROM_LAST_BIN = TOP_FROM_LAST_BIN - FAST_BINS * WORD,
	NEXT_FROM_LAST_BIN = 4 * WORD,
	END_FROM_LAST_BIN = 9 * WORD,
	MAX_LAST_BIN_AT = 2128,
};
enum { MAX_ARENAS = 8192, MAX_CACHED_SIZES = 76, MAX_CACHED_CHUNKS = UINT16_MAX };

struct arena_tail {
	uint64_t next, next_free, threads, system_bytes, most_system_bytes;
};

struct heap_header {
	uint64_t arena, older, size_bytes, accessible_bytes;
};

struct survey_of_glibc {
	struct reading *reading;
	struct peeker peeker;
	bool links_are_plain;
	GArray *rows; /* struct chunk_row: of the arena at hand */
	struct remote_range data;
	GArray *caches;    /* struct remote_range: chunks that may be threads' caches */
	GHashTable *heaps; /* a thread heap's address to its arena */
	struct arena *main;
	remote_addr main_start; /* 0 if it is not known */
	uint64_t heap_bytes;    /* what each heap of a thread reserves */
};

/** An empty bin points, both ways, to where a chunk with those two pointers would start. */
static bool is_empty_bin(remote_addr address, const uint64_t *words)
{
	return words[0] == address - CHUNK_HEADER_BYTES && words[1] == words[0];
}

/** The last bin of the arena at @address, or 0. */
static remote_addr find_last_bin(const struct peeker *peeker, remote_addr address)
{
	uint64_t words[MAX_LAST_BIN_AT / WORD + 2];
	peeker->read(peeker->data, address, words, sizeof words);
	for (size_t i = MAX_LAST_BIN_AT / WORD; i > -TOP_FROM_LAST_BIN / WORD; i--)
		if (is_empty_bin(address + i * WORD, words + i))
			return address + i * WORD;
	return 0;
}

/** Lists the arenas from the one whose last bin is @last_bin to the main one, newest first. False if it is no
 * ring. */
static bool follow_ring(const struct peeker *peeker, struct remote_range data, remote_addr last_bin,
			GArray *arenas)
{
	for (remote_addr arena;
	     arenas->len < MAX_ARENAS && (arena = peek_word(peeker, last_bin + NEXT_FROM_LAST_BIN));) {
		g_array_append_val(arenas, arena);
		if (range_contains(data, arena))
			return true;
		if (!(last_bin = find_last_bin(peeker, arena)))
			break;
	}
	return false;
}

int32_t glibc_arena_of_heap(const struct peeker *peeker, struct remote_range data, remote_addr heap)
{
	g_autoptr(GArray) older = g_array_new(FALSE, FALSE, sizeof(remote_addr));
	remote_addr arena = peek_word(peeker, heap), last_bin = arena ? find_last_bin(peeker, arena) : 0;
	return last_bin && follow_ring(peeker, data, last_bin, older) ? (int32_t)older->len : ARENA_UNKNOWN;
}

enum { THREAD_FINISHED = 0x10, THREAD_REAPED = 0x20 };

/** Its cancellation state. Only glibc's control block has its own address in its third word. */
static uint64_t thread_state(const struct peeker *peeker, remote_addr control_block)
{
	enum { SELF_AT = 2 * WORD, STATE_AT = 0x308 };
	return peek_word(peeker, control_block + SELF_AT) == control_block
		       ? peek_word(peeker, control_block + STATE_AT)
		       : 0;
}

bool glibc_thread_has_finished(const struct peeker *peeker, remote_addr control_block)
{
	return thread_state(peeker, control_block) & THREAD_FINISHED;
}

struct remote_range glibc_reaped_result(const struct peeker *peeker, remote_addr control_block)
{
	enum { RESULT_AT = 0x620, RESULT_END = 0x660 };
	bool is_reaped = thread_state(peeker, control_block) & THREAD_REAPED;
	return (struct remote_range){ control_block + RESULT_AT,
				      control_block + (is_reaped ? RESULT_END : RESULT_AT) };
}

/** Fills @arenas, the main one last, and returns that one's last bin; or 0. */
static remote_addr find_arenas(struct survey_of_glibc *survey, GArray *arenas)
{
	struct tally *tally = &survey->reading->tally;
	for_each_page (step, tally, survey->data) {
		uint64_t words[ARCH_PAGE_BYTES / WORD + 4];
		if (step.run->state != PAGES_ANONYMOUS)
			continue;
		residency_read(tally->residency, step.start, words, sizeof words);
		for (size_t i = 0; i < (step.end - step.start) / WORD; i++) {
			remote_addr bin = step.start + i * WORD;
			if (!is_empty_bin(bin, words + i) ||
			    is_empty_bin(bin + 2 * (uint64_t)WORD, words + i + 2))
				continue;
			g_array_set_size(arenas, 0);
			bool whole = follow_ring(&survey->peeker, survey->data, bin, arenas);
			if (whole && find_last_bin(&survey->peeker,
						   g_array_index(arenas, remote_addr, arenas->len - 1)) == bin)
				return bin;
		}
	}
	return 0;
}

static void fall_short_of_bins(struct reading *reading, const struct arena *arena)
{
	reading_fall_short(
		reading, "A fast bin of glibc's arena %d %s, so some free blocks count as live.", arena->index,
		reading->room < 0 ? "is too long for memspy's memory limit" : "was changing or is corrupt");
}

/** Lists the chunks of the bins at @heads_at if that is quicker than to read the arena; else adds them to
 * @bins. */
static bool list_short_bins(struct survey_of_glibc *survey, const struct arena *arena, remote_addr heads_at,
			    struct glibc_bins *bins, GArray *chunks)
{
	enum { LEAST_STEPS = 64, BYTES_FOR_STEP = 64 << 10 };
	const uint64_t limit = LEAST_STEPS + (uint64_t)arena->figures[ARENA_COMMITTED] / BYTES_FOR_STEP;
	struct glibc_list lists[FAST_BINS];
	for (uint64_t i = 0; i < FAST_BINS; i++)
		lists[i] = (struct glibc_list){ peek_word(&survey->peeker, heads_at + i * WORD), 0,
						CHUNK_MIN_BYTES + i * CHUNK_HEADER_BYTES, 0 };
	enum list_end end = LIST_WHOLE;
	for (size_t i = 0; i < FAST_BINS && end != LIST_LONGER; i++) {
		lists[i].limit = limit - chunks->len;
		end = glibc_follow_list(&survey->peeker, lists[i], &survey->links_are_plain, chunks);
		if (end == LIST_BROKEN)
			fall_short_of_bins(survey->reading, arena);
	}
	for (size_t i = 0; i < FAST_BINS && end == LIST_LONGER; i++)
		glibc_bins_add(bins, lists[i].first, lists[i].size_bytes, survey->links_are_plain);
	bulk_sort(g_array_set_size(chunks, end == LIST_LONGER ? 0 : chunks->len));
	return end != LIST_LONGER;
}

/** @heads_at is 0 if the arena has no fast bins. */
static void walk_rows(struct survey_of_glibc *survey, const struct arena *arena, remote_addr heads_at)
{
	struct reading *reading = survey->reading;
	struct chunk_row *rows = (struct chunk_row *)survey->rows->data, *end = rows + survey->rows->len;
	g_autoptr(GArray) fast = g_array_new(FALSE, FALSE, sizeof(remote_addr));
	g_autoptr(glibc_bins) bins = glibc_bins_new(reading->tally.residency, &reading->room);
	if (heads_at &&
	    !list_short_bins(survey, arena, heads_at, reading->late_bins ? reading->late_bins : bins, fast) &&
	    !reading->late_bins) {
		for (const struct chunk_row *row = rows; row < end; row++)
			glibc_bins_read(bins, row->range);
		while (glibc_bins_follow(bins))
			continue;
		if (!glibc_bins_are_whole(bins))
			fall_short_of_bins(reading, arena);
	}
	for (struct chunk_row *row = rows; row < end; row++) {
		row->fast = fast;
		row->bins = glibc_bins_are_empty(bins) ? NULL : bins;
		glibc_walk_chunks(reading, row, survey->caches);
	}
	g_array_set_size(survey->rows, 0);
}

static bool is_skipped(const struct reading *reading, struct remote_range heap)
{
	for (guint i = 0; reading->skipped && i < reading->skipped->len; i++) {
		const struct remote_range known = g_array_index(reading->skipped, struct remote_range, i);
		if (known.start <= heap.start && heap.end <= known.end)
			return true;
	}
	return false;
}

static void add_heap(struct survey_of_glibc *survey, const struct chunk_row *row, struct remote_range heap,
		     uint64_t reserved_bytes)
{
	struct arena *arena = row->arena;
	arena->figures[ARENA_RESERVED] += (int64_t)reserved_bytes;
	arena->figures[ARENA_COMMITTED] += (int64_t)(heap.end - heap.start);
	arena_add_extent(arena, heap, STATE_HEAP);
	arena_claim(survey->reading, arena, (struct remote_range){ heap.start, row->range.start },
		    ROW_METADATA);
	if (is_skipped(survey->reading, row->range))
		arena_claim(survey->reading, arena, row->range, ROW_LIVE);
	else
		g_array_append_vals(survey->rows, row, 1);
}

static void add_main_piece(struct survey_of_glibc *survey, struct chunk_row row, struct remote_range piece)
{
	row.range = (struct remote_range){ align_up(piece.start, CHUNK_HEADER_BYTES), piece.end };
	row.top = range_contains(piece, row.top) ? row.top : 0;
	add_heap(survey, &row, piece, piece.end - piece.start);
}

/** Where sbrk() fails, or with glibc.malloc.hugetlb=2, the main arena grows by mmap(). */
static void read_main_pieces(struct survey_of_glibc *survey, const struct chunk_row *row, remote_addr end,
			     uint64_t system_bytes)
{
	g_autoptr(GArray) pieces =
		glibc_find_pieces(survey->reading, survey->main_start, (struct remote_range){ row->top, end });
	for (guint i = 0; i < pieces->len; i++)
		add_main_piece(survey, *row, g_array_index(pieces, struct remote_range, i));
	if ((uint64_t)row->arena->figures[ARENA_COMMITTED] != system_bytes)
		reading_fall_short(survey->reading,
				   "glibc's main arena is in pieces, which do not add up to its own count.");
}

static void read_main_heap(struct survey_of_glibc *survey, struct chunk_row *row, uint64_t system_bytes)
{
	const struct maps *list = survey->reading->tally.residency->maps;
	remote_addr end = row->top + (peek_word(&survey->peeker, row->top + WORD) & ~(uint64_t)CHUNK_FLAGS);
	const struct mapping *last = maps_find(list, row->top), *first = last;
	if (!last) {
		reading_fall_short(
			survey->reading,
			"The top of glibc's main arena is not mapped: it was changing, or is corrupt.");
		return;
	}
	while (first > list->rows && first[-1].range.end == first->range.start &&
	       strcmp(first[-1].path, last->path) == 0 && *last->path)
		first--;
	if (end <= row->top || !maps_find(list, end - 1)) {
		reading_fall_short(survey->reading,
				   "The top of glibc's main arena was changing, or is corrupt.");
		end = last->range.end;
	}
	struct remote_range heap = { MIN(end - MIN(system_bytes, end - first->range.start), row->top), end };
	if (end - heap.start >= system_bytes &&
	    (strcmp(last->path, "[heap]") == 0 || heap.start == survey->main_start))
		add_main_piece(survey, *row, heap);
	else
		read_main_pieces(survey, row, end, system_bytes);
}

static void read_thread_heaps(struct survey_of_glibc *survey, struct chunk_row *row, remote_addr arena,
			      remote_addr last_bin)
{
	// With glibc.malloc.hugetlb=2, a heap is four huge pages.
	enum { HUGE_HEAP_BYTES = 8 << 20 };
	if (peek_word(&survey->peeker, align_down(row->top, HUGE_HEAP_BYTES)) == arena &&
	    (align_down(row->top, HUGE_HEAP_BYTES) % GLIBC_HEAP_BYTES ||
	     arena % GLIBC_HEAP_BYTES > ARCH_PAGE_BYTES))
		survey->heap_bytes = HUGE_HEAP_BYTES;
	uint64_t header_bytes = arena % survey->heap_bytes;
	struct heap_header header;
	for (remote_addr heap = align_down(row->top, survey->heap_bytes); heap;
	     heap = header.older, row->top = 0) {
		if (heap % survey->heap_bytes ||
		    !survey->peeker.read(survey->peeker.data, heap, &header, sizeof header) ||
		    header.arena != arena || header.size_bytes > survey->heap_bytes ||
		    header.size_bytes < ARCH_PAGE_BYTES || (row->top && row->top >= heap + header.size_bytes) ||
		    !g_hash_table_insert(survey->heaps, GSIZE_TO_POINTER(heap), row->arena)) {
			reading_fall_short(survey->reading,
					   "A heap of glibc's arena %d was changing, or is corrupt.",
					   row->arena->index);
			return;
		}
		remote_addr first =
			heap + header_bytes == arena ? last_bin + END_FROM_LAST_BIN : heap + header_bytes;
		struct remote_range used = { heap, heap + header.size_bytes },
				    spare = { used.end, heap + survey->heap_bytes };
		const struct mapping *rest = maps_find(survey->reading->tally.residency->maps, used.end);
		spare.end = rest ? MIN(spare.end, rest->range.end) : spare.start;
		row->range = (struct remote_range){ align_up(first, CHUNK_HEADER_BYTES), used.end };
		add_heap(survey, row, used, survey->heap_bytes);
		arena_add_extent(row->arena, spare, STATE_RESERVED);
		// Only the rest of a huge page can be resident there.
		arena_claim(survey->reading, row->arena, spare, ROW_RETURNABLE);
	}
}

static void read_arena(struct survey_of_glibc *survey, remote_addr address, int32_t index)
{
	remote_addr last_bin = find_last_bin(&survey->peeker, address);
	struct arena_tail tail;
	if (!last_bin ||
	    !survey->peeker.read(survey->peeker.data, last_bin + NEXT_FROM_LAST_BIN, &tail, sizeof tail))
		return;
	struct arena *arena = reading_add_arena(survey->reading, glibc_allocator.name, index, GLIBC_FIGURES);
	arena->figures[ARENA_THREADS] = (int64_t)tail.threads;
	struct chunk_row row = { .arena = arena,
				 .top = peek_word(&survey->peeker, last_bin + (uint64_t)TOP_FROM_LAST_BIN) };
	if (index > 0) {
		read_thread_heaps(survey, &row, address, last_bin);
	} else {
		survey->main = arena;
		arena->record = (struct remote_range){ address, last_bin + END_FROM_LAST_BIN };
		tally_claim(&survey->reading->tally, arena->record, ROW_METADATA);
		if (tail.system_bytes)
			read_main_heap(survey, &row, tail.system_bytes);
	}
	// 2.43 has none.
	remote_addr fast_bins = last_bin + (uint64_t)FAST_FROM_LAST_BIN;
	walk_rows(survey, arena, fast_bins > address && survey->rows->len ? fast_bins : 0);
	survey->reading->missed_heaps |=
		survey->reading->partial && (uint64_t)arena->figures[ARENA_COMMITTED] < tail.system_bytes;
}

static void count_as_cached(struct survey_of_glibc *survey, remote_addr start, uint64_t size_bytes)
{
	struct arena *arena =
		g_hash_table_lookup(survey->heaps, GSIZE_TO_POINTER(align_down(start, survey->heap_bytes)));
	arena = arena ? arena : survey->main;
	struct size_class *class = arena ? arena_class(arena, size_bytes) : NULL;
	if (!class || !class->blocks || class->live_bytes < size_bytes)
		return;
	class->blocks--;
	class->live_bytes -= size_bytes;
	struct reading *reading = survey->reading;
	arena->figures[ARENA_PINNED] += (int64_t)tally_unclaim_live(
		&reading->tally, (struct remote_range){ start, start + size_bytes });
	arena->figures[ARENA_LIVE] -= (int64_t)size_bytes;
	arena->figures[ARENA_CACHED] += (int64_t)size_bytes;
	if (reading->blocks)
		g_array_append_vals(reading->blocks->cached,
				    &(struct remote_range){ start + CHUNK_HEADER_BYTES, start + size_bytes },
				    1);
}

/** A cache has counts and then lists, and nothing else would have lists of just those sizes. */
static void read_cache(struct survey_of_glibc *survey, struct remote_range chunk)
{
	size_t sizes = (chunk.end - chunk.start - WORD) / (sizeof(uint16_t) + WORD);
	uint16_t counts[SMALL_CACHED_SIZES];
	uint64_t lists[SMALL_CACHED_SIZES];
	remote_addr block = chunk.start + CHUNK_HEADER_BYTES;
	if (!survey->peeker.read(survey->peeker.data, block + sizes * sizeof(uint16_t), lists, sizeof lists) ||
	    !survey->peeker.read(survey->peeker.data, block, counts, sizeof counts))
		return;
	g_autoptr(GArray) chunks = g_array_new(FALSE, FALSE, sizeof(remote_addr));
	const struct peeker cached = peeker_with_cache(survey->reading->tally.residency);
	guint ends[SMALL_CACHED_SIZES];
	for (size_t i = 0; i < SMALL_CACHED_SIZES; i++) {
		guint before = chunks->len;
		const struct glibc_list list = { lists[i], CHUNK_HEADER_BYTES,
						 CHUNK_MIN_BYTES + i * CHUNK_HEADER_BYTES, MAX_CACHED_CHUNKS };
		// From 2.42 the counts are of the room that is left.
		if (glibc_follow_list(&cached, list, &survey->links_are_plain, chunks) != LIST_WHOLE ||
		    (sizes < MAX_CACHED_SIZES && chunks->len - before != counts[i]))
			return;
		ends[i] = chunks->len;
	}
	for (guint at = 0, i = 0; i < SMALL_CACHED_SIZES; i++)
		for (; at < ends[i]; at++)
			count_as_cached(survey, g_array_index(chunks, remote_addr, at),
					CHUNK_MIN_BYTES + (uint64_t)i * CHUNK_HEADER_BYTES);
}

bool glibc_read(struct remote_range data, struct reading *reading)
{
	g_autoptr(GArray) arenas = g_array_new(FALSE, FALSE, sizeof(remote_addr));
	g_autoptr(GArray) caches = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	g_autoptr(GHashTable) heaps = g_hash_table_new(NULL, NULL);
	g_autoptr(GArray) rows = g_array_new(FALSE, FALSE, sizeof(struct chunk_row));
	struct survey_of_glibc survey = { .reading = reading,
					  .rows = rows,
					  .peeker = peeker_of_residency(reading->tally.residency),
					  .data = data,
					  .caches = caches,
					  .heaps = heaps,
					  .heap_bytes = GLIBC_HEAP_BYTES };
	if (!find_arenas(&survey, arenas))
		return false;
	struct glibc_totals totals;
	bool has_totals = glibc_find_totals(reading, data, &totals);
	survey.main_start = has_totals ? totals.main_start : 0;
	for (guint index = 0; index < arenas->len; index++)
		read_arena(&survey, g_array_index(arenas, remote_addr, arenas->len - 1 - index),
			   (int32_t)index);
	for (guint i = 0; i < caches->len; i++)
		read_cache(&survey, g_array_index(caches, struct remote_range, i));
	glibc_read_mapped_blocks(reading, has_totals ? &totals : NULL);
	return true;
}
