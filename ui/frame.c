/* Draws the header, the tabs, the page and the footer. */
#include "ui/state.h"

#include <inttypes.h>

enum { PACE_MS = 900, OVERDUE_US = 2 * G_USEC_PER_SEC };

void frame_note_pace(struct ui *ui)
{
	const json_t *capture = facts_get(ui->snap->facts, "capture");
	uint64_t now_ms = facts_number(ui->snap->facts, "elapsed_ms"), events = facts_number(capture, "events");
	uint64_t overhead_ms = facts_number(capture, "estimated_overhead_ms"),
		 cpu_ms = facts_number(capture, "cpu_ms");
	// Of a run that is over, the whole says more than its last moment.
	if (ui->is_recording || ui_has_ended(ui))
		memset(&ui->pace, 0, sizeof ui->pace);
	else if (now_ms - ui->pace.ms < PACE_MS)
		return;
	ui->pace.events_per_second =
		1000 * (double)(events - ui->pace.events) / (double)MAX(now_ms - ui->pace.ms, 1);
	ui->pace.overhead_percent = report_overhead_percent(overhead_ms - ui->pace.overhead_ms,
							    cpu_ms - ui->pace.cpu_ms, now_ms - ui->pace.ms);
	ui->pace.ms = now_ms;
	ui->pace.events = events;
	ui->pace.overhead_ms = overhead_ms;
	ui->pace.cpu_ms = cpu_ms;
}

bool frame_is_overdue(const struct ui *ui)
{
	return !ui->is_recording && !ui->is_paused && !ui_has_ended(ui) &&
	       g_get_monotonic_time() - ui->fed_us >= OVERDUE_US;
}

static void append_right(GString *line, const char *text)
{
	g_string_append_printf(line, PLAIN "%*s%s",
			       MAX(screen_columns() - text_width(line->str) - text_width(text), 1), "", text);
}

/** The name gives way to the figures: escaped, it can take most of a row. */
static void prepend_name(GString *line, const char *name)
{
	enum { LEAST_COLUMNS = 4 };
	g_autoptr(GString) shown = g_string_new(BOLD);
	append_escaped(shown, name);
	int room = MAX(screen_columns() - text_width(line->str), LEAST_COLUMNS);
	if (text_width(shown->str) > room) {
		while (text_width(shown->str) >= room)
			g_string_truncate(shown,
					  (size_t)(g_utf8_prev_char(shown->str + shown->len) - shown->str));
		g_string_append(shown, glyph("…", "~"));
	}
	g_string_prepend(line, shown->str);
}

static void append_header(GString *line, const struct ui *ui)
{
	const json_t *facts = ui->snap->facts;
	const char *allocator = json_string_value(json_array_get(facts_get(facts, "capture.allocators"), 0));
	if (!facts) {
		g_string_append(line, BOLD "memspy");
		return;
	}
	g_string_append_printf(line, PLAIN " %" PRIu64 "  ", facts_number(facts, "process.pid"));
	append_escaped(line, allocator ? allocator : "no allocator");
	append_escaped(g_string_append(line, "  "), facts_text(facts, "capture.probes"));
	if (facts_number(facts, "capture.sample_bytes"))
		g_string_append_printf(line, " 1/%s",
				       word_short_bytes(facts_number(facts, "capture.sample_bytes")).text);
	double rate = ui->pace.events_per_second;
	uint64_t lost = facts_number(facts, "capture.lost_events");
	g_string_append_printf(line, "  %.3g%s ev/s  %soverhead ~%.0f%%" PLAIN "  %slost %s",
			       rate >= 999500  ? rate / 1e6
			       : rate >= 999.5 ? rate / 1e3
					       : (double)(int)rate,
			       rate >= 999500  ? "M"
			       : rate >= 999.5 ? "k"
					       : "",
			       ui->pace.overhead_percent >= 10 ? YELLOW : "", ui->pace.overhead_percent,
			       lost ? RED : "", word_count(lost).text);
	prepend_name(line, facts_text(facts, "process.name"));
	struct word elapsed = word_duration(facts_number(facts, "elapsed_ms"));
	if (text_width(line->str) + text_width(elapsed.text) < screen_columns())
		append_right(line, elapsed.text);
}

static enum view_id tab_count(const struct ui *ui)
{
	return ui->console ? TABS : VIEW_OUTPUT;
}

enum view_id frame_tab_at(const struct ui *ui, int column)
{
	enum view_id tab = 0;
	while (tab < tab_count(ui) && (column -= text_width(views[tab].title) + 3) >= 0)
		tab++;
	return tab < tab_count(ui) ? tab : TABS;
}

/** Where the user is in a list that does not fit. */
static void append_position(GString *out, const struct ui *ui)
{
	const struct place *place = &ui->places[ui->view];
	int count = (int)ui->page.lines->len, rows = page_list_rows(ui);
	if (count > rows)
		g_string_append_printf(out, DIM "%d/%d" PLAIN,
				       page_chosen(ui) ? place->row + 1 : place->top + rows, count);
}

