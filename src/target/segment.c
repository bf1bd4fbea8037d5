#include "target/segment.h"

#include "arch/arch.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

/** From the second on, small pages cost more to fault in than a huge one would waste. */
enum { FIRST_BYTES = 16 << 10, LEAST_HUGE_BYTES = HUGE_PAGE_BYTES / 4 };

void segment_grow(struct segment *segment, size_t size_bytes)
{
	size_t new_bytes = MAX(segment->size_bytes, FIRST_BYTES);
	while (new_bytes < size_bytes)
		new_bytes *= 2;
	if (new_bytes >= LEAST_HUGE_BYTES)
		new_bytes = MAX(new_bytes, HUGE_PAGE_BYTES);
	void *base = segment->base ? mremap(segment->base, segment->size_bytes, new_bytes, MREMAP_MAYMOVE)
				   : mmap(NULL, new_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
					  -1, 0);
	if (base == MAP_FAILED)
		g_error("out of memory for a table of %zu bytes", new_bytes);
	prefer_huge_pages(base, new_bytes);
	*segment = (struct segment){ base, new_bytes };
}

size_t segment_footprint(size_t used_bytes)
{
	return used_bytes > LEAST_HUGE_BYTES / 2 ? align_up(used_bytes, HUGE_PAGE_BYTES) : used_bytes;
}

struct segment segment_copy(const struct segment *segment, size_t used_bytes)
{
	struct segment copy = {};
	segment_grow(&copy, used_bytes);
	if (used_bytes)
		memcpy(copy.base, segment->base, used_bytes);
	return copy;
}

void segment_shrink(struct segment *segment, size_t used_bytes)
{
	size_t kept_bytes = (used_bytes / FIRST_BYTES + 1) * FIRST_BYTES;
	if (kept_bytes < segment->size_bytes)
		madvise((char *)segment->base + kept_bytes, segment->size_bytes - kept_bytes, MADV_DONTNEED);
}

void segment_move(struct segment *segment, size_t used_bytes, void *to)
{
	// The old place is unmapped in two parts, since another thread may map the first as soon as that has
	// moved.
	size_t moved_bytes = align_up(used_bytes, ARCH_PAGE_BYTES);
	if (moved_bytes &&
	    mremap(segment->base, moved_bytes, moved_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) == MAP_FAILED)
		g_error("out of memory for a table of %zu bytes", used_bytes);
	if (moved_bytes < segment->size_bytes)
		munmap((char *)segment->base + moved_bytes, segment->size_bytes - moved_bytes);
	*segment = (struct segment){};
}

void segment_free(struct segment *segment)
{
	if (segment->base)
		munmap(segment->base, segment->size_bytes);
	*segment = (struct segment){};
}
