#include "heap/scanner.h"

#include "target/bulk.h"

enum { WINDOW_BYTES = 256 << 10, LEAST_SHARE_BYTES = 16 << 20, WORD = sizeof(uint64_t) };
enum { MAX_EDGES = UINT32_MAX / sizeof(uint32_t) - GRAPH_BATCH };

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
	for (size_t i = 0, count = (range.end - range.start) / WORD; i < count; i++)
		if (words[i] - span.start < span.end - span.start)
			visit(data, range.start + i * WORD, words[i]);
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

/** One thread's share of the nodes. */
struct linker {
	struct scanner scanner;
	uint32_t first, end;
	uint32_t current, unnumbered; /* the node that is being scanned, and the first with no @first_edge */
	GArray *edges;
	size_t count;
	uint32_t sources[GRAPH_BATCH];
	remote_addr pointers[GRAPH_BATCH];
};

struct linking {
	const struct scanner *like;
	struct linker linkers[MAX_SHARES];
};

static void number_nodes(struct linker *linker, uint32_t end, uint32_t first_edge)
{
	while (linker->unnumbered < end)
		graph_node(linker->scanner.graph, linker->unnumbered++)->first_edge = first_edge;
}

[[gnu::noinline]] static void add_edges(struct linker *linker)
{
	uint32_t targets[GRAPH_BATCH], found = 0;
	graph_find_all(linker->scanner.graph, linker->pointers, linker->count, targets);
	for (size_t i = 0; i < linker->count; i++) {
		number_nodes(linker, linker->sources[i] + 1, linker->edges->len + found);
		targets[found] = targets[i];
		found += targets[found] != NO_NODE;
	}
	if (linker->edges->len < MAX_EDGES)
		g_array_append_vals(linker->edges, targets, found);
	linker->count = 0;
}

static void note_pointer(void *data, remote_addr, remote_addr pointer)
{
	struct linker *linker = data;
	linker->sources[linker->count] = linker->current;
	linker->pointers[linker->count] = pointer;
	if (++linker->count == GRAPH_BATCH)
		add_edges(linker);
}

[[gnu::flatten]] static void link_share(void *work, struct work_share share)
{
	struct linking *linking = work;
	struct graph *graph = linking->like->graph;
	struct linker linker = { .first = (uint32_t)share_edge(share, graph_size(graph), 0),
				 .end = (uint32_t)share_edge(share, graph_size(graph), 1),
				 .edges = share.index ? g_array_new(FALSE, FALSE, sizeof(uint32_t))
						      : graph->edges };
	linker.unnumbered = linker.first;
	scanner_init(&linker.scanner, linking->like->target, linking->like->residency, graph);
	bulk_make_room(linker.edges, (share.index ? linker.end : graph_size(graph)) - linker.first);
	for (uint32_t id = linker.first, last_near = 0; id < linker.end; id++) {
		const struct graph_node *node = graph_node(graph, id);
		// One read serves all the blocks that are close behind.
		for (last_near = MAX(last_near, id);
		     graph_node(graph, last_near + 1)->start - node->start < WINDOW_BYTES &&
		     graph_node(graph, last_near + 1)->start - node_end(graph_node(graph, last_near)) <
			     2ULL * ARCH_PAGE_BYTES;)
			last_near++;
		linker.current = id;
		scanner_scan(&linker.scanner,
			     (struct remote_range){ node->start, node->start + node->size_bytes },
			     node_end(graph_node(graph, last_near)), note_pointer, &linker);
	}
	add_edges(&linker);
	number_nodes(&linker, linker.end, linker.edges->len);
	linking->linkers[share.index] = linker;
}

bool scanner_link_graph(const struct scanner *like)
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
		fits &= graph->edges->len + (more ? more->len : 0) < MAX_EDGES;
		for (uint32_t id = linker->first; more && id < linker->end; id++)
			graph_node(graph, id)->first_edge += graph->edges->len;
		if (more && fits)
			g_array_append_vals(graph->edges, more->data, more->len);
	}
	graph_node(graph, graph_size(graph))->first_edge = graph->edges->len;
	return fits;
}
