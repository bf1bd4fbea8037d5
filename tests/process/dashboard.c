/* The dashboard, driven by keys and read from the screen of a real tmux. */
#include "support/terminal.h"

#include <sys/ptrace.h>

static void tour(const char *path, const char *arena, const char *operation)
{
	struct process *puppet = attach_to_puppet(path, "");
	puppet_do(puppet, "leak 1000 3072");
	puppet_do(puppet, "leak-others 10 1024");
	puppet_do(puppet, "churn 1 100000000");
	await_screen("2.9 MiB       1,000  leak_blocks");
	await_screen("lost 0");
	press("2", "3 sites by live bytes");
	press("'>'", "by bytes allocated in all");
	press("'<' / o t h e r Enter", "1 site matching other");
	press("Enter", "SIZE UP TO");
	await_screen("puppet.c:");
	press("Escape", "1 site matching");
	press("Escape", "3 sites by");
	press("t", "2.9 MiB  99.7%");
	press("t", "FUNCTION, AND WHAT IT CALLS");
	press("3", "GROWTH/MIN");
	press("m", "since the mark");
	press("4", "COMMITTED");
	await_screen(arena);
	await_screen("# live");
	press("5", operation);
	press("6", "RESIDENT       SIZE");
	press("'?'", "go to a view");
	await_screen("an attached process goes on running");
	press("Escape", "RESIDENT       SIZE");
	press("p", "PAUSED");
	press("p s", "1 Overview");
	await(process_finish(MEMSPY("report", RECORDING)) == 0);
	press("q", "restored, status 0");
	puppet_assert_unharmed(puppet);
}

TEST(every_view_of_glibc)
{
	tour(puppet_path(), "glibc 0", "dalloc");
}

TEST(every_view_of_jemalloc)
{
	tour(jemalloc_puppet_path(), "jemalloc 0", "purge_forced");
}

TEST(a_slow_leak_outranks_a_steady_cache)
{
	struct process *puppet = attach_to_puppet(puppet_of(state), "");
	puppet_do(puppet, "leak-others 100 100000");
	await_screen("leak_others");
	press("3 m", "since the mark");
	const char *shown = NULL;
	await((puppet_do(puppet, "leak 1 100"), shown = screen_text(),
	       strstr(shown, "leak_blocks") && strstr(shown, "leak_blocks") < strstr(shown, "leak_others")));
}

TEST(the_header_has_every_figure_whatever_the_name)
{
	struct process *puppet = puppet_start(puppet_of(state));
	puppet_do(puppet, "rename \1\2\3\4\5\6\1\2\3\4\5\6\1\2\3");
	open_terminal(text_of("\"$MEMSPY\" attach -o " RECORDING " --probes=jump %d", puppet->pid));
	await_screen("live blocks");
	puppet_do(puppet, "busy 1 10000");
	await_match(text_of("\\A\\\\x01.* %d  %s  jump  [1-9][0-9.]*[kM]? ev/s  overhead ~\\d+%%  lost 0",
			    puppet->pid, allocator_of(state)));
}

TEST(the_header_counts_lost_events)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	pid_t spy = process_tracer(puppet->pid);
	kill(spy, SIGSTOP);
	await(process_state(spy) == 'T');
	puppet_do(puppet, "churn 1000000 8");
	kill(spy, SIGCONT);
	await_match("(?i)  lost [1-9]");
}

TEST(a_pause_holds_the_display_and_not_the_recording)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	press("p", "PAUSED");
	puppet_do(puppet, "leak 7 1024");
	press("s", "PAUSED");
	await(strstr(SHELL_OUTPUT("\"$MEMSPY\" report --list " RECORDING " || true"), "signal"));
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "calls"), 7);
	assert_lacks(press("2", "sites by"), "leak_blocks");
	press("p", "leak_blocks");
}

TEST(progress_shows_for_as_long_as_the_work_lasts)
{
	struct process *puppet = puppet_start(puppet_path());
	FINISH(START("mkfifo", "go"), 0);
	open_terminal(text_of("LD_PRELOAD=%s SABOTAGE_PAUSES=%d \"$MEMSPY\" attach -o " RECORDING
			      " %d <>go 2>errors",
			      saboteur_path(), PTRACE_INTERRUPT, puppet->pid));
	await(strstr(file_text("errors"), "paused"));
	// While it is held up, losing its terminal does not end it.
	kill_afterwards(process_tracer(puppet->pid));
	await_screen("Reading the symbols of /");
	press("'?'", "go to a view");
	await_match("BUSY \\d+ s");
	await_screen("Reading the symbols of ");
	FINISH(SHELL("echo >go"), 0);
	press("1", "live blocks");
	await_screen("q leave");
	await(!strstr(screen_text(), "BUSY"));
}

