/* View 4: each arena's commit state, pages and size classes; and the findings in full. */
#include "ui/state.h"

#include "heap/census.h"

enum { FRAME_ROWS = 4, LIST_SHARE = 4, MAX_TEXT_COLUMNS = 130 };
#define WHOLE_PROCESS UINT64_MAX

void arenas_build(struct ui *ui)
{
	const json_t *arenas = facts_get(ui->snap->facts, "arenas");
	g_autoptr(GString) line = g_string_new(NULL);
	page_add(ui->page.head, BOLD "%s", arena_heading);
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		report_arena_line(line, json_array_get(arenas, i));
		page_add_choice(&ui->page, i + 1, line);
	}
	page_add_choice(&ui->page, WHOLE_PROCESS,
			g_string_assign(line, "All arenas: findings and size classes"));
	ui->page.panel_rows =
		screen_rows() - FRAME_ROWS - MIN((int)ui->page.lines->len, screen_rows() / LIST_SHARE);
}

static const char *colour_of(char cell)
{
	static const char *const colours[] = { GREEN, YELLOW, BLUE, PLAIN };
	size_t index = (size_t)(strchrnul(page_map_cells, cell) - page_map_cells);
	return index < G_N_ELEMENTS(colours) ? colours[index] : DIM;
}

static void add_page_map(struct ui *ui, const char *map)
{
	g_autoptr(GString) line = g_string_new(NULL);
	int width = MAX(screen_columns() >= ARENA_MAP_CELLS / 2 + 4
				? ARENA_MAP_CELLS / 2
				: MIN(ARENA_MAP_CELLS / 4, screen_columns() - 4),
			1);
	for (int column = 0; map && *map; map++) {
		if (strchr(page_map_cells, *map))
			g_string_append_printf(line, "%s%s%c", column++ ? "" : "    ", colour_of(*map), *map);
		if (column == width || !map[1]) {
			page_add_text(ui->page.panel, "", line);
			column = 0;
		}
	}
	for (const char *at = page_map_legend; map && *at; at++) {
		bool is_key = at == page_map_legend || (at[-1] == ' ' && at[1] == ' ' && *at != ' ');
		g_string_append_printf(line, "%s%c", is_key ? colour_of(*at) : DIM, *at);
	}
	page_add_text(ui->page.panel, "", line);
}

void arenas_describe(struct ui *ui, uint64_t id)
{
	g_autoptr(GString) text = g_string_new(NULL);
	const json_t *arena = json_array_get(facts_get(ui->snap->facts, "arenas"), id - 1);
	if (arena) {
		add_page_map(ui, facts_text(arena, "page_map"));
		report_arena_details(text, arena);
	} else {
		json_auto_t *findings = report_findings(ui->snap);
		for (size_t i = 0; i < json_array_size(findings); i++)
			append_wrapped(text, YELLOW "*" PLAIN " ", "  ",
				       facts_text(json_array_get(findings, i), "text"),
				       (size_t)CLAMP(screen_columns() - 1, 20, MAX_TEXT_COLUMNS));
		report_ledger_notes(text, ui->snap->facts);
	}
	page_add_text(ui->page.panel, "", text);
	report_classes(text, facts_get(arena ? arena : ui->snap->facts, "size_classes"),
		       (size_t)MAX(ui->page.panel_rows, 1));
	page_add_text(ui->page.panel, BOLD, text);
}

void arenas_show_activity(struct ui *ui, uint64_t id)
{
	g_string_truncate(ui->arena_name, 0);
	if (id != WHOLE_PROCESS)
		append_arena_name(ui->arena_name, json_array_get(facts_get(ui->snap->facts, "arenas"), id - 1));
	ui->view = VIEW_ACTIVITY;
}
