/* The commands and their options. */
#include "cli/options.h"
#include "cli/suppressions.h"
#include "cli/values.h"

#include <string.h>

const struct command_row command_rows[] = {
	[COMMAND_NONE] = { .name = "help" },
	[COMMAND_RUN] = { "run",
			  "[--] PROGRAM [ARG...]",
			  OPERAND_PROGRAM,
			  "start a program and watch it from its first instruction",
			  { "memspy run ./app --its-option",
			    "memspy run --batch --max-leak 0 --max-peak 64M ./run-tests.sh",
			    "memspy run --pool 'alloc=arena_get(pool,size) reset=arena_clear(pool)' ./app" } },
	[COMMAND_ATTACH] = { "attach",
			     "PID|NAME",
			     OPERAND_PROCESS,
			     "watch a running process; leaving detaches",
			     { "memspy attach redis-server", "memspy attach --batch --duration 5m --leaks 1234",
			       "memspy attach --stop-when 'size>=64M' --gdb 1234" } },
	[COMMAND_SNAPSHOT] = { "snapshot",
			       "PID|NAME",
			       OPERAND_PROCESS,
			       "explain a process's RSS and arenas, without stopping or changing it",
			       { "memspy snapshot 1234",
				 "memspy snapshot --format json -o now.json redis-server" } },
	[COMMAND_REPORT] = { "report",
			     "FILE",
			     OPERAND_FILE,
			     "print or export a snapshot of a recording",
			     { "memspy report --by peak --top 5 app.memspy",
			       "memspy report --format html -o app.html app.memspy" } },
	[COMMAND_VIEW] = { "view",
			   "FILE",
			   OPERAND_FILE,
			   "open the dashboard on a recording",
			   { "memspy view app.memspy" } },
	[COMMAND_DIFF] = { "diff",
			   "OLD [NEW]",
			   OPERAND_FILE,
			   "show what grew, between two recordings or within one",
			   { "memspy diff --from 2 --to 9 app.memspy",
			     "memspy diff --max-growth 5% main.memspy branch.memspy" } },
	[COMMAND_COMPLETION] = { "completion",
				 "bash|zsh|fish",
				 OPERAND_SHELL,
				 "print a shell's completions",
				 { "source <(memspy completion bash)" } },
	[COMMANDS] = {},
};

static const char *const probe_kinds[] = { [PROBES_JUMP] = "jump", [PROBES_BREAK] = "break", NULL };

static bool set_file(const char **field, const char *text, GError **error)
{
	*field = text;
	return *text || fail(error, ERROR_USAGE, "the file name is empty");
}

static bool set_output(struct options *options, const char *text, GError **error)
{
	return set_file(&options->output, text, error);
}

static bool set_metrics(struct options *options, const char *text, GError **error)
{
	return set_file(&options->metrics, text, error);
}

static bool set_interval(struct options *options, const char *text, GError **error)
{
	return parse_time(text, &options->interval_ms, error);
}

static bool set_duration(struct options *options, const char *text, GError **error)
{
	return parse_time(text, &options->duration_ms, error);
}

static bool set_probes(struct options *options, const char *text, GError **error)
{
	const char *const *kind = parse_choice(text, probe_kinds, sizeof *probe_kinds, error);
	options->probes = kind ? (enum probe_kind)(kind - probe_kinds) : PROBES_JUMP;
	return kind;
}

static bool set_sample(struct options *options, const char *text, GError **error)
{
	return parse_size(text, &options->sample_bytes, error) &&
	       (options->sample_bytes - 1 < 1ULL << 32 ||
		fail(error, ERROR_USAGE, "'%s' is not between 1 byte and 4 GiB", text));
}

static bool set_seed(struct options *options, const char *text, GError **error)
{
	return parse_number(text, "a seed", 0, &options->seed, error);
}

static bool set_memory_limit(struct options *options, const char *text, GError **error)
{
	return parse_size(text, &options->memory_limit_bytes, error) &&
	       (options->memory_limit_bytes >= 32 << 20 ||
		fail(error, ERROR_USAGE, "'%s' is less than the 32 MiB that memspy needs", text));
}

static bool add_debug_file(struct options *options, const char *text, GError **error)
{
	g_array_set_size(options->debug_files, options->debug_files->len + 1);
	return debug_file_load(
		text, &g_array_index(options->debug_files, struct debug_file, options->debug_files->len - 1),
		error);
}

static bool add_pool(struct options *options, const char *text, GError **error)
{
	return pools_parse(options->pools, text, error);
}

static bool add_suppressions(struct options *options, const char *text, GError **error)
{
	return suppressions_load(options->suppressions, text, error);
}

static bool set_max_leak(struct options *options, const char *text, GError **error)
{
	return parse_size(text, &options->budgets[BUDGET_LEAK], error);
}

