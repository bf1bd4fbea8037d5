/* Diffs, budgets, and stopping in the act. */
#include "support/support.h"

static void record(const char *program, const char *commands, const char *file)
{
	FINISH(SHELL("printf '%s' | \"$MEMSPY\" run --batch -o %s '%s'", commands, file, program), 0);
}

TEST(a_diff_matches_sites_across_builds)
{
	record(puppet_path(), "leak 10 100\\nleak-others 5 100\\n", "old");
	record(build("fixtures/puppet.c",
		     "(echo; echo; cat {src}) >moved.c && cc -O2 -g -no-pie -pthread moved.c -o {out}"),
	       "leak 30 100\\nleak-others 5 100\\n", "new");
	json_t *diff = json_of(FINISH(MEMSPY("diff", "--format=json", "old", "new"), 0)->out->str);
	assert_int_equal(number_at(only_site_in(diff, "leak_blocks"), "live_bytes"), 2000);
	assert_int_equal(total_in(diff, "leak_others", "live_bytes"), 0);
	FINISH(MEMSPY("diff", "--max-growth=2000", "old", "new"), 0);
	struct process *over = FINISH(MEMSPY("diff", "--max-growth=50%", "old", "new"), 23);
	assert_contains(text_of("%s%s", over->out->str, over->err->str), "leak_blocks");
	FINISH(MEMSPY("diff", "--max-growth=0", "new", "old"), 0);
}

TEST(a_diff_tells_apart_the_sites_of_a_stripped_program)
{
	static const char *const builds[] = { PUPPET_BUILD " -s -Wl,--build-id",
					      PUPPET_BUILD " -s -Wl,--build-id=none" };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		record(build("fixtures/puppet.c", builds[i]), "leak 10 100\\nleak-others 5 100\\n", "old");
		record(build("fixtures/puppet.c", builds[i]), "leak 30 100\\nleak-others 10 100\\n", "new");
		json_t *diff = json_of(FINISH(MEMSPY("diff", "--format=json", "old", "new"), 0)->out->str);
		assert_int_equal(number_at(diff, "sites.0.live_bytes"), 2000);
		assert_int_equal(number_at(diff, "sites.1.live_bytes"), 500);
	}
}

TEST(a_stop_in_an_unknown_function_is_warned_of)
{
	assert_contains(FINISH(MEMSPY_RUN("--stop-when=in=leak_blokcs", puppet_path()), 0)->err->str,
			"there are leak_blocks");
	assert_contains(FINISH(MEMSPY_RUN("--stop-when=in=qqqqqqqq", puppet_path()), 0)->err->str,
			"no symbol is named qqqqqqqq");
}

TEST(a_diff_of_one_recording_spans_its_snapshots)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	memspy_snapshot(spy, 1);
	puppet_do(spy, "leak 4 1024");
	FINISH(spy, 0);
	assert_contains(FINISH(MEMSPY("diff", RECORDING), 0)->out->str, "+4.0 KiB");
}

static struct process *budget(const char *option, const char *script)
{
	return MEMSPY_RUN(option, "sh", "-c", script);
}

TEST(budgets_cover_the_children_of_a_script)
{
	const char *script =
		text_of("printf 'leak 1 20000000\\ntouch 20000000\\n' | '%s'; true", puppet_path());
	FINISH(budget("--max-peak=20M", script), 0);
	assert_contains(FINISH(budget("--max-peak=19M", script), 23)->err->str, "leak_blocks");
	FINISH(budget("--max-rss=100M", script), 0);
	assert_contains(FINISH(budget("--max-rss=19M", script), 23)->err->str, "leak_blocks");
	script = text_of("'%s'; true", build("fixtures/leaker.c", PUPPET_BUILD));
	FINISH(budget("--max-leak=832", script), 0);
	assert_contains(FINISH(budget("--max-leak=831", script), 23)->err->str, "lose_list");
	FINISH(budget("--max-peak=1G", "exit 3"), 3);
}

