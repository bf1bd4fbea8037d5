/* Targets in awkward states come through unharmed, and memspy says what it could not do. */
#include "support/support.h"

static const char *hazards_path(void)
{
	return build("fixtures/hazards.c", PUPPET_BUILD);
}

static void assert_survives(struct process *target)
{
	process_send(target, "");
	assert_contains(FINISH(target, 0)->out->str, "survived");
}

static void bring_about(struct process *target)
{
	process_send(target, "");
	process_expect(target, "changed");
}

TEST(a_blocked_transfer_is_not_cut_short)
{
	static const char *const calls[] = { "write", "receive", "sendmsg", "recvmsg" };
	for (size_t i = 0; i < G_N_ELEMENTS(calls); i++) {
		struct process *target = puppet_ready(START(hazards_path(), calls[i]));
		await(process_state(target->pid) == 'S');
		struct process *spy = memspy_attach(target->pid, NULL);
		process_send(target, "");
		assert_contains(FINISH(target, 0)->out->str, "survived");
		FINISH(spy, 0);
	}
}

TEST(a_target_that_stops_being_dumpable_survives)
{
	open_up_for_nobody(hazards_path());
	struct process *spy = puppet_ready(
		START(AS_NOBODY, "./memspy", "run", "--batch", probes_option(), "./hazards", "hide"));
	bring_about(spy);
	process_send(spy, "");
	process_finish(spy);
	assert_contains(spy->out->str, "survived");

	struct process *target = puppet_ready(START(AS_NOBODY, "./hazards", "hide"));
	spy = START(AS_NOBODY, "./memspy", "attach", probes_option(), text_of("%d", target->pid));
	if (!process_await_error(spy, "memspy: attached"))
		skip();
	bring_about(target);
	kill(spy->pid, SIGINT);
	process_finish(spy);
	assert_survives(target);
}

TEST(a_setuid_child_keeps_its_privilege)
{
	open_up_for_nobody(hazards_path());
	FINISH(SHELL("chmod u+s hazards"), 0);
	require("setpriv --reuid=65534 ./hazards none | grep -q 'user 0'", "a file system that honours setuid");
	struct process *spy =
		START(AS_NOBODY, "./memspy", "run", "--batch", "sh", "-c", "./hazards none; true");
	assert_contains(FINISH(spy, 0)->out->str, "survived as user 0");
	assert_refusal(START(AS_NOBODY, "./memspy", "run", "--batch", "./hazards", "none"), 125, "set-user-ID");
}

TEST(a_thread_in_vfork_is_left_alone)
{
	struct process *target = puppet_ready(START(hazards_path(), "vfork"));
	process_finish(MEMSPY("attach", "--duration=1ms", "-o", RECORDING, probes_option(),
			      text_of("%d", target->pid)));
	assert_survives(target);
}

TEST(a_call_under_a_large_signal_frame_returns_after_a_detach)
{
	struct process *target = puppet_ready(START(hazards_path(), "frame"));
	struct process *spy = memspy_attach(target->pid, NULL);
	bring_about(target);
	memspy_detach(spy);
	assert_survives(target);
}

TEST(mlockall_is_not_made_to_fail)
{
	open_up_for_nobody(hazards_path());
	const char *limited = "ulimit -l 8000 && exec setpriv --reuid=65534 --regid=65534 --clear-groups";
	require(text_of("yes | (%s ./hazards lock)", limited), "leave to lock 8 MB");
	struct process *spy = FINISH(SHELL("yes | (%s ./memspy run --batch ./hazards lock)", limited), 125);
	assert_contains(spy->err->str, "ulimit -l");
	assert_contains(spy->out->str, "survived");
	assert_lacks(spy->out->str, "FAIL");
}

TEST(a_wait_on_io_uring_times_out)
{
	require(text_of("'%s' ring", hazards_path()), "io_uring");
	FINISH(MEMSPY_RUN(hazards_path(), "ring"), 0);
}

TEST(an_older_mapping_that_grows_is_counted)
{
	struct process *target = puppet_ready(START(hazards_path(), "mremap"));
	struct process *spy = memspy_attach(target->pid, NULL);
	bring_about(target);
	memspy_detach(spy);
	assert_in_range(total_in(REPORT(RECORDING), "grow_mapping", "live_bytes"), (1 << 20) - 4096, 1 << 20);
}

TEST(an_exec_into_what_cannot_be_measured_is_no_success)
{
	const char *stripped = build("fixtures/puppet.c", "cc -O2 -static -s -pthread {src} -o {out}");
	assert_contains(FINISH(MEMSPY_RUN("sh", "-c", text_of("exec '%s'", stripped)), 125)->err->str,
			"NOT MEASURED");
}

TEST(a_call_of_a_vfork_child_returns_after_a_detach)
{
	struct process *target = puppet_ready(START(hazards_path(), "guest"));
	struct process *spy = memspy_attach(target->pid, "--pool=alloc=carve_slowly(size)");
	bring_about(target);
	kill(spy->pid, SIGINT);
	process_finish(spy);
	assert_survives(target);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_blocked_transfer_is_not_cut_short),
		CASES_FOR_BOTH_PROBES(a_target_that_stops_being_dumpable_survives),
		CASE(a_setuid_child_keeps_its_privilege),
		CASES_FOR_BOTH_PROBES(a_thread_in_vfork_is_left_alone),
		CASE(a_call_under_a_large_signal_frame_returns_after_a_detach),
		CASE(mlockall_is_not_made_to_fail),
		CASE(a_wait_on_io_uring_times_out),
		CASES_FOR_BOTH_PROBES(an_older_mapping_that_grows_is_counted),
		CASE(an_exec_into_what_cannot_be_measured_is_no_success),
		CASES_FOR_BOTH_PROBES(a_call_of_a_vfork_child_returns_after_a_detach),
	};
	return RUN_CASES(cases);
}
