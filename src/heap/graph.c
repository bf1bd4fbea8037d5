#include "heap/graph.h"

static constexpr uint64_t REGION_BYTES = 1ULL << GRAPH_REGION_BITS;

struct starting_tile {
	remote_addr address;
	uint32_t first_node;
};

void graph_init(struct graph *graph, memory_room *room)
{
	*graph = (struct graph){ .room = room,
				 .regions = g_new0(struct graph_region, GRAPH_ADDRESS_LIMIT / REGION_BYTES),
				 .used_regions = g_array_new(FALSE, FALSE, sizeof(uint64_t)),
				 .lined_tiles = 1,
				 .crowded_words = g_array_new(FALSE, FALSE, sizeof(remote_addr)),
				 .starting_tiles = g_array_new(FALSE, FALSE, sizeof(struct starting_tile)) };
	g_mutex_init(&graph->growth);
	// These stay empty, for the tiles that have no block.
	segment_reserve(&graph->lines, sizeof(struct graph_line[GRAPH_TILE_LINES]));
	segment_reserve(&graph->ragged, sizeof(bool));
}

void graph_clear(struct graph *graph)
{
	for (guint i = 0; i < graph->used_regions->len; i++)
		g_free(graph->regions[g_array_index(graph->used_regions, uint64_t, i)].tiles);
	g_mutex_clear(&graph->growth);
	g_free(graph->regions);
	g_array_unref(graph->used_regions);
	g_array_unref(graph->starting_tiles);
	g_array_unref(graph->crowded_words);
	segment_free(&graph->lines);
	segment_free(&graph->ragged);
	for (size_t i = 0; i < MAX_SHARES; i++)
		segment_free(&graph->shares[i].lines);
	segment_free(&graph->edges);
}

static struct graph_region *use_region(struct graph *graph, remote_addr address)
{
	uint64_t number = address / REGION_BYTES;
	struct graph_region *region = &graph->regions[number];
	if (!region->is_used)
		g_array_append_val(graph->used_regions, number);
	region->is_used = true;
	return region;
}

static uint32_t *use_tile(struct graph *graph, remote_addr address)
{
	g_autoptr(GMutexLocker) lock = g_mutex_locker_new(&graph->growth);
	struct graph_region *region = use_region(graph, address);
	if (!region->tiles) {
		uint32_t *tiles = g_new0(uint32_t, GRAPH_REGION_TILES);
		for (size_t i = 0; region->all && i < GRAPH_REGION_TILES; i++)
			tiles[i] = region->all;
		g_atomic_pointer_set(&region->tiles, tiles);
	}
	return &region->tiles[address / GRAPH_TILE_BYTES % GRAPH_REGION_TILES];
}

/** A block has lines in its first tile and its last. */
static size_t tiles_with(const struct graph *graph, size_t block_count)
{
	return graph->lined_tiles + 2 * block_count;
}

static void reserve_tiles(struct graph *graph, size_t count)
{
	segment_reserve(&graph->ragged, count * sizeof(bool));
	segment_reserve(&graph->lines, count * sizeof(struct graph_line[GRAPH_TILE_LINES]));
}

void graph_reserve_lines(struct graph *graph, size_t block_count)
{
	reserve_tiles(graph, tiles_with(graph, block_count));
}

bool graph_has_lines_for(const struct graph *graph, size_t block_count)
{
	return tiles_with(graph, block_count) <=
	       MIN(graph->ragged.size_bytes / sizeof(bool),
		   graph->lines.size_bytes / sizeof(struct graph_line[GRAPH_TILE_LINES]));
}

[[gnu::noinline]] static uint32_t give_lines(struct graph *graph, remote_addr address)
{
	uint32_t *entry = use_tile(graph, address), tile = graph->lined_tiles++;
	room_take(graph->room, sizeof(struct graph_line[GRAPH_TILE_LINES]));
	reserve_tiles(graph, tile + 1UL);
	for (size_t i = 0; i < GRAPH_TILE_LINES; i++)
		graph_line_in(graph, tile, 0)[i].whole = *entry ? UINT64_MAX : 0;
	return *entry = tile;
}

