/* Turns a snapshot into text for people and for programs. */
#pragma once

#include "report/words.h"

#include <stdio.h>

/** A way to rank sites. The table ends with an empty row, and starts with the default. */
struct ranking {
	const char *key;
	const char *description;
	const char *total; /* its key among a heap's totals */
	enum site_counter counter;
	bool is_count, is_growth;
};

extern const struct ranking rankings[];

static inline int64_t ranking_measure(const struct ranking *ranking, const struct snapshot_site *site)
{
	return (int64_t)(site->counters[ranking->counter] - (ranking->is_growth ? site->first_live_bytes : 0));
}

struct word ranking_word(const struct ranking *ranking, int64_t value);

struct report_options {
	const struct ranking *ranking;
	size_t top; /* 0 for the format's default */
	const char *filter;
	const char *heap; /* NULL for the format's default */
};

typedef void report_writer(FILE *out, const struct snapshot *snapshot, const struct report_options *options);

/** The table ends with an empty row, and starts with the default. */
struct report_format {
	const char *name;
	const char *suffixes[3]; /* of the files that get it by default */
	report_writer *write;
	report_writer *write_diff; /* these two may be NULL */
	/** @list is an array of the facts of each snapshot. */
	void (*write_list)(FILE *out, const json_t *list);
	size_t whole_stacks; /* its default for --top, if it sums up the rest */
	const char *keys;    /* the rankings that it can weigh by; NULL for all */
	bool needs_sites, is_binary;
};

extern const struct report_format report_formats[];
/** The format that the end of @path suggests, or else the default. */
const struct report_format *report_format_for_path(const char *path);
report_writer report_text, report_text_diff, report_json, report_pprof, report_folded, report_flamegraph,
	report_html, report_massif, report_jeprof, report_trace;
void report_text_list(FILE *out, const json_t *list);
void report_json_list(FILE *out, const json_t *list);
/** What `--list` keeps of a snapshot. */
json_t *report_list_entry(const struct snapshot *snapshot);
/** All but its time and stack. */
json_t *report_event_facts(const struct extent_event *event);
/** For Prometheus. */
void report_metrics(FILE *out, const struct snapshot *snapshot);

/* select.c */

/** The sites that --filter and --heap leave. */
typedef struct {
	bool *nodes; /* NULL for all */
	bool heaps[HEAP_KINDS];
} site_filter;

site_filter site_filter_new(const struct snapshot *snapshot, const struct report_options *options);

static inline bool site_filter_passes(const site_filter *filter, const struct snapshot_site *site)
{
	return filter->heaps[site->heap] && (!filter->nodes || filter->nodes[site->node]);
}

static inline void site_filter_clear(site_filter *filter)
{
	g_free(filter->nodes);
}
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(site_filter, site_filter_clear)

/** What follows a heading over figures of the malloc heap; often empty. */
const char *report_estimate_mark(const json_t *facts);
/** Whether a snapshot with @facts has measured @counter. */
bool report_measures(const json_t *facts, enum site_counter counter);
/** Fails if it has not measured what @options ask for. */
bool report_can_rank(const json_t *facts, const struct report_options *options, GError **error);
/** NULL, or why the heap's figures may be wrong. */
const char *report_doubt(const json_t *facts);
/** A line, if a scan has found leaks and left memory unread. */
void report_unread_memory(GString *out, const json_t *facts);
/** Whether no allocator was found because the program, by all signs, has none. */
bool report_lacks_a_heap(const json_t *facts);
/** Whether memspy has let go of the process with this snapshot. */
bool report_is_closing(const json_t *facts);
/** By how much @added_ms has slowed a process that has used @cpu_ms in @elapsed_ms. */
double report_overhead_percent(uint64_t added_ms, uint64_t cpu_ms, uint64_t elapsed_ms);
/** For each node, whether a frame from there to the root has @filter in its function, file or module. */
bool *report_match_nodes(const struct snapshot *snapshot, const char *filter);
/** The sites that match the filter, by heap and then by rank. With a top, only so many of each heap are in
 * order. */
GPtrArray *report_select(const struct snapshot *snapshot, const struct report_options *options);
/** The same, but it may leave out those that are past the top. */
GPtrArray *report_select_top(const struct snapshot *snapshot, const struct report_options *options);

/* overview.c */

/** The lines that say what was watched, what it holds, and what is not in the figures. */
void report_overview(GString *out, const json_t *facts);
void report_caveats(GString *out, const json_t *facts);
void report_leak_verdict(GString *out, const json_t *facts);
/** The first half of the closing summary. */
void report_summary(GString *out, const struct snapshot *snapshot);
/** A line for each site, with its @counter. */
void report_site_lines(GString *out, const struct snapshot *snapshot, enum site_counter counter);
/** "inner file:line < caller < ...", of about @width characters at most. */
void report_short_stack(GString *out, const struct snapshot *snapshot, uint32_t node, size_t width);

/* text.c */

/** If it is @brief, the middle of a long one is left out. */
void report_stack(GString *out, const struct snapshot *snapshot, uint32_t node, bool brief);
/** Those that have allocated. Returns how many there are. */
size_t report_threads(GString *out, const struct snapshot *snapshot, size_t limit);
/** Such as "reachable from `cache`". */
void report_path(GString *out, const struct snapshot *snapshot, const json_t *path);
/** The segments, bytes handed out, resets and failures of the pool @kind. */
json_t *report_pool_summary(const struct snapshot *snapshot, size_t kind);
void report_pool_line(GString *out, const struct snapshot *snapshot, size_t kind);
/** All that is known of @site, but for its stack. */
void report_site(GString *out, const struct snapshot *snapshot, const struct snapshot_site *site);

/* findings.c */

/** An array of objects with "kind" and "text", the weightiest first. */
json_t *report_findings(const struct snapshot *snapshot);

/* memory_text.c */

extern const char *const ledger_labels[LEDGER_ROWS];
extern const char page_map_legend[], page_map_cells[];
/** Such as "jemalloc 9". */
void append_arena_name(GString *out, const json_t *arena);
void append_event_arena(GString *out, const struct extent_event *event);
void report_ledger(GString *out, const json_t *facts);
void report_ledger_notes(GString *out, const json_t *facts);
extern const char arena_heading[];
void report_arena_line(GString *out, const json_t *arena);
/** Its hooks, operations and settings. */
void report_arena_details(GString *out, const json_t *arena);
void report_classes(GString *out, const json_t *classes, size_t limit);
void report_mappings(GString *out, const json_t *mappings, size_t limit);
extern const char event_heading[];
void report_event(GString *out, const struct snapshot *snapshot, const struct extent_event *event,
		  size_t stack_width);
/** The ledger and the findings. */
void report_explanation(GString *out, const struct snapshot *snapshot);
/** The rest, with headings. */
void report_memory(GString *out, const struct snapshot *snapshot);
