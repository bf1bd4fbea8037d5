/* Prometheus' text format, for node_exporter's textfile collector. */
#include "report/report.h"
#include "report/words.h"

#include "snapshot/memory_facts.h"

#include <inttypes.h>
#include <time.h>

enum { SITE_WIDTH = 100, SITE_SERIES = 20 };

struct metrics {
	FILE *out;
	const json_t *facts;
	char *process_labels;
	const char *name, *help; /* the help is written before the first value */
};

static char *label_of(const char *key, const char *value)
{
	g_autoptr(GString) text = g_string_new(NULL);
	append_escaped(text, value);
	g_string_replace(text, "\\", "\\\\", 0);
	g_string_replace(text, "\"", "\\\"", 0);
	return g_strdup_printf(",%s=\"%s\"", key, text->str);
}

static void begin(struct metrics *metrics, const char *name, const char *help)
{
	metrics->name = name;
	metrics->help = help;
}

static void put(struct metrics *metrics, const char *labels, const char *key, const char *label, uint64_t value)
{
	if (metrics->help)
		fprintf(metrics->out, "# HELP memspy_%s %s\n# TYPE memspy_%s %s\n", metrics->name,
			metrics->help, metrics->name,
			g_str_has_suffix(metrics->name, "_total") ? "counter" : "gauge");
	metrics->help = NULL;
	g_autofree char *extra = key ? label_of(key, label) : g_strdup("");
	fprintf(metrics->out, "memspy_%s{%s%s%s} %" PRIu64 "\n", metrics->name, metrics->process_labels, labels,
		extra, value);
}

static void put_fact(struct metrics *metrics, const char *labels, const char *key, const char *label,
		     const json_t *value)
{
	if (value)
		put(metrics, labels, key, label, (uint64_t)json_integer_value(value));
}

static const struct figure {
	const char *name, *key, *help;
} plain_figures[] = {
	{ "rss_returnable_bytes", "rss.returnable_bytes", "What a purge or malloc_trim would take off RSS." },
	{ "sample_interval_bytes", "capture.sample_bytes", "If not 0, the malloc heap's figures are estimates." },
	{ "lost_events_total", "capture.lost_events", "If not 0, the heap's figures may be wrong." },
	{ "own_memory_bytes", "capture.own_memory_bytes", "The most that memspy itself has used." },
}, heap_figures[] = {
	{ "heap_live_bytes", "live_bytes", "In blocks that memspy has seen made." },
	{ "heap_live_blocks", "live_blocks", "Blocks that memspy has seen made." },
	{ "heap_peak_bytes", "peak_bytes", "The most that has been live." },
	{ "heap_allocations_total", "calls", "Successful allocations." },
	{ "heap_allocated_bytes_total", "bytes", "Asked for by successful allocations." },
}, arena_figures[] = {
	{ "arena_reserved_bytes", "reserved_bytes", "Address space." },
	{ "arena_committed_bytes", "committed_bytes", "What the allocator may touch." },
	{ "arena_resident_bytes", "resident_bytes", "What the kernel holds." },
	{ "arena_live_bytes", "live_bytes", "In blocks that are handed out." },
	{ "arena_dirty_bytes", "dirty_bytes", "Free, and waiting for decay." },
	{ "arena_returnable_bytes", "returnable_bytes", "What a purge or malloc_trim would return." },
	{ "arena_purged_bytes_total", "purged_bytes", "Given back to the kernel." },
	{ "arena_refaulted_bytes_total", "refaulted_bytes", "An estimate of what was given back and touched again." },
}, operation_figures[] = {
	{ "arena_operations_total", "calls", "Calls of hooks, or the system calls that stand for them." },
	{ "arena_operation_bytes_total", "bytes", "In successful operations." },
};

