#include "heap/graph.h"

#include "target/bulk.h"

#include <string.h>

enum {
	REGION_BITS = 30,
	CELL_BITS = 16,
	REGIONS = 1 << (47 - REGION_BITS),
	CELLS = 1 << (REGION_BITS - CELL_BITS)
};
enum { WINDOW_BYTES = 256 << 10, STRIDE_NODES = 32, LEAST_SHARE_BYTES = 16 << 20, WORD = sizeof(uint64_t) };

void graph_init(struct graph *graph)
{
	*graph = (struct graph){ .nodes = g_array_new(FALSE, FALSE, sizeof(struct graph_node)),
				 .edges = g_array_new(FALSE, FALSE, sizeof(uint32_t)),
				 .index = g_new0(uint32_t *, REGIONS) };
}

struct graph_node *graph_extend(struct graph *graph, size_t count)
{
	guint length = graph->nodes->len;
	if (count > 1)
		bulk_make_room(graph->nodes, count);
	g_array_set_size(graph->nodes, length + (guint)count);
	return graph_node(graph, length);
}

void graph_clear(struct graph *graph)
{
	for (size_t region = graph->span.start >> REGION_BITS; region << REGION_BITS < graph->span.end;
	     region++)
		g_free(graph->index[region]);
	g_free(graph->index);
	g_array_unref(graph->nodes);
	g_array_unref(graph->edges);
}

static remote_addr node_end(const struct graph_node *node)
{
	return node->start + MAX(node->size_bytes, 1);
}

uint32_t graph_skip(const struct graph *graph, uint32_t next, remote_addr address)
{
	while (next + STRIDE_NODES < graph_size(graph) &&
	       node_end(graph_node(graph, next + STRIDE_NODES)) <= address)
		next += STRIDE_NODES;
	while (node_end(graph_node(graph, next)) <= address)
		next++;
	return next;
}

static void index_nodes(struct graph *graph)
{
	uint64_t region = 0;
	for (uint32_t next = 0; next < graph_size(graph); region++) {
		region = MAX(region, graph_node(graph, next)->start >> REGION_BITS);
		uint32_t *cells = graph->index[region] = g_new(uint32_t, CELLS + 1);
		for (uint64_t cell = 0; cell <= CELLS; cell++)
			cells[cell] = next =
				graph_skip(graph, next, (region << REGION_BITS) + (cell << CELL_BITS));
	}
}

void graph_arrange(struct graph *graph)
{
	bulk_sort_unstably(graph->nodes);
	struct graph_node *nodes = (struct graph_node *)graph->nodes->data;
	uint32_t count = 0;
	for (guint i = 0; i < graph->nodes->len; i++) {
		const struct graph_node node = { nodes[i].start >> GRAPH_RANK_BITS, nodes[i].size_bytes,
						 nodes[i].site, 0 };
		struct graph_node *last = count ? &nodes[count - 1] : NULL;
		bool overlaps = last && node_end(last) > node.start;
		if (overlaps && !last->site)
			count--;
		else if (overlaps && node.site)
			last->size_bytes = node.start - last->start;
		if (node.size_bytes >> 47 == 0 && node_end(&node) >> 47 == 0 &&
		    (node.site || !overlaps || !last->site))
			nodes[count++] = node;
	}
	g_array_set_size(graph->nodes, count);
	g_array_append_vals(graph->nodes, &(struct graph_node){ .start = UINT64_MAX - 1 }, 1);
	nodes = (struct graph_node *)graph->nodes->data;
	graph->span = count ? (struct remote_range){ nodes[0].start, node_end(&nodes[count - 1]) }
			    : (struct remote_range){};
	index_nodes(graph);
}

uint32_t graph_find(const struct graph *graph, remote_addr address)
{
	const uint32_t *cells =
		range_contains(graph->span, address) ? graph->index[address >> REGION_BITS] : NULL;
	if (!cells)
		return NO_NODE;
	const struct graph_node *nodes = (const struct graph_node *)graph->nodes->data;
	uint64_t cell = (address >> CELL_BITS) % CELLS;
	uint32_t low = cells[cell], high = cells[cell + 1];
	// Blocks are often of one size, so the first guess is by proportion.
	for (uint32_t middle = low + (uint32_t)((high - low) * (address % (1 << CELL_BITS)) >> CELL_BITS);
	     low < high; middle = low + (high - low) / 2) {
		if (node_end(&nodes[middle]) <= address)
			low = middle + 1;
		else if (nodes[middle].start > address)
			high = middle;
		else
			return middle;
		uint32_t beside = low > middle ? low : middle - (middle > low);
		if (nodes[beside].start <= address && address < node_end(&nodes[beside]))
			return beside;
	}
	return nodes[low].start <= address && address < node_end(&nodes[low]) ? low : NO_NODE;
}

