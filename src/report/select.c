#include "report/report.h"

#include <string.h>

enum { MAX_INSERTED = 500, SITES_AHEAD = 24 };

#define NO_SITE UINT32_MAX

const struct ranking rankings[] = {
	{ "live", "live bytes", "live_bytes", SITE_LIVE_BYTES, false, false },
	{ "total", "bytes allocated in all", "bytes", SITE_BYTES, false, false },
	{ "calls", "number of allocations", "calls", SITE_CALLS, true, false },
	{ "largest", "largest block", "largest", SITE_LARGEST, false, false },
	{ "peak", "peak bytes", "peak_bytes", SITE_PEAK_BYTES, false, false },
	{ "temporary", "number of temporaries", "temporary", SITE_TEMPORARY, true, false },
	{ "growth", "growth since the first snapshot", "live_bytes", SITE_LIVE_BYTES, false, true },
	{ "resident", "resident bytes", "resident_bytes", SITE_RESIDENT_BYTES, false, false },
	{ "pinned", "pinned bytes", "pinned_bytes", SITE_PINNED_BYTES, false, false },
	{ "lost", "unreachable bytes", "lost_bytes", SITE_LOST_BYTES, false, false },
	{},
};

struct word ranking_word(const struct ranking *ranking, int64_t value)
{
	return ranking->is_growth ? word_signed_bytes(value)
				  : (ranking->is_count ? word_count : word_bytes)((uint64_t)value);
}

/** NULL, or why a snapshot with @facts has not measured @counter. */
static const char *why_unmeasured(const json_t *facts, enum site_counter counter)
{
	bool is_verdict = counter >= SITE_LOST_BLOCKS && counter <= SITE_INDIRECT_BYTES;
	if (facts_number(facts, "capture.sample_bytes") &&
	    (is_verdict || counter == SITE_TEMPORARY || counter == SITE_PINNED_BYTES))
		return "that needs every block, and this was recorded with --sample";
	if (is_verdict && !facts_get(facts, "leaks.lost_bytes"))
		return "no scan for leaks was made for this snapshot; record with --leaks";
	if ((counter == SITE_RESIDENT_BYTES || counter == SITE_PINNED_BYTES) &&
	    !facts_get(facts, "site_details"))
		return "the process's pages were not read for this snapshot";
	if (counter == SITE_PINNED_BYTES && !facts_get(facts, "rss.parts.free_pinned"))
		return "memspy cannot tell what is free in this allocator's pages";
	return NULL;
}

bool report_measures(const json_t *facts, enum site_counter counter)
{
	if (facts_get(facts, "old"))
		return !why_unmeasured(facts_get(facts, "old"), counter) &&
		       !why_unmeasured(facts_get(facts, "new"), counter);
	return !why_unmeasured(facts, counter);
}

bool report_can_rank(const json_t *facts, const struct report_options *options, GError **error)
{
	const char *why = why_unmeasured(facts, options->ranking->counter);
	if (why)
		return fail(error, ERROR_FAILED, "cannot rank by %s: %s", options->ranking->description, why);
	const char *name = NULL;
	json_t *heap = NULL;
	g_autoptr(GString) names = g_string_new(NULL);
	json_object_foreach (facts_get(facts, "heaps"), name, heap) {
		if (!options->heap || g_ascii_strcasecmp(name, options->heap) == 0)
			return true;
		g_string_append_printf(names, "%s%s", names->len ? ", " : "; it has ", name);
	}
	return !options->heap ||
	       fail(error, ERROR_USAGE, "--heap: the recording has no heap '%s'%s", options->heap, names->str);
}

bool report_lacks_a_heap(const json_t *facts)
{
	enum { HEAP_SIGN_BYTES = 256 << 10 };
	const json_t *capture = facts_get(facts, "capture");
	bool lacks_allocator = json_is_true(facts_get(capture, "lacks_allocator"));
	if (facts_number(capture, "unmeasured_programs") != lacks_allocator ||
	    facts_number(capture, "lost_events") || facts_get(capture, "failure"))
		return false;
	// It has ended before it could be probed, or while it was being loaded.
	if (json_is_true(facts_get(capture, "unborn")) && !json_is_true(facts_get(capture, "attached")))
		return true;
	const json_t *mappings = facts_get(facts, "mappings");
	for (size_t i = 0; i < json_array_size(mappings); i++)
		if (g_strcmp0(facts_text(json_array_get(mappings, i), "name"), "[heap]") == 0)
			return false;
	return lacks_allocator && mappings && facts_number(facts, "rss.parts.unexplained") < HEAP_SIGN_BYTES;
}

const char *report_doubt(const json_t *facts)
{
	if (!facts_get(facts, "heaps") || facts_number(facts, "capture.unmeasured_programs") ||
	    json_is_true(facts_get(facts, "capture.lacks_allocator")))
		return "no allocator was found in a program";
	if (facts_number(facts, "capture.lost_events"))
		return "events were lost";
	return facts_get(facts, "capture.failure") ? "memspy failed before the end" : NULL;
}

const char *report_estimate_mark(const json_t *facts)
{
	return facts_number(facts, "capture.sample_bytes") ? " (estimates)" : "";
}

bool report_is_closing(const json_t *facts)
{
	static const char *const reasons[] = { "exit", "detach", "stop", NULL };
	return facts_text(facts, "reason") && g_strv_contains(reasons, facts_text(facts, "reason"));
}

