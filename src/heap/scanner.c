#include "heap/scanner.h"

enum { WINDOW_BYTES = 256 << 10, GAP_BYTES = 2 * ARCH_PAGE_BYTES, LEAST_SHARE_BYTES = 16 << 20, BATCH = 64 };
enum { WINDOWS_IN_ROUND = 128, LEAST_SHARE_WINDOWS = 16, LINE_WORDS = GRAPH_LINE_BYTES / GRAPH_WORD };

static constexpr uint32_t TILE_WORDS = GRAPH_TILE_BYTES / GRAPH_WORD;
static constexpr uint64_t MAX_EDGES = 1 << 30;

/** The last start of a tracked block in the word at @address, up to there; or 0. */
static remote_addr last_start(const struct scanner *scanner, remote_addr address)
{
	remote_addr word = align_down(address, GRAPH_WORD);
	for (remote_addr end = (scanner->graph->has_unaligned_block ? address : word) + 1; end > word; end--)
		if (live_table_get(scanner->live, end - 1).cohort)
			return end - 1;
	return 0;
}

static bool is_last_start(const struct scanner *scanner, remote_addr start)
{
	return last_start(scanner, start | (GRAPH_WORD - 1)) == start;
}

remote_addr scanner_tracked_start(const struct scanner *scanner, uint32_t node)
{
	const struct graph *graph = scanner->graph;
	remote_addr start = graph_node_start(graph, node);
	if (node >= graph->word_node_count)
		return is_last_start(scanner, start) ? 0 : start;
	if (!(graph_line(graph, start).tracked & graph_bit(start)))
		return 0;
	return graph->has_unaligned_block ? last_start(scanner, start + GRAPH_WORD - 1) : start;
}

/** For a word of which only a part is in a block, so that the live table must tell. */
[[gnu::noinline]] static uint32_t find_in_part(const struct scanner *scanner, const struct graph_line *line,
					       remote_addr address)
{
	uint32_t node = graph_node_at(line, address);
	if (!scanner->graph->has_unaligned_block && address % GRAPH_WORD == 0)
		return node;
	bool has_start = line->starts & graph_bit(address);
	remote_addr start = has_start ? last_start(scanner, address) : 0;
	if (start)
		node = is_last_start(scanner, start) ? node : graph_byte_node(scanner->graph, start);
	else if ((node -= has_start) != NO_NODE)
		start = scanner_tracked_start(scanner, node);
	struct live_block block = live_table_get(scanner->live, start);
	return block.cohort && address - start < MAX(block.size_bytes, 1) ? node : NO_NODE;
}

static inline uint32_t find_in_tile(const struct scanner *scanner, uint32_t tile, remote_addr address)
{
	const struct graph_line line = graph_line_of(scanner->graph, tile, address);
	if (G_LIKELY(line.whole & graph_bit(address)))
		return graph_node_at(&line, address);
	return line.tracked & graph_bit(address)
		       ? find_in_part(scanner, graph_line_in(scanner->graph, tile, address), address)
		       : NO_NODE;
}

uint32_t scanner_find(const struct scanner *scanner, remote_addr address)
{
	return range_contains(scanner->graph->span, address)
		       ? find_in_tile(scanner, graph_tile(scanner->graph, address), address)
		       : NO_NODE;
}

/** The first part of @range that has been touched, or as much of it as one read takes; empty if there is none.
 */
static struct remote_range next_window(const struct scanner *scanner, struct remote_range range)
{
	const struct page_run *run = residency_touched_from(scanner->residency, range.start);
	remote_addr start = run ? MAX(range.start, run->range.start) : range.end;
	return start >= range.end ? (struct remote_range){}
				  : (struct remote_range){ start, MIN(MIN(range.end, run->range.end),
								      start + WINDOW_BYTES) };
}

/** Which of a line's @words may point to a block. */
static inline uint64_t find_candidates(const struct graph *graph, const uint64_t *words)
{
	const uint64_t lowest = graph->span.start, span_bytes = graph->span.end - lowest;
	uint64_t bits = 0;
#pragma GCC unroll 16
	for (size_t i = LINE_WORDS; i-- > 0;)
		bits += bits + (words[i] - lowest < span_bytes);
	return bits;
}

/** Some windows of a range, which threads search side by side. */
struct round {
	const struct scanner *scanner;
	bool skips_blocks;
	size_t count;
	struct remote_range windows[WINDOWS_IN_ROUND];
	struct finds {
		GArray *hits;
		uint64_t scanned_bytes;
	} finds[MAX_SHARES];
};

struct hit {
	remote_addr at;
	uint32_t node;
};

