#include "heap/range_set.h"

static int compare(const void *left, const void *right, void *)
{
	struct remote_range a = ((const struct owned_range *)left)->range,
			    b = ((const struct owned_range *)right)->range;
	return a.end <= b.start ? -1 : a.start >= b.end;
}

GTree *range_set_new(void)
{
	return g_tree_new_full(compare, NULL, g_free, NULL);
}

static void insert(GTree *set, struct owned_range added, remote_addr start, remote_addr end)
{
	added.range = (struct remote_range){ start, end };
	if (start < end) {
		struct owned_range *kept = g_memdup2(&added, sizeof added);
		g_tree_insert(set, kept, kept);
	}
}

uint64_t range_set_remove(GTree *set, struct remote_range range)
{
	uint64_t total = 0;
	for (const struct owned_range *found;
	     range.start < range.end &&
	     (found = g_tree_lookup(set, &(struct owned_range){ .range = range }));) {
		struct owned_range whole = *found;
		g_tree_remove(set, &whole);
		insert(set, whole, whole.range.start, range.start);
		insert(set, whole, range.end, whole.range.end);
		total += MIN(whole.range.end, range.end) - MAX(whole.range.start, range.start);
	}
	return total;
}

void range_set_put(GTree *set, struct owned_range added)
{
	range_set_remove(set, added.range);
	insert(set, added, added.range.start, added.range.end);
}

const struct owned_range *range_set_find(GTree *set, remote_addr address)
{
	return address == UINT64_MAX
		       ? NULL
		       : g_tree_lookup(set, &(struct owned_range){ .range = { address, address + 1 } });
}

GArray *range_set_list(GTree *set)
{
	GArray *list = g_array_new(FALSE, FALSE, sizeof(struct owned_range));
	for (GTreeNode *node = g_tree_node_first(set); node; node = g_tree_node_next(node))
		g_array_append_vals(list, g_tree_node_key(node), 1);
	return list;
}
