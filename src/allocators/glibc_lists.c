/*
 * Follows glibc's singly linked lists: fast bins and threads' caches. They can have millions of chunks, in any
 * order. So a stretch of memory that is visited twice is read whole, and only what looks like a link is kept of
 * it.
 */
#include "allocators/glibc.h"
#include "target/helper.h"

enum {
	STRETCH_BYTES = 32 << 10,
	STRETCH_PLACES = STRETCH_BYTES / CHUNK_HEADER_BYTES,
	LINK_BITS = 47,
	NEAR_BITS = 40
};

enum { MOST_IN_GROUP = 512, LEAST_IN_SHARE = 64, SHORT_LIST = 1 << 16 };

struct link {
	uint64_t value : LINK_BITS;
	uint64_t size : 6;   /* as size_index() gives it */
	uint64_t place : 11; /* of its block in the stretch */
};

struct stretch {
	size_t count;
	struct link links[]; /* by place */
};

struct glibc_links {
	const struct residency *residency;
	memory_room *room;
	GHashTable *stretches; /* by number; NULL after one visit */
	uint64_t read_count;
	bool are_plain;
};

/** A chunk's size field and the word behind it. */
struct chunk_words {
	uint64_t field, link;
};

struct glibc_links *glibc_links_new(struct reading *reading)
{
	struct glibc_links *links = g_new(struct glibc_links, 1);
	*links = (struct glibc_links){ reading->tally.residency, &reading->room,
				       g_hash_table_new_full(NULL, NULL, NULL, g_free), 0, false };
	return links;
}

void glibc_links_free(struct glibc_links *links)
{
	g_hash_table_unref(links->stretches);
	g_free(links);
}

static uint64_t size_index(uint64_t field)
{
	return (field - CHUNK_MIN_BYTES) / CHUNK_HEADER_BYTES;
}

/** From 2.32, a link is mixed with the address at which it is stored. */
static uint64_t mask_at(remote_addr block)
{
	return block >> 12;
}

/** A stretch goes by the addresses of blocks, so that the mask is the same throughout each of its pages. */
static struct stretch *read_stretch(const struct glibc_links *links, remote_addr start)
{
	enum { PAGE_PLACES = ARCH_PAGE_BYTES / CHUNK_HEADER_BYTES };
	static constexpr uint64_t telling_bits = UINT64_MAX << NEAR_BITS | (CHUNK_HEADER_BYTES - 1);
	struct chunk_words words[STRETCH_PLACES];
	residency_read(links->residency, start - sizeof(uint64_t), words, sizeof words);
	uint16_t places[STRETCH_PLACES];
	size_t count = 0;
	for (size_t first = 0; first < STRETCH_PLACES; first += PAGE_PLACES) {
		uint64_t near = start ^ (links->are_plain ? 0 : mask_at(start + first * CHUNK_HEADER_BYTES));
#pragma GCC unroll 8
		for (size_t place = first; place < first + PAGE_PLACES; place++) {
			places[count] = (uint16_t)place;
			count += !((words[place].link ^ near) & telling_bits);
		}
	}
	struct stretch *stretch = g_malloc(sizeof *stretch + count * sizeof *stretch->links);
	room_take(links->room, count * sizeof *stretch->links);
	stretch->count = 0;
	for (size_t i = 0; i < count; i++) {
		uint64_t size = size_index(words[places[i]].field);
		stretch->links[stretch->count] =
			(struct link){ words[places[i]].link & ((1ULL << LINK_BITS) - 1),
				       size % SMALL_CACHED_SIZES, places[i] & (STRETCH_PLACES - 1) };
		stretch->count += size < SMALL_CACHED_SIZES;
	}
	return stretch;
}

struct group {
	const struct glibc_links *links;
	size_t count;
	uint64_t numbers[MOST_IN_GROUP];
	struct stretch *stretches[MOST_IN_GROUP];
};

