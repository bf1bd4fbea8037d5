/* Long fast bins, in made-up memory, against a walk of one link at a time. */
#include "allocators/glibc.h"
#include "allocators/glibc_bins.h"
#include "support/support.h"

enum {
	CHUNKS = 1 << 14,
	HEAP_BYTES = CHUNKS * CHUNK_MIN_BYTES,
	CHUNK_WORDS = CHUNK_MIN_BYTES / sizeof(uint64_t)
};
enum { NO_LINK = -1, BAD_LINK = -2, BINS = 3, SHARES = 4 };

static constexpr remote_addr HEAP = 0x55aa00000000;

static remote_addr chunk_at(int index)
{
	return index == NO_LINK ? 0 : index == BAD_LINK ? 0x1234 : HEAP + (remote_addr)index * CHUNK_MIN_BYTES;
}

/** The chunks that are in no bin have stale links, which may lead into one, or in circles. */
static void make_lists(GRand *random, int *next, int *heads, bool is_spoilt)
{
	g_autofree int *order = g_new(int, CHUNKS);
	for (int i = 0; i < CHUNKS; i++) {
		int place = g_rand_int_range(random, 0, i + 1);
		order[i] = place < i ? order[place] : i;
		order[place] = i;
		next[i] = g_rand_int_range(random, BAD_LINK, CHUNKS);
	}
	int count = g_rand_int_range(random, BINS, CHUNKS);
	for (int i = 0; i < count; i++) {
		next[order[i]] = i < BINS ? NO_LINK : heads[i % BINS];
		heads[i % BINS] = order[i];
	}
	if (is_spoilt)
		next[order[g_rand_int_range(random, 0, count)]] = g_rand_int_range(random, BAD_LINK, CHUNKS);
}

/** Returns whether they are whole. */
static bool walk_lists(const int *next, const int *heads, bool *is_free)
{
	bool are_whole = true;
	for (int bin = 0; bin < BINS; bin++) {
		int at = heads[bin];
		for (; at >= 0 && !is_free[at] && next[at] != BAD_LINK; at = next[at])
			is_free[at] = true;
		are_whole &= at == NO_LINK;
	}
	return are_whole;
}

static void mark(void *is_found, remote_addr chunk)
{
	((bool *)is_found)[(chunk - HEAP) / CHUNK_MIN_BYTES] = true;
}

static void collect(struct glibc_bins *bins, const int *next, bool are_plain)
{
	g_autofree uint64_t *words = g_malloc0(HEAP_BYTES);
	for (int i = 0; i < CHUNKS; i++) {
		uint64_t *chunk = words + (size_t)i * CHUNK_WORDS;
		chunk[1] = CHUNK_MIN_BYTES | CHUNK_FOLLOWS_USED;
		chunk[2] =
			chunk_at(next[i]) ^ (are_plain ? 0 : glibc_link_mask(chunk_at(i) + CHUNK_HEADER_BYTES));
	}
	for (remote_addr at = HEAP; at < HEAP + HEAP_BYTES; at += ARCH_PAGE_BYTES)
		glibc_bins_collect(bins, at / ARCH_PAGE_BYTES % SHARES,
				   (struct remote_range){ at, at + ARCH_PAGE_BYTES },
				   &words[(at - HEAP) / sizeof *words]);
}

TEST(walkers_find_what_one_walk_would)
{
	g_autoptr(GArray) runs = g_array_new(FALSE, FALSE, sizeof(struct page_run));
	const struct page_run heap = { .range = { HEAP, HEAP + HEAP_BYTES } };
	const struct residency residency = { .runs = g_array_append_val(runs, heap),
					     .page_count = HEAP_BYTES / ARCH_PAGE_BYTES };
	for (guint32 seed = 0; seed < 200; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		int next[CHUNKS], heads[BINS] = {};
		bool is_free[CHUNKS] = {}, is_found[CHUNKS] = {}, are_plain = seed & 1;
		make_lists(random, next, heads, seed & 2);
		memory_room room = 1 << 20;
		struct glibc_bins *bins = glibc_bins_new(&residency, &room);
		for (int bin = 0; bin < BINS; bin++)
			glibc_bins_add(bins, chunk_at(heads[bin]), CHUNK_MIN_BYTES, are_plain);
		collect(bins, next, are_plain);
		while (glibc_bins_follow(bins))
			continue;
		glibc_bins_visit(bins, heap.range, mark, is_found);
		assert_int_equal(glibc_bins_are_whole(bins), walk_lists(next, heads, is_free));
		assert_memory_equal(is_found, is_free, sizeof is_free);
		glibc_bins_free(bins);
		assert_int_equal(room, 1 << 20);
	}
}

int main(void)
{
	const struct CMUnitTest cases[] = { CASE(walkers_find_what_one_walk_would) };
	return RUN_CASES(cases);
}