TEST(what_was_not_measured_does_not_pass)
{
	const char *stripped = build("fixtures/puppet.c", "cc -O2 -static -s -pthread {src} -o {out}");
	assert_contains(FINISH(budget("--max-peak=1G", text_of("'%s'; true", stripped)), 125)->err->str,
			"no allocator");
	assert_contains(FINISH(budget("--max-leak=1G", text_of("'%s'; true", stripped)), 125)->err->str,
			"no allocator");
	struct process *spy = RUN_PUPPET("--max-peak=1G", "--duration=200ms", puppet_path());
	assert_true(process_await_error(spy, "NO VERDICT"));
	FINISH(spy, 125);
}

TEST(a_peak_just_before_an_exec_counts)
{
	for (int round = 0; round < 5; round++)
		FINISH(SHELL("printf 'leak 1 30000000\\ntouch 30000000\\nexec\\n' | \"$MEMSPY\" run --batch "
			     "--max-rss 29000000 '%s'",
			     puppet_path()),
		       23);
}

/** Has the puppet trip @condition, and returns what memspy says. */
static const char *stop_puppet(struct process *puppet, const char *condition, const char *command)
{
	struct process *spy = memspy_attach(puppet->pid, text_of("--stop-when=%s", condition));
	puppet_do(puppet, "churn 5 1000");
	process_send(puppet, command);
	FINISH(spy, 0);
	await(process_state(puppet->pid) == 'T');
	return spy->err->str;
}

TEST(each_condition_stops_in_its_call)
{
	const char *const conditions[][3] = { { "size>=64M", "leak 1 67108864", "leak_blocks" },
					      { " Heap >= 1m", "leak 2000 1000", "leak_blocks" },
					      { "in=descend", "descend 2 10", "descend" },
					      { "op=dalloc", "churn 1 100000000", "churn_blocks" } };
	for (size_t i = 0; i < G_N_ELEMENTS(conditions); i++) {
		struct process *puppet = puppet_start(puppet_path());
		assert_contains(strstr(stop_puppet(puppet, conditions[i][0], conditions[i][1]), "STOPPED"),
				conditions[i][2]);
		assert_true(number_at(REPORT(RECORDING), "totals.calls") >= 5);
		kill(puppet->pid, SIGCONT);
		process_expect(puppet, "done");
		assert_int_equal(puppet_ask(puppet, "patched"), 0);
		FINISH(puppet, 0);
	}
}

TEST(the_printed_gdb_command_shows_the_caller_and_continues)
{
	struct process *puppet = puppet_start(puppet_path());
	const char *said = strstr(stop_puppet(puppet, "in=leak_others", "threads 1 2000000 worker"), "gdb -p");
	struct process *gdb =
		SHELL("%.*s -batch -ex backtrace -ex continue 2>&1", (int)strcspn(said, "\n"), said);
	process_expect(puppet, "done");
	FINISH(puppet, 0);
	assert_contains(FINISH(gdb, 0)->out->str, " in leak_others ");
	assert_contains(gdb->out->str, "exited normally");
}

TEST(gdb_gets_a_process_whose_first_thread_has_ended)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "end-first-thread");
	await(process_state(puppet->pid) == 'Z');
	struct process *spy = memspy_attach(puppet->pid, "--stop-when=in=leak_blocks");
	process_send(puppet, "leak 1 48");
	const char *said = strstr(FINISH(spy, 0)->err->str, "gdb -p");
	assert_contains(
		FINISH(SHELL("%.*s -batch -ex backtrace 2>&1", (int)strcspn(said, "\n"), said), 0)->out->str,
		" in leak_blocks ");
	process_expect(puppet, "done");
}

TEST(gdb_is_started_on_request)
{
	struct process *spy = MEMSPY_RUN("--stop-when=in=lose_ring", "--gdb",
					 build("fixtures/leaker.c", PUPPET_BUILD " -O0"));
	process_expect(spy, " in lose_ring ");
	// With frame pointers, this needs the caller's registers to be right.
	process_expect(spy, " in main ");
	process_send(spy, "continue");
	process_expect(spy, "exited normally");
}

