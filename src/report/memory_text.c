/* The ledger, the arenas and what they have done, as lines of text. The dashboard shows the same lines. */
#include "report/report.h"
#include "report/words.h"

#include "snapshot/memory_facts.h"

#include <inttypes.h>

enum {
	BAR_WIDTH = 28,
	LISTED_ARENAS = 24,
	LISTED_CLASSES = 8,
	LISTED_EVENTS = 12,
	LISTED_MAPPINGS = 8,
	TEXT_WIDTH = 78
};

const char *const ledger_labels[LEDGER_ROWS] = {
	"live blocks", "free, pinned by live blocks", "free, in whole pages", "allocator metadata", "stacks",
	"files",       "other anonymous memory",      "memspy's own",         "unexplained",
};
const char page_map_legend[] = "# live  + pinned  o free, resident  m meta  - untouched  . purged  _ reserved";
const char page_map_cells[] = "#+om-._";
const char event_heading[] = "     TIME ARENA       OPERATION        SIZE RESULT CAUSE      CALLED BY";

void append_arena_name(GString *out, const json_t *arena)
{
	append_escaped(out, facts_text(arena, "allocator"));
	if (facts_get(arena, "index"))
		g_string_append_printf(out, " %" PRIu64, facts_number(arena, "index"));
	else
		g_string_append(out, g_strcmp0(facts_text(arena, "name"), "mmapped") == 0 ? " mmap" : " ?");
}

void append_event_arena(GString *out, const struct extent_event *event)
{
	append_escaped(out, event->allocator);
	if (event->arena >= 0)
		g_string_append_printf(out, " %d", event->arena);
	else
		g_string_append(out, event->arena == ARENA_MMAPPED ? " mmap" : " ?");
}

void report_ledger_notes(GString *out, const json_t *facts)
{
	static const struct {
		const char *key, *rest;
	} asides[] = {
		{ "swapped_bytes", "more is in swap" },
		{ "hugetlb_bytes", "more is in hugetlbfs pages, which RSS leaves out" },
		{ "huge_bytes", "is in transparent huge pages" },
		{ "lazily_freed_bytes", "is lazily freed, and the kernel takes it when it must" },
		{ "shared_bytes", "is shared with a parent or child since a fork" },
	};
	const json_t *rss = facts_get(facts, "rss"), *notes = facts_get(rss, "notes");
	for (size_t i = 0; i < G_N_ELEMENTS(asides); i++)
		if (facts_number(rss, asides[i].key) > facts_number(rss, "total_bytes") / 100)
			g_string_append_printf(out, "  %s %s.\n",
					       word_bytes(facts_number(rss, asides[i].key)).text,
					       asides[i].rest);
	for (size_t i = 0; i < json_array_size(notes); i++)
		append_wrapped(out, "  ", "  ", json_string_value(json_array_get(notes, i)), TEXT_WIDTH);
}

void report_ledger(GString *out, const json_t *facts)
{
	uint64_t total = facts_number(facts, "rss.total_bytes");
	for (size_t row = 0; row < LEDGER_ROWS; row++) {
		const json_t *part = facts_get(facts_get(facts, "rss.parts"), ledger_row_names[row]);
		double share = CLAMP((double)json_integer_value(part) / (double)MAX(total, 1), 0, 1);
		if (!part)
			g_string_append_printf(out, "  %-28s %10s\n", ledger_labels[row], "not known");
		else if (share > 0 || row != ROW_OWN)
			g_string_append_printf(out, "  %-28s %10s %4.0f%%%s%.*s\n", ledger_labels[row],
					       word_bytes((uint64_t)json_integer_value(part)).text, 100 * share,
					       share * BAR_WIDTH >= 0.5 ? "  " : "",
					       (int)(share * BAR_WIDTH + 0.5),
					       "################################");
	}
	report_ledger_notes(out, facts);
}

