/* The scan for leaks, against valgrind. */
#include "support/support.h"

enum { NODE_BYTES = 64, LOST_NODES = 13 };

static const char *leaker_path(void)
{
	return build("fixtures/leaker.c", PUPPET_BUILD);
}

static void assert_verdict(const json_t *report)
{
	assert_int_equal(total_in(report, "lose_list", "lost_blocks"), 10);
	assert_int_equal(total_in(report, "lose_list", "indirectly_lost_bytes"), 9 * NODE_BYTES);
	assert_int_equal(total_in(report, "lose_ring", "indirectly_lost_bytes"), NODE_BYTES);
	assert_int_equal(total_in(report, "lose_behind_freed", "lost_blocks"), 1);
	assert_int_equal(number_at(report, "totals.lost_blocks"), LOST_NODES);
	assert_string_equal(string_at(only_site_in(report, "keep_in_cache"), "reachable_from"), "cache");
	assert_contains(string_at(only_site_in(report, "keep_on_stack"), "reachable_from"), "thread");
}

static int64_t valgrind_figure(const char *text, const char *label)
{
	return strstr(text, label) ? strtol(strstr(text, label) + strlen(label), NULL, 10) : 0;
}

static int64_t lost_under_valgrind(const char *command)
{
	const char *text =
		FINISH(SHELL("valgrind --undef-value-errors=no %s 2>&1 | tr -d ,", command), 0)->out->str;
	assert_contains(text, "HEAP SUMMARY");
	return valgrind_figure(text, "definitely lost:") + valgrind_figure(text, "indirectly lost:");
}

TEST(the_verdict_is_valgrinds)
{
	FINISH(MEMSPY_RUN("--leaks", leaker_path()), 0);
	json_t *report = REPORT(RECORDING);
	assert_verdict(report);
	assert_int_equal(number_at(report, "totals.lost_bytes"), lost_under_valgrind(leaker_path()));
	const char *text = FINISH(MEMSPY("report", RECORDING), 0)->out->str;
	assert_contains(text, "at the scan, reachable from `cache`");
	assert_contains(text, ", pause ");
	assert_contains(text, "LEAK: 640 B in 10 blocks");
}

TEST(a_live_process_is_scanned_through_its_older_blocks)
{
	const char *programs[] = { leaker_path(),
				   build("fixtures/leaker.c", PUPPET_BUILD " -Wl,--no-as-needed -ljemalloc") };
	for (size_t i = 0; i < G_N_ELEMENTS(programs); i++) {
		// jemalloc's thread cache would keep the freed holder, and what it points to, looking alive.
		struct process *leaker =
			puppet_ready(START("env", "MALLOC_CONF=tcache:false", programs[i], "wait"));
		struct process *spy = memspy_attach(leaker->pid, "--leaks");
		process_send(leaker, "");
		process_expect(leaker, "done");
		memspy_detach(spy);
		assert_verdict(REPORT(RECORDING));
		FINISH(leaker, 0);
	}
}

TEST(pointers_are_followed_across_a_heap_that_several_threads_read)
{
	FINISH(MEMSPY_RUN("--leaks", build("fixtures/weaver.c", PUPPET_BUILD), "700000"), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 700000);
	assert_int_equal(number_at(report, "leaks.indirect_blocks"), 699999);
}

TEST(roots_are_found_all_over_a_mapping_that_several_threads_read)
{
	FINISH(MEMSPY_RUN("--leaks", build("fixtures/crowder.c", PUPPET_BUILD), "70000", "16"), 0);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.lost_blocks"), 10000);
}

static void assert_scan_is_too_large(const char *count, const char *size, const char *ending, int limit_mib)
{
	struct process *crowder =
		puppet_ready(START(build("fixtures/crowder.c", PUPPET_BUILD), count, size, ending));
	struct process *spy = MEMSPY("attach", "--batch", "-o", RECORDING, "--duration=10ms", "--max-leak=1G",
				     text_of("--memory-limit=%dM", limit_mib), text_of("%d", crowder->pid));
	assert_contains(FINISH(spy, 125)->err->str, "--memory-limit allows more");
	assert_in_range(number_at(REPORT(RECORDING), "capture.own_memory_bytes"), 1, (limit_mib + 2) << 20);
	FINISH(crowder, 0);
}

