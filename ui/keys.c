/* One table drives the keys, the footer and the help. */
#include "ui/state.h"

#include <curses.h>

enum { SIDEWAYS_COLUMNS = 16, WHEEL_LINES = 3, FAR = 1 << 24, MAX_FILTER_BYTES = 200 };
#define SPECIAL(key) (SPECIAL_KEY + (key))
#define CONTROL(letter) ((letter) - '@')

static void move_by(struct ui *ui, int lines)
{
	page_move(ui, lines);
	ui->is_stale = false;
}

static void turn_page(struct ui *ui, int pages)
{
	move_by(ui, pages * page_list_rows(ui));
}

static void shift(struct ui *ui, int columns)
{
	page_shift(ui, columns);
	ui->is_stale = false;
}

static void go_back(struct ui *ui, int)
{
	if (ui->view >= TABS) {
		ui->view = ui->view == VIEW_HELP ? ui->view_before_help : ui->view_below;
	} else {
		g_string_truncate(ui->filter, 0);
		g_string_truncate(ui->arena_name, 0);
		ui->operation = -1;
	}
}

static void show_view(struct ui *ui, int view)
{
	if (view == VIEW_OUTPUT && !ui->console) {
		ui_say(ui, "Only `memspy run` has the program's output.");
		return;
	}
	if (view == VIEW_HELP && ui->view == VIEW_HELP) {
		go_back(ui, 0);
		return;
	}
	ui->view_below = ui->view < TABS ? ui->view : ui->view_below;
	ui->view_before_help = ui->view;
	ui->view = (enum view_id)view;
}

static void step_view(struct ui *ui, int step)
{
	int count = ui->console ? TABS : VIEW_OUTPUT;
	show_view(ui, ((int)(ui->view < TABS ? ui->view : ui->view_below) + step + count) % count);
}

static void open_chosen(struct ui *ui, int)
{
	if (views[ui->view].open && page_chosen(ui))
		views[ui->view].open(ui, page_chosen(ui));
}

static void enter_mode(struct ui *ui, int mode)
{
	ui->mode = (enum input_mode)mode;
	if (mode == INPUT_FILTER && ui->view == VIEW_OVERVIEW)
		ui->view = VIEW_SITES;
}

static void step_ranking(struct ui *ui, int step)
{
	int count = 1;
	while (rankings[count].key)
		count++;
	do
		ui->ranking = &rankings[(ui->ranking - rankings + step + count) % count];
	while (!report_measures(ui->snap->facts, ui->ranking->counter));
	ui->places[VIEW_SITES] = (struct place){};
}

static void step_layout(struct ui *ui, int step)
{
	ui->layout = (ui->layout + (unsigned)step) % SITE_LAYOUTS;
	ui->places[VIEW_SITES] = (struct place){};
	g_hash_table_remove_all(ui->toggled);
}

static void set_mark(struct ui *ui, int)
{
	growth_restart(ui);
	growth_note(ui, ui->snap);
	ui->has_mark = true;
	ui_say(ui, "Marked: Growth now counts from here.");
}

static void toggle_pause(struct ui *ui, int)
{
	ui->is_paused = !ui->is_paused;
	g_string_truncate(ui->progress, 0);
}

static void give_order(struct ui *ui, int order)
{
	ui->orders |= (unsigned)order;
	ui->is_paused &= order != ORDER_SCAN;
	if (order == ORDER_SCAN)
		ui_say(ui, "Scanning for leaks; the process is stopped meanwhile.");
	else
		ui_say(ui, "Saving a snapshot in %s.", ui->path);
}

static void step_operation(struct ui *ui, int step)
{
	ui->operation = (ui->operation + 1 + step) % (EXTENT_OPERATIONS + 1) - 1;
}

static void step_arena(struct ui *ui, int step)
{
	const json_t *arenas = facts_get(ui->snap->facts, "arenas");
	g_autofree char *current = g_strdup(ui->arena_name->str);
	bool takes_next = !*current;
	for (size_t i = 0; i < json_array_size(arenas); i += (size_t)step) {
		append_arena_name(g_string_truncate(ui->arena_name, 0), json_array_get(arenas, i));
		if (takes_next)
			return;
		takes_next = strcmp(current, ui->arena_name->str) == 0;
	}
	g_string_truncate(ui->arena_name, 0);
}

static void follow_arena(struct ui *ui, int)
{
	if (page_chosen(ui))
		arenas_show_activity(ui, page_chosen(ui));
}

