/* The blocks of a stopped process, and which of them point to which. For this folder alone. */
#pragma once

#include "arch/arch.h"

#define NO_NODE UINT32_MAX

enum { GRAPH_RANK_BITS = 2, GRAPH_BATCH = 128 };

struct graph_node {
	remote_addr start;
	uint64_t size_bytes;
	uint32_t site;       /* 0 for a block that memspy has not seen made */
	uint32_t first_edge; /* its edges end where the next node's start */
};

struct graph {
	GArray *nodes;
	GArray *edges; /* uint32_t */
	struct graph_region **index;
	struct remote_range span;
	uint64_t scanned_bytes;
};

void graph_init(struct graph *graph);
void graph_clear(struct graph *graph);
/** Adds @count nodes, each of which the caller sets to a graph_new_node(). */
struct graph_node *graph_extend(struct graph *graph, size_t count);
static inline struct graph_node graph_new_node(remote_addr start, uint64_t size_bytes, uint32_t site)
{
	// Until they are arranged, the low bits order those that start together: unseen, removed, seen.
	uint64_t rank = site ? 2 : size_bytes == UINT64_MAX;
	return (struct graph_node){ start << GRAPH_RANK_BITS | rank, size_bytes, site, 0 };
}
static inline struct graph_node *graph_node(const struct graph *graph, uint32_t id)
{
	return &g_array_index(graph->nodes, struct graph_node, id);
}
static inline remote_addr node_end(const struct graph_node *node)
{
	return node->start + MAX(node->size_bytes, 1);
}
static inline uint32_t graph_size(const struct graph *graph)
{
	return graph->nodes->len - 1;
}

/** Call once all nodes are added. Where two overlap, it keeps the one that has a site; a size of UINT64_MAX
 * removes one. */
void graph_arrange(struct graph *graph);
/** The first node from @next on that ends after @address, which may be the one behind the last. */
uint32_t graph_skip(const struct graph *graph, uint32_t next, remote_addr address);
/** The node that has @address in it, or NO_NODE. */
uint32_t graph_find(const struct graph *graph, remote_addr address);
/** The same for up to GRAPH_BATCH at once, which is faster. */
void graph_find_all(const struct graph *graph, const remote_addr *addresses, size_t count, uint32_t *nodes);