TEST(a_scan_fails_rather_than_pass_the_memory_limit)
{
	require_plain_build();
	assert_scan_is_too_large("6000000", "16", "wait", 64);
	assert_scan_is_too_large("6000000", "16", "free", 32);
	assert_contains(string_at(REPORT(RECORDING), "rss.notes.0"), "too long for memspy's memory limit");
	assert_scan_is_too_large("4000", "65536", "wait", 64);
}

/** @fault may be NULL. */
static json_t *scan_dangler(const char *fault)
{
	struct process *dangler = puppet_ready(START(build("fixtures/dangler.c", PUPPET_BUILD), fault));
	struct process *spy = memspy_attach(dangler->pid, "--leaks");
	process_send(dangler, "");
	process_expect(dangler, "done");
	kill(spy->pid, SIGINT);
	FINISH(spy, fault ? 125 : 0);
	FINISH(dangler, 0);
	return REPORT(RECORDING);
}

TEST(a_chunk_in_a_long_fast_bin_holds_nothing)
{
	assert_int_equal(total_in(scan_dangler(NULL), "fill_holders", "lost_blocks"), 1000);
	assert_contains(string_at(scan_dangler("corrupt"), "leaks.failure"), "corrupt");
}

TEST(a_busy_process_is_judged_after_it_has_been_let_go)
{
	struct process *weaver =
		puppet_ready(START(build("fixtures/weaver.c", PUPPET_BUILD), "300000", "wait"));
	struct process *spy = memspy_attach(weaver->pid, "--leaks");
	process_send(weaver, "");
	process_expect(weaver, "done");
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "weave", "lost_blocks"), 300000);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 300000);
	assert_int_equal(number_at(report, "capture.lost_events"), 0);
	FINISH(weaver, 0);
}

static void assert_tangle_verdict(const char *output)
{
	json_t *report = REPORT(RECORDING);
	assert_true(number_at(report, "totals.lost_blocks") > 10000);
	assert_contains(output, text_of("lost %ld %ld\n", number_at(report, "totals.lost_blocks"),
					number_at(report, "totals.lost_bytes")));
}

TEST(a_tangle_of_all_sizes_gets_the_verdict_that_it_works_out_itself)
{
	const char *program = build("fixtures/tangle.c", PUPPET_BUILD);
	assert_tangle_verdict(FINISH(MEMSPY_RUN("--leaks", program), 0)->out->str);
	struct process *tangle = puppet_ready(START(program, "wait"));
	struct process *spy = memspy_attach(tangle->pid, "--leaks");
	process_send(tangle, "");
	process_expect(tangle, "done");
	memspy_detach(spy);
	assert_tangle_verdict(FINISH(tangle, 0)->out->str);
}

TEST(blocks_that_start_in_one_word_have_fates_of_their_own)
{
	FINISH(MEMSPY_RUN("--max-leak=0", build("fixtures/packer.c", PUPPET_BUILD " -fno-builtin")), 23);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "lose", "lost_bytes"), 1004);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 3);
}

TEST(an_allocators_own_pointers_hide_no_leak)
{
	static const char *const builds[] = { PUPPET_BUILD,
					      PUPPET_BUILD " -static",
					      PUPPET_BUILD " -ljemalloc",
					      PUPPET_BUILD " -lmimalloc",
					      PUPPET_BUILD " -ltcmalloc_minimal",
					      "musl-gcc -O2 {src} -o {out}",
					      "musl-gcc -O2 -static {src} -o {out}" };
	static const int sizes[] = { 8, 24, 100, 1000, 200000 };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		for (size_t j = 0; j < 2 * G_N_ELEMENTS(sizes); j++) {
			FINISH(MEMSPY_RUN("--max-leak=0", build("fixtures/loser.c", builds[i]),
					  text_of("%d", sizes[j / 2]), j % 2 ? "hole" : NULL),
			       23);
			json_t *report = REPORT(RECORDING);
			assert_int_equal(total_in(report, "lose", "lost_bytes"), sizes[j / 2]);
			// tcmalloc drops its first MallocExtension.
			assert_in_range(number_at(report, "totals.lost_blocks"), 1,
					strstr(builds[i], "tcmalloc") ? 2 : 1);
		}
	}
}

