/* Reads the command line. */
#include "cli/options.h"

#include "cli/values.h"
#include "snapshot/recording.h"

#include <getopt.h>
#include <string.h>

enum { DEFAULT_INTERVAL_MS = 10000, FIRST_LONG_OPTION = 256, MAX_OPTIONS = 64 };

static bool apply_option(struct options *options, int code, GError **error)
{
	const struct option_row *row = option_rows;
	while (!option_applies(row, options->command) ||
	       (code != row->letter && code != FIRST_LONG_OPTION + row - option_rows))
		row++;
	if (!row->set) {
		*(bool *)((char *)options + row->offset) = true;
	} else if (!row->set(options, optarg, error)) {
		g_prefix_error(error, "--%s: ", row->name);
		return false;
	}
	return true;
}

static bool refuse_unknown(const struct options *options, const struct option *known, const char *word,
			   GError **error)
{
	g_autofree char *name = g_strndup(word + strspn(word, "-"), strcspn(word + strspn(word, "-"), "="));
	const char *command = options->command ? command_rows[options->command].name : NULL;
	for (const struct option_row *row = option_rows; !optopt && row->name; row++)
		if (strcmp(row->name, name) == 0)
			return command ? fail(error, ERROR_USAGE,
					      "--%s is an option of %s, not of this command", name,
					      command_rows[__builtin_ctz(row->commands)].name)
				       : fail(error, ERROR_USAGE, "--%s comes after the command", name);
	const char *near = nearest_choice(name, known, sizeof *known);
	if (near && strlen(name) > 1)
		return fail(error, ERROR_USAGE, "unknown option %s; did you mean --%s?", word, near);
	return fail(error, ERROR_USAGE, "unknown option %s; see 'memspy%s%s --help'",
		    optopt ? (char[]){ '-', (char)optopt, 0 } : word, command ? " " : "",
		    command ? command : "");
}

/** @argv starts with the command's name. */
static bool parse_options(int argc, char **argv, struct options *options, GError **error)
{
	struct option long_options[MAX_OPTIONS] = {}, *next = long_options;
	// What follows the program's name is the program's.
	g_autoptr(GString) letters = g_string_new(options->command == COMMAND_RUN ? "+:" : ":");
	for (const struct option_row *row = option_rows; row->name; row++) {
		if (!option_applies(row, options->command))
			continue;
		*next++ = (struct option){ row->name, row->value ? required_argument : no_argument, NULL,
					   FIRST_LONG_OPTION + (int)(row - option_rows) };
		if (row->letter)
			g_string_append_printf(letters, "%c%s", row->letter, row->value ? ":" : "");
	}
	optind = 0;
	for (int code, before = 1; (code = getopt_long(argc, argv, letters->str, long_options, NULL)) != -1;
	     before = optind) {
		if (code == ':')
			return fail(error, ERROR_USAGE, "%s needs a value", argv[optind - 1]);
		if (code == '?' && optopt >= FIRST_LONG_OPTION)
			return fail(error, ERROR_USAGE, "--%s takes no value",
				    option_rows[optopt - FIRST_LONG_OPTION].name);
		// Within a group of letters, getopt has not moved on yet.
		if (code == '?')
			return refuse_unknown(options, long_options, argv[optind - (optind > before)], error);
		if (!apply_option(options, code, error))
			return false;
	}
	options->operands = argv + optind;
	return true;
}

static bool parse_operands(struct options *options, GError **error)
{
	const struct command_row *command = &command_rows[options->command];
	if (options->command == COMMAND_NONE)
		return fail(error, ERROR_USAGE,
			    "a command is needed, such as run or attach; see 'memspy --help'");
	guint count = g_strv_length(options->operands);
	if (count == 0 || (options->command != COMMAND_RUN && count > 1U + (options->command == COMMAND_DIFF)))
		return fail(error, ERROR_USAGE, "usage: memspy %s [options] %s", command->name,
			    command->operands);
	return command->operand != OPERAND_PROCESS || parse_process(options->operands[0], &options->pid, error);
}

bool options_have_budget(const struct options *options)
{
	for (size_t i = 0; i < BUDGETS; i++)
		if (options->budgets[i] != NO_LIMIT)
			return true;
	return false;
}

