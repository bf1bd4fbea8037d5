/* The command line. One table drives the parser and the help. */
#include "cli/options.h"

#include "snapshot/recording.h"

#include <getopt.h>
#include <math.h>
#include <string.h>

enum { DEFAULT_INTERVAL_MS = 10000, MAX_TIME_DAYS = 3650, DAY_MS = 86400000, FIRST_LONG_OPTION = 256 };

static const struct command_row {
	const char *name;
	const char *operands;
	const char *summary;
	const char *example;
} commands[] = {
	[COMMAND_RUN] = { "run", "[--] PROGRAM [ARG...]",
			  "start a program and watch it from its first instruction",
			  "memspy run -o app.memspy ./app --its-option" },
	[COMMAND_ATTACH] = { "attach", "PID", "watch a running process; leaving detaches",
			     "memspy attach --duration 5m 1234" },
	[COMMAND_REPORT] = { "report", "FILE", "print a snapshot of a recording",
			     "memspy report --by peak --top 5 app.memspy" },
};

static const struct {
	const char *names; /* each with a blank on both sides */
	double ms;
} time_units[] = {
	{ " ms msec msecs millisecond milliseconds ", 1 },
	{ "  s sec secs second seconds ", 1000 },
	{ " m min mins minute minutes ", 60000 },
	{ " h hr hrs hour hours ", 3600000 },
	{ " d day days ", DAY_MS },
};

/** Takes one number and its unit off the front of @text. */
static bool take_time(const char **text, bool first, double *total_ms)
{
	const char *at = *text;
	size_t digits = strspn(at, "0123456789.");
	g_autofree char *number = g_strndup(at, digits);
	char *end = NULL;
	double value = g_ascii_strtod(number, &end);
	at += digits + strspn(at + digits, " \t");
	size_t letters = strspn(at, "abcdefghijklmnopqrstuvwxyz");
	g_autofree char *unit = g_strdup_printf(" %.*s ", (int)letters, at);
	*text = at + letters + strspn(at + letters, " \t");
	if (digits == 0 || *end || (letters == 0 && (!first || **text)))
		return false;
	for (size_t i = 0; i < G_N_ELEMENTS(time_units); i++) {
		if (strstr(time_units[i].names, unit)) {
			*total_ms += value * time_units[i].ms;
			return true;
		}
	}
	return false;
}

bool parse_time(const char *text, int64_t *duration_ms, GError **error)
{
	g_autofree char *clean = g_strstrip(g_ascii_strdown(text, -1));
	double total_ms = 0;
	const char *at = clean;
	do
		if (!take_time(&at, at == clean, &total_ms))
			return fail(error, ERROR_USAGE, "'%s' is not a time, such as 500ms, 30, 2s, 5m or 1h",
				    text);
	while (*at);
	if (total_ms < 1 || total_ms > (double)MAX_TIME_DAYS * DAY_MS)
		return fail(error, ERROR_USAGE, "'%s' is not between 1 ms and %d days", text, MAX_TIME_DAYS);
	*duration_ms = llround(total_ms);
	return true;
}

static bool parse_number(const char *text, const char *what, int64_t least, int64_t *value, GError **error)
{
	g_autofree char *clean = g_strstrip(g_strdup(text));
	return g_ascii_string_to_signed(clean, 10, least, INT32_MAX, value, NULL) ||
	       fail(error, ERROR_USAGE, "'%s' is not %s: a whole number from %d up", text, what, (int)least);
}

/** Finds @text in a table whose rows start with their name and whose last row has none. */
static const void *parse_choice(const char *text, const void *table, size_t row_bytes, GError **error)
{
	g_autofree char *clean = g_strstrip(g_strdup(text));
	g_autoptr(GString) names = g_string_new(NULL);
	for (const char *const *name = table; *name; name += row_bytes / sizeof *name) {
		if (g_ascii_strcasecmp(clean, *name) == 0)
			return name;
		g_string_append_printf(names, "%s%s", names->len ? ", " : "", *name);
	}
	g_set_error(error, MEMSPY_ERROR, ERROR_USAGE, "'%s' is not one of %s", text, names->str);
	return NULL;
}

static bool set_output(struct options *options, const char *text, GError **error)
{
	options->output = text;
	return *text || fail(error, ERROR_USAGE, "the file name is empty");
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
	static const char *const kinds[] = { [PROBES_JUMP] = "jump", [PROBES_BREAK] = "break", NULL };
	const char *const *kind = parse_choice(text, kinds, sizeof *kinds, error);
	options->probes = kind ? (enum probe_kind)(kind - kinds) : PROBES_JUMP;
	return kind;
}

