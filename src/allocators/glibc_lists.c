/* Follows one of glibc's singly linked lists, a read at a time: a fast bin, or a list of a thread's cache. */
#include "allocators/glibc.h"

/** Reads the link in a chunk of @size_bytes. False if there is no such chunk at @chunk. */
static bool read_link(const struct peeker *peeker, remote_addr chunk, uint64_t size_bytes, uint64_t *link)
{
	struct {
		uint64_t field, link;
	} words = {};
	bool fits = chunk % CHUNK_HEADER_BYTES == 0 &&
		    peeker->read(peeker->data, chunk + sizeof(uint64_t), &words, sizeof words) &&
		    (words.field & ~(uint64_t)CHUNK_FLAGS) == size_bytes;
	if (fits)
		*link = words.link;
	return fits;
}

enum list_end glibc_follow_list(const struct peeker *peeker, struct glibc_list list, bool *are_plain,
				GArray *chunks)
{
	remote_addr mark = 0;
	uint64_t link = list.first, mask = 0;
	for (uint64_t count = 1; link && link != mask; count++) {
		remote_addr chunk = (link ^ (*are_plain ? 0 : mask)) - list.link_offset;
		if (!read_link(peeker, chunk, list.size_bytes, &link)) {
			chunk = (link ^ (*are_plain ? mask : 0)) - list.link_offset;
			if (!read_link(peeker, chunk, list.size_bytes, &link))
				return LIST_BROKEN;
			*are_plain = !*are_plain;
		}
		// Comparing with a mark that moves at each power of two finds a cycle.
		if (chunk == mark)
			return LIST_BROKEN;
		if (count > list.limit)
			return LIST_LONGER;
		mark = count & (count - 1) ? mark : chunk;
		mask = glibc_link_mask(chunk + CHUNK_HEADER_BYTES);
		g_array_append_val(chunks, chunk);
	}
	return LIST_WHOLE;
}