static bool check_combination(struct options *options, GError **error)
{
	const struct stop_conditions *stop = &options->stop;
	options->follow |= options_have_budget(options);
	options->leaks |= options->budgets[BUDGET_LEAK] != NO_LIMIT;
	const char *needs_every_block =
		options->leaks                              ? "a scan for leaks"
		: options->budgets[BUDGET_PEAK] != NO_LIMIT ? "--max-peak"
		: stop->size_bytes != NO_LIMIT || stop->heap_bytes != NO_LIMIT || stop->functions->len
			? "this --stop-when"
			: NULL;
	if (options->sample_bytes && needs_every_block)
		return fail(error, ERROR_USAGE, "%s needs every block, so it cannot go with --sample",
			    needs_every_block);
	if (options->sample_bytes && options->probes == PROBES_BREAK)
		return fail(error, ERROR_USAGE,
			    "--sample needs jump probes: a breakpoint costs the same whether its call is "
			    "recorded or not");
	if (options->suppressions->len && !options->leaks && options->batch)
		return fail(error, ERROR_USAGE, "--suppressions needs --leaks or --max-leak");
	if (options->gdb && !stop->is_set)
		return fail(error, ERROR_USAGE, "--gdb needs --stop-when");
	g_autofree char *gdb = options->gdb ? g_find_program_in_path("gdb") : NULL;
	if (options->gdb && !gdb)
		return fail(error, ERROR_USAGE, "--gdb: there is no gdb on the PATH");
	return !options->list || options->format->write_list ||
	       fail(error, ERROR_USAGE, "--list is written as text or json");
}

static bool parse_command(const char *word, struct options *options, GError **error)
{
	for (size_t i = 0; i < COMMANDS; i++) {
		if (g_ascii_strcasecmp(word, command_rows[i].name) == 0) {
			options->command = i;
			return true;
		}
	}
	const char *near = nearest_choice(word, command_rows, sizeof *command_rows);
	if (g_ascii_isdigit(*word) || strchr(word, '/'))
		near = g_ascii_isdigit(*word) ? "attach" : g_str_has_suffix(word, ".memspy") ? "view" : "run";
	near = g_ascii_strcasecmp(word, "version") == 0 ? "--version" : near;
	if (near)
		return fail(error, ERROR_USAGE, "unknown command '%s'; did you mean 'memspy %s'?", word, near);
	return fail(error, ERROR_USAGE, "unknown command '%s'; see 'memspy --help'", word);
}

bool options_parse(int argc, char **argv, struct options *options, GError **error)
{
	*options = (struct options){
		.interval_ms = DEFAULT_INTERVAL_MS,
		.debug_files = g_array_new(FALSE, TRUE, sizeof(struct debug_file)),
		.pools = g_ptr_array_new_with_free_func(pool_free),
		.suppressions = g_ptr_array_new_with_free_func((GDestroyNotify)g_pattern_spec_free),
		.seed = -1,
		.budgets = { NO_LIMIT, NO_LIMIT, NO_LIMIT },
		.stop = { false, NO_LIMIT, NO_LIMIT, 0, g_ptr_array_new_with_free_func(g_free) },
		.report.ranking = rankings,
		.snapshot = SNAPSHOT_LAST,
		.from = SNAPSHOT_LAST,
		.max_growth = NO_LIMIT,
		.max_growth_percent = -1,
	};
	g_array_set_clear_func(options->debug_files, (GDestroyNotify)debug_file_clear);
	if (argc > 1 && argv[1][0] != '-') {
		if (!parse_command(argv[1], options, error))
			return false;
		options->help = options->command == COMMAND_NONE;
		if (options->help)
			return !argv[2] || parse_command(argv[2], options, error);
		argc--;
		argv++;
	}
	return parse_options(argc, argv, options, error) &&
	       (options->help || options->version ||
		(parse_operands(options, error) && options_settle_format(options, error) &&
		 check_combination(options, error)));
}

void options_clear(struct options *options)
{
	g_array_unref(options->debug_files);
	g_ptr_array_unref(options->pools);
	g_ptr_array_unref(options->suppressions);
	g_ptr_array_unref(options->stop.functions);
	g_free(options->filter);
	g_free(options->heap);
}
