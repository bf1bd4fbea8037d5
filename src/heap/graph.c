#include "heap/graph.h"

#include "target/bulk.h"

enum { REGION_BITS = 30, REGIONS = 1 << (47 - REGION_BITS), LEAST_CELL_BITS = 10 };
enum { STRIDE_NODES = 32, NEIGHBOURLY_TRIES = 2 };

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
	nodes = graph_node(graph, 0);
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

[[gnu::flatten]] void graph_find_all(const struct graph *graph, const remote_addr *addresses, size_t count,
				     uint32_t *nodes)
{
	struct search searches[GRAPH_BATCH], *open[GRAPH_BATCH];
	for (size_t i = 0; i < count; i++) {
		__builtin_prefetch(cell_of(graph, searches[i].address = addresses[i]));
		open[i] = &searches[i];
	}
	// The searches take turns, so that their cache misses overlap.
	for (size_t round = 0, left = count; left > 0; round++) {
		size_t turns = left;
		left = 0;
		for (size_t i = 0; i < turns; i++) {
			struct search *search = open[i];
			if (round ? search_step(graph, search) : search_begin(graph, search)) {
				__builtin_prefetch(graph_node(graph, search->guess - (search->guess > 0)));
				__builtin_prefetch(&graph_node(graph, search->guess + 1)->size_bytes);
				open[left++] = search;
			}
		}
	}
	for (size_t i = 0; i < count; i++)
		nodes[i] = searches[i].guess;
}
