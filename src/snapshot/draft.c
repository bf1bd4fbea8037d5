#include "snapshot/draft.h"

#include "snapshot/format.h"

enum { MAX_SITE_BYTES = (4 + SITE_COUNTERS + SIZE_CLASSES) * MAX_VARINT_BYTES };

struct drafter {
	const struct catalog *catalog;
	GByteArray *has_location; /* by id */
	uint32_t node_count;
	GString *timeline;
};

struct drafter *drafter_new(const struct catalog *catalog)
{
	struct drafter *drafter = g_new(struct drafter, 1);
	*drafter =
		(struct drafter){ catalog, (GByteArray *)g_array_new(FALSE, TRUE, 1), 1, g_string_new(NULL) };
	return drafter;
}

void drafter_free(struct drafter *drafter)
{
	if (!drafter)
		return;
	g_byte_array_unref(drafter->has_location);
	g_string_free(drafter->timeline, TRUE);
	g_free(drafter);
}

void drafter_add_sample(struct drafter *drafter, const struct sample *sample)
{
	for (size_t i = 0; i < SAMPLE_FIELDS; i++)
		put_number(drafter->timeline, sample->fields[i]);
}

static struct draft *draft_new(struct drafter *drafter, const json_t *facts)
{
	struct draft *draft = g_new(struct draft, 1);
	*draft = (struct draft){ g_array_new(FALSE, FALSE, sizeof(struct numbered_location)),
				 g_string_new(NULL) };
	g_autofree char *text = json_dumps(facts, JSON_COMPACT | JSON_REAL_PRECISION(6));
	put_number(draft->sections, SECTION_FACTS);
	put_text(draft->sections, text);
	g_byte_array_set_size(drafter->has_location, catalog_location_count(drafter->catalog));
	return draft;
}

void draft_free(struct draft *draft)
{
	if (!draft)
		return;
	g_array_unref(draft->locations);
	g_string_free(draft->sections, TRUE);
	g_free(draft);
}

/** Makes room for @size_bytes more, to be written at the result and then claimed with finish_row(). */
static inline uint8_t *begin_row(GString *out, size_t size_bytes)
{
	size_t length = out->len;
	if (length + size_bytes >= out->allocated_len)
		g_string_truncate(g_string_set_size(out, length + size_bytes), length);
	return (uint8_t *)out->str + length;
}

static inline void finish_row(GString *out, const uint8_t *end)
{
	out->len = (size_t)(end - (const uint8_t *)out->str);
}

static inline void put_node(struct drafter *drafter, struct draft *draft, GString *out, uint32_t parent,
			    uint32_t location)
{
	if (location >= LOCATION_FIRST && !drafter->has_location->data[location]) {
		drafter->has_location->data[location] = true;
		struct numbered_location numbered = { location, *catalog_location(drafter->catalog, location) };
		g_array_append_val(draft->locations, numbered);
	}
	uint8_t *at = begin_row(out, 2 * (size_t)MAX_VARINT_BYTES);
	finish_row(out, varint_put(varint_put(at, drafter->node_count++ - 1 - parent), location));
}

static void put_site(GString *out, uint32_t index, const struct site_view *site)
{
	uint8_t *at = begin_row(out, MAX_SITE_BYTES);
	at = varint_put(varint_put(varint_put(at, index), site->heap), site->node);
	for (size_t i = 0; i < SITE_COUNTERS; i++)
		at = varint_put(at, site->counters[i]);
	uint64_t classes = 0;
	for (size_t class = 0; site->class_calls && class < SIZE_CLASSES; class ++)
		classes |= (uint64_t)(site->class_calls[class] != 0) << class;
	at = varint_put(at, classes);
	for (; classes; classes &= classes - 1)
		at = varint_put(at, site->class_calls[__builtin_ctzll(classes)]);
	finish_row(out, at);
}

static void put_threads(GString *out, struct heap *heap)
{
	for (uint32_t index = 0; index < heap_thread_count(heap); index++) {
		struct thread_view *thread = heap_take_changed_thread(heap, index);
		if (!thread)
			continue;
		if (!thread->ended)
			proc_thread_name((pid_t)thread->tid, thread->name);
		put_number(out, index);
		put_number(out, thread->tid);
		put_number(out, thread->ended);
		put_text(out, thread->name);
		for (size_t i = 0; i < THREAD_COUNTERS; i++)
			put_number(out, thread->counters[i]);
	}
}

