/* The panel of an arena or an operation as a page of its own, for a screen that cuts the panel short. */
#include "ui/state.h"

void detail_open(struct ui *ui, uint64_t id)
{
	ui->detail_id = id;
	ui->view_below = ui->view;
	ui->view = VIEW_DETAIL;
	ui->places[VIEW_DETAIL] = (struct place){};
	// At once: the next snapshot may push the line out of a busy log.
	page_settle(ui);
}

static void copy_lines(GPtrArray *to, const GPtrArray *from, guint first, guint count)
{
	for (guint i = first; i < first + count; i++)
		g_ptr_array_add(to, g_strdup(from->pdata[i]));
}

void detail_build(struct ui *ui)
{
	struct page *page = &ui->page;
	const struct view *list = &views[ui->view_below];
	list->build(ui);
	for (guint row = 0; row < page->ids->len; row++) {
		if (g_array_index(page->ids, uint64_t, row) != ui->detail_id)
			continue;
		page->panel_rows = MAX_LISTED_ROWS;
		list->describe(ui, ui->detail_id);
		g_ptr_array_set_size(ui->detail, 0);
		copy_lines(ui->detail, page->head, page->head->len - 1, 1);
		copy_lines(ui->detail, page->lines, row, 1);
		page_add(ui->detail, " ");
		copy_lines(ui->detail, page->panel, 0, page->panel->len);
	}
	page_clear(page);
	page_init(page);
	copy_lines(page->lines, ui->detail, 0, ui->detail->len);
}