const char arena_heading[] = "ARENA          RESERVED  COMMITTED   RESIDENT       LIVE     PINNED RETURNABLE";

void report_arena_line(GString *out, const json_t *arena)
{
	static const char *const keys[] = { "reserved_bytes", "committed_bytes", "resident_bytes",
					    "live_bytes",     "pinned_bytes",    "returnable_bytes" };
	g_autoptr(GString) name = g_string_new(NULL);
	append_arena_name(name, arena);
	g_string_append_printf(out, "%-12s", name->str);
	if (!facts_get(arena, "resident_bytes")) {
		g_string_append(out, json_is_true(facts_get(arena, "destroyed"))
					     ? " (destroyed)"
					     : " (only its operations are known)");
		return;
	}
	for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
		g_string_append_printf(out, " %10s", word_bytes(facts_number(arena, keys[i])).text);
}

static void append_states(GString *out, const json_t *arena)
{
	static const char *const states[] = { "active",   "dirty",     "muzzy", "retained",
					      "metadata", "abandoned", "free",  "cached" };
	g_autoptr(GString) line = g_string_new(NULL);
	for (size_t i = 0; i < G_N_ELEMENTS(states); i++) {
		g_autofree char *key = g_strconcat(states[i], "_bytes", NULL);
		if (facts_number(arena, key))
			g_string_append_printf(line, "%s%s %s", line->len ? ", " : "", states[i],
					       word_bytes(facts_number(arena, key)).text);
	}
	if (facts_get(arena, "dirty_decay_ms") && line->len)
		g_string_append_printf(line, "; decay %" PRId64 " ms",
				       (int64_t)facts_number(arena, "dirty_decay_ms"));
	append_wrapped(out, "    ", "      ", line->str, TEXT_WIDTH);
}

void report_arena_details(GString *out, const json_t *arena)
{
	append_states(out, arena);
	if (facts_get(arena, "hook_table")) {
		append_escaped(g_string_append(out, "    hooks: "), facts_text(arena, "hook_table"));
		g_string_append_c(out, '\n');
	}
	for (size_t i = 0; i < EXTENT_OPERATIONS; i++) {
		const json_t *count = facts_get(facts_get(arena, "operations"), operation_names[i]);
		const char *hook = facts_text(facts_get(arena, "hooks"), operation_names[i]);
		if (!hook && !facts_number(count, "calls"))
			continue;
		g_string_append_printf(out, "    %-12s", operation_names[i]);
		if (count)
			g_string_append_printf(out, " %9s call%-1s %9s ok %10s",
					       word_count(facts_number(count, "calls")).text,
					       plural(facts_number(count, "calls")),
					       word_count(facts_number(count, "ok")).text,
					       word_bytes(facts_number(count, "bytes")).text);
		else if (facts_get(arena, "operations"))
			g_string_append(out, " (its calls could not be seen; try --probes=break)");
		append_escaped(g_string_append(out, hook ? "  " : ""), hook);
		g_string_append_c(out, '\n');
	}
	if (facts_number(arena, "purged_bytes"))
		g_string_append_printf(out, "    gave back %s, of which about %s was touched again\n",
				       word_bytes(facts_number(arena, "purged_bytes")).text,
				       word_bytes(facts_number(arena, "refaulted_bytes")).text);
}

static int largest_class_first(const void *left, const void *right)
{
	const json_t *a = *(const json_t *const *)left, *b = *(const json_t *const *)right;
	const char *key = facts_get(a, "resident_bytes") && facts_get(b, "resident_bytes") ? "resident_bytes"
											   : "live_bytes";
	return (facts_number(a, key) < facts_number(b, key)) - (facts_number(a, key) > facts_number(b, key));
}

