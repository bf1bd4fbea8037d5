/*
 * Each step along a list is a cache miss that waits for the one before. So many walkers start all over the
 * links and step in turn, each until it meets the track of another. A bin is then a few stretches of those
 * tracks.
 */
#include "allocators/glibc_bins.h"

#include "allocators/glibc.h"
#include "target/helper.h"
#include "target/segment.h"

enum { PAGE_PLACES = ARCH_PAGE_BYTES / CHUNK_HEADER_BYTES, ADDRESS_BITS = 47, WALKER_BITS = 24 };
enum { WINDOW_BYTES = 256 << 10, LEAST_SHARE_BYTES = 4 << 20 };
enum { CURSORS = 64, LINKS_FOR_WALKER = 256, ROUNDS_AT_ONCE = 1024 };

static constexpr uint32_t NEVER = UINT32_MAX;

struct link {
	uint64_t place : 8; /* of its block in the page */
	uint64_t is_passed : 1;
	uint64_t value : 55; /* the next chunk, or 0; once it is passed, in which round and by which walker */
};

struct page_links {
	uint32_t first;
	uint16_t count, share;
};

struct walker {
	uint32_t other,
		met_in;     /* whose track it has met, and at which round of that; @other is NEVER if none */
	uint32_t joined_in; /* from which round on its track is part of a bin, or NEVER */
	bool is_lost;
};

/** A walker on its way. */
struct cursor {
	remote_addr block;
	uint32_t walker;
	const struct page_links *page;
};

struct glibc_bins {
	const struct residency *residency;
	memory_room *room;
	GArray *heads;  /* remote_addr; the first walkers are theirs */
	uint64_t sizes; /* a bit for each, in chunk headers */
	bool are_plain, is_broken;
	struct page_links *pages; /* by the residency's numbers */
	struct share_links {
		alignas(64) struct segment links;
		size_t count;
	} *shares;
	GArray *walkers;
	struct cursor cursors[CURSORS];
	size_t cursor_count, next_share, next_start;
	uint32_t round;
};

struct glibc_bins *glibc_bins_new(const struct residency *residency, memory_room *room)
{
	struct glibc_bins *bins = g_new(struct glibc_bins, 1);
	*bins = (struct glibc_bins){ .residency = residency,
				     .room = room,
				     .heads = g_array_new(FALSE, FALSE, sizeof(remote_addr)),
				     .shares = g_aligned_alloc0(MAX_SHARES, sizeof(struct share_links),
								alignof(struct share_links)),
				     .walkers = g_array_new(FALSE, FALSE, sizeof(struct walker)) };
	return bins;
}

static uint64_t bytes_of_links(size_t count)
{
	return count * sizeof(struct link) + count / LINKS_FOR_WALKER * sizeof(struct walker);
}

void glibc_bins_free(struct glibc_bins *bins)
{
	if (!bins)
		return;
	for (struct share_links *share = bins->shares; share < bins->shares + MAX_SHARES; share++) {
		room_give_back(bins->room, bytes_of_links(share->count));
		segment_free(&share->links);
	}
	if (bins->pages)
		room_give_back(bins->room, bins->residency->page_count * sizeof *bins->pages);
	g_aligned_free(bins->shares);
	g_free(bins->pages);
	g_array_unref(bins->heads);
	g_array_unref(bins->walkers);
	g_free(bins);
}

void glibc_bins_add(struct glibc_bins *bins, remote_addr first, uint64_t size_bytes, bool are_plain)
{
	if (!first)
		return;
	if (!bins->pages) {
		room_take(bins->room, bins->residency->page_count * sizeof *bins->pages);
		bins->pages = g_new0(struct page_links, bins->residency->page_count);
	}
	g_array_append_val(bins->heads, first);
	bins->sizes |= 1ULL << size_bytes / CHUNK_HEADER_BYTES;
	bins->are_plain = are_plain;
}

bool glibc_bins_are_empty(const struct glibc_bins *bins)
{
	return bins->heads->len == 0;
}

/** NULL if it is not resident. */
static struct page_links *page_at(const struct glibc_bins *bins, remote_addr address)
{
	const struct page_run *run = residency_run_from(bins->residency, address);
	return run < residency_end(bins->residency) && run->range.start <= address
		       ? &bins->pages[residency_page_number(run, address)]
		       : NULL;
}

static struct link *links_of(const struct glibc_bins *bins, const struct page_links *page)
{
	return (struct link *)bins->shares[page->share].links.base + page->first;
}