TEST(sound_programs_leak_nothing)
{
	const char *commands[] = { "sqlite3 :memory: 'select 1'", "/usr/bin/python3 -c 'import json'" };
	for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
		FINISH(SHELL("exec \"$MEMSPY\" run --batch --max-leak 0 -o " RECORDING " %s", commands[i]), 0);
		assert_int_equal(number_at(REPORT(RECORDING), "totals.lost_bytes"),
				 lost_under_valgrind(commands[i]));
	}
}

TEST(suppressions_read_as_people_save_them)
{
	file_write("known", "\xef\xbb\xbf# known\r\n\r\n  LEAK: lose_l*t \r\nleak:^lose_ring$");
	FINISH(MEMSPY_RUN("--leaks", "--suppressions=known", leaker_path()), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 1);
	assert_int_equal(number_at(report, "leaks.suppressed_blocks"), LOST_NODES - 1);
	file_write("known", "leak:a\nlose_list\n");
	assert_refusal(MEMSPY_RUN("--leaks", "--suppressions=known", "true"), 125, "line 2");
}

TEST(without_a_scan_nothing_is_claimed)
{
	FINISH(MEMSPY_RUN(leaker_path()), 0);
	assert_null(value_at(REPORT(RECORDING), "totals.lost_bytes"));
	assert_refusal(MEMSPY("report", "--by=lost", RECORDING), 125, "--leaks");
}

/** MallocExtension::Register() makes a default instance, and then overwrites the only pointer to it. */
TEST(what_tcmalloc_loses_itself_can_be_suppressed)
{
	file_write("known", "leak:MallocExtension::Register\n");
	FINISH(MEMSPY_RUN("--leaks", "--suppressions=known",
			  build("fixtures/loser.c", PUPPET_BUILD " -ltcmalloc_minimal"), "100"),
	       0);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.lost_bytes"), 100);
}

TEST(a_register_alone_keeps_a_block)
{
	struct process *spy = RUN_PUPPET("--leaks", build("fixtures/juggler.c", PUPPET_BUILD));
	kill(spy->pid, SIGTERM);
	assert_true(process_await_error(spy, "Leaked"));
	FINISH(spy, 128 + SIGTERM);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 0);
	assert_contains(string_at(only_site_in(report, "make_disguised"), "reachable_from"), "register");
}

TEST(a_reaped_threads_result_is_lost_and_shared_memory_is_a_root)
{
	FINISH(MEMSPY_RUN("--leaks", build("fixtures/forgetter.c", PUPPET_BUILD)), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "make_result", "lost_bytes"), 1000 + 2000);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 2);
}

static struct process *heir_start(const char *how)
{
	return START(AS_NOBODY, "./memspy", "run", probes_option(), "--max-leak=0", "./heir", how);
}

TEST(shared_memory_that_is_not_mapped_in_is_read_or_owned_up_to)
{
	open_up_for_nobody(build("fixtures/heir.c", PUPPET_BUILD));
	FINISH(heir_start("anonymous"), 0);
	FINISH(heir_start("file drop"), 0);
	FINISH(heir_start("file lease"), 0);
	assert_contains(strstr(FINISH(heir_start("drop"), 23)->err->str, "FAIL"),
			"256.0 MiB of shared memory was not read");
	require("cat /proc/$$/map_files/* >/dev/null", "the right to open a process's mapped files");
	FINISH(MEMSPY_RUN("--max-leak=0", "./heir", "drop"), 0);
}