static inline struct graph_line *use_line(struct graph *graph, remote_addr address)
{
	uint32_t tile = graph_tile(graph, address);
	return graph_line_in(graph, graph_tile_has_lines(tile) ? tile : give_lines(graph, address), address);
}

static bool covers(struct remote_range range, uint64_t size_bytes)
{
	return range.start % size_bytes == 0 && range.end - range.start >= size_bytes;
}

/** Puts the words of @range into a block, or clears them. */
static void paint(struct graph *graph, struct remote_range range, bool is_block)
{
	while (range.start < range.end) {
		uint64_t step = GRAPH_LINE_BYTES;
		if (covers(range, REGION_BYTES) && !graph->regions[range.start / REGION_BYTES].tiles) {
			use_region(graph, range.start)->all = is_block ? GRAPH_WITHIN : 0;
			step = REGION_BYTES;
		} else if (covers(range, GRAPH_TILE_BYTES) &&
			   !graph_tile_has_lines(graph_tile(graph, range.start))) {
			*use_tile(graph, range.start) = is_block ? GRAPH_WITHIN : 0;
			step = GRAPH_TILE_BYTES;
		} else {
			struct graph_line *line = use_line(graph, range.start);
			uint64_t bits = graph_bits(range.start, range.end);
			line->whole = is_block ? line->whole | bits : line->whole & ~bits;
			line->starts &= is_block ? UINT64_MAX : ~bits;
		}
		range.start = align_down(range.start, step) + step;
	}
}

[[gnu::noinline]] static struct graph_line *fill_slowly(struct graph *graph, struct remote_range block)
{
	paint(graph,
	      (struct remote_range){ align_up(block.start, GRAPH_WORD), align_down(block.end, GRAPH_WORD) },
	      true);
	if (block.start % GRAPH_WORD && !graph->has_unaligned_block)
		graph->has_unaligned_block = true;
	return use_line(graph, block.start);
}

/** Marks the whole words of @block, and returns its first line. Most lie within two lines of one tile. */
static inline struct graph_line *fill(struct graph *graph, struct remote_range block)
{
	uint64_t differing = block.start ^ block.end;
	if (block.end - block.start > GRAPH_LINE_BYTES || differing >= GRAPH_TILE_BYTES ||
	    block.start % GRAPH_WORD)
		return fill_slowly(graph, block);
	struct graph_line *line = use_line(graph, block.start);
	uint64_t crosses = differing >= GRAPH_LINE_BYTES, before_end = graph_bit(block.end) - 1;
	line->whole |= -graph_bit(block.start) & (before_end | -crosses);
	line[crosses].whole |= before_end & -crosses;
	return line;
}

static inline bool takes(const struct graph *graph, struct remote_range block)
{
	return graph_can_hold(block) && *graph->room >= 0;
}

/** For blocks that come in no order. */
static inline void fetch_ahead(const struct graph *graph, const struct block_row *row,
			       const struct block_row *end)
{
	enum { ROWS_AHEAD = 32 };
	const struct block_row *ahead = end - row > ROWS_AHEAD ? row + ROWS_AHEAD : row;
	uint32_t tile = graph_tile(graph, ahead->start % GRAPH_ADDRESS_LIMIT);
	arch_prefetch_for_write(graph_line_place(graph, tile, ahead->start));
	arch_prefetch_for_write(graph_line_place(graph, tile, ahead->start + block_row_size(ahead)));
}

[[gnu::noinline]] static void note_crowded(struct graph *graph, remote_addr word)
{
	g_autoptr(GMutexLocker) lock = g_mutex_locker_new(&graph->growth);
	g_array_append_val(graph->crowded_words, word);
}