/** Returns how many it has put in @links. With @is_first, the word before @words is not known. */
static size_t collect_page(const struct glibc_bins *bins, remote_addr page, const uint64_t *words,
			   bool is_first, struct link *links)
{
	static constexpr uint64_t no_chunks_bits = UINT64_MAX << ADDRESS_BITS | (CHUNK_HEADER_BYTES - 1);
	const uint64_t mask = bins->are_plain ? 0 : glibc_link_mask(page), sizes = bins->sizes;
	uint8_t places[PAGE_PLACES];
	size_t aligned_count = 0, count = 0;
#pragma GCC unroll 8
	for (size_t place = 0; place < PAGE_PLACES; place++) {
		places[aligned_count] = (uint8_t)place;
		aligned_count += !((words[2 * place] ^ mask) & no_chunks_bits);
	}
	for (size_t i = 0; i < aligned_count; i++) {
		const uint64_t *block = words + 2 * (size_t)places[i];
		links[count] =
			(struct link){ places[i], false, (*block ^ mask) & ((1ULL << ADDRESS_BITS) - 1) };
		count += (is_first && block == words) || (sizes >> MIN(block[-1] / CHUNK_HEADER_BYTES, 63) & 1);
	}
	return count;
}

void glibc_bins_collect(void *data, unsigned share_index, struct remote_range pages, const uint64_t *words)
{
	const struct glibc_bins *bins = data;
	struct share_links *share = &bins->shares[share_index];
	const size_t before = share->count;
	if (*bins->room < 0 || before > INT32_MAX / MAX_SHARES)
		return;
	for (remote_addr at = pages.start; at < pages.end; at += ARCH_PAGE_BYTES) {
		struct page_links *page = page_at(bins, at);
		if (!page)
			continue;
		struct link *links =
			segment_reserve(&share->links, (share->count + PAGE_PLACES) * sizeof *links);
		size_t count = collect_page(bins, at, &words[(at - pages.start) / sizeof *words],
					    at == pages.start, links + share->count);
		*page = (struct page_links){ (uint32_t)share->count, (uint16_t)count, (uint16_t)share_index };
		share->count += count;
	}
	room_take(bins->room, bytes_of_links(share->count) - bytes_of_links(before));
}

struct bulk_read {
	struct glibc_bins *bins;
	struct remote_range pages;
};

static void read_share(void *work, struct work_share share)
{
	const struct bulk_read *all = work;
	const struct residency *residency = all->bins->residency;
	const size_t page_count = (all->pages.end - all->pages.start) / ARCH_PAGE_BYTES;
	const remote_addr end = all->pages.start + share_edge(share, page_count, 1) * ARCH_PAGE_BYTES;
	g_autofree uint64_t *words = g_malloc(WINDOW_BYTES);
	struct remote_range window = { 0,
				       all->pages.start + share_edge(share, page_count, 0) * ARCH_PAGE_BYTES };
	for (const struct page_run *run;
	     (run = residency_run_from(residency, window.end)) < residency_end(residency) &&
	     (window.start = MAX(window.end, run->range.start)) < end;) {
		window.end = MIN(end, window.start + WINDOW_BYTES);
		residency_read(residency, window.start, words, window.end - window.start);
		glibc_bins_collect(all->bins, share.index, window, words);
	}
}

void glibc_bins_read(struct glibc_bins *bins, struct remote_range range)
{
	range = (struct remote_range){ align_down(range.start, ARCH_PAGE_BYTES),
				       align_up(range.end, ARCH_PAGE_BYTES) };
	helpers_share((range.end - range.start) / LEAST_SHARE_BYTES, read_share,
		      &(struct bulk_read){ bins, range });
}

static struct walker *walker_at(const struct glibc_bins *bins, uint32_t index)
{
	return &g_array_index(bins->walkers, struct walker, index);
}

static uint32_t passer_of(struct link link)
{
	return link.value & ((1 << WALKER_BITS) - 1);
}

static uint32_t round_of(struct link link)
{
	return (uint32_t)(link.value >> WALKER_BITS);
}

/** Has @walker come to @link, which may be NULL. If it goes on, it gets a cursor. */
static inline void arrive(struct glibc_bins *bins, uint32_t walker, struct link *link)
{
	if (!link) {
		walker_at(bins, walker)->is_lost = true;
	} else if (link->is_passed) {
		walker_at(bins, walker)->other = passer_of(*link);
		walker_at(bins, walker)->met_in = round_of(*link);
	} else {
		bins->cursors[bins->cursor_count] =
			(struct cursor){ link->value + (remote_addr)CHUNK_HEADER_BYTES, walker, NULL };
		bins->cursor_count += link->value != 0;
		*link = (struct link){ link->place, true,
				       ((uint64_t)bins->round << WALKER_BITS | walker) & ((1ULL << 55) - 1) };
	}
}

