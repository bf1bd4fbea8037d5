#include "heap/assess.h"

#include "heap/model.h"

enum { GATHERINGS_IN_STEP = 64, PREFETCHED_ENTRIES = 12 };

struct share {
	uint64_t resident_bytes;
	float pinned_bytes, pinned_error;
	uint8_t detail; /* 1 + its index */
};

struct assessor {
	struct heap *heap;
	struct census *census;
	bool is_claiming; /* the first of two passes, for allocators that have no reader */
	size_t kind;
	struct live_cursor cursor;
	uint32_t site_count;
	struct share *shares;
	GArray *details;
};

static void add_detail(struct assessor *assessor, uint32_t site)
{
	if (!site || site >= assessor->site_count || assessor->shares[site].detail)
		return;
	g_array_append_vals(assessor->details, &(struct site_detail){ .site = site }, 1);
	assessor->shares[site].detail = (uint8_t)assessor->details->len;
}

struct assessor *assessor_new(struct heap *heap, struct census *census, uint32_t focus)
{
	struct assessor *assessor = g_new(struct assessor, 1);
	*assessor = (struct assessor){ .heap = heap,
				       .census = census,
				       .is_claiming = census->unread_allocator && !heap->setup.sample_bytes,
				       .site_count = heap->site_count,
				       .shares = g_new0(struct share, heap->site_count),
				       .details = g_array_new(FALSE, FALSE, sizeof(struct site_detail)) };
	g_autoptr(GArray) top = heap_top_sites(heap, HEAP_MALLOC, SITE_LIVE_BYTES, DETAILED_SITES);
	for (guint i = 0; i < top->len; i++)
		add_detail(assessor, g_array_index(top, uint32_t, i));
	add_detail(assessor, focus);
	return assessor;
}

void assessor_free(struct assessor *assessor)
{
	if (!assessor)
		return;
	g_free(assessor->shares);
	g_array_unref(assessor->details);
	g_free(assessor);
}

GArray *assessor_details(const struct assessor *assessor)
{
	return g_array_ref(assessor->details);
}

static void note_thread(struct site_detail *detail, uint32_t tid, uint64_t size_bytes)
{
	struct detailed_thread *thread = detail->threads;
	while (thread < detail->threads + detail->thread_count && thread->tid != tid)
		thread++;
	// The last row takes all threads that have none of their own.
	if (thread == detail->threads + DETAILED_THREADS)
		(--thread)->tid = 0;
	else if (thread == detail->threads + detail->thread_count)
		detail->threads[detail->thread_count++].tid = tid;
	thread->blocks++;
	thread->size_bytes += size_bytes;
}

static void note_block(struct site_detail *detail, struct detailed_block block)
{
	size_t at = detail->block_count;
	while (at > 0 && (detail->blocks[at - 1].size_bytes < block.size_bytes ||
			  (detail->blocks[at - 1].size_bytes == block.size_bytes &&
			   detail->blocks[at - 1].born_ms > block.born_ms)))
		at--;
	if (at == DETAILED_BLOCKS)
		return;
	detail->block_count = MIN(detail->block_count + 1, DETAILED_BLOCKS);
	memmove(&detail->blocks[at + 1], &detail->blocks[at], (detail->block_count - 1 - at) * sizeof block);
	detail->blocks[at] = block;
}

/** A float alone would stop growing once the sum is large beside each share. */
static void add_pinned(struct share *share, float size_bytes)
{
	float corrected = size_bytes - share->pinned_error, sum = share->pinned_bytes + corrected;
	share->pinned_error = sum - share->pinned_bytes - corrected;
	share->pinned_bytes = sum;
}

