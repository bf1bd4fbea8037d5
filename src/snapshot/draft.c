#include "snapshot/draft.h"

#include "snapshot/format.h"

enum { USUAL_NODE_BYTES = 4, USUAL_SITE_BYTES = 32 };
enum { MAX_SITE_BYTES = (4 + SITE_COUNTERS + SIZE_CLASSES) * MAX_VARINT_BYTES };

struct drafter {
	const struct catalog *catalog;
	GByteArray *has_location; /* by id */
	uint32_t node_count;
	GString *timeline;
	GString *reclaim;
	GArray *changed;    /* the ids of sites, in the order in which they first changed */
	GArray *is_changed; /* a byte for each id */
	GArray *threads;    /* struct thread_view, as last written */
	uint64_t event_count;
};

struct drafter *drafter_new(const struct catalog *catalog)
{
	struct drafter *drafter = g_new(struct drafter, 1);
	*drafter = (struct drafter){ catalog,
				     (GByteArray *)g_array_new(FALSE, TRUE, 1),
				     1,
				     g_string_new(NULL),
				     g_string_new(NULL),
				     g_array_new(FALSE, FALSE, sizeof(uint32_t)),
				     g_array_new(FALSE, TRUE, 1),
				     g_array_new(FALSE, TRUE, sizeof(struct thread_view)),
				     0 };
	return drafter;
}

void drafter_free(struct drafter *drafter)
{
	if (!drafter)
		return;
	g_byte_array_unref(drafter->has_location);
	g_string_free(drafter->timeline, TRUE);
	g_string_free(drafter->reclaim, TRUE);
	g_array_unref(drafter->changed);
	g_array_unref(drafter->is_changed);
	g_array_unref(drafter->threads);
	g_free(drafter);
}

void drafter_add_sample(struct drafter *drafter, const struct sample *sample)
{
	for (size_t i = 0; i < SAMPLE_FIELDS; i++)
		put_number(drafter->timeline, sample->fields[i]);
}

void drafters_note_changes(struct heap *heap, struct drafter *const *drafters, size_t count)
{
	size_t site_count = 0;
	const uint32_t *ids = heap_take_changed_sites(heap, &site_count);
	for (struct drafter *const *drafter = drafters; drafter < drafters + count; drafter++) {
		char *is_changed = g_array_set_size((*drafter)->is_changed, heap_site_count(heap) + 1)->data;
		guint length = (*drafter)->changed->len;
		uint32_t *changed =
			(uint32_t *)g_array_set_size((*drafter)->changed, length + (guint)site_count)->data;
		for (size_t i = 0; i < site_count; i++) {
			changed[length] = ids[i];
			length += !is_changed[ids[i]];
			is_changed[ids[i]] = true;
		}
		g_array_set_size((*drafter)->changed, length);
	}
}

void drafter_note_reclaim(struct drafter *drafter, const GArray *kept)
{
	put_number(drafter->reclaim, kept->len);
	for (guint i = 0, before = 0; i < kept->len; before = g_array_index(kept, uint32_t, i++))
		put_number(drafter->reclaim, g_array_index(kept, uint32_t, i) - before - 1);
	drafter->node_count = 1;
	drafter->event_count = 0;
	bulk_truncate(drafter->changed, 0);
	bulk_truncate(drafter->is_changed, 0);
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
	if (draft->sections)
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
	for (size_t class = 0; site->class_calls && class < SIZE_CLASSES; class++)
		classes |= (uint64_t)(site->class_calls[class] != 0) << class;
	at = varint_put(at, classes);
	for (; classes; classes &= classes - 1)
		at = varint_put(at, site->class_calls[__builtin_ctzll(classes)]);
	finish_row(out, at);
}

static void put_events(GString *out, struct drafter *drafter, const struct extents *extents)
{
	uint64_t first =
		extents->event_count - MIN(extents->event_count - drafter->event_count, EXTENT_LOG_SIZE);
	for (uint64_t number = first; number < extents->event_count; number++) {
		const struct extent_event *event = extents_event(extents, number);
		put_number(out, event->ms);
		put_number(out, event->tid);
		put_text(out, event->allocator);
		const uint64_t numbers[] = { (uint64_t)(event->arena - ARENA_MMAPPED),
					     event->operation,
					     event->from_hook,
					     event->ok,
					     event->address,
					     event->size_bytes,
					     event->alignment,
					     (uint64_t)MAX(event->resident_bytes, -1) + 1,
					     event->purpose,
					     event->cause,
					     event->flags };
		for (size_t i = 0; i < G_N_ELEMENTS(numbers); i++)
			put_number(out, numbers[i]);
		put_text(out, event->call);
		put_number(out, event->node);
	}
	drafter->event_count = extents->event_count;
}

