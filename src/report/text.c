#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>

enum { DEFAULT_SITES = 10, DEFAULT_MAPPING_SITES = 3, LISTED_THREADS = 8, NAME_WIDTH = 90 };
/** Of a longer stack, only this much of each end is shown. */
enum { INNER_LINES = 48, OUTER_LINES = 16 };

static void append_frame(GString *out, const struct snapshot_frame *frame)
{
	g_string_append(out, "      ");
	append_frame_name(out, frame, NAME_WIDTH);
	if (frame->file) {
		g_string_append(out, "  ");
		append_escaped(out, frame->file);
		if (frame->line)
			g_string_append_printf(out, ":%u", frame->line);
	} else if (frame->function && frame->module) {
		g_string_append(out, "  ");
		append_frame_name(out,
				  &(struct snapshot_frame){ .module = frame->module, .offset = frame->offset },
				  NAME_WIDTH);
	}
	g_string_append(out, frame->inlined ? " (inlined)" : frame->module ? "" : " (generated code)");
}

struct stack_line {
	uint32_t frame;
	uint32_t repeats;
};

void report_stack(GString *out, const struct snapshot *snap, uint32_t node, bool brief)
{
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	snapshot_stack(snap, node, stack);
	g_autofree struct stack_line *lines = g_new(struct stack_line, stack->len + 1);
	size_t count = 0;
	for (guint i = 0; i < stack->len; i++) {
		uint32_t frame = g_array_index(stack, uint32_t, i);
		if (count && lines[count - 1].frame == frame)
			lines[count - 1].repeats++;
		else
			lines[count++] = (struct stack_line){ frame, 1 };
	}
	for (size_t i = 0; i < count; i++) {
		if (brief && i == INNER_LINES && count > INNER_LINES + OUTER_LINES + 1) {
			uint64_t skipped = 0;
			for (; i < count - OUTER_LINES; i++)
				skipped += lines[i].repeats;
			g_string_append_printf(out, "      (%s more frames, which --format json lists)\n",
					       word_count(skipped).text);
		}
		append_frame(out, SNAPSHOT_ROW(snap, frames, snapshot_frame, lines[i].frame));
		if (lines[i].repeats > 1)
			g_string_append_printf(out, " (%s times)", word_count(lines[i].repeats).text);
		g_string_append_c(out, '\n');
	}
	enum stack_ending ending = SNAPSHOT_ROW(snap, nodes, snapshot_node, node)->ending;
	static const char *const endings[STACK_ENDINGS] = {
		[STACK_TOO_DEEP] = "the stack is cut here: it is deeper than 4,096 frames",
		[STACK_UNWINDING_FAILED] = "the stack could not be unwound any further",
		[STACK_RECLAIMED] =
			"sites with no live block, summed to save memory; earlier snapshots have them",
	};
	if (ending != STACK_WHOLE)
		g_string_append_printf(out, "      (%s)\n", endings[ending]);
}

static void append_sizes(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(snap, site, calls);
	size_t commonest = 0;
	for (size_t class = 1; class < SIZE_CLASSES - 1; class++)
		commonest = calls[class] > calls[commonest] ? class : commonest;
	const uint64_t *counters = site->counters;
	bool all_alike = counters[SITE_BYTES] == counters[SITE_CALLS] * counters[SITE_LARGEST];
	g_string_append_printf(out, "    %s %s", all_alike ? "each" : "largest",
			       word_bytes(counters[SITE_LARGEST]).text);
	if (site->histogram && calls[commonest])
		g_string_append_printf(out, ", %.0f%% of %s to %s",
				       100.0 * (double)calls[commonest] / (double)MAX(counters[SITE_CALLS], 1),
				       word_bytes(commonest ? 8ULL << commonest : 0).text,
				       word_bytes(16ULL << commonest).text);
}

void report_path(GString *out, const struct snapshot *snap, const json_t *path)
{
	const char *quote = json_is_true(facts_get(path, "is_variable")) ? "`" : "";
	g_string_append_printf(out, "reachable from %s", quote);
	append_escaped(out, facts_text(path, "root"));
	g_string_append(out, quote);
	const json_t *steps = facts_get(path, "through");
	for (size_t i = 0; i < json_array_size(steps); i++) {
		const json_t *step = json_array_get(steps, i);
		g_string_append(out, i ? ", then " : " through ");
		if (json_is_integer(step) && (uint64_t)json_integer_value(step) < snap->sites->len)
			report_short_stack(
				g_string_append(out, "a block of "), snap,
				SNAPSHOT_ROW(snap, sites, snapshot_site, json_integer_value(step))->node, 1);
		else
			g_string_append(out, "a block from before the attach");
	}
}

