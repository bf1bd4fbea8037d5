/* Follows the pointers that a scan has read, to tell what is lost. */
#include "allocators/glibc.h"
#include "heap/leak_scan.h"
#include "heap/model.h"

enum {
	STEPS_BETWEEN_BREAKS = 1 << 12,
	EDGES_BETWEEN_BREAKS = 1 << 20,
	NODES_AHEAD = 24,
	EDGES_AHEAD = 12,
	SPREAD_BATCH = 128,
	LOOKUP_BATCH = 32,
	NAMED_HOPS = 256
};

struct visit {
	uint32_t node;
	uint32_t from; /* a place in the same queue */
};

static void take_break(struct leak_scan *scan)
{
	if (scan->client->keep_up && !scan->is_void)
		scan->is_void = !scan->client->keep_up(scan->client->data);
}

static void count_step(struct leak_scan *scan)
{
	if (++scan->steps % STEPS_BETWEEN_BREAKS == 0)
		take_break(scan);
}

/** Finds the first edges of the nodes from @node to the end of @share, and returns the next node. */
static uint32_t index_share(struct leak_scan *scan, const struct edge_share *share, uint32_t node)
{
	const struct pointer_line *lines = share->lines.base;
	uint32_t edge = (uint32_t)share->first_edge, *first_edges = scan->first_edges;
	for (size_t i = 0; i < share->line_count; i++) {
		const struct graph_line line = graph_line(&scan->graph, lines[i].address);
		for (count_step(scan); node < line.first_node; count_step(scan))
			first_edges[node++] = edge;
		for (uint64_t starts = line.starts; starts; starts &= starts - 1)
			first_edges[node++] =
				edge + (uint32_t)__builtin_popcountll(lines[i].words & ~starts & (starts - 1));
		edge += (uint32_t)__builtin_popcountll(lines[i].words);
	}
	return node;
}

/** What the process need not wait for. */
static void index_edges(struct leak_scan *scan)
{
	struct graph *graph = &scan->graph;
	for (size_t first = 0; first < graph->edge_count; first += EDGES_BETWEEN_BREAKS) {
		graph_settle_edges(graph, first, MIN(first + EDGES_BETWEEN_BREAKS, graph->edge_count));
		take_break(scan);
	}
	// Nothing is to follow the edges that lead nowhere.
	fate_give(scan->fates, graph->node_count, FATE_REACHED);
	scan->first_edges = g_new(uint32_t, graph->node_count + 1);
	bulk_prefer_huge_block(scan->first_edges);
	uint32_t node = 0;
	for (size_t i = 0; i < MAX_SHARES; i++) {
		node = index_share(scan, &graph->shares[i], node);
		segment_free(&graph->shares[i].lines);
	}
	for (; node <= graph->node_count; node++) {
		count_step(scan);
		scan->first_edges[node] = (uint32_t)graph->edge_count;
	}
}

/** Nothing that a free chunk points to is reached through it. */
static void cut_off(void *data, remote_addr chunk)
{
	struct leak_scan *scan = data;
	const remote_addr block = chunk + CHUNK_HEADER_BYTES;
	const struct graph_line line = graph_line(&scan->graph, block);
	if (!(line.starts & ~line.tracked & graph_bit(block)))
		return;
	const uint32_t node = graph_node_at(&line, block);
	uint32_t *edges = scan->graph.edges.base;
	for (uint32_t edge = scan->first_edges[node]; edge < scan->first_edges[node + 1]; edge++)
		edges[edge] = scan->graph.node_count;
	fate_give(scan->fates, node, FATE_REACHED);
	count_step(scan);
}

/** False if they are corrupt. */
static bool cut_off_fast_bins(struct leak_scan *scan)
{
	const struct residency *residency = scan->scanner.residency;
	while (glibc_bins_follow(scan->bins))
		take_break(scan);
	for (const struct page_run *run = residency_run_from(residency, 0); run < residency_end(residency);
	     run++)
		glibc_bins_visit(scan->bins, run->range, cut_off, scan);
	bool are_whole = glibc_bins_are_whole(scan->bins);
	g_clear_pointer(&scan->bins, glibc_bins_free);
	return are_whole || scan->census->unread_allocator;
}

/** Gives @fate to all that the first @count nodes in @queue lead to and that is lost so far, but for @spared.
 * Adds those to the queue, and returns its length. */
