/* One page that needs nothing else. All the target's text goes through put_markup(), and none into a script. */
#include "report/export.h"

#include "report/words.h"
#include "snapshot/memory_facts.h"

#include <inttypes.h>

enum {
	DEFAULT_SITES = 100,
	MAX_ARENAS = 128,
	LISTED_EVENTS = 200,
	STACK_WIDTH = 90,
	CHART_WIDTH = 1200,
	CHART_HEIGHT = 200,
	CHART_POINTS = 600
};

/** Writes lines that the text report would have, and empties @text. */
static void put_lines(FILE *out, GString *text)
{
	g_autofree char *markup = g_markup_escape_text(text->str, -1);
	if (text->len)
		fprintf(out, "<pre>%s</pre>\n", markup);
	g_string_truncate(text, 0);
}

static void put_findings(FILE *out, const struct snapshot *snap)
{
	json_auto_t *findings = report_findings(snap);
	for (size_t i = 0; i < json_array_size(findings); i++) {
		fputs(i ? "<p class=\"finding\">" : "<h2>Findings</h2>\n<p class=\"finding\">", out);
		put_markup(out, facts_text(json_array_get(findings, i), "text"));
		fputs("</p>\n", out);
	}
}

static void put_ledger(FILE *out, const json_t *facts, GString *text)
{
	uint64_t total = facts_number(facts, "rss.total_bytes");
	if (!facts_get(facts, "rss.parts"))
		return;
	fprintf(out, "<h2>RSS: %s%s%s</h2>\n<table id=\"ledger\">\n", word_bytes(total).text,
		facts_number(facts, "rss.parts.memspy") ? " with memspy's own" : "",
		json_is_true(facts_get(facts, "rss.approximate")) ? ", approximate" : "");
	for (size_t row = 0; row < LEDGER_ROWS; row++) {
		const json_t *part = facts_get(facts_get(facts, "rss.parts"), ledger_row_names[row]);
		double percent = 100 * (double)json_integer_value(part) / (double)MAX(total, 1);
		fprintf(out,
			"<tr><th>%s<td>%s<td>%.0f%%<td class=\"bar\"><div class=\"%s\" "
			"style=\"width:%.2f%%\"></div>\n",
			ledger_labels[row],
			part ? word_bytes((uint64_t)json_integer_value(part)).text : "not known", percent,
			ledger_row_names[row], percent);
	}
	fputs("</table>\n", out);
	report_ledger_notes(text, facts);
	put_lines(out, text);
}

struct curve {
	enum sample_field field;
	const char *label, *class;
};

static uint64_t value_at(const struct snapshot *snap, guint index, enum sample_field field)
{
	const uint64_t *fields = SNAPSHOT_ROW(snap, timeline, sample, index)->fields;
	return fields[field] -
	       (field == SAMPLE_RSS_BYTES ? MIN(fields[field], fields[SAMPLE_MEMSPY_BYTES]) : 0);
}

static void put_chart(FILE *out, const struct snapshot *snap, const struct curve curves[2])
{
	guint count = snap->timeline->len, step = count / CHART_POINTS + 1;
	uint64_t most = 0, end_ms = count ? value_at(snap, count - 1, SAMPLE_MS) : 0;
	for (guint i = 0; i < count; i++)
		most = MAX(most, MAX(value_at(snap, i, curves[0].field), value_at(snap, i, curves[1].field)));
	if (!most || count < 2)
		return;
	fprintf(out,
		"<svg class=\"chart\" viewBox=\"0 -20 %d %d\"><path class=\"axis\" d=\"M0 0H%dM0 "
		"%dH%d\"/><text y=\"-6\">%s</text>"
		"<text y=\"%d\">0</text><text x=\"%d\" y=\"%d\" text-anchor=\"end\">%s</text>\n",
		CHART_WIDTH, CHART_HEIGHT + 40, CHART_WIDTH, CHART_HEIGHT, CHART_WIDTH, word_bytes(most).text,
		CHART_HEIGHT + 16, CHART_WIDTH, CHART_HEIGHT + 16, word_duration(end_ms).text);
	for (int c = 0; c < 2; c++) {
		fprintf(out, "<g class=\"%s\"><text x=\"%d\" y=\"-6\">%s</text><polyline points=\"",
			curves[c].class, CHART_WIDTH - 330 + 150 * c, curves[c].label);
		for (guint i = 0; i < count; i += step) {
			uint64_t value = 0;
			for (guint j = i; j < MIN(i + step, count); j++)
				value = MAX(value, value_at(snap, j, curves[c].field));
			fprintf(out, "%.1f,%.1f ",
				CHART_WIDTH * (double)value_at(snap, i, SAMPLE_MS) / (double)MAX(end_ms, 1),
				CHART_HEIGHT * (1 - (double)value / (double)most));
		}
		fputs("\"/></g>\n", out);
	}
	fputs("</svg>\n", out);
}

/** The leaders by each ranking, so that sorting by any column shows its true top. */
static GPtrArray *choose_sites(const struct snapshot *snap, const struct report_options *options)
{
	GPtrArray *chosen = g_ptr_array_new();
	g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
	for (const struct ranking *next = rankings, *ranking = options->ranking; ranking->key;
	     ranking = next++) {
		if (next > rankings &&
		    (ranking == options->ranking || !report_measures(snap->facts, ranking->counter)))
			continue;
		struct report_options leaders = *options;
		leaders.ranking = ranking;
		leaders.top = options->top ? options->top : DEFAULT_SITES;
		g_autoptr(GPtrArray) sites = report_select_top(snap, &leaders);
		size_t counts[HEAP_KINDS] = {};
		for (guint i = 0; i < sites->len; i++) {
			const struct snapshot_site *site = sites->pdata[i];
			if (counts[site->heap]++ < leaders.top && ranking_measure(ranking, site) > 0 &&
			    g_hash_table_add(seen, sites->pdata[i]))
				g_ptr_array_add(chosen, sites->pdata[i]);
		}
		if (options->top)
			break;
	}
	return chosen;
}