static void move_to_section(struct draft *draft, enum section section, GString *body)
{
	put_section(draft->sections, section, body);
	g_string_truncate(body, 0);
}

struct draft *drafter_take(struct drafter *drafter, struct heap *heap, const json_t *facts)
{
	struct draft *draft = draft_new(drafter, facts);
	g_autoptr(GString) body = g_string_new(NULL);
	const struct stack_tree *stacks = heap_stacks(heap);
	while (drafter->node_count < stacks->count) {
		const struct stack_node *node = stack_tree_node(stacks, drafter->node_count);
		put_node(drafter, draft, body, node->parent, node->location);
	}
	move_to_section(draft, SECTION_NODES, body);

	size_t count = 0;
	const uint32_t *ids = heap_take_changed_sites(heap, &count);
	for (size_t i = 0; i < count; i++) {
		struct site_view site = heap_site(heap, ids[i]);
		put_site(body, ids[i] - 1, &site);
	}
	move_to_section(draft, SECTION_SITES, body);

	put_threads(body, heap);
	move_to_section(draft, SECTION_THREADS, body);
	move_to_section(draft, SECTION_TIMELINE, drafter->timeline);
	return draft;
}

/** Keeps @top sorted, highest first. */
static void find_top_sites(const struct heap *heap, enum site_counter counter, size_t count, GArray *top)
{
	uint64_t threshold = 0;
	for (uint32_t id = 1; id <= heap_site_count(heap); id++) {
		struct site_view site = heap_site(heap, id);
		if (site.heap != HEAP_MALLOC || site.counters[counter] <= threshold)
			continue;
		guint at = top->len;
		while (at > 0 &&
		       g_array_index(top, struct site_view, at - 1).counters[counter] < site.counters[counter])
			at--;
		g_array_insert_val(top, at, site);
		if (top->len >= count) {
			g_array_set_size(top, (guint)count);
			threshold = g_array_index(top, struct site_view, count - 1).counters[counter];
		}
	}
}

struct draft *draft_excerpt(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			    enum site_counter counter, size_t count)
{
	struct drafter *drafter = drafter_new(catalog);
	struct draft *draft = draft_new(drafter, facts);
	g_autoptr(GArray) top = g_array_new(FALSE, FALSE, sizeof(struct site_view));
	find_top_sites(heap, counter, count, top);
	g_autoptr(GString) nodes = g_string_new(NULL);
	g_autoptr(GString) sites = g_string_new(NULL);
	for (guint i = 0; i < top->len; i++) {
		struct site_view *site = &g_array_index(top, struct site_view, i);
		uint32_t locations[RECORDER_STACK_CAPACITY];
		size_t depth = 0;
		for (; site->node != STACK_ROOT;
		     site->node = stack_tree_node(heap_stacks(heap), site->node)->parent)
			locations[depth++] = stack_tree_node(heap_stacks(heap), site->node)->location;
		for (; depth > 0; site->node = drafter->node_count - 1)
			put_node(drafter, draft, nodes, site->node, locations[--depth]);
		put_site(sites, i, site);
	}
	move_to_section(draft, SECTION_NODES, nodes);
	move_to_section(draft, SECTION_SITES, sites);
	drafter_free(drafter);
	return draft;
}

json_t *draft_heap_facts(const struct heap *heap)
{
	json_t *heaps = json_object();
	for (size_t kind = 0; kind < HEAP_KINDS; kind++) {
		const struct heap_totals *totals = heap_totals(heap, kind);
		json_object_set_new(
			heaps, heap_names[kind],
			json_pack("{so so so so so so so so}", "calls", json_count(totals->calls), "bytes",
				  json_count(totals->bytes), "largest", json_count(totals->largest),
				  "live_blocks", json_count(totals->live_blocks), "live_bytes",
				  json_count(totals->live_bytes), "peak_bytes", json_count(totals->peak_bytes),
				  "peak_elapsed_ms", json_count(totals->peak_ms), "temporary",
				  json_count(totals->temporary)));
	}
	return heaps;
}
