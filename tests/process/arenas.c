/* jemalloc's arenas and their operations, against what the programs and jemalloc count themselves. */
#include "support/support.h"

#define SHARED_BUILD "cc -O2 -g -pthread {src} -o {out} -ljemalloc"

enum { PAGE = 4096 };

static const char *const operations[] = { "alloc",      "dalloc",       "destroy", "commit", "decommit",
					  "purge_lazy", "purge_forced", "split",   "merge" };

static json_t *arena_of(const json_t *report, int64_t index)
{
	for (size_t i = 0; i < json_array_size(value_at(report, "arenas")); i++) {
		json_t *arena = json_array_get(value_at(report, "arenas"), i);
		if (strcmp(string_at(arena, "allocator"), "jemalloc") == 0 &&
		    number_at(arena, "index") == index)
			return arena;
	}
	fail_msg("there is no arena %ld", index);
	return NULL;
}

static void assert_agrees(const json_t *arena, const json_t *truth)
{
	for (size_t i = 0; i < G_N_ELEMENTS(operations); i++) {
		const json_t *ours = value_at(arena, text_of("operations.%s", operations[i])),
			     *theirs = value_at(truth, text_of("hooks.%s", operations[i]));
		assert_int_equal(number_at(ours, "calls"), number_at(theirs, "calls"));
		assert_int_equal(number_at(ours, "ok"), number_at(theirs, "ok"));
	}
	assert_int_equal(number_at(arena, "active_bytes"), number_at(truth, "stats.pactive") * PAGE);
	assert_int_equal(number_at(arena, "dirty_bytes"), number_at(truth, "stats.pdirty") * PAGE);
	assert_int_equal(number_at(arena, "retained_bytes"), number_at(truth, "stats.retained"));
	assert_int_equal(number_at(arena, "abandoned_bytes"), number_at(truth, "stats.abandoned_vm"));
}

static void assert_pool_is_explained(const char *program, const char *environment)
{
	static const struct {
		const char *mode, *option, *finding;
	} pools[] = { { "alloc-only", NULL, "abandoned-extents" },
		      { "split-only", NULL, "uncommitted-extents" },
		      { "fixed", "--misalign", "ignored-alignment" },
		      { "fixed", NULL, NULL } };
	for (size_t i = 0; i < G_N_ELEMENTS(pools); i++) {
		json_t *truth = json_of(
			       FINISH(MEMSPY_RUN("env", environment, program, pools[i].mode, pools[i].option),
				      0)
				       ->out->str),
		       *report = REPORT(RECORDING);
		const json_t *arena = arena_of(report, number_at(truth, "arena"));
		assert_agrees(arena, truth);
		assert_string_equal(string_at(report, "allocators.0.version"), string_at(truth, "jemalloc"));
		assert_true(pools[i].finding ? finding_in(report, pools[i].finding) != NULL
					     : json_array_size(value_at(report, "findings")) == 0);
	}
}

TEST(a_pool_behind_hooks_is_explained)
{
	assert_pool_is_explained(build("fixtures/pool_arena.c", SHARED_BUILD), "A=");
	const char *text = FINISH(MEMSPY("report", RECORDING), 0)->out->str;
	assert_contains(text, "pool_alloc");
	assert_contains(text, "metadata");
}

TEST(so_it_is_in_a_static_jemalloc_with_short_hooks)
{
	assert_pool_is_explained(
		build("fixtures/pool_arena.c", "cc -Os -g -pthread {src} -o {out} -l:libjemalloc.a -lm"), "A=");
}

TEST(so_it_is_in_jemalloc_5_2_1)
{
	const char *library = text_of("%s/jemalloc-5.2.1/lib", getenv("TEST_TOOLS"));
	require(text_of("[ -e '%s/libjemalloc.so.2' ]", library),
		"jemalloc 5.2.1, which tests/tools.sh fetches if there is a micromamba");
	assert_pool_is_explained(build("fixtures/pool_arena.c", SHARED_BUILD),
				 text_of("LD_LIBRARY_PATH=%s", library));
	assert_contains(string_at(REPORT(RECORDING), "allocators.0.version"), "5.2.1");
}

TEST(purges_that_are_faulted_in_again_are_explained)
{
	const char *program = build("fixtures/counting_hooks.c", SHARED_BUILD);
	json_t *truth = json_of(FINISH(MEMSPY_RUN(program, "--rounds", "200"), 0)->out->str),
	       *report = REPORT(RECORDING);
	const json_t *arena = arena_of(report, 0);
	assert_int_equal(number_at(arena, "operations.purge_forced.calls"),
			 number_at(truth, "hooks.purge_forced.calls"));
	assert_int_equal(number_at(arena, "operations.decommit.calls"),
			 number_at(truth, "hooks.decommit.calls"));
	assert_true(number_at(arena, "refaulted_bytes") > number_at(arena, "purged_bytes") / 2);
	assert_non_null(finding_in(report, "purge-refault"));
	assert_int_equal(finding_in(report, "decommit-fails") != NULL,
			 number_at(truth, "hooks.decommit.ok") == 0);
}

