#include "heap/stack_tree.h"

enum { MAX_PROBED_PAIRS = 8 };

static uint32_t add_node(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	segment_reserve(&tree->nodes, (tree->count + 1ULL) * sizeof(struct stack_node));
	*stack_tree_node(tree, tree->count) = (struct stack_node){ .parent = parent, .location = location };
	return tree->count++;
}

void stack_tree_init(struct stack_tree *tree)
{
	*tree = (struct stack_tree){};
	add_node(tree, STACK_ROOT, 0);
}

struct stack_tree stack_tree_copy(const struct stack_tree *tree)
{
	struct stack_tree copy = *tree;
	copy.nodes = segment_copy(&tree->nodes, tree->count * sizeof(struct stack_node));
	copy.pairs = segment_copy(&tree->pairs, tree->pair_count * sizeof(struct stack_pair));
	return copy;
}

void stack_tree_clear(struct stack_tree *tree)
{
	segment_free(&tree->nodes);
	segment_free(&tree->pairs);
}

/** The place of @location in the table of @node, or an empty one that it then takes. NULL if there is no room.
 */
static uint32_t *claim_place(const struct stack_tree *tree, const struct stack_node *node, uint32_t location)
{
	uint32_t size = stack_node_pairs(node), home = stack_node_home(node, location);
	for (uint32_t step = 0; step < MIN(size, MAX_PROBED_PAIRS); step++) {
		struct stack_pair *pair = stack_tree_pair(tree, node->children + ((home + step) & (size - 1)));
		for (size_t side = 0; side < 2; side++) {
			if (pair->locations[side] == location || !pair->locations[side]) {
				pair->locations[side] = location;
				return &pair->nodes[side];
			}
		}
	}
	return NULL;
}

static bool copy_table(const struct stack_tree *tree, const struct stack_node *to,
		       const struct stack_node *from)
{
	for (uint32_t i = 0; i < 2 * stack_node_pairs(from); i++) {
		const struct stack_pair *pair = stack_tree_pair(tree, from->children + i / 2);
		uint32_t *place =
			pair->nodes[i % 2] ? claim_place(tree, to, pair->locations[i % 2]) : &(uint32_t){ 0 };
		if (!place)
			return false;
		*place = pair->nodes[i % 2];
	}
	return true;
}

/** The old table is abandoned: all of a node's earlier ones together are smaller than its last. */
static void grow_table(struct stack_tree *tree, struct stack_node *node)
{
	const struct stack_node old = *node;
	do {
		node->order++;
		node->children = tree->pair_count;
		tree->pair_count += stack_node_pairs(node);
		segment_reserve(&tree->pairs, tree->pair_count * sizeof(struct stack_pair));
	} while (!copy_table(tree, node, &old));
	if (!old.order)
		*claim_place(tree, node, stack_tree_node(tree, old.children)->location) = old.children;
}

void stack_tree_list_children(const struct stack_tree *tree, uint32_t parent, GArray *children)
{
	const struct stack_node *node = stack_tree_node(tree, parent);
	if (!node->order && node->children)
		g_array_append_val(children, node->children);
	for (uint32_t i = 0; i < 2 * stack_node_pairs(node); i++) {
		uint32_t child = stack_tree_pair(tree, node->children + i / 2)->nodes[i % 2];
		if (child)
			g_array_append_val(children, child);
	}
}

uint32_t stack_tree_branch(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	struct stack_node *node = stack_tree_node(tree, parent);
	uint32_t *place = node->order || node->children ? claim_place(tree, node, location) : &node->children;
	for (; !place; place = claim_place(tree, node, location))
		grow_table(tree, node);
	if (*place)
		return *place;
	*place = tree->count;
	return add_node(tree, parent, location);
}
