/* View 3: which sites keep growing. */
#include "ui/state.h"

enum { FIRST_STEP_MS = 400, SPARK_COLUMNS = 12, WIDE_COLUMNS = 110, PANEL_SHARE = 3, PREFETCHED_SITES = 32 };

#define MOMENT(ui, index) (&g_array_index((ui)->history, struct moment, index))

void growth_restart(struct ui *ui)
{
	for (guint i = 0; i < ui->history->len; i++)
		g_array_unref(MOMENT(ui, i)->sites);
	g_array_set_size(ui->history, 0);
	ui->history_step_ms = FIRST_STEP_MS;
}

void growth_note(struct ui *ui, const struct snapshot *snap)
{
	uint64_t now_ms = facts_number(snap->facts, "elapsed_ms");
	if (snap->reclaims != ui->reclaims)
		growth_restart(ui);
	ui->reclaims = snap->reclaims;
	if (ui->history->len && now_ms - MOMENT(ui, ui->history->len - 1)->ms < ui->history_step_ms)
		return;
	// The history keeps its length, and covers more time with fewer moments.
	if (ui->history->len == 2 * HISTORY_COLUMNS) {
		for (guint i = 1; i < ui->history->len; i++) {
			g_array_unref(MOMENT(ui, i)->sites);
			g_array_remove_index(ui->history, i);
		}
		ui->history_step_ms = (now_ms - MOMENT(ui, 0)->ms) / HISTORY_COLUMNS;
	}
	struct moment moment = { now_ms, g_array_new(FALSE, FALSE, sizeof(struct site_bytes)) };
	for (guint i = 0; i < snap->sites->len; i++) {
		struct site_bytes site = {
			i, SNAPSHOT_ROW(snap, sites, snapshot_site, i)->counters[SITE_LIVE_BYTES]
		};
		if (site.live_bytes)
			g_array_append_val(moment.sites, site);
	}
	g_array_append_val(ui->history, moment);
}

/** The search starts at @cursor and leaves it at the place found, which suits indexes that rise by little. */
static inline double bytes_at(const struct moment *moment, uint32_t index, guint *cursor)
{
	const struct site_bytes *sites = (const struct site_bytes *)moment->sites->data;
	for (guint step = 1; step;) {
		bool is_behind =
			*cursor + step <= moment->sites->len && sites[*cursor + step - 1].index < index;
		*cursor += is_behind ? step : 0;
		step = is_behind ? 2 * step : step / 2;
	}
	return *cursor < moment->sites->len && sites[*cursor].index == index
		       ? (double)(int64_t)sites[*cursor].live_bytes
		       : 0;
}

/** A moment from which growth is measured. */
struct baseline {
	const struct moment *moment;
	double spans_a_minute;
	guint cursor;
};

static struct baseline baseline_at(const struct moment *moment, uint64_t now_ms)
{
	return (struct baseline){ moment, 60000 / (double)MAX(now_ms - moment->ms, 1), 0 };
}

static inline double rate_since(struct baseline *since, uint32_t index, uint64_t live_bytes)
{
	return ((double)(int64_t)live_bytes - bytes_at(since->moment, index, &since->cursor)) *
	       since->spans_a_minute;
}

/** A buffer that fills and empties has not grown: @rate must be borne out beyond twice its deepest recent fall.
 */
static double beyond_falls(const struct ui *ui, uint32_t index, uint64_t now_ms, double rate, guint *cursors)
{
	double now = (double)SNAPSHOT_ROW(ui->snap, sites, snapshot_site, index)->counters[SITE_LIVE_BYTES],
	       most = 0, fall = 0;
	for (guint i = (ui->history->len - 1) / 2; i <= ui->history->len; i++) {
		double then = i < ui->history->len ? bytes_at(MOMENT(ui, i), index, &cursors[i]) : now;
		most = MAX(most, then);
		fall = MAX(fall, most - then);
	}
	double gain = now - bytes_at(MOMENT(ui, 0), index, &cursors[0]) - 2 * fall;
	return CLAMP(gain * 60000 / (double)MAX(now_ms - MOMENT(ui, 0)->ms, 1), 0, rate);
}

struct grower {
	double rate;
	uint64_t live_bytes;
	uint32_t index;
};

static bool outranks(const struct grower *a, const struct grower *b)
{
	return a->rate > b->rate || (a->rate == b->rate && a->live_bytes > b->live_bytes);
}

