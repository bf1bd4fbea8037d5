#include "snapshot/name_tree.h"

/** What naming a frame costs. */
enum { NODES_FOR_A_NAME = 20 };

void name_tree_init(struct name_tree *tree, frame_namer *namer, void *data)
{
	*tree = (struct name_tree){ .names = g_ptr_array_new_with_free_func(g_free),
				    .ids = g_hash_table_new(g_str_hash, g_str_equal),
				    .namer = namer,
				    .data = data,
				    .frame_ids = g_array_new(FALSE, FALSE, sizeof(uint32_t)),
				    .node_paths = g_array_new(FALSE, TRUE, sizeof(uint32_t)) };
	stack_tree_init(&tree->paths);
	g_ptr_array_add(tree->names, g_strdup("(no stack)"));
}

void name_tree_clear(struct name_tree *tree)
{
	stack_tree_clear(&tree->paths);
	g_hash_table_destroy(tree->ids);
	g_ptr_array_unref(tree->names);
	g_array_unref(tree->frame_ids);
	g_array_unref(tree->node_paths);
}

bool name_tree_update(struct name_tree *tree, const struct snapshot *snap, size_t limit)
{
	for (size_t work = 0; tree->frame_ids->len < snap->frames->len; work += NODES_FOR_A_NAME) {
		if (work >= limit)
			return false;
		g_autofree char *name = tree->namer(
			tree->data, SNAPSHOT_ROW(snap, frames, snapshot_frame, tree->frame_ids->len));
		uint32_t id = GPOINTER_TO_UINT(g_hash_table_lookup(tree->ids, name));
		if (!id) {
			g_hash_table_insert(tree->ids, name, GUINT_TO_POINTER(id = tree->names->len));
			g_ptr_array_add(tree->names, g_steal_pointer(&name));
		}
		g_array_append_val(tree->frame_ids, id);
	}
	guint first = MAX(tree->node_paths->len, 1), end = first + (guint)MIN(snap->nodes->len - first, limit);
	uint32_t *paths = (uint32_t *)g_array_set_size(tree->node_paths, end)->data;
	for (guint id = first; id < end; id++) {
		const struct snapshot_node *node = SNAPSHOT_ROW(snap, nodes, snapshot_node, id);
		struct snapshot_location location =
			*SNAPSHOT_ROW(snap, locations, snapshot_location, node->location);
		paths[id] = paths[node->parent];
		for (uint32_t i = location.frame_count; i-- > 0;)
			paths[id] = stack_tree_child(
				&tree->paths, paths[id],
				g_array_index(tree->frame_ids, uint32_t, location.first_frame + i));
	}
	return end == snap->nodes->len;
}

static void group_clear(void *group)
{
	g_clear_pointer(&((struct path_group *)group)->callers, g_array_unref);
}

static int heaviest_first(const void *left, const void *right)
{
	const struct path_group *a = left, *b = right;
	return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1)
				      : (a->name > b->name) - (a->name < b->name);
}

GArray *name_tree_group(const struct name_tree *tree, const GArray *paths)
{
	GArray *groups = g_array_new(FALSE, FALSE, sizeof(struct path_group));
	g_array_set_clear_func(groups, group_clear);
	g_autofree uint32_t *places = g_new0(uint32_t, tree->names->len);
	for (guint i = 0; i < paths->len; i++) {
		const struct weighted_path *item = &g_array_index(paths, struct weighted_path, i);
		uint32_t name = stack_tree_node(&tree->paths, item->path)->location;
		if (!places[name])
			places[name] =
				g_array_append_vals(groups, &(struct path_group){ .name = name }, 1)->len;
		struct path_group *group = &g_array_index(groups, struct path_group, places[name] - 1);
		group->weight += item->weight;
		group->caller_count += name != 0;
	}
	g_array_sort(groups, heaviest_first);
	return groups;
}

void name_tree_find_callers(const struct name_tree *tree, const GArray *paths, struct path_group *groups,
			    size_t count)
{
	g_autofree struct weighted_path **next = g_new0(struct weighted_path *, tree->names->len);
	for (struct path_group *group = groups; group < groups + count; group++) {
		group->callers = g_array_new(FALSE, FALSE, sizeof(struct weighted_path));
		bulk_make_room(group->callers, group->caller_count);
		next[group->name] =
			(struct weighted_path *)g_array_set_size(group->callers, group->caller_count)->data;
	}
	for (guint i = 0; count && i < paths->len; i++) {
		const struct weighted_path *item = &g_array_index(paths, struct weighted_path, i);
		const struct stack_node *node = stack_tree_node(&tree->paths, item->path);
		if (node->location && next[node->location])
			*next[node->location]++ = (struct weighted_path){ node->parent, item->weight };
	}
}