static void append_findings(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	const uint64_t *counters = site->counters;
	if (counters[SITE_LIVE_BLOCKS] && report_measures(snap->facts, SITE_RESIDENT_BYTES))
		g_string_append_printf(out, "; %s resident", word_bytes(counters[SITE_RESIDENT_BYTES]).text);
	if (counters[SITE_PINNED_BYTES] && report_measures(snap->facts, SITE_PINNED_BYTES))
		g_string_append_printf(out, ", pins %s", word_bytes(counters[SITE_PINNED_BYTES]).text);
	g_string_append_c(out, '\n');
	if (counters[SITE_LOST_BLOCKS] && report_measures(snap->facts, SITE_LOST_BYTES))
		g_string_append_printf(
			out,
			"    LEAK: %s in %s block%s unreachable, %s of it only through other lost blocks\n",
			word_bytes(counters[SITE_LOST_BYTES]).text, word_count(counters[SITE_LOST_BLOCKS]).text,
			counters[SITE_LOST_BLOCKS] == 1 ? " is" : "s are",
			word_bytes(counters[SITE_INDIRECT_BYTES]).text);
	if (snapshot_site_facts(snap, "leaks.paths", site)) {
		report_path(g_string_append(out, counters[SITE_LOST_BLOCKS] ? "    at the scan, the rest was "
									    : "    at the scan, "),
			    snap, snapshot_site_facts(snap, "leaks.paths", site));
		g_string_append_c(out, '\n');
	}
	for (int kind = -1; (kind = g_bit_nth_lsf(counters[SITE_SEGMENT_OF], kind)) >= 0;) {
		append_escaped(g_string_append(out, "    segments of the pool "), snap->heap_names[kind]);
		g_string_append(out, ", whose blocks lie inside these\n");
	}
}

void report_site(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	const uint64_t *counters = site->counters;
	uint64_t heap_bytes = facts_number(facts_heap(snap->facts, snap->heap_names[site->heap]), "live_bytes");
	g_string_append_printf(
		out, "%s%s live (%.1f%%) in %s block%s",
		site->heap == HEAP_MALLOC && facts_number(snap->facts, "capture.sample_bytes") ? "~" : "",
		word_bytes(counters[SITE_LIVE_BYTES]).text,
		100.0 * (double)counters[SITE_LIVE_BYTES] / (double)MAX(heap_bytes, 1),
		word_count(counters[SITE_LIVE_BLOCKS]).text, plural(counters[SITE_LIVE_BLOCKS]));
	if (counters[SITE_LIVE_BLOCKS])
		g_string_append_printf(
			out, ", oldest %s",
			word_duration(facts_number(snap->facts, "elapsed_ms") - counters[SITE_OLDEST_MS]).text);
	if (snap->index > 0 && snap->count > 0)
		g_string_append_printf(
			out, "; %s since snapshot 0",
			word_signed_bytes((int64_t)(counters[SITE_LIVE_BYTES] - site->first_live_bytes)).text);
	g_string_append_printf(
		out, "\n    %s in %s call%s, %s temporary; own peak %s, %s at the heap's\n",
		word_bytes(counters[SITE_BYTES]).text, word_count(counters[SITE_CALLS]).text,
		plural(counters[SITE_CALLS]),
		report_measures(snap->facts, SITE_TEMPORARY) ? word_count(counters[SITE_TEMPORARY]).text : "?",
		word_bytes(counters[SITE_PEAK_BYTES]).text, word_bytes(counters[SITE_BYTES_AT_PEAK]).text);
	append_sizes(out, snap, site);
	append_findings(out, snap, site);
}

