#include "heap/graph.h"

#include "target/bulk.h"

#include <string.h>

enum {
	REGION_BITS = 30,
	CELL_BITS = 16,
	REGIONS = 1 << (47 - REGION_BITS),
	CELLS = 1 << (REGION_BITS - CELL_BITS)
};
enum {
	WINDOW_BYTES = 256 << 10,
	RANK_BITS = 2,
	MAX_LINKERS = 8,
	LEAST_SHARE_BYTES = 16 << 20,
	WORD = sizeof(uint64_t)
};

void graph_init(struct graph *graph)
{
	*graph = (struct graph){ .nodes = g_array_new(FALSE, FALSE, sizeof(struct graph_node)),
				 .edges = g_array_new(FALSE, FALSE, sizeof(uint32_t)),
				 .index = g_new0(uint32_t *, REGIONS) };
}

void graph_add(struct graph *graph, remote_addr start, uint64_t size_bytes, uint32_t site)
{
	// Until they are arranged, the low bits order those that start together: unseen, removed, seen.
	uint64_t rank = site ? 2 : size_bytes == UINT64_MAX;
	g_array_append_vals(graph->nodes,
			    &(struct graph_node){ start << RANK_BITS | rank, size_bytes, site, 0 }, 1);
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

void graph_arrange(struct graph *graph)
{
	bulk_sort_unstably(graph->nodes);
	struct graph_node *nodes = (struct graph_node *)graph->nodes->data;
	uint32_t count = 0;
	for (guint i = 0; i < graph->nodes->len; i++) {
		nodes[i].start >>= RANK_BITS;
		struct graph_node *last = count ? &nodes[count - 1] : NULL;
		bool overlaps = last && node_end(last) > nodes[i].start;
		if (overlaps && !last->site)
			count--;
		else if (overlaps && nodes[i].site)
			last->size_bytes = nodes[i].start - last->start;
		if (nodes[i].size_bytes >> 47 == 0 && node_end(&nodes[i]) >> 47 == 0 &&
		    (nodes[i].site || !overlaps || !last->site))
			nodes[count++] = nodes[i];
	}
	g_array_set_size(graph->nodes, count);
	g_array_append_vals(graph->nodes, &(struct graph_node){ .start = UINT64_MAX - 1 }, 1);
	nodes = (struct graph_node *)graph->nodes->data;
	graph->span = count ? (struct remote_range){ nodes[0].start, node_end(&nodes[count - 1]) }
			    : (struct remote_range){};
	for (uint32_t i = 0, next = 0; i < count; i++) {
		for (uint64_t region = nodes[i].start >> REGION_BITS;
		     region <= (node_end(&nodes[i]) - 1) >> REGION_BITS; region++) {
			if (graph->index[region])
				continue;
			uint32_t *cells = graph->index[region] = g_new(uint32_t, CELLS + 1);
			for (uint64_t cell = 0; cell <= CELLS; cell++) {
				while (node_end(&nodes[next]) <= (region << REGION_BITS) + (cell << CELL_BITS))
					next++;
				cells[cell] = next;
			}
		}
	}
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

/** One thread's share of the nodes. */
struct linker {
	struct scanner scanner;
	uint32_t first, end;
	GArray *edges;
	GThreadPool *thread;
};

static void link_share(void *job, void *)
{
	struct linker *linker = job;
	const struct graph *graph = linker->scanner.graph;
	struct scanner scanner = linker->scanner;
	bulk_make_room(linker->edges, linker->end - linker->first);
	for (uint32_t id = linker->first, last_near = 0; id < linker->end; id++) {
		struct graph_node *node = graph_node(graph, id);
		// One read serves all the blocks that are close behind.
		for (last_near = MAX(last_near, id);
		     graph_node(graph, last_near + 1)->start - node->start < WINDOW_BYTES &&
		     graph_node(graph, last_near + 1)->start - node_end(graph_node(graph, last_near)) <
			     2ULL * ARCH_PAGE_BYTES;)
			last_near++;
		node->first_edge = linker->edges->len;
		scanner_scan(&scanner, (struct remote_range){ node->start, node->start + node->size_bytes },
			     node_end(graph_node(graph, last_near)), add_edge, linker->edges);
	}
	linker->scanner = scanner;
}

bool graph_link(const struct scanner *like)
{
	struct graph *graph = like->graph;
	struct linker linkers[MAX_LINKERS];
	uint64_t worthwhile = like->residency->page_count * ARCH_PAGE_BYTES / LEAST_SHARE_BYTES;
	uint64_t count = CLAMP(MIN(worthwhile, g_get_num_processors()), 1, MAX_LINKERS);
	for (uint64_t i = 0; i < count; i++) {
		linkers[i] = (struct linker){ .first = (uint32_t)(graph_size(graph) * i / count),
					      .end = (uint32_t)(graph_size(graph) * (i + 1) / count),
					      .edges = i ? g_array_new(FALSE, FALSE, sizeof(uint32_t))
							 : graph->edges };
		scanner_init(&linkers[i].scanner, like->target, like->residency, graph);
		linkers[i].thread = helper_start(link_share, &linkers[i]);
	}
	for (uint64_t i = 0; i < count; i++)
		helper_finish(linkers[i].thread);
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