static void step_snapshot(struct ui *ui, int step)
{
	ui->wanted_snapshot = CLAMP(ui->wanted_snapshot + step, 0, (long)ui->snap->count - 1);
}

static void redraw(struct ui *, int)
{
	screen_show(true);
}

static void leave(struct ui *ui, int)
{
	if (ui->view >= TABS)
		go_back(ui, 0);
	else if (ui->console && !ui_has_ended(ui))
		ui->mode = INPUT_LEAVING;
	else
		ui->orders |= ORDER_LEAVE;
}

enum { LIVE = 1 << VIEWS, RECORDED = 2 << VIEWS, EVERY_VIEW = LIVE - 1, ALWAYS = EVERY_VIEW | LIVE | RECORDED };
#define IN(views) ((views) | LIVE | RECORDED)
enum { SITE_LISTS = 1 << VIEW_OVERVIEW | 1 << VIEW_SITES | 1 << VIEW_GROWTH };

static const struct binding {
	int keys[3];
	void (*act)(struct ui *ui, int argument);
	int argument;
	unsigned where;
	const char *label;
	const char *hint; /* NULL if it is not in the footer */
	const char *help; /* NULL if the row above speaks for it */
} bindings[] = {
	{ { '1' }, show_view, 0, ALWAYS, "1-7", NULL, "go to a view" },
	{ { '2' }, show_view, 1, .where = ALWAYS },
	{ { '3' }, show_view, 2, .where = ALWAYS },
	{ { '4' }, show_view, 3, .where = ALWAYS },
	{ { '5' }, show_view, 4, .where = ALWAYS },
	{ { '6' }, show_view, 5, .where = ALWAYS },
	{ { '7' }, show_view, 6, .where = ALWAYS },
	{ { '\t' }, step_view, 1, ALWAYS, "Tab", NULL, "the next view; with Shift, the one before" },
	{ { SPECIAL(KEY_BTAB) }, step_view, -1, .where = ALWAYS },
	{ { 'j', SPECIAL(KEY_DOWN) },
	  move_by,
	  1,
	  ALWAYS,
	  "j k",
	  NULL,
	  "down and up, as do the arrows and the wheel" },
	{ { 'k', SPECIAL(KEY_UP) }, move_by, -1, .where = ALWAYS },
	{ { SPECIAL(KEY_SF) }, move_by, WHEEL_LINES, .where = ALWAYS },
	{ { SPECIAL(KEY_SR) }, move_by, -WHEEL_LINES, .where = ALWAYS },
	{ { 'h', SPECIAL(KEY_LEFT) },
	  shift,
	  -SIDEWAYS_COLUMNS,
	  ALWAYS,
	  "h l",
	  NULL,
	  "left and right, along long lines" },
	{ { 'l', SPECIAL(KEY_RIGHT) }, shift, SIDEWAYS_COLUMNS, .where = ALWAYS },
	{ { ' ', SPECIAL(KEY_NPAGE), CONTROL('F') },
	  turn_page,
	  1,
	  ALWAYS,
	  "Space b",
	  NULL,
	  "a page down and up, as do PgDn and PgUp" },
	{ { 'b', SPECIAL(KEY_PPAGE), CONTROL('B') }, turn_page, -1, .where = ALWAYS },
	{ { 'g', SPECIAL(KEY_HOME) },
	  move_by,
	  -FAR,
	  ALWAYS,
	  "g G",
	  NULL,
	  "the first and the last line, as do Home and End" },
	{ { 'G', SPECIAL(KEY_END) }, move_by, FAR, .where = ALWAYS },
	{ { '\r', '\n', SPECIAL(KEY_ENTER) },
	  open_chosen,
	  0,
	  IN(SITE_LISTS | 1 << VIEW_ARENAS | 1 << VIEW_ACTIVITY),
	  "Enter",
	  "open",
	  "all about the chosen line, or a branch of a tree; or click twice" },
	{ { KEY_ESCAPE, SPECIAL(KEY_BACKSPACE) },
	  go_back,
	  0,
	  IN(1 << VIEW_SITE | 1 << VIEW_DETAIL | 1 << VIEW_HELP),
	  "Esc",
	  "back",
	  "go back, or clear the filters" },
	{ { KEY_ESCAPE }, go_back, 0, .where = ALWAYS },
	{ { '[' },
	  step_snapshot,
	  -1,
	  EVERY_VIEW | RECORDED,
	  "[ ]",
	  "snapshot",
	  "the snapshot before and after, in a recording" },
	{ { ']' }, step_snapshot, 1, .where = EVERY_VIEW | RECORDED },
	{ { '/' },
	  enter_mode,
	  INPUT_FILTER,
	  IN(SITE_LISTS | 1 << VIEW_ACTIVITY | 1 << VIEW_MAPS),
	  "/",
	  "filter",
	  "only what has some text in it" },
	{ { '>', '.', SPECIAL(KEY_F(6)) },
	  step_ranking,
	  1,
	  IN(1 << VIEW_SITES),
	  "< >",
	  "sort",
	  "sort Sites by the counter before or after" },
	{ { '<', ',' }, step_ranking, -1, .where = IN(1 << VIEW_SITES) },
	{ { 't' },
	  step_layout,
	  1,
	  IN(1 << VIEW_SITES),
	  "t",
	  "tree",
	  "show Sites flat, as a tree of callers, or of callees" },
	{ { 'm' },
	  set_mark,
	  0,
	  1 << VIEW_OVERVIEW | 1 << VIEW_GROWTH | LIVE,
	  "m",
	  "mark",
	  "count Growth from now" },
	{ { 'a' },
	  step_arena,
	  1,
	  IN(1 << VIEW_ACTIVITY),
	  "a",
	  "arena",
	  "show the Activity of the next arena, or the one chosen in Arenas" },
	{ { 'a' }, follow_arena, 0, IN(1 << VIEW_ARENAS), "a", "activity", NULL },
	{ { 'o' },
	  step_operation,
	  1,
	  IN(1 << VIEW_ACTIVITY),
	  "o",
	  "operation",
	  "show the Activity of the next operation" },
	{ { 'i', '\r' },
	  enter_mode,
	  INPUT_PROGRAM,
	  1 << VIEW_OUTPUT | LIVE,
	  "i",
	  "type",
	  "type to the program, in Output" },
	{ { 'L' },
	  give_order,
	  ORDER_SCAN,
	  SITE_LISTS | 1 << VIEW_SITE | LIVE,
	  "L",
	  "leaks",
	  "scan for leaks, which stops the process for a moment" },
	{ { 's' },
	  give_order,
	  ORDER_SNAPSHOT,
	  EVERY_VIEW | LIVE,
	  "s",
	  "save",
	  "append a snapshot to the recording" },
	{ { 'p' }, toggle_pause, 0, EVERY_VIEW | LIVE, "p", "pause", "hold the display; recording goes on" },
	{ { CONTROL('L') }, redraw, 0, ALWAYS, "Ctrl-L", NULL, "draw the screen afresh" },
	{ { '?', SPECIAL(KEY_F(1)) }, show_view, VIEW_HELP, ALWAYS, "?", "help", "this help" },
	{ { 'q', CONTROL('C'), SPECIAL(KEY_F(10)) },
	  leave,
	  0,
	  ALWAYS,
	  "q",
	  "leave",
	  "leave; an attached process goes on running" },
};

