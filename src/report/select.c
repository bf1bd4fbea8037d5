#include "report/report.h"

#include <string.h>

#define COUNTER_MEASURE(name, counter)                                                                         \
	static int64_t name(const struct snapshot_site *site)                                                  \
	{                                                                                                      \
		return (int64_t)MIN(site->counters[counter], INT64_MAX);                                       \
	}

COUNTER_MEASURE(live_bytes, SITE_LIVE_BYTES)
COUNTER_MEASURE(total_bytes, SITE_BYTES)
COUNTER_MEASURE(calls, SITE_CALLS)
COUNTER_MEASURE(largest, SITE_LARGEST)
COUNTER_MEASURE(peak_bytes, SITE_PEAK_BYTES)
COUNTER_MEASURE(temporaries, SITE_TEMPORARY)

static int64_t growth(const struct snapshot_site *site)
{
	return (int64_t)(site->counters[SITE_LIVE_BYTES] - site->first_live_bytes);
}

const struct ranking rankings[] = {
	{ "live", "live bytes", live_bytes },
	{ "total", "bytes allocated in all", total_bytes },
	{ "calls", "number of allocations", calls },
	{ "largest", "largest block", largest },
	{ "peak", "their own peak", peak_bytes },
	{ "temporary", "number of temporaries", temporaries },
	{ "growth", "growth since the first snapshot", growth },
	{ "pinned", "pinned bytes", NULL },
	{ "lost", "unreachable bytes", NULL },
	{ 0 },
};

const struct report_format report_formats[] = {
	{ "text", report_text, report_text_list },
	{ "json", report_json, report_json_list },
	{ 0 },
};

static bool contains(const char *text, const char *part)
{
	return text && strcasestr(text, part);
}

/** For each node, whether a frame from there to the root has @filter in its function, file or module. */
static bool *match_nodes(const struct snapshot *snap, const char *filter)
{
	g_autofree bool *locations = g_new0(bool, snap->locations->len);
	for (guint id = 0; id < snap->locations->len; id++) {
		const struct snapshot_location *location = SNAPSHOT_ROW(snap, locations, snapshot_location, id);
		for (uint32_t i = 0; i < location->frame_count; i++) {
			const struct snapshot_frame *frame =
				SNAPSHOT_ROW(snap, frames, snapshot_frame, location->first_frame + i);
			locations[id] |= contains(frame->function, filter) || contains(frame->file, filter) ||
					 contains(frame->module, filter);
		}
	}
	bool *nodes = g_new0(bool, snap->nodes->len);
	for (guint id = 1; id < snap->nodes->len; id++) {
		const struct snapshot_node *node = SNAPSHOT_ROW(snap, nodes, snapshot_node, id);
		nodes[id] = nodes[node->parent] || locations[node->location];
	}
	return nodes;
}

struct ranked {
	int64_t measure;
	uint64_t bytes;
	uint32_t index;
	uint8_t heap;
};

static int compare_ranked(const void *left, const void *right)
{
	const struct ranked *a = left, *b = right;
	if (a->heap != b->heap)
		return a->heap - b->heap;
	if (a->measure != b->measure)
		return a->measure > b->measure ? -1 : 1;
	if (a->bytes != b->bytes)
		return a->bytes > b->bytes ? -1 : 1;
	return a->index < b->index ? -1 : 1;
}

GPtrArray *report_select(const struct snapshot *snap, const struct report_options *options)
{
	g_autofree bool *matches = options->filter ? match_nodes(snap, options->filter) : NULL;
	g_autofree struct ranked *ranked = g_new(struct ranked, snap->sites->len + 1);
	guint count = 0;
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		if (!matches || matches[site->node])
			ranked[count++] = (struct ranked){ options->ranking->measure(site),
							   site->counters[SITE_BYTES], i, site->heap };
	}
	qsort(ranked, count, sizeof *ranked, compare_ranked);
	GPtrArray *sites = g_ptr_array_sized_new(count);
	for (guint i = 0; i < count; i++)
		g_ptr_array_add(sites, SNAPSHOT_ROW(snap, sites, snapshot_site, ranked[i].index));
	return sites;
}
