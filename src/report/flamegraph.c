/* A flame graph, root at the top. It is whole without its script, which adds zoom and search. */
#include "report/export.h"

#include "report/words.h"

#include <string.h>

enum {
	WIDTH = 1200,
	ROW_HEIGHT = 18,
	HEADING_HEIGHT = 48,
	LETTER_WIDTH = 7,
	FINEST_SHARE = 5000,
	MAX_CELLS = 12000
};

struct cell {
	uint32_t path, parent, depth;
	int64_t offset;
};

struct flame {
	struct name_tree tree;
	int64_t *weights; /* of each path, with all that it leads to */
	GArray *cells;    /* each after its parent */
	uint32_t depth;
};

static int by_parent_and_name(const void *left, const void *right, void *tree)
{
	const struct cell *a = left, *b = right;
	return a->parent != b->parent ? (a->parent > b->parent ? 1 : -1)
				      : strcmp(name_tree_name(tree, a->path), name_tree_name(tree, b->path));
}

static void lay_out(struct flame *flame)
{
	const struct stack_tree *paths = &flame->tree.paths;
	for (int64_t least = flame->weights[0] / FINEST_SHARE + 1;
	     flame->cells->len == 0 || flame->cells->len > MAX_CELLS; least += MIN(least, INT64_MAX - least)) {
		g_array_append_vals(g_array_set_size(flame->cells, 0), &(struct cell){}, 1);
		for (uint32_t path = 1; path < paths->count; path++)
			if (flame->weights[path] >= least)
				g_array_append_vals(
					flame->cells,
					&(struct cell){ path, stack_tree_node(paths, path)->parent, 0, 0 }, 1);
	}
	struct cell *cells = (struct cell *)flame->cells->data;
	g_qsort_with_data(cells + 1, (int)flame->cells->len - 1, sizeof *cells, by_parent_and_name,
			  &flame->tree);
	g_autoptr(GHashTable) places = g_hash_table_new(NULL, NULL);
	for (guint i = 1; i < flame->cells->len; i++) {
		const struct cell *parent = &cells[GPOINTER_TO_UINT(
					  g_hash_table_lookup(places, GUINT_TO_POINTER(cells[i].parent)))],
				  *before = &cells[i - 1];
		cells[i].depth = parent->depth + 1;
		cells[i].offset = i > 1 && before->parent == cells[i].parent
					  ? before->offset + flame->weights[before->path]
					  : parent->offset;
		flame->depth = MAX(flame->depth, cells[i].depth);
		g_hash_table_insert(places, GUINT_TO_POINTER(cells[i].path), GUINT_TO_POINTER(i));
	}
}

static void put_cell(FILE *out, const struct flame *flame, const struct cell *cell,
		     const struct ranking *ranking)
{
	const char *name = cell->path ? name_tree_name(&flame->tree, cell->path) : "all";
	int64_t weight = flame->weights[cell->path];
	double total = (double)MAX(flame->weights[0], 1), share = cell->path ? (double)weight / total : 1,
	       start = (double)cell->offset / total;
	unsigned hash = g_str_hash(name), y = HEADING_HEIGHT + cell->depth * ROW_HEIGHT;
	fprintf(out,
		"<g class=\"cell\" data-start=\"%.9f\" data-share=\"%.9f\" data-weight=\"%ld\" data-name=\"",
		start, share, (long)weight);
	put_markup(out, name);
	fputs("\"><title>", out);
	put_markup(out, name);
	fprintf(out,
		" (%s, %.2f%%)</title><rect x=\"%.2f\" y=\"%u\" width=\"%.2f\" height=\"%d\" rx=\"2\" "
		"fill=\"hsl(%u,%u%%,%u%%)\"/><text x=\"%.2f\" y=\"%u\">",
		(ranking->is_count ? word_count : word_bytes)((uint64_t)weight).text, 100 * share,
		start * WIDTH, y, share * WIDTH, ROW_HEIGHT - 1, 130 + hash % 70, 40 + hash / 70 % 15,
		68 + hash / 1050 % 10, start * WIDTH + 3, y + ROW_HEIGHT - 5);
	long room = (long)(share * WIDTH - 6) / LETTER_WIDTH, length = g_utf8_strlen(name, -1);
	g_autofree char *shown = g_utf8_substring(name, 0, length <= room ? length : MAX(room - 1, 0));
	put_markup(out, room < 3 ? "" : shown);
	fputs(room >= 3 && length > room ? "&#8230;</text></g>\n" : "</text></g>\n", out);
}