static void put_arenas(struct metrics *metrics, const struct figure *figure, bool by_operation)
{
	const json_t *arenas = facts_get(metrics->facts, "arenas");
	begin(metrics, figure->name, figure->help);
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		const json_t *arena = json_array_get(arenas, i);
		g_autoptr(GString) name = g_string_new(NULL);
		append_arena_name(name, arena);
		g_autofree char *labels = label_of("arena", name->str);
		if (!by_operation)
			put_fact(metrics, labels, NULL, NULL, facts_get(arena, figure->key));
		for (const char *const *operation = operation_names; by_operation && *operation; operation++)
			put_fact(metrics, labels, "operation", *operation,
				 facts_get(facts_get(facts_get(arena, "operations"), *operation), figure->key));
	}
}

/** Sites that have the same short name are one series. */
static void put_sites(struct metrics *metrics, const struct snapshot *snap)
{
	json_auto_t *sums = json_object();
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		g_autoptr(GString) name = g_string_new(NULL);
		report_short_stack(name, snap, site->node, SITE_WIDTH);
		json_object_set_new(sums, name->str,
				    json_count((uint64_t)json_integer_value(json_object_get(sums, name->str)) +
					       site->counters[SITE_LIVE_BYTES]));
	}
	begin(metrics, "site_live_bytes",
	      "Of the malloc heap. Stacks too small to have been named count as [other].");
	uint64_t rest_bytes = facts_number(snap->facts, "heaps.malloc.live_bytes");
	for (size_t shown = 0; shown < SITE_SERIES && json_object_size(sums); shown++) {
		const char *name = NULL, *largest = json_object_iter_key(json_object_iter(sums));
		json_t *sum = NULL;
		json_object_foreach (sums, name, sum)
			largest = json_integer_value(sum) > json_integer_value(json_object_get(sums, largest))
					  ? name
					  : largest;
		uint64_t size_bytes = (uint64_t)json_integer_value(json_object_get(sums, largest));
		put(metrics, "", "site", largest, size_bytes);
		rest_bytes -= MIN(rest_bytes, size_bytes);
		json_object_del(sums, largest);
	}
	if (facts_get(snap->facts, "heaps.malloc.live_bytes"))
		put(metrics, "", "site", "[other]", rest_bytes);
}

void report_metrics(FILE *out, const struct snapshot *snap)
{
	g_autofree char *process = label_of("process", facts_text(snap->facts, "process.name"));
	g_autofree char *labels =
		g_strdup_printf("pid=\"%" PRIu64 "\"%s", facts_number(snap->facts, "process.pid"), process);
	struct metrics metrics = { .out = out, .facts = snap->facts, .process_labels = labels };
	begin(&metrics, "attached", "0 once memspy has let go, after which nothing here changes.");
	put(&metrics, "", NULL, NULL, !report_is_closing(snap->facts));
	begin(&metrics, "last_update_timestamp_seconds", "When this was written.");
	put(&metrics, "", NULL, NULL, (uint64_t)time(NULL));
	begin(&metrics, "rss_bytes", "Resident memory, by what it is used for.");
	for (size_t row = 0; row < LEDGER_ROWS; row++)
		put_fact(&metrics, "", "part", ledger_row_names[row],
			 facts_get(facts_get(snap->facts, "rss.parts"), ledger_row_names[row]));
	for (size_t i = 0; i < G_N_ELEMENTS(plain_figures); i++) {
		begin(&metrics, plain_figures[i].name, plain_figures[i].help);
		put_fact(&metrics, "", NULL, NULL, facts_get(snap->facts, plain_figures[i].key));
	}
	for (size_t i = 0; i < G_N_ELEMENTS(heap_figures); i++) {
		begin(&metrics, heap_figures[i].name, heap_figures[i].help);
		for (size_t kind = 0; kind < HEAP_KINDS && snap->heap_names[kind]; kind++)
			put_fact(&metrics, "", "heap", snap->heap_names[kind],
				 facts_get(facts_heap(snap->facts, snap->heap_names[kind]),
					   heap_figures[i].key));
	}
	for (size_t i = 0; i < G_N_ELEMENTS(arena_figures); i++)
		put_arenas(&metrics, &arena_figures[i], false);
	for (size_t i = 0; i < G_N_ELEMENTS(operation_figures); i++)
		put_arenas(&metrics, &operation_figures[i], true);
	put_sites(&metrics, snap);
}
