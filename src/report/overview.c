/* What the text report and the closing summary both say first, and the rest of the summary. */
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>
#include <string.h>

enum {
	LINE_WIDTH = 80,
	NAME_WIDTH = 40,
	MAX_LISTED_MODULES = 3,
	NOTABLE_MAPPING_BYTES = 1 << 20,
	SUMMARY_FINDINGS = 2
};

static void append_heaps(GString *out, const json_t *facts)
{
	const char *name = NULL;
	json_t *totals = NULL;
	json_object_foreach (facts_get(facts, "heaps"), name, totals) {
		bool is_malloc = strcmp(name, "malloc") == 0;
		uint64_t blocks = facts_number(totals, "live_blocks");
		if (!facts_get(totals, "live_bytes") ||
		    (strcmp(name, "mmap") == 0 && facts_number(totals, "peak_bytes") < NOTABLE_MAPPING_BYTES))
			continue;
		g_string_append(out, is_malloc
					     ? (facts_number(facts, "capture.sample_bytes") ? "Heap, estimated"
											    : "Heap")
				     : strcmp(name, "mmap") == 0 ? "Own mappings"
								 : "Pool ");
		append_escaped(out, facts_get(totals, "resets") ? name : NULL);
		g_string_append_printf(out, ": %s live in %s block%s, peak %s, %s allocated in all.\n",
				       word_bytes(facts_number(totals, "live_bytes")).text,
				       word_count(blocks).text, plural(blocks),
				       word_bytes(facts_number(totals, "peak_bytes")).text,
				       word_bytes(facts_number(totals, "bytes")).text);
	}
}

static void append_process(GString *out, const json_t *facts)
{
	append_escaped(out, facts_text(facts, "process.name"));
	g_string_append_printf(out, " (%" PRIu64 ")", facts_number(facts, "process.pid"));
	const json_t *allocators = facts_get(facts, "allocators");
	for (size_t i = 0; !facts_get(facts, "capture") && i < json_array_size(allocators); i++) {
		const char *version = facts_text(json_array_get(allocators, i), "version");
		g_autofree char *number = version ? g_strndup(version, strcspn(version, "-")) : NULL;
		append_escaped(g_string_append(out, ", "), facts_text(json_array_get(allocators, i), "name"));
		append_escaped(g_string_append(out, version ? " " : ""), number);
	}
	if (facts_get(facts, "capture"))
		g_string_append_printf(out, ", %s", word_duration(facts_number(facts, "elapsed_ms")).text);
	uint64_t calls = facts_number(facts, "heaps.malloc.calls"),
		 lost = facts_number(facts, "capture.lost_events");
	if (facts_get(facts, "heaps.malloc.live_bytes"))
		g_string_append_printf(out, ", %s%s allocation%s, %s event%s lost",
				       facts_number(facts, "capture.sample_bytes") ? "about " : "",
				       word_count(calls).text, plural(calls), word_count(lost).text,
				       plural(lost));
	else if (facts_get(facts, "capture"))
		g_string_append(out, facts_get(facts, "heaps")
					     ? "\nThe heap of this program was NOT MEASURED. Any sites are of "
					       "those before its exec."
					     : "\nThe heap was NOT MEASURED: no allocator was found.");
	append_heaps(g_string_append_c(out, '\n'), facts);
}

static void append_rss(GString *out, const json_t *facts)
{
	if (!facts_get(facts, "rss.program_bytes"))
		return;
	g_string_append_printf(out, "RSS: %s", word_bytes(facts_number(facts, "rss.program_bytes")).text);
	if (json_is_true(facts_get(facts, "capture.attached")) && facts_get(facts, "heaps"))
		g_string_append_printf(out, ", from %s at the attach",
				       word_bytes(facts_number(facts, "rss.first_bytes")).text);
	g_string_append_printf(out, ", peak %s", word_bytes(facts_number(facts, "rss.peak_bytes")).text);
	if (facts_number(facts, "rss.memspy_bytes"))
		g_string_append_printf(out, "; memspy's buffers added %s",
				       word_bytes(facts_number(facts, "rss.memspy_bytes")).text);
	g_string_append(out, ".\n");
}