static size_t spread(struct leak_scan *scan, struct visit *queue, size_t count, enum fate fate, uint32_t spared)
{
	const uint32_t *edges = scan->graph.edges.base, *first_edges = scan->first_edges;
	uint64_t *fates = scan->fates;
	for (size_t at = 0, edge = 0, end = 0; (at < count || edge < end) && !scan->is_void;) {
		// The first loop only starts the cache misses, so that they overlap.
		struct visit found[SPREAD_BATCH];
		size_t found_count = 0;
		while (found_count < SPREAD_BATCH && (edge < end || at < count)) {
			count_step(scan);
			if (edge < end) {
				__builtin_prefetch(&fates[edges[edge] / FATES_IN_WORD]);
				found[found_count++] = (struct visit){ edges[edge++], (uint32_t)at - 1 };
				continue;
			}
			if (at + NODES_AHEAD < count) {
				__builtin_prefetch(&first_edges[queue[at + NODES_AHEAD].node]);
				__builtin_prefetch(&edges[first_edges[queue[at + EDGES_AHEAD].node]]);
			}
			edge = first_edges[queue[at].node];
			end = first_edges[queue[at++].node + 1];
		}
		for (const struct visit *next = found; next < found + found_count; next++) {
			bool is_new = (fate_of(fates, next->node) == FATE_LOST) & (next->node != spared);
			fate_give(fates, next->node, is_new ? fate : FATE_LOST);
			queue[count] = *next;
			count += is_new;
		}
	}
	return count;
}

/** The block at @start as the scan saw it. It has no cohort if it is not tracked, or has been freed since. */
static struct live_block scanned_block(const struct leak_scan *scan, const struct heap *heap, remote_addr start)
{
	struct live_block block = live_table_get(&heap->live, start);
	return block.cohort && cohort_at(heap, block.cohort)->born_ms < scan->sealed_ms ? block
											: (struct live_block){};
}

/** 0 if it is not known. */
static uint32_t site_of(const struct leak_scan *scan, const struct heap *heap, uint32_t node)
{
	uint32_t cohort = scanned_block(scan, heap, scanner_tracked_start(&scan->scanner, node)).cohort;
	return cohort ? cohort_at(heap, cohort)->site : 0;
}

static struct leak_path trace_back(const struct leak_scan *scan, const struct heap *heap,
				   const struct visit *queue, size_t at, uint32_t site)
{
	// Of a long way, the steps nearest the root are kept.
	uint32_t hops[NAMED_HOPS];
	size_t count = 0;
	for (; at >= scan->roots->len; count++)
		hops[count % NAMED_HOPS] = queue[at = queue[at].from].node;
	const struct root *root = &g_array_index(scan->roots, struct root, at);
	struct leak_path path = { .site = site, .root_kind = root->kind, .root = root->at };
	bool is_cut = false;
	for (size_t i = 0; i < MIN(count, NAMED_HOPS) && !is_cut; i++) {
		uint32_t step = site_of(scan, heap, hops[(count - 1 - i) % NAMED_HOPS]);
		if (path.step_count && path.steps[path.step_count - 1] == step)
			continue;
		is_cut = path.step_count == MAX_PATH_STEPS;
		if (!is_cut)
			path.steps[path.step_count++] = step;
	}
	path.step_count -= !is_cut && path.step_count && path.steps[path.step_count - 1] == site;
	return path;
}

/** @queue has the reached nodes, nearest to a root first. */
static GArray *find_paths(struct leak_scan *scan, const struct heap *heap, const struct visit *queue,
			  size_t count)
{
	g_autofree uint8_t *ranks = g_new0(uint8_t, scan->graph.node_count + 1); /* 1 + that of an example */
	bool wanted[1 + MAX_PATHS] = {};
	guint wanted_count = 0;
	for (guint i = 0; i < scan->examples->len; i++) {
		const struct example example = g_array_index(scan->examples, struct example, i);
		const struct graph_line line = graph_line(&scan->graph, example.address);
		uint32_t node = graph_node_at(&line, example.address);
		if (fate_of(scan->fates, node) != FATE_REACHED ||
		    graph_byte_node(&scan->graph, example.address) != NO_NODE)
			continue;
		ranks[node] = (uint8_t)(example.rank + 1);
		wanted_count += !wanted[ranks[node]];
		wanted[ranks[node]] = true;
	}
	GArray *paths = g_array_new(FALSE, FALSE, sizeof(struct leak_path));
	for (size_t at = 0; at < count && paths->len < wanted_count; at++) {
		count_step(scan);
		uint8_t rank = ranks[queue[at].node];
		if (wanted[rank]) {
			struct leak_path path = trace_back(scan, heap, queue, at,
							   g_array_index(scan->top_sites, uint32_t, rank - 1));
			g_array_append_val(paths, path);
			wanted[rank] = false;
		}
	}
	return paths;
}

/** The first node from @node on that no root leads to, or the number of nodes. */
static uint32_t next_unreached(const struct leak_scan *scan, uint32_t node)
{
	static constexpr uint64_t all_reached = UINT64_MAX / ((1 << FATE_BITS) - 1) * FATE_REACHED;
	while (node < scan->graph.node_count && fate_of(scan->fates, node) == FATE_REACHED)
		node += node % FATES_IN_WORD == 0 && scan->fates[node / FATES_IN_WORD] == all_reached
				? FATES_IN_WORD
				: 1;
	return node;
}

typedef void block_visitor(void *data, uint32_t node, uint32_t site, uint64_t size_bytes);

