#include "report/report.h"

const struct report_format report_formats[] = {
	{ "text", { NULL }, report_text, report_text_diff, report_text_list, .needs_sites = false },
	{ "json", { ".json" }, report_json, report_json, report_json_list, .needs_sites = false },
	{ "pprof",
	  { ".pb.gz", ".pprof" },
	  report_pprof,
	  .whole_stacks = 200000,
	  .needs_sites = true,
	  .is_binary = true },
	{ "folded", { ".folded" }, report_folded, .whole_stacks = 20000, .needs_sites = true },
	{ "flamegraph", { ".svg" }, report_flamegraph, .needs_sites = true },
	{ "html", { ".html", ".htm" }, report_html, .needs_sites = false },
	{ "massif",
	  { ".massif" },
	  report_massif,
	  .keys = "live total peak growth resident pinned lost",
	  .needs_sites = true },
	{ "jeprof",
	  { ".heap" },
	  report_jeprof,
	  .whole_stacks = 20000,
	  .keys = "live total calls",
	  .needs_sites = true },
	{ "trace", { ".trace.json" }, report_trace, .needs_sites = true },
	{},
};

const struct report_format *report_format_for_path(const char *path)
{
	g_autofree char *lower = g_ascii_strdown(path, -1);
	const struct report_format *found = report_formats;
	// The last that fits counts: a trace is JSON too.
	for (const struct report_format *format = report_formats; format->name; format++)
		for (const char *const *suffix = format->suffixes; *suffix; suffix++)
			found = g_str_has_suffix(lower, *suffix) ? format : found;
	return found;
}
