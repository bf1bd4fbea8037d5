#include "target/pages.h"

#include <sys/ioctl.h>
#include <unistd.h>

enum { BATCH = 512, ENTRY_BATCH = 8192, CHEAP_BYTES = 1 << 30 };
enum { MOVING_TRIES = 4, MOVING_NAP_US = 1000 };
enum { ENTRY_EXCLUSIVE = 56, ENTRY_GUARD = 58, ENTRY_FILE = 61, ENTRY_SWAPPED = 62, ENTRY_PRESENT = 63 };

/* Linux 6.7's PAGEMAP_SCAN, which older headers lack. It skips empty page tables. */
enum { SCAN_FILE = 1 << 2, SCAN_PRESENT = 1 << 3, SCAN_SWAPPED = 1 << 4, SCAN_ZERO_PAGE = 1 << 5 };

struct scan_region {
	uint64_t start, end, categories;
};

struct scan_request {
	uint64_t size, flags, start, end, walk_end, regions, region_count, max_pages;
	uint64_t inverted, all_of, any_of, returned;
};

static void add_run(GArray *runs, guint first, struct remote_range range, enum page_state state)
{
	struct page_run *last = runs->len > first ? &g_array_index(runs, struct page_run, runs->len - 1) : NULL;
	if (last && last->range.end == range.start && last->state == state)
		last->range.end = range.end;
	else
		g_array_append_vals(runs, &(struct page_run){ .range = range, .state = state }, 1);
}

static bool scan(int pagemap_fd, struct remote_range range, GArray *runs)
{
	struct scan_region regions[BATCH];
	guint first = runs->len;
	while (range.start < range.end) {
		struct scan_request request = { .size = sizeof request,
						.start = range.start,
						.end = range.end,
						.regions = (uintptr_t)regions,
						.region_count = BATCH,
						.inverted = SCAN_ZERO_PAGE,
						.all_of = SCAN_ZERO_PAGE,
						.any_of = SCAN_PRESENT | SCAN_SWAPPED,
						.returned = SCAN_FILE | SCAN_PRESENT };
		int count = ioctl(pagemap_fd, _IOWR('f', 16, struct scan_request), &request);
		if (count < 0) {
			g_array_set_size(runs, first);
			return false;
		}
		for (const struct scan_region *region = regions; region < regions + count; region++)
			add_run(runs, first, (struct remote_range){ region->start, region->end },
				!(region->categories & SCAN_PRESENT) ? PAGES_SWAPPED
				: region->categories & SCAN_FILE     ? PAGES_FILE
								     : PAGES_ANONYMOUS);
		// Some kernels give a walk_end that is short of the last region.
		range.start =
			MAX(request.walk_end, count ? regions[count - 1].end : range.start + ARCH_PAGE_BYTES);
	}
	return true;
}

/**
 * Leaves out the first @skipped_pages that may be the zero page. Returns the number of the others that are
 * present. Stops once it has seen @touched_pages that are surely not the zero page: a terabyte takes seconds.
 */
static uint64_t read_entries(int pagemap_fd, struct remote_range range, uint64_t touched_pages,
			     uint64_t skipped_pages, GArray *runs)
{
	g_autofree uint64_t *entries = g_new(uint64_t, ENTRY_BATCH);
	guint first = runs->len;
	uint64_t present = 0, certain = 0;
	for (remote_addr at = range.start;
	     at < range.end && (certain < touched_pages || range.end - at < CHEAP_BYTES);) {
		ssize_t got = pread(pagemap_fd, entries,
				    MIN((range.end - at) / ARCH_PAGE_BYTES, ENTRY_BATCH) * sizeof *entries,
				    (off_t)(at / ARCH_PAGE_BYTES * sizeof *entries));
		if (got <= 0)
			break;
		for (size_t i = 0; i < (size_t)got / sizeof *entries; i++, at += ARCH_PAGE_BYTES) {
			uint64_t entry = entries[i];
			struct remote_range page = { at, at + ARCH_PAGE_BYTES };
			bool is_swapped = entry >> ENTRY_SWAPPED & ~(entry >> ENTRY_GUARD) & 1;
			certain += is_swapped || (entry >> ENTRY_EXCLUSIVE & 1);
			if (!(entry >> ENTRY_PRESENT)) {
				if (is_swapped)
					add_run(runs, first, page, PAGES_SWAPPED);
			} else if (skipped_pages && !(entry >> ENTRY_EXCLUSIVE & 1)) {
				skipped_pages--;
			} else {
				present++;
				add_run(runs, first, page,
					entry >> ENTRY_FILE & 1 ? PAGES_FILE : PAGES_ANONYMOUS);
			}
		}
	}
	return present;
}

