/* jemalloc's arenas and their operations, against what the programs and jemalloc count themselves. */
#include "support/support.h"

#define SHARED_BUILD "cc -O2 -g -pthread {src} -o {out} -ljemalloc"

enum { PAGE = 4096, DIRT = 6 << 20 };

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

/** @setting is a shell's words before the program. Returns the report, after holding @operation against jemalloc's count. */
static json_t *assert_purges_are_counted(const char *setting, const char *operation)
{
	const char *program = build("fixtures/purger.c", SHARED_BUILD);
	json_t *truth = json_of(FINISH(SHELL("%s \"$MEMSPY\" run --batch -o " RECORDING " %s %s", setting,
					     probes_option(), program),
				       0)
					->out->str),
	       *report = REPORT(RECORDING);
	assert_int_equal(json_array_size(truth), 4);
	for (size_t i = 0; i < json_array_size(truth); i++) {
		const json_t *own = json_array_get(truth, i),
			     *arena = arena_of(report, number_at(own, "arena"));
		assert_true(number_at(own, "calls") >= 10);
		assert_int_equal(number_at(arena, text_of("operations.%s.ok", operation)),
				 number_at(own, "calls"));
		assert_int_equal(number_at(arena, "purged_bytes"), number_at(own, "pages") * PAGE);
	}
	return report;
}

/** A shell's words that run a program which alone reads @mode as the kernel's overcommit setting. */
static const char *with_overcommit(const char *mode)
{
	file_write("mode", mode);
	const char *words =
		"unshare -rm sh -c 'mount --bind mode /proc/sys/vm/overcommit_memory && exec \"$@\"' -";
	require(text_of("%s true", words), "a mount namespace");
	return words;
}

TEST(each_arenas_purges_are_jemallocs_own_count)
{
	assert_purges_are_counted(
		"", strcmp(file_text("/proc/sys/vm/overcommit_memory"), "2\n") ? "purge_forced" : "decommit");
}

TEST(so_they_are_without_retain)
{
	assert_purges_are_counted("MALLOC_CONF=retain:false", "dalloc");
}

TEST(so_they_are_without_overcommit)
{
	json_t *report = assert_purges_are_counted(with_overcommit("2\n"), "decommit");
	const json_t *arena = json_array_get(value_at(report, "arenas"), 0);
	assert_true(number_at(arena, "operations.commit.ok") > 0);
	assert_true(number_at(arena, "committed_bytes") < number_at(arena, "reserved_bytes"));
}

static size_t count_events(const json_t *report, const char *operation, const char *cause)
{
	size_t count = 0;
	for (size_t i = 0; i < json_array_size(value_at(report, "extent_events")); i++) {
		const json_t *event = json_array_get(value_at(report, "extent_events"), i);
		count += g_str_has_prefix(string_at(event, "operation"), operation) &&
			 strcmp(string_at(event, "cause"), cause) == 0;
	}
	return count;
}

static void make_dirt(struct process *puppet)
{
	for (int i = 0; i < 3; i++) {
		puppet_do(puppet, "leak 1 %d", DIRT / 3);
		puppet_do(puppet, "touch %d", DIRT / 3);
	}
	puppet_do(puppet, "release 3");
}

static json_t *snapshot_of(struct process *puppet)
{
	return SNAPSHOT(text_of("%ld", puppet_ask(puppet, "pid")));
}

TEST(dirty_pages_that_nothing_will_purge_are_found)
{
	const char *const cases[][2] = { { "dirty_decay_ms:200", "background_thread:true" },
					 { "dirty_decay_ms:-1", "is -1" } };
	for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
		struct process *puppet = puppet_ready(
			START("env", text_of("MALLOC_CONF=%s", cases[i][0]), jemalloc_puppet_path()));
		assert_null(finding_in(snapshot_of(puppet), "idle-dirty"));
		make_dirt(puppet);
		await(finding_in(snapshot_of(puppet), "idle-dirty"));
		json_t *report = snapshot_of(puppet);
		assert_contains(finding_in(report, "idle-dirty"), cases[i][1]);
		assert_true(number_at(arena_of(report, 0), "dirty_bytes") >= DIRT);
	}
}

TEST(the_background_threads_purges_are_its_own)
{
	struct process *spy = RUN_PUPPET("env", "MALLOC_CONF=background_thread:true,dirty_decay_ms:100",
					 jemalloc_puppet_path());
	make_dirt(spy);
	await(number_at(arena_of(snapshot_of(spy), 0), "dirty_bytes") < DIRT / 3);
	assert_true(json_is_true(value_at(snapshot_of(spy), "allocators.0.background_thread")));
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_true(count_events(report, "", "background") > 0);
	assert_int_equal(count_events(report, "purge", "free") + count_events(report, "purge", "explicit"), 0);
	assert_true(number_at(arena_of(report, 0), "purged_bytes") > DIRT / 2);
	assert_true(json_is_true(value_at(report, "allocators.0.background_thread")));
	assert_null(finding_in(report, "idle-dirty"));
}

