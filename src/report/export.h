/* What the exports share. Each covers one heap, so that no byte counts twice. */
#pragma once

#include "report/report.h"
#include "snapshot/name_tree.h"

/** Past the top sites, the smaller ones are summed by their innermost location, so that readers can cope. */
#define SMALLER_SITES "[smaller sites]"

/** The outermost frame of every stack of a sampled heap, in the formats that have no place for a remark. */
#define ESTIMATED "[estimated from samples]"
bool export_is_estimated(const struct snapshot *snapshot, const struct report_options *options);

struct export_row {
	uint64_t counters[SITE_TEMPORARY]; /* only those that add up mean anything */
	int64_t weight;                    /* never negative */
	uint32_t node;
	bool is_sum; /* of @node, only the innermost location counts */
};

GArray *export_rows(const struct snapshot *snapshot, const struct report_options *options);
/** As snapshot_stack(). */
void export_stack(const struct snapshot *snapshot, const struct export_row *row, GArray *frames);
/** The `struct weighted_path` of each site that weighs anything. Returns their total. */
int64_t export_paths(const struct snapshot *snapshot, const struct report_options *options,
		     struct name_tree *tree, GArray *paths);
/** For each path of @tree, its weight with that of all that it leads to. They are kept in @sums, as int64_t. */
int64_t *export_sum_paths(const struct name_tree *tree, const GArray *paths, GArray *sums);
/** A frame_namer: its function, or module and offset, escaped. */
char *export_frame_name(void *unused, const struct snapshot_frame *frame);
/** Writes the target's @text as the content of an element or attribute. */
void put_markup(FILE *out, const char *text);

/** An <svg> element, for a file of its own or for a page. It needs flame_script. */
void flame_write(FILE *out, const struct snapshot *snapshot, const struct report_options *options,
		 bool stands_alone);

extern const char flame_script[], page_script[], page_style[];
