/* The target survives whatever happens to memspy. `make soak` runs this with more $ROUNDS. */
#include "support/support.h"

static const char *const allocators[] = { "", " -ljemalloc" };

static struct process *survivor_start(const char *libraries)
{
	struct process *survivor = START(build("fixtures/survivor.c", text_of(PUPPET_BUILD "%s", libraries)));
	process_expect(survivor, "READY");
	return survivor;
}

static void survivor_assert_unharmed(struct process *survivor)
{
	struct process *spy = memspy_attach(survivor->pid, NULL);
	int snapshots = 0;
	await((memspy_snapshot(spy, ++snapshots), total_in(REPORT(RECORDING), "site_leak", "live_blocks") > 0));
	memspy_detach(spy);
	assert_lacks(file_text(text_of("/proc/%d/maps", survivor->pid)), "memfd:memspy");
	kill(survivor->pid, SIGTERM);
	assert_contains(FINISH(survivor, 0)->out->str, "PATCHED 0");
}

/* No outcome depends on the sleeps here: they only vary where the blow falls. */

TEST(detaching_again_and_again)
{
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	for (size_t i = 0; i < G_N_ELEMENTS(allocators); i++) {
		struct process *survivor = survivor_start(allocators[i]);
		for (int round = 0; round < setting("ROUNDS", 20); round++) {
			struct process *spy = memspy_attach(survivor->pid, NULL);
			g_usleep((gulong)g_rand_int_range(random, 0, 20000));
			memspy_detach(spy);
			assert_contains(spy->err->str, " 0 events lost");
		}
		survivor_assert_unharmed(survivor);
		assert_contains(survivor->out->str, "EINTR epoll_wait 0\n");
	}
}

TEST(being_killed_at_random)
{
	g_autoptr(GRand) random = g_rand_new_with_seed(2);
	for (size_t i = 0; i < G_N_ELEMENTS(allocators); i++) {
		struct process *survivor = survivor_start(allocators[i]);
		int64_t start_us = g_get_monotonic_time();
		struct process *spy = memspy_attach(survivor->pid, NULL);
		int span_us = (int)(g_get_monotonic_time() - start_us) * 3 / 2;
		for (int round = 0; round < setting("ROUNDS", 20); round++) {
			kill(spy->pid, SIGKILL);
			process_finish(spy);
			if (round % 3) {
				spy = MEMSPY("attach", "-o", RECORDING, text_of("%d", survivor->pid));
				g_usleep((gulong)g_rand_int_range(random, 0, span_us));
			} else {
				spy = memspy_attach(survivor->pid, NULL);
				kill(spy->pid, SIGINT);
				g_usleep((gulong)g_rand_int_range(random, 0, 3000));
			}
		}
		kill(spy->pid, SIGKILL);
		process_finish(spy);
		survivor_assert_unharmed(survivor);
	}
}

/** Attaches and detaches, with the @step-th call sabotaged. NULL if there were fewer. */
static struct process *sabotage(const struct process *puppet, int step, const char *mode)
{
	struct process *spy =
		START_SABOTAGED(text_of("SABOTAGE_AT=%d", step), mode, memspy_path(), "attach",
				"--duration=1ms", "-o", RECORDING, probes_option(), text_of("%d", puppet->pid));
	process_finish(spy);
	return strstr(spy->err->str, "sabotaged") ? spy : NULL;
}

TEST(being_killed_at_each_step)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "busy 1 300");
	int step = 1;
	for (; sabotage(puppet, step, "SABOTAGE_KILLS=1"); step += setting("STRIDE", 1)) {
		puppet_do(puppet, "churn 10 10");
		// Half of the attaches find a clean target, and the others what the last one has left.
		if (step % 2)
			memspy_detach(memspy_attach(puppet->pid, NULL));
	}
	assert_true(step > 100);
	assert_int_equal(puppet_ask(puppet, "patched"), 0);
	assert_lacks(file_text(text_of("/proc/%d/maps", puppet->pid)), "memfd:memspy");
	assert_lacks(FINISH(SHELL("ls -l /proc/%d/fd", puppet->pid), 0)->out->str, "memfd");
	FINISH(puppet, 0);
}

static bool was_refused(const struct process *spy, int step)
{
	if (spy->status != 0 && spy->status != 125)
		fail_msg("at step %d, status %d: %s", step, spy->status, spy->err->str);
	return spy->status != 0 && !strstr(spy->err->str, "memspy: attached") &&
	       !strstr(spy->err->str, "cannot take the probes out");
}

TEST(a_failure_at_each_step_of_attaching_is_undone)
{
	int refusals = 0;
	struct process *puppet = puppet_start(puppet_path());
	const struct process *spy = NULL;
	for (int step = 1; (spy = sabotage(puppet, step, "SABOTAGE_SPARES_PTRACE=1"));
	     step += setting("STRIDE", 1)) {
		if (!was_refused(spy, step) && spy->status != 0)
			break;
		refusals += was_refused(spy, step);
		if (puppet_ask(puppet, "patched") ||
		    (was_refused(spy, step) && puppet_ask(puppet, "leftovers")))
			fail_msg("step %d left something behind: %s", step, spy->err->str);
	}
	assert_true(refusals > 5);
}

TEST(losing_control_of_a_thread_at_each_step_is_survived)
{
	int step = 1;
	struct process *puppet = puppet_start(puppet_path());
	for (const struct process *spy; (spy = sabotage(puppet, step, "SABOTAGE_FAILS=1"));
	     step += setting("STRIDE", 1)) {
		if (was_refused(spy, step))
			assert_int_equal(puppet_ask(puppet, "patched"), 0);
		memspy_detach(memspy_attach(puppet->pid, NULL));
	}
	assert_true(step > 100);
	assert_lacks(file_text(text_of("/proc/%d/maps", puppet->pid)), "memfd:memspy");
	assert_lacks(FINISH(SHELL("ls -l /proc/%d/fd", puppet->pid), 0)->out->str, "memfd");
	FINISH(puppet, 0);
}

TEST(a_target_at_its_limits_is_refused_and_left_alone)
{
	static const char *const limits[][4] = {
		{ "--nofile=3:", "--nofile=99:", "memfd_create() failed", "prlimit --nofile" },
		{ "--as=20000000:", "--as=unlimited:", "mmap() failed", "Cannot allocate memory" }
	};
	struct process *puppet = puppet_start(puppet_path());
	for (size_t i = 0; i < G_N_ELEMENTS(limits); i++) {
		FINISH(SHELL("prlimit --pid %d %s", puppet->pid, limits[i][0]), 0);
		struct process *spy = MEMSPY("attach", text_of("%d", puppet->pid));
		assert_refusal(spy, 125, limits[i][2]);
		assert_contains(spy->err->str, limits[i][3]);
		FINISH(SHELL("prlimit --pid %d %s", puppet->pid, limits[i][1]), 0);
	}
	puppet_assert_unharmed(puppet);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(detaching_again_and_again),
		CASE(being_killed_at_random),
		CASE(being_killed_at_each_step),
		CASE(losing_control_of_a_thread_at_each_step_is_survived),
		CASE(a_target_at_its_limits_is_refused_and_left_alone),
		CASES_FOR_BOTH_PROBES(a_failure_at_each_step_of_attaching_is_undone),
	};
	return RUN_CASES(cases);
}