static void assess_block(struct assessor *assessor, enum heap_kind kind, remote_addr address,
			 struct live_block block)
{
	const struct heap *heap = assessor->heap;
	struct census *census = assessor->census;
	const struct cohort *cohort = cohort_at(heap, block.cohort);
	uint64_t weight = kind == HEAP_MALLOC ? block_weight(heap, &block) : 1;
	struct remote_range range = { address, address + block.size_bytes };
	if (cohort->site >= assessor->site_count || cohort->born_ms > census->taken_ms)
		return;
	struct share *share = &assessor->shares[cohort->site];
	uint64_t held_bytes = kind == HEAP_MALLOC ? census_block_bytes(census, block.size_bytes) : 0;
	// An allocator counts its header and its rounding as live, and the block answers for those too.
	struct remote_range held = { address, address + MAX(block.size_bytes, 1) };
	float scale = (float)held_bytes / (float)(held.end - held.start);
	for_each_page (step, &census->reading.tally, held) {
		share->resident_bytes += weight * (MIN(step.end, range.end) - step.start);
		if (step.page->burden > 0)
			add_pinned(share, step.page->burden * (float)(step.end - step.start) *
						  (step.page->is_unread ? 1 : scale));
	}
	if (kind == HEAP_MALLOC) {
		census->tracked[class_index(held_bytes)].blocks++;
		census->tracked[class_index(held_bytes)].live_bytes += held_bytes;
	}
	if (share->detail) {
		struct site_detail *detail =
			&g_array_index(assessor->details, struct site_detail, share->detail - 1);
		uint32_t tid = thread_at(heap, cohort->thread)->view.tid;
		note_thread(detail, tid, block.size_bytes);
		note_block(detail, (struct detailed_block){ address, block.size_bytes, cohort->born_ms, tid });
	}
}

static void claim_block(struct census *census, remote_addr address, uint64_t size_bytes)
{
	struct remote_range range = { address, address + size_bytes };
	for_each_page (step, &census->reading.tally, range)
		if (step.page->is_unread || (!step.page->rest && !census->main_tenant))
			page_claim(step.page, ROW_LIVE, step.end - step.start);
}

/** Where every block is known, what they leave of their pages is free. */
static void pin_the_rest(struct census *census)
{
	struct tally *tally = &census->reading.tally;
	for (uint64_t i = 0; census->knows_all_blocks && i < census->residency->page_count; i++)
		if (tally->pages[i].is_unread && tally->pages[i].bytes[ROW_LIVE])
			page_claim(&tally->pages[i], ROW_PINNED, ARCH_PAGE_BYTES);
	tally_spread_burdens(tally);
}

static void finish(struct assessor *assessor)
{
	struct heap *heap = assessor->heap;
	struct census *census = assessor->census;
	for (GTreeNode *node = g_tree_node_first(heap->mappings); node; node = g_tree_node_next(node)) {
		const struct pending_block *piece = g_tree_node_key(node);
		assess_block(assessor, HEAP_MMAP, piece->address, piece->block);
		struct remote_range range = { piece->address, piece->address + piece->block.size_bytes };
		for_each_page (step, &census->reading.tally, range)
			if (step.page->is_unread && !step.page->bytes[ROW_LIVE])
				step.page->rest = ROW_OTHER;
	}
	for (uint32_t id = 1; id < assessor->site_count; id++) {
		site_set_finding(heap, id, SITE_RESIDENT_BYTES, assessor->shares[id].resident_bytes);
		site_set_finding(heap, id, SITE_PINNED_BYTES, (uint64_t)assessor->shares[id].pinned_bytes);
	}
	extents_note_residency(&heap->extents, census->residency, census->taken_ms);
	census->is_assessed = true;
}

static void assess_entries(struct assessor *assessor, const struct live_gathering *full)
{
	for (size_t i = 0; i < full->count + PREFETCHED_ENTRIES; i++) {
		// Blocks come in no order, so each page's record is a cache miss.
		if (i < full->count) {
			remote_addr ahead = full->entries[i]->address;
			__builtin_prefetch(tally_first(&assessor->census->reading.tally,
						       (struct remote_range){ ahead, ahead + 1 })
						   .page);
		}
		if (i < PREFETCHED_ENTRIES)
			continue;
		const struct live_entry *entry = full->entries[i - PREFETCHED_ENTRIES];
		if (assessor->is_claiming)
			claim_block(assessor->census, entry->address, live_entry_block(entry).size_bytes);
		else
			assess_block(assessor, assessor->kind, entry->address, live_entry_block(entry));
	}
}

bool assessor_step(struct assessor *assessor)
{
	const struct live_table *table = heap_live_table(assessor->heap, assessor->kind);
	struct live_gathering full;
	for (int count = 1; table && live_table_gather(table, &assessor->cursor, &full); count++) {
		assess_entries(assessor, &full);
		if (count == GATHERINGS_IN_STEP)
			return false;
	}
	assessor->cursor = (struct live_cursor){};
	if (assessor->is_claiming) {
		pin_the_rest(assessor->census);
		assessor->is_claiming = false;
	} else if (++assessor->kind == heap_kind_count(assessor->heap)) {
		finish(assessor);
		return true;
	}
	return false;
}