TEST(gdb_finds_no_thread_that_is_still_traced)
{
	file_write("gdb", "#!/bin/sh\ngrep -h TracerPid /proc/$2/task/*/status | sort -u\nkill -KILL $2\n");
	FINISH(START("chmod", "+x", "gdb"), 0);
	for (int i = 0; i < 60; i++)
		assert_string_equal(
			FINISH(SHELL("PATH=$PWD:$PATH \"$MEMSPY\" run --stop-when='size>=64M' --gdb '%s'",
				     build("fixtures/hatcher.c", PUPPET_BUILD)),
			       0)
				->out->str,
			"TracerPid:\t0\n");
}

/** Only jump probes lose events: at a breakpoint, the target waits. */
TEST(lost_events_give_no_verdict)
{
	struct process *puppet = puppet_start(puppet_path());
	struct process *spy = MEMSPY("attach", "--batch", "-o", RECORDING, "--max-peak=1G", "--max-leak=1G",
				     text_of("%d", puppet->pid));
	assert_true(process_await_error(spy, "memspy: attached"));
	memspy_snapshot(spy, 1);
	kill(spy->pid, SIGSTOP);
	await(process_state(spy->pid) == 'T');
	puppet_do(puppet, "churn 1000000 8");
	kill(spy->pid, SIGCONT);
	kill(spy->pid, SIGINT);
	FINISH(spy, 125);
	assert_contains(spy->err->str,
			text_of("NO VERDICT on leaked for puppet (%d): events were lost", puppet->pid));
	assert_contains(spy->err->str,
			text_of("NO VERDICT on peak heap for puppet (%d): events were lost", puppet->pid));
	assert_null(value_at(REPORT(RECORDING), "totals.lost_bytes"));
	assert_contains(FINISH(MEMSPY("diff", "--max-growth=1G", RECORDING), 125)->err->str,
			"events were lost");
}