json_t *report_pool_summary(const struct snapshot *snap, size_t kind)
{
	uint64_t segments = 0, mapped_bytes = 0, shared_bytes = 0, resident_bytes = 0;
	for (guint i = 0; i < snap->sites->len; i++) {
		const uint64_t *counters = SNAPSHOT_ROW(snap, sites, snapshot_site, i)->counters;
		if (counters[SITE_SEGMENT_OF] >> kind & 1) {
			shared_bytes += counters[SITE_SEGMENT_OF] != 1U << kind ? counters[SITE_LIVE_BYTES] : 0;
			segments += counters[SITE_LIVE_BLOCKS];
			mapped_bytes += counters[SITE_LIVE_BYTES];
			resident_bytes += counters[SITE_RESIDENT_BYTES];
		}
	}
	const json_t *totals = facts_heap(snap->facts, snap->heap_names[kind]);
	return json_pack("{so so so so so so so so}", "name", json_text(snap->heap_names[kind]), "segments",
			 json_count(segments), "mapped_bytes", json_count(mapped_bytes), "shared_bytes",
			 json_count(shared_bytes), "resident_bytes",
			 report_measures(snap->facts, SITE_RESIDENT_BYTES) ? json_count(resident_bytes)
									   : json_null(),
			 "handed_out_bytes", json_count(facts_number(totals, "live_bytes")), "resets",
			 json_count(facts_number(totals, "resets")), "failed_calls",
			 json_count(facts_number(totals, "failed_calls")));
}

void report_pool_line(GString *out, const struct snapshot *snap, size_t kind)
{
	json_auto_t *pool = report_pool_summary(snap, kind);
	uint64_t segments = facts_number(pool, "segments"), resets = facts_number(pool, "resets"),
		 failed = facts_number(pool, "failed_calls");
	append_escaped(g_string_append(out, "POOL "), snap->heap_names[kind]);
	g_string_append_printf(out, ": %s segment%s, %s mapped, %s handed out, %s reset%s, %s failed call%s\n",
			       word_count(segments).text, plural(segments),
			       word_bytes(facts_number(pool, "mapped_bytes")).text,
			       word_bytes(facts_number(pool, "handed_out_bytes")).text, word_count(resets).text,
			       plural(resets), word_count(failed).text, plural(failed));
	if (facts_number(pool, "shared_bytes"))
		g_string_append_printf(out, "    %s of its segments is shared with another pool\n",
				       word_bytes(facts_number(pool, "shared_bytes")).text);
}

static void flush(FILE *out, GString *text)
{
	fwrite(text->str, 1, text->len, out);
	g_string_truncate(text, 0);
}

static void write_heap(FILE *out, const struct snapshot *snap, const struct report_options *options,
		       const GPtrArray *selected, size_t kind)
{
	g_autoptr(GPtrArray) sites = g_ptr_array_new();
	uint64_t live_bytes = 0;
	for (guint i = 0; i < selected->len; i++) {
		const struct snapshot_site *site = selected->pdata[i];
		if (site->heap == kind) {
			g_ptr_array_add(sites, selected->pdata[i]);
			live_bytes += site->counters[SITE_LIVE_BYTES];
		}
	}
	if (sites->len == 0 && (kind == HEAP_MMAP || options->heap))
		return;
	size_t shown = options->top ? options->top : kind != HEAP_MMAP ? DEFAULT_SITES : DEFAULT_MAPPING_SITES;
	shown = MIN(shown, sites->len);
	g_autoptr(GString) text = g_string_new(kind == HEAP_MALLOC ? "\nMALLOC: "
					       : kind == HEAP_MMAP ? "\nMMAP (address space, touched or not): "
								   : "\n");
	if (kind >= HEAP_FIRST_POOL)
		report_pool_line(text, snap, kind);
	g_string_append_printf(text, "%s site%s", word_count(sites->len).text, plural(sites->len));
	if (options->filter) {
		g_string_append(text, " matching \"");
		append_escaped(text, options->filter);
		g_string_append_c(text, '"');
	}
	g_string_append_printf(text, " with %s live", word_bytes(live_bytes).text);
	if (shown)
		g_string_append_printf(text, "; the top %zu by %s", shown, options->ranking->description);
	g_string_append_c(text, '\n');
	flush(out, text);
	for (size_t i = 0; i < shown && !ferror(out); i++) {
		g_string_append_printf(text, "\n#%-2zu ", i + 1);
		report_site(text, snap, sites->pdata[i]);
		report_stack(text, snap, ((const struct snapshot_site *)sites->pdata[i])->node, true);
		flush(out, text);
	}
}

static int by_live_bytes(const void *left, const void *right)
{
	const uint64_t *a = ((const struct thread_view *)left)->counters,
		       *b = ((const struct thread_view *)right)->counters;
	enum thread_counter key =
		a[THREAD_LIVE_BYTES] != b[THREAD_LIVE_BYTES] ? THREAD_LIVE_BYTES : THREAD_CALLS;
	return (a[key] < b[key]) - (a[key] > b[key]);
}

