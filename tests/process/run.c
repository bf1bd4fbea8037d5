/* `memspy run`: the program behaves as it would on its own. */
#include "support/support.h"

#include <glib/gstdio.h>
#include <sys/wait.h>

TEST(streams_status_and_environment_are_the_programs)
{
	const char *script = "cat; echo oops >&2; env; ls /proc/self/fd; ulimit -a; grep -E 'Sig(Blk|Ign)' "
			     "/proc/self/status; exit 7";
	struct process *alone = START("sh", "-c", script), *traced = MEMSPY_RUN("sh", "-c", script);
	process_send(alone, "hello");
	process_send(traced, "hello");
	assert_string_equal(FINISH(traced, 7)->out->str, FINISH(alone, 7)->out->str);
	assert_true(g_str_has_prefix(traced->err->str, "oops\nmemspy: sh ("));
	assert_int_equal(number_at(REPORT(RECORDING), "process.exit_status"), 7);
}

TEST(the_summary_fits_one_screen)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	for (int depth = 1; depth < 30; depth++)
		puppet_do(spy, "descend %d %d", depth, depth * 100);
	const char *summary = FINISH(spy, 0)->err->str;
	assert_in_range(count_lines(summary), 8, 23);
	g_auto(GStrv) lines = g_strsplit(summary, "\n", -1);
	for (char **line = lines; *line; line++)
		assert_in_range(strlen(*line), 0, 80);
	assert_contains(summary, "58 allocations, 0 events lost");
	assert_contains(summary, "Probed glibc in libc.so.6");
	assert_contains(summary, "5.7 KiB           2  leak_blocks puppet.c:");
}

TEST(the_default_name_is_private_and_replaces_nothing)
{
	struct process *puppet = puppet_start(puppet_path());
	const char *first = text_of("puppet.%d.memspy", puppet->pid);
	file_write(first, "older");
	FINISH(MEMSPY("attach", "--duration", "1ms", text_of("%d", puppet->pid)), 0);
	assert_string_equal(file_text(first), "older");
	GStatBuf status;
	assert_int_equal(g_stat(text_of("puppet.%d.2.memspy", puppet->pid), &status), 0);
	assert_int_equal(status.st_mode & 0777, 0600);

	puppet_do(puppet, "rename ../-a b");
	FINISH(MEMSPY("attach", "--duration", "1ms", text_of("%d", puppet->pid)), 0);
	assert_string_equal(string_at(REPORT(text_of("_._-a_b.%d.memspy", puppet->pid)), "process.name"),
			    "../-a b");
}

TEST(a_crash_still_gets_its_last_snapshot)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 5 10");
	process_send(spy, "crash");
	FINISH(spy, 128 + SIGSEGV);
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "live_bytes"), 50);
}

TEST(exec_is_followed_from_any_thread)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 5 10");
	process_send(spy, "exec");
	puppet_do(puppet_ready(spy), "busy 2 100");
	process_send(spy, "exec-in-thread");
	puppet_do(puppet_ready(spy), "leak 3 100");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "process.execs"), 2);
	assert_int_equal(total_in(report, "leak_blocks", "calls"), 8);
	assert_int_equal(number_at(report, "totals.live_bytes"), 300);
}

TEST(a_signal_reaches_the_program_once)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "catch %d", SIGTERM);
	puppet_do(spy, "catch %d", SIGHUP);
	kill(-spy->pid, SIGTERM);
	await(puppet_ask(spy, text_of("signals %d", SIGTERM)) == 1);
	// memspy passes on in order, so by the time that this has arrived a second SIGTERM would have too.
	kill(spy->pid, SIGHUP);
	await(puppet_ask(spy, text_of("signals %d", SIGHUP)) == 1);
	assert_int_equal(puppet_ask(spy, text_of("signals %d", SIGTERM)), 1);
	kill(spy->pid, SIGINT);
	await(process_state(spy->pid) == 'Z');
	FINISH(spy, 128 + SIGINT);
}

TEST(job_control_works)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	pid_t pid = (pid_t)puppet_ask(spy, "pid");
	kill(-spy->pid, SIGTSTP);
	await(process_state(spy->pid) == 'T');
	assert_int_equal(process_state(pid), 't');
	kill(-spy->pid, SIGCONT);
	puppet_do(spy, "leak 1 10");
	FINISH(spy, 0);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 1);
}

TEST(after_the_duration_the_program_runs_on)
{
	struct process *spy = MEMSPY_RUN("--duration", "500ms", puppet_path());
	assert_true(process_await_error(puppet_ready(spy), "Detached"));
	assert_int_equal(puppet_ask(spy, "leftovers"), 0);
	puppet_do(spy, "leak 1 10");
	process_send(spy, "exit 9");
	FINISH(spy, 9);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 0);
}

