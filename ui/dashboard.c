/* The dashboard's loop: on a thread beside the tracer, or by itself on a recording. */
#include "ui/state.h"

#include "report/export.h"
#include "snapshot/recording.h"
#include "target/target.h"

#include <stdatomic.h>
#include <sys/stat.h>

enum { IDLE_WAIT_MS = 1000, OUTPUT_WAIT_MS = 50, CHROME_ROWS = 3 };

struct dashboard {
	struct ui ui;
	struct dashboard_setup setup;
	GThreadPool *thread;
	GAsyncQueue *payloads, *messages, *progress;
	_Atomic unsigned orders;
	_Atomic unsigned unshown; /* payloads that have yet to be taken in */
	_Atomic uint32_t site;
	_Atomic bool is_closing, is_paused;
};

static void ui_init(struct ui *ui, const char *path)
{
	*ui = (struct ui){ .snap = snapshot_new(),
			   .path = path,
			   .is_stale = true,
			   .filter = g_string_new(NULL),
			   .message = g_string_new(NULL),
			   .progress = g_string_new(NULL),
			   .fed_us = g_get_monotonic_time(),
			   .ranking = rankings,
			   .paths.rows = g_array_new(FALSE, FALSE, sizeof(struct weighted_path)),
			   .weights.rows = g_array_new(FALSE, FALSE, sizeof(int64_t)),
			   .toggled = g_hash_table_new(NULL, NULL),
			   .history = g_array_new(FALSE, FALSE, sizeof(struct moment)),
			   .detail = g_ptr_array_new_with_free_func(g_free),
			   .operation = -1,
			   .arena_name = g_string_new(NULL) };
	page_init(&ui->page);
	name_tree_init(&ui->names, export_frame_name, NULL);
	growth_restart(ui);
}

static void ui_clear(struct ui *ui)
{
	growth_restart(ui);
	g_array_unref(ui->history);
	g_array_unref(ui->paths.rows);
	g_array_unref(ui->weights.rows);
	g_ptr_array_unref(ui->detail);
	name_tree_clear(&ui->names);
	page_clear(&ui->page);
	g_hash_table_destroy(ui->toggled);
	GString *texts[] = { ui->filter, ui->message, ui->progress, ui->arena_name };
	for (size_t i = 0; i < G_N_ELEMENTS(texts); i++)
		g_string_free(texts[i], TRUE);
	snapshot_free(ui->snap);
}

static void forget_nodes(struct ui *ui)
{
	bulk_truncate(ui->paths.rows, ui->paths.touched = 0);
	bulk_truncate(ui->weights.rows, ui->weights.touched = 0);
	name_tree_clear(&ui->names);
	name_tree_init(&ui->names, export_frame_name, NULL);
}

/** Takes all the keys that are waiting, so that a slow link draws only the result. Returns whether there were
 * any. */
static bool take_keys(struct ui *ui, int timeout_ms)
{
	bool any = false;
	// The trees are made ready a slice at a time, between looks at the keys.
	ui->is_stale |= ui->awaits_tree;
	if (ui->awaits_tree || (ui->view == VIEW_SITES && !tree_prepare(ui)))
		timeout_ms = 0;
	for (struct key key; (key = screen_wait(any ? 0 : timeout_ms)).code != KEY_NONE; any = true) {
		if (key.code == KEY_HANGUP) {
			ui->is_leaving = true;
			break;
		}
		keys_handle(ui, key);
	}
	return any;
}

bool dashboard_is_possible(void)
{
	struct stat status;
	bool is_piped =
		fstat(STDOUT_FILENO, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode));
	return !is_piped && (isatty(STDOUT_FILENO) || isatty(STDERR_FILENO)) && screen_is_possible();
}

static void payload_free(void *payload)
{
	g_string_free(payload, TRUE);
}

static void take_payload(struct ui *ui, const GString *payload)
{
	unsigned reclaims = ui->snap->reclaims;
	json_auto_t *scan = json_incref(facts_get(ui->snap->facts, "leaks"));
	bool well_formed = snapshot_apply(ui->snap, (const uint8_t *)payload->str, payload->len, NULL);
	g_assert(well_formed);
	ui->snap->count = ui->snap->index + 1;
	snapshot_settle(ui->snap);
	if (ui->snap->reclaims != reclaims) {
		forget_nodes(ui);
		ui->view = ui->view == VIEW_SITE ? ui->view_below : ui->view;
		ui->view_before_help = ui->view_below;
	}
	// A tree that is on the screen stays there.
	while (ui->view == VIEW_SITES && ui->layout != LAYOUT_FLAT && !ui->awaits_tree && !tree_prepare(ui))
		continue;
	growth_note(ui, ui->snap);
	frame_note_pace(ui);
	g_string_truncate(ui->progress, 0);
	ui->fed_us = g_get_monotonic_time();
	if (facts_get(ui->snap->facts, "leaks") && !json_equal(scan, facts_get(ui->snap->facts, "leaks"))) {
		g_autoptr(GString) verdict = g_string_new(NULL);
		report_leak_verdict(verdict, ui->snap->facts);
		ui_say(ui, "%s", g_strchomp(g_strdelimit(verdict->str, "\n", ' ')));
	}
	if (ui_has_ended(ui) && ui->mode != INPUT_FILTER)
		ui->mode = INPUT_KEYS;
	ui->is_stale = true;
}

