#include "snapshot/diff.h"

#include "snapshot/name_tree.h"

#include <inttypes.h>
#include <string.h>

struct match {
	struct snapshot_site site;
	uint64_t largest[2];
	uint64_t best_bytes; /* of the site whose stack it shows */
	uint32_t next;       /* 1 + the match with the same path in another heap */
};

/** An offset means nothing in another build. @same_builds has the file names of the modules that both have in
 * one. */
static char *name_frame(void *same_builds, const struct snapshot_frame *frame)
{
	if (frame->function)
		return g_strdup(frame->function);
	g_autofree char *file = g_path_get_basename(frame->module ? frame->module : "");
	return g_hash_table_contains(same_builds, file) ? g_strdup_printf("+%s+%" PRIx64, file, frame->offset)
							: g_strdup("+");
}

static void find_same_builds(GHashTable *same_builds, const struct snapshot *older,
			     const struct snapshot *newer)
{
	const char *path = NULL, *other_path = NULL;
	json_t *build = NULL, *other = NULL;
	json_object_foreach (facts_get(newer->facts, "build_ids"), path, build)
		json_object_foreach (facts_get(older->facts, "build_ids"), other_path, other)
			if (json_equal(build, other))
				g_hash_table_add(same_builds, g_path_get_basename(path));
}

/** Gives @newer the stacks of @older too. Returns what to add to the id of such a node. */
static uint32_t adopt_stacks(struct snapshot *newer, const struct snapshot *older)
{
	uint32_t frame_shift = newer->frames->len, location_shift = newer->locations->len,
		 node_shift = newer->nodes->len - 1;
	g_array_append_vals(newer->frames, older->frames->data, older->frames->len);
	g_array_append_vals(newer->locations, older->locations->data, older->locations->len);
	g_array_append_vals(newer->nodes, SNAPSHOT_ROW(older, nodes, snapshot_node, 1), older->nodes->len - 1);
	for (guint i = location_shift; i < newer->locations->len; i++)
		SNAPSHOT_ROW(newer, locations, snapshot_location, i)->first_frame += frame_shift;
	for (guint i = node_shift + 1; i < newer->nodes->len; i++) {
		struct snapshot_node *node = SNAPSHOT_ROW(newer, nodes, snapshot_node, i);
		node->parent += node->parent ? node_shift : 0;
		node->location += location_shift;
	}
	return node_shift;
}

static bool is_amount(const char *key, const json_t *value)
{
	return json_is_integer(value) && !g_str_has_suffix(key, "_ms");
}

/** Gives @newer the heaps of @other too, and puts in @kinds what each is there. */
static void adopt_heaps(struct snapshot *newer, const struct snapshot *other, uint8_t kinds[HEAP_KINDS])
{
	for (size_t from = 0; from < HEAP_KINDS && other->heap_names[from]; from++) {
		const char *name = other->heap_names[from];
		size_t kind = 0;
		while (kind + 1 < HEAP_KINDS && newer->heap_names[kind] &&
		       strcmp(newer->heap_names[kind], name) != 0)
			kind++;
		newer->heap_names[kind] = newer->heap_names[kind] ? newer->heap_names[kind] : name;
		kinds[from] = (uint8_t)kind;
	}
}

void snapshot_absorb(struct snapshot *snap, struct snapshot *child)
{
	uint32_t node_shift = adopt_stacks(snap, child);
	uint8_t kinds[HEAP_KINDS] = { 0 };
	adopt_heaps(snap, child, kinds);
	for (guint i = 0; i < child->sites->len; i++) {
		struct snapshot_site site = *SNAPSHOT_ROW(child, sites, snapshot_site, i);
		site.node += site.node ? node_shift : 0;
		site.heap = kinds[site.heap];
		site.histogram = 0;
		g_array_append_val(snap->sites, site);
	}
	const char *heap = NULL, *key = NULL;
	json_t *totals = NULL, *value = NULL;
	json_object_foreach (facts_get(snap->facts, "heaps"), heap, totals) {
		const json_t *more = facts_heap(child->facts, heap);
		json_object_foreach (totals, key, value)
			if (is_amount(key, value))
				json_integer_set(value, (json_int_t)MIN(facts_number(totals, key) +
										facts_number(more, key),
									INT64_MAX));
	}
	json_object_update_missing(facts_get(snap->facts, "build_ids"), facts_get(child->facts, "build_ids"));
	json_object_set_new(snap->facts, "children", json_count(facts_number(snap->facts, "children") + 1));
	g_ptr_array_add(snap->lenders, child);
}

