/* Each export, read back by the tool that it is for. */
#include "support/support.h"

#define HOSTILE_NAME "</script><b>x; y\"&"
#define HOSTILE_BUILD                                                                                          \
	"cc -O2 -pthread -Wl,--build-id {src} -o plain && objcopy --redefine-sym 'leak_others=" HOSTILE_NAME   \
	"' plain {out}"

static int64_t live_bytes;

static void record(const char *file)
{
	FINISH(SHELL("printf 'leak 100 30000\\nleak-others 10 10000\\ndescend 5 1000\\nchurn 2 100000000\\n' | "
		     "\"$MEMSPY\" run --batch -o %s '%s'",
		     file, build("fixtures/puppet.c", HOSTILE_BUILD)),
	       0);
	live_bytes = number_at(REPORT(file), "totals.live_bytes");
	assert_int_equal(live_bytes, 3102000);
}

/** Exports a new recording to the file "export", and returns what @reader prints. */
static const char *read_back(const char *format, const char *reader)
{
	record(RECORDING);
	FINISH(MEMSPY("report", "--format", format, "-o", "export", RECORDING), 0);
	return FINISH(SHELL("%s", reader), 0)->out->str;
}

#define PPROF "HOME=$PWD PPROF_TMPDIR=$PWD go tool pprof -symbolize=none -unit=B "

TEST(pprof_reads_and_merges)
{
	const char *top = read_back("pprof", PPROF "-top -nodefraction=0 export");
	assert_contains(top, "of 3102000B total");
	assert_contains(top, "Type: inuse_space");
	assert_contains(top, HOSTILE_NAME);
	assert_contains(FINISH(SHELL(PPROF "-top -sample_index=alloc_space export"), 0)->out->str,
			"of 203102000B total");
	const char *raw = FINISH(SHELL(PPROF "-raw export"), 0)->out->str;
	assert_contains(raw, "alloc_objects/count alloc_space/bytes inuse_objects/count inuse_space/bytes");
	assert_contains(
		raw, g_strchomp(FINISH(SHELL("readelf -n '%s' | awk '/Build ID/ {printf \"%%s\", $3}' | grep .",
					     build("fixtures/puppet.c", HOSTILE_BUILD)),
				       0)
					->out->str));
	record("other");
	FINISH(MEMSPY("report", "--format=pprof", "-o", "second", "other"), 0);
	assert_contains(FINISH(SHELL(PPROF "-top export second"), 0)->out->str, "of 6204000B total");
	assert_contains(FINISH(SHELL(PPROF "-tags export second"), 0)->out->str, "host:");
}

TEST(a_choice_of_weight_or_of_top_sites_changes_no_total_unseen)
{
	record(RECORDING);
	FINISH(MEMSPY("report", "--format=pprof", "--by=largest", "--top=1", "-o", "export", RECORDING), 0);
	assert_contains(FINISH(SHELL(PPROF "-top export"), 0)->out->str, "of 100041000B total");
	assert_contains(FINISH(SHELL(PPROF "-top -sample_index=inuse_space -tagfocus pid=%ld export",
				     number_at(REPORT(RECORDING), "process.pid")),
			       0)
				->out->str,
			"100% of 3102000B total");
	assert_refusal(MEMSPY("report", "--format=jeprof", "--by=peak", RECORDING), 125, "cannot be weighed");
	assert_refusal(MEMSPY("report", "--format=massif", "--by=calls", RECORDING), 125, "cannot be weighed");
	const char *picture =
		FINISH(MEMSPY("report", "--format=flamegraph", "--top=1", "--filter=leak_blocks", RECORDING), 0)
			->out->str;
	assert_contains(picture, "matching leak_blocks, 2.9 MiB in all");
	assert_contains(picture, " width=\"1200\" height=");
}

TEST(metrics_add_up_and_replace_no_recording)
{
	FINISH(MEMSPY_RUN("--metrics=memspy.prom", build("fixtures/brancher.c", PUPPET_BUILD), "5000", "keep"),
	       0);
	assert_int_equal(
		strtol(FINISH(SHELL("awk '/^memspy_site/ {sum += $NF} END {print sum}' memspy.prom"), 0)
			       ->out->str,
		       NULL, 10),
		5000 * 16 + 1234);
	assert_refusal(MEMSPY("run", "--metrics", RECORDING, "true"), 125, "is a recording");
	assert_refusal(MEMSPY("run", "--metrics=./same", "-o", "same", "true"), 125, "a file of its own");
}

TEST(flamegraph_pl_reads_folded_stacks)
{
	const char *picture = read_back("folded", "perl $(find /usr -name flamegraph.pl | head -1) export");
	assert_contains(picture, "all (3,102,000 samples");
	assert_contains(picture, "leak_blocks (3,000,000 samples");
}

TEST(jeprof_needs_no_binary)
{
	const char *text = read_back("jeprof", "jeprof --text --show_bytes export");
	assert_contains(text, "Total: 3102000 B");
	assert_contains(text, "leak_blocks");
}

