/* Walks the chunks of one of glibc's heaps, by their sizes. */
#include "allocators/glibc.h"
#include "allocators/glibc_bins.h"

#include <string.h>

enum { WINDOW_BYTES = 256 << 10, FREE_HEADER_BYTES = 48, CHAIN_FOR_TRUST = 6, CHAIN_AFTER_GAP = 4096 };
/** A thread's cache has 64 or, from 2.42, 76 counts and lists. */
enum { SMALL_CACHE_BYTES = 0x290, LARGE_CACHE_BYTES = 0x300 };

struct walk {
	struct reading *reading;
	const struct chunk_row *row;
	uint8_t *bytes;
	struct size_class *classes; /* the arena's */
	struct remote_range window;
	size_t read_bytes;
	remote_addr fast_chunk; /* the last one taken from the row's list */
	guint next_fast;
	remote_addr listed_to;   /* how far that list has been refilled from long bins */
	struct remote_range run; /* of chunks that are all in use, or all free */
	bool run_is_free;
};

static void move_window(struct walk *walk, remote_addr at)
{
	// Small chunks are read in bulk, large ones a header at a time.
	bool near = at - walk->window.end < 2 * (uint64_t)ARCH_PAGE_BYTES;
	walk->read_bytes = near ? MIN(4 * walk->read_bytes, WINDOW_BYTES) : ARCH_PAGE_BYTES / 16;
	walk->window =
		(struct remote_range){ at, at + MIN(walk->read_bytes, MAX(walk->row->range.end, at + 8) - at) };
	residency_read(walk->reading->tally.residency, at, walk->bytes, walk->window.end - at);
}

static inline uint64_t word_in(const uint8_t *bytes, size_t offset)
{
	uint64_t word = 0;
	memcpy(&word, bytes + offset, sizeof word);
	return word;
}

/** The size field of the chunk at @chunk, with its flags; 0 if that is not resident. */
static inline uint64_t size_field(struct walk *walk, remote_addr chunk)
{
	remote_addr at = chunk + sizeof(uint64_t);
	if (!range_contains(walk->window, at))
		move_window(walk, at);
	return word_in(walk->bytes, at - walk->window.start);
}

static remote_addr row_end(const struct chunk_row *row)
{
	return row->top ? row->top : row->range.end;
}

static bool is_plausible(const struct chunk_row *row, remote_addr chunk, uint64_t field)
{
	uint64_t size_bytes = field & ~(uint64_t)CHUNK_FLAGS;
	uint64_t forbidden = CHUNK_IS_MMAPPED | 8 | (row->arena->index ? 0 : CHUNK_IN_THREAD_ARENA);
	return !(field & forbidden) && size_bytes >= CHUNK_MIN_BYTES && size_bytes <= row_end(row) - chunk;
}

/** What malloc_trim() does with a free chunk: it keeps the header and gives back the whole pages behind that.
 */
static void add_free_run(struct walk *walk, struct remote_range run, bool is_top)
{
	struct arena *arena = walk->row->arena;
	struct remote_range pages = { align_up(run.start + FREE_HEADER_BYTES, ARCH_PAGE_BYTES),
				      align_down(run.end, ARCH_PAGE_BYTES) };
	arena->figures[ARENA_FREE] += (int64_t)(run.end - run.start);
	if (pages.start < pages.end) {
		// It leaves the top of a thread's arena alone. Only free() shrinks that.
		arena->figures[is_top && arena->index ? ARENA_UNTRIMMABLE_TOP : ARENA_RETURNABLE] +=
			(int64_t)arena_claim(walk->reading, arena, pages, ROW_RETURNABLE);
		arena_claim(walk->reading, arena, (struct remote_range){ run.start, pages.start }, ROW_PINNED);
		run.start = pages.end;
	}
	arena_claim(walk->reading, arena, run, ROW_PINNED);
}

static void end_run(struct walk *walk, remote_addr next_start)
{
	if (walk->run_is_free) {
		add_free_run(walk, walk->run, false);
	} else {
		arena_claim(walk->reading, walk->row->arena, walk->run, ROW_LIVE);
		walk->row->arena->figures[ARENA_LIVE] += (int64_t)(walk->run.end - walk->run.start);
	}
	walk->run = (struct remote_range){ next_start, next_start };
}