double report_overhead_percent(uint64_t added_ms, uint64_t cpu_ms, uint64_t elapsed_ms)
{
	double busy_ms = (double)MAX(MAX(cpu_ms, elapsed_ms), 1);
	return 100 * (double)added_ms / MAX(busy_ms - (double)added_ms, busy_ms / 1000);
}

static bool contains(const char *text, const char *part)
{
	return text && strcasestr(text, part);
}

bool *report_match_nodes(const struct snapshot *snap, const char *filter)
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

site_filter site_filter_new(const struct snapshot *snap, const struct report_options *options)
{
	site_filter filter = { .nodes = options->filter ? report_match_nodes(snap, options->filter) : NULL };
	for (size_t kind = 0; kind < HEAP_KINDS && snap->heap_names[kind]; kind++)
		filter.heaps[kind] =
			!options->heap || g_ascii_strcasecmp(options->heap, snap->heap_names[kind]) == 0;
	return filter;
}

/** Lower keys come first. */
struct ranked {
	uint64_t key, next_key;
	uint32_t index;
	uint8_t heap;
};

static inline int compare_ranked(const struct ranked *a, const struct ranked *b)
{
	if (a->heap != b->heap)
		return a->heap - b->heap;
	if (a->key != b->key)
		return a->key < b->key ? -1 : 1;
	if (a->next_key != b->next_key)
		return a->next_key < b->next_key ? -1 : 1;
	return a->index < b->index ? -1 : 1;
}

/** The first so many of each heap, in order, for much less than a whole sort. */
struct leaders {
	struct ranked *rows;
	guint count, counts[HEAP_KINDS], ends[HEAP_KINDS];
};

/** Returns the index of the site that is left out, or NO_SITE. */
static inline uint32_t offer(struct leaders *leaders, struct ranked next, size_t top)
{
	struct ranked *rows = leaders->rows;
	bool is_full = leaders->counts[next.heap] == top;
	if (is_full && compare_ranked(&next, &rows[leaders->ends[next.heap] - 1]) > 0)
		return next.index;
	guint at = is_full ? leaders->ends[next.heap] - 1 : leaders->count++;
	uint32_t left_out = is_full ? rows[at].index : NO_SITE;
	for (; at > 0 && compare_ranked(&next, &rows[at - 1]) < 0; at--)
		rows[at] = rows[at - 1];
	rows[at] = next;
	leaders->counts[next.heap] += !is_full;
	for (size_t kind = next.heap; !is_full && kind < HEAP_KINDS; kind++)
		leaders->ends[kind]++;
	return left_out;
}

/** As compare_ranked() would, by one stable sort for each key from the last to the first. */
static void sort_all(GArray *array)
{
	struct ranked *ranked = (struct ranked *)array->data;
	for (int pass = 0; pass < 3; pass++) {
		for (guint i = 0; i < array->len; i++) {
			uint64_t key = ranked[i].key;
			ranked[i].key = pass < 2 ? ranked[i].next_key : ranked[i].heap;
			ranked[i].next_key = key;
		}
		bulk_sort(array);
	}
}

static GPtrArray *select_sites(const struct snapshot *snap, const struct report_options *options,
			       bool keeps_rest)
{
	g_auto(site_filter) filter = site_filter_new(snap, options);
	struct ranking ranking = *options->ranking;
	ranking.is_growth &= !snap->older;
	bool sorts_all = !options->top || options->top > MAX_INSERTED || snap->older;
	guint room = sorts_all ? snap->sites->len : (guint)options->top * HEAP_KINDS;
	g_autoptr(GArray) array = g_array_new(FALSE, FALSE, sizeof(struct ranked));
	bulk_make_room(array, room);
	struct leaders leaders = { .rows = (struct ranked *)g_array_set_size(array, room)->data };
	GPtrArray *sites = g_ptr_array_sized_new((keeps_rest ? snap->sites->len : room) + 1);
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		if (i + SITES_AHEAD < snap->sites->len) {
			__builtin_prefetch(&site[SITES_AHEAD]);
			__builtin_prefetch(&site[SITES_AHEAD].counters[ranking.counter]);
		}
		if (!site_filter_passes(&filter, site))
			continue;
		struct ranked next = { (uint64_t)ranking_measure(&ranking, site) ^ INT64_MAX,
				       ~site->counters[SITE_BYTES], i, site->heap };
		if (sorts_all) {
			leaders.rows[leaders.count++] = next;
			continue;
		}
		uint32_t left_out = offer(&leaders, next, options->top);
		if (keeps_rest && left_out != NO_SITE)
			sites->pdata[sites->len++] = SNAPSHOT_ROW(snap, sites, snapshot_site, left_out);
	}
	if (sorts_all)
		sort_all(g_array_set_size(array, leaders.count));
	memmove(sites->pdata + leaders.count, sites->pdata, sites->len * sizeof *sites->pdata);
	sites->len += leaders.count;
	for (guint i = 0; i < leaders.count; i++)
		sites->pdata[i] = SNAPSHOT_ROW(snap, sites, snapshot_site, leaders.rows[i].index);
	return sites;
}

GPtrArray *report_select(const struct snapshot *snap, const struct report_options *options)
{
	return select_sites(snap, options, true);
}

GPtrArray *report_select_top(const struct snapshot *snap, const struct report_options *options)
{
	return select_sites(snap, options, false);
}
