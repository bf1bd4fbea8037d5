/* jemalloc's heap profile, with its symbols inside so that jeprof needs no binary. */
#include "report/export.h"

#include "report/words.h"

#include <inttypes.h>

/** Each frame gets a made-up address. jeprof looks a caller up at the byte before it. */
static uint64_t address_of(uint32_t frame)
{
	return 0x10000 + 16ULL * frame;
}

static void put_symbol(FILE *out, uint32_t frame, const char *name)
{
	// Two hyphens would part inlined functions.
	g_autoptr(GString) text = g_string_new(name);
	g_string_replace(text, "--", "-\\x2d", 0);
	for (uint64_t back = 0; back < 2; back++)
		fprintf(out, "0x%016" PRIx64 " %s\n", address_of(frame) - back, text->str);
}

static void put_counts(FILE *out, const uint64_t *counters)
{
	fprintf(out, "  t*: %" PRIu64 ": %" PRIu64 " [%" PRIu64 ": %" PRIu64 "]\n", counters[SITE_LIVE_BLOCKS],
		counters[SITE_LIVE_BYTES], counters[SITE_CALLS], counters[SITE_BYTES]);
}

void report_jeprof(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GArray) rows = export_rows(snap, options),
			  stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	g_autofree char *program = escaped(facts_text(snap->facts, "process.name"));
	uint32_t rest = snap->frames->len;
	fprintf(out, "--- symbol\nbinary=%s\n",
		g_strcanon(program, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "._+-", '_'));
	for (uint32_t i = 0; i < rest; i++) {
		g_autofree char *name = export_frame_name(NULL, SNAPSHOT_ROW(snap, frames, snapshot_frame, i));
		put_symbol(out, i, name);
	}
	put_symbol(out, rest, SMALLER_SITES);
	bool is_estimated = export_is_estimated(snap, options);
	if (is_estimated)
		put_symbol(out, rest + 1, ESTIMATED);
	// An interval of 0 keeps jeprof from scaling the figures up.
	fputs("---\n--- heap\nheap_v2/0\n", out);
	struct export_row total = {};
	for (guint i = 0; i < rows->len; i++)
		for (size_t counter = 0; counter < G_N_ELEMENTS(total.counters); counter++)
			total.counters[counter] += g_array_index(rows, struct export_row, i).counters[counter];
	put_counts(out, total.counters);
	for (guint i = 0; i < rows->len && !ferror(out); i++) {
		const struct export_row *row = &g_array_index(rows, struct export_row, i);
		export_stack(snap, row, stack);
		if (row->is_sum || stack->len == 0)
			g_array_append_val(stack, rest);
		if (is_estimated)
			g_array_append_vals(stack, &(uint32_t){ rest + 1 }, 1);
		fputc('@', out);
		for (guint depth = 0; depth < stack->len; depth++)
			fprintf(out, " 0x%" PRIx64, address_of(g_array_index(stack, uint32_t, depth)));
		fputc('\n', out);
		put_counts(out, row->counters);
	}
	fputs("\nMAPPED_LIBRARIES:\n", out);
}