TEST(ms_print_reads_massif)
{
	const char *text = read_back("massif", "ms_print export");
	assert_contains(text, "100.00% (3,102,000B)");
	assert_contains(text, "leak_blocks");
}

TEST(a_trace_has_counters_and_operations)
{
	const json_t *events = value_at(json_of(read_back("trace", "cat export")), "traceEvents");
	int64_t last_live_bytes = 0, releases = 0;
	for (size_t i = 0; i < json_array_size(events); i++) {
		const json_t *event = json_array_get(events, i);
		if (strcmp(string_at(event, "ph"), "C") == 0 && strcmp(string_at(event, "name"), "heap") == 0)
			last_live_bytes = number_at(event, "args.live_bytes");
		releases += strcmp(string_at(event, "name"), "dalloc") == 0;
	}
	assert_int_equal(last_live_bytes, live_bytes);
	assert_int_equal(releases, 2);
}

/** The document once Chromium has loaded it. It can reach no host. */
static const char *document_of(const char *file)
{
	return FINISH(SHELL("HOME=$PWD chromium --headless --no-sandbox --disable-gpu "
			    "--disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND' "
			    "--user-data-dir=profile --dump-dom \"file://$PWD/%s\"",
			    file),
		      0)
		->out->str;
}

/** The export once Chromium has run @script in it. */
static const char *in_browser(const char *file, const char *closing_tag, const char *script)
{
	g_autoptr(GString) page = g_string_new(file_text("export"));
	g_string_insert(page, g_strrstr(page->str, closing_tag) - page->str,
			text_of("<script>%s</script>", script));
	file_write(file, page->str);
	return document_of(file);
}

#define ZOOM_SCRIPT                                                                                            \
	"const widthOf = name => [...document.querySelectorAll('title')].filter(t => "                         \
	"t.textContent.startsWith(name))"                                                                      \
	".map(t => t.parentNode).find(g => g.querySelector('rect'));"                                          \
	"const box = widthOf('descend'), before = box.getBoundingClientRect().width;"                          \
	"box.querySelector('rect').dispatchEvent(new MouseEvent('click', {bubbles: true}));"                   \
	"document.documentElement.setAttribute('zoomed', widthOf('descend').getBoundingClientRect().width > "  \
	"100 * before);"

#define SEARCH_AND_SORT_SCRIPT                                                                                 \
	"const search = document.getElementById('flame-search'), sites = document.getElementById('sites');"    \
	"search.value = 'LEAK_BL'; search.dispatchEvent(new Event('input'));"                                  \
	"[...sites.tHead.rows[0].cells].find(cell => cell.textContent == 'total').click();"                    \
	"document.documentElement.setAttribute('sorted', "                                                     \
	"sites.tBodies[0].rows[0].textContent.includes('churn_blocks'));"

TEST(the_page_works_in_a_browser_and_names_stay_text)
{
	const char *page = read_back("html", "cat export");
	assert_lacks(page, "src=\"http");
	assert_lacks(page, "<b>x");
	const char *document = in_browser("page.html", "</html>", ZOOM_SCRIPT SEARCH_AND_SORT_SCRIPT);
	assert_contains(document, "Matched: 96.8%");
	assert_contains(document, "sorted=\"true\"");
	static const char *const parts[] = { "<h2>RSS", "<h2>Arenas", "dalloc" };
	for (size_t i = 0; i < G_N_ELEMENTS(parts); i++)
		assert_contains(document, parts[i]);
	assert_contains(document, "zoomed=\"true\"");
	assert_contains(document, "&lt;/script&gt;&lt;b&gt;x");
	assert_lacks(document, "<b>x");
}

TEST(the_page_has_a_timeline_once_there_are_samples)
{
	struct process *spy = RUN_PUPPET("--interval=50ms", puppet_path());
	await(process_finish(SHELL("\"$MEMSPY\" report --format html " RECORDING " | grep -q '>live heap<'")) ==
	      0);
	FINISH(spy, 0);
}

TEST(the_page_has_the_findings)
{
	struct process *hoarder = puppet_ready(START(build("fixtures/hoarder.c", PUPPET_BUILD), "sparse"));
	const char *page =
		FINISH(MEMSPY("snapshot", "--format=html", text_of("%d", hoarder->pid)), 0)->out->str;
	assert_contains(page, "<h2>Findings");
	assert_contains(page, "malloc_trim(0) would return");
}

TEST(the_flame_graph_zooms_in_a_browser)
{
	assert_contains(read_back("flamegraph", "cat export"), "leak_blocks");
	const char *document = in_browser("picture.svg", "</svg>", ZOOM_SCRIPT);
	assert_lacks(document, "parsererror");
	assert_contains(document, "zoomed=\"true\"");
}

