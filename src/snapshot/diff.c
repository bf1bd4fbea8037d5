#include "snapshot/diff.h"

#include "snapshot/name_tree.h"

#include <inttypes.h>
#include <string.h>

/** The sites of a difference are made in place of the newer ones. Each has one of these. */
struct match {
	uint64_t best_bytes; /* of the newer site whose stack it shows */
	uint64_t older_largest;
	uint32_t next; /* 1 + the match with the same path in another heap */
};

struct matcher {
	struct snapshot *diff;
	struct name_tree tree;
	GArray *matches;
};

static const char *const build_lists[] = { "build_ids", "file_stamps" };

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
	for (size_t i = 0; i < G_N_ELEMENTS(build_lists); i++)
		json_object_foreach (facts_get(newer->facts, build_lists[i]), path, build)
			json_object_foreach (facts_get(older->facts, build_lists[i]), other_path, other)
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
	uint8_t kinds[HEAP_KINDS] = {};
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
	for (size_t i = 0; i < G_N_ELEMENTS(build_lists); i++)
		json_object_update_missing(facts_get(snap->facts, build_lists[i]),
					   facts_get(child->facts, build_lists[i]));
	json_object_set_new(snap->facts, "children", json_count(facts_number(snap->facts, "children") + 1));
	g_ptr_array_add(snap->lenders, child);
}

/** The index of the match for the stack @node. A new one starts with nothing but that stack. */
static uint32_t match_for(struct matcher *matcher, uint32_t node, uint8_t heap)
{
	GArray *matches = matcher->matches;
	uint32_t *first = &stack_tree_node(&matcher->tree.paths, name_tree_path(&matcher->tree, node))->site;
	for (uint32_t at = *first; at; at = g_array_index(matches, struct match, at - 1).next)
		if (SNAPSHOT_ROW(matcher->diff, sites, snapshot_site, at - 1)->heap == heap)
			return at - 1;
	*first = g_array_append_vals(matches, &(struct match){ .next = *first }, 1)->len;
	if (matches->len > matcher->diff->sites->len)
		g_array_set_size(matcher->diff->sites, matches->len);
	*SNAPSHOT_ROW(matcher->diff, sites, snapshot_site, matches->len - 1) =
		(struct snapshot_site){ .node = node, .heap = heap };
	return matches->len - 1;
}

/** Takes a copy, because a match may be made in its place. */
static void add_newer(struct matcher *matcher, struct snapshot_site site)
{
	uint32_t index = match_for(matcher, site.node, site.heap);
	struct match *match = &g_array_index(matcher->matches, struct match, index);
	struct snapshot_site *sum = SNAPSHOT_ROW(matcher->diff, sites, snapshot_site, index);
	uint64_t largest = MAX(sum->counters[SITE_LARGEST], site.counters[SITE_LARGEST]);
	for (size_t i = 0; i < SITE_SEGMENT_OF; i++)
		sum->counters[i] += site.counters[i];
	sum->counters[SITE_LARGEST] = largest;
	if (site.counters[SITE_LIVE_BYTES] >= match->best_bytes) {
		match->best_bytes = site.counters[SITE_LIVE_BYTES];
		sum->node = site.node;
	}
}

static void subtract_older(struct matcher *matcher, const struct snapshot_site *site, uint32_t node,
			   uint8_t heap)
{
	uint32_t index = match_for(matcher, node, heap);
	struct match *match = &g_array_index(matcher->matches, struct match, index);
	struct snapshot_site *sum = SNAPSHOT_ROW(matcher->diff, sites, snapshot_site, index);
	uint64_t newer_largest = sum->counters[SITE_LARGEST] + match->older_largest;
	for (size_t i = 0; i < SITE_SEGMENT_OF; i++)
		sum->counters[i] -= site->counters[i];
	sum->first_live_bytes += site->counters[SITE_LIVE_BYTES];
	match->older_largest = MAX(match->older_largest, site->counters[SITE_LARGEST]);
	sum->counters[SITE_LARGEST] = newer_largest - match->older_largest;
}

static void keep_changed_sites(struct snapshot *diff, guint count)
{
	struct snapshot_site *first = SNAPSHOT_ROW(diff, sites, snapshot_site, 0), *next = first;
	for (const struct snapshot_site *site = first; site < first + count; site++) {
		const uint64_t *counters = site->counters;
		if (counters[SITE_CALLS] | counters[SITE_BYTES] | counters[SITE_LIVE_BLOCKS] |
		    counters[SITE_LIVE_BYTES] | counters[SITE_PEAK_BYTES] | counters[SITE_LOST_BYTES] |
		    counters[SITE_PINNED_BYTES])
			*next++ = *site;
	}
	g_array_set_size(diff->sites, (guint)(next - first));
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
	g_autoptr(GArray) matches = g_array_new(FALSE, FALSE, sizeof(struct match));
	bulk_make_room(matches, MAX(older->sites->len, newer->sites->len));
	struct matcher matcher = { .diff = newer, .matches = matches };
	name_tree_init(&matcher.tree, name_frame, same_builds);
	name_tree_update(&matcher.tree, newer, SIZE_MAX);
	for (guint i = 0; i < newer->sites->len; i++)
		add_newer(&matcher, *SNAPSHOT_ROW(newer, sites, snapshot_site, i));
	uint8_t kinds[HEAP_KINDS] = {};
	adopt_heaps(newer, older, kinds);
	for (guint i = 0; i < older->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(older, sites, snapshot_site, i);
		subtract_older(&matcher, site, site->node ? site->node + node_shift : STACK_ROOT,
			       kinds[site->heap]);
	}
	name_tree_clear(&matcher.tree);
	keep_changed_sites(newer, matches->len);
	json_t *facts = diff_facts(older, newer);
	json_decref(newer->facts);
	newer->facts = facts;
	newer->older = older;
	return newer;
}
