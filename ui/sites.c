/* View 2: the sites by any counter; and all that is known of one. */
#include "ui/state.h"

#include <inttypes.h>

enum { CELL_COLUMNS = 11, NAME_COLUMNS = 44, EXTRA_NAME_COLUMNS = 120, PANEL_SHARE = 3 };

void append_site_name(GString *out, const struct ui *ui, const struct snapshot_site *site)
{
	if (site->counters[SITE_LOST_BLOCKS] && report_measures(ui->snap->facts, SITE_LOST_BYTES))
		g_string_append(out, RED "LEAK" PLAIN " ");
	if (site->heap != HEAP_MALLOC) {
		append_escaped(g_string_append(out, BLUE "["), ui->snap->heap_names[site->heap]);
		g_string_append(out, "]" PLAIN " ");
	}
	size_t start = out->len;
	report_short_stack(out, ui->snap, site->node, (size_t)screen_columns() + EXTRA_NAME_COLUMNS);
	const char *callers = strstr(out->str + start, " < ");
	if (callers)
		g_string_insert(out, callers - out->str, DIM);
}

/** The one that it is sorted by comes last if there is no room for it otherwise. */
static GPtrArray *choose_columns(const struct ui *ui)
{
	GPtrArray *columns = g_ptr_array_new();
	guint room = (guint)MAX((screen_columns() - NAME_COLUMNS) / CELL_COLUMNS, 1);
	for (const struct ranking *ranking = rankings; ranking->key; ranking++) {
		if (!report_measures(ui->snap->facts, ranking->counter))
			continue;
		if (columns->len < room)
			g_ptr_array_add(columns, (void *)ranking);
		else if (ranking == ui->ranking)
			columns->pdata[room - 1] = (void *)ranking;
	}
	return columns;
}

struct leader {
	int64_t measure;
	const struct snapshot_site *site;
};

static int highest_first(const void *left, const void *right)
{
	const struct leader *a = left, *b = right;
	return (a->measure < b->measure) - (a->measure > b->measure);
}

void sites_add_title(struct ui *ui, guint count)
{
	static const char *const layouts[SITE_LAYOUTS] = { "", ", as a tree of callers",
							   ", as a tree of callees" };
	g_autofree char *filter = escaped(ui->filter->str);
	page_add(ui->page.head, DIM "%s%s site%s%s%s%s by %s%s%s",
		 ui->layout == LAYOUT_FLAT && count > MAX_LISTED_ROWS ? "The top 500 of " : "",
		 word_count(count).text, plural(count), *filter ? " matching " PLAIN YELLOW : "", filter,
		 *filter ? DIM : "", ui->ranking->description, layouts[ui->layout],
		 report_estimate_mark(ui->snap->facts));
}

static void build_flat(struct ui *ui)
{
	g_autoptr(GPtrArray) sites = report_select(
		ui->snap, &(struct report_options){ ui->ranking, MAX_LISTED_ROWS, ui_filter(ui), NULL });
	sites_add_title(ui, sites->len);
	g_autoptr(GPtrArray) columns = choose_columns(ui);
	g_autoptr(GString) line = g_string_new(NULL);
	for (guint i = 0; i < columns->len; i++) {
		g_autofree char *title = g_ascii_strup(((const struct ranking *)columns->pdata[i])->key, -1);
		g_string_append_printf(line, "%s%*s" BOLD " ",
				       columns->pdata[i] == ui->ranking ? REVERSE : BOLD, CELL_COLUMNS - 1,
				       title);
	}
	page_add_text(ui->page.head, "", g_string_append(line, " SITE"));
	// Each heap's leaders come first among its sites, and are shown in one list.
	g_autoptr(GArray) leaders = g_array_new(FALSE, FALSE, sizeof(struct leader));
	size_t counts[HEAP_KINDS] = {};
	for (guint i = 0; i < MIN(sites->len, MAX_LISTED_ROWS * HEAP_KINDS); i++) {
		const struct snapshot_site *site = sites->pdata[i];
		if (counts[site->heap]++ < MAX_LISTED_ROWS)
			g_array_append_vals(leaders,
					    &(struct leader){ ranking_measure(ui->ranking, site), site }, 1);
	}
	g_array_sort(leaders, highest_first);
	for (guint i = 0; i < MIN(leaders->len, MAX_LISTED_ROWS); i++) {
		const struct snapshot_site *site = g_array_index(leaders, struct leader, i).site;
		for (guint j = 0; j < columns->len; j++)
			g_string_append_printf(
				line, "%*s ", CELL_COLUMNS - 1,
				ranking_word(columns->pdata[j], ranking_measure(columns->pdata[j], site)).text);
		append_site_name(g_string_append_c(line, ' '), ui, site);
		page_add_choice(&ui->page,
				(uint64_t)(site - SNAPSHOT_ROW(ui->snap, sites, snapshot_site, 0)) + 1, line);
	}
	ui->page.panel_rows = screen_rows() / PANEL_SHARE;
}