static void run(void *job, void *)
{
	struct dashboard *dashboard = job;
	struct ui *ui = &dashboard->ui;
	for (unsigned shown_output = 0, changed = true; !dashboard->is_closing && !ui->is_leaving;) {
		for (char *text; (text = g_async_queue_try_pop(dashboard->messages));
		     g_free(text), changed = ui->is_stale = true)
			ui_say(ui, "%s", text);
		for (char *text; (text = g_async_queue_try_pop(dashboard->progress));
		     g_free(text), changed = true)
			append_escaped(g_string_truncate(ui->progress, 0),
				       ui->is_paused || ui_has_ended(ui) ? "" : text);
		if (ui->is_paused)
			ui->fed_us = g_get_monotonic_time();
		for (GString *payload; !ui->is_paused && (payload = g_async_queue_try_pop(dashboard->payloads));
		     payload_free(payload), dashboard->unshown--)
			take_payload(ui, payload);
		if (ui->console)
			console_resize(ui->console, screen_rows() - CHROME_ROWS, screen_columns());
		if (ui->view == VIEW_OUTPUT && !ui->is_paused && shown_output != console_version(ui->console)) {
			shown_output = console_version(ui->console);
			ui->is_stale = true;
		}
		if (changed || ui->is_stale || ui->message->len || frame_is_overdue(ui))
			frame_draw(ui);
		changed = take_keys(ui, ui->view == VIEW_OUTPUT ? OUTPUT_WAIT_MS : IDLE_WAIT_MS);
		dashboard->is_paused = ui->is_paused;
		dashboard->site = ui->site + 1;
		dashboard->orders |= ui->orders;
		if (ui->orders)
			dashboard->setup.wake();
		ui->orders = 0;
	}
}

struct dashboard *dashboard_open(const struct dashboard_setup *setup)
{
	struct dashboard *dashboard = g_new0(struct dashboard, 1);
	dashboard->setup = *setup;
	dashboard->payloads = g_async_queue_new_full(payload_free);
	dashboard->messages = g_async_queue_new_full(g_free);
	dashboard->progress = g_async_queue_new_full(g_free);
	ui_init(&dashboard->ui, setup->recording);
	g_string_assign(dashboard->ui.progress, "Reading the symbols of the program");
	dashboard->ui.console = setup->console;
	screen_open();
	dashboard->thread = helper_start(run, dashboard);
	return dashboard;
}

void dashboard_feed(void *data, GString *payload)
{
	((struct dashboard *)data)->unshown++;
	g_async_queue_push(((struct dashboard *)data)->payloads, payload);
	screen_wake();
}

void dashboard_say(void *data, const char *text, bool is_progress)
{
	struct dashboard *dashboard = data;
	g_async_queue_push(is_progress ? dashboard->progress : dashboard->messages, g_strdup(text));
	screen_wake();
}

bool dashboard_is_ready(const struct dashboard *dashboard)
{
	return !dashboard->is_paused && dashboard->unshown == 0;
}

unsigned dashboard_take_orders(struct dashboard *dashboard, uint32_t *site)
{
	unsigned orders = dashboard->orders ? atomic_exchange(&dashboard->orders, 0) : 0;
	*site = dashboard->site;
	return orders;
}

void dashboard_close(struct dashboard *dashboard)
{
	dashboard->is_closing = true;
	screen_wake();
	helper_finish(dashboard->thread);
	screen_close();
}

void dashboard_free(struct dashboard *dashboard)
{
	ui_clear(&dashboard->ui);
	g_async_queue_unref(dashboard->payloads);
	g_async_queue_unref(dashboard->messages);
	g_async_queue_unref(dashboard->progress);
	g_free(dashboard);
}

static void note_history(void *ui, const struct snapshot *seen)
{
	growth_note(ui, seen);
}

static bool load(struct ui *ui, GError **error)
{
	g_string_assign(ui->progress, "Reading the recording");
	frame_draw(ui);
	g_string_truncate(ui->progress, 0);
	growth_restart(ui);
	struct snapshot *loaded = recording_read(ui->path, ui->wanted_snapshot, note_history, ui, error);
	if (!loaded)
		return false;
	snapshot_free(ui->snap);
	ui->snap = loaded;
	ui->wanted_snapshot = (long)loaded->index;
	ui->is_stale = true;
	forget_nodes(ui);
	frame_note_pace(ui);
	return true;
}

bool dashboard_view(const char *path, long index, GError **error)
{
	if (!dashboard_is_possible()) {
		// What is wrong with the file comes first: a terminal would not help with that.
		g_autoptr(snapshot) readable = recording_read(path, index, NULL, NULL, error);
		return readable &&
		       fail(error, ERROR_USAGE, "view needs a terminal; `memspy report` prints a recording");
	}
	struct ui ui;
	ui_init(&ui, path);
	ui.is_recording = true;
	ui.wanted_snapshot = index;
	screen_open();
	bool ok = load(&ui, error);
	if (ok && ui.snap->cut_short)
		ui_say(&ui, "The recording is cut short; these are its whole snapshots.");
	while (ok && !ui.is_leaving && !(ui.orders & ORDER_LEAVE)) {
		frame_draw(&ui);
		take_keys(&ui, IDLE_WAIT_MS);
		ok = ui.wanted_snapshot == (long)ui.snap->index || load(&ui, error);
	}
	screen_close();
	ui_clear(&ui);
	return ok;
}

void dashboard_conclude(struct dashboard *dashboard, const char *verdict)
{
	dashboard->ui.verdict = verdict;
	dashboard_say(dashboard, verdict, false);
}
