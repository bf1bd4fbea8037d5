/* The JSON report. Sites hold only numbers and can be millions, so they are streamed; jansson writes the rest.
 */
#include "report/report.h"

#include <inttypes.h>
#include <string.h>

enum { REPORT_VERSION = 1, DUMP_FLAGS = JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6) };

static const char *const site_keys[] = {
	[SITE_CALLS] = "calls",
	[SITE_BYTES] = "bytes",
	[SITE_LARGEST] = "largest",
	[SITE_LIVE_BLOCKS] = "live_blocks",
	[SITE_LIVE_BYTES] = "live_bytes",
	[SITE_PEAK_BYTES] = "peak_bytes",
	[SITE_BYTES_AT_PEAK] = "bytes_at_peak",
	[SITE_TEMPORARY] = "temporary",
};
static const char *const thread_keys[THREAD_COUNTERS] = { "calls", "bytes", "frees", "live_blocks",
							  "live_bytes" };
static const char *const sample_keys[SAMPLE_FIELDS] = { "elapsed_ms", "live_bytes", "peak_bytes", "rss_bytes",
							"memspy_bytes" };
static const char *const endings[STACK_ENDINGS] = { "null", "\"too deep\"", "\"unwinding failed\"" };

/** Takes @value. */
static void dump(FILE *out, const char *before, json_t *value)
{
	fputs(before, out);
	json_dumpf(value, out, DUMP_FLAGS);
	json_decref(value);
}

static json_t *with_counters(json_t *object, const char *const *keys, const uint64_t *values, size_t count)
{
	for (size_t i = 0; i < count; i++)
		json_object_set_new(object, keys[i], json_count(values[i]));
	return object;
}

static json_t *frame_json(const struct snapshot_frame *frame)
{
	return json_pack("{so so so so so sb}", "function", json_text(frame->function), "file",
			 json_text(frame->file), "line", frame->line ? json_count(frame->line) : json_null(),
			 "module", json_text(frame->module), "offset",
			 json_sprintf("0x%" PRIx64, frame->offset), "inlined", frame->inlined);
}

/** Each listed frame's index, ready to be copied into a stack. */
struct frame_number {
	char text[11];
	uint8_t length;
};

static struct frame_number *write_frames(FILE *out, const struct snapshot *snap, const GPtrArray *sites)
{
	g_autofree bool *node_is_used = g_new0(bool, snap->nodes->len);
	for (guint i = 0; i < sites->len; i++)
		node_is_used[((const struct snapshot_site *)sites->pdata[i])->node] = true;
	g_autofree bool *location_is_used = g_new0(bool, snap->locations->len);
	for (guint id = snap->nodes->len; id-- > 1;) {
		const struct snapshot_node *node = SNAPSHOT_ROW(snap, nodes, snapshot_node, id);
		node_is_used[node->parent] |= node_is_used[id];
		location_is_used[node->location] |= node_is_used[id];
	}
	struct frame_number *numbers = g_new0(struct frame_number, snap->frames->len + 1);
	unsigned count = 0;
	fputs(",\n\"frames\": [", out);
	for (guint id = 0; id < snap->locations->len; id++) {
		const struct snapshot_location *location = SNAPSHOT_ROW(snap, locations, snapshot_location, id);
		for (uint32_t i = 0; location_is_used[id] && i < location->frame_count; i++) {
			struct frame_number *number = &numbers[location->first_frame + i];
			number->length =
				(uint8_t)snprintf(number->text, sizeof number->text, "%u,", count % 1000000000);
			dump(out, count++ ? ",\n" : "\n",
			     frame_json(SNAPSHOT_ROW(snap, frames, snapshot_frame, location->first_frame + i)));
		}
	}
	fputs("]", out);
	return numbers;
}

static void append_stack(GString *line, const GArray *stack, const struct frame_number *numbers)
{
	size_t start = line->len;
	char *at = g_string_set_size(line, start + stack->len * sizeof *numbers)->str + start;
	for (guint i = 0; i < stack->len; i++) {
		const struct frame_number *number = &numbers[g_array_index(stack, uint32_t, i)];
		memcpy(at, number, sizeof *number);
		at += number->length;
	}
	g_string_truncate(line, (size_t)(at - line->str) - (stack->len > 0));
}

static void append_field(GString *line, const char *key, uint64_t value, bool measured)
{
	char text[64];
	int length = measured ? snprintf(text, sizeof text, ", \"%s\": %" PRIu64, key, MIN(value, INT64_MAX))
			      : snprintf(text, sizeof text, ", \"%s\": null", key);
	g_string_append_len(line, text, length);
}

static void append_classes(GString *line, const struct snapshot *snap, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(snap, site, calls);
	const char *opening = "{\"up_to\": ";
	g_string_append(line, ", \"size_classes\": [");
	for (size_t class = 0; class < SIZE_CLASSES; class ++) {
		if (!calls[class])
			continue;
		char limit[24] = "null";
		if (class + 1 < SIZE_CLASSES)
			snprintf(limit, sizeof limit, "%llu", 16ULL << class);
		g_string_append(g_string_append(line, opening), limit);
		append_field(line, "calls", calls[class], true);
		g_string_append_c(line, '}');
		opening = ", {\"up_to\": ";
	}
	g_string_append_c(line, ']');
}