#define for_each_binding(binding)                                                                              \
	for (const struct binding *(binding) = bindings; (binding) < bindings + G_N_ELEMENTS(bindings);        \
	     (binding)++)

static bool applies(const struct ui *ui, const struct binding *binding)
{
	if ((binding->where & (LIVE | RECORDED)) == (LIVE | RECORDED))
		return binding->where >> ui->view & 1;
	return (binding->where >> ui->view & 1) &&
	       (ui->is_recording ? binding->where & RECORDED : (binding->where & LIVE) && !ui_has_ended(ui));
}

/** Returns the binding at @column, or NULL. */
static const struct binding *lay_out_footer(const struct ui *ui, GString *out, int column)
{
	enum { LAST_HINTS_COLUMNS = sizeof "? help  q leave" };
	const struct binding *found = NULL;
	for_each_binding (binding) {
		bool is_last = binding->act == leave || binding->act == show_view;
		if (!binding->hint || !applies(ui, binding) || (ui->view >= TABS && binding->act == leave))
			continue;
		g_autofree char *hint = g_strdup_printf(BOLD "%s" PLAIN " %s  ", binding->label, binding->hint);
		int start = text_width(out->str);
		if (is_last || start + text_width(hint) + LAST_HINTS_COLUMNS <= screen_columns() + 1)
			g_string_append(out, hint);
		found = column >= start && column < text_width(out->str) ? binding : found;
	}
	return found;
}

void keys_footer(const struct ui *ui, GString *out)
{
	lay_out_footer(ui, out, -1);
}

