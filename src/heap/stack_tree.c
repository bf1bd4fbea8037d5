#include "heap/stack_tree.h"

enum { FIRST_INDEX_SIZE = 1024 };

static struct stack_branch *index_find(const struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	struct stack_branch *branches = tree->index.base;
	uint32_t at = (uint32_t)((((uint64_t)location << 32 | parent) * 0x9e3779b97f4a7c15) >> 32);
	for (;; at++) {
		struct stack_branch *branch = &branches[at & tree->index_mask];
		if (!branch->node || (branch->parent == parent && branch->location == location))
			return branch;
	}
}

static void index_resize(struct stack_tree *tree, size_t size)
{
	struct segment old = tree->index;
	size_t old_size = old.base ? tree->index_mask + 1ULL : 0;
	tree->index = (struct segment){ 0 };
	segment_grow(&tree->index, size * sizeof(struct stack_branch));
	tree->index_mask = (uint32_t)(size - 1);
	const struct stack_branch *branches = old.base;
	for (size_t i = 0; i < old_size; i++)
		if (branches[i].node)
			*index_find(tree, branches[i].parent, branches[i].location) = branches[i];
	segment_free(&old);
}

static void index_add(struct stack_tree *tree, uint32_t id)
{
	if (++tree->index_used > tree->index_mask / 2)
		index_resize(tree, 2 * (tree->index_mask + 1ULL));
	const struct stack_node *node = stack_tree_node(tree, id);
	*index_find(tree, node->parent, node->location) =
		(struct stack_branch){ node->parent, node->location, id };
}

static uint32_t add_node(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	segment_reserve(&tree->nodes, (tree->count + 1ULL) * sizeof(struct stack_node));
	*stack_tree_node(tree, tree->count) = (struct stack_node){ .parent = parent, .location = location };
	return tree->count++;
}

void stack_tree_init(struct stack_tree *tree)
{
	*tree = (struct stack_tree){ 0 };
	add_node(tree, STACK_ROOT, 0);
	index_resize(tree, FIRST_INDEX_SIZE);
}

struct stack_tree stack_tree_copy(const struct stack_tree *tree)
{
	struct stack_tree copy = *tree;
	copy.nodes = segment_copy(&tree->nodes, tree->count * sizeof(struct stack_node));
	copy.index = segment_copy(&tree->index, (tree->index_mask + 1ULL) * sizeof(struct stack_branch));
	return copy;
}

void stack_tree_clear(struct stack_tree *tree)
{
	segment_free(&tree->nodes);
	segment_free(&tree->index);
}

uint32_t stack_tree_branch(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	const struct stack_node above = *stack_tree_node(tree, parent);
	uint32_t child = above.has_branches ? index_find(tree, parent, location)->node : 0;
	if (!child) {
		child = add_node(tree, parent, location);
		if (above.last_child) {
			if (!above.has_branches)
				index_add(tree, above.last_child);
			index_add(tree, child);
			stack_tree_node(tree, parent)->has_branches = true;
		}
	}
	stack_tree_node(tree, parent)->last_child = child;
	return child;
}