size_t report_threads(GString *out, const struct snapshot *snap, size_t limit)
{
	g_autoptr(GArray) threads = g_array_new(FALSE, FALSE, sizeof(struct thread_view));
	for (guint i = 0; i < snap->threads->len; i++)
		if (SNAPSHOT_ROW(snap, threads, thread_view, i)->counters[THREAD_CALLS])
			g_array_append_vals(threads, SNAPSHOT_ROW(snap, threads, thread_view, i), 1);
	if (threads->len == 0)
		return 0;
	g_array_sort(threads, by_live_bytes);
	g_string_append_printf(out, "%11s %13s %11s  THREAD%s\n", "LIVE", "CALLS", "IN ALL",
			       report_estimate_mark(snap->facts));
	for (guint i = 0; i < MIN(threads->len, limit); i++) {
		const struct thread_view *thread = &g_array_index(threads, struct thread_view, i);
		g_string_append_printf(out, "%11s %13s %11s  ",
				       word_bytes(thread->counters[THREAD_LIVE_BYTES]).text,
				       word_count(thread->counters[THREAD_CALLS]).text,
				       word_bytes(thread->counters[THREAD_BYTES]).text);
		if (thread->tid)
			g_string_append_printf(out, "%u ", thread->tid);
		append_escaped(out, thread->tid ? thread->name : "(the other ended threads)");
		g_string_append_c(out, '\n');
	}
	if (threads->len > limit)
		g_string_append_printf(out, "(%s more, which --format json lists)\n",
				       word_count(threads->len - limit).text);
	return threads->len;
}

static void append_moment(GString *text, const struct snapshot *snap)
{
	g_string_append_printf(text, "Snapshot %zu (the last is %zu), taken at ", snap->index, snap->count - 1);
	append_escaped(text, facts_text(snap->facts, "time"));
	append_escaped(g_string_append(text, ": "), facts_text(snap->facts, "reason"));
	if (facts_get(snap->facts, "process.exit_status"))
		g_string_append_printf(text, ", status %" PRIu64,
				       facts_number(snap->facts, "process.exit_status"));
	g_string_append(text, ".\n");
}

void report_text(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GString) text = g_string_new(NULL);
	report_overview(text, snap->facts);
	if (facts_get(snap->facts, "capture"))
		append_moment(text, snap);
	report_explanation(text, snap);
	flush(out, text);
	if (facts_get(snap->facts, "heaps")) {
		struct report_options leaders = *options;
		leaders.top = options->top ? options->top : DEFAULT_SITES;
		g_autoptr(GPtrArray) selected = report_select(snap, &leaders);
		for (size_t kind = 0; kind < HEAP_KINDS && snap->heap_names[kind]; kind++)
			write_heap(out, snap, options, selected, kind);
	}
	if (report_threads(g_string_append(text, "\nTHREADS\n"), snap, LISTED_THREADS) < 2)
		g_string_truncate(text, 0);
	report_memory(text, snap);
	flush(out, text);
}

static struct word word_if_known(const json_t *facts, const char *path, struct word (*word)(uint64_t))
{
	return facts_get(facts, path) ? word(facts_number(facts, path)) : (struct word){ "-" };
}

void report_text_list(FILE *out, const json_t *list)
{
	g_autoptr(GString) text = g_string_new(NULL);
	g_string_printf(text, "%8s %12s %11s %12s %15s %11s  REASON\n", "SNAPSHOT", "ELAPSED", "LIVE", "BLOCKS",
			"CALLS", "RSS");
	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *entry = json_array_get(list, i);
		g_string_append_printf(text, "%8zu %12s %11s %12s %15s %11s  ", i,
				       word_if_known(entry, "elapsed_ms", word_duration).text,
				       word_if_known(entry, "live_bytes", word_bytes).text,
				       word_if_known(entry, "live_blocks", word_count).text,
				       word_if_known(entry, "calls", word_count).text,
				       word_if_known(entry, "rss_bytes", word_bytes).text);
		append_escaped(text, json_string_value(facts_get(entry, "reason")));
		g_string_append_c(text, '\n');
	}
	if (facts_number(json_array_get(list, 0), "sample_bytes"))
		g_string_append(text, "All but RSS is estimated from samples.\n");
	flush(out, text);
}
