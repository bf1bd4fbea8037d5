#pragma once

#include "allocators/pools.h"
#include "report/report.h"

#include <stdio.h>

#define MEMSPY_VERSION "0.1.0"

enum { EXIT_OVER_BUDGET = 23, EXIT_MEMSPY_FAILED = 125, EXIT_NOT_EXECUTABLE = 126, EXIT_NOT_FOUND = 127 };

enum command {
	COMMAND_NONE,
	COMMAND_RUN,
	COMMAND_ATTACH,
	COMMAND_SNAPSHOT,
	COMMAND_REPORT,
	COMMAND_VIEW,
	COMMAND_DIFF,
	COMMAND_COMPLETION,
	COMMANDS
};

enum budget { BUDGET_LEAK, BUDGET_PEAK, BUDGET_RSS, BUDGETS };
#define NO_LIMIT UINT64_MAX

/** Any one of them stops the process. */
struct stop_conditions {
	bool is_set;
	uint64_t size_bytes, heap_bytes; /* each NO_LIMIT if it is not one */
	unsigned operations;             /* a mask */
	GPtrArray *functions;
};

struct options {
	enum command command;
	bool help, version;
	char **operands; /* within argv */
	const char *output;

	/* run and attach */
	pid_t pid;
	int64_t interval_ms;
	int64_t duration_ms; /* 0 for no limit */
	enum probe_kind probes;
	bool batch, follow, leaks, gdb;
	GArray *debug_files; /* struct debug_file */
	GPtrArray *pools;
	GPtrArray *suppressions; /* GPatternSpec */
	uint64_t sample_bytes;
	int64_t seed;                /* negative for a random one */
	uint64_t memory_limit_bytes; /* 0 for the default */
	uint64_t budgets[BUDGETS];
	struct stop_conditions stop;
	const char *metrics;

	/* snapshot, report and diff */
	const struct report_format *format;
	struct report_options report;
	char *filter, *heap;
	int64_t snapshot, from;
	bool list;
	uint64_t max_growth;
	double max_growth_percent; /* negative if there is no such budget */
};

/** Call options_clear() whatever the result. */
bool options_parse(int argc, char **argv, struct options *options, GError **error);
void options_clear(struct options *options);
bool options_have_budget(const struct options *options);

/* One table drives the parser, the help and the completions. */

enum operand_kind { OPERAND_PROGRAM, OPERAND_PROCESS, OPERAND_FILE, OPERAND_SHELL };

/** Indexed by `enum command`, and ends with an empty row. */
extern const struct command_row {
	const char *name;
	const char *operands;
	enum operand_kind operand;
	const char *summary;
	const char *examples[4];
} command_rows[];

/** Ends with an empty row. */
extern const struct option_row {
	const char *name;
	char letter;
	unsigned commands;
	const char *value; /* NULL for a flag */
	bool (*set)(struct options *options, const char *text, GError **error);
	size_t offset; /* of the field, for a flag or a budget */
	const char *help;
} option_rows[];

static inline bool option_applies(const struct option_row *row, enum command command)
{
	return row->commands >> command & 1;
}

/** Without --format, the name of the output decides. */
bool options_settle_format(struct options *options, GError **error);

/** The words that @row takes under @command, with blanks between them; "" if it takes others. */
char *option_choices(const struct option_row *row, enum command command);

/* help.c */
void help_print(FILE *out, enum command command);
bool completion_print(FILE *out, const char *shell, GError **error);
