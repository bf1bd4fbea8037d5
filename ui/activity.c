/* View 5: what the allocators have asked of the kernel and of their hooks, newest first. */
#include "ui/state.h"

#include <inttypes.h>

enum { LABEL_COLUMNS = 29, STACK_WIDTH = 120, PANEL_SHARE = 3 };

/* One operation must show beside a burst of hundreds. */
static constexpr double LEAST_HEIGHT = 0.3;

static const struct extent_event *event_of(const struct snapshot *snap, uint64_t id)
{
	return SNAPSHOT_ROW(snap, events, extent_event, id - 1 - snap->dropped_events);
}

static void add_trend(struct ui *ui, const char *label, enum sample_field field, const char *colour)
{
	g_autoptr(GString) line = g_string_new(NULL);
	uint64_t total = snapshot_last_sample(ui->snap, field);
	g_string_printf(line, "%-16s" BOLD "%10s  " PLAIN "%s", label, word_bytes(total).text, colour);
	append_timeline(line, ui->snap, field, true, screen_columns() - LABEL_COLUMNS);
	page_add_text(ui->page.head, "", line);
}

/** When the listed operations took place, on the time scale of the trends. */
static void append_listed(GString *line, const struct ui *ui)
{
	const struct snapshot *snap = ui->snap;
	const GArray *ids = ui->page.ids;
	uint64_t width = (uint64_t)MAX(screen_columns() - LABEL_COLUMNS, 1), most = 1,
		 end_ms = snapshot_last_sample(snap, SAMPLE_MS);
	g_autofree uint64_t *counts = g_new0(uint64_t, width);
	for (guint i = 0; i < ids->len; i++) {
		uint64_t column = event_of(snap, g_array_index(ids, uint64_t, i))->ms * width / MAX(end_ms, 1);
		uint64_t count = ++counts[MIN(column, width - 1)];
		most = MAX(most, count);
	}
	g_string_printf(line, "%-16s" BOLD "%10u  " GREEN, "Listed below", ids->len);
	for (uint64_t column = 0; column < width; column++)
		append_spark(line,
			     counts[column] ? MAX((double)counts[column] / (double)most, LEAST_HEIGHT) : 0);
}

void activity_build(struct ui *ui)
{
	const struct snapshot *snap = ui->snap;
	add_trend(ui, "Given back", SAMPLE_PURGED_BYTES, BLUE);
	add_trend(ui, "Touched again ~", SAMPLE_REFAULTED_BYTES, YELLOW);
	g_autofree char *filter = escaped(ui->filter->str);
	page_add(ui->page.head, DIM "Newest first: %s%s" DIM ", %s%s" DIM "%s%s",
		 ui->arena_name->len ? PLAIN YELLOW : "",
		 ui->arena_name->len ? ui->arena_name->str : "all arenas",
		 ui->operation >= 0 ? PLAIN YELLOW : "",
		 ui->operation >= 0 ? operation_names[ui->operation] : "all operations",
		 *filter ? ", matching " PLAIN YELLOW : "", filter);
	page_add(ui->page.head, BOLD "%s", event_heading);
	g_autofree bool *matches = ui_filter(ui) ? report_match_nodes(snap, ui_filter(ui)) : NULL;
	g_autoptr(GString) line = g_string_new(NULL);
	for (guint i = snap->events->len; i-- > 0 && ui->page.lines->len < MAX_LISTED_ROWS;) {
		const struct extent_event *event = SNAPSHOT_ROW(snap, events, extent_event, i);
		append_event_arena(g_string_truncate(line, 0), event);
		if ((ui->arena_name->len && !g_string_equal(line, ui->arena_name)) ||
		    (ui->operation >= 0 && event->operation != ui->operation))
			continue;
		report_event(g_string_assign(line, event->ok ? "" : RED), snap, event,
			     matches ? 1 : STACK_WIDTH);
		if (!matches || matches[event->node] || strcasestr(line->str, ui->filter->str))
			page_add_choice(&ui->page, snap->dropped_events + i + 1, line);
	}
	append_listed(line, ui);
	g_ptr_array_insert(ui->page.head, 0, g_strdup(line->str));
	if (ui->page.lines->len == 0 && snap->events->len)
		page_add(ui->page.lines, DIM "  Nothing in the log matches. Esc clears the filters.");
	else if (ui->page.lines->len == 0)
		page_add(ui->page.lines, DIM
			 "  Nothing yet. An allocator that has enough memory, and keeps it, makes no calls.");
	ui->page.panel_rows = ui->page.ids->len ? screen_rows() / PANEL_SHARE : 0;
}

void activity_describe(struct ui *ui, uint64_t id)
{
	const struct extent_event *event = event_of(ui->snap, id);
	g_autoptr(GString) text = g_string_new(NULL);
	g_string_printf(text, "%s, %s at %#" PRIx64 ", thread %u", event->from_hook ? "Hook" : "System call",
			word_bytes(event->size_bytes).text, event->address, event->tid);
	if (event->resident_bytes >= 0)
		g_string_append_printf(text, "; %s was resident",
				       word_bytes((uint64_t)event->resident_bytes).text);
	if (event->flags)
		g_string_append_printf(text, "\n    alignment %s, *zero %d then %d, *commit %d then %d",
				       word_bytes(event->alignment).text, !!(event->flags & FLAG_ZERO_IN),
				       !!(event->flags & FLAG_ZERO_OUT), !!(event->flags & FLAG_COMMIT_IN),
				       !!(event->flags & FLAG_COMMIT_OUT));
	report_stack(g_string_append_c(text, '\n'), ui->snap, event->node, true);
	page_add_text(ui->page.panel, BOLD, text);
}
