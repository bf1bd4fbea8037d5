/* View 1: where RSS goes, how it has moved, what that means, and who holds most. */
#include "ui/state.h"

#include "snapshot/memory_facts.h"

enum {
	LABEL_COLUMNS = 47,
	TREND_COLUMNS = 22,
	FRAME_ROWS = 3,
	LEAST_SITE_ROWS = 3,
	SPACING_ROWS = 3, /* a blank on each side of the findings, and the heading of the sites */
	ROOMY_ROWS = 32,
	MAX_TEXT_COLUMNS = 130
};

uint64_t append_timeline(GString *out, const struct snapshot *snap, enum sample_field field, bool as_rate,
			 int width)
{
	const GArray *timeline = snap->timeline;
	g_autofree uint64_t *values = g_new0(uint64_t, (size_t)MAX(width, 0) + 1);
	uint64_t end_ms = snapshot_last_sample(snap, SAMPLE_MS), most = 0, before = 0;
	guint next = 0;
	for (int column = 0; column < width; column++) {
		values[column] = as_rate ? 0 : before;
		for (bool is_first = true; next < timeline->len; next++, is_first = false) {
			const uint64_t *fields = SNAPSHOT_ROW(snap, timeline, sample, next)->fields;
			if ((double)fields[SAMPLE_MS] > (double)end_ms * (column + 1) / width &&
			    (next > 0 || as_rate))
				break;
			uint64_t value =
				fields[field] - (field == SAMPLE_RSS_BYTES ? fields[SAMPLE_MEMSPY_BYTES] : 0);
			values[column] = as_rate    ? values[column] + value - MIN(before, value)
					 : is_first ? value
						    : MAX(values[column], value);
			before = value;
		}
		most = MAX(most, values[column]);
	}
	for (int column = 0; column < width; column++)
		append_spark(out, (double)values[column] / (double)MAX(most, 1));
	return most;
}

static void add_trend(struct ui *ui, const char *label, const char *now, const char *peak,
		      enum sample_field field, const char *colour)
{
	const json_t *facts = ui->snap->facts;
	g_autoptr(GString) line = g_string_new(NULL);
	g_string_printf(line, BOLD "%-5s%s%10s" PLAIN "  peak %-10s ", label,
			field != SAMPLE_RSS_BYTES && facts_number(facts, "capture.sample_bytes") ? "~" : " ",
			facts_get(facts, now) ? word_bytes(facts_number(facts, now)).text : "unknown",
			word_bytes(facts_number(facts, peak)).text);
	uint64_t own_bytes = facts_number(facts, "rss.memspy_bytes");
	g_autofree char *remark =
		field != SAMPLE_RSS_BYTES
			? g_strdup(json_is_true(facts_get(facts, "capture.attached")) ? "since attach" : "")
		: own_bytes ? g_strdup_printf("+%s memspy", word_short_bytes(own_bytes).text)
			    : g_strdup("");
	g_string_append_printf(line, DIM "%-12s %s", remark, colour);
	append_timeline(line, ui->snap, field, false, screen_columns() - LABEL_COLUMNS - 1);
	page_add_text(ui->page.head, "", line);
}

static void add_ledger(struct ui *ui)
{
	static const char *const colours[LEDGER_ROWS] = { GREEN, YELLOW, BLUE, DIM, DIM, DIM, DIM, DIM, RED };
	const json_t *rss = facts_get(ui->snap->facts, "rss"), *parts = facts_get(rss, "parts");
	// The rows add up to the RSS above them, beside which memspy's own share stands.
	uint64_t total = facts_number(rss, "total_bytes") - facts_number(parts, ledger_row_names[ROW_OWN]),
		 small_bytes = 0;
	g_autoptr(GString) line = g_string_new(NULL);
	if (!parts)
		page_add(ui->page.head, DIM "  Reading the process's pages...");
	for (size_t row = 0; parts && row < LEDGER_ROWS; row++) {
		uint64_t size_bytes = facts_number(parts, ledger_row_names[row]);
		if (row == ROW_OWN)
			continue;
		if (row >= ROW_METADATA && screen_rows() < ROOMY_ROWS && size_bytes < total / 50) {
			small_bytes += size_bytes;
			continue;
		}
		bool is_known = facts_get(parts, ledger_row_names[row]);
		double share = (double)size_bytes / (double)MAX(total, 1);
		g_string_printf(line, "  %-28s%10s %3.0f%%  %s", ledger_labels[row],
				is_known ? word_bytes(size_bytes).text : "not known", 100 * share,
				colours[row]);
		append_bar(line, share, screen_columns() - LABEL_COLUMNS - 1);
		page_add_text(ui->page.head, "", line);
	}
	if (small_bytes)
		page_add(ui->page.head, "  %-28s%10s %3.0f%%", "the rest", word_bytes(small_bytes).text,
			 100 * (double)small_bytes / (double)MAX(total, 1));
}

