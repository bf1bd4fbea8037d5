/* Every distinct stack, as a path from the outermost frame inward. A node's id is higher than its parent's. */
#pragma once

#include "heap/segment.h"

#include <stdbool.h>
#include <stdint.h>

enum { STACK_ROOT = 0 };

struct stack_node {
	uint32_t parent;
	uint32_t location;
	uint32_t site;             /* for the tree's user */
	uint32_t last_child : 31;  /* 0 if it has none */
	uint32_t has_branches : 1; /* only then are its children in the index */
};

struct stack_branch {
	uint32_t parent, location, node;
};

struct stack_tree {
	struct segment nodes;
	uint32_t count;
	struct segment index; /* of struct stack_branch */
	uint32_t index_mask, index_used;
};

void stack_tree_init(struct stack_tree *tree);
struct stack_tree stack_tree_copy(const struct stack_tree *tree);
void stack_tree_clear(struct stack_tree *tree);
uint32_t stack_tree_branch(struct stack_tree *tree, uint32_t parent, uint32_t location);

/** Valid until a node is added. */
static inline struct stack_node *stack_tree_node(const struct stack_tree *tree, uint32_t id)
{
	return (struct stack_node *)tree->nodes.base + id;
}

/** Finds or adds the frame @location, which is not 0, inside @parent. */
static inline uint32_t stack_tree_child(struct stack_tree *tree, uint32_t parent, uint32_t location)
{
	uint32_t guess = stack_tree_node(tree, parent)->last_child;
	return stack_tree_node(tree, guess)->location == location ? guess
								  : stack_tree_branch(tree, parent, location);
}
