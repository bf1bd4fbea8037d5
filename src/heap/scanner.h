/* Finds the pointers to a graph's nodes in a stopped process. For this folder alone. */
#pragma once

#include "heap/graph.h"
#include "target/residency.h"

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
bool scanner_link_graph(const struct scanner *like);
