/* What the bytes of each resident page are used for. Whoever claims a byte first has it, so none counts twice.
 */
#pragma once

#include "target/residency.h"

enum ledger_row {
	ROW_LIVE,
	ROW_PINNED,
	ROW_RETURNABLE,
	ROW_METADATA,
	/* These take whatever is left of a page. */
	ROW_STACKS,
	ROW_FILES,
	ROW_OTHER,
	ROW_OWN,
	ROW_UNEXPLAINED,
	LEDGER_ROWS,
	CLAIMED_ROWS = ROW_STACKS,
};

struct page_use {
	uint16_t bytes[CLAIMED_ROWS];
	float burden;   /* how many pinned bytes each live byte here answers for */
	uint8_t rest;   /* a row from ROW_STACKS on, or 0 */
	bool in_slab;   /* its burden is that of its slab */
	bool is_unread; /* it belongs to an allocator whose structures memspy cannot read */
};

struct tally {
	struct residency *residency;
	struct page_use *pages;
	const struct page_run *cursor;
};

/** The part of a range that lies in one resident page. */
struct tally_step {
	struct page_use *page;
	const struct page_run *run;
	remote_addr start, end;
};

void tally_init(struct tally *tally, struct residency *residency);
void tally_clear(struct tally *tally);

static inline struct tally_step tally_step_at(const struct tally *tally, const struct page_run *run,
					      remote_addr start, remote_addr end)
{
	if (run == residency_end(tally->residency) || (start = MAX(start, run->range.start)) >= end)
		return (struct tally_step){};
	return (struct tally_step){ &tally->pages[residency_page_number(run, start)], run, start,
				    MIN(end, align_down(start, ARCH_PAGE_BYTES) + ARCH_PAGE_BYTES) };
}

static inline struct tally_step tally_first(struct tally *tally, struct remote_range range)
{
	if (tally->cursor == residency_end(tally->residency) ||
	    !range_contains(tally->cursor->range, range.start))
		tally->cursor = residency_run_from(tally->residency, range.start);
	return tally_step_at(tally, tally->cursor, range.start, range.end);
}

static inline struct tally_step tally_next(const struct tally *tally, struct tally_step step, remote_addr end)
{
	return tally_step_at(tally, step.run + (step.end == step.run->range.end), step.end, end);
}

#define for_each_page(step, tally, range)                                                                      \
	for (struct tally_step step = tally_first(tally, range); (step).page;                                  \
	     (step) = tally_next(tally, step, (range).end))

static inline uint64_t page_unclaimed_bytes(const struct page_use *page)
{
	return ARCH_PAGE_BYTES - (uint64_t)(page->bytes[0] + page->bytes[1] + page->bytes[2] + page->bytes[3]);
}

/** Returns how many bytes it got. */
uint64_t page_claim(struct page_use *page, enum ledger_row row, uint64_t size_bytes);
/** The same for what is resident of @range. */
uint64_t tally_claim(struct tally *tally, struct remote_range range, enum ledger_row row);
/** Turns live bytes into pinned ones, and returns how many. */
uint64_t tally_unclaim_live(struct tally *tally, struct remote_range range);
/** Gives each page that is in no slab its burden. */
void tally_spread_burdens(struct tally *tally);
/** Adds the resident bytes of @range, which is whole pages, to @rows. */
void tally_sum(struct tally *tally, struct remote_range range, uint64_t rows[LEDGER_ROWS]);