TEST(what_is_typed_in_output_shows_in_the_other_views)
{
	open_terminal(text_of("\"$MEMSPY\" run -o " RECORDING " %s", puppet_of(state)));
	await_screen("live blocks");
	press("7", "ready");
	press("i 'leak 5 1024' Enter", "done 0");
	press("Escape", "i type");
	press("1", "5.0 KiB           5  leak_blocks");
	press("q k", "restored, status 137");
}

TEST(redirected_streams_are_left_alone)
{
	file_write("in", "from a file\n");
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c 'cat; echo to the terminal >&2' <in >out");
	await_screen("EXITED 0");
	assert_lacks(press("7", "to the terminal"), "from a file");
	press("q", "restored, status 0");
	assert_string_equal(file_text("out"), "from a file\n");
}

TEST(a_click_opens_a_tab_and_a_key_scans_for_leaks)
{
	struct process *leaker = puppet_ready(START(build("fixtures/leaker.c", PUPPET_BUILD), "wait"));
	open_terminal(text_of("\"$MEMSPY\" attach -o " RECORDING " %d", leaker->pid));
	await_screen("live blocks");
	process_send(leaker, "");
	process_expect(leaker, "done");
	press("L", "832 B in 13 blocks are leaked");
	use_mouse(MOUSE_CLICK, 14, 2);
	await_screen("sites by");
}

TEST(a_busy_process_is_served_while_a_scan_is_judged)
{
	struct process *weaver =
		puppet_ready(START(build("fixtures/weaver.c", PUPPET_BUILD), "300000", "wait"));
	open_terminal(text_of("\"$MEMSPY\" attach -o " RECORDING " %d", weaver->pid));
	await_screen("live blocks");
	process_send(weaver, "");
	process_expect(weaver, "done");
	press("L", "in 300,000 blocks are leaked");
	press("q", "0 events lost");
	FINISH(weaver, 0);
}

TEST(the_program_has_a_terminal_of_its_own)
{
	file_write(
		"program",
		"trap 'echo interrupted' INT; echo asking >/dev/tty; read word </dev/tty; echo \"got $word\"\n"
		"sh -c 'echo waiting; exec sleep 1000'; kill -SEGV $$\n");
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh program");
	await_screen("7 Output");
	press("7", "asking");
	press("i secret Enter", "waiting");
	await_screen("got secret");
	press("C-c", "EXITED 139");
	await_screen("interrupted");
	press("q", "restored, status 139");
	assert_contains(FINISH(SHELL(TMUX "capture-pane -p -S -100"), 0)->out->str, "got secret");
}

TEST(what_the_program_leaves_behind_is_not_hung_up_on)
{
	FINISH(START("mkfifo", "go"), 0);
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c '(read line <go; echo outlived) &'");
	await_screen("EXITED 0");
	press("q", "restored, status 0");
	FINISH(SHELL("echo >go"), 0);
	await_screen("outlived");
}

TEST(leaving_asks_and_can_leave_it_running)
{
	FINISH(START("mkfifo", "go"), 0);
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c 'read line <go; echo went on'");
	await_screen("live blocks");
	press("q", "leave it running");
	press("l", "restored, status 0");
	FINISH(SHELL("echo >go"), 0);
	await_screen("went on");
}

TEST(ending_it_ends_its_children)
{
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c 'sleep 1000 & echo $! >child; wait'");
	await_screen("live blocks");
	await(*file_text("child"));
	press("q e", "restored, status 143");
	await(!*file_text(text_of("/proc/%ld/cmdline", strtol(file_text("child"), NULL, 10))));
}

TEST(a_childs_verdict_is_on_the_screen)
{
	open_terminal(text_of("\"$MEMSPY\" run -o " RECORDING " --max-leak 0 sh -c '%s; true'",
			      build("fixtures/leaker.c", PUPPET_BUILD)));
	await_screen("FAIL: a process is over");
	press("q", "restored, status 23");
}

TEST(the_dashboard_lives_through_reclaims)
{
	require_plain_build();
	open_terminal(text_of("\"$MEMSPY\" run -o " RECORDING " --memory-limit=250M %s 3000000",
			      build("fixtures/brancher.c", PUPPET_BUILD)));
	await_screen("EXITED 0");
	await_screen("keep_one");
	press("q", "restored, status 0");
	assert_true(number_at(REPORT("--top=1", RECORDING), "capture.reclaims") > 1);
}

TEST(view_steps_through_a_recording)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 3 1024");
	memspy_snapshot(spy, 1);
	puppet_do(spy, "leak 4 1024");
	FINISH(spy, 0);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("snapshot 1 of 0-1");
	await_screen("7.0 KiB           7  leak_blocks");
	press("[", "snapshot 0 of 0-1");
	await_screen("3.0 KiB           3  leak_blocks");
	press("q", "restored, status 0");
}

