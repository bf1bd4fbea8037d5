#pragma once

#include "probes/probes.h"
#include "report/report.h"

#define MEMSPY_VERSION "0.1.0"

enum { EXIT_MEMSPY_FAILED = 125, EXIT_NOT_EXECUTABLE = 126, EXIT_NOT_FOUND = 127 };

enum command { COMMAND_NONE, COMMAND_RUN, COMMAND_ATTACH, COMMAND_REPORT };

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
	bool batch, follow;
	GArray *debug_files; /* struct debug_file */

	/* report */
	const struct report_format *format;
	struct report_options report;
	char *filter;
	int64_t snapshot;
	bool list;
};

/** Call options_clear() whatever the result. */
bool options_parse(int argc, char **argv, struct options *options, GError **error);
void options_clear(struct options *options);
void options_print_help(FILE *out, enum command command);

/** A time as people type it: "500ms", "30", "1.5 min", "1h30m". It is more than 0. */
bool parse_time(const char *text, int64_t *duration_ms, GError **error);
