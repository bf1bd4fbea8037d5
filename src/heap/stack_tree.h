/* Every distinct stack, as a path from the outermost frame inward. A node's id is higher than its parent's. */
#pragma once

#include "target/segment.h"

#include <stdint.h>

enum { STACK_ROOT = 0 };

/** One that has several children has a hash table of its own, which lies near those that were made with it. */
struct stack_node {
	uint32_t parent;
	uint32_t site;     /* for the tree's user */
	uint32_t children; /* the first pair of its table; with none, its only child or 0 */
	uint32_t location : 27;
	uint32_t order : 5; /* see stack_node_pairs() */
};

struct stack_pair {
	uint32_t locations[2], nodes[2];
};

struct stack_tree {
	struct segment nodes, pairs;
	uint32_t count, pair_count;
};

void stack_tree_init(struct stack_tree *tree);
struct stack_tree stack_tree_copy(const struct stack_tree *tree);
void stack_tree_clear(struct stack_tree *tree);
/** Appends them as uint32_t, in no order. */
void stack_tree_list_children(const struct stack_tree *tree, uint32_t parent, GArray *children);
uint32_t stack_tree_branch(struct stack_tree *tree, uint32_t parent, uint32_t location);

/** Valid until a node is added. */
static inline struct stack_node *stack_tree_node(const struct stack_tree *tree, uint32_t id)
{
	return (struct stack_node *)tree->nodes.base + id;
}

static inline struct stack_pair *stack_tree_pair(const struct stack_tree *tree, uint32_t index)
{
	return (struct stack_pair *)tree->pairs.base + index;
}

static inline uint32_t stack_node_pairs(const struct stack_node *node)
{
	return 1U << node->order >> 1;
}

static inline uint32_t stack_node_home(const struct stack_node *node, uint32_t location)
{
	return (uint32_t)((uint64_t)(location * 0x9e3779b9) * stack_node_pairs(node) >> 32);
}

/** Finds or adds the frame @location, which is not 0, inside @parent. */
static inline uint32_t stack_tree_child(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	const struct stack_node *node = stack_tree_node(tree, parent);
	if (node->order) {
		const struct stack_pair *pair =
			stack_tree_pair(tree, node->children + stack_node_home(node, location));
		size_t side = pair->locations[1] == location;
		if (G_LIKELY(pair->locations[side] == location))
			return pair->nodes[side];
	} else if (G_LIKELY(stack_tree_node(tree, node->children)->location == location)) {
		return node->children;
	}
	return stack_tree_branch(tree, parent, location);
}