/** @words has room for a window and two lines. */
static void search_window(const struct round *round, struct remote_range window, uint64_t *words,
			  struct finds *finds)
{
	const struct scanner *scanner = round->scanner;
	const remote_addr first = align_down(window.start, GRAPH_LINE_BYTES);
	bool is_read = false;
	for (remote_addr start = first; start < window.end; start += GRAPH_LINE_BYTES) {
		const struct graph_line line =
			round->skips_blocks ? graph_line(scanner->graph, start) : (struct graph_line){};
		uint64_t bits = graph_bits(MAX(start, window.start), window.end) & ~(line.whole | line.tracked);
		if (!bits)
			continue;
		if (!is_read)
			residency_read_touched(scanner->residency, window,
					       words + (window.start - first) / GRAPH_WORD);
		is_read = true;
		finds->scanned_bytes += (uint64_t)__builtin_popcountll(bits) * GRAPH_WORD;
		const uint64_t *own = words + (start - first) / GRAPH_WORD;
		for (bits &= find_candidates(scanner->graph, own); bits; bits &= bits - 1) {
			size_t index = (size_t)__builtin_ctzll(bits);
			struct hit hit = { start + index * GRAPH_WORD, scanner_find(scanner, own[index]) };
			if (hit.node != NO_NODE)
				g_array_append_val(finds->hits, hit);
		}
	}
}

static void search_share(void *work, struct work_share share)
{
	struct round *round = work;
	struct finds finds = { g_array_new(FALSE, FALSE, sizeof(struct hit)), 0 };
	g_autofree uint64_t *words = g_malloc0(WINDOW_BYTES + 2 * GRAPH_LINE_BYTES);
	for (size_t i = share_edge(share, round->count, 0); i < share_edge(share, round->count, 1); i++)
		search_window(round, round->windows[i], words, &finds);
	round->finds[share.index] = finds;
}

void scanner_scan(struct scanner *scanner, struct remote_range range, bool skips_blocks, node_visitor *visit,
		  void *data)
{
	range = (struct remote_range){ align_up(range.start, GRAPH_WORD), align_down(range.end, GRAPH_WORD) };
	for (struct remote_range window = next_window(scanner, range); window.end;) {
		struct round round = { .scanner = scanner, .skips_blocks = skips_blocks };
		for (; window.end && round.count < WINDOWS_IN_ROUND; window = next_window(scanner, range)) {
			round.windows[round.count++] = window;
			range.start = window.end;
		}
		unsigned count = helpers_share(round.count / LEAST_SHARE_WINDOWS, search_share, &round);
		for (const struct finds *finds = round.finds; finds < round.finds + count; finds++) {
			scanner->scanned_bytes += finds->scanned_bytes;
			for (guint i = 0; i < finds->hits->len; i++)
				visit(data, g_array_index(finds->hits, struct hit, i).at,
				      g_array_index(finds->hits, struct hit, i).node);
			g_array_unref(finds->hits);
		}
	}
}

static bool has_whole_words(const struct graph *graph, remote_addr page)
{
	for (remote_addr at = page; at < page + ARCH_PAGE_BYTES; at += GRAPH_LINE_BYTES)
		if (graph_line(graph, at).whole)
			return true;
	return false;
}

/** The touched pages that have blocks in them, as ranges that one read takes. */
static GArray *list_windows(const struct scanner *scanner)
{
	GArray *windows = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	struct remote_range range = scanner->graph->span;
	for (struct remote_range touched; (touched = next_window(scanner, range)).end;
	     range.start = touched.end) {
		struct remote_range *last = NULL;
		for (remote_addr page = touched.start; page < touched.end; page += ARCH_PAGE_BYTES) {
			if (!has_whole_words(scanner->graph, page))
				continue;
			if (!last || page - last->end > GAP_BYTES) {
				g_array_append_vals(windows, &(struct remote_range){ page, page }, 1);
				last = &g_array_index(windows, struct remote_range, windows->len - 1);
			}
			last->end = page + ARCH_PAGE_BYTES;
		}
	}
	return windows;
}

/** One thread's share of the windows. */
struct linker {
	struct scanner scanner;
	uint32_t waiting_tiles; /* see can_wait() */
	struct edge_share share;
	struct segment edges;
	size_t edge_count, taken_bytes;
	/* The pointers that cannot wait for the verdict do wait for their lines to come into the cache. */
	size_t count;
	struct candidate {
		remote_addr pointer;
		uint32_t tile, edge;
	} batch[BATCH + LINE_WORDS];
};

struct linking {
	const struct scanner *like;
	const GArray *windows;
	window_visitor *visit;
	void *data;
	struct linker linkers[MAX_SHARES];
};

/** Whether its word alone tells the pointer's node. That cache miss can then be had after the pause. */
static inline bool can_wait(const bool *ragged, uint32_t waiting_tiles, uint32_t tile, remote_addr pointer)
{
	return tile < waiting_tiles && !(ragged[tile] & (pointer % GRAPH_WORD != 0));
}

static void settle_batch(struct linker *linker)
{
	uint32_t *edges = linker->edges.base;
	for (const struct candidate *next = linker->batch, *end = next + linker->count; next < end; next++)
		edges[next->edge] = MIN(find_in_tile(&linker->scanner, next->tile, next->pointer),
					linker->scanner.graph->node_count);
	linker->count = 0;
}