static GArray *find_growers(const struct ui *ui, uint64_t now_ms)
{
	GArray *top = g_array_new(FALSE, FALSE, sizeof(struct grower));
	struct baseline start = baseline_at(MOMENT(ui, 0), now_ms),
			middle = baseline_at(MOMENT(ui, (ui->history->len - 1) / 2), now_ms);
	guint fall_cursors[2 * HISTORY_COLUMNS] = {};
	g_auto(site_filter) filter =
		site_filter_new(ui->snap, &(struct report_options){ .filter = ui_filter(ui) });
	for (guint i = 0; i < ui->snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(ui->snap, sites, snapshot_site, i);
		__builtin_prefetch(&site[PREFETCHED_SITES].counters[SITE_LIVE_BYTES]);
		struct grower next = { 0, site->counters[SITE_LIVE_BYTES], i };
		if (!next.live_bytes)
			continue;
		// What has grown at first and then stopped is a cache that has filled, so the later half must
		// bear the rate out.
		double whole = rate_since(&start, i, next.live_bytes),
		       later = whole > 0 ? rate_since(&middle, i, next.live_bytes) : 0;
		next.rate = CLAMP(MIN(whole, MAX(later, 0)), -0x1p62, 0x1p62);
		if ((top->len == MAX_LISTED_ROWS &&
		     !outranks(&next, &g_array_index(top, struct grower, top->len - 1))) ||
		    !site_filter_passes(&filter, site))
			continue;
		if (next.rate > 0)
			next.rate = beyond_falls(ui, i, now_ms, next.rate, fall_cursors);
		guint at = top->len;
		while (at > 0 && outranks(&next, &g_array_index(top, struct grower, at - 1)))
			at--;
		if (at < MAX_LISTED_ROWS)
			g_array_insert_val(g_array_set_size(top, MIN(top->len, MAX_LISTED_ROWS - 1)), at, next);
	}
	return top;
}

static void append_trend(GString *line, const struct ui *ui, const struct grower *grower, int width)
{
	double values[HISTORY_COLUMNS], least = (double)grower->live_bytes, most = least;
	for (int column = 0; column < width; column++) {
		values[column] =
			column + 1 == width
				? (double)grower->live_bytes
				: bytes_at(MOMENT(ui, (guint)column * ui->history->len / (guint)(width - 1)),
					   grower->index, &(guint){ 0 });
		least = MIN(least, values[column]);
		most = MAX(most, values[column]);
	}
	for (int column = 0; column < width; column++)
		append_spark(line, most > least ? (values[column] - least) / (most - least) : 0);
}

void growth_build(struct ui *ui)
{
	uint64_t now_ms = facts_number(ui->snap->facts, "elapsed_ms"),
		 span_ms = ui->history->len ? now_ms - MOMENT(ui, 0)->ms : 0;
	if (!span_ms) {
		page_add(ui->page.lines, DIM "%s",
			 ui->is_recording
				 ? "Growth needs an earlier snapshot; ] goes to a later one, if there is any."
				 : "Measuring...");
		return;
	}
	int width = screen_columns() >= WIDE_COLUMNS ? HISTORY_COLUMNS : SPARK_COLUMNS;
	g_autofree char *filter = escaped(ui->filter->str);
	page_add(ui->page.head, DIM "Steady growth in the %s since the %s%s%s%s", word_duration(span_ms).text,
		 ui->has_mark ? "mark" : "first snapshot", report_estimate_mark(ui->snap->facts),
		 *filter ? ", matching " PLAIN YELLOW : "", filter);
	page_add(ui->page.head, REVERSE "%11s" BOLD " %10s FREED %-*s SITE", "GROWTH/MIN", "LIVE", width,
		 "TREND");
	g_autoptr(GArray) growers = find_growers(ui, now_ms);
	g_autoptr(GString) line = g_string_new(NULL);
	for (guint i = 0; i < growers->len; i++) {
		const struct grower *grower = &g_array_index(growers, struct grower, i);
		const struct snapshot_site *site = SNAPSHOT_ROW(ui->snap, sites, snapshot_site, grower->index);
		g_string_printf(line, "%11s %10s %4.0f%% %s",
				(int64_t)grower->rate ? word_signed_bytes((int64_t)grower->rate).text : "0",
				word_bytes(grower->live_bytes).text,
				100 - 100 * MIN((double)site->counters[SITE_LIVE_BLOCKS] /
							(double)MAX(site->counters[SITE_CALLS], 1),
						1),
				grower->rate >= 1 ? YELLOW : DIM);
		append_trend(line, ui, grower, width);
		append_site_name(g_string_append(line, PLAIN " "), ui, site);
		page_add_choice(&ui->page, grower->index + 1ULL, line);
	}
	ui->page.panel_rows = screen_rows() / PANEL_SHARE;
}