TEST(promtool_accepts_the_metrics)
{
	const char *promtool = text_of("%s/usr/bin/promtool", getenv("TEST_TOOLS"));
	require(text_of("[ -x '%s' ]", promtool), "promtool, which tests/tools.sh unpacks");
	struct process *puppet = puppet_start(build("fixtures/puppet.c", HOSTILE_BUILD));
	struct process *spy = memspy_attach(puppet->pid, "--metrics=memspy.prom");
	puppet_do(puppet, "leak-others 10 1000");
	for (int depth = 0; depth < 40; depth++)
		puppet_do(puppet, "descend %d 10", depth);
	memspy_detach(spy);
	FINISH(SHELL("'%s' check metrics <memspy.prom", promtool), 0);
	assert_contains(file_text("memspy.prom"), "} 10800\n");
	assert_contains(file_text("memspy.prom"), "part=\"free_pinned\"");
	assert_contains(file_text("memspy.prom"), "\nmemspy_arena_resident_bytes{");
	assert_contains(file_text("memspy.prom"), "\nmemspy_arena_purged_bytes_total{");
	assert_true(count_lines(file_text("memspy.prom")) < 200);
}

TEST(exports_behave_in_pipes_and_on_terminals)
{
	record(RECORDING);
	struct process *on_terminal =
		FINISH(SHELL("script -qec '\"$MEMSPY\" report --format pprof " RECORDING "' /dev/null"), 125);
	assert_contains(on_terminal->out->str, "terminal");
	assert_string_equal(
		FINISH(SHELL("\"$MEMSPY\" report --format html " RECORDING " | head -c 1"), 0)->err->str, "");
	file_write("export", "older");
	assert_refusal(SHELL("ulimit -f 1; exec \"$MEMSPY\" report --format html -o export " RECORDING), 125,
		       "export");
	assert_string_equal(file_text("export"), "older");
}

TEST(pprof_has_the_lines)
{
	FINISH(SHELL("echo 'leak 3 100' | \"$MEMSPY\" run --batch -o " RECORDING " '%s'", puppet_path()), 0);
	FINISH(MEMSPY("report", "--format=pprof", "-o", "export", RECORDING), 0);
	json_t *report = REPORT(RECORDING);
	assert_contains(FINISH(SHELL(PPROF "-top -lines export"), 0)->out->str,
			text_of("puppet.c:%ld\n",
				number_at(frame_of(report, only_site_in(report, "leak_blocks"), 0), "line")));
}

/** Go carries the viewer of chrome://tracing, which Debian's Chromium lacks. */
#define VIEWER_FOLDER "\"$(go env GOROOT)\"/src/cmd/trace/static"

TEST(chromes_trace_viewer_reads_the_trace)
{
	require("[ -e " VIEWER_FOLDER "/trace_viewer_full.html ]", "the trace viewer in Go's sources");
	read_back("trace", text_of("{ echo '<script>'; cat " VIEWER_FOLDER
				   "/webcomponents.min.js; echo '</script>'; cat " VIEWER_FOLDER
				   "/trace_viewer_full.html; echo \"<script>const trace = atob('$(base64 -w0 "
				   "export)');\"; cat '%s'; echo '</script>'; } >viewer.html",
				   source_path("fixtures/read_trace.js")));
	const char *model = document_of("viewer.html");
	json_t *report = REPORT(RECORDING);
	assert_contains(model, "\nwarnings 0\n");
	assert_contains(model, text_of("\nprocess %ld puppet\n", number_at(report, "process.pid")));
	assert_contains(model, text_of("\ncounter heap live_bytes %ld\n", live_bytes));
	assert_contains(model, "\ncounter rss bytes ");
	assert_lacks(model, "\ncounter rss bytes 0\n");
	assert_contains(model, text_of("\ncounter arena glibc 0 committed_bytes %ld\n",
				       number_at(report, "arenas.0.committed_bytes")));
	static const char *const operations[] = { "alloc", "dalloc" };
	const json_t *events = value_at(report, "extent_events");
	for (size_t i = 0; i < G_N_ELEMENTS(operations); i++) {
		int64_t calls = 0, size_bytes = 0;
		for (size_t j = 0; j < json_array_size(events); j++) {
			bool counts =
				strcmp(string_at(json_array_get(events, j), "operation"), operations[i]) == 0;
			calls += counts;
			size_bytes += counts ? number_at(json_array_get(events, j), "bytes") : 0;
		}
		assert_contains(model, text_of("\noperation %s %ld %ld\n", operations[i], calls, size_bytes));
	}
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(pprof_reads_and_merges),
		CASE(a_choice_of_weight_or_of_top_sites_changes_no_total_unseen),
		CASE(metrics_add_up_and_replace_no_recording),
		CASE(flamegraph_pl_reads_folded_stacks),
		CASE(jeprof_needs_no_binary),
		CASE(ms_print_reads_massif),
		CASE(a_trace_has_counters_and_operations),
		CASE(the_page_works_in_a_browser_and_names_stay_text),
		CASE(the_page_has_a_timeline_once_there_are_samples),
		CASE(the_page_has_the_findings),
		CASE(the_flame_graph_zooms_in_a_browser),
		CASE(promtool_accepts_the_metrics),
		CASE(exports_behave_in_pipes_and_on_terminals),
		CASE(pprof_has_the_lines),
		CASE(chromes_trace_viewer_reads_the_trace),
	};
	return RUN_CASES(cases);
}