static inline void link_line(struct linker *linker, remote_addr start, const uint64_t *words)
{
	const struct graph *graph = linker->scanner.graph;
	const uint64_t whole = graph_line(graph, start).whole;
	linker->scanner.scanned_bytes += (uint64_t)__builtin_popcountll(whole) * GRAPH_WORD;
	uint64_t pointers = find_candidates(graph, words) & whole;
	if (!pointers || linker->edge_count >= MAX_EDGES)
		return;
	const uint32_t waiting_tiles = linker->waiting_tiles;
	const bool *ragged = graph->ragged.base;
	size_t count = linker->edge_count;
	uint32_t *edges = segment_reserve(&linker->edges, (count + LINE_WORDS) * sizeof *edges);
	for (uint64_t bits = pointers; bits; bits &= bits - 1) {
		remote_addr pointer = words[__builtin_ctzll(bits)];
		uint32_t tile = graph_tile(graph, pointer);
		if (!tile) {
			pointers ^= bits & -bits;
		} else if (can_wait(ragged, waiting_tiles, tile, pointer)) {
			edges[count++] = tile * TILE_WORDS + (uint32_t)(pointer / GRAPH_WORD % TILE_WORDS) +
					 GRAPH_UNSETTLED;
		} else {
			__builtin_prefetch(graph_line_place(graph, tile, pointer));
			linker->batch[linker->count++] = (struct candidate){ pointer, tile, (uint32_t)count++ };
		}
	}
	linker->edge_count = count;
	struct edge_share *share = &linker->share;
	struct pointer_line *lines = segment_reserve(&share->lines, (share->line_count + 1) * sizeof *lines);
	lines[share->line_count] = (struct pointer_line){ start, pointers };
	share->line_count += pointers != 0;
	if (linker->count >= BATCH)
		settle_batch(linker);
}

/** Takes the room that one more window may need. */
static bool make_room(struct linker *linker)
{
	size_t before_bytes = linker->taken_bytes;
	linker->taken_bytes =
		segment_footprint((linker->edge_count + WINDOW_BYTES / GRAPH_WORD) * sizeof(uint32_t)) +
		segment_footprint((linker->share.line_count + WINDOW_BYTES / GRAPH_LINE_BYTES) *
				  sizeof(struct pointer_line));
	return room_take(linker->scanner.graph->room, linker->taken_bytes - before_bytes);
}

static void link_share(void *work, struct work_share share)
{
	struct linking *linking = work;
	struct linker linker = { .scanner = *linking->like };
	linker.waiting_tiles = linker.scanner.graph->has_unaligned_block ? 0 : GRAPH_UNSETTLED / TILE_WORDS - 1;
	linker.scanner.scanned_bytes = 0;
	g_autofree uint64_t *words = g_malloc(WINDOW_BYTES);
	for (size_t i = share_edge(share, linking->windows->len, 0);
	     i < share_edge(share, linking->windows->len, 1); i++) {
		struct remote_range window = g_array_index(linking->windows, struct remote_range, i);
		if (!make_room(&linker))
			break;
		residency_read_touched(linker.scanner.residency, window, words);
		if (linking->visit)
			linking->visit(linking->data, share.index, window, words);
		for (remote_addr start = window.start; start < window.end; start += GRAPH_LINE_BYTES)
			link_line(&linker, start, words + (start - window.start) / GRAPH_WORD);
	}
	settle_batch(&linker);
	// So that the next share's edges can be moved behind these, some are added that lead nowhere.
	size_t padded = share.index + 1 < share.count
				? align_up(linker.edge_count, HUGE_PAGE_BYTES / sizeof(uint32_t))
				: linker.edge_count;
	for (uint32_t *edges = segment_reserve(&linker.edges, padded * sizeof *edges);
	     linker.edge_count < padded;)
		edges[linker.edge_count++] = linker.scanner.graph->node_count;
	linking->linkers[share.index] = linker;
}

bool scanner_link(struct scanner *scanner, window_visitor *visit, void *data)
{
	struct graph *graph = scanner->graph;
	g_autoptr(GArray) windows = list_windows(scanner);
	struct linking linking = { .like = scanner, .windows = windows, .visit = visit, .data = data };
	unsigned count = helpers_share(scanner->residency->page_count * ARCH_PAGE_BYTES / LEAST_SHARE_BYTES,
				       link_share, &linking);
	for (unsigned i = 0; i < count; i++) {
		graph->shares[i] = linking.linkers[i].share;
		graph->shares[i].first_edge = graph->edge_count;
		graph->edge_count += linking.linkers[i].edge_count;
		scanner->scanned_bytes += linking.linkers[i].scanner.scanned_bytes;
	}
	uint32_t *edges = segment_reserve(&graph->edges, (graph->edge_count + 1) * sizeof *edges);
	for (unsigned i = 0; i < count; i++)
		segment_move(&linking.linkers[i].edges, linking.linkers[i].edge_count * sizeof *edges,
			     edges + graph->shares[i].first_edge);
	return graph->edge_count < MAX_EDGES;
}