static bool set_max_peak(struct options *options, const char *text, GError **error)
{
	return parse_size(text, &options->budgets[BUDGET_PEAK], error);
}

static bool set_max_rss(struct options *options, const char *text, GError **error)
{
	return parse_size(text, &options->budgets[BUDGET_RSS], error);
}

static bool add_stop_condition(struct options *options, const char *text, GError **error)
{
	struct stop_conditions *stop = &options->stop;
	g_auto(GStrv) parts = g_regex_split_simple("^\\s*(?:(size|heap)\\s*(>=?)|(in|op)\\s*(==?))\\s*", text,
						   G_REGEX_CASELESS | G_REGEX_RAW, 0);
	guint count = g_strv_length(parts);
	if (count < 4 || !*g_strstrip(parts[count - 1]))
		return fail(error, ERROR_USAGE,
			    "'%s' is not such as 'size>=64M', 'heap>=2G', 'in=FUNCTION' or 'op=purge_forced' "
			    "(mind the quotes)",
			    text);
	const char *key = parts[count - 3], *value = parts[count - 1];
	stop->is_set = true;
	if (g_ascii_strcasecmp(key, "in") == 0) {
		g_ptr_array_add(stop->functions, g_strdup(value));
		return true;
	}
	if (g_ascii_strcasecmp(key, "op") == 0) {
		const char *const *name = parse_choice(value, operation_names, sizeof *operation_names, error);
		stop->operations |= name ? 1U << (name - operation_names) : 0;
		return name;
	}
	uint64_t size_bytes = 0,
		 *limit = g_ascii_strcasecmp(key, "size") == 0 ? &stop->size_bytes : &stop->heap_bytes;
	bool ok = parse_size(value, &size_bytes, error);
	*limit = MIN(*limit, size_bytes + (strcmp(parts[count - 2], ">") == 0));
	return ok;
}

static bool format_applies(const struct report_format *format, enum command command)
{
	return command == COMMAND_DIFF ? format->write_diff != NULL
				       : command != COMMAND_SNAPSHOT || !format->needs_sites;
}

static bool set_format(struct options *options, const char *text, GError **error)
{
	options->format = parse_choice(text, report_formats, sizeof *report_formats, error);
	return options->format && (format_applies(options->format, options->command) ||
				   fail(error, ERROR_USAGE, "%s cannot be written as %s",
					command_rows[options->command].name, options->format->name));
}

static bool set_ranking(struct options *options, const char *text, GError **error)
{
	return (options->report.ranking = parse_choice(text, rankings, sizeof *rankings, error));
}

static bool set_top(struct options *options, const char *text, GError **error)
{
	int64_t top = 0;
	bool ok = parse_number(text, "a number of sites", 1, &top, error);
	options->report.top = (size_t)top;
	return ok;
}

static bool set_snapshot(struct options *options, const char *text, GError **error)
{
	return parse_number(text, "a snapshot's number", 0, &options->snapshot, error);
}

static bool set_from(struct options *options, const char *text, GError **error)
{
	return parse_number(text, "a snapshot's number", 0, &options->from, error);
}

static bool set_filter(struct options *options, const char *text, GError **error)
{
	g_free(options->filter);
	options->report.filter = options->filter = g_strstrip(g_strdup(text));
	return *options->filter || fail(error, ERROR_USAGE, "the text to look for is empty");
}

static bool set_heap(struct options *options, const char *text, GError **error)
{
	g_free(options->heap);
	options->report.heap = options->heap = g_strstrip(g_strdup(text));
	return *options->heap || fail(error, ERROR_USAGE, "the heap's name is empty");
}

static bool set_max_growth(struct options *options, const char *text, GError **error)
{
	if (!strchr(text, '%'))
		return parse_size(text, &options->max_growth, error);
	char *end = NULL;
	options->max_growth_percent = g_ascii_strtod(text, &end);
	g_autofree char *rest = g_strstrip(g_strdup(end));
	return (end != text && strcmp(rest, "%") == 0 && options->max_growth_percent >= 0 &&
		options->max_growth_percent < 1e12) ||
	       fail(error, ERROR_USAGE, "'%s' is not a percentage, such as 5%%", text);
}

enum {
	WATCHING = 1 << COMMAND_RUN | 1 << COMMAND_ATTACH,
	REPORT = 1 << COMMAND_REPORT,
	DIFF = 1 << COMMAND_DIFF,
	PRINTING = REPORT | DIFF | 1 << COMMAND_SNAPSHOT,
	ALL = 0xff
};

#define FLAG(field) NULL, NULL, offsetof(struct options, field)

