#include "report/report.h"

const struct report_format report_formats[] = {
	{ "text", report_text, report_text_diff, report_text_list, .needs_sites = false },
	{ "json", report_json, report_json, report_json_list, .needs_sites = false },
	{ "pprof", report_pprof, .whole_stacks = 200000, .needs_sites = true, .is_binary = true },
	{ "folded", report_folded, .whole_stacks = 20000, .needs_sites = true },
	{ "flamegraph", report_flamegraph, .needs_sites = true },
	{ "html", report_html, .needs_sites = false },
	{ "massif", report_massif, .keys = "live total peak growth resident pinned lost", .needs_sites = true },
	{ "jeprof", report_jeprof, .whole_stacks = 20000, .keys = "live total calls", .needs_sites = true },
	{ "trace", report_trace, .needs_sites = true },
	{ 0 },
};
