#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>

enum {
	DEFAULT_SITES = 10,
	DEFAULT_MAPPING_SITES = 3,
	LISTED_THREADS = 8,
	LISTED_MAPPINGS = 20,
	NAME_WIDTH = 90
};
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

static void append_stack(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	snapshot_stack(snap, site, stack);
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
		if (i == INNER_LINES && count > INNER_LINES + OUTER_LINES + 1) {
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
	enum stack_ending ending = SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->ending;
	if (ending != STACK_WHOLE)
		g_string_append(out, ending == STACK_TOO_DEEP
					     ? "      (the stack is cut here: it is deeper than 4,096 frames)\n"
					     : "      (the stack could not be unwound any further)\n");
}

static void append_sizes(GString *out, const struct snapshot *snap, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(snap, site, calls);
	size_t commonest = 0;
	for (size_t class = 1; class < SIZE_CLASSES - 1; class ++)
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

static void append_site(GString *out, const struct snapshot *snap, const struct snapshot_site *site,
			size_t rank)
{
	const uint64_t *counters = site->counters;
	uint64_t heap_bytes = facts_number(
		json_object_get(facts_get(snap->facts, "heaps"), heap_names[site->heap]), "live_bytes");
	g_string_append_printf(out, "\n#%-2zu %s live (%.1f%%) in %s block%s", rank,
			       word_bytes(counters[SITE_LIVE_BYTES]).text,
			       100.0 * (double)counters[SITE_LIVE_BYTES] / (double)MAX(heap_bytes, 1),
			       word_count(counters[SITE_LIVE_BLOCKS]).text, plural(counters[SITE_LIVE_BLOCKS]));
	if (counters[SITE_LIVE_BLOCKS])
		g_string_append_printf(
			out, ", oldest %s",
			word_duration(facts_number(snap->facts, "elapsed_ms") - counters[SITE_OLDEST_MS]).text);
	if (snap->index > 0)
		g_string_append_printf(
			out, "; %s since snapshot 0",
			word_signed_bytes((int64_t)(counters[SITE_LIVE_BYTES] - site->first_live_bytes)).text);
	g_string_append_printf(out, "\n    %s in %s call%s, %s temporary; own peak %s, %s at the heap's\n",
			       word_bytes(counters[SITE_BYTES]).text, word_count(counters[SITE_CALLS]).text,
			       plural(counters[SITE_CALLS]), word_count(counters[SITE_TEMPORARY]).text,
			       word_bytes(counters[SITE_PEAK_BYTES]).text,
			       word_bytes(counters[SITE_BYTES_AT_PEAK]).text);
	append_sizes(out, snap, site);
	g_string_append_c(out, '\n');
	append_stack(out, snap, site);
}

static void flush(FILE *out, GString *text)
{
	fwrite(text->str, 1, text->len, out);
	g_string_truncate(text, 0);
}

static void write_heap(FILE *out, const struct snapshot *snap, const struct report_options *options,
		       const GPtrArray *selected, enum heap_kind kind)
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
	if (sites->len == 0 && kind != HEAP_MALLOC)
		return;
	size_t shown = options->top          ? options->top
		       : kind == HEAP_MALLOC ? DEFAULT_SITES
					     : DEFAULT_MAPPING_SITES;
	shown = MIN(shown, sites->len);
	g_autoptr(GString) text =
		g_string_new(kind == HEAP_MALLOC ? "\nMALLOC: " : "\nMMAP (address space, touched or not): ");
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
		append_site(text, snap, sites->pdata[i], i + 1);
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

static void append_threads(GString *out, const struct snapshot *snap)
{
	g_autoptr(GArray) threads = g_array_new(FALSE, FALSE, sizeof(struct thread_view));
	for (guint i = 0; i < snap->threads->len; i++)
		if (SNAPSHOT_ROW(snap, threads, thread_view, i)->counters[THREAD_CALLS])
			g_array_append_vals(threads, SNAPSHOT_ROW(snap, threads, thread_view, i), 1);
	if (threads->len < 2)
		return;
	g_array_sort(threads, by_live_bytes);
	g_string_append_printf(out, "\nTHREADS\n%11s %13s %11s  THREAD\n", "LIVE", "CALLS", "IN ALL");
	for (guint i = 0; i < MIN(threads->len, LISTED_THREADS); i++) {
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
	if (threads->len > LISTED_THREADS)
		g_string_append_printf(out, "(%s more, which --format json lists)\n",
				       word_count(threads->len - LISTED_THREADS).text);
}

static void append_mappings(GString *out, const json_t *mappings)
{
	if (json_array_size(mappings))
		g_string_append_printf(out, "\nMAPPINGS, by resident bytes\n%11s %11s  %-14s  NAME\n",
				       "RESIDENT", "SIZE", "ADDRESS");
	for (size_t i = 0; i < MIN(json_array_size(mappings), LISTED_MAPPINGS); i++) {
		const json_t *mapping = json_array_get(mappings, i);
		g_autoptr(GString) address = g_string_new(NULL);
		append_escaped(address, json_string_value(facts_get(mapping, "address")));
		g_string_append_printf(out, "%11s %11s  %-14s  ",
				       word_bytes(facts_number(mapping, "resident_bytes")).text,
				       word_bytes(facts_number(mapping, "bytes")).text, address->str);
		const char *name = json_string_value(facts_get(mapping, "name"));
		append_escaped(out, name ? name : "(anonymous)");
		g_string_append_c(out, '\n');
	}
}

void report_text(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GString) text = g_string_new(NULL);
	report_overview(text, snap->facts);
	g_string_append_printf(text, "Snapshot %zu (the last is %zu), taken at ", snap->index, snap->count - 1);
	append_escaped(text, json_string_value(facts_get(snap->facts, "time")));
	g_string_append(text, ": ");
	append_escaped(text, json_string_value(facts_get(snap->facts, "reason")));
	if (facts_get(snap->facts, "process.exit_status"))
		g_string_append_printf(text, ", status %" PRIu64,
				       facts_number(snap->facts, "process.exit_status"));
	g_string_append(text, ".\n");
	flush(out, text);
	if (facts_get(snap->facts, "heaps")) {
		g_autoptr(GPtrArray) selected = report_select(snap, options);
		for (size_t kind = 0; kind < HEAP_KINDS; kind++)
			write_heap(out, snap, options, selected, kind);
	}
	append_threads(text, snap);
	append_mappings(text, facts_get(snap->facts, "mappings"));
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
	flush(out, text);
}