static struct match *match_for(GArray *matches, uint32_t *first, uint8_t heap)
{
	for (uint32_t at = *first; at; at = g_array_index(matches, struct match, at - 1).next)
		if (g_array_index(matches, struct match, at - 1).site.heap == heap)
			return &g_array_index(matches, struct match, at - 1);
	g_array_append_vals(matches, &(struct match){ .site.heap = heap, .next = *first }, 1);
	*first = matches->len;
	return &g_array_index(matches, struct match, matches->len - 1);
}

static void add_site(struct match *match, const struct snapshot_site *site, bool is_newer, uint32_t node)
{
	for (size_t i = 0; i < SITE_SEGMENT_OF; i++)
		match->site.counters[i] += is_newer ? site->counters[i] : -site->counters[i];
	match->site.first_live_bytes += is_newer ? 0 : site->counters[SITE_LIVE_BYTES];
	match->largest[is_newer] = MAX(match->largest[is_newer], site->counters[SITE_LARGEST]);
	match->site.counters[SITE_LARGEST] = match->largest[1] - match->largest[0];
	// The newer build's lines are shown where it has the site.
	uint64_t rank = is_newer ? site->counters[SITE_LIVE_BYTES] + 1 : 0;
	if (rank >= match->best_bytes) {
		match->best_bytes = rank;
		match->site.node = node;
	}
}

static json_t *subtract_totals(const json_t *newer, const json_t *older)
{
	json_t *differences = json_object(), *value = NULL;
	const char *key = NULL;
	json_object_foreach ((json_t *)(newer ? newer : older), key, value)
		if (is_amount(key, value) && (!newer || !older || facts_get(older, key)))
			json_object_set_new(differences, key,
					    json_integer((json_int_t)(facts_number(newer, key) -
								      facts_number(older, key))));
	return differences;
}

static json_t *diff_facts(const struct snapshot *older, const struct snapshot *newer)
{
	json_t *heaps = json_object();
	const json_t *before = facts_get(older->facts, "heaps"), *after = facts_get(newer->facts, "heaps");
	for (size_t kind = 0; kind < HEAP_KINDS && newer->heap_names[kind]; kind++)
		json_object_set_new(heaps, newer->heap_names[kind],
				    subtract_totals(json_object_get(after, newer->heap_names[kind]),
						    json_object_get(before, newer->heap_names[kind])));
	json_object_set_new(older->facts, "index", json_count(older->index));
	json_object_set_new(newer->facts, "index", json_count(newer->index));
	return json_pack("{so sO sO}", "heaps", heaps, "old", older->facts, "new", newer->facts);
}

struct snapshot *snapshot_diff(struct snapshot *older, struct snapshot *newer)
{
	g_autoptr(GHashTable) same_builds = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
	find_same_builds(same_builds, older, newer);
	uint32_t node_shift = adopt_stacks(newer, older);
	struct name_tree tree;
	name_tree_init(&tree, name_frame, same_builds);
	name_tree_update(&tree, newer, SIZE_MAX);
	g_autoptr(GArray) matches = g_array_new(FALSE, FALSE, sizeof(struct match));
	bulk_make_room(matches, MAX(older->sites->len, newer->sites->len));
	for (int is_newer = 0; is_newer < 2; is_newer++) {
		const struct snapshot *snap = is_newer ? newer : older;
		uint8_t kinds[HEAP_KINDS] = { 0 };
		adopt_heaps(newer, snap, kinds);
		for (guint i = 0; i < snap->sites->len; i++) {
			const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
			uint32_t node = site->node + (is_newer || !site->node ? 0 : node_shift);
			uint32_t *first = &stack_tree_node(&tree.paths, name_tree_path(&tree, node))->site;
			add_site(match_for(matches, first, kinds[site->heap]), site, is_newer, node);
		}
	}
	name_tree_clear(&tree);
	g_array_set_size(newer->sites, 0);
	for (const struct match *match = (const void *)matches->data;
	     match < (const struct match *)matches->data + matches->len; match++) {
		const uint64_t *counters = match->site.counters;
		if (counters[SITE_CALLS] | counters[SITE_BYTES] | counters[SITE_LIVE_BLOCKS] |
		    counters[SITE_LIVE_BYTES] | counters[SITE_PEAK_BYTES] | counters[SITE_LOST_BYTES] |
		    counters[SITE_PINNED_BYTES])
			g_array_append_vals(newer->sites, &match->site, 1);
	}
	json_t *facts = diff_facts(older, newer);
	json_decref(newer->facts);
	newer->facts = facts;
	newer->older = older;
	return newer;
}
