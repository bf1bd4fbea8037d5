/* One line for each stack, from the root, for flamegraph.pl and speedscope. */
#include "report/export.h"

#include <inttypes.h>

void report_folded(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GArray) rows = export_rows(snap, options),
			  stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autoptr(GPtrArray) names = g_ptr_array_new_with_free_func(g_free);
	for (guint i = 0; i < snap->frames->len; i++)
		g_ptr_array_add(names, g_strdelimit(export_frame_name(NULL, SNAPSHOT_ROW(snap, frames,
											 snapshot_frame, i)),
						    ";", ':'));
	const char *root = export_is_estimated(snap, options) ? ESTIMATED ";" : "";
	for (guint i = 0; i < rows->len && !ferror(out); i++) {
		const struct export_row *row = &g_array_index(rows, struct export_row, i);
		if (row->weight <= 0)
			continue;
		export_stack(snap, row, stack);
		fputs(root, out);
		fputs(row->is_sum ? SMALLER_SITES : stack->len ? "" : "(no stack)", out);
		for (guint depth = stack->len; depth-- > 0;) {
			if (row->is_sum || depth + 1 < stack->len)
				putc_unlocked(';', out);
			fputs_unlocked(names->pdata[g_array_index(stack, uint32_t, depth)], out);
		}
		fprintf(out, " %" PRId64 "\n", row->weight);
	}
}
