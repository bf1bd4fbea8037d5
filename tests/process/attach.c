/* `memspy attach`: whatever state the target is in, it is measured and then left as it was. */
#include "support/support.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>

TEST(a_leak_is_charged_to_its_caller_and_older_blocks_to_nobody)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "leak 7 1000");
	struct process *spy = memspy_attach(puppet->pid, NULL);
	assert_true(puppet_ask(puppet, "patched") > 0);
	puppet_do(puppet, "release 7");
	puppet_do(puppet, "leak 100 48");
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), 100 * 48);
	assert_int_equal(number_at(report, "totals.live_blocks"), 100);
	assert_null(value_at(report, "process.exit_status"));
	assert_true(json_number_value(value_at(report, "capture.longest_stop_ms")) > 0);
	assert_contains(spy->err->str, "before the attach");
	puppet_assert_unharmed(puppet);
}

TEST(a_process_with_no_gap_among_gigabytes_of_mappings_is_measured)
{
	static const char *const layouts[] = { "x86_64", "--addr-no-randomize" };
	for (size_t i = 0; i < G_N_ELEMENTS(layouts); i++) {
		struct process *puppet = puppet_ready(START("setarch", layouts[i], puppet_path()));
		puppet_do(puppet, "wall");
		struct process *spy = memspy_attach(puppet->pid, NULL);
		puppet_do(puppet, "leak 100 48");
		memspy_detach(spy);
		assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "live_bytes"), 100 * 48);
		puppet_assert_unharmed(puppet);
	}
}

TEST(each_way_of_leaving_detaches)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "busy 3 100");
	const int signals[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, 0 };
	for (size_t i = 0; i < G_N_ELEMENTS(signals); i++) {
		struct process *spy = memspy_attach(puppet->pid, signals[i] ? NULL : "--duration=20ms");
		kill(spy->pid, signals[i]);
		assert_contains(FINISH(spy, 0)->err->str, "Detached: code restored, 4 threads");
		assert_string_equal(string_at(REPORT(RECORDING), "snapshot.reason"), "detach");
		assert_int_equal(puppet_ask(puppet, "patched"), 0);
	}
	puppet_assert_unharmed(puppet);
}

TEST(the_targets_end_is_recorded_and_reaches_its_parent)
{
	struct process *puppet = puppet_start(puppet_path()), *spy = memspy_attach(puppet->pid, NULL);
	puppet_do(puppet, "leak 2 2");
	process_send(puppet, "exit 6");
	FINISH(spy, 0);
	FINISH(puppet, 6);
	assert_int_equal(number_at(REPORT(RECORDING), "process.exit_status"), 6);
}

TEST(a_stopped_target_stays_stopped)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "idle 2");
	kill(puppet->pid, SIGSTOP);
	await(process_state(puppet->pid) == 'T');
	process_send(puppet, "leak 1 10");
	memspy_detach(memspy_attach(puppet->pid, NULL));
	await(process_state(puppet->pid) == 'T');
	assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 0);

	struct process *spy = memspy_attach(puppet->pid, NULL);
	kill(puppet->pid, SIGCONT);
	process_expect(puppet, "done");
	kill(puppet->pid, SIGSTOP);
	await(process_state(puppet->pid) == 't');
	memspy_detach(spy);
	await(process_state(puppet->pid) == 'T');
	assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 1);
	kill(puppet->pid, SIGCONT);
	puppet_assert_unharmed(puppet);
}

TEST(a_target_that_has_lost_its_first_thread_works)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "end-first-thread");
	await(process_state(puppet->pid) == 'Z');
	memspy_detach(memspy_attach(puppet->pid, NULL));
	assert_int_equal(puppet_ask(puppet, "leftovers"), 0);
	struct process *spy = memspy_attach(puppet->pid, NULL);
	puppet_do(puppet, "leak 3 5");
	FINISH(puppet, 0);
	FINISH(spy, 0);
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "bytes"), 15);
}

TEST(a_target_that_keeps_calling_exec_works)
{
	struct process *target = START(build("fixtures/shapeshifter.c", PUPPET_BUILD));
	for (int round = 0; round < setting("ROUNDS", 60); round++)
		memspy_detach(memspy_attach(target->pid, NULL));
	file_write("stop", "");
	FINISH(target, 0);
}

/** An attach that waits, before its first ptrace @request, for a line of input. */
static struct process *attach_up_to(int request, pid_t pid)
{
	struct process *spy = START_SABOTAGED(text_of("SABOTAGE_PAUSES=%d", request), memspy_path(), "attach",
					      "--batch", "-o", RECORDING, probes_option(), text_of("%d", pid));
	return spy;
}

