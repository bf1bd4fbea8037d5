#include "heap/model.h"

static uint64_t *histogram_at(const struct heap *heap, uint32_t id)
{
	return (uint64_t *)heap->histograms.base + (size_t)id * SIZE_CLASSES;
}

uint32_t site_new(struct heap *heap, enum heap_kind kind, uint32_t node, uint32_t outermost_node)
{
	uint32_t id = heap->site_count++;
	segment_reserve(&heap->sites, heap->site_count * sizeof(struct site));
	segment_reserve(&heap->changed_sites, heap->site_count * sizeof id);
	uint32_t outermost = stack_tree_node(&heap->stacks, outermost_node)->location;
	enum stack_ending ending = outermost >= LOCATION_FIRST      ? STACK_WHOLE
				   : outermost == LOCATION_TOO_DEEP ? STACK_TOO_DEEP
								    : STACK_UNWINDING_FAILED;
	*site_at(heap, id) = (struct site){ .node = node, .heap = kind, .ending = ending };
	return id;
}

void site_count_class(struct heap *heap, struct site *site, unsigned class)
{
	if (!site->histogram) {
		site->histogram = heap->histogram_count++;
		segment_reserve(&heap->histograms, heap->histogram_count * sizeof(uint64_t[SIZE_CLASSES]));
		histogram_at(heap, site->histogram)[size_class_of(site->largest)] = site->calls;
	}
	histogram_at(heap, site->histogram)[class]++;
}

uint32_t heap_site_count(const struct heap *heap)
{
	return heap->site_count - 1;
}

struct site_view heap_site(const struct heap *heap, uint32_t id)
{
	const struct site *site = site_at(heap, id);
	const struct cohort *newest = cohort_at(heap, site->newest_cohort);
	bool peaked_since = site->heap_peak_seen != heap->totals[site->heap].peak_bytes;
	return (struct site_view){
		.counters = {
			[SITE_CALLS] = site->calls,
			[SITE_BYTES] = site->bytes,
			[SITE_LARGEST] = site->largest,
			[SITE_LIVE_BLOCKS] = site->live_blocks,
			[SITE_LIVE_BYTES] = site->live_bytes,
			[SITE_PEAK_BYTES] = site->peak_bytes,
			[SITE_BYTES_AT_PEAK] = peaked_since ? site->live_bytes : site->bytes_at_peak,
			[SITE_TEMPORARY] = site->temporary,
			[SITE_LIFETIME_MS] = site->lifetime_ms,
			[SITE_OLDEST_MS] = cohort_at(heap, newest->newer)->born_ms,
			[SITE_NEWEST_MS] = newest->born_ms,
		},
		.class_calls = site->histogram ? histogram_at(heap, site->histogram) : NULL,
		.node = site->node,
		.heap = site->heap,
	};
}

const uint32_t *heap_take_changed_sites(struct heap *heap, size_t *count)
{
	const uint32_t *ids = heap->changed_sites.base;
	*count = heap->changed_count;
	for (size_t i = 0; i < *count; i++)
		site_at(heap, ids[i])->changed = false;
	heap->changed_count = 0;
	return ids;
}
