/* Frees the stacks and sites that have no live block. Their counts go to one site of each heap, so totals still
 * add up. */
#include "heap/model.h"

#include <string.h>

struct move {
	struct heap *heap;
	struct stack_tree stacks;
	uint32_t *nodes; /* the new id of each old node; 0 until it has one */
};

static uint32_t move_node(struct move *move, uint32_t id)
{
	uint32_t path[RECORDER_STACK_CAPACITY];
	size_t depth = 0;
	for (; id != STACK_ROOT && !move->nodes[id]; id = stack_tree_node(&move->heap->stacks, id)->parent)
		path[depth++] = id;
	uint32_t moved = move->nodes[id];
	while (depth-- > 0)
		moved = move->nodes[path[depth]] = stack_tree_child(
			&move->stacks, moved, stack_tree_node(&move->heap->stacks, path[depth])->location);
	return moved;
}

static void move_lane(struct move *move, struct heap_lane *lane)
{
	for (uint32_t depth = 1; depth <= lane->depth; depth++)
		lane->nodes[depth] = move_node(move, lane->nodes[depth]);
	for (size_t i = 0; lane->memos && i < RECORDER_MEMOS; i++)
		lane->memos[i] = move_node(move, lane->memos[i]);
	lane->latest = move_node(move, lane->latest);
}

static void add_to_sum(struct heap *heap, struct site *sum, const struct site *site, const uint64_t *histograms)
{
	for (unsigned class = 0; class < SIZE_CLASSES; class++)
		site_histogram(heap, sum)[class] +=
			site->histogram ? histograms[(size_t)site->histogram * SIZE_CLASSES + class]
			: class == size_class_of(site->largest) ? site->calls
								: 0;
	sum->calls += site->calls;
	sum->bytes += site->bytes;
	sum->largest = MAX(sum->largest, site->largest);
	sum->peak_bytes = MAX(sum->peak_bytes, site->peak_bytes);
	sum->temporary += site->temporary;
	sum->lifetime_ms += site->lifetime_ms;
	sum->heap_peak_seen = heap->totals[site->heap].peak_bytes;
	sum->bytes_at_peak += site->heap_peak_seen == sum->heap_peak_seen ? site->bytes_at_peak : 0;
}

static void link_site(struct move *move, uint32_t id)
{
	const struct site *site = site_at(move->heap, id);
	if (site->heap == HEAP_MALLOC)
		stack_tree_node(&move->stacks, site->node)->site = id;
	else
		g_hash_table_insert(move->heap->other_sites[site->heap], GUINT_TO_POINTER(site->node),
				    GUINT_TO_POINTER(id));
}

/** Keeps the order of the sites that stay, and lists their old ids in @kept. */
static void move_sites(struct move *move, uint32_t *ids, GArray *kept)
{
	struct heap *heap = move->heap;
	struct segment histograms = heap->histograms;
	heap->histograms = (struct segment){};
	heap->histogram_count = 1;
	struct site sums[HEAP_KINDS] = {};
	uint32_t old_count = heap->site_count;
	heap->site_count = 1;
	for (uint32_t id = 1; id < old_count; id++) {
		struct site site = *site_at(heap, id);
		if (!site.newest_cohort && !site.has_past_losses) {
			add_to_sum(heap, &sums[site.heap], &site, histograms.base);
			continue;
		}
		uint32_t histogram = site.histogram;
		site.histogram = 0;
		if (histogram)
			memcpy(site_histogram(heap, &site),
			       (uint64_t *)histograms.base + (size_t)histogram * SIZE_CLASSES,
			       sizeof(uint64_t[SIZE_CLASSES]));
		site.node = move_node(move, site.node);
		*site_at(heap, ids[id] = heap->site_count++) = site;
		link_site(move, ids[id]);
		g_array_append_val(kept, id);
	}
	for (size_t kind = 0; kind < HEAP_KINDS; kind++) {
		sums[kind].heap = (uint8_t)kind;
		if (sums[kind].calls) {
			sums[kind].node = stack_tree_child(&move->stacks, STACK_ROOT, LOCATION_RECLAIMED);
			*site_at(heap, heap->site_count++) = sums[kind];
		}
	}
	segment_free(&histograms);
	segment_shrink(&heap->sites, heap->site_count * sizeof(struct site));
}

static void move_findings(struct heap *heap, const GArray *kept)
{
	GHashTable *old = heap->findings;
	heap->findings = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	for (guint i = 0; i < kept->len; i++) {
		void *found = NULL;
		if (g_hash_table_steal_extended(old, GUINT_TO_POINTER(g_array_index(kept, uint32_t, i)), NULL,
						&found))
			g_hash_table_insert(heap->findings, GUINT_TO_POINTER(i + 1), found);
	}
	g_hash_table_destroy(old);
}

uint64_t heap_stack_bytes(const struct heap *heap)
{
	return heap->stacks.count * sizeof(struct stack_node) +
	       heap->stacks.pair_count * sizeof(struct stack_pair) + heap->site_count * sizeof(struct site) +
	       heap->histogram_count * sizeof(uint64_t[SIZE_CLASSES]);
}

GArray *heap_reclaim(struct heap *heap)
{
	g_autofree uint32_t *nodes = g_new0(uint32_t, heap->stacks.count),
			    *ids = g_new0(uint32_t, heap->site_count);
	struct move move = { .heap = heap, .nodes = nodes };
	GArray *kept = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	// Only parents are looked up from here on.
	segment_free(&heap->stacks.pairs);
	stack_tree_init(&move.stacks);
	g_hash_table_remove_all(heap->contexts);
	for (size_t kind = HEAP_MMAP; kind < HEAP_KINDS; kind++)
		g_hash_table_remove_all(heap->other_sites[kind]);
	move_sites(&move, ids, kept);
	move_findings(heap, kept);
	for (uint32_t id = 1; id < heap->cohort_count; id++)
		cohort_at(heap, id)->site = ids[cohort_at(heap, id)->site];
	memset(heap->cohort_cache, 0, sizeof heap->cohort_cache);
	for (guint i = 0; i < heap->lanes->len; i++) {
		struct heap_lane *lane = heap->lanes->pdata[i];
		if (lane)
			move_lane(&move, lane);
	}
	for (uint64_t i = 0; i < MIN(heap->extents.event_count, EXTENT_LOG_SIZE); i++)
		heap->extents.log[i].node = move_node(&move, heap->extents.log[i].node);
	stack_tree_clear(&heap->stacks);
	heap->stacks = move.stacks;
	sites_change_all(heap);
	return kept;
}
