#include "target/bulk.h"

#include <malloc.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE_BYTES = 2 << 20, MAX_DIGIT_BITS = 11, FEW_ROWS = 16 };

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
		for (; at != to && *(at - words) > *from; at -= words)
			copy_row(at, at - words, words);
		copy_row(at, from, words);
	}
}

/** By the highest digit first, so that the rest is done within the cache. With @moves, they end up in @spare.
 */
static void sort_rows(uint64_t *rows, uint64_t *spare, size_t count, size_t words, bool moves)
{
	uint64_t least = UINT64_MAX, most = 0;
	bool is_sorted = true;
	for (size_t i = 0; i < count; i++) {
		is_sorted &= rows[i * words] >= most;
		least = MIN(least, rows[i * words]);
		most = MAX(most, rows[i * words]);
	}
	if (is_sorted || count <= FEW_ROWS) {
		if (!is_sorted)
			insert_rows(spare, rows, count, words);
		if (is_sorted == moves)
			memcpy(moves ? spare : rows, moves ? rows : spare, count * words * sizeof *rows);
		return;
	}
	unsigned span_bits = g_bit_storage(most - least), bits = MIN(g_bit_storage(count), MAX_DIGIT_BITS);
	unsigned shift = span_bits - MIN(bits, span_bits);
	size_t digits = ((most - least) >> shift) + 1;
	guint places[(1 << MAX_DIGIT_BITS) + 1];
	memset(places, 0, (digits + 1) * sizeof *places);
	for (size_t i = 0; i < count; i++)
		places[((rows[i * words] - least) >> shift) + 1]++;
	for (size_t digit = 1; digit < digits; digit++)
		places[digit] += places[digit - 1];
	for (size_t i = 0; i < count; i++)
		copy_row(spare + places[(rows[i * words] - least) >> shift]++ * words, rows + i * words, words);
	for (size_t digit = 0, start = 0; digit < digits; start = places[digit++]) {
		if (places[digit] - start > 1)
			sort_rows(spare + start * words, rows + start * words, places[digit] - start, words,
				  !moves);
		else if (places[digit] > start && !moves)
			copy_row(rows + start * words, spare + start * words, words);
	}
}

void bulk_sort(GArray *array)
{
	size_t row_bytes = g_array_get_element_size(array);
	g_autofree uint64_t *spare = g_malloc_n(array->len, row_bytes);
	prefer_huge_pages(spare, array->len * row_bytes);
	sort_rows((uint64_t *)array->data, spare, array->len, row_bytes / sizeof *spare, false);
}
