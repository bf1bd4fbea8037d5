#include "heap/scanner.h"

enum { WINDOW_BYTES = 256 << 10, GAP_BYTES = 2 * ARCH_PAGE_BYTES, LEAST_SHARE_BYTES = 16 << 20, BATCH = 128 };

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

static void read_window(const struct scanner *scanner, struct remote_range window, uint64_t *words)
{
	// A pointer in swap counts too, and so is brought back.
	if (!residency_read(scanner->residency, window.start, words, window.end - window.start))
		target_read(scanner->target, window.start, words, window.end - window.start, NULL);
}

void scanner_scan(struct scanner *scanner, struct remote_range range, bool skips_blocks, node_visitor *visit,
		  void *data)
{
	range = (struct remote_range){ align_up(range.start, GRAPH_WORD), align_down(range.end, GRAPH_WORD) };
	g_autofree uint64_t *words = g_malloc(WINDOW_BYTES);
	for (struct remote_range window; (window = next_window(scanner, range)).end; range.start = window.end) {
		bool is_read = false;
		for (remote_addr start = window.start; start < window.end;
		     start = align_down(start, GRAPH_LINE_BYTES) + GRAPH_LINE_BYTES) {
			const struct graph_line line =
				skips_blocks ? graph_line(scanner->graph, start) : (struct graph_line){};
			uint64_t bits = graph_bits(start, window.end) & ~(line.whole | line.tracked);
			if (bits && !is_read)
				read_window(scanner, window, words);
			is_read |= bits != 0;
			scanner->scanned_bytes += (uint64_t)__builtin_popcountll(bits) * GRAPH_WORD;
			for (; bits; bits &= bits - 1) {
				remote_addr at = align_down(start, GRAPH_LINE_BYTES) +
						 (uint64_t)__builtin_ctzll(bits) * GRAPH_WORD;
				uint32_t node = scanner_find(scanner, words[(at - window.start) / GRAPH_WORD]);
				if (node != NO_NODE)
					visit(data, at, node);
			}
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

/** One thread's share of the windows, and of the nodes that start in them. */
struct linker {
	struct scanner scanner;
	uint32_t waiting_tiles; /* see can_wait() */
	uint32_t first_node;
	uint8_t carried_count; /* for the node before that, which starts in another share */
	GArray *more_edges;
	struct segment edges;
	size_t edge_count;
	/* Pointers wait here for their lines to come into the cache. */
	size_t count;
	struct candidate {
		remote_addr pointer;
		uint32_t tile, source;
	} batch[BATCH + 64];
};

struct linking {
	const struct scanner *like;
	const GArray *windows;
	struct linker linkers[MAX_SHARES];
};

static void note_more_edges(struct linker *linker, uint32_t node, size_t count)
{
	g_array_append_vals(linker->more_edges, &(struct more_edges){ node, (uint32_t)count }, count > 0);
}

/** Whether its word alone tells the pointer's node. That cache miss can then be had after the pause. */
static inline bool can_wait(const struct linker *linker, uint32_t tile, remote_addr pointer)
{
	return (tile < linker->waiting_tiles) & (pointer % GRAPH_WORD == 0);
}

static void add_edges(struct linker *linker)
{
	size_t count = MIN(linker->edge_count, MAX_EDGES);
	uint32_t *edges = segment_reserve(&linker->edges, (count + linker->count + 1) * sizeof *edges);
	uint8_t *counts = linker->scanner.graph->edge_counts.base;
	for (const struct candidate *next = linker->batch, *end = next + linker->count; next < end; next++) {
		uint32_t source = next->source, node = next->tile * TILE_WORDS +
						       (uint32_t)(next->pointer / GRAPH_WORD % TILE_WORDS) +
						       GRAPH_UNSETTLED;
		if (!can_wait(linker, next->tile, next->pointer))
			node = find_in_tile(&linker->scanner, next->tile, next->pointer);
		edges[count] = node;
		uint8_t *own = source < linker->first_node ? &linker->carried_count : &counts[source];
		bool is_edge = (node != NO_NODE) & (node != source);
		count += is_edge;
		if (G_UNLIKELY((*own += is_edge) == UINT8_MAX)) {
			note_more_edges(linker, source, UINT8_MAX);
			*own = 0;
		}
	}
	linker->edge_count = count;
	linker->count = 0;
}

static inline void link_line(struct linker *linker, remote_addr start, const uint64_t *words)
{
	const struct graph *graph = linker->scanner.graph;
	const struct graph_line line = graph_line(graph, start);
	const uint64_t lowest = graph->span.start, span_bytes = graph->span.end - lowest;
	uint64_t bits = 0;
#pragma GCC unroll 16
	for (size_t i = 64; i-- > 0;)
		bits += bits + (words[i] - lowest < span_bytes);
	size_t count = linker->count;
	for (bits &= line.whole; bits; bits &= bits - 1) {
		size_t index = (size_t)__builtin_ctzll(bits);
		uint32_t tile = graph_tile(graph, words[index]);
		__builtin_prefetch(
			graph_line_place(graph, can_wait(linker, tile, words[index]) ? 0 : tile, words[index]));
		linker->batch[count].pointer = words[index];
		linker->batch[count].tile = tile;
		linker->batch[count].source = graph_node_at(&line, index * GRAPH_WORD);
		count += tile != 0;
	}
	linker->scanner.scanned_bytes += (uint64_t)__builtin_popcountll(line.whole) * GRAPH_WORD;
	linker->count = count;
	if (count >= BATCH)
		add_edges(linker);
}

static uint32_t nodes_before(const struct linking *linking, size_t window)
{
	const struct graph *graph = linking->like->graph;
	return window == linking->windows->len
		       ? graph->word_node_count
		       : graph_line(graph, g_array_index(linking->windows, struct remote_range, window).start)
				 .first_node;
}

static void link_share(void *work, struct work_share share)
{
	struct linking *linking = work;
	size_t first = share_edge(share, linking->windows->len, 0),
	       end = share_edge(share, linking->windows->len, 1);
	struct linker linker = { .scanner = *linking->like,
				 .first_node = share.index ? nodes_before(linking, first) : 0 };
	linker.more_edges = g_array_new(FALSE, FALSE, sizeof(struct more_edges));
	linker.waiting_tiles = linker.scanner.graph->has_unaligned_block ? 0 : GRAPH_UNSETTLED / TILE_WORDS - 1;
	linker.scanner.scanned_bytes = 0;
	g_autofree uint64_t *words = g_malloc(WINDOW_BYTES);
	for (size_t i = first; i < end; i++) {
		struct remote_range window = g_array_index(linking->windows, struct remote_range, i);
		read_window(&linker.scanner, window, words);
		for (remote_addr start = window.start; start < window.end; start += GRAPH_LINE_BYTES)
			link_line(&linker, start, words + (start - window.start) / GRAPH_WORD);
	}
	add_edges(&linker);
	g_array_prepend_vals(linker.more_edges,
			     &(struct more_edges){ linker.first_node - 1, linker.carried_count },
			     linker.carried_count > 0);
	// So that the next share's edges can be moved behind these, the last node gets edges to itself.
	uint32_t last = nodes_before(linking, end) - 1;
	size_t padded = share.index + 1 < share.count
				? align_up(linker.edge_count, HUGE_PAGE_BYTES / sizeof last)
				: linker.edge_count;
	note_more_edges(&linker, last, padded - linker.edge_count);
	for (uint32_t *edges = segment_reserve(&linker.edges, padded * sizeof last);
	     linker.edge_count < padded;)
		edges[linker.edge_count++] = last;
	linking->linkers[share.index] = linker;
}

bool scanner_link(struct scanner *scanner)
{
	struct graph *graph = scanner->graph;
	segment_reserve(&graph->edge_counts, graph->node_count + 1ULL);
	g_autoptr(GArray) windows = list_windows(scanner);
	struct linking linking = { .like = scanner, .windows = windows };
	unsigned count = helpers_share(scanner->residency->page_count * ARCH_PAGE_BYTES / LEAST_SHARE_BYTES,
				       link_share, &linking);
	size_t before = 0;
	for (unsigned i = 0; i < count; i++)
		graph->edge_count += linking.linkers[i].edge_count;
	segment_reserve(&graph->edges, (graph->edge_count + 1) * sizeof(uint32_t));
	for (struct linker *linker = linking.linkers; linker < linking.linkers + count;
	     before += linker++->edge_count) {
		scanner->scanned_bytes += linker->scanner.scanned_bytes;
		g_array_append_vals(graph->more_edges, linker->more_edges->data, linker->more_edges->len);
		g_array_unref(linker->more_edges);
		segment_move(&linker->edges, linker->edge_count * sizeof(uint32_t),
			     (uint32_t *)graph->edges.base + before);
	}
	return graph->edge_count < MAX_EDGES;
}