void scanner_init(struct scanner *scanner, const struct target *target, const struct residency *residency,
		  struct graph *graph)
{
	*scanner = (struct scanner){ target, residency, graph, g_malloc(WINDOW_BYTES), {}, 0 };
}

void scanner_clear(struct scanner *scanner)
{
	scanner->graph->scanned_bytes += scanner->scanned_bytes;
	g_free(scanner->words);
}

static inline void scan_words(struct scanner *scanner, struct remote_range range, pointer_visitor *visit,
			      void *data)
{
	const uint64_t *words = scanner->words + (range.start - scanner->window.start) / WORD;
	const struct remote_range span = scanner->graph->span;
	for (size_t i = 0, count = (range.end - range.start) / WORD; i < count; i++) {
		uint32_t node = words[i] - span.start < span.end - span.start
					? graph_find(scanner->graph, words[i])
					: NO_NODE;
		if (node != NO_NODE)
			visit(data, range.start + i * WORD, node);
	}
	scanner->scanned_bytes += range.end - range.start;
}

void scanner_scan(struct scanner *scanner, struct remote_range range, remote_addr read_to,
		  pointer_visitor *visit, void *data)
{
	range = (struct remote_range){ align_up(range.start, WORD), align_down(range.end, WORD) };
	while (range.start < range.end) {
		if (!range_contains(scanner->window, range.start)) {
			const struct page_run *run = residency_touched_from(scanner->residency, range.start);
			if (!run || (range.start = MAX(range.start, run->range.start)) >= range.end)
				return;
			scanner->window =
				(struct remote_range){ range.start,
						       MIN(MIN(run->range.end, align_up(read_to, WORD)),
							   range.start + WINDOW_BYTES) };
			// A pointer in swap counts too, and so is brought back.
			size_t size_bytes = scanner->window.end - range.start;
			if (!residency_read(scanner->residency, range.start, scanner->words, size_bytes))
				target_read(scanner->target, range.start, scanner->words, size_bytes, NULL);
		}
		struct remote_range part = { range.start, MIN(range.end, scanner->window.end) };
		scan_words(scanner, part, visit, data);
		range.start = part.end;
	}
}

static void add_edge(void *edges, remote_addr, uint32_t node)
{
	if (((GArray *)edges)->len < UINT32_MAX / sizeof node)
		g_array_append_val(edges, node);
}

struct linking {
	const struct scanner *like;
	struct linker {
		struct scanner scanner;
		uint32_t first, end;
		GArray *edges;
	} linkers[MAX_SHARES];
};

[[gnu::flatten]] static void link_share(void *work, struct work_share share)
{
	struct linking *linking = work;
	struct graph *graph = linking->like->graph;
	struct linker linker = { .first = (uint32_t)share_edge(share, graph_size(graph), 0),
				 .end = (uint32_t)share_edge(share, graph_size(graph), 1),
				 .edges = share.index ? g_array_new(FALSE, FALSE, sizeof(uint32_t))
						      : graph->edges };
	scanner_init(&linker.scanner, linking->like->target, linking->like->residency, graph);
	bulk_make_room(linker.edges, (share.index ? linker.end : graph_size(graph)) - linker.first);
	for (uint32_t id = linker.first, last_near = 0; id < linker.end; id++) {
		struct graph_node *node = graph_node(graph, id);
		// One read serves all the blocks that are close behind.
		for (last_near = MAX(last_near, id);
		     graph_node(graph, last_near + 1)->start - node->start < WINDOW_BYTES &&
		     graph_node(graph, last_near + 1)->start - node_end(graph_node(graph, last_near)) <
			     2ULL * ARCH_PAGE_BYTES;)
			last_near++;
		node->first_edge = linker.edges->len;
		scanner_scan(&linker.scanner,
			     (struct remote_range){ node->start, node->start + node->size_bytes },
			     node_end(graph_node(graph, last_near)), add_edge, linker.edges);
	}
	linking->linkers[share.index] = linker;
}

bool graph_link(const struct scanner *like)
{
	struct graph *graph = like->graph;
	struct linking linking = { .like = like };
	struct linker *linkers = linking.linkers;
	unsigned count = helpers_share(like->residency->page_count * ARCH_PAGE_BYTES / LEAST_SHARE_BYTES,
				       link_share, &linking);
	bool fits = true;
	for (struct linker *linker = linkers; linker < linkers + count; linker++) {
		scanner_clear(&linker->scanner);
		g_autoptr(GArray) more = linker > linkers ? linker->edges : NULL;
		fits &= graph->edges->len + (more ? more->len : 0) < UINT32_MAX / sizeof(uint32_t);
		for (uint32_t id = linker->first; more && id < linker->end; id++)
			graph_node(graph, id)->first_edge += graph->edges->len;
		if (more && fits)
			g_array_append_vals(graph->edges, more->data, more->len);
	}
	graph_node(graph, graph_size(graph))->first_edge = graph->edges->len;
	return fits;
}
