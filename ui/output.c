/* View 7: the end of what the program has written to its terminal. */
#include "ui/state.h"

void output_build(struct ui *ui)
{
	struct place *place = &ui->places[VIEW_OUTPUT];
	g_autoptr(GString) text = g_string_new(NULL);
	console_lines(ui->console, text);
	if (text->len == 1)
		g_string_assign(text, DIM "Nothing yet. All that the program writes here is shown again when "
					  "the dashboard closes.");
	page_add_text(ui->page.lines, "", text);
	// It follows the end, unless the user has scrolled away from that.
	if (place->top >= ui->output_end || ui->mode == INPUT_PROGRAM)
		place->top = (int)ui->page.lines->len;
	ui->output_end = (int)ui->page.lines->len - page_list_rows(ui);
}
