#include "report/export.h"

#include "report/words.h"

enum { NAME_WIDTH = 120 };

GPtrArray *export_sites(const struct snapshot *snap, const struct report_options *options)
{
	struct report_options chosen = *options;
	chosen.heap = chosen.heap ? chosen.heap : snap->heap_names[HEAP_MALLOC];
	chosen.top = 0;
	return report_select(snap, &chosen);
}

GArray *export_rows(const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GPtrArray) sites = export_sites(snap, options);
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

int64_t export_paths(const struct snapshot *snap, const struct report_options *options, struct name_tree *tree,
		     GArray *paths)
{
	g_autoptr(GPtrArray) sites = export_sites(snap, options);
	return export_weigh(snap, sites, options->ranking, tree, paths);
}

int64_t *export_sum_paths(const struct name_tree *tree, const GArray *paths)
{
	int64_t *weights = g_new0(int64_t, tree->paths.count);
	for (guint i = 0; i < paths->len; i++)
		weights[g_array_index(paths, struct weighted_path, i).path] +=
			g_array_index(paths, struct weighted_path, i).weight;
	for (uint32_t path = tree->paths.count; path-- > 1;)
		weights[stack_tree_node(&tree->paths, path)->parent] += weights[path];
	return weights;
}

int64_t export_weigh(const struct snapshot *snap, const GPtrArray *sites, const struct ranking *ranking,
		     struct name_tree *tree, GArray *paths)
{
	int64_t total = 0;
	name_tree_update(tree, snap);
	for (guint i = 0; i < sites->len; i++) {
		const struct snapshot_site *site = sites->pdata[i];
		struct weighted_path item = { name_tree_path(tree, site->node),
					      ranking_measure(ranking, site) };
		if (item.weight > 0 && item.weight <= INT64_MAX - total) {
			g_array_append_val(paths, item);
			total += item.weight;
		}
	}
	return total;
}

char *export_frame_name(void *unused, const struct snapshot_frame *frame)
{
	(void)unused;
	GString *name = g_string_new(NULL);
	append_frame_name(name, frame, NAME_WIDTH);
	return g_string_free(name, FALSE);
}

void put_markup(FILE *out, const char *text)
{
	g_autofree char *printable = escaped(text), *markup = g_markup_escape_text(printable, -1);
	fputs(markup, out);
}