static void put_sites(FILE *out, const struct snapshot *snap, const struct report_options *options,
		      GString *text)
{
	g_autoptr(GPtrArray) sites = choose_sites(snap, options);
	fprintf(out,
		"<h2>Sites</h2>\n<p>The %u that lead in some column, of %s. Click a heading to sort, and a "
		"site for its stack.</p>\n<table id=\"sites\">\n<thead><tr>",
		sites->len, word_count(snap->sites->len).text);
	for (const struct ranking *ranking = rankings; ranking->key; ranking++)
		if (report_measures(snap->facts, ranking->counter))
			fprintf(out, "<th title=\"%s\">%s", ranking->description, ranking->key);
	fputs("<th>heap<th class=\"site\">site</thead>\n<tbody>\n", out);
	for (guint i = 0; i < sites->len && !ferror(out); i++) {
		const struct snapshot_site *site = sites->pdata[i];
		fputs("<tr>", out);
		for (const struct ranking *ranking = rankings; ranking->key; ranking++)
			if (report_measures(snap->facts, ranking->counter))
				fprintf(out, "<td data-value=\"%" PRId64 "\">%s",
					ranking_measure(ranking, site),
					ranking_word(ranking, ranking_measure(ranking, site)).text);
		fputs("<td>", out);
		put_markup(out, snap->heap_names[site->heap]);
		fputs("<td class=\"site\"><details><summary>", out);
		report_short_stack(text, snap, site->node, STACK_WIDTH);
		put_markup(out, text->str);
		fputs("</summary>", out);
		report_site(g_string_truncate(text, 0), snap, site);
		report_stack(text, snap, site->node, true);
		put_lines(out, text);
		fputs("</details>\n", out);
	}
	fputs("</tbody></table>\n", out);
}

static void put_arenas(FILE *out, const json_t *facts, GString *text)
{
	const json_t *arenas = facts_get(facts, "arenas");
	if (json_array_size(arenas))
		fprintf(out, "<h2>Arenas</h2>\n<pre>Pages: %s</pre>\n", page_map_legend);
	for (size_t i = 0; i < MIN(json_array_size(arenas), MAX_ARENAS); i++) {
		const json_t *arena = json_array_get(arenas, i);
		report_arena_line(g_string_append_c(g_string_append(text, arena_heading), '\n'), arena);
		report_arena_details(g_string_append_c(text, '\n'), arena);
		put_lines(out, text);
		fputs("<div class=\"pages\">", out);
		for (const char *cell = facts_text(arena, "page_map"); cell && *cell; cell++)
			if (strchr(page_map_cells, *cell))
				fprintf(out, "<i class=\"p%td\">%c</i>",
					strchr(page_map_cells, *cell) - page_map_cells, *cell);
		fputs("</div>\n", out);
	}
	report_classes(text, facts_get(facts, "size_classes"), CLASS_COUNT);
	fputs(text->len ? "<h2>Size classes</h2>\n" : "", out);
	put_lines(out, text);
}

static void put_activity(FILE *out, const struct snapshot *snap, GString *text)
{
	if (snap->events->len == 0)
		return;
	fputs("<h2>Purges and other operations</h2>\n", out);
	put_chart(out, snap,
		  (const struct curve[]){ { SAMPLE_PURGED_BYTES, "given back", "first" },
					  { SAMPLE_REFAULTED_BYTES, "touched again (est.)", "second" } });
	g_string_append(text, event_heading);
	for (guint i = snap->events->len - MIN(snap->events->len, LISTED_EVENTS); i < snap->events->len; i++)
		report_event(g_string_append_c(text, '\n'), snap, SNAPSHOT_ROW(snap, events, extent_event, i),
			     STACK_WIDTH / 2);
	put_lines(out, text);
}

void report_html(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GString) text = g_string_new(NULL);
	fputs("<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" "
	      "content=\"width=device-width\">\n"
	      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
	      "'unsafe-inline'; script-src 'unsafe-inline'\">\n<title>memspy: ",
	      out);
	put_markup(out, facts_text(snap->facts, "process.name"));
	fprintf(out, "</title>\n<style>\n%s</style>\n<h1>memspy: ", page_style);
	put_markup(out, facts_text(snap->facts, "process.name"));
	fputs(" <small>", out);
	put_markup(out, facts_text(snap->facts, "time"));
	fputs("</small></h1>\n", out);
	report_overview(text, snap->facts);
	put_lines(out, text);
	put_findings(out, snap);
	put_ledger(out, snap->facts, text);
	if (facts_get(snap->facts, "heaps")) {
		fputs(snap->timeline->len > 1 ? "<h2>Over time</h2>\n" : "", out);
		put_chart(out, snap,
			  (const struct curve[]){ { SAMPLE_RSS_BYTES, "RSS", "first" },
						  { SAMPLE_PEAK_BYTES, "live heap", "second" } });
		fputs("<h2>Flame graph</h2>\n<div class=\"tall\">", out);
		flame_write(out, snap, options, false);
		fputs("</div>\n", out);
		put_sites(out, snap, options, text);
	}
	put_arenas(out, snap->facts, text);
	put_activity(out, snap, text);
	if (facts_get(snap->facts, "mappings"))
		report_mappings(text, facts_get(snap->facts, "mappings"), DEFAULT_SITES);
	fputs(text->len ? "<h2>Mappings</h2>\n" : "", out);
	put_lines(out, text);
	fprintf(out, "<script>\n%s%s</script>\n</html>\n", flame_script, page_script);
}
