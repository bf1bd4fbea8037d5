/* Turns a snapshot into text for people and for programs. */
#pragma once

#include "snapshot/snapshot.h"

#include <stdio.h>

/** A way to rank sites. The table ends with an empty row, and starts with the default. */
struct ranking {
	const char *key;
	const char *description;
	int64_t (*measure)(const struct snapshot_site *site); /* NULL if memspy does not measure it */
};

extern const struct ranking rankings[];

struct report_options {
	const struct ranking *ranking;
	size_t top; /* 0 for the format's default */
	const char *filter;
};

/** The table ends with an empty row, and starts with the default. */
struct report_format {
	const char *name;
	void (*write)(FILE *out, const struct snapshot *snapshot, const struct report_options *options);
	/** @list is an array of the facts of each snapshot. */
	void (*write_list)(FILE *out, const json_t *list);
};

extern const struct report_format report_formats[];

/** The sites that match the filter, by heap and then by rank. */
GPtrArray *report_select(const struct snapshot *snapshot, const struct report_options *options);

void report_text(FILE *out, const struct snapshot *snapshot, const struct report_options *options);
void report_text_list(FILE *out, const json_t *list);
void report_json(FILE *out, const struct snapshot *snapshot, const struct report_options *options);
void report_json_list(FILE *out, const json_t *list);
/** What `--list` keeps of a snapshot. */
json_t *report_list_entry(const struct snapshot *snapshot);

/** The lines that say what was watched, what it holds, and what is not in the figures. */
void report_overview(GString *out, const json_t *facts);
/** One screen at the end of a recording, whose sites are the highest in @counter. */
void report_summary(GString *out, const struct snapshot *snapshot, enum site_counter counter);
