/* The stacks of a snapshot as paths of names, so that stacks which differ only in their lines are one. */
#pragma once

#include "snapshot/snapshot.h"

/** Frames with equal results have one name. */
typedef char *frame_namer(void *data, const struct snapshot_frame *frame);

struct name_tree {
	struct stack_tree paths; /* each location there is a name's id */
	GPtrArray *names;        /* by id, from 1 */
	GHashTable *ids;
	frame_namer *namer;
	void *data;
	GArray *frame_ids, *node_paths; /* uint32_t, for the snapshot in hand */
};

void name_tree_init(struct name_tree *tree, frame_namer *namer, void *data);
void name_tree_clear(struct name_tree *tree);
/** Takes in the frames and nodes that @snapshot has gained since the last call, or about @limit of them.
 * Returns whether that was all. */
bool name_tree_update(struct name_tree *tree, const struct snapshot *snapshot, size_t limit);
static inline uint32_t name_tree_path(const struct name_tree *tree, uint32_t node)
{
	return g_array_index(tree->node_paths, uint32_t, node);
}

static inline const char *name_tree_name(const struct name_tree *tree, uint32_t path)
{
	return tree->names->pdata[stack_tree_node(&tree->paths, path)->location];
}

struct weighted_path {
	uint32_t path;
	int64_t weight;
};

/** The paths that share an innermost name. */
struct path_group {
	uint32_t name; /* 0 for those that have none left */
	uint32_t caller_count;
	int64_t weight;
	GArray *callers; /* struct weighted_path: each without that name; NULL until they are found */
};

/** The `struct path_group`s of @paths, heaviest first. */
GArray *name_tree_group(const struct name_tree *tree, const GArray *paths);
/** Fills in the callers of @count of those groups, in one pass. */
void name_tree_find_callers(const struct name_tree *tree, const GArray *paths, struct path_group *groups,
			    size_t count);
