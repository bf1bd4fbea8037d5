/* One look at all that a process has in RAM. It may be taken on any thread, and never brings a page in. */
#pragma once

#include "target/pages.h"
#include "target/target.h"

enum area_figure {
	AREA_RESIDENT,
	AREA_PROPORTIONAL,
	AREA_SHARED,
	AREA_HUGE,
	AREA_HUGETLB,
	AREA_LAZY,
	AREA_SWAPPED,
	AREA_LOCKED,
	AREA_FIGURES
};

/** What smaps says of a mapping, in bytes. @AREA_SHARED counts only private, writable mappings. */
struct area {
	uint64_t figures[AREA_FIGURES];
};

/** A file in which pages lie at their address plus @bias. */
struct page_source {
	int fd;
	uint64_t bias;
};

struct residency {
	pid_t pid, tid;
	struct maps *maps;
	struct area *areas; /* one for each of those */
	struct area sum;
	GArray *runs;    /* struct page_run, by address: what is resident, with its pages numbered */
	GArray *swapped; /* the same for what is in swap, or else in a @source, counted from 1 */
	GArray *sources; /* struct page_source */
	uint64_t page_count;
	int memory_fd, pagemap_fd;
	uint64_t turns; /* how often its threads had been given a processor; 0 if one had it */
	struct cached_block *cache;
	_Atomic bool is_abandoned; /* every read fails */
};

/** For the tracing thread. It does no more than open the process. */
struct residency *residency_new(const struct target *target);
/** False if the process has no memory any more, or memspy may not look. */
bool residency_take(struct residency *residency);
void residency_free(struct residency *residency);
/** False once the process has ended or called exec. */
bool residency_has_memory(const struct residency *residency);
/** Whether no thread of the process has run since residency_take(). */
bool residency_is_current(const struct residency *residency);

/** The first run that ends after @address, or the end of the list. */
const struct page_run *residency_run_from(const struct residency *residency, remote_addr address);
static inline const struct page_run *residency_end(const struct residency *residency)
{
	return (const struct page_run *)residency->runs->data + residency->runs->len;
}
/** Of the page at @address in @run, among all that are resident. */
static inline uint64_t residency_page_number(const struct page_run *run, remote_addr address)
{
	return run->first_page + (address - run->range.start) / ARCH_PAGE_BYTES;
}
/** The next guard pages in @row, or an empty range at its end. None are seen in a mapping that has pages in
 * swap. */
struct remote_range residency_guard_from(const struct residency *residency, const struct mapping *row,
					 remote_addr address);
/** The first run that ends after @address, whether it is resident or in swap; NULL if there is none. */
const struct page_run *residency_touched_from(const struct residency *residency, remote_addr address);

/** Has that give @runs too, which are untouched, in order and in one mapping. Takes the descriptor of @source.
 */
void residency_add_source(struct residency *residency, struct page_source source, GArray *runs);
/** Reads @range, which lies in one run that is touched. A page in swap is brought back. What cannot be read is
 * zeros. */
void residency_read_touched(const struct residency *residency, struct remote_range range, void *buffer);

/** An anonymous page that was never touched reads as zeros. False if some other page is not resident. */
bool residency_read(const struct residency *residency, remote_addr address, void *buffer, size_t size_bytes);
enum { MAX_GATHERED = 256 };
/** Reads @size_bytes at each of @count @addresses, which must be resident. What cannot be read is zeros. */
void residency_gather(const struct residency *residency, const remote_addr *addresses, size_t count,
		      void *buffer, size_t size_bytes);
/** As residency_read(), for many small reads that are close together. */
bool residency_read_cached(struct residency *residency, remote_addr address, void *buffer, size_t size_bytes);