TEST(the_programs_output_closes_when_it_closes_it)
{
	struct process *pipeline =
		SHELL("\"$MEMSPY\" run -o " RECORDING " '%s' | { cat; echo closed; }", puppet_path());
	process_send(puppet_ready(pipeline), "close-output");
	process_expect(pipeline, "closed");
	FINISH(pipeline, 0);
}

TEST(children_are_let_go_clean_and_counted)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	pid_t child = (pid_t)puppet_ask(spy, "fork");
	assert_string_equal(process_status_field(child, "TracerPid"), "0");
	assert_int_equal(puppet_ask(spy, "leftovers"), 0);
	puppet_do(spy, "leak 9 9");
	assert_int_equal(puppet_ask(spy, "exit 3"), 3 << 8);
	assert_int_equal(puppet_ask(spy, "system exit 4"), 4 << 8);
	assert_contains(FINISH(spy, 0)->err->str, "2 child processes were not traced");
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "calls"), 0);
}

TEST(a_followed_child_starts_with_its_parents_blocks)
{
	struct process *spy = RUN_PUPPET("--follow", puppet_path());
	long parent = puppet_ask(spy, "pid");
	puppet_do(spy, "leak 10 100");
	long child = puppet_ask(spy, "fork");
	puppet_do(spy, "release 4");
	puppet_do(spy, "leak-others 1 7");
	puppet_do(spy, "exit 0");
	puppet_do(spy, "release 1");
	assert_contains(FINISH(spy, 0)->err->str, "1 child process was recorded");
	json_t *report = REPORT(text_of("out.%ld.memspy", child));
	assert_int_equal(number_at(report, "process.forked_from"), parent);
	assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), 600);
	assert_int_equal(number_at(report, "totals.live_bytes"), 607);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.live_bytes"), 900);
}

TEST(follow_goes_through_exec_and_daemonising)
{
	struct process *spy = RUN_PUPPET("--follow", "sh", "-c", text_of("'%s'; exit 5", puppet_path()));
	long started = puppet_ask(spy, "pid");
	puppet_do(spy, "leak 2 50");
	long daemon = puppet_ask(spy, "daemonize");
	kill_afterwards((pid_t)daemon);
	puppet_do(spy, "leak 1 50");
	FINISH(spy, 5);
	assert_int_equal(number_at(REPORT(text_of("out.%ld.memspy", started)), "totals.bytes"), 100);
	assert_int_equal(number_at(REPORT(text_of("out.%ld.memspy", daemon)), "totals.live_bytes"), 150);
}

TEST(a_killed_memspy_leaves_the_program_and_whole_snapshots)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 5 10");
	memspy_snapshot(spy, 1);
	kill(spy->pid, SIGKILL);
	puppet_do(spy, "churn 2000000 10");
	assert_int_equal(number_at(REPORT(RECORDING), "totals.live_bytes"), 50);
}

TEST(a_loader_that_was_once_a_library_is_probed)
{
	const char *script =
		"import ctypes, os, sys; ctypes.CDLL('./loader.so'); os.execv(sys.argv[1], sys.argv[1:])";
	FINISH(SHELL("cp /lib64/ld-linux-x86-64.so.2 loader.so"), 0);
	const char *program = build("fixtures/loser.c", PUPPET_BUILD " -Wl,--dynamic-linker=./loader.so");
	FINISH(MEMSPY_RUN("/usr/bin/python3", "-c", script, program, "77"), 0);
	assert_int_equal(total_in(REPORT(RECORDING), "lose", "live_bytes"), 77);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(a_loader_that_was_once_a_library_is_probed),
		CASES_FOR_BOTH_PROBES(streams_status_and_environment_are_the_programs),
		CASE(the_summary_fits_one_screen),
		CASE(the_default_name_is_private_and_replaces_nothing),
		CASES_FOR_BOTH_PROBES(a_crash_still_gets_its_last_snapshot),
		CASES_FOR_BOTH_PROBES(exec_is_followed_from_any_thread),
		CASE(a_signal_reaches_the_program_once),
		CASES_FOR_BOTH_PROBES(job_control_works),
		CASES_FOR_BOTH_PROBES(after_the_duration_the_program_runs_on),
		CASE(the_programs_output_closes_when_it_closes_it),
		CASES_FOR_BOTH_PROBES(children_are_let_go_clean_and_counted),
		CASES_FOR_BOTH_PROBES(a_followed_child_starts_with_its_parents_blocks),
		CASES_FOR_BOTH_PROBES(follow_goes_through_exec_and_daemonising),
		CASE(a_killed_memspy_leaves_the_program_and_whole_snapshots),
	};
	return RUN_CASES(cases);
}
