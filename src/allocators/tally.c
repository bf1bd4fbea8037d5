#include "allocators/tally.h"

#include "target/bulk.h"

void tally_init(struct tally *tally, struct residency *residency)
{
	*tally = (struct tally){ residency, g_new0(struct page_use, residency->page_count + 1),
				 residency_end(residency) };
	bulk_prefer_huge_block(tally->pages);
}

void tally_clear(struct tally *tally)
{
	g_clear_pointer(&tally->pages, g_free);
}

uint64_t page_claim(struct page_use *page, enum ledger_row row, uint64_t size_bytes)
{
	if (row >= CLAIMED_ROWS) {
		size_bytes = page->rest ? 0 : page_unclaimed_bytes(page);
		page->rest = page->rest ? page->rest : (uint8_t)row;
		return size_bytes;
	}
	size_bytes = MIN(size_bytes, page_unclaimed_bytes(page));
	page->bytes[row] = (uint16_t)(page->bytes[row] + size_bytes);
	return size_bytes;
}

uint64_t tally_claim(struct tally *tally, struct remote_range range, enum ledger_row row)
{
	uint64_t total = 0;
	for_each_page (step, tally, range)
		total += page_claim(step.page, row, step.end - step.start);
	return total;
}

uint64_t tally_unclaim_live(struct tally *tally, struct remote_range range)
{
	uint64_t total = 0;
	for_each_page (step, tally, range) {
		uint64_t size_bytes = MIN(step.end - step.start, step.page->bytes[ROW_LIVE]);
		step.page->bytes[ROW_LIVE] = (uint16_t)(step.page->bytes[ROW_LIVE] - size_bytes);
		total += page_claim(step.page, ROW_PINNED, size_bytes);
	}
	return total;
}

void tally_spread_burdens(struct tally *tally)
{
	// A page with nothing live in it is pinned by the header of a free chunk, which follows a live block.
	for (uint64_t i = 0; i < tally->residency->page_count; i++) {
		struct page_use *page = &tally->pages[i];
		if (page->in_slab || !page->bytes[ROW_LIVE])
			continue;
		int spilled = page[1].bytes[ROW_LIVE] || page[1].in_slab ? 0 : page[1].bytes[ROW_PINNED];
		page->burden = (float)(page->bytes[ROW_PINNED] + spilled) / (float)page->bytes[ROW_LIVE];
	}
}

void tally_sum(struct tally *tally, struct remote_range range, uint64_t rows[LEDGER_ROWS])
{
	for_each_page (step, tally, range) {
		for (size_t row = 0; row < CLAIMED_ROWS; row++)
			rows[row] += step.page->bytes[row];
		enum ledger_row rest = step.page->rest                 ? step.page->rest
				       : step.run->state == PAGES_FILE ? ROW_FILES
								       : ROW_OTHER;
		rows[rest] += page_unclaimed_bytes(step.page);
	}
}