void report_classes(GString *out, const json_t *classes, size_t limit)
{
	g_autoptr(GPtrArray) rows = g_ptr_array_new();
	for (size_t i = 0; i < json_array_size(classes); i++)
		g_ptr_array_add(rows, json_array_get(classes, i));
	if (rows->len == 0)
		return;
	g_ptr_array_sort(rows, largest_class_first);
	bool has_slabs = facts_get(rows->pdata[0], "resident_bytes"),
	     has_older = facts_get(rows->pdata[0], "older_blocks");
	g_string_append_printf(out, "%10s %11s %10s%s%s\n", has_slabs ? "CLASS" : "UP TO", "BLOCKS", "LIVE",
			       has_slabs ? "   SLABS FULL   RESIDENT     PINNED" : "",
			       has_older ? " OLDER" : "");
	for (guint i = 0; i < MIN(rows->len, limit); i++) {
		const json_t *class = rows->pdata[i];
		double blocks = (double)facts_number(class, "blocks");
		g_string_append_printf(out, "%10s %11s %10s", word_bytes(facts_number(class, "size")).text,
				       word_count(facts_number(class, "blocks")).text,
				       word_bytes(facts_number(class, "live_bytes")).text);
		if (facts_number(class, "slots"))
			g_string_append_printf(out, " %7s %3.0f%%",
					       word_count(facts_number(class, "slabs")).text,
					       100 * blocks / (double)facts_number(class, "slots"));
		else if (has_slabs)
			g_string_append_printf(out, " %7s %4s", "-", "-");
		if (has_slabs)
			g_string_append_printf(out, " %10s %10s",
					       word_bytes(facts_number(class, "resident_bytes")).text,
					       word_bytes(facts_number(class, "pinned_bytes")).text);
		if (has_older)
			g_string_append_printf(out, " %4.0f%%",
					       100 * (double)facts_number(class, "older_blocks") /
						       MAX(blocks, 1));
		g_string_append_c(out, '\n');
	}
	if (has_older)
		g_string_append(
			out,
			"OLDER blocks are from before the attach, or in a thread's cache, and have no site.\n");
}

void report_mappings(GString *out, const json_t *mappings, size_t limit)
{
	static const char *const short_names[LEDGER_ROWS] = { "live", "pinned", "free",   "metadata",   "stack",
							      "file", "other",  "memspy", "unexplained" };
	g_string_append_printf(out, "%10s %10s  %-14s %-4s  %-11s NAME\n", "RESIDENT", "SIZE", "ADDRESS", "",
			       "MOSTLY");
	for (size_t i = 0; i < MIN(json_array_size(mappings), limit); i++) {
		const json_t *mapping = json_array_get(mappings, i), *parts = facts_get(mapping, "parts");
		size_t mostly = 0;
		for (size_t row = 0; row < LEDGER_ROWS; row++)
			mostly = facts_number(parts, ledger_row_names[row]) >
						 facts_number(parts, ledger_row_names[mostly])
					 ? row
					 : mostly;
		g_autofree char *address = escaped(facts_text(mapping, "address")),
				*permissions = escaped(facts_text(mapping, "permissions"));
		g_string_append_printf(out, "%10s %10s  %-14s %-4s  %-11s ",
				       word_bytes(facts_number(mapping, "resident_bytes")).text,
				       word_bytes(facts_number(mapping, "bytes")).text, address, permissions,
				       short_names[mostly]);
		// A narrow screen cuts the end off, so a file's own name comes before its folder.
		const char *name = facts_text(mapping, "name"), *slash = name ? strrchr(name, '/') : NULL;
		g_autofree char *folder =
			slash && slash != name ? g_strndup(name, (size_t)(slash - name)) : NULL;
		append_escaped(out, folder ? slash + 1 : name ? name : "(anonymous)");
		append_escaped(g_string_append(out, folder ? " in " : ""), folder);
		g_string_append_c(out, '\n');
	}
}

