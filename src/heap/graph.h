/*
 * The blocks of a stopped process, and which of them point to which. For this folder alone.
 *
 * Small blocks can be tens of millions, so they are bits in a map of the process's words, which needs no
 * sorting. A block's node is its number in order of address.
 */
#pragma once

#include "allocators/arenas.h"
#include "target/helper.h"
#include "target/segment.h"

#define NO_NODE UINT32_MAX

static constexpr uint64_t GRAPH_ADDRESS_LIMIT = 1ULL << 47;

enum {
	GRAPH_WORD = sizeof(uint64_t),
	GRAPH_LINE_BYTES = 64 * GRAPH_WORD,
	GRAPH_TILE_BYTES = 16 << 10,
	GRAPH_TILE_LINES = GRAPH_TILE_BYTES / GRAPH_LINE_BYTES
};
enum { GRAPH_REGION_BITS = 28, GRAPH_REGION_TILES = (1 << GRAPH_REGION_BITS) / GRAPH_TILE_BYTES };

/** Has a bit for each of 64 words. */
struct graph_line {
	uint64_t starts;
	uint64_t whole;   /* all of the word is in a block */
	uint64_t tracked; /* it is the first word of a block in the live table, or a last word that is not whole
			   */
	uint32_t first_node; /* how many blocks start before the line */
};

/** A tile's entry is 0 if it has no block; this, with its node, if it lies within one; or else the number of
 * its lines. */
static constexpr uint32_t GRAPH_WITHIN = 1U << 31;

struct graph_region {
	uint32_t *tiles;
	uint32_t all; /* the entry of each tile, while there are no @tiles */
	bool is_used;
};

/** With this, an edge is the number of a bit among all lines, until graph_settle_edges(). */
static constexpr uint32_t GRAPH_UNSETTLED = 1U << 31;

/** Which words of the line at @address have an edge. */
struct pointer_line {
	remote_addr address;
	uint64_t words;
};

/** Some lines, in order of address, whose edges follow each other. */
struct edge_share {
	struct segment lines; /* struct pointer_line */
	size_t line_count, first_edge;
};

struct graph {
	memory_room *room; /* once this is negative, the graph is not whole */
	struct graph_region *regions;
	GArray *used_regions; /* uint64_t */
	struct segment lines;
	_Atomic uint32_t lined_tiles;
	GMutex growth;         /* of the lists of regions, tiles and crowded words */
	struct segment ragged; /* bool, for each of those: whether a block ends inside one of its words */
	_Atomic bool has_unaligned_block;
	/* Where several blocks start in one word, the last has the word's node. Each byte has one more, for the
	 * others. */
	GArray *crowded_words; /* remote_addr */
	/* From graph_number() on. */
	uint32_t word_node_count, node_count; /* without and with those of crowded words' bytes */
	struct remote_range span;
	GArray *starting_tiles;
	/* From scanner_link() on. */
	struct segment edges; /* uint32_t: where they lead, in the order of their words */
	size_t edge_count;
	struct edge_share shares[MAX_SHARES];
};

void graph_init(struct graph *graph, memory_room *room);
void graph_clear(struct graph *graph);

/** False if no process could have such a block. */
static inline bool graph_can_hold(struct remote_range block)
{
	return block.start < block.end && block.end < GRAPH_ADDRESS_LIMIT - GRAPH_WORD;
}

/** Each passes over a block that the graph cannot hold, or has no room for. */
typedef void graph_change(struct graph *graph, const struct block_row *rows, size_t count);
/** For blocks that are not in the live table. */
graph_change graph_add_older;
/** Removes each block that overlaps one of these. Call it before any tracked one is added. */
graph_change graph_remove;
/** For rows of one block. Where two overlap, what follows the later start is the later one's. */
graph_change graph_add_tracked;
/** Threads may add tracked blocks at once, to separate tiles, while there are lines for all those blocks. */
void graph_reserve_lines(struct graph *graph, size_t block_count);
bool graph_has_lines_for(const struct graph *graph, size_t block_count);

/** Call once all blocks are added. False if there are too many. */
bool graph_number(struct graph *graph);
/** The first word of @node, or its byte of a crowded word. */
remote_addr graph_node_start(const struct graph *graph, uint32_t node);
/** The node of the byte at @address if its word is crowded; else NO_NODE. */
uint32_t graph_byte_node(const struct graph *graph, remote_addr address);

/** Turns the edges from @first to @end into nodes, on several threads. One that leads to no block becomes the
 * number of nodes. */
void graph_settle_edges(struct graph *graph, size_t first, size_t end);

/** @address must be below GRAPH_ADDRESS_LIMIT. */
static inline uint32_t graph_tile(const struct graph *graph, remote_addr address)
{
	const struct graph_region *region = &graph->regions[address >> GRAPH_REGION_BITS];
	return region->tiles ? region->tiles[address / GRAPH_TILE_BYTES % GRAPH_REGION_TILES] : region->all;
}

static inline bool graph_tile_has_lines(uint32_t tile)
{
	return tile && tile < GRAPH_WITHIN;
}

static inline struct graph_line *graph_line_in(const struct graph *graph, uint32_t tile, remote_addr address)
{
	return (struct graph_line *)graph->lines.base + (size_t)tile * GRAPH_TILE_LINES +
	       address / GRAPH_LINE_BYTES % GRAPH_TILE_LINES;
}

static inline struct graph_line graph_line_of(const struct graph *graph, uint32_t tile, remote_addr address)
{
	return tile < GRAPH_WITHIN
		       ? *graph_line_in(graph, tile, address)
		       : (struct graph_line){ .whole = UINT64_MAX, .first_node = tile - GRAPH_WITHIN + 1 };
}

static inline struct graph_line graph_line(const struct graph *graph, remote_addr address)
{
	return graph_line_of(graph, graph_tile(graph, address), address);
}

/** What to fetch before the line at @address is used. */
static inline const void *graph_line_place(const struct graph *graph, uint32_t tile, remote_addr address)
{
	return graph_line_in(graph, tile < GRAPH_WITHIN ? tile : 0, address);
}

static inline uint64_t graph_bit(remote_addr address)
{
	return 1ULL << address / GRAPH_WORD % 64;
}

/** The last node that starts in or before the word at @address, which is in @line. */
static inline uint32_t graph_node_at(const struct graph_line *line, remote_addr address)
{
	return line->first_node + (uint32_t)__builtin_popcountll(line->starts & (2 * graph_bit(address) - 1)) -
	       1;
}

/** The bits of the line at @address for the words from there to @end. */
static inline uint64_t graph_bits(remote_addr address, remote_addr end)
{
	return -graph_bit(address) &
	       (end / GRAPH_LINE_BYTES > address / GRAPH_LINE_BYTES ? UINT64_MAX : graph_bit(end) - 1);
}