TEST(a_scan_that_may_miss_leaks_gives_no_verdict)
{
	struct process *puppet =
		puppet_start(build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--no-as-needed -lmimalloc"));
	struct process *spy = memspy_attach(puppet->pid, "--max-leak=1G");
	kill(spy->pid, SIGINT);
	assert_contains(FINISH(spy, 125)->err->str, "can hide leaks");
}

TEST(a_purge_by_jemalloc_stops_in_its_call)
{
	struct process *puppet = puppet_ready(
		START("env", "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0", jemalloc_puppet_path()));
	struct process *spy = memspy_attach(puppet->pid, "--stop-when=op=purge_forced");
	process_send(puppet, "churn 1 1000000");
	assert_contains(strstr(FINISH(spy, 0)->err->str, "in purge_forced of"), "churn_blocks");
	await(process_state(puppet->pid) == 'T');
	kill(puppet->pid, SIGCONT);
	process_expect(puppet, "done");
	FINISH(puppet, 0);
}

static void record_script(const char *path, const char *option, int leaked_bytes)
{
	FINISH(MEMSPY("run", "--batch", "-o", path, option, "sh", "-c",
		      text_of("echo leak 1 %d | '%s'; true", leaked_bytes, puppet_path())),
	       0);
}

TEST(growth_covers_the_children_of_a_script)
{
	// What an earlier run has left under the same name does not count.
	record_script("old.memspy", "--follow", 90000000);
	record_script("old.memspy", "--follow", 1000);
	record_script("new.memspy", "--follow", 3000000);
	assert_contains(FINISH(MEMSPY("diff", "--max-growth=1M", "old.memspy", "new.memspy"), 23)->out->str,
			"leak_blocks");
	FINISH(MEMSPY("diff", "--max-growth=4M", "old.memspy", "new.memspy"), 0);
	FINISH(SHELL("cp new.memspy alone.memspy"), 0);
	assert_refusal(MEMSPY("diff", "--max-growth=4M", "old.memspy", "alone.memspy"), 125, "not all beside");
	record_script("new.memspy", "--batch", 1000);
	assert_refusal(MEMSPY("diff", "--max-growth=4M", "old.memspy", "new.memspy"), 125, "--follow");
}

static const char *growth_with(const char *option, const char *command, const char *budget, int status)
{
	struct process *spy = RUN_PUPPET(option, puppet_path());
	puppet_do(spy, "%s", command);
	FINISH(spy, 0);
	return FINISH(MEMSPY("diff", budget, "old", RECORDING), status)->err->str;
}

TEST(growth_that_was_not_measured_does_not_pass)
{
	FINISH(MEMSPY("run", "-o", "old", puppet_path()), 0);
	assert_contains(growth_with("--sample=512k", "leak 1 2000", "--max-growth=1k", 125), "too rough");
	growth_with("--sample=512k", "leak 1 2000", "--max-growth=100M", 0);
	growth_with("--sample=512k", "leak 1 200000000", "--max-growth=1M", 23);
	assert_contains(growth_with("--pool=alloc=leak_others(count,size)", "leak 1 8", "--max-growth=1M", 125),
			"only one of the recordings");
	struct process *spy = RUN_PUPPET("--duration=1s", puppet_path());
	await(process_tracer((pid_t)puppet_ask(spy, "pid")) == 0);
	process_finish(spy);
	assert_contains(FINISH(MEMSPY("diff", "--max-growth=1M", "old", RECORDING), 125)->err->str,
			"no verdict");
}

TEST(growth_passes_with_killed_children_and_not_with_unjudged_ones)
{
	const char *script = "for i in 1 2 3 4 5 6; do sleep 100 & kill $!; done; wait";
	FINISH(MEMSPY("run", "--follow", "-o", "old", "sh", "-c", script), 0);
	FINISH(MEMSPY("run", "--follow", "-o", "new", "sh", "-c", script), 0);
	FINISH(MEMSPY("diff", "--max-growth=10M", "old", "new"), 0);

	struct process *spy = RUN_PUPPET(puppet_path());
	memspy_snapshot(spy, 1);
	puppet_do(spy, "system true");
	FINISH(spy, 0);
	assert_refusal(MEMSPY("diff", "--max-growth=10M", RECORDING), 125, "children");

	spy = RUN_PUPPET("--follow", puppet_path());
	pid_t daemon = (pid_t)puppet_ask(spy, "daemonize");
	kill_afterwards(daemon);
	puppet_do(spy, "leak 1 8");
	await(strstr(FINISH(SHELL("\"$MEMSPY\" report --list " RECORDING " || true"), 0)->out->str, "exit"));
	kill(spy->pid, SIGTERM);
	await(process_tracer(daemon) == 0);
	process_finish(spy);
	assert_contains(FINISH(MEMSPY("diff", "--max-growth=10M", "old", RECORDING), 125)->err->str,
			"go before it ended");
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(a_stop_in_an_unknown_function_is_warned_of),
		CASE(a_diff_matches_sites_across_builds),
		CASE(a_diff_tells_apart_the_sites_of_a_stripped_program),
		CASE(a_diff_of_one_recording_spans_its_snapshots),
		CASES_FOR_BOTH_PROBES(budgets_cover_the_children_of_a_script),
		CASES_FOR_BOTH_PROBES(what_was_not_measured_does_not_pass),
		CASE(a_peak_just_before_an_exec_counts),
		CASES_FOR_BOTH_PROBES(each_condition_stops_in_its_call),
		CASES_FOR_BOTH_PROBES(the_printed_gdb_command_shows_the_caller_and_continues),
		CASES_FOR_BOTH_PROBES(gdb_is_started_on_request),
		CASE(gdb_gets_a_process_whose_first_thread_has_ended),
		CASE(gdb_finds_no_thread_that_is_still_traced),
		CASE(lost_events_give_no_verdict),
		CASES_FOR_BOTH_PROBES(a_scan_that_may_miss_leaks_gives_no_verdict),
		CASES_FOR_BOTH_PROBES(a_purge_by_jemalloc_stops_in_its_call),

		CASE(growth_covers_the_children_of_a_script),
		CASE(growth_that_was_not_measured_does_not_pass),
		CASE(growth_passes_with_killed_children_and_not_with_unjudged_ones),
	};
	return RUN_CASES(cases);
}