void report_unread_memory(GString *out, const json_t *facts)
{
	if (facts_number(facts, "leaks.unread_bytes"))
		g_string_append_printf(
			out, "There may be less: %s of shared memory was not read, and may point to these.\n",
			word_bytes(facts_number(facts, "leaks.unread_bytes")).text);
}

void report_leak_verdict(GString *out, const json_t *facts)
{
	const json_t *leaks = facts_get(facts, "leaks");
	if (facts_get(leaks, "failure"))
		append_wrapped(out, "NO LEAK SCAN: ", "  ", facts_text(leaks, "failure"), LINE_WIDTH);
	if (!facts_get(leaks, "lost_bytes"))
		return;
	uint64_t blocks = facts_number(leaks, "lost_blocks");
	g_string_append_printf(out, "Leaked: %s in %s block%s",
			       word_bytes(facts_number(leaks, "lost_bytes")).text, word_count(blocks).text,
			       plural(blocks));
	if (facts_number(leaks, "indirect_blocks"))
		g_string_append_printf(out, " (%s indirectly)",
				       word_bytes(facts_number(leaks, "indirect_bytes")).text);
	if (facts_number(leaks, "lost_before_exec_bytes"))
		g_string_append_printf(out, ", %s of it before an exec",
				       word_bytes(facts_number(leaks, "lost_before_exec_bytes")).text);
	if (facts_number(leaks, "suppressed_blocks"))
		g_string_append_printf(out, ", and %s suppressed",
				       word_bytes(facts_number(leaks, "suppressed_bytes")).text);
	g_string_append_printf(out, "; scanned at %s, pause %.1f ms.\n",
			       word_duration(facts_number(leaks, "elapsed_ms")).text,
			       json_number_value(facts_get(leaks, "pause_ms")));
	report_unread_memory(out, facts);
	if (facts_number(leaks, "unscanned_programs"))
		g_string_append(
			out,
			"There may be more: an exec has left no time for a scan of the program before it.\n");
	if (json_is_true(facts_get(leaks, "may_miss_some")))
		g_string_append(
			out,
			"There may be more: this allocator's freed memory cannot be told from older blocks.\n");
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

void report_caveats(GString *out, const json_t *facts)
{
	if (!facts_get(facts, "heaps"))
		return;
	if (json_is_true(facts_get(facts, "capture.attached")))
		g_string_append(out, "Blocks from before the attach are not in the heap's figures.\n");
	if (facts_number(facts, "capture.sample_bytes"))
		g_string_append_printf(out,
				       "The heap's figures are estimates, from about one block for each %s.\n",
				       word_bytes(facts_number(facts, "capture.sample_bytes")).text);
	if (json_is_true(facts_get(facts, "capture.hooks_probed_late")))
		g_string_append(
			out,
			"Some extent hooks were found only once in use: their first calls may be missing.\n");
	if (facts_get(facts, "capture.failure"))
		append_wrapped(out, "Ended early: ", "  ", facts_text(facts, "capture.failure"), LINE_WIDTH);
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
		const char *path = facts_text(module, "module");
		g_autofree char *file = g_path_get_basename(path ? path : "");
		g_string_append(out, "Probed ");
		append_escaped(out, facts_text(module, "allocator"));
		g_string_append(out, " in ");
		append_escaped(out, file);
		g_string_append_printf(out, " (%zu ", json_array_size(functions));
		append_escaped(out, facts_text(facts, "capture.probes"));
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
	report_leak_verdict(out, facts);
	report_caveats(out, facts);
}

static bool is_standard_library(const struct snapshot_frame *frame)
{
	if (frame->file)
		return strstr(frame->file, "/include/c++/") || g_str_has_prefix(frame->file, "/rustc/");
	if (!frame->function || !strstr(frame->function, "::"))
		return false;
	// A template's name comes after its return type.
	g_autofree char *folded = shorten_function(frame->function, 0);
	folded[strcspn(folded, "(")] = '\0';
	const char *name = strrchr(folded, ' ') ? strrchr(folded, ' ') + 1 : folded;
	return g_str_has_prefix(name, "std::") || g_str_has_prefix(name, "__gnu_cxx::");
}

/** The innermost frames of a container are the same for all its users. If there are no others, this is 0. */
static size_t count_library_frames(const struct snapshot *snap, uint32_t id)
{
	size_t count = 0;
	for (const struct snapshot_node *node; id != STACK_ROOT; id = node->parent) {
		node = SNAPSHOT_ROW(snap, nodes, snapshot_node, id);
		const struct snapshot_location *location =
			SNAPSHOT_ROW(snap, locations, snapshot_location, node->location);
		for (uint32_t i = 0; i < location->frame_count; i++, count++)
			if (!is_standard_library(
				    SNAPSHOT_ROW(snap, frames, snapshot_frame, location->first_frame + i)))
				return count;
	}
	return 0;
}

void report_short_stack(GString *out, const struct snapshot *snap, uint32_t id, size_t width)
{
	size_t start = out->len, hidden = count_library_frames(snap, id), passed = 0;
	for (const struct snapshot_node *node; id != STACK_ROOT && out->len - start < width;
	     id = node->parent) {
		node = SNAPSHOT_ROW(snap, nodes, snapshot_node, id);
		struct snapshot_location location =
			*SNAPSHOT_ROW(snap, locations, snapshot_location, node->location);
		if (node->location == LOCATION_RECLAIMED)
			g_string_append(out, "(sites with no live block, summed to save memory)");
		for (uint32_t i = 0; i < location.frame_count && out->len - start < width; i++) {
			const struct snapshot_frame *frame =
				SNAPSHOT_ROW(snap, frames, snapshot_frame, location.first_frame + i);
			if (passed++ < hidden)
				continue;
			bool is_first = out->len == start;
			append_frame_name(g_string_append(out, is_first ? "" : " < "), frame, NAME_WIDTH);
			if (is_first && frame->file) {
				g_autofree char *file = g_path_get_basename(frame->file);
				append_escaped(g_string_append_c(out, ' '), file);
				g_string_append_printf(out, ":%u", frame->line);
			}
			// What calls main() is the same in every program.
			if (g_strcmp0(frame->function, "main") == 0)
				return;
		}
	}
	g_string_append(out, out->len == start ? "(no stack)" : "");
}

void report_site_lines(GString *out, const struct snapshot *snap, enum site_counter counter)
{
	enum site_counter beside = counter == SITE_LIVE_BYTES   ? SITE_LIVE_BLOCKS
				   : counter == SITE_LOST_BYTES ? SITE_LOST_BLOCKS
								: SITE_CALLS;
	if (snap->sites->len)
		g_string_append_printf(out, "%11s %11s  SITE\n",
				       counter == SITE_LIVE_BYTES   ? "LIVE"
				       : counter == SITE_LOST_BYTES ? "LEAKED"
								    : "AT PEAK",
				       beside == SITE_CALLS ? "CALLS" : "BLOCKS");
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		const json_t *path =
			counter == SITE_LIVE_BYTES ? snapshot_site_facts(snap, "leaks.paths", site) : NULL;
		g_string_append_printf(out, "%11s %11s  %s", word_bytes(site->counters[counter]).text,
				       word_count(site->counters[beside]).text,
				       site->heap == HEAP_MMAP     ? "[mmap] "
				       : site->heap == HEAP_MALLOC ? ""
								   : "[pool] ");
		report_short_stack(out, snap, site->node, LINE_WIDTH);
		if (path)
			end_line(out);
		if (path)
			report_path(g_string_append(out, "                           "), snap, path);
		end_line(out);
	}
}

void report_summary(GString *out, const struct snapshot *snap)
{
	const json_t *capture = facts_get(snap->facts, "capture");
	g_string_append(out, "memspy: ");
	report_overview(out, snap->facts);
	json_auto_t *findings = report_findings(snap);
	for (size_t i = 0, shown = 0; i < json_array_size(findings); i++) {
		const char *kind = facts_text(json_array_get(findings, i), "kind");
		if (strcmp(kind, "overhead") == 0 || (strcmp(kind, "leak") != 0 && shown++ < SUMMARY_FINDINGS))
			append_wrapped(out, "* ", "  ", facts_text(json_array_get(findings, i), "text"),
				       LINE_WIDTH);
	}
	g_string_append_printf(
		out, "memspy itself used %s, with %" PRIu64 " segments and %" PRIu64 " reclaim%s.\n",
		word_bytes(facts_number(capture, "own_memory_bytes")).text, facts_number(capture, "segments"),
		facts_number(capture, "reclaims"), plural(facts_number(capture, "reclaims")));
}