/** Where the link of @cursor would be if those of its page were evenly spread. */
static size_t likely_index(const struct cursor *cursor)
{
	return cursor->block % ARCH_PAGE_BYTES * cursor->page->count / ARCH_PAGE_BYTES;
}

static struct link *find_link(const struct glibc_bins *bins, const struct cursor *cursor)
{
	if (!cursor->page || !cursor->page->count || cursor->block % CHUNK_HEADER_BYTES)
		return NULL;
	struct link *links = links_of(bins, cursor->page);
	size_t place = cursor->block % ARCH_PAGE_BYTES / CHUNK_HEADER_BYTES, at = likely_index(cursor);
	while (at > 0 && links[at].place > place)
		at--;
	while (at + 1 < cursor->page->count && links[at].place < place)
		at++;
	return links[at].place == place ? &links[at] : NULL;
}

/** False if there is nowhere left to start from. */
static bool start_walker(struct glibc_bins *bins)
{
	const uint32_t walker = bins->walkers->len;
	while (bins->next_share < MAX_SHARES && bins->next_start >= bins->shares[bins->next_share].count) {
		bins->next_share++;
		bins->next_start = 0;
	}
	if (walker >= bins->heads->len && bins->next_share == MAX_SHARES)
		return false;
	g_array_append_vals(bins->walkers, &(struct walker){ .other = NEVER, .joined_in = NEVER }, 1);
	if (walker < bins->heads->len) {
		bins->cursors[bins->cursor_count++] =
			(struct cursor){ g_array_index(bins->heads, remote_addr, walker) + CHUNK_HEADER_BYTES,
					 walker, NULL };
	} else {
		arrive(bins, walker,
		       (struct link *)bins->shares[bins->next_share].links.base + bins->next_start);
		bins->next_start += LINKS_FOR_WALKER;
	}
	return true;
}

static void step_all(struct glibc_bins *bins)
{
	struct cursor *cursors = bins->cursors;
	const size_t count = bins->cursor_count;
	for (size_t i = 0; i < count; i++)
		__builtin_prefetch(cursors[i].page = page_at(bins, cursors[i].block));
	for (size_t i = 0; i < count; i++)
		if (cursors[i].page && cursors[i].page->count)
			__builtin_prefetch(links_of(bins, cursors[i].page) + likely_index(&cursors[i]));
	bins->cursor_count = 0;
	bins->round++;
	for (size_t i = 0; i < count; i++)
		arrive(bins, cursors[i].walker, find_link(bins, &cursors[i]));
}

static void join_tracks(struct glibc_bins *bins)
{
	for (uint32_t head = 0; head < bins->heads->len; head++) {
		for (uint32_t index = head, round = 0; index != NEVER;) {
			struct walker *walker = walker_at(bins, index);
			bool is_circle = walker->joined_in != NEVER;
			walker->joined_in = MIN(walker->joined_in, round);
			bins->is_broken |= is_circle || walker->is_lost;
			index = is_circle ? NEVER : walker->other;
			round = walker->met_in;
		}
	}
}

bool glibc_bins_follow(struct glibc_bins *bins)
{
	for (int rounds = 0; rounds < ROUNDS_AT_ONCE; rounds++) {
		while (bins->cursor_count < CURSORS && start_walker(bins))
			continue;
		if (!bins->cursor_count) {
			join_tracks(bins);
			return false;
		}
		step_all(bins);
	}
	return true;
}

bool glibc_bins_are_whole(const struct glibc_bins *bins)
{
	return !bins->is_broken;
}

void glibc_bins_visit(const struct glibc_bins *bins, struct remote_range range,
		      void (*visit)(void *data, remote_addr chunk), void *data)
{
	for (remote_addr at = align_down(range.start, ARCH_PAGE_BYTES); at < range.end; at += ARCH_PAGE_BYTES) {
		const struct page_links *page = page_at(bins, at);
		for (size_t i = 0; page && i < page->count; i++) {
			const struct link link = links_of(bins, page)[i];
			remote_addr block = at + (remote_addr)link.place * CHUNK_HEADER_BYTES;
			if (link.is_passed && round_of(link) >= walker_at(bins, passer_of(link))->joined_in &&
			    range_contains(range, block))
				visit(data, block - CHUNK_HEADER_BYTES);
		}
	}
}