static void append_tabs(GString *line, const struct ui *ui)
{
	for (enum view_id tab = 0; tab < tab_count(ui); tab++)
		g_string_append_printf(line,
				       tab == (ui->view < TABS ? ui->view : ui->view_below)
					       ? REVERSE "%d %s" PLAIN " "
					       : BOLD "%d" PLAIN " %s ",
				       tab + 1, views[tab].title);
	g_autofree char *state =
		ui->is_recording && ui->snap->facts
			? g_strdup_printf(BOLD "snapshot %zu of 0-%zu", ui->snap->index, ui->snap->count - 1)
		: ui->is_paused    ? g_strdup(YELLOW "PAUSED")
		: ui_has_ended(ui) ? g_strdup_printf(YELLOW "EXITED %" PRIu64,
						     facts_number(ui->snap->facts, "process.exit_status"))
		: facts_get(ui->snap->facts, "process.stopped") ? g_strdup(YELLOW "STOPPED")
		: frame_is_overdue(ui) ? g_strdup_printf(YELLOW "BUSY %" PRId64 " s",
							 (g_get_monotonic_time() - ui->fed_us) / G_USEC_PER_SEC)
				       : g_strdup("");
	g_autoptr(GString) right = g_string_new(NULL);
	append_position(right, ui);
	g_string_append_printf(right, "%s%s", right->len && *state ? " " : "", state);
	append_right(line,
		     text_width(line->str) + text_width(right->str) < screen_columns() ? right->str : state);
}

static void append_footer(GString *line, const struct ui *ui)
{
	if (ui->mode == INPUT_FILTER) {
		append_escaped(g_string_append(line, BOLD "Filter: " PLAIN), ui->filter->str);
		g_string_append(line, REVERSE " " PLAIN DIM "  Enter keeps it, Esc clears it");
	} else if (ui->mode == INPUT_PROGRAM) {
		g_string_append(line, YELLOW "Typing to the program." PLAIN " Esc returns to the dashboard.");
	} else if (ui->mode == INPUT_LEAVING) {
		g_string_append(line, YELLOW "Still running." BOLD " e" PLAIN " end it  " BOLD "k" PLAIN
					     " kill it  " BOLD "l" PLAIN " leave it running  " BOLD "Esc" PLAIN
					     " stay");
	} else if (ui->message->len && g_get_monotonic_time() < ui->message_until_us) {
		g_string_append(g_string_append(line, YELLOW), ui->message->str);
	} else if (ui->progress->len) {
		g_string_append_printf(line, YELLOW "%s...", ui->progress->str);
	} else {
		keys_footer(ui, line);
	}
}

static void append_rule(GString *line, const char *note)
{
	enum { TAIL_COLUMNS = 2 };
	int before = screen_columns() - text_width(note) - TAIL_COLUMNS;
	g_string_append(line, DIM);
	for (int column = 0; column < before + TAIL_COLUMNS; column++)
		g_string_append_printf(line, "%s%s", column == before ? note : "", glyph("─", "-"));
}

static const char *line_at(const GPtrArray *lines, int index)
{
	return index < (int)lines->len ? lines->pdata[index] : "";
}

void frame_draw(struct ui *ui)
{
	page_settle(ui);
	const struct page *page = &ui->page;
	const struct place *place = &ui->places[ui->view];
	g_autoptr(GString) line = g_string_new(NULL);
	int list_top = page_list_top(ui), panel_top = list_top + page_list_rows(ui), last = screen_rows() - 1;
	for (int row = 2; row < last; row++) {
		int index = place->top + row - list_top;
		// The last line of the head names the columns, and moves with them.
		if (row < list_top)
			screen_draw(row,
				    line_at(page->head, row - 2 +
								(row == list_top - 1) *
									((int)page->head->len - list_top + 2)),
				    row == list_top - 1 ? place->column : 0, false);
		else if (row < panel_top)
			screen_draw(row, line_at(page->lines, index), place->column,
				    page_chosen(ui) && index == place->row);
		else if (row > panel_top)
			screen_draw(row, line_at(page->panel, row - panel_top - 1), place->column, false);
	}
	append_rule(line, (int)page->panel->len >= last - panel_top ? " Enter shows the rest " : "");
	if (panel_top < last)
		screen_draw(panel_top, line->str, 0, false);
	append_tabs(g_string_truncate(line, 0), ui);
	screen_draw(1, line->str, 0, false);
	append_footer(g_string_truncate(line, 0), ui);
	screen_draw(last, line->str, 0, false);
	append_header(g_string_truncate(line, 0), ui);
	screen_draw(0, line->str, 0, false);
	screen_show(false);
}