static void list_once(int pagemap_fd, struct remote_range range, uint64_t resident_bytes,
		      uint64_t swapped_bytes, GArray *runs)
{
	guint first = runs->len;
	if (scan(pagemap_fd, range, runs))
		return;
	uint64_t counted = resident_bytes / ARCH_PAGE_BYTES,
		 touched = counted + swapped_bytes / ARCH_PAGE_BYTES;
	uint64_t present = read_entries(pagemap_fd, range, touched, 0, runs);
	if (present > counted) {
		g_array_set_size(runs, first);
		read_entries(pagemap_fd, range, touched, present - counted, runs);
	}
}

static uint64_t entry_at(int pagemap_fd, remote_addr address)
{
	uint64_t entry = 0;
	off_t offset = (off_t)(address / ARCH_PAGE_BYTES * sizeof entry);
	return pread(pagemap_fd, &entry, sizeof entry, offset) > 0 ? entry : 0;
}

/** A page that the kernel is moving is resident in smaps, and in swap here. Returns how much may be so. */
static uint64_t moving_bytes(const GArray *runs, guint first, uint64_t resident_bytes)
{
	uint64_t absent_bytes = 0;
	for (guint i = first; i < runs->len; i++) {
		const struct page_run *run = &g_array_index(runs, struct page_run, i);
		if (run->state == PAGES_SWAPPED)
			absent_bytes += run->range.end - run->range.start;
		else
			resident_bytes -= MIN(resident_bytes, run->range.end - run->range.start);
	}
	return MIN(absent_bytes, resident_bytes);
}

/** For a mapping with nothing in swap. To read such a page only waits for the move to end. */
static void count_moving_as_resident(int pagemap_fd, GArray *runs, guint first, uint64_t resident_bytes)
{
	uint64_t left_bytes = moving_bytes(runs, first, resident_bytes);
	for (guint i = first; left_bytes && i < runs->len; i++) {
		struct page_run *run = &g_array_index(runs, struct page_run, i);
		if (run->state != PAGES_SWAPPED || run->range.end - run->range.start > left_bytes)
			continue;
		uint64_t entry = entry_at(pagemap_fd, run->range.start);
		if (entry >> ENTRY_GUARD & 1)
			continue;
		run->state = entry >> ENTRY_FILE & 1 ? PAGES_FILE : PAGES_ANONYMOUS;
		left_bytes -= run->range.end - run->range.start;
	}
}

void pages_list(int pagemap_fd, struct remote_range range, uint64_t resident_bytes, uint64_t swapped_bytes,
		GArray *runs)
{
	guint first = runs->len;
	list_once(pagemap_fd, range, resident_bytes, swapped_bytes, runs);
	if (resident_bytes != UINT64_MAX) {
		if (!swapped_bytes)
			count_moving_as_resident(pagemap_fd, runs, first, resident_bytes);
		return;
	}
	// Without smaps, nothing tells them from pages in swap, but that most moves are soon over.
	for (int tries = MOVING_TRIES; tries > 0 && moving_bytes(runs, first, resident_bytes); tries--) {
		g_usleep(MOVING_NAP_US);
		list_once(pagemap_fd, range, resident_bytes, swapped_bytes, g_array_set_size(runs, first));
	}
}

bool pages_have(int pagemap_fd, remote_addr address)
{
	return entry_at(pagemap_fd, address) >> ENTRY_PRESENT;
}
