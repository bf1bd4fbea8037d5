/* Where RSS is: the ledger, glibc's arenas and the sites that pin pages. */
#include "support/support.h"

enum { MIB = 1 << 20 };

static const char *hoarder_path(void)
{
	return build("fixtures/hoarder.c", PUPPET_BUILD);
}

static int64_t rss_of(pid_t pid)
{
	return strtol(strstr(file_text(text_of("/proc/%d/smaps_rollup", pid)), "\nRss:") + 5, NULL, 10) * 1024;
}

static int64_t sum_of_arenas(const json_t *report, const char *figure)
{
	int64_t sum = 0;
	for (size_t i = 0; i < json_array_size(value_at(report, "arenas")); i++)
		sum += json_integer_value(value_at(report, text_of("arenas.%zu.%s", i, figure)));
	return sum;
}

/** Returns its own figures, once it is asleep. */
static json_t *await_hoarder(struct process *hoarder)
{
	json_t *own = json_of(process_expect(hoarder, "ready "));
	await(process_state(hoarder->pid) == 'S');
	return own;
}

TEST(glibc_agrees_with_mallinfo_and_with_malloc_trim)
{
	const char *programs[] = { hoarder_path(),
				   build("fixtures/hoarder.c", "cc -O2 -static -s -pthread {src} -o {out}") };
	for (size_t i = 0; i < G_N_ELEMENTS(programs); i++) {
		struct process *hoarder = START(programs[i], "sparse");
		json_t *own = await_hoarder(hoarder);
		int64_t rss = rss_of(hoarder->pid);
		json_t *report = SNAPSHOT(text_of("%d", hoarder->pid));
		assert_int_equal(rss_of(hoarder->pid), rss);
		assert_int_equal(number_at(report, "rss.total_bytes"), rss);
		assert_ledger_adds_up(report);
		assert_true(json_is_false(value_at(report, "rss.approximate")));
		assert_int_equal(sum_of_arenas(report, "committed_bytes"), number_at(own, "committed"));
		assert_int_equal(sum_of_arenas(report, "free_bytes"), number_at(own, "free"));
		assert_non_null(finding_in(report, "trimmable"));
		process_send(hoarder, "");
		process_expect(hoarder, "trimmed 1");
		int64_t returned = rss - rss_of(hoarder->pid);
		assert_in_range(number_at(report, "rss.returnable_bytes"), returned - MIB, returned + MIB);
	}
}

TEST(the_site_that_pins_pages_ranks_first)
{
	struct process *spy = MEMSPY_RUN(hoarder_path(), "sparse");
	FINISH(spy, 0);
	json_t *report = REPORT("--by=pinned", RECORDING);
	assert_contains(stack_of(report, value_at(report, "sites.0")), " pinning_block ");
	assert_in_range(total_in(report, "pinning_block", "pinned_bytes"),
			number_at(report, "rss.parts.free_pinned") * 9 / 10,
			number_at(report, "rss.parts.free_pinned"));
	assert_int_equal(total_in(report, "passing_block", "pinned_bytes"), 0);
	assert_true(sum_of_arenas(report, "operations.alloc.ok") > 0 &&
		    sum_of_arenas(report, "operations.commit.ok") > 0);
}

TEST(untouched_memory_is_not_resident)
{
	FINISH(MEMSPY_RUN(hoarder_path(), "untouched"), 0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "barely_touched", "live_bytes"), 1024 * MIB);
	assert_in_range(total_in(report, "barely_touched", "resident_bytes"), 10 * MIB, 13 * MIB);
	assert_ledger_adds_up(report);
}

TEST(blocks_from_before_the_attach_have_a_class_and_no_site)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "leak 1000 3000");
	struct process *spy = memspy_attach(puppet->pid, NULL);
	puppet_do(puppet, "leak-others 10 3000");
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	const json_t *classes = value_at(report, "size_classes"), *class = NULL;
	for (size_t i = 0; i < json_array_size(classes); i++)
		class = number_at(json_array_get(classes, i), "size") == 3072 ? json_array_get(classes, i)
									      : class;
	assert_int_equal(number_at(class, "blocks"), 1010);
	assert_int_equal(number_at(class, "older_blocks"), 1000);
	assert_int_equal(number_at(report, "totals.live_blocks"), 10);
}

