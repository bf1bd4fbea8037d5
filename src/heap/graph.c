#include "heap/graph.h"

#include "target/bulk.h"

#include <string.h>

enum { REGION_BITS = 30, REGIONS = 1 << (47 - REGION_BITS), LEAST_CELL_BITS = 10 };
enum { WINDOW_BYTES = 256 << 10, STRIDE_NODES = 32, LEAST_SHARE_BYTES = 16 << 20, WORD = sizeof(uint64_t) };
enum { NEIGHBOURLY_TRIES = 2, SEARCH_BATCH = 128, MAX_EDGES = UINT32_MAX / sizeof(uint32_t) - SEARCH_BATCH };

/** A GiB of addresses, in about as many cells as it has nodes. */
struct graph_region {
	uint32_t cell_bits;
	uint32_t cells[]; /* for each, and for the region's end: the first node that ends after its start */
};

void graph_init(struct graph *graph)
{
	*graph = (struct graph){ .nodes = g_array_new(FALSE, FALSE, sizeof(struct graph_node)),
				 .edges = g_array_new(FALSE, FALSE, sizeof(uint32_t)),
				 .index = g_new0(struct graph_region *, REGIONS) };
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
		uint32_t nodes = graph_skip(graph, next, (region + 1) << REGION_BITS) - next;
		uint32_t bits = REGION_BITS - MIN(g_bit_storage(nodes), REGION_BITS - LEAST_CELL_BITS);
		size_t count = (1U << (REGION_BITS - bits)) + 1;
		struct graph_region *made = graph->index[region] =
			g_malloc(sizeof *made + count * sizeof *made->cells);
		bulk_prefer_huge_block(made);
		made->cell_bits = bits;
		for (uint64_t cell = 0; cell < count; cell++)
			made->cells[cell] = next =
				graph_skip(graph, next, (region << REGION_BITS) + (cell << bits));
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

/** The node with @address is from @low to @high, if there is one. @guess is the next to try, then the result.
 */
struct search {
	remote_addr address;
	uint32_t low, high, guess;
};

/** NULL if no node is near @address. */
static const uint32_t *cell_of(const struct graph *graph, remote_addr address)
{
	const struct graph_region *region =
		range_contains(graph->span, address) ? graph->index[address >> REGION_BITS] : NULL;
	return region ? &region->cells[address % (1 << REGION_BITS) >> region->cell_bits] : NULL;
}

/** Like search_step(), it returns whether there is more to do. */
static bool search_begin(const struct graph *graph, struct search *search)
{
	const uint32_t *cell = cell_of(graph, search->address);
	search->guess = NO_NODE;
	if (!cell)
		return false;
	search->low = cell[0];
	search->high = cell[1];
	// Blocks are often of one size, so the first guess is by proportion.
	uint32_t bits = graph->index[search->address >> REGION_BITS]->cell_bits;
	search->guess = cell[0] + (uint32_t)((cell[1] - cell[0]) * (search->address % (1U << bits)) >> bits);
	return true;
}

/** Tries the guess, and then its neighbours, which come with it into the cache. */
static bool search_step(const struct graph *graph, struct search *search)
{
	for (int tries = 0; tries < NEIGHBOURLY_TRIES; tries++) {
		const struct graph_node *node = graph_node(graph, search->guess);
		bool is_below = search->address < node->start;
		if (!is_below && search->address < node_end(node))
			return false;
		if (search->guess == (is_below ? search->low : search->high)) {
			search->guess = NO_NODE;
			return false;
		}
		if (is_below)
			search->high = --search->guess;
		else
			search->low = ++search->guess;
	}
	search->guess = search->low + (search->high - search->low) / 2;
	return true;
}

uint32_t graph_find(const struct graph *graph, remote_addr address)
{
	struct search search = { .address = address };
	for (bool goes_on = search_begin(graph, &search); goes_on;)
		goes_on = search_step(graph, &search);
	return search.guess;
}

/** Takes them in turns, so that their cache misses overlap. */
static void search_all(const struct graph *graph, struct search *searches, size_t count)
{
	struct search *open[SEARCH_BATCH];
	for (size_t round = 0, left = 0; count > 0; round++, count = left, left = 0) {
		for (size_t i = 0; i < count; i++) {
			struct search *search = round ? open[i] : &searches[i];
			if (round ? search_step(graph, search) : search_begin(graph, search)) {
				__builtin_prefetch(graph_node(graph, search->guess - (search->guess > 0)));
				__builtin_prefetch(&graph_node(graph, search->guess + 1)->size_bytes);
				open[left++] = search;
			}
		}
	}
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
	uint32_t sources[SEARCH_BATCH];
	struct search searches[SEARCH_BATCH];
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

[[gnu::noinline, gnu::flatten]] static void add_edges(struct linker *linker)
{
	search_all(linker->scanner.graph, linker->searches, linker->count);
	uint32_t targets[SEARCH_BATCH], found = 0;
	for (size_t i = 0; i < linker->count; i++) {
		number_nodes(linker, linker->sources[i] + 1, linker->edges->len + found);
		targets[found] = linker->searches[i].guess;
		found += targets[found] != NO_NODE;
	}
	if (linker->edges->len < MAX_EDGES)
		g_array_append_vals(linker->edges, targets, found);
	linker->count = 0;
}

static void note_pointer(void *data, remote_addr, remote_addr pointer)
{
	struct linker *linker = data;
	__builtin_prefetch(cell_of(linker->scanner.graph, pointer));
	linker->sources[linker->count] = linker->current;
	linker->searches[linker->count].address = pointer;
	if (++linker->count == SEARCH_BATCH)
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
		fits &= graph->edges->len + (more ? more->len : 0) < MAX_EDGES;
		for (uint32_t id = linker->first; more && id < linker->end; id++)
			graph_node(graph, id)->first_edge += graph->edges->len;
		if (more && fits)
			g_array_append_vals(graph->edges, more->data, more->len);
	}
	graph_node(graph, graph_size(graph))->first_edge = graph->edges->len;
	return fits;
}