static void kill_and_go_on(struct process *spy, pid_t pid)
{
	assert_true(process_await_error(spy, "paused"));
	long switches = strtol(process_status_field(pid, "voluntary_ctxt_switches"), NULL, 10);
	kill(pid, SIGKILL);
	await(strtol(process_status_field(pid, "voluntary_ctxt_switches"), NULL, 10) > switches);
	process_send(spy, "");
}

TEST(a_child_whose_parent_is_killed_in_fork_is_set_free)
{
	struct process *puppet = puppet_start(puppet_path());
	struct process *spy = attach_up_to(PTRACE_GETEVENTMSG, puppet->pid);
	assert_true(process_await_error(spy, "memspy: attached"));
	process_send(puppet, "fork");
	kill_and_go_on(spy, puppet->pid);
	FINISH(spy, 0);
	process_expect(puppet, "done ");
	puppet_do(puppet, "leak 1 48");
	assert_int_equal(puppet_ask(puppet, "patched"), 0);
}

TEST(a_kill_amid_an_injected_call_is_not_held_up)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "idle 2");
	struct process *spy = attach_up_to(PTRACE_SYSCALL, puppet->pid);
	kill_and_go_on(spy, puppet->pid);
	assert_contains(FINISH(spy, 125)->err->str, "ended before its allocator could be probed");
	FINISH(puppet, 128 + SIGKILL);
}

TEST(an_exec_that_the_kernel_does_not_report_starts_the_attach_over)
{
	struct process *puppet = puppet_start(puppet_path());
	struct process *spy = attach_up_to(PTRACE_INTERRUPT, puppet->pid);
	assert_true(process_await_error(spy, "paused"));
	process_send(puppet, "exec-unseen");
	await(!strchr("RSD", process_state(puppet->pid)));
	process_send(spy, "");
	assert_true(process_await_error(spy, "memspy: attached"));
	puppet_do(puppet_ready(puppet), "leak 7 48");
	memspy_detach(spy);
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "live_bytes"), 7 * 48);
	assert_int_equal(puppet_ask(puppet, "leftovers"), 0);
	FINISH(puppet, 0);
}

TEST(a_target_that_ends_during_the_attach_keeps_its_status)
{
	for (gulong delay_us = 0; delay_us < 20000; delay_us += 700) {
		struct process *puppet = puppet_start(puppet_path());
		puppet_do(puppet, "busy 3 100");
		struct process *spy =
			MEMSPY("attach", "-o", RECORDING, probes_option(), text_of("%d", puppet->pid));
		// No outcome depends on the delay: it only varies where the exit falls.
		g_usleep(delay_us);
		process_send(puppet, "exit 6");
		int status = process_finish(spy);
		FINISH(puppet, 6);
		assert_true(status == 0 || (status == 125 && count_lines(spy->err->str) == 1));
	}
}

TEST(no_signal_is_lost_or_invented)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "catch %d", SIGRTMIN);
	puppet_do(puppet, "busy 1 100");
	struct process *sender = SHELL(
		"n=0; while [ ! -e stop ]; do for i in 1 2 3 4 5 6 7 8; do kill -%d %d && n=$((n+1)); done; "
		"sleep 0.001; done; echo sent $n",
		SIGRTMIN, puppet->pid);
	for (int round = 0; round < setting("ROUNDS", 20); round++)
		memspy_detach(memspy_attach(puppet->pid, NULL));
	file_write("stop", "");
	long sent = strtol(process_expect(sender, "sent "), NULL, 10);
	assert_true(sent > 0);
	await(puppet_ask(puppet, text_of("signals %d", SIGRTMIN)) == sent);
	memspy_detach(memspy_attach(puppet->pid, NULL));
	assert_int_equal(puppet_ask(puppet, text_of("signals %d", SIGRTMIN)), sent);
	assert_int_equal(puppet_ask(puppet, "patched"), 0);
	FINISH(puppet, 0);
}

TEST(a_signal_frame_amid_the_first_bytes_is_moved)
{
	struct process *target = puppet_start(build("fixtures/in_entry.c", PUPPET_BUILD));
	process_send(target, "");
	process_expect(target, "inside");
	struct process *spy = memspy_attach(target->pid, NULL);
	process_send(target, "");
	process_expect(target, "returned");
	memspy_detach(spy);
	FINISH(target, 0);
}

TEST(a_thread_that_stays_inside_a_probe_keeps_its_way_out)
{
	struct process *target = puppet_start(build("fixtures/in_entry.c", PUPPET_BUILD));
	struct process *spy = memspy_attach(target->pid, NULL);
	process_send(target, "");
	process_expect(target, "inside");
	memspy_detach(spy);
	bool jumps = strstr(probes_option(), "jump");
	assert_int_equal(strstr(spy->err->str, "inert") != NULL, jumps);
	memspy_detach(memspy_attach(target->pid, NULL));
	process_send(target, "");
	process_expect(target, "returned");
	memspy_detach(memspy_attach(target->pid, NULL));
	assert_lacks(file_text(text_of("/proc/%d/maps", target->pid)), "memfd:memspy");
	FINISH(target, 0);
}

