/* The blocks of a stopped process, and which of them point to which. For this folder alone. */
#pragma once

#include "target/residency.h"

#define NO_NODE UINT32_MAX

enum { GRAPH_RANK_BITS = 2 };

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

/** Reads memory in order of address, skipping what was never touched. */
struct scanner {
	const struct target *target;
	const struct residency *residency;
	struct graph *graph;
	uint64_t *words;
	struct remote_range window;
	uint64_t scanned_bytes; /* the graph gets them from scanner_clear() */
};

typedef void pointer_visitor(void *data, remote_addr at, remote_addr pointer);

void scanner_init(struct scanner *scanner, const struct target *target, const struct residency *residency,
		  struct graph *graph);
void scanner_clear(struct scanner *scanner);
/** Visits each aligned word of @range that may point into a node. It may read on up to @read_to. */
void scanner_scan(struct scanner *scanner, struct remote_range range, remote_addr read_to,
		  pointer_visitor *visit, void *data);
/** Fills in the edges, on several threads. False if there are too many. */
bool graph_link(const struct scanner *like);