void sites_build(struct ui *ui)
{
	if (!report_measures(ui->snap->facts, ui->ranking->counter))
		ui->ranking = rankings;
	(ui->layout == LAYOUT_FLAT ? build_flat : tree_build)(ui);
}

void sites_describe(struct ui *ui, uint64_t id)
{
	const struct snapshot_site *site = SNAPSHOT_ROW(ui->snap, sites, snapshot_site, id - 1);
	g_autoptr(GString) text = g_string_new(NULL);
	report_site(text, ui->snap, site);
	report_stack(text, ui->snap, site->node, true);
	page_add_text(ui->page.panel, BOLD, text);
}

void site_open(struct ui *ui, uint64_t id)
{
	ui->site = (uint32_t)id - 1;
	ui->view_below = ui->view;
	ui->view = VIEW_SITE;
	ui->places[VIEW_SITE] = (struct place){};
	ui->orders |= ORDER_FOCUS;
}

void sites_open(struct ui *ui, uint64_t id)
{
	if (ui->layout == LAYOUT_FLAT)
		site_open(ui, id);
	else if (!g_hash_table_remove(ui->toggled, GSIZE_TO_POINTER(id)))
		g_hash_table_add(ui->toggled, GSIZE_TO_POINTER(id));
}

static void add_sizes(struct ui *ui, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(ui->snap, site, calls);
	g_autoptr(GString) line = g_string_new(NULL);
	page_add(ui->page.lines, BOLD "%10s %13s", "SIZE UP TO", "CALLS");
	for (size_t class = 0; class < SIZE_CLASSES; class++) {
		if (!calls[class])
			continue;
		g_string_printf(line, "%10s %13s  " GREEN,
				class + 1 < SIZE_CLASSES ? word_bytes(16ULL << class).text : "any",
				word_count(calls[class]).text);
		append_bar(line, (double)calls[class] / (double)MAX(site->counters[SITE_CALLS], 1),
			   NAME_COLUMNS);
		page_add_text(ui->page.lines, "", line);
	}
}

static void add_blocks(struct ui *ui, const struct snapshot_site *site)
{
	GPtrArray *lines = ui->page.lines;
	const json_t *details = snapshot_site_facts(ui->snap, "site_details", site),
		     *threads = facts_get(details, "threads"), *blocks = facts_get(details, "largest_blocks");
	uint64_t now_ms = facts_number(ui->snap->facts, "elapsed_ms");
	if (!details && site->counters[SITE_LIVE_BLOCKS])
		page_add(lines, DIM "%s",
			 ui->is_recording || ui_has_ended(ui)
				 ? "Blocks and threads are kept only for the ten largest sites."
				 : "Looking for its blocks...");
	if (json_array_size(threads))
		page_add(lines, BOLD "%10s %13s  MADE BY THREAD", "LIVE", "BLOCKS");
	for (size_t i = 0; i < json_array_size(threads); i++) {
		const json_t *thread = json_array_get(threads, i);
		page_add(lines, "%10s %13s  %s", word_bytes(facts_number(thread, "live_bytes")).text,
			 word_count(facts_number(thread, "live_blocks")).text,
			 facts_get(thread, "tid") ? word_id(facts_number(thread, "tid")).text : "(all others)");
	}
	if (json_array_size(blocks))
		page_add(lines, BOLD "%10s %13s  LARGEST LIVE BLOCKS", "SIZE", "AGE");
	for (size_t i = 0; i < json_array_size(blocks); i++) {
		const json_t *block = json_array_get(blocks, i);
		g_autofree char *address = escaped(facts_text(block, "address"));
		page_add(lines, "%10s %13s  %s  thread %" PRIu64, word_bytes(facts_number(block, "bytes")).text,
			 word_duration(now_ms - facts_number(block, "elapsed_ms")).text, address,
			 facts_number(block, "thread"));
	}
}

void site_build(struct ui *ui)
{
	if (ui->site >= ui->snap->sites->len) {
		page_add(ui->page.lines, DIM "This snapshot does not have that site.");
		return;
	}
	const struct snapshot_site *site = SNAPSHOT_ROW(ui->snap, sites, snapshot_site, ui->site);
	uint64_t freed =
		site->counters[SITE_CALLS] - MIN(site->counters[SITE_CALLS], site->counters[SITE_LIVE_BLOCKS]);
	g_autoptr(GString) text = g_string_new(NULL);
	report_site(text, ui->snap, site);
	if (site->counters[SITE_LIVE_BLOCKS])
		g_string_append_printf(text, "    newest live block %s old\n",
				       word_duration(facts_number(ui->snap->facts, "elapsed_ms") -
						     site->counters[SITE_NEWEST_MS])
					       .text);
	if (freed)
		g_string_append_printf(text, "    freed blocks lived %s on average\n",
				       word_duration(site->counters[SITE_LIFETIME_MS] / freed).text);
	page_add_text(ui->page.lines, BOLD, text);
	page_add(ui->page.lines, BOLD "STACK");
	report_stack(text, ui->snap, site->node, false);
	page_add_text(ui->page.lines, "", text);
	add_sizes(ui, site);
	add_blocks(ui, site);
}