static void add_fast_chunk(void *chunks, remote_addr chunk)
{
	g_array_append_val(chunks, chunk);
}

static bool is_in_fast_bin(struct walk *walk, remote_addr chunk)
{
	const struct chunk_row *row = walk->row;
	while (walk->fast_chunk < chunk) {
		if (walk->next_fast < row->fast->len) {
			walk->fast_chunk = g_array_index(row->fast, remote_addr, walk->next_fast++);
		} else if (row->bins && walk->listed_to < row->range.end) {
			struct remote_range part = { MAX(walk->listed_to, chunk), 0 };
			walk->listed_to = part.end = MIN(part.start + WINDOW_BYTES, row->range.end);
			walk->next_fast = 0;
			glibc_bins_visit(row->bins, part, add_fast_chunk, g_array_set_size(row->fast, 0));
		} else {
			walk->fast_chunk = UINT64_MAX;
		}
	}
	return walk->fast_chunk == chunk;
}

static inline void count_used(struct size_class *classes, struct block_list *blocks, struct remote_range chunk,
			      GArray *caches)
{
	uint64_t size_bytes = chunk.end - chunk.start;
	struct size_class *class = &classes[class_index(size_bytes)];
	class->blocks++;
	class->live_bytes += size_bytes;
	if (G_UNLIKELY(size_bytes == SMALL_CACHE_BYTES || size_bytes == LARGE_CACHE_BYTES))
		g_array_append_vals(caches, &(struct remote_range){ chunk.start, chunk.end }, 1);
	// A block runs on into the first word of the next chunk.
	block_list_add(blocks, block_row_of((struct remote_range){ chunk.start + CHUNK_HEADER_BYTES,
								   chunk.end + sizeof(uint64_t) },
					    1));
}

/** Counts the chunks from @chunk on that are plainly in use and within the window, with few enough variables
 * for registers. Returns the first that is not. */
static remote_addr pass_used_chunks(const struct walk *walk, remote_addr chunk, GArray *caches)
{
	const struct chunk_row row = *walk->row;
	const uint8_t *bytes = walk->bytes;
	const remote_addr first = walk->window.start - sizeof(uint64_t),
			  limit = MIN(walk->window.end - sizeof(uint64_t), walk->fast_chunk);
	struct size_class *classes = walk->classes;
	struct block_list *blocks = walk->reading->blocks;
	for (uint64_t field = word_in(bytes, chunk - first); is_plausible(&row, chunk, field);) {
		remote_addr next = chunk + (field & ~(uint64_t)CHUNK_FLAGS);
		if (next >= limit || !((field = word_in(bytes, next - first)) & CHUNK_FOLLOWS_USED))
			break;
		count_used(classes, blocks, (struct remote_range){ chunk, next }, caches);
		chunk = next;
	}
	return chunk;
}

/** Returns where the walk goes on. */
static remote_addr add_chunk(struct walk *walk, struct remote_range chunk, bool is_free, GArray *caches)
{
	if (is_free != walk->run_is_free)
		end_run(walk, chunk.start);
	walk->run_is_free = is_free;
	if (!is_free)
		count_used(walk->classes, walk->reading->blocks, chunk, caches);
	return walk->run.end = is_free ? chunk.end : pass_used_chunks(walk, chunk.end, caches);
}

/** Two headers with no chunks fence off the end of a heap, and what the program has taken by sbrk(). */
static bool is_fence(uint64_t field)
{
	return (field & ~(uint64_t)CHUNK_FOLLOWS_USED) == CHUNK_HEADER_BYTES;
}

/** Whether @wanted chunks follow from @chunk, or fewer up to a fence or the end. If many do but not enough,
 * @resume_at becomes the last. */
