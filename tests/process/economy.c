/* Sampling, and memspy short of memory or of processors. */
#include "support/support.h"

#include <sched.h>

static void assert_near(int64_t estimate, int64_t truth, int percent)
{
	assert_in_range(estimate, truth - truth / 100 * percent, truth + truth / 100 * percent);
}

static json_t *sample(int seed, const char *commands)
{
	struct process *spy = RUN_PUPPET("--sample=64k", text_of("--seed=%d", seed), puppet_path());
	g_auto(GStrv) lines = g_strsplit(commands, ";", -1);
	for (char **line = lines; *line; line++)
		puppet_do(spy, "%s", *line);
	assert_contains(FINISH(spy, 0)->err->str, "estimated");
	return REPORT(RECORDING);
}

TEST(estimates_are_unbiased_at_every_size)
{
	enum { SEEDS = 8 };
	static const int64_t loads[][2] = { { 1000000, 24 }, { 2000, 50000 }, { 20, 10000000 } };
	for (size_t i = 0; i < G_N_ELEMENTS(loads); i++) {
		int64_t count = loads[i][0], size = loads[i][1], bytes = 0, blocks = 0, live = 0;
		for (int seed = 1; seed <= SEEDS; seed++) {
			json_t *report =
				sample(seed, text_of("leak %ld %ld;release %ld", count, size, count / 2));
			assert_int_equal(number_at(report, "capture.sample_bytes"), 65536);
			bytes += total_in(report, "leak_blocks", "bytes");
			blocks += total_in(report, "leak_blocks", "calls");
			live += total_in(report, "leak_blocks", "live_bytes");
		}
		assert_near(bytes, SEEDS * count * size, 7);
		assert_near(blocks, SEEDS * count, 7);
		assert_near(live, SEEDS * count * size / 2, 9);
	}
}

TEST(a_reallocated_sample_is_freed)
{
	json_t *report = sample(1, "regrow 200000 1000");
	assert_near(total_in(report, "regrow_block", "bytes"), 200000L * 1000, 7);
	assert_int_equal(total_in(report, "regrow_block", "live_bytes"), 0);
}

TEST(functions_that_may_throw_are_sampled_by_their_own_sizes)
{
	const char *program = build("fixtures/newer.c", PUPPET_BUILD " -l:libmimalloc.so.2");
	FINISH(MEMSPY_RUN("--sample=64k", "--seed=1", program), 0);
	json_t *report = REPORT(RECORDING);
	assert_near(total_in(report, "make_one", "bytes"), 200000L * 1000, 10);
	assert_near(total_in(report, "make_array", "bytes"), 200000L * 1000, 10);
}

TEST(operations_stay_exact_and_the_rest_is_not_guessed)
{
	json_t *report = sample(1, "churn 7 100000000;churn 100000 10");
	int64_t releases = 0;
	for (size_t i = 0; i < json_array_size(value_at(report, "extent_events")); i++)
		releases += strcmp(string_at(report, text_of("extent_events.%zu.operation", i)), "dalloc") == 0;
	assert_int_equal(releases, 7);
	assert_true(number_at(report, "capture.events") < 200);
	assert_null(value_at(report, "sites.0.pinned_bytes"));
	assert_refusal(MEMSPY("report", "--by=pinned", RECORDING), 125, "sampl");
}

TEST(every_output_says_that_it_is_estimated)
{
	static const char *const formats[] = { "text", "folded", "jeprof", "flamegraph",
					       "html", "massif", "trace" };
	sample(1, "leak 2000 50000");
	for (size_t i = 0; i < G_N_ELEMENTS(formats); i++)
		assert_contains(FINISH(MEMSPY("report", "--format", formats[i], RECORDING), 0)->out->str,
				"estimated");
	assert_contains(FINISH(MEMSPY("report", "--list", RECORDING), 0)->out->str, "estimated");
	assert_contains(FINISH(MEMSPY("diff", RECORDING, text_of("./%s", RECORDING)), 0)->out->str,
			"estimated");
}

TEST(thousands_of_waiting_threads_do_not_starve_memspy)
{
	const char *program = build("corpus/many_threads.c", PUPPET_BUILD);
	struct process *spy = START("taskset", "-c", text_of("%d", sched_getcpu()), getenv("MEMSPY"), "run",
				    "-o", RECORDING, program);
	FINISH(spy, 0);
	judge(REPORT(RECORDING), spy->out->str);
}

TEST(stacks_with_no_live_block_are_dropped_at_the_limit)
{
	require_plain_build();
	FINISH(MEMSPY_RUN("--memory-limit=120M", build("fixtures/brancher.c", PUPPET_BUILD), "2000000"), 0);
	json_t *report = REPORT("--top=1", RECORDING);
	assert_true(number_at(report, "capture.reclaims") > 0);
	assert_int_equal(number_at(report, "totals.calls"), 2000001);
	assert_int_equal(total_in(report, "keep_one", "live_bytes"), 1234);
}

TEST(when_nothing_can_be_dropped_it_saves_and_detaches)
{
	require_plain_build();
	struct process *spy = FINISH(MEMSPY_RUN("--memory-limit=200M",
						build("fixtures/brancher.c", PUPPET_BUILD), "2000000", "keep"),
				     125);
	assert_contains(spy->err->str, "memory limit");
	assert_contains(spy->out->str, "survived");
	assert_in_range(number_at(REPORT("--top=1", RECORDING), "capture.own_memory_bytes"), 120 << 20,
			200 << 20);
	assert_true(number_at(REPORT("--top=1", RECORDING), "totals.live_blocks") > 10000);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(estimates_are_unbiased_at_every_size),
		CASE(a_reallocated_sample_is_freed),
		CASE(functions_that_may_throw_are_sampled_by_their_own_sizes),
		CASE(operations_stay_exact_and_the_rest_is_not_guessed),
		CASE(every_output_says_that_it_is_estimated),
		CASE(thousands_of_waiting_threads_do_not_starve_memspy),
		CASE(stacks_with_no_live_block_are_dropped_at_the_limit),
		CASE(when_nothing_can_be_dropped_it_saves_and_detaches),
	};
	return RUN_CASES(cases);
}
