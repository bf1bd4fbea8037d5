/* What the text report and the closing summary both say first, and the rest of the summary. */
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>
#include <string.h>

enum { LINE_WIDTH = 80, NAME_WIDTH = 40, MAX_LISTED_MODULES = 3 };

static const char *text_at(const json_t *facts, const char *path)
{
	return json_string_value(facts_get(facts, path));
}

static void append_process(GString *out, const json_t *facts)
{
	append_escaped(out, text_at(facts, "process.name"));
	g_string_append_printf(out, " (%" PRIu64 "), %s", facts_number(facts, "process.pid"),
			       word_duration(facts_number(facts, "elapsed_ms")).text);
	const json_t *totals = facts_get(facts, "heaps.malloc");
	if (!totals) {
		g_string_append(out, "\nThe heap was NOT MEASURED: no allocator was found.\n");
		return;
	}
	uint64_t calls = facts_number(totals, "calls"), blocks = facts_number(totals, "live_blocks");
	uint64_t lost = facts_number(facts, "capture.lost_events");
	g_string_append_printf(out, ", %s allocation%s, %s event%s lost\n", word_count(calls).text,
			       plural(calls), word_count(lost).text, plural(lost));
	g_string_append_printf(out, "Heap: %s live in %s block%s, peak %s, %s allocated in all.\n",
			       word_bytes(facts_number(totals, "live_bytes")).text, word_count(blocks).text,
			       plural(blocks), word_bytes(facts_number(totals, "peak_bytes")).text,
			       word_bytes(facts_number(totals, "bytes")).text);
}

static void append_rss(GString *out, const json_t *facts)
{
	if (!facts_get(facts, "rss"))
		return;
	uint64_t total = facts_number(facts, "rss.total_bytes"), own = facts_number(facts, "rss.memspy_bytes");
	g_string_append_printf(out, "RSS: %s", word_bytes(total - MIN(own, total)).text);
	if (json_is_true(facts_get(facts, "capture.attached")) && facts_get(facts, "heaps"))
		g_string_append_printf(out, ", from %s at the attach",
				       word_bytes(facts_number(facts, "rss.first_bytes")).text);
	if (own)
		g_string_append_printf(out, "; memspy's buffers add %s", word_bytes(own).text);
	g_string_append(out, ".\n");
}

/** Each reason not to take the figures at face value. */
static const struct caveat {
	const char *path;
	const char *singular, *plural;
	const char *rest;
} caveats[] = {
	{ "capture.lost_events", "event was", "events were", "lost, so every figure may be wrong." },
	{ "capture.unseen_frees", "block was", "blocks were", "freed unseen: live figures may be too high." },
	{ "capture.truncated_stacks", "allocation has its stack", "allocations have their stacks",
	  "cut at 4,096 frames." },
	{ "capture.incomplete_stacks", "allocation has a stack", "allocations have stacks",
	  "that could not be unwound to the end." },
	{ "capture.untraced_children", "child process was", "child processes were",
	  "not traced; --follow does that." },
	{ "capture.unmeasured_programs", "program", "programs",
	  "that the process ran had no allocator to be found." },
	{ "process.execs", "exec has", "execs have", "freed all blocks; calls and peaks cover every program." },
};

static void append_caveats(GString *out, const json_t *facts)
{
	if (!facts_get(facts, "heaps"))
		return;
	if (json_is_true(facts_get(facts, "capture.attached")))
		g_string_append(out, "Blocks from before the attach are not in the heap's figures.\n");
	if (facts_get(facts, "process.forked_from"))
		g_string_append_printf(
			out, "The figures include what process %" PRIu64 " had done up to the fork.\n",
			facts_number(facts, "process.forked_from"));
	for (const struct caveat *caveat = caveats; caveat < caveats + G_N_ELEMENTS(caveats); caveat++) {
		uint64_t count = facts_number(facts, caveat->path);
		if (count)
			g_string_append_printf(out, "%s %s %s\n", word_count(count).text,
					       count == 1 ? caveat->singular : caveat->plural, caveat->rest);
	}
}

/** Cuts the last line of @out to LINE_WIDTH characters, and ends it. */
static void end_line(GString *out)
{
	const char *line = strrchr(out->str, '\n');
	line = line ? line + 1 : out->str;
	if (g_utf8_strlen(line, -1) > LINE_WIDTH) {
		g_string_truncate(out, (size_t)(g_utf8_offset_to_pointer(line, LINE_WIDTH - 3) - out->str));
		g_string_append(out, "...");
	}
	g_string_append_c(out, '\n');
}

static void append_probed(GString *out, const json_t *facts)
{
	const json_t *probed = facts_get(facts, "capture.probed");
	for (size_t i = 0; i < MIN(json_array_size(probed), MAX_LISTED_MODULES); i++) {
		const json_t *module = json_array_get(probed, i), *functions = facts_get(module, "functions");
		const char *path = text_at(module, "module");
		g_autofree char *file = g_path_get_basename(path ? path : "");
		g_string_append(out, "Probed ");
		append_escaped(out, text_at(module, "allocator"));
		g_string_append(out, " in ");
		append_escaped(out, file);
		g_string_append_printf(out, " (%zu ", json_array_size(functions));
		append_escaped(out, text_at(facts, "capture.probes"));
		g_string_append_printf(out, " probe%s):", plural(json_array_size(functions)));
		for (size_t j = 0; j < json_array_size(functions); j++) {
			g_string_append_c(out, ' ');
			append_escaped(out, json_string_value(json_array_get(functions, j)));
		}
		end_line(out);
	}
	if (json_array_size(probed) > MAX_LISTED_MODULES)
		g_string_append_printf(out, "The JSON report lists %zu more.\n",
				       json_array_size(probed) - MAX_LISTED_MODULES);
}

void report_overview(GString *out, const json_t *facts)
{
	append_process(out, facts);
	append_rss(out, facts);
	append_probed(out, facts);
	append_caveats(out, facts);
}

static void append_short_stack(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	snapshot_stack(snap, site, stack);
	for (guint i = 0; i < MIN(stack->len, LINE_WIDTH); i++) {
		const struct snapshot_frame *frame =
			SNAPSHOT_ROW(snap, frames, snapshot_frame, g_array_index(stack, uint32_t, i));
		g_string_append(out, i ? " < " : "");
		append_frame_name(out, frame, NAME_WIDTH);
		if (i == 0 && frame->file) {
			g_autofree char *file = g_path_get_basename(frame->file);
			g_string_append_c(out, ' ');
			append_escaped(out, file);
			g_string_append_printf(out, ":%u", frame->line);
		}
	}
	end_line(out);
}

void report_summary(GString *out, const struct snapshot *snap, enum site_counter counter)
{
	g_string_append(out, "memspy: ");
	report_overview(out, snap->facts);
	bool live = counter == SITE_LIVE_BYTES;
	if (snap->sites->len)
		g_string_append_printf(out, "%11s %11s  SITE\n", live ? "LIVE" : "AT PEAK",
				       live ? "BLOCKS" : "CALLS");
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		g_string_append_printf(out, "%11s %11s  ", word_bytes(site->counters[counter]).text,
				       word_count(site->counters[live ? SITE_LIVE_BLOCKS : SITE_CALLS]).text);
		append_short_stack(out, snap, site);
	}
}
