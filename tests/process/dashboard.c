/* The dashboard, driven by keys and read from the screen of a real tmux. */
#include "support/support.h"

#define TMUX "tmux -f /dev/null -u -S tmux.sock "
#define JEMALLOC_PUPPET build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--no-as-needed -ljemalloc")

/** Runs @command on an 80x24 terminal, and then says how it ended and whether the terminal is as it was. */
static void open_terminal(const char *command)
{
	file_write("script",
		   text_of("export LANG=C.UTF-8; unset LC_ALL; before=$(stty -g)\n%s\nstatus=$?\n"
			   "[ \"$(stty -g)\" = \"$before\" ] && echo \"restored, status $status\"\nexec cat\n",
			   command));
	START("tmux", "-D", "-f", "/dev/null", "-u", "-S", "tmux.sock");
	await(process_finish(SHELL(TMUX "-N new-session -d -x 80 -y 24 sh script")) == 0);
}

static const char *screen(void)
{
	return FINISH(SHELL(TMUX "capture-pane -p"), 0)->out->str;
}

static const char *await_screen(const char *text)
{
	const char *shown = "";
	for (int64_t until = deadline(); !strstr(shown, text) && g_get_monotonic_time() < until;
	     g_usleep(10000))
		shown = screen();
	assert_contains(shown, text);
	return shown;
}

static const char *press(const char *keys, const char *expected)
{
	FINISH(SHELL(TMUX "send-keys %s", keys), 0);
	return await_screen(expected);
}

static struct process *attach_to_puppet(const char *path, const char *environment)
{
	struct process *puppet = puppet_start(path);
	open_terminal(text_of("%s \"$MEMSPY\" attach -o " RECORDING " %s %d", environment, probes_option(),
			      puppet->pid));
	await_screen("live blocks");
	return puppet;
}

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
	tour(JEMALLOC_PUPPET, "jemalloc 0", "purge_forced");
}

TEST(a_slow_leak_outranks_a_steady_cache)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	puppet_do(puppet, "leak-others 100 100000");
	await_screen("leak_others");
	press("3 m", "since the mark");
	const char *shown = NULL;
	await((puppet_do(puppet, "leak 1 100"), shown = screen(),
	       strstr(shown, "leak_blocks") && strstr(shown, "leak_blocks") < strstr(shown, "leak_others")));
}

TEST(it_survives_any_size_and_any_name_in_ascii)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "LANG=C NO_COLOR=1");
	puppet_do(puppet, "threads 1 100 \033[2J\xe6\xbc\xa2");
	press("6", "\\x1b[2J");
	static const int sizes[][2] = { { 1, 1 }, { 7, 3 }, { 40, 10 }, { 250, 70 } };
	for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
		FINISH(SHELL(TMUX "resize-window -x %d -y %d \\; send-keys 1 2 3 4 5 6", sizes[i][0],
			     sizes[i][1]),
		       0);
	assert_true(g_str_is_ascii(press("1", "other anonymous memory")));
	assert_false(
		g_regex_match_simple("\\[3[0-8]", FINISH(SHELL(TMUX "capture-pane -e -p"), 0)->out->str, 0, 0));
	press("q", "restored, status 0");
}

TEST(a_click_opens_a_tab_and_a_key_scans_for_leaks)
{
	struct process *leaker = puppet_ready(START(build("fixtures/leaker.c", PUPPET_BUILD), "wait"));
	open_terminal(text_of("\"$MEMSPY\" attach -o " RECORDING " %d", leaker->pid));
	await_screen("live blocks");
	process_send(leaker, "");
	process_expect(leaker, "done");
	press("L", "832 B in 13 blocks are leaked");
	press("-l \"$(printf '\\033[<0;14;2M\\033[<0;14;2m')\"", "sites by");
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

TEST(a_stuck_terminal_does_not_stall_the_target)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	pid_t server = (pid_t)strtol(FINISH(SHELL(TMUX "display -p '#{pid}'"), 0)->out->str, NULL, 10);
	FINISH(SHELL("/usr/bin/python3 -c 'import os, sys, termios; termios.tcflow(os.open(sys.argv[1], "
		     "os.O_RDWR | os.O_NOCTTY), termios.TCOOFF)' $(" TMUX "display -p '#{pane_tty}')"),
	       0);
	FINISH(SHELL(TMUX "send-keys 2 3 4"), 0);
	puppet_do(puppet, "churn 3000000 10");
	kill(server, SIGKILL);
	await(strtol(process_status_field(puppet->pid, "TracerPid"), NULL, 10) == 0);
	await(process_finish(MEMSPY("report", RECORDING)) == 0);
	assert_int_equal(total_in(REPORT(RECORDING), "churn_blocks", "calls"), 3000000);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(every_view_of_glibc),
		CASE(every_view_of_jemalloc),
		CASE(a_slow_leak_outranks_a_steady_cache),
		CASE(it_survives_any_size_and_any_name_in_ascii),
		CASE(a_click_opens_a_tab_and_a_key_scans_for_leaks),
		CASE(the_program_has_a_terminal_of_its_own),
		CASE(what_the_program_leaves_behind_is_not_hung_up_on),
		CASE(leaving_asks_and_can_leave_it_running),
		CASE(ending_it_ends_its_children),
		CASE(a_childs_verdict_is_on_the_screen),
		CASE(the_dashboard_lives_through_reclaims),
		CASE(view_steps_through_a_recording),
		CASE(a_stuck_terminal_does_not_stall_the_target),
	};
	return RUN_CASES(cases);
}
