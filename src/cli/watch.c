/* The loop that ties the rooms together. */
#include "allocators/entry_points.h"
#include "cli/closing.h"
#include "cli/commands.h"
#include "cli/messages.h"
#include "cli/signals.h"
#include "report/words.h"
#include "target/launch.h"
#include "ui/dashboard.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>

enum {
	SHORTEST_SLEEP_US = 1000,
	LONGEST_SLEEP_US = 50000,
	/** Questions and stops come in bursts, and waking up takes longer than answering. */
	ALERT_US = 150,
	NAMING_PERIOD_US = 20000,
	/** A signal that was sent to the whole process group has reached the program within this. */
	RELAY_DELAY_US = 20000,
	SAME_SIGNAL_US = 200000,
	MEMORY_CHECK_US = 10000,
	/** Of the memory limit: where memspy acts, since that takes memory too, and what must be left
	   afterwards. */
	RECLAIM_AT_PERCENT = 60,
	GIVE_UP_AT_PERCENT = 50,
	WAIT_UP_TO_PERCENT = 90,
	WORTHWHILE_PERCENT = 10,
};

static const int leaving_signals[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR2 };

struct watch {
	struct workshop workshop;
	struct session *first;
	GPtrArray *sessions; /* those that are not over */
	GPtrArray *followed; /* struct followed_child */
	GHashTable *followed_pids;
	pid_t launched;
	int launched_status;         /* -1 until it has ended */
	struct dashboard *dashboard; /* NULL in batch mode */
	struct console *console;
	int64_t deadline_us, next_naming_us, next_memory_check_us;
	int64_t relay_at_us[NSIG];
	bool announced, leaving, suspending;
	bool is_reclaiming, has_freed_much;
	bool has_own_group; /* the program does, so the terminal's signals reach only memspy */
	bool abandons_program, closes_dashboard;
	bool has_spare_processor;
};

static struct recording *create_first_recording(const struct options *options, pid_t pid, GError **error)
{
	if (options->output)
		return recording_create(options->output, NAME_AS_GIVEN, error);
	char comm[THREAD_NAME_BYTES] = "process";
	proc_thread_name(pid, comm);
	g_autofree char *name =
		options->command == COMMAND_RUN ? g_path_get_basename(options->operands[0]) : g_strdup(comm);
	// The name is the target's to choose, and must not make a path, a hidden file or an option.
	g_strcanon(name, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "._+-", '_');
	if (!g_ascii_isalnum(name[0]) && name[0])
		name[0] = '_';
	g_autofree char *path = g_strdup_printf("%.200s.%d.memspy", name[0] ? name : "process", pid);
	return recording_create(path, NAME_UNUSED, error);
}

static void welcome(struct watch *watch, struct newborn *newborn)
{
	const struct options *options = watch->workshop.options;
	pid_t pid = target_pid(newborn->target);
	g_autoptr(GError) failure = NULL;
	if (newborn->inheritance.changes)
		inheritance_undo(&newborn->inheritance, newborn->target, &failure);
	struct recording *recording = NULL;
	if (!failure && options->follow && !watch->leaving) {
		g_autofree char *path = recording_numbered_path(watch->first->path, pid);
		bool first_use = g_hash_table_add(watch->followed_pids, GINT_TO_POINTER(pid));
		recording = recording_create(path, options->output && first_use ? NAME_AS_GIVEN : NAME_UNUSED,
					     &failure);
	}
	if (recording) {
		g_ptr_array_add(watch->sessions, session_follow(&watch->workshop, newborn, recording));
		return;
	}
	if (failure && !error_is(failure, ERROR_TARGET_CHANGED))
		g_ptr_array_add(watch->followed, followed_child_new(pid, NULL, NULL, failure));
	target_free(newborn->target);
	heap_free(newborn->heap);
}

static bool program_is_running(const struct watch *watch)
{
	return watch->launched && watch->launched_status < 0;
}

static void signal_job(const struct watch *watch, int signal)
{
	// It may have moved to another group.
	kill(getpgid(watch->launched) == watch->launched ? -watch->launched : watch->launched, signal);
}

