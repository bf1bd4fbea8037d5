/* Follows the pointers that a scan has read, to tell what is lost. */
#include "heap/leak_scan.h"
#include "heap/model.h"

#include <string.h>

enum { STEPS_BETWEEN_BREAKS = 1 << 12 };
enum { NODES_AHEAD = 16, EDGES_AHEAD = 8 };

static void count_step(struct leak_scan *scan)
{
	if (++scan->steps % STEPS_BETWEEN_BREAKS == 0 && scan->client->keep_up && !scan->is_void)
		scan->is_void = !scan->client->keep_up(scan->client->data);
}

/** Gives @fate to all that the first @count nodes in @queue lead to and that is lost so far, but for @spared.
 * Adds those to the queue, and returns its length. */
static size_t spread(struct leak_scan *scan, uint32_t *queue, size_t count, enum fate fate, uint32_t spared)
{
	const uint32_t *edges = (const uint32_t *)scan->graph.edges->data;
	const struct graph_node *nodes = graph_node(&scan->graph, 0);
	for (size_t at = 0; at < count && !scan->is_void; at++) {
		count_step(scan);
		__builtin_prefetch(&nodes[queue[MIN(at + NODES_AHEAD, count - 1)]].first_edge);
		if (at + EDGES_AHEAD < count)
			__builtin_prefetch(&edges[nodes[queue[at + EDGES_AHEAD]].first_edge]);
		uint32_t from = queue[at];
		for (uint32_t edge = nodes[from].first_edge; edge < nodes[from + 1].first_edge; edge++) {
			uint32_t to = edges[edge];
			if (scan->fates[to] != FATE_LOST || to == spared)
				continue;
			scan->fates[to] = (uint8_t)fate;
			scan->parents[to] = from;
			queue[count++] = to;
		}
	}
	return count;
}

static struct leak_path trace_back(const struct leak_scan *scan, uint32_t node)
{
	struct leak_path path = { .site = graph_node(&scan->graph, node)->site };
	for (uint32_t later = path.site; !(scan->parents[node] & ROOT_BIT);) {
		node = scan->parents[node];
		uint32_t site = graph_node(&scan->graph, node)->site;
		if (site == later)
			continue;
		// Of a long way, the steps nearest the root are kept.
		memmove(path.steps + 1, path.steps, (MAX_PATH_STEPS - 1) * sizeof *path.steps);
		path.steps[0] = later = site;
		path.step_count = MIN(path.step_count + 1, MAX_PATH_STEPS);
	}
	const struct root *root = &g_array_index(scan->roots, struct root, scan->parents[node] & ~ROOT_BIT);
	path.root = root->at;
	path.root_kind = root->kind;
	return path;
}

/** @queue has the reached nodes, nearest to a root first. */
static GArray *find_paths(const struct leak_scan *scan, const struct heap *heap, const uint32_t *queue,
			  size_t count)
{
	GArray *paths = g_array_new(FALSE, FALSE, sizeof(struct leak_path));
	g_autoptr(GArray) top = heap_top_sites(heap, HEAP_MALLOC, SITE_LIVE_BYTES, MAX_PATHS);
	g_autofree bool *wanted = g_new0(bool, heap->site_count);
	for (guint i = 0; i < top->len; i++)
		wanted[g_array_index(top, uint32_t, i)] = true;
	for (size_t at = 0; at < count && paths->len < top->len; at++) {
		uint32_t node = queue[at], site = graph_node(&scan->graph, node)->site;
		if (wanted[site]) {
			struct leak_path path = trace_back(scan, node);
			g_array_append_val(paths, path);
			wanted[site] = false;
		}
	}
	return paths;
}

static void count_fates(const struct leak_scan *scan, struct heap *heap, struct leak_verdict *verdict)
{
	g_autofree struct loss {
		uint64_t blocks, size_bytes, indirect_bytes;
	} *losses = g_new0(struct loss, heap->site_count);
	for (uint32_t id = 0; id < graph_size(&scan->graph); id++) {
		const struct graph_node *node = graph_node(&scan->graph, id);
		if (!node->site || scan->fates[id] == FATE_REACHED)
			continue;
		if (scan->fates[id] == FATE_SUPPRESSED) {
			verdict->suppressed_blocks++;
			verdict->suppressed_bytes += node->size_bytes;
			continue;
		}
		bool indirect = scan->fates[id] == FATE_INDIRECT;
		losses[node->site].blocks++;
		losses[node->site].size_bytes += node->size_bytes;
		losses[node->site].indirect_bytes += indirect ? node->size_bytes : 0;
		verdict->lost_blocks++;
		verdict->lost_bytes += node->size_bytes;
		verdict->indirect_blocks += indirect;
		verdict->indirect_bytes += indirect ? node->size_bytes : 0;
	}
	for (uint32_t id = 1; id < heap->site_count; id++)
		site_set_losses(heap, id,
				(const uint64_t[]){ losses[id].blocks, losses[id].size_bytes,
						    losses[id].indirect_bytes });
}

static void suppress(struct leak_scan *scan, const struct heap *heap, uint32_t *queue)
{
	const struct leak_client *client = scan->client;
	g_autofree uint8_t *judged = g_new0(uint8_t, heap->site_count); /* 1 + whether it is suppressed */
	size_t count = 0;
	for (uint32_t id = 0; id < graph_size(&scan->graph); id++) {
		uint32_t site = graph_node(&scan->graph, id)->site;
		if (!site || scan->fates[id] != FATE_LOST)
			continue;
		count_step(scan);
		judged[site] = judged[site]
				       ? judged[site]
				       : 1 + client->is_suppressed(client->data, site_at(heap, site)->node);
		if (judged[site] > 1) {
			scan->fates[id] = FATE_SUPPRESSED;
			queue[count++] = id;
		}
	}
	spread(scan, queue, count, FATE_SUPPRESSED, NO_NODE);
}

struct leak_verdict leak_scan_judge(struct leak_scan *scan, struct heap *heap, const struct leak_client *client)
{
	scan->client = client;
	g_autofree uint32_t *queue = g_new(uint32_t, graph_size(&scan->graph) + 1);
	bulk_prefer_huge_block(queue);
	for (guint i = 0; i < scan->roots->len; i++)
		queue[i] = g_array_index(scan->roots, struct root, i).node;
	size_t reached = spread(scan, queue, scan->roots->len, FATE_REACHED, NO_NODE);
	struct leak_verdict verdict = { .scanned_bytes = scan->graph.scanned_bytes,
					.paths = find_paths(scan, heap, queue, reached) };
	if (client->is_suppressed)
		suppress(scan, heap, queue);
	// Of a cycle, one block is lost directly.
	for (uint32_t id = 0; id < graph_size(&scan->graph); id++) {
		if (scan->fates[id] == FATE_LOST) {
			queue[0] = id;
			spread(scan, queue, 1, FATE_INDIRECT, id);
		}
	}
	if (scan->is_void)
		g_clear_pointer(&verdict.paths, g_array_unref);
	else
		count_fates(scan, heap, &verdict);
	return verdict;
}
