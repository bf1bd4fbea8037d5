/* What the dashboard shows, and where the user is in it. */
#pragma once

#include "report/report.h"
#include "snapshot/name_tree.h"
#include "ui/dashboard.h"
#include "ui/screen.h"

enum view_id {
	VIEW_OVERVIEW,
	VIEW_SITES,
	VIEW_GROWTH,
	VIEW_ARENAS,
	VIEW_ACTIVITY,
	VIEW_MAPS,
	VIEW_OUTPUT,
	TABS,
	VIEW_SITE = TABS,
	VIEW_DETAIL,
	VIEW_HELP,
	VIEWS
};
enum site_layout { LAYOUT_FLAT, LAYOUT_CALLERS, LAYOUT_CALLEES, SITE_LAYOUTS };
enum input_mode { INPUT_KEYS, INPUT_FILTER, INPUT_PROGRAM, INPUT_LEAVING };
enum { MAX_LISTED_ROWS = 500, HISTORY_COLUMNS = 24 };

/** Lines are text with marks. Those in @head and @panel stay put, and those in @lines scroll between them. */
struct page {
	GPtrArray *head, *lines, *panel;
	GArray *ids; /* uint64_t for each of @lines, if they can be chosen */
	int panel_rows;
};

struct place {
	int top, row, column;
	uint64_t id; /* of the chosen line, once the user has moved: it stays chosen when the lines change */
};

/** The live bytes of the sites that have any, at one time. */
struct moment {
	uint64_t ms;
	GArray *sites; /* struct site_bytes, by index */
};

struct site_bytes {
	uint32_t index;
	uint64_t live_bytes;
};

/** Only its memory is kept between uses. */
struct scratch {
	GArray *rows;
	guint touched;
};

struct ui {
	struct snapshot *snap; /* with no facts until the first has come */
	struct console *console;
	const char *path;
	bool is_recording;
	long wanted_snapshot; /* of a recording */

	enum view_id view, view_below; /* the tab over which details or the help are shown */
	enum view_id view_before_help;
	struct place places[VIEWS];
	struct page page;
	bool is_stale;
	enum input_mode mode;
	const char *_Atomic verdict; /* on the budgets; NULL until there is one */
	GString *filter, *message;
	int64_t message_until_us;
	GString *progress; /* what memspy is busy with, until the next snapshot comes */
	int64_t fed_us;    /* when the last one came */
	bool is_paused, is_leaving;
	unsigned orders;

	const struct ranking *ranking;
	enum site_layout layout;
	struct name_tree names;
	struct scratch paths, weights; /* of the trees */
	bool awaits_tree;              /* the page shows how far it has come instead */
	GHashTable *toggled;           /* tree lines that the user has opened or closed */
	uint32_t site;                 /* in VIEW_SITE */
	unsigned reclaims;

	uint64_t detail_id; /* of the line that VIEW_DETAIL is about */
	GPtrArray *detail;  /* its text, which outlasts that line */

	GArray *history; /* struct moment, since the start or the mark */
	uint64_t history_step_ms;
	bool has_mark;
	struct {
		uint64_t ms, events, overhead_ms, cpu_ms;
		double events_per_second, overhead_percent;
	} pace;

	int output_end;      /* the place that showed the last line of VIEW_OUTPUT */
	int operation;       /* shown in VIEW_ACTIVITY; -1 for all */
	GString *arena_name; /* the same; empty for all */
};

/** One row for each view. */
struct view {
	const char *title;
	void (*build)(struct ui *ui);
	void (*describe)(struct ui *ui, uint64_t id); /* fills the panel for the chosen line; may be NULL */
	void (*open)(struct ui *ui, uint64_t id);     /* Enter; may be NULL */
};

extern const struct view views[VIEWS];

/* page.c */
void page_init(struct page *page);
void page_clear(struct page *page);
[[gnu::format(printf, 2, 3)]] void page_add(GPtrArray *lines, const char *format, ...);
/** Adds each line of @text, the first in the style @mark, and empties @text. */
void page_add_text(GPtrArray *lines, const char *mark, GString *text);
/** Adds a line that can be chosen, and empties @text. @id is not 0. */
void page_add_choice(struct page *page, uint64_t id, GString *text);
/** Rebuilds the page if need be, and keeps the place within it. */
void page_settle(struct ui *ui);
int page_list_top(const struct ui *ui);
int page_list_rows(const struct ui *ui);
void page_move(struct ui *ui, int lines);
/** Sideways, no further than the end of the longest line. */
void page_shift(struct ui *ui, int columns);
/** 0 if none is chosen. */
uint64_t page_chosen(const struct ui *ui);
/** Its filter, as the reports take it. */
const char *ui_filter(const struct ui *ui);
bool ui_has_ended(const struct ui *ui);
[[gnu::format(printf, 2, 3)]] void ui_say(struct ui *ui, const char *format, ...);

/* frame.c */
void frame_draw(struct ui *ui);
/** The tab at @column of the second row, or TABS. */
enum view_id frame_tab_at(const struct ui *ui, int column);
/** Whether the next snapshot is long overdue, as it is while large debug files are read. */
bool frame_is_overdue(const struct ui *ui);
void frame_note_pace(struct ui *ui);

/* keys.c */
void keys_handle(struct ui *ui, struct key key);
void keys_footer(const struct ui *ui, GString *out);
void help_build(struct ui *ui);

/* The views */
void overview_build(struct ui *ui);
/** A sparkline of @field over the timeline; with @as_rate, of its rises. Returns the most that it shows. */
uint64_t append_timeline(GString *out, const struct snapshot *snapshot, enum sample_field field, bool as_rate,
			 int width);
void sites_build(struct ui *ui);
/** The id of a site's line is 1 + its index. */
void sites_describe(struct ui *ui, uint64_t id);
void sites_open(struct ui *ui, uint64_t id);
void site_open(struct ui *ui, uint64_t id);
void site_build(struct ui *ui);
void append_site_name(GString *out, const struct ui *ui, const struct snapshot_site *site);
void sites_add_title(struct ui *ui, guint count);
/** Does a slice of the work that the first tree needs, and returns whether none is left. */
bool tree_prepare(struct ui *ui);
void tree_build(struct ui *ui);
void growth_build(struct ui *ui);
/** Adds @snapshot to the history if a column is due. */
void growth_note(struct ui *ui, const struct snapshot *snapshot);
void growth_restart(struct ui *ui);
void arenas_build(struct ui *ui);
void arenas_describe(struct ui *ui, uint64_t id);
/** Goes to the Activity of the arena on the line @id. */
void arenas_show_activity(struct ui *ui, uint64_t id);
void activity_build(struct ui *ui);
void activity_describe(struct ui *ui, uint64_t id);
void detail_open(struct ui *ui, uint64_t id);
void detail_build(struct ui *ui);
void maps_build(struct ui *ui);
void output_build(struct ui *ui);