static void put_threads(GString *out, struct drafter *drafter, struct heap *heap)
{
	g_array_set_size(drafter->threads, heap_thread_count(heap));
	for (uint32_t index = 0; index < heap_thread_count(heap); index++) {
		struct thread_view *thread = heap_thread(heap, index),
				   *written = &g_array_index(drafter->threads, struct thread_view, index);
		if (thread->tid == written->tid && thread->ended == written->ended &&
		    memcmp(thread->counters, written->counters, sizeof thread->counters) == 0)
			continue;
		if (!thread->ended)
			proc_thread_name((pid_t)thread->tid, thread->name);
		*written = *thread;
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

/** For a section that is too large to copy. Returns where its body starts, behind a length that is padded. */
static size_t begin_section(GString *out, enum section section, size_t expected_bytes)
{
	put_number(out, section);
	begin_row(out, MAX_VARINT_BYTES + expected_bytes);
	bulk_prefer_huge_block(out->str);
	return out->len += MAX_VARINT_BYTES;
}

static void finish_section(GString *out, size_t start)
{
	uint64_t size_bytes = out->len - start;
	for (size_t at = start - MAX_VARINT_BYTES; at < start; at++, size_bytes >>= 7)
		out->str[at] = (char)((size_bytes & 0x7f) | (at + 1 < start ? 0x80 : 0));
}

struct draft *drafter_take(struct drafter *drafter, struct heap *heap, const json_t *facts)
{
	struct draft *draft = draft_new(drafter, facts);
	g_autoptr(GString) body = g_string_new(NULL);
	move_to_section(draft, SECTION_RECLAIM, drafter->reclaim);
	const struct stack_tree *stacks = heap_stacks(heap);
	size_t start = begin_section(draft->sections, SECTION_NODES,
				     (stacks->count - drafter->node_count) * (size_t)USUAL_NODE_BYTES +
					     drafter->changed->len * (size_t)USUAL_SITE_BYTES);
	while (drafter->node_count < stacks->count) {
		const struct stack_node *node = stack_tree_node(stacks, drafter->node_count);
		put_node(drafter, draft, draft->sections, node->parent, node->location);
	}
	finish_section(draft->sections, start);

	start = begin_section(draft->sections, SECTION_SITES, 0);
	for (guint i = 0; i < drafter->changed->len; i++) {
		uint32_t id = g_array_index(drafter->changed, uint32_t, i);
		struct site_view site = heap_site(heap, id);
		put_site(draft->sections, id - 1, &site);
		drafter->is_changed->data[id] = false;
	}
	g_array_set_size(drafter->changed, 0);
	finish_section(draft->sections, start);

	put_events(body, drafter, heap_extents(heap));
	move_to_section(draft, SECTION_EVENTS, body);
	put_threads(body, drafter, heap);
	move_to_section(draft, SECTION_THREADS, body);
	move_to_section(draft, SECTION_TIMELINE, drafter->timeline);
	return draft;
}

static struct draft *draft_views(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
				 struct site_view *views, size_t count)
{
	struct drafter *drafter = drafter_new(catalog);
	struct draft *draft = draft_new(drafter, facts);
	g_autoptr(GString) nodes = g_string_new(NULL);
	g_autoptr(GString) sites = g_string_new(NULL);
	for (guint i = 0; i < count; i++) {
		struct site_view *site = &views[i];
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

struct draft *draft_excerpt(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			    const GArray *ids)
{
	g_autofree struct site_view *views = g_new(struct site_view, ids->len + 1);
	json_auto_t *renumbered = json_deep_copy(facts);
	json_t *paths = json_object();
	for (guint i = 0; i < ids->len; i++) {
		views[i] = heap_site(heap, g_array_index(ids, uint32_t, i));
		g_autofree char *before =
					g_strdup_printf("leaks.paths.%u", g_array_index(ids, uint32_t, i) - 1),
				*after = g_strdup_printf("%u", i);
		json_object_set_new(paths, after, json_copy(facts_get(facts, before)));
		json_object_del(json_object_get(paths, after), "through");
	}
	json_object_set_new(facts_get(renumbered, "leaks"), "paths", paths);
	json_object_del(renumbered, "site_details");
	return draft_views(catalog, heap, renumbered, views, ids->len);
}

struct draft *draft_of_stack(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			     uint32_t node)
{
	return draft_views(catalog, heap, facts, &(struct site_view){ .node = node }, 1);
}

json_t *draft_heap_facts(const struct heap *heap)
{
	json_t *heaps = json_object();
	for (size_t kind = 0; kind < heap_kind_count(heap); kind++) {
		const struct heap_totals *totals = heap_totals(heap, kind);
		json_object_set_new(
			heaps, heap_name(heap, kind),
			json_pack("{so so so so so so so so}", "calls", json_count(totals->calls), "bytes",
				  json_count(totals->bytes), "largest", json_count(totals->largest),
				  "live_blocks", json_count(totals->live_blocks), "live_bytes",
				  json_count(totals->live_bytes), "peak_bytes", json_count(totals->peak_bytes),
				  "peak_elapsed_ms", json_count(totals->peak_ms), "temporary",
				  json_count(totals->temporary)));
		if (kind >= HEAP_FIRST_POOL)
			json_object_update_new(json_object_get(heaps, heap_name(heap, kind)),
					       json_pack("{so so so}", "resets", json_count(totals->resets),
							 "failed_calls", json_count(totals->failed_calls),
							 "unseen_frees", json_count(totals->unseen_frees)));
	}
	return heaps;
}
