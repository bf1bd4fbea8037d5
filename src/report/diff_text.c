/* A difference, for people: what grew most, then what shrank most. */
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>

enum { DEFAULT_SITES = 10, STACK_WIDTH = 72 };

static struct word word_change(int64_t value, bool is_count)
{
	return is_count ? word_signed_count(value) : word_signed_bytes(value);
}

static void append_side(GString *out, const char *label, const json_t *facts)
{
	append_escaped(g_string_append(out, label), facts_text(facts, "process.name"));
	g_string_append_printf(out, " (%" PRIu64 "), snapshot %" PRIu64 " at %s: %s live",
			       facts_number(facts, "process.pid"), facts_number(facts, "index"),
			       word_duration(facts_number(facts, "elapsed_ms")).text,
			       word_bytes(facts_number(facts, "heaps.malloc.live_bytes")).text);
	if (facts_get(facts, "rss.program_bytes"))
		g_string_append_printf(out, ", RSS %s",
				       word_bytes(facts_number(facts, "rss.program_bytes")).text);
	g_string_append_c(out, '\n');
	if (facts_number(facts, "children"))
		g_string_append_printf(out, "     Its heap is summed with those of its children, %s in all.\n",
				       word_count(facts_number(facts, "children")).text);
	if (facts_number(facts, "capture.sample_bytes"))
		g_string_append(out,
				"     Its heap is estimated from samples, so a small change may be chance.\n");
	if (report_doubt(facts))
		g_string_append_printf(out, "     Its figures may be wrong: %s.\n", report_doubt(facts));
}

static void append_site(GString *out, const struct snapshot *snap, const struct snapshot_site *site,
			const struct ranking *ranking)
{
	const uint64_t *counters = site->counters;
	g_string_append_printf(out, "%12s %10s %10s %9s  ",
			       word_change((int64_t)counters[ranking->counter], ranking->is_count).text,
			       word_bytes(site->first_live_bytes).text,
			       word_bytes(site->first_live_bytes + counters[SITE_LIVE_BYTES]).text,
			       word_signed_count((int64_t)counters[SITE_LIVE_BLOCKS]).text);
	if (site->heap != HEAP_MALLOC) {
		append_escaped(g_string_append_c(out, '['), snap->heap_names[site->heap]);
		g_string_append(out, "] ");
	}
	report_short_stack(out, snap, site->node, STACK_WIDTH);
	g_string_append_c(out, '\n');
}

void report_text_diff(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GString) text = g_string_new(NULL);
	const json_t *totals = facts_get(snap->facts, "heaps.malloc");
	append_side(text, "Old: ", facts_get(snap->facts, "old"));
	append_side(text, "New: ", facts_get(snap->facts, "new"));
	g_string_append_printf(text, "Heap: %s live in %s blocks, peak %s, %s allocations.\n",
			       word_signed_bytes((int64_t)facts_number(totals, "live_bytes")).text,
			       word_signed_count((int64_t)facts_number(totals, "live_blocks")).text,
			       word_signed_bytes((int64_t)facts_number(totals, "peak_bytes")).text,
			       word_signed_count((int64_t)facts_number(totals, "calls")).text);
	g_autoptr(GPtrArray) sites = report_select(snap, options);
	size_t limit = options->top ? options->top : DEFAULT_SITES, shown = 0;
	for (int sign = 1; sign >= -1; sign -= 2) {
		size_t counts[HEAP_KINDS] = {}, heading_at = shown;
		for (guint i = 0; i < sites->len; i++) {
			const struct snapshot_site *site = sites->pdata[sign > 0 ? i : sites->len - 1 - i];
			int64_t change = (int64_t)site->counters[options->ranking->counter];
			if (!change || (change > 0) != (sign > 0) || counts[site->heap]++ >= limit)
				continue;
			if (shown++ == heading_at)
				g_string_append_printf(text,
						       "\n%s in %s\n%12s %10s %10s %9s  SITE (matched by "
						       "function, not by line)\n",
						       sign > 0 ? "GREW" : "SHRANK",
						       options->ranking->is_growth
							       ? rankings[0].description
							       : options->ranking->description,
						       "CHANGE", "OLD LIVE", "NEW LIVE", "BLOCKS");
			append_site(text, snap, site, options->ranking);
		}
	}
	if (!shown)
		g_string_append_printf(text, "\nNo site has changed in %s.\n", options->ranking->description);
	fputs(text->str, out);
}
