#include "heap/model.h"

struct findings {
	uint64_t counters[SITE_COUNTERS - SITE_FIRST_FINDING];
	uint64_t past_losses[SITE_LOSS_COUNTERS];
};

static struct findings *findings_of(const struct heap *heap, uint32_t id)
{
	return g_hash_table_lookup(heap->findings, GUINT_TO_POINTER(id));
}

static uint64_t *histogram_at(const struct heap *heap, uint32_t id)
{
	return (uint64_t *)heap->histograms.base + (size_t)id * SIZE_CLASSES;
}

uint32_t site_new(struct heap *heap, size_t kind, uint32_t node, const struct heap_lane *lane)
{
	uint32_t outermost_node = node && node == lane->nodes[lane->depth] ? lane->nodes[1] : node;
	while (stack_tree_node(&heap->stacks, outermost_node)->parent != STACK_ROOT)
		outermost_node = stack_tree_node(&heap->stacks, outermost_node)->parent;
	uint32_t id = heap->site_count++;
	segment_reserve(&heap->sites, heap->site_count * sizeof(struct site));
	segment_reserve(&heap->changed_sites, heap->site_count * sizeof id);
	uint32_t outermost = stack_tree_node(&heap->stacks, outermost_node)->location;
	enum stack_ending ending = outermost >= LOCATION_FIRST      ? STACK_WHOLE
				   : outermost == LOCATION_TOO_DEEP ? STACK_TOO_DEEP
								    : STACK_UNWINDING_FAILED;
	*site_at(heap, id) = (struct site){ .node = node, .heap = (uint8_t)kind, .ending = ending };
	site_touch(heap, site_at(heap, id), id, &heap->totals[kind]);
	uint8_t pool = kind < HEAP_FIRST_POOL ? pools_enclosing(heap, node, 0) : 0;
	if (pool)
		site_set_finding(heap, id, SITE_SEGMENT_OF, 1U << (HEAP_FIRST_POOL + pool - 1U));
	return id;
}

uint64_t *site_histogram(struct heap *heap, struct site *site)
{
	if (!site->histogram) {
		site->histogram = heap->histogram_count++;
		segment_reserve(&heap->histograms, heap->histogram_count * sizeof(uint64_t[SIZE_CLASSES]));
	}
	return histogram_at(heap, site->histogram);
}

void site_count_class(struct heap *heap, struct site *site, unsigned class, uint64_t calls)
{
	if (!site->histogram)
		site_histogram(heap, site)[size_class_of(site->largest)] = site->calls;
	histogram_at(heap, site->histogram)[class] += calls;
}

void site_set_finding(struct heap *heap, uint32_t id, enum site_counter counter, uint64_t value)
{
	struct site *site = site_at(heap, id);
	if (!site->has_findings && !value)
		return;
	if (!site->has_findings)
		g_hash_table_insert(heap->findings, GUINT_TO_POINTER(id), g_new0(struct findings, 1));
	site->has_findings = true;
	uint64_t *found = &findings_of(heap, id)->counters[counter - SITE_FIRST_FINDING];
	if (*found != value)
		site_touch(heap, site, id, &heap->totals[site->heap]);
	*found = value;
}

void site_set_losses(struct heap *heap, uint32_t id, const uint64_t losses[SITE_LOSS_COUNTERS])
{
	for (unsigned i = 0; i < SITE_LOSS_COUNTERS; i++)
		site_set_finding(heap, id, SITE_LOST_BLOCKS + i,
				 losses[i] + (site_at(heap, id)->has_past_losses
						      ? findings_of(heap, id)->past_losses[i]
						      : 0));
}

void site_end_program(struct heap *heap, uint32_t id, bool keeps_losses)
{
	struct findings *found = site_at(heap, id)->has_findings ? findings_of(heap, id) : NULL;
	if (found && keeps_losses && found->counters[SITE_LOST_BLOCKS - SITE_FIRST_FINDING]) {
		memcpy(found->past_losses, &found->counters[SITE_LOST_BLOCKS - SITE_FIRST_FINDING],
		       sizeof found->past_losses);
		site_at(heap, id)->has_past_losses = true;
	}
	site_set_finding(heap, id, SITE_RESIDENT_BYTES, 0);
	site_set_finding(heap, id, SITE_PINNED_BYTES, 0);
	site_set_losses(heap, id, (const uint64_t[SITE_LOSS_COUNTERS]){});
}

void sites_change_all(struct heap *heap)
{
	segment_free(&heap->changed_sites);
	uint32_t *changed = segment_reserve(&heap->changed_sites, heap->site_count * sizeof *changed);
	heap->changed_count = 0;
	for (uint32_t id = 1; id < heap->site_count; id++) {
		site_at(heap, id)->changed = true;
		changed[heap->changed_count++] = id;
	}
}

GArray *heap_top_sites(const struct heap *heap, size_t kind, enum site_counter counter, size_t count)
{
	GArray *top = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autoptr(GArray) values = g_array_new(FALSE, FALSE, sizeof(uint64_t));
	uint64_t threshold = 0;
	for (uint32_t id = 1; id < heap->site_count; id++) {
		const struct site *site = site_at(heap, id);
		if (site->heap != kind)
			continue;
		uint64_t value = counter == SITE_LIVE_BYTES      ? site->live_bytes
				 : counter == SITE_BYTES_AT_PEAK ? site_bytes_at_peak(site, &heap->totals[kind])
								 : heap_site(heap, id).counters[counter];
		if (value <= threshold)
			continue;
		guint at = top->len;
		while (at > 0 && g_array_index(values, uint64_t, at - 1) < value)
			at--;
		g_array_insert_val(top, at, id);
		g_array_insert_val(values, at, value);
		if (top->len >= count) {
			g_array_set_size(top, (guint)count);
			threshold = g_array_index(g_array_set_size(values, (guint)count), uint64_t, count - 1);
		}
	}
	return top;
}

uint32_t heap_site_count(const struct heap *heap)
{
	return heap->site_count - 1;
}

struct site_view heap_site(const struct heap *heap, uint32_t id)
{
	const struct site *site = site_at(heap, id);
	const struct cohort *newest = cohort_at(heap, site->newest_cohort);
	struct site_view view = {
		.counters = {
			[SITE_CALLS] = site->calls,
			[SITE_BYTES] = site->bytes,
			[SITE_LARGEST] = site->largest,
			[SITE_LIVE_BLOCKS] = site->live_blocks,
			[SITE_LIVE_BYTES] = site->live_bytes,
			[SITE_PEAK_BYTES] = site->peak_bytes,
			[SITE_BYTES_AT_PEAK] = site_bytes_at_peak(site, &heap->totals[site->heap]),
			[SITE_TEMPORARY] = site->temporary,
			[SITE_LIFETIME_MS] = site->lifetime_ms,
			[SITE_OLDEST_MS] = cohort_at(heap, newest->newer)->born_ms,
			[SITE_NEWEST_MS] = newest->born_ms,
		},
		.class_calls = site->histogram ? histogram_at(heap, site->histogram) : NULL,
		.node = site->node,
		.heap = site->heap,
	};
	if (site->has_findings)
		memcpy(view.counters + SITE_FIRST_FINDING, findings_of(heap, id)->counters,
		       sizeof findings_of(heap, id)->counters);
	return view;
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