static bool starts_a_chain(struct walk *walk, remote_addr chunk, int wanted, remote_addr *resume_at)
{
	struct residency *residency = walk->reading->tally.residency;
	uint64_t size_bytes = 0;
	for (int count = 0; count < wanted && chunk != row_end(walk->row); count++, chunk += size_bytes) {
		uint64_t words[4] = {};
		residency_read_cached(residency, chunk, words, sizeof words);
		// A chunk that follows a free one has that one's size before its own.
		if (count && !(words[1] & CHUNK_FOLLOWS_USED) && words[0] != size_bytes)
			return false;
		if (!is_plausible(walk->row, chunk, words[1]))
			return count && is_fence(words[1]) && is_fence(words[3]);
		size_bytes = words[1] & ~(uint64_t)CHUNK_FLAGS;
		*resume_at = count >= CHAIN_FOR_TRUST ? chunk : *resume_at;
	}
	return true;
}

/** The next place after @chunk from which sizes lead on, or the end. Behind a fence, the program's own data may
 * look like chunks. */
static remote_addr find_the_thread_again(struct walk *walk, remote_addr chunk, bool at_fence)
{
	struct remote_range rest = { chunk + CHUNK_HEADER_BYTES, row_end(walk->row) };
	struct peeker peeker = peeker_of_residency(walk->reading->tally.residency);
	remote_addr resume_at = 0;
	for_each_page (step, &walk->reading->tally, rest) {
		for (remote_addr at = step.start;
		     at < step.end && !walk->reading->tally.residency->is_abandoned; at += CHUNK_HEADER_BYTES) {
			uint64_t field = at < resume_at ? 0 : size_field(walk, at);
			// glibc goes on in fresh memory, with a chunk that has none before it.
			if (is_plausible(walk->row, at, field) &&
			    (!at_fence || ((field & CHUNK_FOLLOWS_USED) && !peek_word(&peeker, at))) &&
			    starts_a_chain(walk, at, at_fence ? CHAIN_AFTER_GAP : CHAIN_FOR_TRUST, &resume_at))
				return at;
		}
	}
	return rest.end;
}

void glibc_walk_chunks(struct reading *reading, const struct chunk_row *row, GArray *caches)
{
	g_autofree uint8_t *bytes = g_malloc(WINDOW_BYTES);
	struct walk walk = { reading,
			     row,
			     bytes,
			     arena_class(row->arena, 0),
			     .read_bytes = ARCH_PAGE_BYTES,
			     .run = { row->range.start, row->range.start } };
	if (row->bins)
		g_array_set_size(row->fast, 0);
	remote_addr chunk = row->range.start, end = row_end(row);
	while (chunk < end) {
		uint64_t field = size_field(&walk, chunk);
		if (is_plausible(row, chunk, field)) {
			remote_addr next = chunk + (field & ~(uint64_t)CHUNK_FLAGS);
			field = size_field(&walk, next);
			// A header that is not there says nothing of the chunk before it.
			bool is_free = (field && !(field & CHUNK_FOLLOWS_USED)) || is_in_fast_bin(&walk, chunk);
			chunk = add_chunk(&walk, (struct remote_range){ chunk, next }, is_free, caches);
			continue;
		}
		bool at_fence = is_fence(field) || end - chunk <= CHUNK_MIN_BYTES;
		struct remote_range skipped = { chunk, find_the_thread_again(&walk, chunk, at_fence) };
		if (!at_fence) {
			reading_fall_short(
				reading,
				"Part of glibc's arena %d could not be followed: it was changing, is in swap, "
				"or is corrupt. That part is unexplained.",
				row->arena->index);
			arena_claim(reading, row->arena, skipped, ROW_UNEXPLAINED);
		} else if (skipped.end - skipped.start < ARCH_PAGE_BYTES) {
			arena_claim(reading, row->arena, skipped, ROW_METADATA);
		}
		if (at_fence && skipped.end - skipped.start > CHUNK_MIN_BYTES)
			g_array_append_vals(
				reading->gaps,
				&(struct remote_range){ skipped.start + CHUNK_MIN_BYTES, skipped.end }, 1);
		end_run(&walk, chunk = skipped.end);
	}
	if (!walk.run_is_free || !row->top)
		end_run(&walk, end);
	if (row->top)
		add_free_run(&walk, (struct remote_range){ walk.run.start, row->range.end }, true);
}