static void add_findings(struct ui *ui)
{
	g_autoptr(GString) text = g_string_new(NULL);
	g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
	json_auto_t *findings = report_findings(ui->snap);
	size_t width = (size_t)CLAMP(screen_columns() - 1, TREND_COLUMNS, MAX_TEXT_COLUMNS);
	if (ui->verdict)
		g_string_append_printf(text, BOLD "%s\n", ui->verdict);
	if (!facts_number(ui->snap->facts, "leaks.lost_blocks"))
		report_leak_verdict(text, ui->snap->facts);
	for (size_t i = 0; i < json_array_size(findings); i++)
		append_wrapped(text, YELLOW "*" PLAIN " ", "  ",
			       facts_text(json_array_get(findings, i), "text"), width);
	report_ledger_notes(text, ui->snap->facts);
	if (screen_rows() >= ROOMY_ROWS)
		report_caveats(text, ui->snap->facts);
	page_add_text(lines, "", text);
	int room = screen_rows() - FRAME_ROWS - (int)ui->page.head->len - SPACING_ROWS -
		   MIN(LEAST_SITE_ROWS, (int)ui->page.lines->len);
	if (lines->len && room > 0)
		page_add(ui->page.head, " ");
	for (int i = 0; i < MIN((int)lines->len, room); i++)
		page_add(ui->page.head, "%s",
			 i + 1 == room && room < (int)lines->len ? DIM
				 "  ... The last line of Arenas (4) has all findings."
								 : (const char *)lines->pdata[i]);
}

void overview_build(struct ui *ui)
{
	add_trend(ui, "Heap", "heaps.malloc.live_bytes", "heaps.malloc.peak_bytes", SAMPLE_PEAK_BYTES, GREEN);
	add_trend(ui, "RSS", "rss.program_bytes", "rss.peak_bytes", SAMPLE_RSS_BYTES, BLUE);
	add_ledger(ui);
	size_t top = (size_t)CLAMP(screen_rows(), 1, MAX_LISTED_ROWS);
	g_autoptr(GPtrArray) sites = report_select(
		ui->snap, &(struct report_options){ rankings, top, NULL,
						    ui->snap->heap_names[HEAP_FIRST_POOL]
							    ? NULL
							    : ui->snap->heap_names[HEAP_MALLOC] });
	g_autoptr(GString) line = g_string_new(NULL);
	for (guint i = 0; i < MIN(sites->len, top); i++) {
		const struct snapshot_site *site = sites->pdata[i];
		if (!site->counters[SITE_LIVE_BLOCKS])
			break;
		if (site->counters[SITE_SEGMENT_OF])
			continue;
		g_string_printf(line, "%10s %11s  ", word_bytes(site->counters[SITE_LIVE_BYTES]).text,
				word_count(site->counters[SITE_LIVE_BLOCKS]).text);
		append_site_name(line, ui, site);
		page_add_choice(&ui->page,
				(uint64_t)(site - SNAPSHOT_ROW(ui->snap, sites, snapshot_site, 0)) + 1, line);
	}
	if (ui->page.lines->len == 0)
		page_add(ui->page.lines, DIM "  No block that memspy has seen made is live.");
	add_findings(ui);
	page_add(ui->page.head, " ");
	page_add(ui->page.head, BOLD "%10s %11s  TOP SITES%s", "LIVE", "BLOCKS",
		 report_estimate_mark(ui->snap->facts));
}
