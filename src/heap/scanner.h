/* Finds the pointers to a graph's nodes in a stopped process. For this folder alone. */
#pragma once

#include "heap/graph.h"
#include "heap/live_table.h"
#include "target/residency.h"

/** It never reads a page that has not been touched. */
struct scanner {
	const struct residency *residency;
	struct graph *graph;
	const struct live_table *live;
	uint64_t scanned_bytes;
};

typedef void node_visitor(void *data, remote_addr at, uint32_t node);

/** The node that has @address in it, or NO_NODE. */
uint32_t scanner_find(const struct scanner *scanner, remote_addr address);
/** Visits each aligned word of @range that points into a node; with @skips_blocks, only those outside all
 * nodes. */
void scanner_scan(struct scanner *scanner, struct remote_range range, bool skips_blocks, node_visitor *visit,
		  void *data);
typedef void window_visitor(void *data, unsigned share, struct remote_range pages, const uint64_t *words);
/** Fills in the graph's edges, on several threads. False if there are too many. Shows what it reads to @visit,
 * unless that is NULL. */
bool scanner_link(struct scanner *scanner, window_visitor *visit, void *data);
/** Where the live table has the block of @node; 0, or an address with no block, if it has none. */
remote_addr scanner_tracked_start(const struct scanner *scanner, uint32_t node);
