/* The sites of the malloc heap as a tree of functions: outward from the allocations, or inward from main(). */
#include "ui/state.h"

#include "report/export.h"

#include <inttypes.h>

enum {
	MAX_LINES = 2000,
	MAX_BRANCHES = 100,
	MAX_INDENT = 24,
	OPEN_SHARE = 5,
	NODES_IN_SLICE = 100000,
	QUICK_PATHS = 50000
};

struct grower {
	struct ui *ui;
	double total;
	int64_t *weights; /* of each path, with all that it leads to */
};

/** A heavy branch needs no key to show, nor does one that has no others beside it. */
static bool is_worth_opening(const struct grower *grower, int64_t weight, guint branches)
{
	return (double)weight >= grower->total / OPEN_SHARE || branches == 1;
}

/** Returns whether it is open. */
static bool add_branch(const struct grower *grower, uint64_t id, const char *name, int64_t weight, int indent,
		       bool has_more, bool starts_open)
{
	struct ui *ui = grower->ui;
	bool is_open = has_more && starts_open != g_hash_table_contains(ui->toggled, GSIZE_TO_POINTER(id));
	g_autoptr(GString) line = g_string_new(NULL);
	g_string_printf(line, "%10s %5.1f%%  %*s%s %s", ranking_word(ui->ranking, weight).text,
			100 * (double)weight / grower->total, 2 * MIN(indent, MAX_INDENT), "",
			!has_more ? " "
			: is_open ? glyph("▾", "-")
				  : glyph("▸", "+"),
			name);
	page_add_choice(&ui->page, id, line);
	return is_open && ui->page.lines->len < MAX_LINES;
}

static void add_callers(const struct grower *grower, const GArray *paths, uint64_t above, int indent,
			bool above_has_siblings)
{
	const struct name_tree *names = &grower->ui->names;
	g_autoptr(GArray) groups = name_tree_group(names, paths);
	// A chain with no fork in it stays in one column.
	indent += above && (above_has_siblings || groups->len > 1);
	for (guint i = 0; i < MIN(groups->len, MAX_BRANCHES); i++) {
		struct path_group *group = &g_array_index(groups, struct path_group, i);
		uint64_t id = (above + group->name) * ARCH_MULTIPLIER | 1;
		// Each open branch is a pass over its stacks, and a key must not wait for many long ones.
		bool starts_open = group->caller_count <= QUICK_PATHS
					   ? is_worth_opening(grower, group->weight, groups->len)
					   : above && groups->len == 1;
		if ((group->name || !above) &&
		    add_branch(grower, id, names->names->pdata[group->name], group->weight, indent,
			       group->caller_count > 0, starts_open)) {
			name_tree_find_callers(names, paths, group, 1);
			add_callers(grower, group->callers, id, indent, !above || groups->len > 1);
		}
	}
}

static int heaviest_first(const void *left, const void *right, void *weights)
{
	int64_t a = ((const int64_t *)weights)[*(const uint32_t *)left],
		b = ((const int64_t *)weights)[*(const uint32_t *)right];
	return a != b ? (a < b) - (a > b) : *(const uint32_t *)left < *(const uint32_t *)right ? -1 : 1;
}

/** Those that weigh anything, heaviest first. */
static GArray *callees_of(const struct grower *grower, uint32_t parent)
{
	GArray *children = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	stack_tree_list_children(&grower->ui->names.paths, parent, children);
	g_array_sort_with_data(children, heaviest_first, grower->weights);
	while (children->len && grower->weights[g_array_index(children, uint32_t, children->len - 1)] <= 0)
		g_array_set_size(children, children->len - 1);
	return children;
}

static void add_callees(const struct grower *grower, const GArray *children, int indent)
{
	for (guint i = 0; i < MIN(children->len, MAX_BRANCHES); i++) {
		uint32_t path = g_array_index(children, uint32_t, i);
		int64_t weight = grower->weights[path];
		g_autoptr(GArray) next = callees_of(grower, path);
		if (add_branch(grower, path, name_tree_name(&grower->ui->names, path), weight, indent,
			       next->len, is_worth_opening(grower, weight, children->len)))
			add_callees(grower, next, indent + (children->len > 1 || next->len > 1));
	}
}

/** The first touch of this much memory can take longer than all the rest of a tree. */
static bool touch_a_slice(struct scratch *scratch, guint count)
{
	guint first = scratch->touched, row_bytes = g_array_get_element_size(scratch->rows);
	if (first < count) {
		bulk_make_room(g_array_set_size(scratch->rows, 0), count);
		scratch->touched = MIN(count, first + NODES_IN_SLICE);
		memset(scratch->rows->data + (size_t)first * row_bytes, 0,
		       (size_t)(scratch->touched - first) * row_bytes);
	}
	return scratch->touched >= count;
}

bool tree_prepare(struct ui *ui)
{
	return name_tree_update(&ui->names, ui->snap, NODES_IN_SLICE) &&
	       touch_a_slice(&ui->paths, ui->snap->sites->len) &&
	       touch_a_slice(&ui->weights, ui->names.paths.count);
}

void tree_build(struct ui *ui)
{
	ui->awaits_tree = !tree_prepare(ui);
	if (ui->awaits_tree) {
		page_add(ui->page.head, YELLOW "Building the tree: %" PRIu64 "%%",
			 (uint64_t)100 * ui->names.node_paths->len / ui->snap->nodes->len);
		return;
	}
	GArray *paths = g_array_set_size(ui->paths.rows, 0);
	int64_t total = export_paths(ui->snap, &(struct report_options){ ui->ranking, 0, ui_filter(ui), NULL },
				     &ui->names, paths);
	sites_add_title(ui, paths->len);
	struct grower grower = { .ui = ui, .total = (double)MAX(total, 1) };
	g_autofree char *title = g_ascii_strup(ui->ranking->key, -1);
	page_add(ui->page.head, REVERSE "%10s" BOLD "  SHARE  %s", title,
		 ui->layout == LAYOUT_CALLERS ? "FUNCTION, AND WHAT CALLS IT" : "FUNCTION, AND WHAT IT CALLS");
	if (ui->layout == LAYOUT_CALLERS) {
		add_callers(&grower, paths, 0, 0, false);
		return;
	}
	grower.weights = export_sum_paths(&ui->names, paths, ui->weights.rows);
	g_autoptr(GArray) roots = callees_of(&grower, STACK_ROOT);
	add_callees(&grower, roots, 0);
}