TEST(a_corrupt_heap_gives_a_partial_result)
{
	struct process *hoarder = START(hoarder_path(), "corrupt");
	await_hoarder(hoarder);
	json_t *report = SNAPSHOT(text_of("%d", hoarder->pid));
	assert_true(json_is_true(value_at(report, "rss.partial")));
	assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
	assert_true(number_at(report, "rss.parts.unexplained") > 0);
	assert_null(finding_in(report, "untrimmed-tops"));
	for (int seed = 0; seed < 10; seed++) {
		struct process *target =
			puppet_ready(START(build("fixtures/vandal.c", PUPPET_BUILD), text_of("%d", seed)));
		report = SNAPSHOT(text_of("%d", target->pid));
		assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
	}
}

TEST(only_pages_that_fault_count_as_touched_again)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "grow 60 1000000");
	puppet_do(spy, "churn 100 67108864");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_true(sum_of_arenas(report, "refaulted_bytes") < 100L * MIB);
	assert_null(finding_in(report, "purge-refault"));
}

TEST(heaps_of_another_shape_are_not_called_outsiders)
{
	struct process *hoarder =
		START("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=2", hoarder_path(), "sparse");
	await_hoarder(hoarder);
	json_t *report = SNAPSHOT(text_of("%d", hoarder->pid));
	assert_null(finding_in(report, "outside-allocators"));
	assert_true(number_at(report, "arenas.1.free_bytes") > 40L * MIB);
}

TEST(locked_pages_are_not_promised)
{
	require("[ $(id -u) = 0 ]", "root");
	struct process *hoarder = START(hoarder_path(), "locked");
	await_hoarder(hoarder);
	assert_int_equal(number_at(SNAPSHOT(text_of("%d", hoarder->pid)), "rss.returnable_bytes"), 0);
}

TEST(real_programs_add_up)
{
	const char *const services[][2] = { { "/usr/bin/python3", "fixtures/service.py" },
					    { "node", "fixtures/service.js" },
					    { "java", "fixtures/Service.java" } };
	for (size_t i = 0; i < G_N_ELEMENTS(services); i++) {
		struct process *service = puppet_ready(START(services[i][0], source_path(services[i][1])));
		kill(service->pid, SIGSTOP);
		await(process_state(service->pid) == 'T');
		json_t *report = SNAPSHOT(text_of("%d", service->pid));
		assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
		assert_in_range(ledger_sum(report), rss_of(service->pid) - MIB, rss_of(service->pid) + MIB);
		// It may have been stopped in the middle of a change to its heap, and then memspy must say so.
		if (json_is_false(value_at(report, "rss.partial")))
			assert_ledger_adds_up(report);
	}
}

TEST(an_allocator_with_no_reader_says_what_is_not_known)
{
	struct process *puppet =
		puppet_start(build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--no-as-needed -lmimalloc"));
	puppet_do(puppet, "leak 1 20000000");
	puppet_do(puppet, "touch 20000000");
	json_t *report = SNAPSHOT(text_of("%d", puppet->pid));
	assert_contains(string_at(report, "rss.notes.0"), "mimalloc");
	assert_true(number_at(report, "rss.parts.unexplained") >= 20000000);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(glibc_agrees_with_mallinfo_and_with_malloc_trim),
		CASE(the_site_that_pins_pages_ranks_first),
		CASES_FOR_BOTH_PROBES(untouched_memory_is_not_resident),
		CASES_FOR_BOTH_PROBES(blocks_from_before_the_attach_have_a_class_and_no_site),
		CASE(a_corrupt_heap_gives_a_partial_result),
		CASE(only_pages_that_fault_count_as_touched_again),
		CASE(heaps_of_another_shape_are_not_called_outsiders),
		CASE(locked_pages_are_not_promised),
		CASE(real_programs_add_up),
		CASE(an_allocator_with_no_reader_says_what_is_not_known),
	};
	return RUN_CASES(cases);
}
