/* View 6: the threads that allocate, the pools, and the mappings. */
#include "ui/state.h"

static void add_table(struct ui *ui, GString *text)
{
	g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
	page_add_text(lines, BOLD, text);
	for (guint i = 0; i < lines->len; i++)
		if (i == 0 || strcasestr(lines->pdata[i], ui->filter->str))
			page_add(ui->page.lines, "%s", (const char *)lines->pdata[i]);
	if (lines->len)
		page_add(ui->page.lines, " ");
}

void maps_build(struct ui *ui)
{
	g_autoptr(GString) text = g_string_new(NULL);
	g_autofree char *filter = escaped(ui->filter->str);
	if (*filter)
		page_add(ui->page.head, DIM "Lines matching " PLAIN YELLOW "%s", filter);
	for (size_t kind = HEAP_FIRST_POOL; kind < HEAP_KINDS && ui->snap->heap_names[kind]; kind++) {
		report_pool_line(text, ui->snap, kind);
		add_table(ui, text);
	}
	// With many threads, the mappings come first.
	g_autoptr(GString) threads = g_string_new(NULL);
	report_threads(threads, ui->snap, MAX_LISTED_ROWS);
	if ((int)ui->snap->threads->len < screen_rows() / 2)
		add_table(ui, threads);
	report_mappings(text, facts_get(ui->snap->facts, "mappings"), MAX_LISTED_ROWS);
	add_table(ui, text);
	add_table(ui, threads);
}
