#include "target/bulk.h"

#include "target/helper.h"

#include <malloc.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
	MAX_DIGIT_BITS = 11,
	FEW_ROWS = 16,
	SPARE_ROWS = 1 << 15,
	LEAST_SHARE_ROWS = SPARE_ROWS,
	PREFETCHED_WORDS = 12
};

void prefer_huge_pages(void *start, size_t size_bytes)
{
	size_t before = (uintptr_t)start % (size_t)getpagesize();
	if (size_bytes >= HUGE_PAGE_BYTES)
		madvise((char *)start - before, size_bytes + before, MADV_HUGEPAGE);
}

void bulk_prefer_huge_block(void *block)
{
	// Advice for a part would split the mapping, which realloc() could then only copy.
	prefer_huge_pages(block, malloc_usable_size(block));
}

void bulk_make_room(GArray *array, size_t count)
{
	guint length = array->len;
	g_array_set_size(g_array_set_size(array, length + (guint)count + 1), length);
	bulk_prefer_huge_block(array->data);
}

void bulk_truncate(GArray *array, guint length)
{
	g_autofree void *rows = g_array_steal(array, NULL);
	g_array_append_vals(array, rows, length);
}

/** Being volatile keeps the compiler from calling memcpy() for a few words. */
static inline void copy_row(uint64_t *to, const uint64_t *from, size_t words)
{
	for (const uint64_t *end = from + words; from != end; from++)
		*(volatile uint64_t *)to++ = *from;
}

static void insert_rows(uint64_t *to, const uint64_t *from, size_t count, size_t words)
{
	for (size_t i = 0; i < count; i++, from += words) {
		uint64_t *at = to + i * words;
		// NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): written already.
		for (; at != to && *(at - words) > *from; at -= words)
			copy_row(at, at - words, words);
		copy_row(at, from, words);
	}
}

/** Rows grouped by the highest digit in which their keys differ, so that the rest is done within the cache. */
struct groups {
	uint64_t least;
	unsigned shift;
	size_t count;
	guint starts[(1 << MAX_DIGIT_BITS) + 1];
};

static inline size_t group_of(const struct groups *groups, const uint64_t *row)
{
	return (*row - groups->least) >> groups->shift;
}

/** False if the rows are in order already. */
static bool find_groups(const uint64_t *rows, size_t count, size_t words, struct groups *groups)
{
	uint64_t least = UINT64_MAX, most = 0;
	bool is_sorted = true;
	for (size_t i = 0; i < count; i++) {
		is_sorted &= rows[i * words] >= most;
		least = MIN(least, rows[i * words]);
		most = MAX(most, rows[i * words]);
	}
	if (is_sorted)
		return false;
	unsigned span_bits = g_bit_storage(most - least);
	groups->least = least;
	groups->shift = span_bits - MIN(MIN(g_bit_storage(count), MAX_DIGIT_BITS), span_bits);
	groups->count = group_of(groups, &most) + 1;
	memset(groups->starts, 0, (groups->count + 1) * sizeof *groups->starts);
	for (size_t i = 0; i < count; i++)
		groups->starts[group_of(groups, rows + i * words) + 1]++;
	for (size_t group = 1; group <= groups->count; group++)
		groups->starts[group] += groups->starts[group - 1];
	return true;
}

/** With @moves, they end up in @spare. */
static void sort_rows(uint64_t *rows, uint64_t *spare, size_t count, size_t words, bool moves)
{
	struct groups groups;
	bool is_few = count <= FEW_ROWS;
	if (is_few || !find_groups(rows, count, words, &groups)) {
		if (is_few)
			insert_rows(spare, rows, count, words);
		if (count && is_few != moves)
			memcpy(moves ? spare : rows, moves ? rows : spare, count * words * sizeof *rows);
		return;
	}
	guint *next = groups.starts;
	for (size_t i = 0; i < count; i++)
		copy_row(spare + next[group_of(&groups, rows + i * words)]++ * words, rows + i * words, words);
	for (size_t group = 0, start = 0; group < groups.count; start = next[group++]) {
		if (next[group] - start > 1)
			sort_rows(spare + start * words, rows + start * words, next[group] - start, words,
				  !moves);
		else if (next[group] > start && !moves)
			copy_row(rows + start * words, spare + start * words, words);
	}
}

void bulk_sort(GArray *array)
{
	size_t row_bytes = g_array_get_element_size(array);
	g_autofree uint64_t *spare = g_malloc_n(array->len + 1, row_bytes);
	bulk_prefer_huge_block(spare);
	sort_rows((uint64_t *)array->data, spare, array->len, row_bytes / sizeof *spare, false);
}

struct grouped_rows {
	uint64_t *rows;
	size_t words;
	const struct groups *groups;
};

static void sort_in_place(uint64_t *rows, size_t count, size_t words);

static void sort_groups(void *work, struct work_share share)
{
	const struct grouped_rows *all = work;
	const guint *starts = all->groups->starts;
	size_t total = starts[all->groups->count], words = all->words;
	g_autofree uint64_t *spare = g_malloc_n(MIN(total, SPARE_ROWS), words * sizeof *spare);
	for (size_t group = 0; group < all->groups->count; group++) {
		size_t count = starts[group + 1] - starts[group];
		if (starts[group] < share_edge(share, total, 0) || starts[group] >= share_edge(share, total, 1))
			continue;
		if (count <= SPARE_ROWS)
			sort_rows(all->rows + starts[group] * words, spare, count, words, false);
		else
			sort_in_place(all->rows + starts[group] * words, count, words);
	}
}

static void sort_in_place(uint64_t *rows, size_t count, size_t words)
{
	struct groups groups;
	if (!find_groups(rows, count, words, &groups))
		return;
	guint next[G_N_ELEMENTS(groups.starts)];
	memcpy(next, groups.starts, groups.count * sizeof *next);
	// Each swap puts one row in its place. Leaving the other for a later round keeps the swaps independent.
	for (size_t left = count; left > 0;) {
		for (size_t group = 0; group < groups.count; group++) {
			for (size_t at = next[group]; at < groups.starts[group + 1]; at++, left--) {
				uint64_t *row = rows + at * words,
					 *place = rows + next[group_of(&groups, row)]++ * words;
				__builtin_prefetch(place + PREFETCHED_WORDS);
				for (size_t i = 0; i < words; i++) {
					uint64_t word = row[i];
					row[i] = place[i];
					place[i] = word;
				}
			}
		}
	}
	helpers_share(count / LEAST_SHARE_ROWS, sort_groups, &(struct grouped_rows){ rows, words, &groups });
}

void bulk_sort_unstably(GArray *array)
{
	sort_in_place((uint64_t *)array->data, array->len, g_array_get_element_size(array) / sizeof(uint64_t));
}