TEST(ctrl_z_does_not_freeze_the_target)
{
	struct process *puppet = puppet_start(puppet_path()), *spy = memspy_attach(puppet->pid, NULL);
	kill(spy->pid, SIGTSTP);
	assert_true(process_await_error(spy, "not suspending"));
	puppet_do(puppet, "threads 1 1 late");
	memspy_detach(spy);
	puppet_assert_unharmed(puppet);
}

TEST(a_stalled_memspy_loses_events_and_says_so)
{
	struct process *puppet = puppet_start(puppet_path()), *spy = memspy_attach(puppet->pid, NULL);
	kill(spy->pid, SIGSTOP);
	await(process_state(spy->pid) == 'T');
	puppet_do(puppet, "churn 1000000 8");
	kill(spy->pid, SIGCONT);
	memspy_snapshot(spy, 1);
	puppet_do(puppet, "leak 3 7");
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_true(number_at(report, "capture.lost_events") > 0);
	assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), 21);
	assert_contains(spy->err->str, "every figure may be wrong");
	puppet_assert_unharmed(puppet);
}

TEST(a_closed_pipe_does_not_end_the_watch)
{
	struct process *puppet = puppet_start(puppet_path()), *spy = memspy_attach(puppet->pid, NULL);
	close(spy->outputs[1]);
	spy->outputs[1] = -1;
	kill(spy->pid, SIGTSTP);
	puppet_do(puppet, "leak 2 4");
	memspy_detach(spy);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.bytes"), 8);
	puppet_assert_unharmed(puppet);
}

TEST(a_full_disk_keeps_whole_snapshots_and_detaches)
{
	struct process *puppet = puppet_start(puppet_path()), *spy = memspy_attach(puppet->pid, NULL);
	puppet_do(puppet, "leak 2 4");
	memspy_snapshot(spy, 1);
	FINISH(SHELL("prlimit --pid %d --fsize=$(($(stat -c%%s " RECORDING ") + 100))", spy->pid), 0);
	kill(spy->pid, SIGUSR1);
	assert_contains(FINISH(spy, 125)->err->str, "cannot write " RECORDING ": File too large");
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "snapshot.count"), 1);
	assert_true(json_is_false(value_at(report, "snapshot.recording_cut_short")));
	puppet_assert_unharmed(puppet);
}

TEST(the_processors_counter_may_be_forbidden)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "no-tsc");
	struct process *spy = memspy_attach(puppet->pid, NULL);
	puppet_do(puppet, "threads 3 10 other");
	puppet_do(puppet, "release 8");
	memspy_detach(spy);
	assert_int_equal(total_in(REPORT(RECORDING), "leak_others", "live_bytes"), 10);
	puppet_assert_unharmed(puppet);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_leak_is_charged_to_its_caller_and_older_blocks_to_nobody),
		CASES_FOR_BOTH_PROBES(each_way_of_leaving_detaches),
		CASES_FOR_BOTH_PROBES(the_targets_end_is_recorded_and_reaches_its_parent),
		CASES_FOR_BOTH_PROBES(a_stopped_target_stays_stopped),
		CASES_FOR_BOTH_PROBES(a_target_that_has_lost_its_first_thread_works),
		CASES_FOR_BOTH_PROBES(a_target_that_keeps_calling_exec_works),
		CASES_FOR_BOTH_PROBES(a_child_whose_parent_is_killed_in_fork_is_set_free),
		CASE(a_kill_amid_an_injected_call_is_not_held_up),
		CASES_FOR_BOTH_PROBES(an_exec_that_the_kernel_does_not_report_starts_the_attach_over),
		CASES_FOR_BOTH_PROBES(a_target_that_ends_during_the_attach_keeps_its_status),
		CASE(a_process_with_no_gap_among_gigabytes_of_mappings_is_measured),
		CASES_FOR_BOTH_PROBES(no_signal_is_lost_or_invented),
		CASES_FOR_BOTH_PROBES(a_signal_frame_amid_the_first_bytes_is_moved),
		CASES_FOR_BOTH_PROBES(a_thread_that_stays_inside_a_probe_keeps_its_way_out),
		CASES_FOR_BOTH_PROBES(ctrl_z_does_not_freeze_the_target),
		CASE(a_stalled_memspy_loses_events_and_says_so),
		CASE(a_closed_pipe_does_not_end_the_watch),
		CASES_FOR_BOTH_PROBES(a_full_disk_keeps_whole_snapshots_and_detaches),
		CASE(the_processors_counter_may_be_forbidden),
	};
	return RUN_CASES(cases);
}
