/* Chrome's trace events, for Perfetto: counters for the heap, RSS and the arenas, and an instant for each
 * operation. */
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>

enum { STACK_WIDTH = 200 };

/** Takes @args. */
static void put_event(FILE *out, const struct snapshot *snap, const char *phase, const char *name,
		      uint64_t time_ms, uint32_t tid, json_t *args)
{
	json_int_t pid = (json_int_t)facts_number(snap->facts, "process.pid");
	json_auto_t *event =
		json_pack("{ss so ss so sI sI ss* so}", "ph", phase, "name", json_text(name), "cat", "memspy",
			  "ts", json_count(MIN(time_ms, INT64_MAX / 1000) * 1000), "pid", pid, "tid",
			  tid ? tid : pid, "s", *phase == 'i' ? "t" : NULL, "args", args);
	json_dumpf(event, out, JSON_COMPACT | JSON_ENSURE_ASCII);
	fputs(",\n", out);
}

static void put_counters(FILE *out, const struct snapshot *snap)
{
	for (guint i = 0; i < snap->timeline->len && !ferror(out); i++) {
		const uint64_t *fields = SNAPSHOT_ROW(snap, timeline, sample, i)->fields;
		put_event(out, snap, "C", "heap", fields[SAMPLE_MS], 0,
			  json_pack("{so}", "live_bytes", json_count(fields[SAMPLE_LIVE_BYTES])));
		put_event(out, snap, "C", "rss", fields[SAMPLE_MS], 0,
			  json_pack("{so}", "bytes",
				    json_count(fields[SAMPLE_RSS_BYTES] - fields[SAMPLE_MEMSPY_BYTES])));
		put_event(out, snap, "C", "purges", fields[SAMPLE_MS], 0,
			  json_pack("{so so}", "purged_bytes", json_count(fields[SAMPLE_PURGED_BYTES]),
				    "refaulted_bytes", json_count(fields[SAMPLE_REFAULTED_BYTES])));
	}
	for (size_t i = 0; i < json_array_size(snap->arena_history); i++) {
		const json_t *moment = json_array_get(snap->arena_history, i),
			     *arenas = facts_get(moment, "arenas");
		for (size_t j = 0; j < json_array_size(arenas); j++) {
			g_autoptr(GString) name = g_string_new("arena ");
			json_auto_t *figures = json_copy(json_array_get(arenas, j));
			append_arena_name(name, figures);
			json_object_del(figures, "allocator");
			json_object_del(figures, "index");
			json_object_del(figures, "name");
			if (json_object_size(figures))
				put_event(out, snap, "C", name->str, facts_number(moment, "elapsed_ms"), 0,
					  json_incref(figures));
		}
	}
}

void report_trace(FILE *out, const struct snapshot *snap, const struct report_options *)
{
	fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", out);
	put_event(out, snap, "M", "process_name", 0, 0,
		  json_pack("{so}", "name", json_text(facts_text(snap->facts, "process.name"))));
	for (guint i = 0; i < snap->threads->len; i++) {
		const struct thread_view *thread = SNAPSHOT_ROW(snap, threads, thread_view, i);
		if (thread->tid && *thread->name)
			put_event(out, snap, "M", "thread_name", 0, thread->tid,
				  json_pack("{so}", "name", json_text(thread->name)));
	}
	put_counters(out, snap);
	for (guint i = 0; i < snap->events->len && !ferror(out); i++) {
		const struct extent_event *event = SNAPSHOT_ROW(snap, events, extent_event, i);
		g_autoptr(GString) stack = g_string_new(NULL);
		report_short_stack(stack, snap, event->node, STACK_WIDTH);
		json_t *args = report_event_facts(event);
		json_object_set_new(args, "stack", json_text(stack->str));
		put_event(out, snap, "i", operation_names[event->operation], event->ms, event->tid, args);
	}
	fprintf(out,
		"{\"ph\":\"M\",\"name\":\"process_labels\",\"pid\":%" PRIu64
		",\"args\":{\"labels\":\"%s\"}}\n]}\n",
		facts_number(snap->facts, "process.pid"),
		facts_number(snap->facts, "capture.sample_bytes") ? "heap estimated from samples" : "memspy");
}