void help_build(struct ui *ui)
{
	for_each_binding (binding)
		if (binding->help)
			page_add(ui->page.lines, BOLD "%8s" PLAIN "  %s", binding->label, binding->help);
	// The way out comes first: a small screen does not show every line.
	g_ptr_array_insert(ui->page.lines, 0, g_ptr_array_steal_index(ui->page.lines, ui->page.lines->len - 1));
}

static void click(struct ui *ui, struct key key)
{
	g_autoptr(GString) footer = g_string_new(NULL);
	const struct binding *hint =
		key.row == screen_rows() - 1 ? lay_out_footer(ui, footer, key.column) : NULL;
	const struct place *place = &ui->places[ui->view];
	int offset = key.row - page_list_top(ui), row = place->top + offset;
	bool is_on_choice = offset >= 0 && offset < page_list_rows(ui) && row < (int)ui->page.ids->len;
	if (hint)
		hint->act(ui, hint->argument);
	else if (key.row == 1 && frame_tab_at(ui, key.column) < TABS)
		show_view(ui, (int)frame_tab_at(ui, key.column));
	else if (is_on_choice && row == place->row)
		open_chosen(ui, 0);
	else if (is_on_choice)
		move_by(ui, row - place->row);
}

static void edit_filter(struct ui *ui, int code)
{
	bool erases = code == SPECIAL(KEY_BACKSPACE) || code == '\b' || code == 0x7f;
	if (code == KEY_ESCAPE || code == CONTROL('C') || code == CONTROL('U'))
		g_string_truncate(ui->filter, 0);
	else if (erases && ui->filter->len)
		g_string_truncate(ui->filter, (size_t)(g_utf8_prev_char(ui->filter->str + ui->filter->len) -
						       ui->filter->str));
	else if (code < SPECIAL_KEY && g_unichar_isprint((gunichar)code) && ui->filter->len < MAX_FILTER_BYTES)
		g_string_append_unichar(ui->filter, (gunichar)code);
	if (code == KEY_ESCAPE || code == CONTROL('C') || code == '\r' || code == '\n')
		ui->mode = INPUT_KEYS;
}

static void type_to_program(struct ui *ui, int code)
{
	static const struct {
		int key;
		const char *bytes;
	} sequences[] = { { KEY_UP, "\033[A" },   { KEY_DOWN, "\033[B" },    { KEY_RIGHT, "\033[C" },
			  { KEY_LEFT, "\033[D" }, { KEY_BACKSPACE, "\177" }, { KEY_ENTER, "\r" } };
	char bytes[8];
	if (code == KEY_ESCAPE || ui_has_ended(ui))
		ui->mode = INPUT_KEYS;
	else if (code < SPECIAL_KEY)
		console_type(ui->console, bytes, (size_t)g_unichar_to_utf8((gunichar)code, bytes));
	for (size_t i = 0; i < G_N_ELEMENTS(sequences); i++)
		if (code == SPECIAL(sequences[i].key))
			console_type(ui->console, sequences[i].bytes, strlen(sequences[i].bytes));
}

static void answer_leaving(struct ui *ui, int code)
{
	ui->mode = INPUT_KEYS;
	code = code < SPECIAL_KEY ? (int)g_unichar_tolower((gunichar)code) : code;
	ui->orders |= code == 'e' || code == CONTROL('C') ? ORDER_TERMINATE
		      : code == 'k'                       ? ORDER_KILL
		      : code == 'l'                       ? ORDER_LEAVE
							  : 0;
	if (ui->orders & ORDER_TERMINATE)
		ui_say(ui, "SIGTERM is sent. If the program does not end, q and k kill it.");
}

void keys_handle(struct ui *ui, struct key key)
{
	// A paste is many keys, and none of them needs the page.
	if (ui->mode == INPUT_KEYS)
		page_settle(ui);
	ui->is_stale = true;
	if (key.code == SPECIAL(KEY_RESIZE))
		return;
	g_string_truncate(ui->message, 0);
	if (ui->mode != INPUT_KEYS) {
		(ui->mode == INPUT_FILTER    ? edit_filter
		 : ui->mode == INPUT_PROGRAM ? type_to_program
					     : answer_leaving)(ui, key.code);
		return;
	}
	if (key.code == SPECIAL(KEY_MOUSE))
		click(ui, key);
	for_each_binding (binding) {
		if (key.code &&
		    (binding->keys[0] == key.code || binding->keys[1] == key.code ||
		     binding->keys[2] == key.code) &&
		    applies(ui, binding)) {
			binding->act(ui, binding->argument);
			return;
		}
	}
}