const struct option_row option_rows[] = {
	{ "batch", 0, WATCHING, FLAG(batch), "no dashboard: leave the terminal to the program" },
	{ "output", 'o', WATCHING, "FILE", set_output, 0, "the recording (default NAME.PID.memspy)" },
	{ "interval", 0, WATCHING, "TIME", set_interval, 0, "append a snapshot this often (default 10s)" },
	{ "duration", 0, WATCHING, "TIME", set_duration, 0, "detach after this long" },
	{ "probes", 0, WATCHING, "KIND", set_probes, 0, "jump (default) or break" },
	{ "sample", 0, WATCHING, "SIZE", set_sample, 0, "record about one allocation for each SIZE bytes" },
	{ "seed", 0, WATCHING, "N", set_seed, 0, "for the random choices of sampling" },
	{ "follow", 0, WATCHING, FLAG(follow), "trace children too, each into a file of its own" },
	{ "pool", 0, WATCHING, "SPEC", add_pool, 0, "a custom allocator; may be repeated" },
	{ "leaks", 0, WATCHING, FLAG(leaks), "scan for unreachable blocks at the last snapshot" },
	{ "suppressions", 0, WATCHING, "FILE", add_suppressions, 0,
	  "leaks to ignore, in the format of LeakSanitizer" },
	{ "max-leak", 0, WATCHING, "SIZE", set_max_leak, 0, "exit with 23 if a process leaks more" },
	{ "max-peak", 0, WATCHING, "SIZE", set_max_peak, 0,
	  "exit with 23 if the heap of a process grows larger" },
	{ "max-rss", 0, WATCHING, "SIZE", set_max_rss, 0, "exit with 23 if the RSS of a process does" },
	{ "stop-when", 0, WATCHING, "COND", add_stop_condition, 0,
	  "size>=64M, heap>=2G, in=FUNCTION or op=OPERATION" },
	{ "gdb", 0, WATCHING, FLAG(gdb), "start gdb on the process that has been stopped" },
	{ "debug-file", 0, WATCHING | 1 << COMMAND_SNAPSHOT, "FILE", add_debug_file, 0,
	  "symbols for a stripped module; may be repeated" },
	{ "memory-limit", 0, WATCHING, "SIZE", set_memory_limit, 0,
	  "for memspy itself (default half of what is free)" },
	{ "metrics", 0, WATCHING, "FILE", set_metrics, 0, "keep a Prometheus text file up to date" },
	{ "format", 0, PRINTING, "FORMAT", set_format, 0,
	  "one of those below (default by the suffix of -o, or text)" },
	{ "output", 'o', PRINTING, "FILE", set_output, 0, "write there instead of standard output" },
	{ "snapshot", 0, REPORT | 1 << COMMAND_VIEW, "N", set_snapshot, 0,
	  "which snapshot, from 0 (default the last)" },
	{ "list", 0, REPORT, FLAG(list), "list the snapshots" },
	{ "from", 0, DIFF, "N", set_from, 0, "snapshot of OLD (default its last, or with no NEW its first)" },
	{ "to", 0, DIFF, "N", set_snapshot, 0, "snapshot of NEW (default the last)" },
	{ "by", 0, REPORT | DIFF, "KEY", set_ranking, 0, "what to rank and weigh sites by (default live)" },
	{ "top", 0, REPORT | DIFF, "N", set_top, 0, "this many sites (default 10 in text, all in JSON)" },
	{ "filter", 0, REPORT | DIFF, "TEXT", set_filter, 0,
	  "only sites with TEXT in a function, file or module" },
	{ "heap", 0, REPORT, "NAME", set_heap, 0, "only this heap (exports default to malloc)" },
	{ "max-growth", 0, DIFF, "LIMIT", set_max_growth, 0,
	  "exit with 23 on more growth than this size or percentage" },
	{ "help", 'h', ALL, FLAG(help), "show this help" },
	{ "version", 0, ALL, FLAG(version), "show the version" },
	{},
};

char *option_choices(const struct option_row *row, enum command command)
{
	g_autoptr(GStrvBuilder) words = g_strv_builder_new();
	for (const char *const *kind = probe_kinds; row->set == set_probes && *kind; kind++)
		g_strv_builder_add(words, *kind);
	for (const struct ranking *ranking = rankings; row->set == set_ranking && ranking->key; ranking++)
		g_strv_builder_add(words, ranking->key);
	for (const struct report_format *format = report_formats; row->set == set_format && format->name;
	     format++)
		if (format_applies(format, command))
			g_strv_builder_add(words, format->name);
	g_auto(GStrv) list = g_strv_builder_end(words);
	return g_strjoinv(" ", list);
}

bool options_settle_format(struct options *options, GError **error)
{
	if (options->format)
		return true;
	bool prints = PRINTING >> options->command & 1;
	options->format = prints && options->output ? report_format_for_path(options->output) : report_formats;
	return format_applies(options->format, options->command) ||
	       fail(error, ERROR_USAGE, "%s cannot be written as %s, which the name %s asks for; give --format",
		    command_rows[options->command].name, options->format->name, options->output);
}