static bool add_debug_file(struct options *options, const char *text, GError **error)
{
	g_array_set_size(options->debug_files, options->debug_files->len + 1);
	return debug_file_load(
		text, &g_array_index(options->debug_files, struct debug_file, options->debug_files->len - 1),
		error);
}

static bool set_format(struct options *options, const char *text, GError **error)
{
	return (options->format = parse_choice(text, report_formats, sizeof *report_formats, error));
}

static bool set_ranking(struct options *options, const char *text, GError **error)
{
	const struct ranking *ranking = options->report.ranking =
		parse_choice(text, rankings, sizeof *rankings, error);
	return ranking && (ranking->measure ||
			   fail(error, ERROR_USAGE, "this memspy does not measure %s", ranking->description));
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

static bool set_filter(struct options *options, const char *text, GError **error)
{
	g_free(options->filter);
	options->report.filter = options->filter = g_strstrip(g_strdup(text));
	return *options->filter || fail(error, ERROR_USAGE, "the text to look for is empty");
}

enum {
	FOR_WATCHING = 1 << COMMAND_RUN | 1 << COMMAND_ATTACH,
	FOR_REPORT = 1 << COMMAND_REPORT,
	FOR_ALL = 0xff
};

static const struct option_row {
	const char *name;
	char letter;
	unsigned commands;
	const char *value; /* NULL for a flag */
	bool (*set)(struct options *options, const char *text, GError **error);
	size_t flag_offset;
	const char *help;
} option_rows[] = {
	{ "batch", 0, FOR_WATCHING, NULL, NULL, offsetof(struct options, batch),
	  "leave the terminal to the program" },
	{ "output", 'o', FOR_WATCHING, "FILE", set_output, 0, "the recording (default NAME.PID.memspy)" },
	{ "interval", 0, FOR_WATCHING, "TIME", set_interval, 0, "append a snapshot this often (default 10s)" },
	{ "duration", 0, FOR_WATCHING, "TIME", set_duration, 0, "detach after this long" },
	{ "probes", 0, FOR_WATCHING, "KIND", set_probes, 0, "jump (default) or break" },
	{ "follow", 0, FOR_WATCHING, NULL, NULL, offsetof(struct options, follow),
	  "trace children too, each into a file of its own" },
	{ "debug-file", 0, FOR_WATCHING, "FILE", add_debug_file, 0,
	  "symbols for a stripped module; may be repeated" },
	{ "format", 0, FOR_REPORT, "FORMAT", set_format, 0, "text (default) or json" },
	{ "output", 'o', FOR_REPORT, "FILE", set_output, 0, "write there instead of standard output" },
	{ "snapshot", 0, FOR_REPORT, "N", set_snapshot, 0, "which snapshot, from 0 (default the last)" },
	{ "list", 0, FOR_REPORT, NULL, NULL, offsetof(struct options, list), "list the snapshots" },
	{ "by", 0, FOR_REPORT, "KEY", set_ranking, 0,
	  "live (default), total, calls, largest, peak, temporary or growth" },
	{ "top", 0, FOR_REPORT, "N", set_top, 0, "this many sites (default 10 in text, all in JSON)" },
	{ "filter", 0, FOR_REPORT, "TEXT", set_filter, 0,
	  "only sites with TEXT in a function, file or module" },
	{ "help", 'h', FOR_ALL, NULL, NULL, offsetof(struct options, help), "show this help" },
	{ "version", 0, FOR_ALL, NULL, NULL, offsetof(struct options, version), "show the version" },
};

enum { OPTION_COUNT = G_N_ELEMENTS(option_rows) };

static bool applies(const struct option_row *row, enum command command)
{
	return row->commands >> command & 1;
}

void options_print_help(FILE *out, enum command command)
{
	if (command == COMMAND_NONE) {
		fputs("memspy shows who holds the heap of a Linux process.\n\n", out);
		for (size_t i = COMMAND_RUN; i < G_N_ELEMENTS(commands); i++)
			fprintf(out, "  memspy %s [options] %s\n      %s\n", commands[i].name,
				commands[i].operands, commands[i].summary);
		fputs("\n'memspy COMMAND --help' lists a command's options; 'man memspy' has the rest.\n", out);
		return;
	}
	const struct command_row *chosen = &commands[command];
	fprintf(out, "Usage: memspy %s [options] %s\n%c%s.\n\n", chosen->name, chosen->operands,
		g_ascii_toupper(chosen->summary[0]), chosen->summary + 1);
	for (const struct option_row *row = option_rows; row < option_rows + OPTION_COUNT; row++) {
		g_autofree char *form = g_strjoin(" ", row->name, row->value, NULL);
		if (applies(row, command))
			fprintf(out, "  %c%c%c --%-16s %s\n", row->letter ? '-' : ' ',
				row->letter ? row->letter : ' ', row->letter ? ',' : ' ', form, row->help);
	}
	fprintf(out, "\nExample: %s\n", chosen->example);
}

static bool apply_option(struct options *options, int code, GError **error)
{
	const struct option_row *row = option_rows;
	while (!applies(row, options->command) ||
	       (code != row->letter && code != FIRST_LONG_OPTION + row - option_rows))
		row++;
	if (!row->set) {
		*(bool *)((char *)options + row->flag_offset) = true;
	} else if (!row->set(options, optarg, error)) {
		g_prefix_error(error, "--%s: ", row->name);
		return false;
	}
	return true;
}

/** @argv starts with the command's name. */
static bool parse_options(int argc, char **argv, struct options *options, GError **error)
{
	struct option long_options[OPTION_COUNT + 1] = { 0 }, *next = long_options;
	// What follows the program's name is the program's.
	g_autoptr(GString) letters = g_string_new(options->command == COMMAND_RUN ? "+:" : ":");
	for (int i = 0; i < OPTION_COUNT; i++) {
		const struct option_row *row = &option_rows[i];
		if (!applies(row, options->command))
			continue;
		*next++ = (struct option){ row->name, row->value ? required_argument : no_argument, NULL,
					   FIRST_LONG_OPTION + i };
		if (row->letter)
			g_string_append_printf(letters, "%c%s", row->letter, row->value ? ":" : "");
	}
	optind = 0;
	for (int code; (code = getopt_long(argc, argv, letters->str, long_options, NULL)) != -1;) {
		if (code == ':')
			return fail(error, ERROR_USAGE, "%s needs a value", argv[optind - 1]);
		if (code == '?' && optopt >= FIRST_LONG_OPTION)
			return fail(error, ERROR_USAGE, "--%s takes no value",
				    option_rows[optopt - FIRST_LONG_OPTION].name);
		if (code == '?')
			return fail(error, ERROR_USAGE, "unknown option %s; see 'memspy%s%s --help'",
				    optopt ? (char[]){ '-', (char)optopt, 0 } : argv[optind - 1],
				    options->command ? " " : "", options->command ? argv[0] : "");
		if (!apply_option(options, code, error))
			return false;
	}
	options->operands = argv + optind;
	return true;
}

static bool parse_operands(struct options *options, GError **error)
{
	const struct command_row *command = &commands[options->command];
	if (options->command == COMMAND_NONE)
		return fail(error, ERROR_USAGE,
			    "a command is needed: run, attach or report; see 'memspy --help'");
	if (!options->operands[0] || (options->command != COMMAND_RUN && options->operands[1]))
		return fail(error, ERROR_USAGE, "usage: memspy %s [options] %s", command->name,
			    command->operands);
	int64_t pid = 0;
	if (options->command == COMMAND_ATTACH &&
	    !parse_number(options->operands[0], "a process id", 1, &pid, error))
		return false;
	options->pid = (pid_t)pid;
	return true;
}

bool options_parse(int argc, char **argv, struct options *options, GError **error)
{
	*options = (struct options){
		.interval_ms = DEFAULT_INTERVAL_MS,
		.debug_files = g_array_new(FALSE, TRUE, sizeof(struct debug_file)),
		.format = report_formats,
		.report.ranking = rankings,
		.snapshot = SNAPSHOT_LAST,
	};
	g_array_set_clear_func(options->debug_files, (GDestroyNotify)debug_file_clear);
	if (argc > 1 && argv[1][0] != '-') {
		for (size_t i = COMMAND_RUN; i < G_N_ELEMENTS(commands); i++)
			if (g_ascii_strcasecmp(argv[1], commands[i].name) == 0)
				options->command = i;
		options->help = strcmp(argv[1], "help") == 0;
		if (!options->command)
			return options->help ||
			       fail(error, ERROR_USAGE,
				    "unknown command '%s'; there are run, attach and report", argv[1]);
		argc--;
		argv++;
	}
	return parse_options(argc, argv, options, error) &&
	       (options->help || options->version || parse_operands(options, error));
}

void options_clear(struct options *options)
{
	g_array_unref(options->debug_files);
	g_free(options->filter);
}
