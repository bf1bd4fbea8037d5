/* The figures of a site, a thread and a heap, through snapshots. */
#include "support/support.h"

TEST(each_counter_of_a_site_is_exact)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 10 100");
	puppet_do(spy, "leak 1 5000");
	puppet_do(spy, "release 6");
	puppet_do(spy, "leak-others 4 2000");
	puppet_do(spy, "release 3");
	puppet_do(spy, "churn 7 16");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING), *site = only_site_in(report, "leak_blocks");
	assert_int_equal(number_at(site, "calls"), 11);
	assert_int_equal(number_at(site, "bytes"), 6000);
	assert_int_equal(number_at(site, "largest"), 5000);
	assert_int_equal(number_at(site, "live_blocks"), 5);
	assert_int_equal(number_at(site, "live_bytes"), 500);
	assert_int_equal(number_at(site, "peak_bytes"), 6000);
	assert_int_equal(number_at(site, "bytes_at_peak"), 500);
	assert_int_equal(number_at(site, "temporary"), 1);
	assert_true(json_equal(value_at(site, "size_classes"),
			       json_of("[{\"up_to\":128,\"calls\":10},{\"up_to\":8192,\"calls\":1}]")));
	assert_int_equal(total_in(report, "leak_others", "bytes_at_peak"), 8000);
	assert_int_equal(total_in(report, "churn_blocks", "temporary"), 7);
	assert_null(value_at(only_site_in(report, "churn_blocks"), "oldest_age_ms"));
	assert_int_equal(number_at(report, "totals.calls"), 22);
	assert_int_equal(number_at(report, "totals.peak_bytes"), 8500);
	assert_int_equal(number_at(report, "totals.live_bytes"), 2500);
	assert_int_equal(number_at(report, "totals.temporary"), 9);
	assert_contains(stack_of(report, site), " leak_blocks obey serve main ");
	assert_null(value_at(report, "totals.lost_bytes"));
}

TEST(snapshots_hold_the_figures_of_their_time)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 10 100");
	puppet_do(spy, "release 4");
	memspy_snapshot(spy, 1);
	puppet_do(spy, "leak-others 1 9000");
	memspy_snapshot(spy, 2);
	puppet_do(spy, "release 3");
	FINISH(spy, 0);
	const int64_t live[] = { 600, 600, 400 }, at_peak[] = { 1000, 600, 600 }, others[] = { 0, 9000, 0 };
	for (int i = 0; i < 3; i++) {
		json_t *report = REPORT("--snapshot", text_of("%d", i), RECORDING);
		assert_int_equal(number_at(report, "snapshot.index"), i);
		assert_int_equal(number_at(report, "snapshot.count"), 3);
		assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), live[i]);
		assert_int_equal(total_in(report, "leak_blocks", "bytes_at_peak"), at_peak[i]);
		assert_int_equal(total_in(report, "leak_others", "live_bytes"), others[i]);
		assert_string_equal(string_at(report, "snapshot.reason"), i < 2 ? "signal" : "exit");
	}
	json_t *by_growth = REPORT("--by", "growth", "--snapshot", "1", RECORDING);
	assert_contains(stack_of(by_growth, value_at(by_growth, "sites.0")), " leak_others ");
	assert_int_equal(number_at(only_site_in(REPORT(RECORDING), "leak_blocks"), "first_live_bytes"), 600);
}

static int64_t snapshot_at_least(struct process *spy, int *count, int64_t elapsed_ms)
{
	int64_t reached_ms = 0;
	do {
		memspy_snapshot(spy, ++*count);
		reached_ms = number_at(REPORT(RECORDING), "snapshot.elapsed_ms");
	} while (reached_ms < elapsed_ms);
	return reached_ms;
}

TEST(ages_follow_the_oldest_live_block)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	int count = 0;
	puppet_do(spy, "leak 3 10");
	int64_t first_ms = snapshot_at_least(spy, &count, 0);
	int64_t between_ms = snapshot_at_least(spy, &count, first_ms + 200);
	puppet_do(spy, "leak 2 10");
	snapshot_at_least(spy, &count, 0);
	json_t *report = REPORT(RECORDING), *site = only_site_in(report, "leak_blocks");
	int64_t now_ms = number_at(report, "snapshot.elapsed_ms");
	assert_in_range(number_at(site, "oldest_age_ms"), now_ms - first_ms, now_ms);
	assert_in_range(number_at(site, "newest_age_ms"), 0, now_ms - between_ms + 1);
	puppet_do(spy, "release-oldest 3");
	FINISH(spy, 0);
	report = REPORT(RECORDING);
	site = only_site_in(report, "leak_blocks");
	now_ms = number_at(report, "snapshot.elapsed_ms");
	assert_in_range(number_at(site, "oldest_age_ms"), 0, now_ms - between_ms + 1);
	assert_in_range(number_at(site, "mean_lifetime_ms"), 200, now_ms);
}

TEST(a_snapshot_costs_what_has_changed)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	for (int depth = 0; depth < 3000; depth++)
		puppet_do(spy, "descend %d %d", depth, depth * 7919 % 5000);
	long sizes[3] = {};
	for (int i = 1; i < 3; i++) {
		memspy_snapshot(spy, i);
		sizes[i] = strtol(FINISH(START("stat", "-c%s", RECORDING), 0)->out->str, NULL, 10);
	}
	assert_true(sizes[2] - sizes[1] < 6000 && sizes[1] > 18000);
	assert_int_equal(json_array_size(sites_in(REPORT(RECORDING), "leak_blocks")), 3000);
}