/** Under `run`, memspy stands in for the program: what is sent to it alone is passed on. */
static void relay(struct watch *watch, int signal, int64_t now_us)
{
	siginfo_t info;
	if (signals_take(signal, &info)) {
		if (!program_is_running(watch))
			watch->leaving |= signal != SIGUSR2;
		else if (info.si_code == SI_KERNEL && watch->has_own_group)
			signal_job(watch, signal);
		else if (info.si_code != SI_KERNEL || signal == SIGHUP)
			watch->relay_at_us[signal] = now_us + RELAY_DELAY_US;
		watch->closes_dashboard |= signal != SIGUSR2;
	}
	if (!watch->relay_at_us[signal] || now_us < watch->relay_at_us[signal])
		return;
	watch->relay_at_us[signal] = 0;
	if (program_is_running(watch) && now_us - watch->first->signalled_us[signal] > SAME_SIGNAL_US)
		kill(watch->launched, signal);
}

static void handle_signals(struct watch *watch, int64_t now_us)
{
	if (signals_take(SIGCHLD, NULL))
		targets_poll();
	if (watch->launched && target_state(watch->first->target) == TARGET_ENDED)
		watch->launched_status = target_exit_status(watch->first->target);
	for (size_t i = 0; i < G_N_ELEMENTS(leaving_signals); i++)
		relay(watch, leaving_signals[i], now_us);
	if (signals_take(SIGUSR1, NULL))
		for (guint i = 0; i < watch->sessions->len; i++)
			((struct session *)watch->sessions->pdata[i])->snapshot_wanted = true;
	if (signals_take(SIGTSTP, NULL)) {
		watch->suspending = program_is_running(watch) && !watch->has_own_group;
		if (!watch->suspending)
			say("not suspending, which would stop the target at its next signal; Ctrl-C detaches");
	}
	// The shell sees only memspy, so that stops once the program has.
	if (watch->suspending && (watch->first->over || target_is_job_stopped(watch->first->target))) {
		watch->suspending = false;
		signals_suspend();
	}
	watch->leaving |= (watch->deadline_us && now_us >= watch->deadline_us) || watch->workshop.stopped_pid;
}

static void obey_dashboard(struct watch *watch)
{
	struct session *first = watch->first;
	uint32_t focus = 0;
	unsigned orders = dashboard_take_orders(watch->dashboard, &focus);
	first->screen_is_ready = dashboard_is_ready(watch->dashboard);
	first->snapshot_wanted |= (orders & ORDER_SNAPSHOT) != 0;
	first->scan_wanted |= (orders & ORDER_SCAN) != 0;
	if (orders & ORDER_FOCUS) {
		first->inspection.focus = focus;
		first->inspection.next_ms = first->screen.next_ms = 0;
	}
	if ((orders & (ORDER_TERMINATE | ORDER_KILL)) && program_is_running(watch)) {
		signal_job(watch, orders & ORDER_KILL ? SIGKILL : SIGTERM);
		if (target_is_job_stopped(first->target))
			signal_job(watch, SIGCONT);
	}
	watch->closes_dashboard |= (orders & (ORDER_TERMINATE | ORDER_KILL)) != 0;
	watch->abandons_program |= (orders & ORDER_LEAVE) != 0;
	watch->leaving |= watch->abandons_program;
}

static bool is_near_limit(const struct workshop *workshop, uint64_t percent)
{
	return own_memory_bytes() > workshop->memory_limit_bytes / 100 * percent;
}

static void mind_memory(struct watch *watch)
{
	struct workshop *workshop = &watch->workshop;
	if (watch->leaving || !is_near_limit(workshop, RECLAIM_AT_PERCENT))
		return;
	workshop->reclaims++;
	int64_t freed_bytes = 0;
	for (guint i = 0; i < watch->sessions->len; i++) {
		struct session *session = watch->sessions->pdata[i];
		freed_bytes += (int64_t)heap_stack_bytes(session->heap);
		outlets_reclaim(session);
		freed_bytes -= (int64_t)heap_stack_bytes(session->heap);
	}
	watch->has_freed_much =
		freed_bytes >= (int64_t)(workshop->memory_limit_bytes / 100 * WORTHWHILE_PERCENT);
	watch->is_reclaiming = true;
}

/** The snapshots that a reclaim writes take memory until they are on disk, and the dashboard has a copy to
 * drop. */