TEST(an_ended_first_threads_frames_are_no_roots_but_memory_from_sbrk_is)
{
	FINISH(MEMSPY_RUN("--leaks", build("fixtures/deserter.c", PUPPET_BUILD)), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "lose_deep_in_the_stack", "lost_bytes"), 1000);
	assert_int_equal(number_at(report, "totals.lost_bytes"), 1000);
}

TEST(a_programs_own_part_of_the_break_is_told_from_chunks)
{
	static const char *const lengths[] = { "24", "32", "33" };
	for (size_t i = 0; i < G_N_ELEMENTS(lengths); i++) {
		FINISH(MEMSPY_RUN("--leaks", build("fixtures/sharer.c", PUPPET_BUILD), lengths[i]), 0);
		json_t *report = REPORT(RECORDING);
		assert_int_equal(total_in(report, "lose_behind_free", "lost_bytes"), 1000);
		assert_int_equal(number_at(report, "totals.lost_bytes"), 1000);
	}
}

TEST(threads_that_end_with_the_process_get_a_true_verdict)
{
	const char *leaver = build("fixtures/leaver.c", PUPPET_BUILD);
	FINISH(MEMSPY_RUN("--max-leak=0", leaver, "raw"), 0);
	for (int round = 0; round < 25; round++) {
		FINISH(MEMSPY_RUN("--max-leak=0", leaver, "return"), 0);
		FINISH(MEMSPY_RUN("--max-leak=0", leaver, "exit"), 0);
	}
}

TEST(a_question_mark_in_a_suppression_is_no_wildcard)
{
	file_write("known", "leak:lose_????\nleak:lose_behind_free?\n");
	FINISH(MEMSPY_RUN("--leaks", "--suppressions=known", leaker_path()), 0);
	assert_int_equal(number_at(REPORT(RECORDING), "totals.lost_blocks"), LOST_NODES);
}

static const char *successor_path(void)
{
	return build("fixtures/successor.c", PUPPET_BUILD);
}

TEST(what_is_lost_before_an_exec_stays_lost)
{
	static const char *const ways[] = { "path", "thread", "descriptor" };
	for (size_t i = 0; i < G_N_ELEMENTS(ways); i++) {
		const char *next = i ? "/bin/true" : "true";
		FINISH(MEMSPY_RUN("--max-leak=100", successor_path(), ways[i], next), 0);
		const char *said =
			FINISH(MEMSPY_RUN("--max-leak=99", successor_path(), ways[i], next), 23)->err->str;
		assert_contains(said, "100 B of it before an exec");
		assert_contains(said, "lose successor.c");
	}
	FINISH(MEMSPY_RUN("--leaks", successor_path(), "path", successor_path(), "path", leaker_path()), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "lose", "lost_bytes"), 200);
	assert_int_equal(number_at(report, "totals.lost_blocks"), 2 + LOST_NODES);
	const char *script =
		text_of("'%s' path '%s'; true", successor_path(), build("fixtures/bare.c", BARE_BUILD));
	assert_contains(FINISH(MEMSPY_RUN("--max-leak=99", "sh", "-c", script), 23)->err->str,
			"a program before its exec");
	FINISH(MEMSPY_RUN("--max-leak=0", "bash", "-c", "/bin/true; exec env /bin/true"), 0);
}

TEST(an_exec_that_fails_counts_nothing_twice)
{
	FINISH(MEMSPY_RUN("--leaks", successor_path(), "path", "no-such-program"), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "lose", "lost_bytes"), 100);
	assert_int_equal(number_at(report, "leaks.lost_before_exec_bytes"), 0);
}

TEST(a_child_answers_for_its_own_losses_before_an_exec)
{
	FINISH(MEMSPY_RUN("--max-leak=1000", successor_path(), "fork", "/bin/true"), 0);
	assert_contains(
		FINISH(MEMSPY_RUN("--max-leak=999", successor_path(), "fork", "/bin/true"), 23)->err->str,
		"lose successor.c");
}