static void read_share(void *work, struct work_share share)
{
	struct group *group = work;
	for (size_t i = share_edge(share, group->count, 0); i < share_edge(share, group->count, 1); i++)
		group->stretches[i] = read_stretch(group->links, group->numbers[i] * STRETCH_BYTES);
}

/** Reads stretch @number. The more that have been needed, the more of its neighbours are read too, on several
 * threads. */
static void read_group(struct glibc_links *links, uint64_t number)
{
	struct group group = { .links = links };
	uint64_t affordable = (uint64_t)MAX(*links->room, 0) / sizeof(struct link[STRETCH_PLACES]);
	uint64_t size = CLAMP(MIN(links->read_count / 2, affordable), 1, MOST_IN_GROUP),
		 first = number - number % size;
	for (uint64_t next = first; next < first + size; next++)
		if (!g_hash_table_lookup(links->stretches, GSIZE_TO_POINTER(next)))
			group.numbers[group.count++] = next;
	links->read_count += group.count;
	helpers_share(group.count / LEAST_IN_SHARE, read_share, &group);
	for (size_t i = 0; i < group.count; i++)
		g_hash_table_insert(links->stretches, GSIZE_TO_POINTER(group.numbers[i]), group.stretches[i]);
}

/** NULL does not mean that there is none. */
static const struct link *find_link(struct glibc_links *links, remote_addr block)
{
	void *number = GSIZE_TO_POINTER(block / STRETCH_BYTES);
	struct stretch *stretch = g_hash_table_lookup(links->stretches, number);
	if (!stretch) {
		if (*links->room < 0 || g_hash_table_insert(links->stretches, number, NULL))
			return NULL;
		read_group(links, block / STRETCH_BYTES);
		stretch = g_hash_table_lookup(links->stretches, number);
	}
	// Starting where it would be if they were evenly spread saves cache misses.
	size_t place = block % STRETCH_BYTES / CHUNK_HEADER_BYTES, at = place * stretch->count / STRETCH_PLACES;
	while (at > 0 && stretch->links[at].place > place)
		at--;
	while (at < stretch->count && stretch->links[at].place < place)
		at++;
	return at < stretch->count && stretch->links[at].place == place ? &stretch->links[at] : NULL;
}

/** Reads the link in a chunk of @size_bytes. False if there is no such chunk at @chunk. */
static bool read_link(struct glibc_links *links, remote_addr chunk, uint64_t size_bytes, uint64_t *link)
{
	if (chunk % CHUNK_HEADER_BYTES || chunk >> LINK_BITS || links->residency->is_abandoned)
		return false;
	const struct link *known = find_link(links, chunk + CHUNK_HEADER_BYTES);
	struct chunk_words words = {};
	bool fits = known ? known->size == size_index(size_bytes)
			  : residency_read(links->residency, chunk + sizeof(uint64_t), &words, sizeof words) &&
				    size_index(words.field) == size_index(size_bytes);
	if (fits)
		*link = known ? known->value : words.link;
	return fits;
}

bool glibc_follow_list(struct glibc_links *links, remote_addr first, uint64_t link_offset, uint64_t size_bytes,
		       uint64_t limit, GArray *chunks)
{
	remote_addr mark = 0;
	uint64_t link = first, mask = 0;
	for (uint64_t count = 1; link && link != mask; count++) {
		remote_addr chunk = (link ^ (links->are_plain ? 0 : mask)) - link_offset;
		if (!read_link(links, chunk, size_bytes, &link)) {
			chunk = (link ^ (links->are_plain ? mask : 0)) - link_offset;
			if (!read_link(links, chunk, size_bytes, &link))
				return false;
			links->are_plain = !links->are_plain;
		}
		// Comparing with a mark that moves at each power of two finds a cycle.
		if (count > limit || chunk == mark ||
		    (count % SHORT_LIST == 0 && !room_take(links->room, SHORT_LIST * sizeof chunk)))
			return false;
		mark = count & (count - 1) ? mark : chunk;
		mask = mask_at(chunk + CHUNK_HEADER_BYTES);
		g_array_append_val(chunks, chunk);
	}
	return true;
}
