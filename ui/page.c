/* The lines of a view, and the user's place among them. */
#include "ui/state.h"

enum { FRAME_TOP_ROWS = 2, FRAME_BOTTOM_ROWS = 1, LEAST_LIST_ROWS = 3, MESSAGE_US = 4 * G_USEC_PER_SEC };

const struct view views[VIEWS] = {
	[VIEW_OVERVIEW] = { "Overview", overview_build, NULL, site_open },
	[VIEW_SITES] = { "Sites", sites_build, sites_describe, sites_open },
	[VIEW_GROWTH] = { "Growth", growth_build, sites_describe, site_open },
	[VIEW_ARENAS] = { "Arenas", arenas_build, arenas_describe, detail_open },
	[VIEW_ACTIVITY] = { "Activity", activity_build, activity_describe, detail_open },
	[VIEW_MAPS] = { "Maps", maps_build, NULL, NULL },
	[VIEW_OUTPUT] = { "Output", output_build, NULL, NULL },
	[VIEW_SITE] = { "Site", site_build, NULL, NULL },
	[VIEW_DETAIL] = { "Detail", detail_build, NULL, NULL },
	[VIEW_HELP] = { "Help", help_build, NULL, NULL },
};

void page_init(struct page *page)
{
	*page = (struct page){ g_ptr_array_new_with_free_func(g_free), g_ptr_array_new_with_free_func(g_free),
			       g_ptr_array_new_with_free_func(g_free),
			       g_array_new(FALSE, TRUE, sizeof(uint64_t)), 0 };
}

void page_clear(struct page *page)
{
	g_ptr_array_unref(page->head);
	g_ptr_array_unref(page->lines);
	g_ptr_array_unref(page->panel);
	g_array_unref(page->ids);
}

void page_add(GPtrArray *lines, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	g_ptr_array_add(lines, g_strdup_vprintf(format, args));
	va_end(args);
}

void page_add_text(GPtrArray *lines, const char *mark, GString *text)
{
	for (const char *at = text->str, *end; *at; at = end + (*end != '\0'), mark = "") {
		end = strchrnul(at, '\n');
		page_add(lines, "%s%.*s", mark, (int)(end - at), at);
	}
	g_string_truncate(text, 0);
}

void page_add_choice(struct page *page, uint64_t id, GString *text)
{
	g_array_append_val(g_array_set_size(page->ids, page->lines->len), id);
	g_ptr_array_add(page->lines, g_strdup(text->str));
	g_string_truncate(text, 0);
}

int page_list_top(const struct ui *ui)
{
	int list_rows = CLAMP((int)ui->page.lines->len, 1, LEAST_LIST_ROWS);
	return FRAME_TOP_ROWS + MIN((int)ui->page.head->len,
				    MAX(screen_rows() - FRAME_TOP_ROWS - FRAME_BOTTOM_ROWS - list_rows, 0));
}

int page_list_rows(const struct ui *ui)
{
	int room = screen_rows() - page_list_top(ui) - FRAME_BOTTOM_ROWS;
	return MAX(MAX(room - ui->page.panel_rows, MIN(room, MIN(LEAST_LIST_ROWS, (int)ui->page.lines->len))),
		   1);
}

uint64_t page_chosen(const struct ui *ui)
{
	guint row = (guint)ui->places[ui->view].row;
	return row < ui->page.ids->len ? g_array_index(ui->page.ids, uint64_t, row) : 0;
}

static void keep_within(struct ui *ui)
{
	struct place *place = &ui->places[ui->view];
	int count = (int)ui->page.lines->len, rows = page_list_rows(ui);
	place->row = CLAMP(place->row, 0, MAX((int)ui->page.ids->len - 1, 0));
	if (ui->page.ids->len)
		place->top = CLAMP(place->top, place->row - rows + 1, place->row);
	place->top = CLAMP(place->top, 0, MAX(count - rows, 0));
}

void page_move(struct ui *ui, int lines)
{
	struct place *place = &ui->places[ui->view];
	*(ui->page.ids->len ? &place->row : &place->top) += lines;
	keep_within(ui);
	// At the top, the choice stays with whatever comes first.
	place->id = place->row ? page_chosen(ui) : 0;
}

static int widest_of(const GPtrArray *lines)
{
	int widest = 0;
	for (guint i = 0; i < lines->len; i++) {
		int width = text_width(lines->pdata[i]);
		widest = MAX(widest, width);
	}
	return widest;
}

void page_shift(struct ui *ui, int columns)
{
	struct place *place = &ui->places[ui->view];
	int list = widest_of(ui->page.lines), panel = widest_of(ui->page.panel);
	place->column = MAX(MIN(place->column + columns, MAX(list, panel) - screen_columns()), 0);
}

void page_settle(struct ui *ui)
{
	struct place *place = &ui->places[ui->view];
	const struct view *view = &views[ui->view];
	if (ui->is_stale) {
		page_clear(&ui->page);
		page_init(&ui->page);
		ui->awaits_tree = false;
		if (ui->snap->facts || ui->view == VIEW_OUTPUT || ui->view == VIEW_HELP)
			view->build(ui);
		for (guint row = 0; place->id && row < ui->page.ids->len; row++)
			if (g_array_index(ui->page.ids, uint64_t, row) == place->id)
				place->row = (int)row;
	}
	ui->is_stale = false;
	keep_within(ui);
	g_ptr_array_set_size(ui->page.panel, 0);
	if (view->describe && ui->page.panel_rows && page_chosen(ui))
		view->describe(ui, page_chosen(ui));
}

const char *ui_filter(const struct ui *ui)
{
	return ui->filter->len ? ui->filter->str : NULL;
}

bool ui_has_ended(const struct ui *ui)
{
	return report_is_closing(ui->snap->facts);
}

void ui_say(struct ui *ui, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	g_autofree char *text = g_strdup_vprintf(format, args);
	va_end(args);
	append_escaped(g_string_truncate(ui->message, 0), text);
	ui->message_until_us = g_get_monotonic_time() + MESSAGE_US;
}