TEST(lazily_purged_pages_are_muzzy_and_still_resident)
{
	struct process *spy =
		RUN_PUPPET("env", "MALLOC_CONF=background_thread:true,dirty_decay_ms:100,muzzy_decay_ms:-1",
			   jemalloc_puppet_path());
	make_dirt(spy);
	await(number_at(arena_of(snapshot_of(spy), 0), "muzzy_bytes") >= DIRT);
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_true(count_events(report, "purge_lazy", "background") > 0);
	assert_true(number_at(arena_of(report, 0), "muzzy_bytes") >= DIRT);
	assert_int_equal(number_at(arena_of(report, 0), "purged_bytes"), 0);
	assert_true(number_at(report, "rss.lazily_freed_bytes") > DIRT / 2);
	assert_true(number_at(report, "rss.parts.free_returnable") >= DIRT);
	assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str, "is lazily freed");
}

static void assert_events_work_but(const char *environment, const char *note)
{
	struct process *spy = RUN_PUPPET("env", environment, jemalloc_puppet_path());
	puppet_do(spy, "leak 100 3000");
	puppet_do(spy, "churn 3 20000000");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_true(json_is_true(value_at(report, "rss.partial")));
	assert_contains(string_at(report, "rss.notes.0"), note);
	assert_contains(FINISH(SHELL("\"$MEMSPY\" report " RECORDING " | tr -s '\\n ' ' '"), 0)->out->str,
			note);
	assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
	assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), 100 * 3000);
	assert_true(count_events(report, "alloc", "allocation") > 0);
	assert_int_equal(
		count_events(report, "purge_forced", "free") + count_events(report, "decommit", "free"), 3);
}

TEST(the_huge_page_allocator_is_named_and_events_still_work)
{
	assert_events_work_but("MALLOC_CONF=hpa:true", "(hpa)");
}

TEST(an_unknown_layout_is_named_and_events_still_work)
{
	FINISH(SHELL("LC_ALL=C sed 's/5\\.[0-9]\\.[0-9]-0-g/6.0.0-0-g/' $(cc "
		     "-print-file-name=libjemalloc.so.2) >libjemalloc.so.2"),
	       0);
	assert_events_work_but("LD_LIBRARY_PATH=.", "layout of jemalloc 6.0.0");
}

TEST(a_table_installed_after_the_attach_with_one_function_in_four_slots)
{
	struct process *target = START(build("fixtures/refuser.c", SHARED_BUILD));
	process_expect(target, "done ");
	struct process *spy = memspy_attach(target->pid, NULL);
	puppet_do(target, "install");
	json_t *truth = json_of(puppet_do(target, "purge"));
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	const json_t *arena = arena_of(report, number_at(truth, "arena"));
	assert_true(number_at(truth, "refusals") > 0);
	const char *const slots[] = { "dalloc", "decommit", "purge_forced", "purge_lazy" };
	for (size_t i = 0; i < G_N_ELEMENTS(slots); i++) {
		assert_string_equal(string_at(arena, text_of("hooks.%s", slots[i])), "refuse");
		assert_int_equal(number_at(arena, text_of("operations.%s.calls", slots[i])) * 4,
				 number_at(truth, "refusals"));
		assert_int_equal(number_at(arena, text_of("operations.%s.ok", slots[i])), 0);
	}
	const json_t *events = value_at(report, "extent_events"),
		     *event = json_array_get(events, json_array_size(events) - 1);
	assert_string_equal(string_at(event, "cause"), "explicit");
	assert_int_equal(number_at(event, "thread"), target->pid);
	assert_contains(stack_of(report, event), " give_back ");
	assert_int_equal(number_at(report, "rss.returnable_bytes"),
			 number_at(arena_of(report, 0), "returnable_bytes"));
	assert_contains(finding_in(report, "resident-retained"), "hooks have not given");
	assert_in_range(number_at(arena, "resident_retained_bytes"), 24 << 20, 27 << 20);

	spy = memspy_attach(target->pid, NULL);
	truth = json_of(puppet_do(target, "destroy"));
	memspy_detach(spy);
	assert_true(number_at(truth, "destructions") > 0);
	assert_int_equal(
		number_at(arena_of(REPORT(RECORDING), number_at(truth, "arena")), "operations.destroy.calls"),
		number_at(truth, "destructions"));
	FINISH(target, 0);
}

static int64_t figure_after(const char *text, const char *label)
{
	assert_contains(text, label);
	return strtol(strstr(text, label) + strlen(label), NULL, 10);
}

static void thin_out_redis(void)
{
	redis_do("eval \"for i=1,300000 do redis.call('set',i,string.rep('x',100)) end for i=1,300000 do if "
		 "i%20>0 then redis.call('del',i) end end\" 0");
	redis_do("memory purge");
}