void graph_add_tracked(struct graph *graph, const struct block_row *rows, size_t count)
{
	for (const struct block_row *row = rows; row < rows + count; row++) {
		const struct remote_range block = block_row_span(row);
		fetch_ahead(graph, row, rows + count);
		if (!takes(graph, block))
			continue;
		struct graph_line *line = fill(graph, block);
		if (G_UNLIKELY(line->starts & graph_bit(block.start)))
			note_crowded(graph, align_down(block.start, GRAPH_WORD));
		line->starts |= graph_bit(block.start);
		line->tracked |= graph_bit(block.start);
		if (block.end % GRAPH_WORD) {
			use_line(graph, block.end)->tracked |= graph_bit(block.end);
			((bool *)graph->ragged.base)[graph_tile(graph, block.end)] = true;
		}
	}
}

static void add_starts(struct graph *graph, struct remote_range span, uint64_t size_bytes)
{
	for (remote_addr at = span.start; at < span.end && *graph->room >= 0;) {
		uint64_t starts = 0;
		struct graph_line *line = use_line(graph, at);
		for (remote_addr limit = MIN(span.end, align_down(at, GRAPH_LINE_BYTES) + GRAPH_LINE_BYTES);
		     at < limit; at += size_bytes)
			starts |= graph_bit(at);
		line->starts |= starts;
	}
}

void graph_add_older(struct graph *graph, const struct block_row *rows, size_t count)
{
	for (const struct block_row *row = rows; row < rows + count; row++) {
		const struct remote_range span = block_row_span(row);
		if (!takes(graph, span))
			continue;
		fill(graph, span)->starts |= graph_bit(span.start);
		if (span.end - span.start > block_row_size(row))
			add_starts(graph, span, block_row_size(row));
	}
}

/** Whether the word at @address belongs to the same block as the one before it. */
static bool continues(const struct graph *graph, remote_addr address)
{
	struct graph_line line = graph_line(graph, address);
	return line.whole & ~line.starts & graph_bit(address);
}

static void remove_overlapping(struct graph *graph, struct remote_range range)
{
	range = (struct remote_range){ align_down(range.start, GRAPH_WORD), align_up(range.end, GRAPH_WORD) };
	while (continues(graph, range.start))
		range.start -= GRAPH_WORD;
	while (continues(graph, range.end))
		range.end +=
			covers((struct remote_range){ range.end, GRAPH_ADDRESS_LIMIT }, GRAPH_TILE_BYTES) &&
					graph_tile(graph, range.end) == GRAPH_WITHIN
				? GRAPH_TILE_BYTES
				: GRAPH_WORD;
	paint(graph, range, false);
}

void graph_remove(struct graph *graph, const struct block_row *rows, size_t count)
{
	for (const struct block_row *row = rows; row < rows + count; row++) {
		fetch_ahead(graph, row, rows + count);
		if (takes(graph, block_row_span(row)))
			remove_overlapping(graph, block_row_span(row));
	}
}

/** @entry is for all of @tiles. Returns how many blocks start before their end. */
static uint64_t number_tiles(struct graph *graph, uint32_t *entry, struct remote_range tiles, uint64_t count)
{
	if (!*entry)
		return count;
	graph->span = (struct remote_range){ graph->span.end ? graph->span.start : tiles.start, tiles.end };
	if (!graph_tile_has_lines(*entry)) {
		*entry = GRAPH_WITHIN | (uint32_t)(count - 1);
		return count;
	}
	const struct starting_tile tile = { tiles.start, (uint32_t)count };
	for (struct graph_line *line = graph_line_in(graph, *entry, 0), *end = line + GRAPH_TILE_LINES;
	     line < end; line++) {
		line->first_node = (uint32_t)count;
		count += (uint64_t)__builtin_popcountll(line->starts);
	}
	if (count > tile.first_node)
		g_array_append_val(graph->starting_tiles, tile);
	return count;
}