/** Visits the tracked blocks that no root leads to. One that the process has freed since was not lost. */
static void visit_unreached(struct leak_scan *scan, const struct heap *heap, block_visitor *visit, void *data)
{
	for (uint32_t next = next_unreached(scan, 0); next < scan->graph.node_count && !scan->is_void;) {
		uint32_t nodes[LOOKUP_BATCH], count = 0;
		remote_addr starts[LOOKUP_BATCH];
		for (; count < LOOKUP_BATCH && next < scan->graph.node_count;
		     next = next_unreached(scan, next + 1)) {
			count_step(scan);
			starts[count] = scanner_tracked_start(&scan->scanner, next);
			live_table_prefetch(&heap->live, live_hash(starts[count]));
			nodes[count++] = next;
		}
		for (uint32_t i = 0; i < count; i++) {
			struct live_block block = scanned_block(scan, heap, starts[i]);
			const struct cohort *cohort = cohort_at(heap, block.cohort);
			// What a child has inherited is its parent's to lose.
			if (block.cohort && (scan->moment != SCAN_BEFORE_EXEC ||
					     thread_at(heap, cohort->thread)->serial > heap->inherited_serial))
				visit(data, nodes[i], cohort->site, block.size_bytes);
		}
	}
}

/** What is known of the sites that there were when the verdict was begun. */
struct judgement {
	struct leak_scan *scan;
	const struct heap *heap;
	struct leak_verdict verdict;
	struct visit *queue;
	size_t queued;
	struct loss {
		uint64_t blocks, size_bytes, indirect_bytes;
		bool was_matched, is_suppressed;
	} *losses;
};

static void suppress(void *data, uint32_t node, uint32_t site, uint64_t)
{
	struct judgement *judgement = data;
	const struct leak_client *client = judgement->scan->client;
	if (fate_of(judgement->scan->fates, node) != FATE_LOST)
		return;
	struct loss *loss = &judgement->losses[site];
	if (!loss->was_matched)
		loss->is_suppressed = client->is_suppressed(client->data, site_at(judgement->heap, site)->node);
	loss->was_matched = true;
	if (loss->is_suppressed) {
		fate_give(judgement->scan->fates, node, FATE_SUPPRESSED);
		judgement->queue[judgement->queued++].node = node;
	}
}

static void count_block(void *data, uint32_t node, uint32_t site, uint64_t size_bytes)
{
	struct judgement *judgement = data;
	struct leak_verdict *verdict = &judgement->verdict;
	enum fate fate = fate_of(judgement->scan->fates, node);
	if (fate == FATE_SUPPRESSED) {
		verdict->suppressed_blocks++;
		verdict->suppressed_bytes += size_bytes;
		return;
	}
	bool indirect = fate == FATE_INDIRECT;
	judgement->losses[site].blocks++;
	judgement->losses[site].size_bytes += size_bytes;
	judgement->losses[site].indirect_bytes += indirect ? size_bytes : 0;
	verdict->lost_blocks++;
	verdict->lost_bytes += size_bytes;
	verdict->indirect_blocks += indirect;
	verdict->indirect_bytes += indirect ? size_bytes : 0;
}

struct leak_verdict leak_scan_judge(struct leak_scan *scan, struct heap *heap, const struct leak_client *client)
{
	scan->client = client;
	index_edges(scan);
	if (scan->bins && !cut_off_fast_bins(scan))
		return (struct leak_verdict){ .failure = scan->is_void
								 ? NULL
								 : "not all of the older blocks could be "
								   "found: a fast bin of glibc's is corrupt" };
	g_autofree struct visit *queue = g_new(struct visit, scan->graph.node_count + 1);
	bulk_prefer_huge_block(queue);
	uint32_t site_count = heap->site_count;
	g_autofree struct loss *losses = g_new0(struct loss, site_count);
	struct judgement judgement = {
		scan,
		heap,
		{ .scanned_bytes = scan->scanner.scanned_bytes, .unread_bytes = scan->unread_bytes },
		queue,
		0,
		losses
	};
	for (guint i = 0; i < scan->roots->len; i++)
		queue[i].node = g_array_index(scan->roots, struct root, i).node;
	g_autoptr(GArray) paths =
		find_paths(scan, heap, queue, spread(scan, queue, scan->roots->len, FATE_REACHED, NO_NODE));
	if (client->is_suppressed)
		visit_unreached(scan, heap, suppress, &judgement);
	spread(scan, queue, judgement.queued, FATE_SUPPRESSED, NO_NODE);
	// Of a cycle, one block is lost directly.
	for (uint32_t node = next_unreached(scan, 0); node < scan->graph.node_count;
	     node = next_unreached(scan, node + 1)) {
		queue[0].node = node;
		spread(scan, queue, fate_of(scan->fates, node) == FATE_LOST, FATE_INDIRECT, node);
	}
	visit_unreached(scan, heap, count_block, &judgement);
	if (scan->is_void)
		return (struct leak_verdict){};
	for (uint32_t id = 1; id < site_count; id++)
		site_set_losses(heap, id,
				(const uint64_t[]){ losses[id].blocks, losses[id].size_bytes,
						    losses[id].indirect_bytes });
	judgement.verdict.paths = g_steal_pointer(&paths);
	return judgement.verdict;
}
