/* Puts the blocks of a stopped process into a scan's graph. */
#include "heap/leak_scan.h"
#include "heap/model.h"
#include "heap/piles.h"

/** A site's path leads to the nearest of so many of its blocks. */
enum { EXAMPLES_OF_SITE = 4096 };
enum { SPARE_PARCELS = 16 };

static_assert((size_t)LIVE_GATHERED_ENTRIES <= (size_t)PILE_SLACK_ROWS);

struct parcel {
	size_t count;
	struct block_row rows[BLOCK_LIST_ROWS];
};

/** One thread finds the older blocks, and another puts them in the graph, a parcel at a time and in order. */
struct courier {
	struct block_list list;
	struct parcel *listed; /* whose rows those are */
	struct graph *graph;
	GThreadPool *unpacker;
	GAsyncQueue *spares;
};

static void unpack(void *job, void *data)
{
	const struct courier *courier = data;
	struct parcel *parcel = job;
	graph_add_older(courier->graph, parcel->rows, parcel->count);
	g_async_queue_push(courier->spares, parcel);
}

static void send_parcel(struct block_list *list)
{
	struct courier *courier = (struct courier *)list;
	courier->listed->count = list->count;
	g_thread_pool_push(courier->unpacker, courier->listed, NULL);
	courier->listed = g_async_queue_pop(courier->spares);
	list->rows = courier->listed->rows;
	list->count = 0;
}

/** Lists in @cached those that have turned out to be in a thread's cache. */
static void add_older_blocks(struct graph *graph, struct census *census, GArray *cached)
{
	g_autofree struct parcel *parcels = g_new(struct parcel, 1 + SPARE_PARCELS);
	room_take(graph->room, (1 + SPARE_PARCELS) * sizeof *parcels);
	g_autoptr(GAsyncQueue) spares = g_async_queue_new();
	for (int i = 1; i <= SPARE_PARCELS; i++)
		g_async_queue_push(spares, &parcels[i]);
	struct courier courier = { { parcels->rows, 0, send_parcel, cached }, parcels, graph, NULL, spares };
	courier.unpacker = helper_thread_new(unpack, &courier);
	census->reading.blocks = &courier.list;
	census_take(census);
	census->reading.blocks = NULL;
	send_parcel(&courier.list);
	helper_finish(courier.unpacker);
}

struct cached_source {
	const GArray *blocks;
	size_t done[MAX_SHARES];
};

static bool pile_up_cached(void *data, struct work_share share, struct piles *piles)
{
	struct cached_source *source = data;
	const size_t first = share_edge(share, source->blocks->len, 0),
		     end = share_edge(share, source->blocks->len, 1);
	size_t at = first + source->done[share.index];
	for (; at < end && !piles->is_full; at++)
		pile_up(piles, g_array_index(source->blocks, struct remote_range, at));
	source->done[share.index] = at - first;
	return at < end;
}

struct tracked_source {
	const struct heap *heap;
	const uint8_t *ranks; /* 1 + a site's, if it needs examples; NULL if none does */
	struct tracked_share {
		alignas(64) struct live_cursor cursor;
		bool has_begun;
		unsigned example_counts[1 + MAX_PATHS];
		GArray *examples;
	} shares[MAX_SHARES];
};

static bool pile_up_tracked(void *data, struct work_share share, struct piles *piles)
{
	struct tracked_source *source = data;
	struct tracked_share *own = &source->shares[share.index];
	const struct heap *heap = source->heap;
	const uint8_t *ranks = source->ranks;
	if (!own->has_begun)
		own->cursor = live_table_share(&heap->live, share);
	own->has_begun = true;
	for (struct live_gathering full;
	     !piles->is_full && live_table_gather(&heap->live, &own->cursor, &full);) {
		for (size_t i = 0; i < full.count; i++) {
			remote_addr start = full.entries[i]->address;
			struct remote_range block = {
				start, start + MAX(live_entry_block(full.entries[i]).size_bytes, 1)
			};
			pile_up(piles, block);
			uint8_t rank = ranks ? ranks[cohort_at(heap, full.entries[i]->cohort)->site] : 0;
			if (!rank || own->example_counts[rank] == EXAMPLES_OF_SITE || !graph_can_hold(block))
				continue;
			g_array_append_vals(own->examples, &(struct example){ start, rank - 1U }, 1);
			own->example_counts[rank]++;
		}
	}
	return piles->is_full;
}

static void add_tracked_blocks(struct leak_scan *scan, const struct heap *heap)
{
	scan->top_sites = heap_top_sites(heap, HEAP_MALLOC, SITE_LIVE_BYTES, MAX_PATHS);
	g_autofree uint8_t *ranks = g_new0(uint8_t, heap->site_count);
	for (guint i = 0; i < scan->top_sites->len; i++)
		ranks[g_array_index(scan->top_sites, uint32_t, i)] = (uint8_t)(i + 1);
	struct tracked_source source = { .heap = heap, .ranks = ranks };
	for (size_t i = 0; i < MAX_SHARES; i++)
		source.shares[i].examples = g_array_new(FALSE, FALSE, sizeof(struct example));
	piles_add_tracked(&scan->graph, pile_up_tracked, &source, heap->totals[HEAP_MALLOC].live_blocks);
	for (size_t i = 0; i < MAX_SHARES; i++) {
		g_autoptr(GArray) examples = source.shares[i].examples;
		g_array_append_vals(scan->examples, examples->data, examples->len);
	}
}

static void find_older_blocks(struct leak_scan *scan, const struct heap *heap)
{
	g_autoptr(GArray) cached = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	add_older_blocks(&scan->graph, scan->census, cached);
	piles_remove(&scan->graph, pile_up_cached, &(struct cached_source){ .blocks = cached }, cached->len);
	// An allocator's reader finds the tracked blocks too, but with their slack.
	piles_remove(&scan->graph, pile_up_tracked, &(struct tracked_source){ .heap = heap },
		     heap->totals[HEAP_MALLOC].live_blocks);
}

static void take_census(void *census, void *)
{
	census_take(census);
}

void leak_scan_find_blocks(struct leak_scan *scan, const struct heap *heap)
{
	GThreadPool *taker = NULL;
	if (scan->census->knows_all_blocks)
		taker = helper_start(take_census, scan->census);
	else
		find_older_blocks(scan, heap);
	add_tracked_blocks(scan, heap);
	if (taker)
		helper_finish(taker);
}