TEST(the_interval_appends_snapshots)
{
	RUN_PUPPET("--interval", " 10 MS ", puppet_path());
	struct process *list = NULL;
	await((list = MEMSPY("report", "--list", RECORDING),
	       process_finish(list) == 0 && count_lines(list->out->str) > 3));
	assert_contains(list->out->str, "interval");
	assert_contains(list->err->str, "no closing snapshot");
}

TEST(heap_and_rss_are_kept_over_time)
{
	enum { SIZE = 30 << 20 };
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 1 %d", SIZE);
	puppet_do(spy, "touch %d", SIZE);
	memspy_snapshot(spy, 1);
	int64_t kernel_bytes =
		strtol(process_status_field((pid_t)puppet_ask(spy, "pid"), "VmRSS"), NULL, 10) * 1024;
	assert_in_range(number_at(REPORT(RECORDING), "rss.total_bytes"), kernel_bytes - (1 << 20),
			kernel_bytes + (1 << 20));
	puppet_do(spy, "release 1");
	puppet_do(spy, "churn 1 %d", 2 * SIZE);
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING), *sample = NULL;
	int64_t most_live = 0, most_peak = 0, most_rss = 0;
	size_t i = 0;
	json_array_foreach (value_at(report, "timeline"), i, sample) {
		most_live = MAX(most_live, number_at(sample, "live_bytes"));
		most_peak = MAX(most_peak, number_at(sample, "peak_bytes"));
		most_rss = MAX(most_rss, number_at(sample, "rss_bytes"));
	}
	assert_true(most_live >= SIZE && most_rss > SIZE);
	assert_int_equal(most_peak, 2 * SIZE);
	assert_in_range(number_at(report, "rss.total_bytes"), 1, SIZE);
	assert_in_range(number_at(report, "rss.memspy_bytes"), 1, number_at(report, "rss.total_bytes"));
}

static json_t *thread_named(const json_t *report, const char *name)
{
	json_t *thread = NULL;
	size_t i = 0;
	json_array_foreach (value_at(report, "threads"), i, thread)
		if (strcmp(string_at(thread, "name"), name) == 0)
			return thread;
	fail_msg("no thread is named '%s'", name);
	return NULL;
}

TEST(threads_have_their_own_totals)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "threads 1 500 worker");
	puppet_do(spy, "release 1");
	long pid = puppet_ask(spy, "pid");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING), *worker = thread_named(report, "worker");
	assert_int_equal(number_at(worker, "calls"), 3);
	assert_int_equal(number_at(worker, "live_bytes"), 1000);
	assert_int_equal(number_at(thread_named(report, "puppet"), "tid"), pid);
	assert_int_equal(number_at(thread_named(report, "puppet"), "frees"), 1);
}

TEST(ended_threads_do_not_pile_up)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "threads 1500 8 brief");
	puppet_do(spy, "release 4500");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING), *thread = NULL;
	int64_t calls = 0;
	size_t i = 0;
	json_array_foreach (value_at(report, "threads"), i, thread)
		calls += number_at(thread, "calls");
	assert_int_equal(calls, number_at(report, "totals.calls"));
	assert_in_range(json_array_size(value_at(report, "threads")), 1000, 1030);
}

TEST(a_stack_is_whole_up_to_4096_frames_and_then_cut)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "descend 0 1");
	memspy_snapshot(spy, 1);
	json_t *report = REPORT(RECORDING);
	size_t inlined = 0, around = json_array_size(value_at(report, "sites.0.stack"));
	for (size_t depth = 0; depth < around; depth++)
		inlined +=
			json_is_true(value_at(frame_of(report, value_at(report, "sites.0"), depth), "inlined"));
	size_t levels = 4096 - (around - inlined);
	puppet_do(spy, "descend %zu 100", levels);
	puppet_do(spy, "descend %zu 1000", levels + 1);
	puppet_do(spy, "descend 20000 10000");
	FINISH(spy, 0);
	report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "capture.truncated_stacks"), 4);
	assert_int_equal(json_array_size(value_at(report, "sites.0.stack")), 4096);
	assert_string_equal(string_at(report, "sites.0.stack_cut"), "too deep");
	assert_int_equal(number_at(report, "sites.2.live_bytes"), 200);
	assert_null(value_at(report, "sites.2.stack_cut"));
	assert_contains(stack_of(report, value_at(report, "sites.2")), " main ");
	assert_contains(spy->err->str, "4 allocations have their stacks cut");
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(each_counter_of_a_site_is_exact),
		CASES_FOR_BOTH_PROBES(snapshots_hold_the_figures_of_their_time),
		CASE(ages_follow_the_oldest_live_block),
		CASE(a_snapshot_costs_what_has_changed),
		CASE(the_interval_appends_snapshots),
		CASE(heap_and_rss_are_kept_over_time),
		CASES_FOR_BOTH_PROBES(threads_have_their_own_totals),
		CASE(ended_threads_do_not_pile_up),
		CASES_FOR_BOTH_PROBES(a_stack_is_whole_up_to_4096_frames_and_then_cut),
	};
	return RUN_CASES(cases);
}