TEST(an_exec_that_could_not_be_scanned_does_not_pass)
{
	assert_contains(
		FINISH(MEMSPY_RUN("--max-leak=1G", successor_path(), "raw", "/bin/true"), 125)->err->str,
		"no time for a scan");
	FINISH(MEMSPY_RUN("--max-leak=1G", successor_path(), "retry", "/bin/true"), 125);
	FINISH(MEMSPY_RUN("--max-leak=1G", successor_path(), "fallback", "/bin/true"), 125);
}

TEST(a_register_that_is_no_argument_of_the_exec_hides_nothing)
{
	FINISH(MEMSPY_RUN("--max-leak=109", successor_path(), "vector", "/bin/true"), 23);
	FINISH(MEMSPY_RUN("--max-leak=109", successor_path(), "list", "true"), 23);
}

TEST(threads_that_race_to_an_exec_get_a_verdict)
{
	for (int round = 0; round < 10; round++)
		FINISH(MEMSPY_RUN("--max-leak=100", successor_path(), "race", "/bin/true"), 0);
}

TEST(a_detach_spares_a_spawned_child_that_waits_at_its_exec)
{
	struct process *target = puppet_ready(START(successor_path(), "spawn", "/bin/true"));
	for (int visit = 0; visit < 30; visit++)
		memspy_detach(memspy_attach(target->pid, "--leaks"));
	FINISH(target, 0);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(the_verdict_is_valgrinds),
		CASES_FOR_BOTH_PROBES(a_live_process_is_scanned_through_its_older_blocks),
		CASE(pointers_are_followed_across_a_heap_that_several_threads_read),
		CASE(roots_are_found_all_over_a_mapping_that_several_threads_read),
		CASE(a_scan_fails_rather_than_pass_the_memory_limit),
		CASE(a_chunk_in_a_long_fast_bin_holds_nothing),
		CASE(a_busy_process_is_judged_after_it_has_been_let_go),
		CASE(a_tangle_of_all_sizes_gets_the_verdict_that_it_works_out_itself),
		CASE(blocks_that_start_in_one_word_have_fates_of_their_own),
		CASE(an_allocators_own_pointers_hide_no_leak),
		CASE(sound_programs_leak_nothing),
		CASES_FOR_BOTH_PROBES(suppressions_read_as_people_save_them),
		CASE(without_a_scan_nothing_is_claimed),
		CASES_FOR_BOTH_PROBES(what_tcmalloc_loses_itself_can_be_suppressed),
		CASES_FOR_BOTH_PROBES(a_register_alone_keeps_a_block),
		CASES_FOR_BOTH_PROBES(a_reaped_threads_result_is_lost_and_shared_memory_is_a_root),
		CASES_FOR_BOTH_PROBES(shared_memory_that_is_not_mapped_in_is_read_or_owned_up_to),
		CASES_FOR_BOTH_PROBES(an_ended_first_threads_frames_are_no_roots_but_memory_from_sbrk_is),
		CASE(a_programs_own_part_of_the_break_is_told_from_chunks),
		CASES_FOR_BOTH_PROBES(threads_that_end_with_the_process_get_a_true_verdict),
		CASE(a_question_mark_in_a_suppression_is_no_wildcard),
		CASES_FOR_BOTH_PROBES(what_is_lost_before_an_exec_stays_lost),
		CASES_FOR_BOTH_PROBES(an_exec_that_fails_counts_nothing_twice),
		CASES_FOR_BOTH_PROBES(a_register_that_is_no_argument_of_the_exec_hides_nothing),
		CASES_FOR_BOTH_PROBES(threads_that_race_to_an_exec_get_a_verdict),
		CASES_FOR_BOTH_PROBES(a_child_answers_for_its_own_losses_before_an_exec),
		CASES_FOR_BOTH_PROBES(an_exec_that_could_not_be_scanned_does_not_pass),
		CASES_FOR_BOTH_PROBES(a_detach_spares_a_spawned_child_that_waits_at_its_exec),
	};
	return RUN_CASES(cases);
}