TEST(a_buffer_that_fills_and_empties_does_not_outrank_a_leak)
{
	// A recording has the history that the view needs, whatever the machine's pace.
	struct process *spy = RUN_PUPPET("--interval=250ms", puppet_path());
	for (int step = 0; step < 6; step++) {
		puppet_do(spy, step % 2 ? "leak-others 1 1000000" : "release %d", step > 0);
		if (step % 2 == 0)
			puppet_do(spy, "leak 1 1000");
		// The second has surely been begun since.
		int count = count_snapshots() + 2;
		await(count_snapshots() >= count);
	}
	FINISH(spy, 0);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("TOP SITES");
	press("3", "GROWTH/MIN");
	await_match("(?s)leak_blocks.*leak_others");
}

TEST(a_stopped_program_is_shown_so_and_can_be_ended)
{
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c 'kill -STOP $$'");
	await_screen("STOPPED");
	press("q e", "restored, status 143");
}

TEST(the_output_follows_edits_within_a_line)
{
	file_write("program",
		   "printf '12345\\b\\b\\033[1@X\\nb\\346\\274\\242\\bc\\n100%%\\rdone\\033[K\\n'\n");
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh program");
	await_screen("EXITED 0");
	press("7", "123X45");
	await_match("^bc\ndone$");
	press("6 / z z Enter", "Lines matching zz");
}

TEST(a_password_stays_hidden_once_the_dashboard_has_closed)
{
	file_write("program", "read line <go; stty -echo; echo asking; read word; echo \"length ${#word}\"\n");
	FINISH(START("mkfifo", "go"), 0);
	open_terminal("\"$MEMSPY\" run --duration 1s -o " RECORDING " sh program");
	await_screen("Detached");
	FINISH(SHELL("echo >go"), 0);
	await_screen("asking");
	press("hunter2 Enter", "length 7");
	assert_lacks(await_screen("restored, status 0"), "hunter2");
}

TEST(any_fatal_signal_restores_the_terminal)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	kill(process_tracer(puppet->pid), SIGALRM);
	await_screen("restored, status 142");
}

TEST(a_folder_that_cannot_keep_the_output_is_named)
{
	open_terminal("TMPDIR=/nowhere \"$MEMSPY\" run true");
	assert_contains(await_screen("status 125"), "program's output");
}

TEST(figures_that_stop_coming_are_marked)
{
	struct process *puppet = puppet_start(puppet_path());
	FINISH(START("mkfifo", "go"), 0);
	// memspy first makes this request when the target gets a signal.
	open_terminal(text_of("LD_PRELOAD=%s SABOTAGE_PAUSES=%d \"$MEMSPY\" attach -o " RECORDING
			      " %d <>go 2>errors",
			      saboteur_path(), PTRACE_GETSIGINFO, puppet->pid));
	await_screen("live blocks");
	kill_afterwards(process_tracer(puppet->pid));
	assert_lacks(file_text("errors"), "paused");
	kill(puppet->pid, SIGWINCH);
	await_match("BUSY \\d+ s");
	FINISH(SHELL("echo >go"), 0);
	await(!strstr(screen_text(), "BUSY"));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(every_view_of_glibc),
		CASE(every_view_of_jemalloc),
		CASES_FOR_BOTH_ALLOCATORS(a_slow_leak_outranks_a_steady_cache),
		CASES_FOR_BOTH_ALLOCATORS(the_header_has_every_figure_whatever_the_name),
		CASE(a_pause_holds_the_display_and_not_the_recording),
		CASE(progress_shows_for_as_long_as_the_work_lasts),
		CASES_FOR_BOTH_ALLOCATORS(what_is_typed_in_output_shows_in_the_other_views),
		CASE(redirected_streams_are_left_alone),
		CASE(a_click_opens_a_tab_and_a_key_scans_for_leaks),
		CASE(a_busy_process_is_served_while_a_scan_is_judged),
		CASE(the_program_has_a_terminal_of_its_own),
		CASE(what_the_program_leaves_behind_is_not_hung_up_on),
		CASE(leaving_asks_and_can_leave_it_running),
		CASE(ending_it_ends_its_children),
		CASE(a_childs_verdict_is_on_the_screen),
		CASE(the_dashboard_lives_through_reclaims),
		CASE(view_steps_through_a_recording),
		CASE(the_header_counts_lost_events),
		CASE(a_buffer_that_fills_and_empties_does_not_outrank_a_leak),
		CASE(a_stopped_program_is_shown_so_and_can_be_ended),
		CASE(the_output_follows_edits_within_a_line),
		CASE(a_password_stays_hidden_once_the_dashboard_has_closed),
		CASE(any_fatal_signal_restores_the_terminal),
		CASE(a_folder_that_cannot_keep_the_output_is_named),
		CASE(figures_that_stop_coming_are_marked),
	};
	return RUN_CASES(cases);
}
