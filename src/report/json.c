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
	[SITE_RESIDENT_BYTES] = "resident_bytes",
	[SITE_PINNED_BYTES] = "pinned_bytes",
	[SITE_LOST_BLOCKS] = "lost_blocks",
	[SITE_LOST_BYTES] = "lost_bytes",
	[SITE_INDIRECT_BYTES] = "indirectly_lost_bytes",
};
static const char *const thread_keys[THREAD_COUNTERS] = { "calls", "bytes", "frees", "live_blocks",
							  "live_bytes" };
static const char *const sample_keys[SAMPLE_FIELDS] = { "elapsed_ms",   "live_bytes",     "peak_bytes",
							"rss_bytes",    "memspy_bytes",   "calls",
							"purged_bytes", "refaulted_bytes" };
static const char *const endings[STACK_ENDINGS] = { "null", "\"too deep\"", "\"unwinding failed\"",
						    "\"reclaimed\"" };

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

static inline char *prepend(char *at, const char *text)
{
	size_t length = strlen(text);
	return (char *)mempcpy(at - length, text, length) - length;
}

/** printf() would take most of the time of a large report. */
static void append_field(GString *line, const char *key, uint64_t value, bool measured)
{
	char text[80], *end = text + sizeof text, *at = end;
	uint64_t magnitude = (int64_t)value < 0 ? -value : value;
	if (measured) {
		do
			*--at = (char)('0' + magnitude % 10);
		while (magnitude /= 10);
		at[-1] = '-';
		at -= (int64_t)value < 0;
	} else {
		at = prepend(at, "null");
	}
	at = prepend(prepend(prepend(at, "\": "), key), ", \"");
	g_string_append_len(line, at, end - at);
}

static void append_classes(GString *line, const struct snapshot *snap, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(snap, site, calls);
	const char *opening = "{\"up_to\": ";
	g_string_append(line, ", \"size_classes\": [");
	for (size_t class = 0; class < SIZE_CLASSES; class++) {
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

static void append_history(GString *line, const struct snapshot *snap, const struct snapshot_site *site,
			   uint64_t now_ms)
{
	const uint64_t *counters = site->counters;
	uint64_t freed = counters[SITE_CALLS] - MIN(counters[SITE_CALLS], counters[SITE_LIVE_BLOCKS]);
	append_field(line, "oldest_age_ms", now_ms - counters[SITE_OLDEST_MS], counters[SITE_LIVE_BLOCKS]);
	append_field(line, "newest_age_ms", now_ms - counters[SITE_NEWEST_MS], counters[SITE_LIVE_BLOCKS]);
	append_field(line, "mean_lifetime_ms", counters[SITE_LIFETIME_MS] / MAX(freed, 1), freed);
	append_field(line, "first_live_bytes", site->first_live_bytes, snap->index > 0);
	append_classes(line, snap, site);
}

/** What few sites have, as the members of an object. */
static void append_extras(GString *line, const struct snapshot *snap, const struct snapshot_site *site)
{
	json_auto_t *extras = json_object();
	const json_t *path = snapshot_site_facts(snap, "leaks.paths", site);
	json_object_update(extras, snapshot_site_facts(snap, "site_details", site));
	if (path) {
		g_autoptr(GString) words = g_string_new(NULL);
		report_path(words, snap, path);
		json_object_update_new(extras, json_pack("{so so}", "reachable_from",
							 json_text(facts_text(path, "root")), "path",
							 json_text(words->str)));
	}
	if (site->counters[SITE_SEGMENT_OF])
		json_object_set_new(extras, "segments_of", json_array());
	for (int kind = -1; (kind = g_bit_nth_lsf(site->counters[SITE_SEGMENT_OF], kind)) >= 0;)
		json_array_append_new(json_object_get(extras, "segments_of"),
				      json_text(snap->heap_names[kind]));
	g_autofree char *text = json_dumps(extras, DUMP_FLAGS | JSON_EMBED);
	if (json_object_size(extras))
		g_string_append(g_string_append(line, ", "), text);
}

static void write_sites(FILE *out, const struct snapshot *snap, const GPtrArray *sites,
			const struct frame_number *numbers)
{
	uint64_t now_ms = facts_number(snap->facts, "elapsed_ms");
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autoptr(GString) line = g_string_new(NULL);
	g_autoptr(GPtrArray) heaps = g_ptr_array_new_with_free_func(free);
	bool measured[G_N_ELEMENTS(site_keys)];
	for (size_t key = 0; key < G_N_ELEMENTS(site_keys); key++)
		measured[key] = report_measures(snap->facts, key);
	for (size_t kind = 0; kind < HEAP_KINDS; kind++) {
		json_auto_t *name = json_text(snap->heap_names[kind]);
		g_ptr_array_add(heaps, json_dumps(name, DUMP_FLAGS));
	}
	fputs(",\n\"sites\": [", out);
	for (guint i = 0; i < sites->len && !ferror(out); i++) {
		const struct snapshot_site *site = sites->pdata[i];
		g_string_assign(line, i ? ",\n{\"heap\": " : "\n{\"heap\": ");
		g_string_append(g_string_append(line, heaps->pdata[site->heap]), ", \"stack\": [");
		snapshot_stack(snap, site->node, stack);
		append_stack(line, stack, numbers);
		g_string_append(g_string_append(line, "], \"stack_cut\": "),
				endings[SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->ending]);
		for (size_t key = 0; key < G_N_ELEMENTS(site_keys); key++)
			if (site_keys[key])
				append_field(line, site_keys[key], site->counters[key],
					     measured[key] &&
						     (key < SITE_PINNED_BYTES || site->heap == HEAP_MALLOC));
		if (snap->older)
			append_field(line, "old_live_bytes", site->first_live_bytes, true);
		else
			append_history(line, snap, site, now_ms);
		if (!snap->older && (site->counters[SITE_LIVE_BLOCKS] || site->counters[SITE_SEGMENT_OF]))
			append_extras(line, snap, site);
		g_string_append_c(line, '}');
		fwrite(line->str, 1, line->len, out);
	}
	fputs("]", out);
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
		append_stack(g_string_truncate(line, 0), stack, numbers);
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
	g_autoptr(GPtrArray) sites = report_select(snap, options);
	if (options->top && options->top < sites->len)
		g_ptr_array_set_size(sites, (int)options->top);
	g_autofree struct frame_number *numbers = write_frames(out, snap, sites);
	write_sites(out, snap, sites, numbers);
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