static void write_sites(FILE *out, const struct snapshot *snap, const GPtrArray *sites,
			const struct frame_number *numbers)
{
	uint64_t now_ms = facts_number(snap->facts, "elapsed_ms");
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autoptr(GString) line = g_string_new(NULL);
	fputs(",\n\"sites\": [", out);
	for (guint i = 0; i < sites->len && !ferror(out); i++) {
		const struct snapshot_site *site = sites->pdata[i];
		const uint64_t *counters = site->counters;
		g_string_assign(line, i ? ",\n{\"heap\": \"" : "\n{\"heap\": \"");
		g_string_append(g_string_append(line, heap_names[site->heap]), "\", \"stack\": [");
		snapshot_stack(snap, site, stack);
		append_stack(line, stack, numbers);
		g_string_append(g_string_append(line, "], \"stack_cut\": "),
				endings[SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->ending]);
		for (size_t key = 0; key < G_N_ELEMENTS(site_keys); key++)
			append_field(line, site_keys[key], counters[key], true);
		uint64_t freed = counters[SITE_CALLS] - MIN(counters[SITE_CALLS], counters[SITE_LIVE_BLOCKS]);
		append_field(line, "oldest_age_ms", now_ms - counters[SITE_OLDEST_MS],
			     counters[SITE_LIVE_BLOCKS]);
		append_field(line, "newest_age_ms", now_ms - counters[SITE_NEWEST_MS],
			     counters[SITE_LIVE_BLOCKS]);
		append_field(line, "mean_lifetime_ms", counters[SITE_LIFETIME_MS] / MAX(freed, 1), freed);
		append_field(line, "first_live_bytes", site->first_live_bytes, snap->index > 0);
		append_classes(line, snap, site);
		g_string_append_c(line, '}');
		fwrite(line->str, 1, line->len, out);
	}
	fputs("]", out);
}

static void write_threads(FILE *out, const struct snapshot *snap)
{
	const char *before = "\n";
	fputs(",\n\"threads\": [", out);
	for (guint i = 0; i < snap->threads->len; i++) {
		const struct thread_view *thread = SNAPSHOT_ROW(snap, threads, thread_view, i);
		if (!thread->counters[THREAD_CALLS] && !thread->counters[THREAD_FREES])
			continue;
		json_t *object = json_pack(
			"{so so sb}", "tid", thread->tid ? json_count(thread->tid) : json_null(), "name",
			json_text(*thread->name ? thread->name : NULL), "ended", thread->ended);
		dump(out, before, with_counters(object, thread_keys, thread->counters, THREAD_COUNTERS));
		before = ",\n";
	}
	fputs("]", out);
}

static void write_timeline(FILE *out, const struct snapshot *snap)
{
	fputs(",\n\"timeline\": [", out);
	for (guint i = 0; i < snap->timeline->len; i++)
		dump(out, i ? ",\n" : "\n",
		     with_counters(json_object(), sample_keys, SNAPSHOT_ROW(snap, timeline, sample, i)->fields,
				   SAMPLE_FIELDS));
	fputs("]", out);
}

static json_t *fact_or_null(const json_t *facts, const char *path)
{
	json_t *value = facts_get(facts, path);
	return value ? json_incref(value) : json_null();
}

void report_json(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	static const struct {
		const char *before, *path;
	} copied[] = {
		{ ",\n\"process\": ", "process" },
		{ ",\n\"capture\": ", "capture" },
		{ ",\n\"totals\": ", "heaps.malloc" },
		{ ",\n\"heaps\": ", "heaps" },
		{ ",\n\"rss\": ", "rss" },
		{ ",\n\"mappings\": ", "mappings" },
	};
	fprintf(out, "{\"format\": \"memspy-report\", \"version\": %d", REPORT_VERSION);
	dump(out, ",\n\"snapshot\": ",
	     json_pack("{so so so so so sb}", "index", json_count(snap->index), "count",
		       json_count(snap->count), "elapsed_ms", fact_or_null(snap->facts, "elapsed_ms"), "time",
		       fact_or_null(snap->facts, "time"), "reason", fact_or_null(snap->facts, "reason"),
		       "recording_cut_short", snap->cut_short));
	for (size_t i = 0; i < G_N_ELEMENTS(copied); i++)
		dump(out, copied[i].before, fact_or_null(snap->facts, copied[i].path));
	g_autoptr(GPtrArray) sites = report_select(snap, options);
	if (options->top && options->top < sites->len)
		g_ptr_array_set_size(sites, (int)options->top);
	g_autofree struct frame_number *numbers = write_frames(out, snap, sites);
	write_sites(out, snap, sites, numbers);
	write_threads(out, snap);
	write_timeline(out, snap);
	fputs("}\n", out);
}

json_t *report_list_entry(const struct snapshot *snap)
{
	const json_t *facts = snap->facts;
	return json_pack("{so so so so so so so so}", "index", json_count(snap->index), "elapsed_ms",
			 fact_or_null(facts, "elapsed_ms"), "time", fact_or_null(facts, "time"), "reason",
			 fact_or_null(facts, "reason"), "calls", fact_or_null(facts, "heaps.malloc.calls"),
			 "live_blocks", fact_or_null(facts, "heaps.malloc.live_blocks"), "live_bytes",
			 fact_or_null(facts, "heaps.malloc.live_bytes"), "rss_bytes",
			 fact_or_null(facts, "rss.total_bytes"));
}

void report_json_list(FILE *out, const json_t *list)
{
	fprintf(out, "{\"format\": \"memspy-snapshots\", \"version\": %d, \"snapshots\": [", REPORT_VERSION);
	for (size_t i = 0; i < json_array_size(list); i++)
		dump(out, i ? ",\n" : "\n", json_incref(json_array_get(list, i)));
	fputs("]}\n", out);
}
