#include "report/export.h"

#include "report/words.h"

#include <string.h>

enum { NAME_WIDTH = 120 };

static struct report_options of_one_heap(const struct snapshot *snap, const struct report_options *options)
{
	return (struct report_options){ options->ranking, 0, options->filter,
					options->heap ? options->heap : snap->heap_names[HEAP_MALLOC] };
}

bool export_is_estimated(const struct snapshot *snap, const struct report_options *options)
{
	return facts_number(snap->facts, "capture.sample_bytes") &&
	       g_ascii_strcasecmp(of_one_heap(snap, options).heap, snap->heap_names[HEAP_MALLOC]) == 0;
}

GArray *export_rows(const struct snapshot *snap, const struct report_options *options)
{
	const struct report_options chosen = of_one_heap(snap, options);
	g_autoptr(GPtrArray) sites = report_select(snap, &chosen);
	g_autofree uint32_t *sums = g_new0(uint32_t, snap->locations->len);
	GArray *rows = g_array_new(FALSE, FALSE, sizeof(struct export_row));
	for (guint i = 0; i < sites->len; i++) {
		const struct snapshot_site *site = sites->pdata[i];
		uint32_t
			own = 0,
			*place =
				i < options->top
					? &own
					: &sums[SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->location];
		if (!*place)
			*place = g_array_append_vals(
					 rows,
					 &(struct export_row){ .node = site->node, .is_sum = place != &own }, 1)
					 ->len;
		struct export_row *row = &g_array_index(rows, struct export_row, *place - 1);
		for (size_t counter = 0; counter < G_N_ELEMENTS(row->counters); counter++)
			row->counters[counter] += site->counters[counter];
		row->weight = (int64_t)((uint64_t)row->weight +
					(uint64_t)MAX(ranking_measure(options->ranking, site), 0));
	}
	return rows;
}

void export_stack(const struct snapshot *snap, const struct export_row *row, GArray *frames)
{
	snapshot_stack(snap, row->node, frames);
	if (row->is_sum)
		g_array_set_size(frames,
				 SNAPSHOT_ROW(snap, locations, snapshot_location,
					      SNAPSHOT_ROW(snap, nodes, snapshot_node, row->node)->location)
					 ->frame_count);
}

int64_t *export_sum_paths(const struct name_tree *tree, const GArray *paths, GArray *sums)
{
	bulk_make_room(g_array_set_size(sums, 0), tree->paths.count);
	int64_t *weights =
		memset(g_array_set_size(sums, tree->paths.count)->data, 0, tree->paths.count * sizeof *weights);
	for (guint i = 0; i < paths->len; i++)
		weights[g_array_index(paths, struct weighted_path, i).path] +=
			g_array_index(paths, struct weighted_path, i).weight;
	for (uint32_t path = tree->paths.count; path-- > 1;)
		weights[stack_tree_node(&tree->paths, path)->parent] += weights[path];
	return weights;
}

int64_t export_paths(const struct snapshot *snap, const struct report_options *options, struct name_tree *tree,
		     GArray *paths)
{
	const struct report_options chosen = of_one_heap(snap, options);
	g_auto(site_filter) filter = site_filter_new(snap, &chosen);
	name_tree_update(tree, snap, SIZE_MAX);
	bulk_make_room(paths, snap->sites->len);
	struct weighted_path *first = (struct weighted_path *)g_array_set_size(paths, snap->sites->len)->data,
			     *next = first;
	int64_t total = 0;
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		int64_t weight = ranking_measure(options->ranking, site);
		if (weight > 0 && weight <= INT64_MAX - total && site_filter_passes(&filter, site)) {
			*next++ = (struct weighted_path){ name_tree_path(tree, site->node), weight };
			total += weight;
		}
	}
	g_array_set_size(paths, (guint)(next - first));
	return total;
}

char *export_frame_name(void *, const struct snapshot_frame *frame)
{
	GString *name = g_string_new(NULL);
	append_frame_name(name, frame, NAME_WIDTH);
	return g_string_free(name, FALSE);
}

void put_markup(FILE *out, const char *text)
{
	g_autofree char *printable = escaped(text), *markup = g_markup_escape_text(printable, -1);
	fputs(markup, out);
}
