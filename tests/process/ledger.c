/* Where RSS is: the ledger, glibc's arenas and the sites that pin pages. */
#include "support/support.h"

enum { MIB = 1 << 20 };

static const char *hoarder_path(void)
{
	return build("fixtures/hoarder.c", PUPPET_BUILD);
}

static int64_t kernel_figure(pid_t pid, const char *name)
{
	const char *label = text_of("\n%s:", name);
	return strtol(strstr(file_text(text_of("/proc/%d/smaps_rollup", pid)), label) + strlen(label), NULL,
		      10) *
	       1024;
}

static int64_t rss_of(pid_t pid)
{
	return kernel_figure(pid, "Rss");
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

/** The snapshot of a process that sleeps, which must add up to the kernel's RSS and leave that as it was. */
static json_t *exact_snapshot(pid_t pid)
{
	int64_t rss = rss_of(pid);
	json_t *report = SNAPSHOT(text_of("%d", pid));
	assert_int_equal(rss_of(pid), rss);
	assert_int_equal(number_at(report, "rss.total_bytes"), rss);
	assert_int_equal(ledger_sum(report), rss);
	assert_true(json_is_false(value_at(report, "rss.approximate")));
	return report;
}

static void assert_follows_long_fast_bins(const char *program)
{
	struct process *hoarder = START(program, "jumbled");
	json_t *own = await_hoarder(hoarder), *report = exact_snapshot(hoarder->pid);
	assert_int_equal(json_array_size(value_at(report, "rss.notes")), 0);
	assert_int_equal(sum_of_arenas(report, "free_bytes"), number_at(own, "free"));
}

static void assert_agrees_with_glibc(const char *program)
{
	assert_follows_long_fast_bins(program);
	struct process *hoarder = START(program, "sparse");
	json_t *own = await_hoarder(hoarder), *report = exact_snapshot(hoarder->pid);
	assert_ledger_adds_up(report);
	assert_int_equal(json_array_size(value_at(report, "rss.notes")), 0);
	assert_int_equal(sum_of_arenas(report, "committed_bytes"), number_at(own, "committed"));
	assert_int_equal(sum_of_arenas(report, "free_bytes"), number_at(own, "free"));
	assert_true(sum_of_arenas(report, "cached_bytes") >= 7L * (1008 + 48));
	assert_string_equal(string_at(report, "arenas.2.name"), "mmapped");
	assert_int_equal(number_at(report, "arenas.2.live_bytes"), MIB + 4096);
	assert_non_null(finding_in(report, "trimmable"));
	process_send(hoarder, "");
	process_expect(hoarder, "trimmed 1");
	// Its block of a mebibyte has gone too.
	int64_t returned = number_at(report, "rss.total_bytes") - rss_of(hoarder->pid) - MIB;
	assert_in_range(number_at(report, "rss.returnable_bytes"), returned - MIB, returned + MIB);
}

TEST(glibc_agrees_with_mallinfo_and_with_malloc_trim)
{
	assert_agrees_with_glibc(hoarder_path());
	assert_agrees_with_glibc(build("fixtures/hoarder.c", "cc -O2 -static -s -pthread {src} -o {out}"));
}

static void assert_agrees_with_glibc_of(const char *release)
{
	const char *root = text_of("%s/glibc-%s", getenv("TEST_TOOLS"), release);
	require(text_of("[ -d '%s' ]", root), "another Debian release's glibc, which `make test` fetches");
	const char *compile =
		text_of("cc -O2 -s -pthread --sysroot=%1$s -idirafter /usr/include -idirafter "
			"/usr/include/x86_64-linux-gnu -B%1$s/usr/lib/x86_64-linux-gnu {src} -o {out}",
			root);
	const char *libraries = text_of("%s/usr/lib/x86_64-linux-gnu", root);
	const char *shared = build(
		"fixtures/hoarder.c",
		text_of("%1$s -Wl,-rpath=%2$s,--dynamic-linker=%2$s/ld-linux-x86-64.so.2", compile, libraries));
	assert_agrees_with_glibc(shared);
	// The compiler's unwinder, which is never called, may need a newer glibc.
	assert_agrees_with_glibc(build("fixtures/hoarder.c",
				       text_of("%s -static -Wl,--unresolved-symbols=ignore-all", compile)));
	FINISH(MEMSPY_RUN(shared, "sparse"), 0);
	json_t *report = REPORT(RECORDING);
	assert_true(number_at(report, "totals.calls") >= 100000);
	assert_ledger_adds_up(report);
}

TEST(so_does_glibc_2_31)
{
	assert_agrees_with_glibc_of("bullseye");
}

TEST(so_does_glibc_2_41)
{
	assert_agrees_with_glibc_of("trixie");
}

TEST(a_block_with_a_mapping_of_its_own_is_found_as_glibc_2_43_writes_it)
{
	struct process *hoarder = START(hoarder_path(), "as-2.43");
	await_hoarder(hoarder);
	assert_int_equal(number_at(exact_snapshot(hoarder->pid), "arenas.2.live_bytes"), MIB + 4096);
}

TEST(glibcs_system_calls_are_operations_on_its_arenas)
{
	struct process *spy = MEMSPY_RUN(hoarder_path(), "sparse");
	process_expect(spy, "ready");
	process_send(spy, "");
	FINISH(spy, 0);
	json_t *report = REPORT(RECORDING);
	assert_true(number_at(report, "arenas.0.operations.alloc.bytes") >= 50000L * 1000);
	assert_true(number_at(report, "arenas.1.operations.commit.bytes") >= 50000L * 1000);
	for (int arena = 0; arena < 2; arena++)
		assert_true(number_at(report, text_of("arenas.%d.operations.purge_forced.bytes", arena)) >
			    40L * MIB);
	assert_string_equal(string_at(report, "arenas.2.name"), "mmapped");
	assert_int_equal(number_at(report, "arenas.2.operations.dalloc.bytes"), MIB + 4096);
	const json_t *events = value_at(report, "extent_events"),
		     *last = json_array_get(events, json_array_size(events) - 1);
	assert_string_equal(string_at(last, "call"), "malloc_trim");
	assert_string_equal(string_at(last, "cause"), "explicit");
}

static json_t *sabotaged_snapshot(pid_t pid, const char *sabotage)
{
	return json_of(FINISH(START_SABOTAGED(sabotage, memspy_path(), "snapshot", "--format=json",
					      text_of("%d", pid)),
			      0)
			       ->out->str);
}

/** Without PAGEMAP_SCAN. */
static json_t *snapshot_on_an_old_kernel(pid_t pid)
{
	return sabotaged_snapshot(pid, "SABOTAGE_AGES_KERNEL=1");
}

TEST(pages_that_the_kernel_is_moving_are_resident)
{
	struct process *hoarder = START(hoarder_path(), "sparse");
	await_hoarder(hoarder);
	json_t *report = sabotaged_snapshot(hoarder->pid, "SABOTAGE_MOVES_PAGES=1");
	assert_true(
		json_equal(value_at(report, "rss.parts"), value_at(exact_snapshot(hoarder->pid), "rss.parts")));
	assert_true(json_is_false(value_at(report, "rss.approximate")));
}

TEST(terabytes_of_reservations_cost_nothing_and_outsiders_are_named)
{
	struct process *hoarder = START(hoarder_path(), "vast");
	await_hoarder(hoarder);
	json_t *report = exact_snapshot(hoarder->pid);
	assert_in_range(number_at(report, "rss.parts.other_anonymous"), 64L * MIB, 65L * MIB);
	assert_true(number_at(report, "mappings.0.bytes") >= 1L << 44);
	assert_contains(finding_in(report, "outside-allocators"), string_at(report, "mappings.0.address"));
	assert_true(json_equal(value_at(snapshot_on_an_old_kernel(hoarder->pid), "rss.parts"),
			       value_at(report, "rss.parts")));
}

TEST(pages_shared_after_a_fork_are_counted_and_stay_shared)
{
	struct process *hoarder = START(hoarder_path(), "forked");
	json_t *own = await_hoarder(hoarder);
	int64_t shared = kernel_figure(hoarder->pid, "Shared_Dirty");
	json_t *report = exact_snapshot(hoarder->pid);
	assert_ledger_adds_up(report);
	assert_int_equal(sum_of_arenas(report, "free_bytes"), number_at(own, "free"));
	assert_in_range(number_at(report, "rss.shared_bytes"), 45L * MIB, shared);
	assert_true(json_equal(value_at(snapshot_on_an_old_kernel(hoarder->pid), "rss.parts"),
			       value_at(report, "rss.parts")));
	assert_contains(FINISH(MEMSPY("snapshot", text_of("%d", hoarder->pid)), 0)->out->str, "since a fork");
	// Pages of a program that has just been built count as dirty too, until they are written back.
	assert_true(kernel_figure(hoarder->pid, "Shared_Dirty") >= number_at(report, "rss.shared_bytes"));
}

TEST(huge_pages_are_resident_though_barely_touched)
{
	struct process *hoarder = START(hoarder_path(), "huge");
	await_hoarder(hoarder);
	require(text_of("[ %ld -gt 0 ]", kernel_figure(hoarder->pid, "AnonHugePages")),
		"transparent huge pages");
	// The kernel may make more of them at any time.
	json_t *report = SNAPSHOT(text_of("%d", hoarder->pid));
	assert_ledger_adds_up(report);
	assert_in_range(number_at(report, "rss.huge_bytes"), 2L * MIB, number_at(report, "rss.parts.live"));
	assert_contains(FINISH(MEMSPY("snapshot", text_of("%d", hoarder->pid)), 0)->out->str,
			"in transparent huge pages");
}

TEST(swapped_pages_are_told_apart_and_stay_in_swap)
{
	require("[ $(wc -l </proc/swaps) -gt 1 ]", "swap");
	struct process *hoarder = START(hoarder_path(), "swapped");
	await_hoarder(hoarder);
	int64_t swapped = kernel_figure(hoarder->pid, "Swap");
	assert_true(swapped > 8L * MIB);
	json_t *report = exact_snapshot(hoarder->pid);
	assert_int_equal(number_at(report, "rss.swapped_bytes"), swapped);
	assert_int_equal(kernel_figure(hoarder->pid, "Swap"), swapped);
	assert_true(json_is_true(value_at(report, "rss.partial")));
	assert_contains(FINISH(MEMSPY("snapshot", text_of("%d", hoarder->pid)), 0)->out->str,
			"more is in swap");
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

TEST(its_mappings_and_purges_come_from_its_system_calls)
{
	const char *const cases[][3] = {
		{ "mimalloc", PUPPET_BUILD " -Wl,--no-as-needed -lmimalloc", "MIMALLOC_DECOMMIT_DELAY=0" },
		{ "tcmalloc", PUPPET_BUILD " -Wl,--no-as-needed -ltcmalloc_minimal",
		  "TCMALLOC_AGGRESSIVE_DECOMMIT=1" },
		{ "musl",
		  "musl-gcc -O2 -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu {src} -o "
		  "{out}",
		  "A=" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
		struct process *spy = RUN_PUPPET("env", cases[i][2], build("fixtures/puppet.c", cases[i][1]));
		for (int block = 0; block < 2; block++) {
			puppet_do(spy, "leak 1 %d", 40 * MIB);
			puppet_do(spy, "touch %d", 40 * MIB);
		}
		puppet_do(spy, "release 1");
		FINISH(spy, 0);
		json_t *report = REPORT(RECORDING);
		const json_t *arena = NULL;
		for (size_t j = 0; !arena || strcmp(string_at(arena, "allocator"), cases[i][0]) != 0; j++)
			assert_non_null(arena = value_at(report, text_of("arenas.%zu", j)));
		assert_true(number_at(arena, "operations.alloc.bytes") >= 80L * MIB);
		assert_true(number_at(arena, "purged_bytes") >= 40L * MIB);
		assert_in_range(number_at(report, "rss.parts.live"), 40L * MIB, 41L * MIB);
		assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
		assert_contains(string_at(report, "rss.notes.0"), cases[i][0]);
	}
}

TEST(a_main_arena_in_pieces_is_read_whole)
{
	struct process *hoarder = START(hoarder_path(), "walled");
	json_t *own = await_hoarder(hoarder), *report = exact_snapshot(hoarder->pid);
	assert_true(number_at(report, "arenas.0.extent_count") > 1);
	assert_ledger_adds_up(report);
	assert_int_equal(sum_of_arenas(report, "committed_bytes"), number_at(own, "committed"));
	assert_int_equal(sum_of_arenas(report, "free_bytes"), number_at(own, "free"));
}

TEST(resized_aligned_blocks_count_and_data_that_looks_like_chunks_does_not)
{
	struct process *hoarder = START(hoarder_path(), "mimicry");
	json_t *own = await_hoarder(hoarder), *report = exact_snapshot(hoarder->pid);
	assert_int_equal(sum_of_arenas(report, "committed_bytes"), number_at(own, "committed"));
	assert_in_range(number_at(report, "rss.parts.live"), 20L * MIB, 21L * MIB);
	assert_in_range(number_at(report, "rss.parts.other_anonymous"), 16L * MIB, 17L * MIB);
	assert_int_equal(json_array_size(value_at(report, "rss.notes")), 0);
}

TEST(pinned_pages_are_found_with_no_reader_too)
{
	FINISH(MEMSPY_RUN(build("fixtures/pinner.c", "musl-gcc -O2 {src} -o {out}")), 0);
	assert_contains(finding_in(REPORT(RECORDING), "pinned-pages"), "pinned by main");
}

TEST(stacks_are_found_between_guard_pages_in_one_mapping)
{
	const char *program = build("fixtures/huddle.c", PUPPET_BUILD);
	require(text_of("'%s' </dev/null", program), "Linux 6.13");
	json_t *report = SNAPSHOT(text_of("%d", puppet_ready(START(program))->pid));
	assert_in_range(number_at(report, "rss.parts.stacks"), 3L * MIB, 4L * MIB);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(glibc_agrees_with_mallinfo_and_with_malloc_trim),
		CASE(so_does_glibc_2_31),
		CASE(so_does_glibc_2_41),
		CASE(a_block_with_a_mapping_of_its_own_is_found_as_glibc_2_43_writes_it),
		CASE(glibcs_system_calls_are_operations_on_its_arenas),
		CASE(pages_that_the_kernel_is_moving_are_resident),
		CASE(terabytes_of_reservations_cost_nothing_and_outsiders_are_named),
		CASE(pages_shared_after_a_fork_are_counted_and_stay_shared),
		CASE(huge_pages_are_resident_though_barely_touched),
		CASE(swapped_pages_are_told_apart_and_stay_in_swap),
		CASE(the_site_that_pins_pages_ranks_first),
		CASES_FOR_BOTH_PROBES(untouched_memory_is_not_resident),
		CASES_FOR_BOTH_PROBES(blocks_from_before_the_attach_have_a_class_and_no_site),
		CASE(a_corrupt_heap_gives_a_partial_result),
		CASE(only_pages_that_fault_count_as_touched_again),
		CASE(heaps_of_another_shape_are_not_called_outsiders),
		CASE(locked_pages_are_not_promised),
		CASE(real_programs_add_up),
		CASE(an_allocator_with_no_reader_says_what_is_not_known),
		CASES_FOR_BOTH_PROBES(its_mappings_and_purges_come_from_its_system_calls),
		CASE(a_main_arena_in_pieces_is_read_whole),
		CASE(resized_aligned_blocks_count_and_data_that_looks_like_chunks_does_not),
		CASE(pinned_pages_are_found_with_no_reader_too),
		CASE(stacks_are_found_between_guard_pages_in_one_mapping),
	};
	return RUN_CASES(cases);
}
