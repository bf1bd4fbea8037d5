/* What a scan for leaks has read. For this folder alone. */
#pragma once

#include "allocators/glibc_bins.h"
#include "heap/leaks.h"
#include "heap/scanner.h"

enum fate { FATE_LOST, FATE_REACHED, FATE_SUPPRESSED, FATE_INDIRECT };
enum { FATE_BITS = 2, FATES_IN_WORD = 64 / FATE_BITS };

/** For its fate, its first edge, its place in the queue and its rank. */
enum { VERDICT_BYTES_OF_NODE = 14 };

struct root {
	remote_addr at;
	uint32_t node;
	uint8_t kind;
};

/** A block to which the path of its site may lead. */
struct example {
	uint64_t address : 56;
	uint64_t rank : 8; /* of the site in @top_sites */
};

struct leak_scan {
	struct census *census;
	struct graph graph;
	struct scanner scanner;
	struct glibc_bins *bins; /* whose chunks are in the graph, though they are free; or NULL */
	GArray *roots;           /* the first for each node that has one */
	GArray *top_sites;
	GArray *examples;
	uint64_t *fates;
	uint32_t *first_edges; /* a node's edges end where the next one's start */
	struct root next_root;
	enum scan_moment moment;
	const struct leak_client *client;
	uint64_t sealed_ms; /* its blocks were born before this */
	uint64_t unread_bytes;
	uint64_t steps;
	bool is_void;
};

/** Takes the census, fills the graph with blocks, and chooses the examples. */
void leak_scan_find_blocks(struct leak_scan *scan, const struct heap *heap);

static inline enum fate fate_of(const uint64_t *fates, uint32_t node)
{
	return fates[node / FATES_IN_WORD] >> node % FATES_IN_WORD * FATE_BITS & ((1 << FATE_BITS) - 1);
}

/** @node must be lost so far, unless @fate is FATE_LOST, which changes nothing. */
static inline void fate_give(uint64_t *fates, uint32_t node, enum fate fate)
{
	fates[node / FATES_IN_WORD] |= (uint64_t)fate << node % FATES_IN_WORD * FATE_BITS;
}