void report_event(GString *out, const struct snapshot *snap, const struct extent_event *event,
		  size_t stack_width)
{
	g_autoptr(GString) arena = g_string_new(NULL);
	append_event_arena(arena, event);
	g_string_append_printf(out, "%8.3fs %-11s %-12s %8s %-6s %-10s ", (double)event->ms / 1000, arena->str,
			       operation_names[event->operation], word_short_bytes(event->size_bytes).text,
			       event->ok ? "ok" : "failed",
			       event->purpose ? purpose_names[event->purpose] : cause_names[event->cause]);
	append_escaped(out, event->call ? event->call : "(background thread)");
	if (event->call)
		report_short_stack(g_string_append(out, " < "), snap, event->node, stack_width);
}

static void append_arenas(GString *out, const json_t *facts)
{
	const json_t *arenas = facts_get(facts, "arenas");
	if (json_array_size(arenas))
		g_string_append_printf(out, "\n%s\n", arena_heading);
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		const json_t *arena = json_array_get(arenas, i);
		if (i >= LISTED_ARENAS && !facts_get(arena, "hooks"))
			continue;
		report_arena_line(out, arena);
		report_arena_details(g_string_append_c(out, '\n'), arena);
	}
	if (json_array_size(arenas) > LISTED_ARENAS)
		g_string_append_printf(out, "(--format json lists all %zu arenas)\n", json_array_size(arenas));
}

static void append_events(GString *out, const struct snapshot *snap)
{
	// What an application's own hooks were asked matters more than what is merely the latest.
	bool has_hooks = false;
	for (guint i = 0; i < snap->events->len; i++)
		has_hooks |= SNAPSHOT_ROW(snap, events, extent_event, i)->from_hook;
	guint first = snap->events->len;
	for (guint count = 0; first > 0 && count < LISTED_EVENTS;)
		count += SNAPSHOT_ROW(snap, events, extent_event, --first)->from_hook == has_hooks;
	if (snap->events->len)
		g_string_append_printf(out, "\nLATEST %s\n%s\n", has_hooks ? "HOOK CALLS" : "OPERATIONS",
				       event_heading);
	for (guint i = first; i < snap->events->len; i++) {
		if (SNAPSHOT_ROW(snap, events, extent_event, i)->from_hook == has_hooks) {
			report_event(out, snap, SNAPSHOT_ROW(snap, events, extent_event, i), 1);
			g_string_append_c(out, '\n');
		}
	}
}

void report_explanation(GString *out, const struct snapshot *snap)
{
	if (facts_get(snap->facts, "rss.parts")) {
		g_string_append_printf(out, "\nRSS: %s%s",
				       word_bytes(facts_number(snap->facts, "rss.total_bytes")).text,
				       json_is_true(facts_get(snap->facts, "rss.approximate"))
					       ? ", approximate (read while the process ran)"
					       : "");
		uint64_t read_ms = facts_number(snap->facts, "rss.elapsed_ms");
		if (read_ms + 2000 < facts_number(snap->facts, "elapsed_ms"))
			g_string_append_printf(out, ", as of %s", word_duration(read_ms).text);
		report_ledger(g_string_append_c(out, '\n'), snap->facts);
	}
	json_auto_t *findings = report_findings(snap);
	for (size_t i = 0; i < json_array_size(findings); i++)
		append_wrapped(g_string_append(out, i ? "" : "\nFINDINGS\n"), "* ", "  ",
			       facts_text(json_array_get(findings, i), "text"), TEXT_WIDTH);
}

void report_memory(GString *out, const struct snapshot *snap)
{
	append_arenas(out, snap->facts);
	if (json_array_size(facts_get(snap->facts, "size_classes")))
		report_classes(g_string_append(out, "\nSIZE CLASSES\n"), facts_get(snap->facts, "size_classes"),
			       LISTED_CLASSES);
	append_events(out, snap);
	if (json_array_size(facts_get(snap->facts, "mappings")))
		report_mappings(g_string_append(out, "\nMAPPINGS\n"), facts_get(snap->facts, "mappings"),
				LISTED_MAPPINGS);
}