bool graph_number(struct graph *graph)
{
	uint64_t count = 0;
	bulk_sort(graph->used_regions);
	for (guint i = 0; i < graph->used_regions->len; i++) {
		remote_addr start = g_array_index(graph->used_regions, uint64_t, i) * REGION_BYTES;
		struct graph_region *region = &graph->regions[start / REGION_BYTES];
		if (!region->tiles)
			count = number_tiles(graph, &region->all,
					     (struct remote_range){ start, start + REGION_BYTES }, count);
		for (size_t tile = 0; region->tiles && tile < GRAPH_REGION_TILES;
		     tile++, start += GRAPH_TILE_BYTES)
			count = number_tiles(graph, &region->tiles[tile],
					     (struct remote_range){ start, start + GRAPH_TILE_BYTES }, count);
	}
	graph->word_node_count = (uint32_t)count;
	bulk_sort(graph->crowded_words);
	remote_addr *words = (remote_addr *)graph->crowded_words->data;
	guint distinct = 0;
	for (guint i = 0; i < graph->crowded_words->len; i++)
		if (!distinct || words[distinct - 1] != words[i])
			words[distinct++] = words[i];
	count += (uint64_t)g_array_set_size(graph->crowded_words, distinct)->len * GRAPH_WORD;
	graph->node_count = (uint32_t)count;
	return count < GRAPH_WITHIN;
}

static int compare_words(const void *left, const void *right)
{
	remote_addr a = *(const remote_addr *)left, b = *(const remote_addr *)right;
	return (a > b) - (a < b);
}

uint32_t graph_byte_node(const struct graph *graph, remote_addr address)
{
	guint index = 0;
	return g_array_binary_search(graph->crowded_words, &(remote_addr){ align_down(address, GRAPH_WORD) },
				     compare_words, &index)
		       ? graph->word_node_count + index * GRAPH_WORD + (uint32_t)(address % GRAPH_WORD)
		       : NO_NODE;
}

remote_addr graph_node_start(const struct graph *graph, uint32_t node)
{
	if (node >= graph->word_node_count) {
		uint32_t byte = node - graph->word_node_count;
		return g_array_index(graph->crowded_words, remote_addr, byte / GRAPH_WORD) + byte % GRAPH_WORD;
	}
	const struct starting_tile *tile = (const struct starting_tile *)graph->starting_tiles->data;
	for (size_t left = graph->starting_tiles->len; left > 1; left -= left / 2)
		tile += tile[left / 2].first_node <= node ? left / 2 : 0;
	const struct graph_line *lines = graph_line_in(graph, graph_tile(graph, tile->address), 0);
	size_t index = GRAPH_TILE_LINES - 1;
	while (lines[index].first_node > node)
		index--;
	uint64_t starts = lines[index].starts;
	for (uint32_t before = lines[index].first_node; before < node; before++)
		starts &= starts - 1;
	return tile->address + index * GRAPH_LINE_BYTES + (uint64_t)__builtin_ctzll(starts) * GRAPH_WORD;
}

struct settling {
	const struct graph *graph;
	uint32_t *edges;
	size_t count;
};

static void settle_share(void *work, struct work_share share)
{
	enum { EDGES_AHEAD = 24 };
	const struct settling *settling = work;
	const struct graph_line *lines = settling->graph->lines.base;
	uint32_t *edges = settling->edges, nowhere = settling->graph->node_count;
	for (size_t at = share_edge(share, settling->count, 0), end = share_edge(share, settling->count, 1);
	     at < end; at++) {
		uint32_t ahead = edges[MIN(at + EDGES_AHEAD, end - 1)];
		__builtin_prefetch(&lines[ahead < GRAPH_UNSETTLED ? 0 : (ahead - GRAPH_UNSETTLED) / 64]);
		if (edges[at] < GRAPH_UNSETTLED)
			continue;
		const struct graph_line *line = &lines[(edges[at] - GRAPH_UNSETTLED) / 64];
		remote_addr word = (remote_addr)edges[at] * GRAPH_WORD;
		edges[at] =
			(line->whole | line->tracked) & graph_bit(word) ? graph_node_at(line, word) : nowhere;
	}
}

void graph_settle_edges(struct graph *graph, size_t first, size_t end)
{
	enum { LEAST_SHARE_EDGES = 1 << 16 };
	helpers_share((end - first) / LEAST_SHARE_EDGES, settle_share,
		      &(struct settling){ graph, (uint32_t *)graph->edges.base + first, end - first });
}