static void check_reclaim(struct watch *watch)
{
	for (guint i = 0; i < watch->sessions->len; i++) {
		if (outlets_are_busy(watch->sessions->pdata[i]) &&
		    !is_near_limit(&watch->workshop, WAIT_UP_TO_PERCENT))
			return;
	}
	watch->is_reclaiming = false;
	malloc_trim(0);
	// The stacks may have grown back meanwhile, which only another reclaim can tell.
	if (watch->has_freed_much)
		return;
	for (guint i = 0;
	     i < watch->sessions->len && (i > 0 || is_near_limit(&watch->workshop, GIVE_UP_AT_PERCENT)); i++) {
		watch->leaving = true;
		if (!((const struct session *)watch->sessions->pdata[i])->over)
			session_end(watch->sessions->pdata[i],
				    g_error_new(MEMSPY_ERROR, ERROR_FAILED,
						"memspy has reached its memory limit of %s, so it has saved "
						"and detached; "
						"--sample needs less, and --memory-limit allows more",
						word_bytes(watch->workshop.memory_limit_bytes).text));
	}
}

static void announce(struct watch *watch)
{
	const struct session *first = watch->first;
	if (watch->announced || watch->launched || watch->dashboard || !first->measured || first->over)
		return;
	watch->announced = true;
	say("attached to %s (%d), recording to %s; Ctrl-C detaches", session_name(first),
	    target_pid(first->target), first->path);
}

static size_t step_sessions(struct watch *watch)
{
	size_t most_events = 0;
	for (guint i = watch->sessions->len; i-- > 0;) {
		struct session *session = watch->sessions->pdata[i];
		if (!session->over && watch->leaving)
			session_end(session, NULL);
		if (!session->over) {
			size_t count = session_step(session);
			most_events = MAX(most_events, count);
		}
		if (!session->over)
			continue;
		g_ptr_array_remove_index_fast(watch->sessions, i);
		if (session != watch->first) {
			g_ptr_array_add(watch->followed,
					followed_child_new(target_pid(session->target), session->path,
							   session->record.file, session->failure));
			watch->workshop.stillborn_children += !session->record.file && !session->failure &&
							      target_state(session->target) == TARGET_ENDED;
			session_free(session);
		}
	}
	for (struct newborn *newborn; (newborn = g_queue_pop_head(&watch->workshop.newborns));
	     g_free(newborn)) {
		welcome(watch, newborn);
		most_events = EVENT_BATCH;
	}
	return most_events;
}

/** An exec or an exit that came to light during a step has no signal left to announce it. */
static bool any_needs_attention(const struct watch *watch)
{
	for (guint i = 0; i < watch->sessions->len; i++)
		if (target_state(((const struct session *)watch->sessions->pdata[i])->target) != TARGET_ALIVE)
			return true;
	return false;
}

static void run_loop(struct watch *watch)
{
	int64_t sleep_us = SHORTEST_SLEEP_US, alert_until_us = 0;
	struct vigil vigil;
	while (watch->sessions->len) {
		vigil_begin(&vigil);
		for (guint i = 0; i < watch->sessions->len; i++) {
			const struct session *session = watch->sessions->pdata[i];
			if (session->probes)
				vigil_add(&vigil, probes_doorbell(session->probes));
		}
		unsigned long turnover = watch->workshop.turnover;
		int64_t now_us = g_get_monotonic_time();
		handle_signals(watch, now_us);
		targets_mind_timeouts(now_us);
		if (watch->dashboard)
			obey_dashboard(watch);
		if (now_us >= watch->next_memory_check_us) {
			(watch->is_reclaiming ? check_reclaim : mind_memory)(watch);
			watch->next_memory_check_us =
				now_us + (sleep_us < LONGEST_SLEEP_US ? MEMORY_CHECK_US : G_USEC_PER_SEC);
		}
		size_t events = step_sessions(watch);
		if (events >= EVENT_BATCH / 2)
			watch->next_memory_check_us =
				MIN(watch->next_memory_check_us, now_us + MEMORY_CHECK_US);
		announce(watch);
		if (now_us >= watch->next_naming_us &&
		    writer_prepare_names(watch->workshop.writer, watch->workshop.catalog))
			watch->next_naming_us = now_us + NAMING_PERIOD_US;
		// Coming back for a few events at a time would keep taking the ring's lines from the target.
		if (events >= EVENT_BATCH / 2 || turnover != watch->workshop.turnover ||
		    any_needs_attention(watch) || !watch->sessions->len)
			continue;
		vigil_spin(&vigil, alert_until_us);
		sleep_us = events ? SHORTEST_SLEEP_US : MIN(2 * sleep_us, LONGEST_SLEEP_US);
		int64_t limit_us = MIN(sleep_us, watch->workshop.options->interval_ms * 1000);
		vigil_sleep(&vigil,
			    watch->deadline_us ? CLAMP(watch->deadline_us - now_us, 0, limit_us) : limit_us);
		if (watch->has_spare_processor && vigil_is_over(&vigil))
			alert_until_us = g_get_monotonic_time() + ALERT_US;
	}
}