TEST(each_arenas_purges_are_jemallocs_own_count)
{
	json_t *truth = json_of(FINISH(MEMSPY_RUN(build("fixtures/purger.c", SHARED_BUILD)), 0)->out->str),
	       *report = REPORT(RECORDING);
	assert_int_equal(json_array_size(truth), 4);
	for (size_t i = 0; i < json_array_size(truth); i++) {
		const json_t *own = json_array_get(truth, i),
			     *arena = arena_of(report, number_at(own, "arena"));
		assert_true(number_at(own, "calls") >= 10);
		assert_int_equal(number_at(arena, "operations.purge_forced.ok") +
					 number_at(arena, "operations.decommit.ok"),
				 number_at(own, "calls"));
		assert_int_equal(number_at(arena, "purged_bytes"), number_at(own, "pages") * PAGE);
	}
}

static int64_t figure_after(const char *text, const char *label)
{
	assert_contains(text, label);
	return strtol(strstr(text, label) + strlen(label), NULL, 10);
}

TEST(a_sparse_redis_agrees_with_its_own_statistics)
{
	const char *pid = text_of("%d", redis_start()->pid);
	redis_do("eval \"for i=1,300000 do redis.call('set',i,string.rep('x',100)) end for i=1,300000 do if "
		 "i%20>0 then redis.call('del',i) end end\" 0");
	redis_do("memory purge");
	const char *own = strstr(redis_do("memory malloc-stats"), "arenas[0]:");
	json_t *report = SNAPSHOT(pid);
	// Writing that answer has taken a few pages since its figures were gathered.
	enum { SLACK = 512 << 10 };
	assert_in_range(number_at(arena_of(report, 0), "active_bytes") - figure_after(own, "\nactive:") + SLACK,
			0, 2 * SLACK);
	assert_in_range(number_at(arena_of(report, 0), "retained_bytes") - figure_after(own, "\nretained:") +
				SLACK,
			0, 2 * SLACK);
	int64_t fragments = 0, pinned = number_at(report, "rss.parts.free_pinned");
	await((fragments = figure_after(redis_do("info memory"), "allocator_frag_bytes:")) > 20 << 20);
	assert_in_range(pinned, fragments * 9 / 10, fragments * 11 / 10);
	assert_non_null(finding_in(report, "sparse-slabs"));
	assert_ledger_adds_up(report);
}

TEST(a_reset_or_destroyed_arena_frees_its_blocks)
{
	FINISH(MEMSPY_RUN("--max-leak=80k", build("fixtures/discarder.c", SHARED_BUILD)), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "fill_arena", "calls"), 400);
	assert_int_equal(total_in(report, "fill_arena", "live_blocks"), 0);
	assert_int_equal(total_in(report, "keep_blocks", "live_blocks"), 100);
}

TEST(without_symbols_no_cause_is_invented)
{
	process_finish(MEMSPY_RUN(
		build("fixtures/purger.c", "cc -O2 -s -pthread {src} -o {out} -l:libjemalloc.a -lm")));
	const json_t *events = value_at(REPORT(RECORDING), "extent_events");
	assert_true(json_array_size(events) > 40);
	for (size_t i = 0; i < json_array_size(events); i++)
		assert_string_not_equal(string_at(json_array_get(events, i), "cause"), "free");
}

TEST(damaged_structures_give_a_result)
{
	for (int seed = 0; seed < 10; seed++) {
		struct process *target = puppet_ready(
			START(build("fixtures/vandal.c", SHARED_BUILD " -Wl,-z,now"), text_of("%d", seed)));
		json_t *report = SNAPSHOT(text_of("%d", target->pid));
		assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
		FINISH(target, 0);
	}
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_pool_behind_hooks_is_explained),
		CASES_FOR_BOTH_PROBES(so_it_is_in_a_static_jemalloc_with_short_hooks),
		CASES_FOR_BOTH_PROBES(so_it_is_in_jemalloc_5_2_1),
		CASES_FOR_BOTH_PROBES(purges_that_are_faulted_in_again_are_explained),
		CASES_FOR_BOTH_PROBES(each_arenas_purges_are_jemallocs_own_count),
		CASE(a_sparse_redis_agrees_with_its_own_statistics),
		CASES_FOR_BOTH_PROBES(a_reset_or_destroyed_arena_frees_its_blocks),
		CASE(without_symbols_no_cause_is_invented),
		CASE(damaged_structures_give_a_result),
	};
	return RUN_CASES(cases);
}
