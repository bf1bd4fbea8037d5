/*
 * Blocks that come in no order would each be a cache miss in the graph. So they are piled up by address, some
 * millions at a time, and the graph takes them a pile at a time. For this folder alone.
 */
#pragma once

#include "heap/graph.h"

enum { PILES = 256, PILE_ADDRESS_BITS = 22, PILE_SLACK_ROWS = 256 };

/** One thread's. */
struct piles {
	alignas(64) struct block_row *tops[PILES];
	struct block_row *limits[PILES];
	bool is_full;      /* PILE_SLACK_ROWS more still fit */
	GArray *sprawlers; /* struct block_row: those that reach into another pile's addresses */
};

/** Piles up more of the blocks of @share, until @piles are full or there are none left; then it is false. */
typedef bool block_source(void *data, struct work_share share, struct piles *piles);

/** Both call @source on several threads, which has about @count blocks in all. */
void piles_add_tracked(struct graph *graph, block_source *source, void *data, size_t count);
void piles_remove(struct graph *graph, block_source *source, void *data, size_t count);

static inline void pile_up(struct piles *piles, struct remote_range block)
{
	enum { PREFETCHED_ROWS = 8 };
	if (G_UNLIKELY((block.start ^ block.end) >> PILE_ADDRESS_BITS)) {
		struct block_row row = block_row_of(block, 1);
		g_array_append_val(piles->sprawlers, row);
		return;
	}
	size_t pile = (block.start >> PILE_ADDRESS_BITS) % PILES;
	struct block_row *row = piles->tops[pile]++;
	arch_prefetch_for_write(row + PREFETCHED_ROWS);
	*row = block_row_of(block, 1);
	if (G_UNLIKELY(row >= piles->limits[pile]))
		piles->is_full = true;
}