static bool redis_agrees(struct process *client, pid_t redis)
{
	// jemalloc counts the buffer in which it writes its statistics: 64 KiB, and a page of padding.
	enum { BUFFER = (64 << 10) + PAGE };
	process_send(client, "memory malloc-stats");
	process_expect(client, "End jemalloc statistics");
	const char *own = g_strrstr(client->out->str, "arenas[0]:");
	const json_t *arena = arena_of(SNAPSHOT(text_of("%d", redis)), 0);
	return figure_after(own, "\nactive:") == number_at(arena, "active_bytes") + BUFFER &&
	       figure_after(own, "\nretained:") == number_at(arena, "retained_bytes") &&
	       figure_after(own, "\nabandoned_vm:") == number_at(arena, "abandoned_bytes") &&
	       figure_after(own, "\nmapped:") ==
		       number_at(arena, "active_bytes") + number_at(arena, "dirty_bytes") +
			       number_at(arena, "muzzy_bytes") + number_at(arena, "metadata_bytes");
}

TEST(an_idle_redis_equals_its_own_statistics)
{
	pid_t redis = redis_start()->pid;
	thin_out_redis();
	// Writing the answer changes the heap, until asking again and again has brought that to a steady state.
	struct process *client = START("redis-cli", "-s", "redis.sock");
	await(redis_agrees(client, redis));
}

TEST(a_sparse_redis_agrees_with_its_own_statistics)
{
	const char *pid = text_of("%d", redis_start()->pid);
	thin_out_redis();
	json_t *report = SNAPSHOT(pid);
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

static const json_t *run_mixer(const char *hook, json_t **report)
{
	struct process *spy = MEMSPY_RUN(build("fixtures/mixer.c", SHARED_BUILD), hook);
	long index = strtol(process_expect(spy, "ready "), NULL, 10);
	FINISH(spy, 0);
	return arena_of(*report = REPORT(RECORDING), index);
}

TEST(default_hooks_in_a_programs_table_count_through_each_life_of_an_index)
{
	json_t *report = NULL;
	const json_t *arena = run_mixer("none", &report);
	// A destroyed arena's metadata is released too.
	assert_int_equal(number_at(arena, "operations.dalloc.calls"), 3 * 100 + 2);
	assert_int_equal(number_at(arena, "operations.decommit.calls"), 3 * 100 + 2);
	assert_int_equal(number_at(arena, "operations.purge_forced.ok") +
				 number_at(arena, "operations.decommit.ok"),
			 3 * 100 + 2);
	assert_true(number_at(arena, "operations.split.ok") >= 3 * 100);
	assert_int_equal(number_at(arena, "operations.destroy.calls"), 2);
	assert_null(value_at(arena, "destroyed"));
}

TEST(a_purge_hook_that_frees_nothing_is_not_believed)
{
	require("[ $(cat /proc/sys/vm/overcommit_memory) != 2 ]", "overcommit");
	json_t *report = NULL;
	const json_t *arena = run_mixer("purge_forced", &report);
	assert_int_equal(number_at(arena, "operations.purge_forced.ok"), 3 * 100 + 2);
	assert_int_equal(number_at(arena, "purged_bytes"), number_at(arena, "operations.destroy.bytes"));
	assert_null(finding_in(report, "purge-refault"));
	assert_contains(finding_in(report, "decommit-fails"), "freed nothing");
}

TEST(a_snapshot_finds_extents_that_nothing_commits)
{
	struct process *target = puppet_ready(START(build("fixtures/mixer.c", SHARED_BUILD), "alloc"));
	assert_non_null(finding_in(SNAPSHOT(text_of("%d", target->pid)), "uncommitted-extents"));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_pool_behind_hooks_is_explained),
		CASES_FOR_BOTH_PROBES(so_it_is_in_a_static_jemalloc_with_short_hooks),
		CASES_FOR_BOTH_PROBES(so_it_is_in_jemalloc_5_2_1),
		CASES_FOR_BOTH_PROBES(purges_that_are_faulted_in_again_are_explained),
		CASES_FOR_BOTH_PROBES(each_arenas_purges_are_jemallocs_own_count),
		CASES_FOR_BOTH_PROBES(so_they_are_without_retain),
		CASES_FOR_BOTH_PROBES(so_they_are_without_overcommit),
		CASE(dirty_pages_that_nothing_will_purge_are_found),
		CASES_FOR_BOTH_PROBES(the_background_threads_purges_are_its_own),
		CASE(lazily_purged_pages_are_muzzy_and_still_resident),
		CASES_FOR_BOTH_PROBES(the_huge_page_allocator_is_named_and_events_still_work),
		CASES_FOR_BOTH_PROBES(an_unknown_layout_is_named_and_events_still_work),
		CASES_FOR_BOTH_PROBES(a_table_installed_after_the_attach_with_one_function_in_four_slots),
		CASE(an_idle_redis_equals_its_own_statistics),
		CASE(a_sparse_redis_agrees_with_its_own_statistics),
		CASES_FOR_BOTH_PROBES(a_reset_or_destroyed_arena_frees_its_blocks),
		CASE(without_symbols_no_cause_is_invented),
		CASE(damaged_structures_give_a_result),
		CASES_FOR_BOTH_PROBES(default_hooks_in_a_programs_table_count_through_each_life_of_an_index),
		CASES_FOR_BOTH_PROBES(a_purge_hook_that_frees_nothing_is_not_believed),
		CASE(a_snapshot_finds_extents_that_nothing_commits),
	};
	return RUN_CASES(cases);
}