static void put_title(FILE *out, const struct snapshot *snap, const struct report_options *options,
		      int64_t total)
{
	const struct ranking *ranking = options->ranking;
	bool adds_up =
		!ranking->is_growth && ranking->counter != SITE_PEAK_BYTES && ranking->counter != SITE_LARGEST;
	g_autofree char *title = g_strdup_printf(
		"%s: %s%s%s%s%s%s, %s %s", facts_text(snap->facts, "process.name"), ranking->description,
		options->heap ? " of " : "", options->heap ? options->heap : "",
		options->filter ? " matching " : "", options->filter ? options->filter : "",
		facts_number(snap->facts, "capture.sample_bytes") ? " (estimated from samples)" : "",
		(ranking->is_count ? word_count : word_bytes)((uint64_t)total).text,
		adds_up              ? "in all"
		: ranking->is_growth ? "in the sites that grew"
				     : "summed over the sites");
	put_markup(out, title);
}

void flame_write(FILE *out, const struct snapshot *snap, const struct report_options *options,
		 bool stands_alone)
{
	g_autoptr(GArray) paths = g_array_new(FALSE, FALSE, sizeof(struct weighted_path)),
			  cells = g_array_new(FALSE, FALSE, sizeof(struct cell));
	struct flame flame = { .cells = cells };
	name_tree_init(&flame.tree, export_frame_name, NULL);
	export_paths(snap, options, &flame.tree, paths);
	g_autoptr(GArray) sums = g_array_new(FALSE, FALSE, sizeof(int64_t));
	const int64_t *weights = flame.weights = export_sum_paths(&flame.tree, paths, sums);
	lay_out(&flame);
	unsigned height = HEADING_HEIGHT + (flame.depth + 1) * ROW_HEIGHT + 4;
	guint weighty = 0;
	for (uint32_t path = 0; path < flame.tree.paths.count; path++)
		weighty += weights[path] > 0;
	fprintf(out, "<svg xmlns=\"http://www.w3.org/2000/svg\" id=\"flame\" viewBox=\"0 0 %d %u\"%s", WIDTH,
		height, weighty > cells->len ? " data-partial=\"true\"" : "");
	// A browser would shrink a deep graph to the height of its window.
	if (stands_alone)
		fprintf(out, " width=\"%d\" height=\"%u\"", WIDTH, height);
	fputs(" font-family=\"monospace\" font-size=\"11.5\">\n"
	      "<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/><text x=\"4\" y=\"18\" font-size=\"15\">",
	      out);
	put_title(out, snap, options, weights[0]);
	fprintf(out,
		"</text>\n<text id=\"flame-status\" x=\"4\" y=\"39\" fill=\"#555\">"
		"Click a frame to zoom in, and \"all\" to zoom out.</text>\n"
		"<foreignObject x=\"%d\" y=\"4\" width=\"260\" height=\"34\">"
		"<input xmlns=\"http://www.w3.org/1999/xhtml\" id=\"flame-search\" "
		"type=\"search\" placeholder=\"Search functions\" style=\"width:250px\"/></foreignObject>\n",
		WIDTH - 264);
	for (guint i = 0; i < cells->len && !ferror(out); i++)
		put_cell(out, &flame, &g_array_index(cells, struct cell, i), options->ranking);
	if (stands_alone)
		fprintf(out, "<script><![CDATA[\n%s]]></script>\n", flame_script);
	fputs("</svg>\n", out);
	name_tree_clear(&flame.tree);
}

void report_flamegraph(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	fputs("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n", out);
	flame_write(out, snap, options, true);
}