static void wake_up(void)
{
	kill(getpid(), SIGCHLD);
}

static void open_dashboard(struct watch *watch)
{
	watch->dashboard =
		dashboard_open(&(struct dashboard_setup){ watch->console, watch->first->path, wake_up });
	say_to(dashboard_say, watch->dashboard);
	outlets_open_screen(watch->first, dashboard_feed, watch->dashboard);
}

/** The last state of a process that has ended stays on screen until the user has seen enough. */
static void close_dashboard(struct watch *watch)
{
	bool has_ended = target_state(watch->first->target) == TARGET_ENDED && watch->first->measured &&
			 watch->first->has_run;
	watch->deadline_us = 0;
	const struct workshop *workshop = &watch->workshop;
	if (has_ended && options_have_budget(workshop->options))
		dashboard_conclude(
			watch->dashboard,
			workshop->unjudged ? "NO VERDICT on a budget; leaving shows why."
			: workshop->over_budget
				? "FAIL: a process is over its budget; leaving shows which, and the sites."
				: "Every process has kept within its budgets.");
	for (struct vigil vigil; has_ended && !watch->leaving && !watch->closes_dashboard;) {
		vigil_begin(&vigil);
		handle_signals(watch, g_get_monotonic_time());
		obey_dashboard(watch);
		vigil_sleep(&vigil, watch->leaving ? 0 : G_USEC_PER_SEC);
	}
	writer_flush(watch->workshop.writer);
	dashboard_close(watch->dashboard);
	console_hand_over(watch->console, !watch->abandons_program && program_is_running(watch) &&
						  !watch->workshop.stopped_pid);
	say_to(NULL, NULL);
	dashboard_free(g_steal_pointer(&watch->dashboard));
}

static void become_gdb(pid_t pid, pid_t tid, GError **error)
{
	g_autofree char *gdb = tripwire_gdb_command(pid, tid),
			*command = g_strdup_printf("exec %s -q -ex backtrace", gdb);
	static const int inherited[] = { SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU };
	for (size_t i = 0; i < G_N_ELEMENTS(inherited); i++)
		signal(inherited[i], SIG_DFL);
	execl("/bin/sh", "sh", "-c", command, NULL);
	fail_with_errno(error, "cannot run gdb");
}

/** After a detach under `run`, memspy stays to give the program's exit status. */
static void wait_for_program(struct watch *watch)
{
	watch->deadline_us = 0;
	for (struct vigil vigil;;) {
		vigil_begin(&vigil);
		handle_signals(watch, g_get_monotonic_time());
		if (!program_is_running(watch))
			return;
		vigil_sleep(&vigil, LONGEST_SLEEP_US);
	}
}

/** The program's standard input and output are its own: a pipe must close when it closes it. */
static void release_streams(void)
{
	g_auto(descriptor) null = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (null < 0)
		return;
	dup2(null, STDIN_FILENO);
	dup2(null, STDOUT_FILENO);
}

