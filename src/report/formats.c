#include "report/report.h"

const struct report_format report_formats[] = {
	{ "text", report_text, report_text_diff, report_text_list, false, false },
	{ "json", report_json, report_json, report_json_list, false, false },
	{ "pprof", report_pprof, .needs_sites = true, .is_binary = true },
	{ "folded", report_folded, .needs_sites = true },
	{ "flamegraph", report_flamegraph, .needs_sites = true },
	{ "html", report_html, .needs_sites = false },
	{ "massif", report_massif, .needs_sites = true },
	{ "jeprof", report_jeprof, .needs_sites = true },
	{ "trace", report_trace, .needs_sites = true },
	{ 0 },
};
