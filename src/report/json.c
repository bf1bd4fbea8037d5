/* The JSON report. jansson writes all of it but the sites. */
#include "report/json_sites.h"

#include <inttypes.h>
#include <string.h>

enum { REPORT_VERSION = 1 };

static const char *const thread_keys[THREAD_COUNTERS] = { "calls", "bytes", "frees", "live_blocks",
							  "live_bytes" };
static const char *const sample_keys[SAMPLE_FIELDS] = { "elapsed_ms",   "live_bytes",     "peak_bytes",
							"rss_bytes",    "memspy_bytes",   "calls",
							"purged_bytes", "refaulted_bytes" };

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

static struct frame_number *write_frames(FILE *out, const struct snapshot *snap, const GPtrArray *sites)
{
	g_autofree bool *node_is_used = g_new0(bool, snap->nodes->len);
	for (guint i = 0; i < sites->len; i++)
		node_is_used[((const struct snapshot_site *)sites->pdata[i])->node] = true;
	for (guint i = 0; !snap->older && i < snap->events->len; i++)
		node_is_used[SNAPSHOT_ROW(snap, events, extent_event, i)->node] = true;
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

json_t *report_event_facts(const struct extent_event *event)
{
	json_t *facts = json_pack(
		"{si so so ss ss so so sb ss* ss so}", "thread", event->tid, "allocator",
		json_text(event->allocator), "arena",
		event->arena >= 0 ? json_integer(event->arena) : json_null(), "operation",
		operation_names[event->operation], "source", event->from_hook ? "hook" : "syscall", "address",
		json_sprintf("0x%" PRIx64, event->address), "bytes", json_count(event->size_bytes), "ok",
		event->ok, "purpose", event->purpose ? purpose_names[event->purpose] : NULL, "cause",
		cause_names[event->cause], "call", json_text(event->call));
	if (event->resident_bytes >= 0)
		json_object_set_new(facts, "resident_bytes", json_integer(event->resident_bytes));
	if (event->alignment)
		json_object_set_new(facts, "alignment", json_count(event->alignment));
	if (event->flags)
		json_object_update_new(facts, json_pack("{sb sb sb sb}", "zero_in", event->flags & FLAG_ZERO_IN,
							"commit_in", event->flags & FLAG_COMMIT_IN, "zero_out",
							event->flags & FLAG_ZERO_OUT, "commit_out",
							event->flags & FLAG_COMMIT_OUT));
	return facts;
}

static void write_events(FILE *out, const struct snapshot *snap, const struct frame_number *numbers)
{
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autoptr(GString) line = g_string_new(NULL);
	fputs(",\n\"extent_events\": [", out);
	for (guint i = 0; i < snap->events->len && !ferror(out); i++) {
		const struct extent_event *event = SNAPSHOT_ROW(snap, events, extent_event, i);
		json_auto_t *facts = report_event_facts(event);
		fprintf(out, "%s\n{\"elapsed_ms\": %" PRIu64 ", ", i ? "," : "", MIN(event->ms, INT64_MAX));
		json_dumpf(facts, out, DUMP_FLAGS | JSON_EMBED);
		snapshot_stack(snap, event->node, stack);
		json_append_stack(g_string_truncate(line, 0), stack, numbers);
		fprintf(out, ", \"stack\": [%s]}", line->str);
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

static void put_fact(FILE *out, const char *key, json_t *value)
{
	g_autofree char *before = g_strdup_printf(",\n\"%s\": ", key);
	dump(out, before, value);
}

static json_t *moment_of(const json_t *facts, size_t index)
{
	return json_pack("{so so so so}", "index", json_count(index), "elapsed_ms",
			 fact_or_null(facts, "elapsed_ms"), "time", fact_or_null(facts, "time"), "reason",
			 fact_or_null(facts, "reason"));
}

static void write_sides(FILE *out, const struct snapshot *snap)
{
	static const char *const sides[] = { "old", "new" };
	for (size_t i = 0; i < G_N_ELEMENTS(sides); i++) {
		const json_t *facts = facts_get(snap->facts, sides[i]);
		put_fact(out, sides[i],
			 json_pack("{so so so so}", "snapshot", moment_of(facts, facts_number(facts, "index")),
				   "process", fact_or_null(facts, "process"), "capture",
				   fact_or_null(facts, "capture"), "totals",
				   fact_or_null(facts, "heaps.malloc")));
	}
}

static void write_facts(FILE *out, const struct snapshot *snap)
{
	static const char *const copied[] = { "process", "capture",      "allocators", "rss",
					      "arenas",  "size_classes", "mappings" };
	json_t *moment = moment_of(snap->facts, snap->index),
	       *leaks = json_copy(facts_get(snap->facts, "leaks")), *pools = json_array();
	json_object_update_new(moment, json_pack("{so sb}", "count", json_count(snap->count),
						 "recording_cut_short", snap->cut_short));
	put_fact(out, "snapshot", moment);
	for (size_t i = 0; i < G_N_ELEMENTS(copied); i++)
		put_fact(out, copied[i], fact_or_null(snap->facts, copied[i]));
	json_object_del(leaks, "paths");
	put_fact(out, "leaks", leaks ? leaks : json_null());
	for (size_t kind = HEAP_FIRST_POOL; kind < HEAP_KINDS && snap->heap_names[kind]; kind++)
		json_array_append_new(pools, report_pool_summary(snap, kind));
	put_fact(out, "pools", pools);
	put_fact(out, "findings", report_findings(snap));
}

void report_json(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	fprintf(out, "{\"format\": \"memspy-%s\", \"version\": %d", snap->older ? "diff" : "report",
		REPORT_VERSION);
	(snap->older ? write_sides : write_facts)(out, snap);
	put_fact(out, "totals", fact_or_null(snap->facts, "heaps.malloc"));
	put_fact(out, "heaps", fact_or_null(snap->facts, "heaps"));
	g_autoptr(GPtrArray) sites = report_select_top(snap, options);
	if (options->top && options->top < sites->len)
		g_ptr_array_set_size(sites, (int)options->top);
	g_autofree struct frame_number *numbers = write_frames(out, snap, sites);
	json_write_sites(out, snap, sites, numbers);
	if (!snap->older) {
		write_events(out, snap, numbers);
		write_threads(out, snap);
		write_timeline(out, snap);
	}
	fputs("}\n", out);
}

json_t *report_list_entry(const struct snapshot *snap)
{
	const json_t *facts = snap->facts;
	return json_pack("{so so so so so so so so so}", "index", json_count(snap->index), "sample_bytes",
			 json_count(facts_number(facts, "capture.sample_bytes")), "elapsed_ms",
			 fact_or_null(facts, "elapsed_ms"), "time", fact_or_null(facts, "time"), "reason",
			 fact_or_null(facts, "reason"), "calls", fact_or_null(facts, "heaps.malloc.calls"),
			 "live_blocks", fact_or_null(facts, "heaps.malloc.live_blocks"), "live_bytes",
			 fact_or_null(facts, "heaps.malloc.live_bytes"), "rss_bytes",
			 fact_or_null(facts, "rss.program_bytes"));
}

void report_json_list(FILE *out, const json_t *list)
{
	fprintf(out, "{\"format\": \"memspy-snapshots\", \"version\": %d, \"snapshots\": [", REPORT_VERSION);
	for (size_t i = 0; i < json_array_size(list); i++)
		dump(out, i ? ",\n" : "\n", json_incref(json_array_get(list, i)));
	fputs("]}\n", out);
}