static bool start(struct watch *watch, GError **error)
{
	const struct options *options = watch->workshop.options;
	bool runs = options->command == COMMAND_RUN;
	struct launch launch = { .pid = options->pid };
	bool shows_dashboard = !options->batch && dashboard_is_possible();
	if (!outlets_check_metrics(options, error) ||
	    (runs && shows_dashboard && !(watch->console = console_new(error))))
		return false;
	struct launch_setting setting = { -1, -1, options->stop.is_set };
	if (watch->console)
		setting.terminal = console_terminal(watch->console, &setting.master);
	watch->has_own_group = watch->console || setting.own_session;
	if (runs ? !launch_prepare(options->operands, setting, &launch, error)
		 : !target_check(options->pid, error))
		return false;
	if (watch->console)
		console_start(watch->console);
	signals_install();
	raise_file_limit();
	struct recording *recording = create_first_recording(options, launch.pid, error);
	if (!recording) {
		if (runs)
			launch_cancel(&launch);
		return false;
	}
	struct target *target = runs ? launch_start(&launch, error) : target_seize(options->pid, error);
	if (!target) {
		recording_free(recording);
		return false;
	}
	watch->first = session_new(&watch->workshop, target, recording);
	watch->first->is_first = true;
	watch->launched = runs ? launch.pid : 0;
	g_ptr_array_add(watch->sessions, watch->first);
	if (options->metrics)
		outlets_open_metrics(watch->first);
	if (shows_dashboard)
		open_dashboard(watch);
	if (runs) {
		if (!options->gdb)
			release_streams();
		watch->first->is_ours = true;
		targets_await_exit(launch.pid, &watch->launched_status);
	} else if (target_state(target) == TARGET_ALIVE) {
		session_attach(watch->first);
		announce(watch);
	} else {
		watch->first->has_run = true;
	}
	if (options->duration_ms)
		watch->deadline_us = g_get_monotonic_time() + options->duration_ms * 1000;
	return true;
}

int watch_command(const struct options *options, GError **error)
{
	cpu_set_t processors;
	g_autofree char *id = g_uuid_string_random();
	struct watch watch = {
		.workshop = { .options = options,
			      .id = id,
			      .catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, options->debug_files),
			      .writer = writer_new(),
			      .symbolizer = symbolizer_new(),
			      .found_pool_functions = g_hash_table_new(NULL, NULL),
			      .verdicts = g_string_new(NULL),
			      .memory_limit_bytes = options->memory_limit_bytes ? options->memory_limit_bytes
										: default_memory_limit() },
		.sessions = g_ptr_array_new(),
		.followed = g_ptr_array_new_with_free_func(followed_child_free),
		.followed_pids = g_hash_table_new(NULL, NULL),
		.launched_status = -1,
		.has_spare_processor =
			sched_getaffinity(0, sizeof processors, &processors) == 0 && CPU_COUNT(&processors) > 1,
	};
	watch.workshop.surveys = surveys_new(watch.workshop.catalog, allocators_survey);
	int status = EXIT_MEMSPY_FAILED;
	if (start(&watch, error)) {
		run_loop(&watch);
		if (watch.dashboard)
			close_dashboard(&watch);
		status = closing_report(watch.first, watch.followed);
		if (watch.abandons_program && program_is_running(&watch))
			say("%s (%d) goes on running; it can write to this terminal, but gets no input",
			    session_name(watch.first), watch.launched);
		else if (!watch.workshop.stopped_pid)
			wait_for_program(&watch);
		if (status != EXIT_MEMSPY_FAILED && watch.launched_status > 0)
			status = watch.launched_status;
	}
	console_free(watch.console);
	if (options->gdb && watch.workshop.stopped_pid) {
		become_gdb(watch.workshop.stopped_pid, watch.workshop.stopped_tid, error);
		status = EXIT_MEMSPY_FAILED;
	}
	if (watch.workshop.census_taker)
		helper_finish(watch.workshop.census_taker);
	symbolizer_free(watch.workshop.symbolizer);
	g_hash_table_destroy(watch.workshop.found_pool_functions);
	g_string_free(watch.workshop.verdicts, TRUE);
	targets_await_exit(0, NULL);
	session_free(watch.first);
	writer_free(watch.workshop.writer);
	surveys_free(watch.workshop.surveys);
	catalog_free(watch.workshop.catalog);
	g_ptr_array_unref(watch.sessions);
	g_ptr_array_unref(watch.followed);
	g_hash_table_destroy(watch.followed_pids);
	return status;
}
