/* `memspy report`. */
#include "support/support.h"

static void record_three_sites(void)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak-others 1 9000");
	puppet_do(spy, "release 1");
	puppet_do(spy, "leak 5 100");
	puppet_do(spy, "churn 200 50");
	FINISH(spy, 0);
}

TEST(each_key_ranks_by_its_figure)
{
	record_three_sites();
	static const char *const firsts[][2] = {
		{ "live", "leak_blocks" },    { "total", "churn_blocks" }, { "calls", "churn_blocks" },
		{ "largest", "leak_others" }, { " Peak", "leak_others" },  { "temporary", "churn_blocks" },
		{ "growth", "leak_blocks" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(firsts); i++) {
		json_t *report = REPORT("--by", firsts[i][0], "--top", "1", RECORDING);
		assert_int_equal(json_array_size(value_at(report, "sites")), 1);
		assert_string_equal(string_at(frame_of(report, value_at(report, "sites.0"), 0), "function"),
				    firsts[i][1]);
		const char *text =
			FINISH(MEMSPY("report", RECORDING, "--by", firsts[i][0], "--top=1"), 0)->out->str;
		assert_contains(text, firsts[i][1]);
		assert_lacks(text, "#2");
	}
}

TEST(json_has_each_of_many_sites_once)
{
	enum { SITES = 20000 };
	FINISH(MEMSPY_RUN(build("fixtures/brancher.c", PUPPET_BUILD), text_of("%d", SITES), "keep"), 0);
	json_t *report = REPORT("--heap=malloc", RECORDING), *site = NULL;
	g_autoptr(GHashTable) stacks = g_hash_table_new_full(g_str_hash, g_str_equal, free, NULL);
	size_t i = 0;
	json_array_foreach (value_at(report, "sites"), i, site) {
		assert_int_equal(number_at(site, "live_bytes"), i ? 16 : 1234);
		assert_true(g_hash_table_add(stacks, json_dumps(value_at(site, "stack"), 0)));
	}
	assert_int_equal(i, SITES + 1);
	assert_int_equal(number_at(report, "sites.0.largest_blocks.0.bytes"), 1234);
}

TEST(the_filter_looks_at_functions_files_and_modules)
{
	record_three_sites();
	static const struct {
		const char *text;
		size_t sites;
	} filters[] = { { "LEAK_", 2 },    { "churn_blocks ", 1 }, { "obey", 3 },
			{ "puppet.c", 3 }, { "libc.so", 3 },       { "absent", 0 } };
	for (size_t i = 0; i < G_N_ELEMENTS(filters); i++) {
		json_t *report = REPORT("--filter", filters[i].text, RECORDING);
		assert_int_equal(json_array_size(value_at(report, "sites")), filters[i].sites);
		assert_int_equal(number_at(report, "totals.calls"), 206);
	}
	assert_contains(FINISH(MEMSPY("report", "--filter=leak", RECORDING), 0)->out->str,
			"2 sites matching \"leak\" with 500 B live");
}

TEST(the_text_has_the_figures_and_the_stack)
{
	record_three_sites();
	const char *text = FINISH(MEMSPY("report", RECORDING), 0)->out->str;
	assert_contains(text, "Heap: 500 B live in 5 blocks, peak 8.8 KiB, 19.0 KiB allocated in all.");
	assert_contains(text, "#1  500 B live (100.0%) in 5 blocks");
	assert_contains(text, "9.8 KiB in 200 calls, 200 temporary");
	assert_contains(text, "      main  ");
	assert_int_equal(
		number_at(json_of(FINISH(MEMSPY("report", "--list", "--format=JSON", RECORDING), 0)->out->str),
			  "snapshots.0.calls"),
		206);
}

TEST(output_goes_whole_or_not_at_all)
{
	record_three_sites();
	file_write("report.txt", "older");
	assert_refusal(START("prlimit", "--fsize=100", memspy_path(), "report", "-o", "report.txt", RECORDING),
		       125, "File too large");
	assert_string_equal(file_text("report.txt"), "older");
	FINISH(MEMSPY("report", "-o", "report.txt", RECORDING), 0);
	assert_string_equal(file_text("report.txt"),
			    FINISH(SHELL("cat " RECORDING " | \"$MEMSPY\" report /dev/stdin"), 0)->out->str);
	assert_string_equal(FINISH(START("ls"), 0)->out->str, RECORDING "\nreport.txt\n");
	assert_refusal(SHELL("\"$MEMSPY\" report " RECORDING " >/dev/full"), 125, "No space left");

	struct process *unread = SHELL("read line; exec \"$MEMSPY\" report " RECORDING);
	close(unread->outputs[0]);
	unread->outputs[0] = -1;
	assert_string_equal(FINISH(unread, 0)->err->str, "");
}

TEST(the_targets_text_stays_text)
{
	const char *name = "a\033[2J\xff\"\xc2\x9b\xe2\x80\xa8";
	FINISH(START("objcopy", text_of("--redefine-sym=leak_others=%s", name), "--strip-debug", puppet_path(),
		     name),
	       0);
	struct process *spy = RUN_PUPPET(text_of("./%s", name));
	puppet_do(spy, "threads 1 10 %s", name);
	const char *outputs[] = { FINISH(spy, 0)->err->str, FINISH(MEMSPY("report", RECORDING), 0)->out->str,
				  FINISH(MEMSPY("report", "--format=json", RECORDING), 0)->out->str };
	for (size_t i = 0; i < G_N_ELEMENTS(outputs); i++)
		for (const char *at = outputs[i]; *at; at++)
			assert_true(g_ascii_isprint(*at) || strchr("\n\xef\xbf\xbd", *at)); /* with U+FFFD */
	assert_contains(outputs[1], "      a\\x1b[2J\\xff\"\\xc2\\x9b\\xe2\\x80\\xa8  ");
	assert_int_equal(total_in(json_of(outputs[2]), "a\033[2J\xef\xbf\xbd\"\xc2\x9b\xe2\x80\xa8", "bytes"),
			 30);
}

TEST(a_recording_of_each_released_version_opens)
{
	json_t *report = REPORT(source_path("recordings/version-1.memspy"));
	assert_int_equal(number_at(report, "snapshot.count"), 2);
	assert_int_equal(total_in(report, "leak_blocks", "live_bytes"), 4800);
	assert_contains(stack_of(report, only_site_in(report, "leak_blocks")), " leak_blocks obey serve main ");
	// Whatever is added to the report, what it said of this file stays.
	json_t *expected = json_of(file_text(source_path("recordings/version-1.json"))), *value = NULL;
	const char *key = NULL;
	json_object_foreach (expected, key, value) {
		json_t *now = json_object_get(report, key), *merged = json_deep_copy(now);
		if (json_is_object(value))
			json_object_update_recursive(merged, value);
		for (size_t i = 0; i < json_array_size(value); i++)
			json_object_update_recursive(json_array_get(merged, i), json_array_get(value, i));
		if (!json_equal(now, merged) || json_array_size(now) != json_array_size(value) ||
		    json_typeof(now) != json_typeof(value))
			fail_msg("\"%s\" has changed", key);
		json_decref(merged);
	}
}

TEST(the_name_of_the_output_chooses_the_format)
{
	record_three_sites();
	static const char *const names[][2] = { { "x.svg", "flamegraph" }, { "x.HTML", "html" },
						{ "x.json", "json" },      { "x.trace.json", "trace" },
						{ "x.pb.gz", "pprof" },    { "x.folded", "folded" },
						{ "x.massif", "massif" },  { "x.heap", "jeprof" },
						{ "x.svg.txt", "text" },   { "svg", "text" } };
	for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
		FINISH(MEMSPY("report", "-o", names[i][0], RECORDING), 0);
		FINISH(MEMSPY("report", "--format", names[i][1], "-o", "other.svg", RECORDING), 0);
		FINISH(START("cmp", names[i][0], "other.svg"), 0);
	}
	FINISH(MEMSPY("diff", "-o", "diff.json", RECORDING, RECORDING), 0);
	assert_int_equal(number_at(json_of(file_text("diff.json")), "totals.live_bytes"), 0);
	assert_refusal(MEMSPY("diff", "-o", "diff.svg", RECORDING, RECORDING), 125, "give --format");
	assert_refusal(MEMSPY("report", "--list", "-o", "list.svg", RECORDING), 125, "text or json");
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(each_key_ranks_by_its_figure),
		CASE(json_has_each_of_many_sites_once),
		CASE(the_filter_looks_at_functions_files_and_modules),
		CASE(the_text_has_the_figures_and_the_stack),
		CASE(output_goes_whole_or_not_at_all),
		CASE(the_targets_text_stays_text),
		CASE(a_recording_of_each_released_version_opens),
		CASE(the_name_of_the_output_chooses_the_format),
	};
	return RUN_CASES(cases);
}
