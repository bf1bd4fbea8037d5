#include "report/formats.h"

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

/** The first that fits counts. */
static const struct suffix {
	const char *text;
	report_writer *write;
} suffixes[] = {
	{ ".trace.json", report_trace }, { ".json", report_json },     { ".pb.gz", report_pprof },
	{ ".pprof", report_pprof },      { ".folded", report_folded }, { ".svg", report_flamegraph },
	{ ".html", report_html },        { ".htm", report_html },      { ".massif", report_massif },
	{ ".heap", report_jeprof },
};

const struct report_format *report_format_for_path(const char *path)
{
	g_autofree char *lower = g_ascii_strdown(path, -1);
	for (const struct suffix *suffix = suffixes; suffix < suffixes + G_N_ELEMENTS(suffixes); suffix++)
		for (const struct report_format *format = report_formats; format->name; format++)
			if (format->write == suffix->write && g_str_has_suffix(lower, suffix->text))
				return format;
	return report_formats;
}
