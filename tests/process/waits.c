/* Threads that wait in the kernel: memspy neither cuts their calls short nor gives up on them. */
#include "support/support.h"

#include <sys/ptrace.h>
#include <sys/syscall.h>

static pid_t start_waiting(struct process *puppet, long timeout_ms)
{
	process_send(puppet, text_of("wait %ld", timeout_ms));
	size_t seen = puppet->out_seen;
	pid_t tid = (pid_t)strtol(process_expect(puppet, "waiting "), NULL, 10);
	size_t after = puppet->out_seen;
	puppet->out_seen = seen;
	process_expect(puppet, "done");
	puppet->out_seen = MAX(after, puppet->out_seen);
	await(process_state(tid) == 'S');
	return tid;
}

TEST(waits_see_no_eintr_from_us_and_still_time_out)
{
	const long timeouts_ms[] = { 200, -200 };
	for (size_t i = 0; i < G_N_ELEMENTS(timeouts_ms); i++) {
		struct process *puppet = puppet_start(puppet_path());
		pid_t for_ever = start_waiting(puppet, -1), timed = start_waiting(puppet, timeouts_ms[i]);
		struct process *spy = memspy_attach(puppet->pid, NULL);
		long before = puppet_ask(puppet, "timeouts");
		// Untraced, an ignored signal would not even wake them.
		await((syscall(SYS_tgkill, puppet->pid, for_ever, SIGWINCH),
		       syscall(SYS_tgkill, puppet->pid, timed, SIGWINCH),
		       puppet_ask(puppet, "timeouts") >= before + 2));
		assert_int_equal(puppet_ask(puppet, "interruptions"), 0);

		puppet_do(puppet, "catch %d", SIGUSR2);
		await((syscall(SYS_tgkill, puppet->pid, for_ever, SIGUSR2),
		       puppet_ask(puppet, "interruptions") > 0));
		memspy_detach(spy);
		puppet_assert_unharmed(puppet);
	}
}

TEST(a_wait_that_is_started_again_and_again_ends_when_its_time_is_up)
{
	struct process *puppet = puppet_start(puppet_path());
	pid_t waiter = start_waiting(puppet, -1000);
	struct process *spy = memspy_attach(puppet->pid, NULL);
	// The next start would then take an hour.
	puppet_do(puppet, "prolong 3600");
	syscall(SYS_tgkill, puppet->pid, waiter, SIGWINCH);
	await(puppet_ask(puppet, "timeouts") > 0);
	memspy_detach(spy);
	assert_int_equal(puppet_ask(puppet, "interruptions"), 0);
}

TEST(an_ignored_signal_fails_no_wait_when_another_thread_takes_it)
{
	struct process *target = puppet_start(build("fixtures/interceptor.c", PUPPET_BUILD));
	await(process_state(target->pid) == 'S');
	struct process *spy = memspy_attach(target->pid, NULL);
	process_send(target, "");
	assert_string_equal(process_expect(target, "interruptions "), "0 0");
	memspy_detach(spy);
	FINISH(target, 0);
}

TEST(an_ignored_signal_fails_no_wait_amid_a_detach)
{
	struct process *puppet = puppet_start(puppet_path());
	pid_t waiters[8];
	for (size_t i = 0; i < G_N_ELEMENTS(waiters); i++)
		waiters[i] = start_waiting(puppet, -1);
	struct process *spy = START_SABOTAGED(text_of("SABOTAGE_PAUSES=%d", PTRACE_DETACH),
					      "SABOTAGE_SKIPS_ONE=1", memspy_path(), "attach", "--duration=1ms",
					      "-o", RECORDING, text_of("%d", puppet->pid));
	assert_true(process_await_error(spy, "paused"));
	for (size_t i = 0; i < G_N_ELEMENTS(waiters); i++)
		await(process_state(waiters[i]) != 'R');
	kill(puppet->pid, SIGWINCH);
	for (size_t i = 0; i < G_N_ELEMENTS(waiters); i++)
		await(process_state(waiters[i]) != 'R');
	process_send(spy, "");
	FINISH(spy, 0);
	assert_int_equal(puppet_ask(puppet, "interruptions"), 0);
}

static void deafen(pid_t tid)
{
	await(process_state(tid) == 'S');
	file_write(text_of("deaf.%d", tid), "");
}

static void await_waiting(struct process *spy, struct process *puppet, pid_t tid)
{
	assert_true(process_await_error(spy, text_of("waiting for thread %d", tid)));
	puppet_do(puppet, "churn 10 10");
}

static void let_stop(const struct process *puppet, pid_t tid)
{
	unlink(text_of("deaf.%d", tid));
	syscall(SYS_tgkill, puppet->pid, tid, SIGWINCH);
}

TEST(a_thread_that_is_slow_to_stop_is_waited_for_while_the_others_run)
{
	struct process *puppet = puppet_start(puppet_path());
	pid_t first = start_waiting(puppet, -1), second = start_waiting(puppet, -1);
	deafen(first);
	struct process *spy = START_SABOTAGED("SABOTAGE_DEAFENS=1", memspy_path(), "attach", "--batch", "-o",
					      RECORDING, probes_option(), text_of("%d", puppet->pid));
	await_waiting(spy, puppet, first);
	let_stop(puppet, first);
	assert_true(process_await_error(spy, "memspy: attached"));

	deafen(second);
	kill(spy->pid, SIGINT);
	await_waiting(spy, puppet, second);
	deafen(first);
	let_stop(puppet, second);
	await_waiting(spy, puppet, first);
	// Else the two could take turns for ever.
	assert_int_equal(process_state(second), 't');
	let_stop(puppet, first);
	FINISH(spy, 0);
	puppet_assert_unharmed(puppet);
}

TEST(many_threads_may_take_long_to_stop_in_all)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "idle 100");
	FINISH(START_SABOTAGED("SABOTAGE_SLOWS=1", memspy_path(), "attach", "--duration=1ms", "-o", RECORDING,
			       text_of("%d", puppet->pid)),
	       0);
	puppet_assert_unharmed(puppet);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(waits_see_no_eintr_from_us_and_still_time_out),
		CASE(a_wait_that_is_started_again_and_again_ends_when_its_time_is_up),
		CASE(an_ignored_signal_fails_no_wait_when_another_thread_takes_it),
		CASE(an_ignored_signal_fails_no_wait_amid_a_detach),
		CASES_FOR_BOTH_PROBES(a_thread_that_is_slow_to_stop_is_waited_for_while_the_others_run),
		CASE(many_threads_may_take_long_to_stop_in_all),
	};
	return RUN_CASES(cases);
}
