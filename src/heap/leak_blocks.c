/* Puts the blocks of a stopped process into a scan's graph. */
#include "heap/leak_scan.h"
#include "heap/model.h"

/** A site's path leads to the nearest of so many of its blocks. */
enum { EXAMPLES_OF_SITE = 4096 };
enum { SPARE_PARCELS = 16, PREFETCHED_BYTES = 128, PILES = 64, PILE_ADDRESS_BITS = 25 };

struct parcel {
	graph_change *change;
	size_t count;
	struct block_row rows[BLOCK_LIST_ROWS];
};

/** One thread finds the blocks, and another puts them in the graph, a parcel at a time and in order. */
struct courier {
	struct block_list list;
	struct parcel *listed; /* whose rows those are */
	struct graph *graph;
	GThreadPool *unpacker;
	GAsyncQueue *spares;
};

static struct parcel *parcel_new(const struct graph *graph)
{
	room_take(graph->room, sizeof(struct parcel));
	return g_new(struct parcel, 1);
}

static void unpack(void *job, void *data)
{
	const struct courier *courier = data;
	struct parcel *parcel = job;
	parcel->change(courier->graph, parcel->rows, parcel->count);
	g_async_queue_push(courier->spares, parcel);
}

/** Returns an empty parcel in exchange, for which it may have to wait. */
static struct parcel *send_parcel(struct courier *courier, struct parcel *parcel, graph_change *change,
				  size_t count)
{
	parcel->change = change;
	parcel->count = count;
	g_thread_pool_push(courier->unpacker, parcel, NULL);
	return g_async_queue_pop(courier->spares);
}

static void send_older(struct block_list *list)
{
	struct courier *courier = (struct courier *)list;
	courier->listed = send_parcel(courier, courier->listed, graph_add_older, list->count);
	list->rows = courier->listed->rows;
	list->count = 0;
}

/** The order of the live table and of caches is random. Their blocks are piled up by address, so that a parcel
 * needs few pages of the graph. */
struct piles {
	struct courier *courier;
	graph_change *change;
	size_t counts[PILES];
	struct parcel *parcels[PILES];
};

static inline void pile_up(struct piles *piles, struct remote_range block)
{
	size_t pile = (block.start >> PILE_ADDRESS_BITS) % PILES;
	if (G_UNLIKELY(!piles->parcels[pile]))
		piles->parcels[pile] = parcel_new(piles->courier->graph);
	struct block_row *row = &piles->parcels[pile]->rows[piles->counts[pile]++];
	arch_prefetch_for_write((const char *)row + PREFETCHED_BYTES);
	*row = block_row_of(block, 1);
	if (piles->counts[pile] < BLOCK_LIST_ROWS)
		return;
	piles->parcels[pile] =
		send_parcel(piles->courier, piles->parcels[pile], piles->change, BLOCK_LIST_ROWS);
	piles->counts[pile] = 0;
}

static void send_piles(const struct piles *piles)
{
	for (size_t pile = 0; pile < PILES; pile++)
		if (piles->parcels[pile])
			g_free(send_parcel(piles->courier, piles->parcels[pile], piles->change,
					   piles->counts[pile]));
}

/** Chooses examples too, unless @scan is NULL. */
static void pile_up_tracked(struct piles *piles, const struct heap *heap, struct leak_scan *scan)
{
	g_autofree uint8_t *ranks =
		g_new0(uint8_t, heap->site_count); /* 1 + its rank, while it needs examples */
	for (guint i = 0; scan && i < scan->top_sites->len; i++)
		ranks[g_array_index(scan->top_sites, uint32_t, i)] = (uint8_t)(i + 1);
	unsigned example_counts[MAX_PATHS] = {};
	struct live_gathering full;
	for (struct live_cursor cursor = {}; live_table_gather(&heap->live, &cursor, &full);) {
		for (size_t i = 0; i < full.count; i++) {
			remote_addr start = full.entries[i]->address;
			struct remote_range block = {
				start, start + MAX(live_entry_block(full.entries[i]).size_bytes, 1)
			};
			pile_up(piles, block);
			if (!scan)
				continue;
			uint8_t *rank = &ranks[cohort_at(heap, full.entries[i]->cohort)->site];
			if (!*rank || !graph_can_hold(block))
				continue;
			g_array_append_vals(scan->examples, &(struct example){ start, *rank - 1U }, 1);
			*rank = ++example_counts[*rank - 1] < EXAMPLES_OF_SITE ? *rank : 0;
		}
	}
}

static void find_older_blocks(struct courier *courier, struct census *census, const struct heap *heap)
{
	g_autoptr(GArray) cached = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	courier->listed = parcel_new(courier->graph);
	courier->list = (struct block_list){ courier->listed->rows, 0, send_older, cached };
	census->reading.blocks = &courier->list;
	census_take(census);
	census->reading.blocks = NULL;
	send_older(&courier->list);
	g_free(courier->listed);
	struct piles removed = { .courier = courier, .change = graph_remove };
	for (guint i = 0; i < cached->len; i++)
		pile_up(&removed, g_array_index(cached, struct remote_range, i));
	// An allocator's reader finds the tracked blocks too, but with their slack.
	pile_up_tracked(&removed, heap, NULL);
	send_piles(&removed);
}

static void take_census(void *census, void *)
{
	census_take(census);
}

void leak_scan_find_blocks(struct leak_scan *scan, const struct heap *heap)
{
	g_autoptr(GAsyncQueue) spares = g_async_queue_new_full(g_free);
	for (int i = 0; i < SPARE_PARCELS; i++)
		g_async_queue_push(spares, parcel_new(&scan->graph));
	struct courier courier = { .graph = &scan->graph, .spares = spares };
	courier.unpacker = helper_thread_new(unpack, &courier);
	GThreadPool *taker = NULL;
	if (scan->census->knows_all_blocks)
		taker = helper_start(take_census, scan->census);
	else
		find_older_blocks(&courier, scan->census, heap);
	scan->top_sites = heap_top_sites(heap, HEAP_MALLOC, SITE_LIVE_BYTES, MAX_PATHS);
	struct piles added = { .courier = &courier, .change = graph_add_tracked };
	pile_up_tracked(&added, heap, scan);
	send_piles(&added);
	helper_finish(courier.unpacker);
	if (taker)
		helper_finish(taker);
}
