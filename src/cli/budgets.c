/* Holds each process against --max-leak, --max-peak and --max-rss. What could not be measured never passes. */
#include "cli/session.h"

#include "report/words.h"

enum { BLAMED_SITES = 5, LISTED_PROCESSES = 10 };

static const struct budget_row {
	const char *name;
	const char *figure;
	enum site_counter blame;
} rows[BUDGETS] = {
	[BUDGET_LEAK] = { "leaked", "heaps.malloc.lost_bytes", SITE_LOST_BYTES },
	[BUDGET_PEAK] = { "peak heap", "heaps.malloc.peak_bytes", SITE_BYTES_AT_PEAK },
	[BUDGET_RSS] = { "peak RSS", "rss.peak_bytes", SITE_BYTES_AT_PEAK },
};

/** A pool's peak is held against the budget as malloc's is. */
static uint64_t measure(const struct session *session, enum budget budget, size_t *kind)
{
	uint64_t size_bytes = facts_number(session->last_facts, rows[budget].figure);
	// The last program may have had no heap to scan.
	if (budget == BUDGET_LEAK)
		size_bytes = MAX(size_bytes, facts_number(session->past_leaks, "lost_bytes"));
	*kind = HEAP_MALLOC;
	for (size_t pool = HEAP_FIRST_POOL; budget == BUDGET_PEAK && pool < heap_kind_count(session->heap);
	     pool++) {
		if (heap_totals(session->heap, pool)->peak_bytes > size_bytes) {
			size_bytes = heap_totals(session->heap, pool)->peak_bytes;
			*kind = pool;
		}
	}
	return size_bytes;
}

/** NULL if the figure can be trusted. */
static const char *doubt_about(const struct session *session, enum budget budget, bool is_over)
{
	const json_t *facts = session->last_facts;
	if (session->failure)
		return session->failure->message;
	if (!is_over && session->workshop->options->command == COMMAND_RUN &&
	    target_state(session->target) != TARGET_ENDED)
		return "memspy let it go before it ended";
	if (budget == BUDGET_RSS)
		return facts_get(facts, rows[budget].figure) && session->saw_its_end ? NULL : "it ended unseen";
	if (budget == BUDGET_LEAK && facts_number(session->past_leaks, "unscanned_programs") && !is_over)
		return "it called exec with live blocks, in a way that left no time for a scan";
	if (report_lacks_a_heap(facts))
		return NULL;
	if (report_doubt(facts))
		return report_doubt(facts);
	if (budget == BUDGET_LEAK && facts_get(facts, "leaks.failure"))
		return facts_text(facts, "leaks.failure");
	if (budget == BUDGET_LEAK && json_is_true(facts_get(facts, "leaks.may_miss_some")) && !is_over)
		return "freed memory of this allocator from before the attach can hide leaks";
	return facts_get(facts, rows[budget].figure) ? NULL : "it ended before it could be scanned";
}

static void append_verdict(GString *out, const char *verdict, enum budget budget, uint64_t size_bytes,
			   const struct options *options)
{
	g_string_append_printf(out, "%-5s %-9s %15s B  (budget %s)", verdict, rows[budget].name,
			       word_count(size_bytes).text, word_bytes(options->budgets[budget]).text);
}

static void append_process(GString *out, const struct session *session)
{
	append_escaped(out, session_name(session));
	g_string_append_printf(out, " (%d)", target_pid(session->target));
}

static void blame(struct session *session, enum budget budget, size_t kind)
{
	g_autoptr(GArray) top = heap_top_sites(session->heap, kind, rows[budget].blame, BLAMED_SITES);
	g_autoptr(GArray) mapped = heap_top_sites(session->heap, HEAP_MMAP, rows[budget].blame, BLAMED_SITES);
	if (budget == BUDGET_RSS)
		g_array_append_vals(top, mapped->data, mapped->len);
	g_autoptr(snapshot) excerpt = session_excerpt(session, top);
	report_site_lines(session->workshop->verdicts, excerpt, rows[budget].blame);
}

void budgets_judge(struct session *session)
{
	struct workshop *workshop = session->workshop;
	GString *out = workshop->verdicts;
	workshop->judged++;
	for (enum budget budget = 0; budget < BUDGETS; budget++) {
		if (workshop->options->budgets[budget] == NO_LIMIT)
			continue;
		size_t kind = HEAP_MALLOC;
		uint64_t size_bytes = measure(session, budget, &kind);
		const char *doubt =
			doubt_about(session, budget, size_bytes > workshop->options->budgets[budget]);
		bool is_listed = workshop->over_budget + workshop->unjudged < LISTED_PROCESSES;
		workshop->worst[budget] = doubt ? NO_LIMIT : MAX(workshop->worst[budget], size_bytes);
		workshop->unjudged += doubt != NULL;
		workshop->over_budget += !doubt && size_bytes > workshop->options->budgets[budget];
		if (doubt && is_listed) {
			g_string_append_printf(out, "NO VERDICT on %s for ", rows[budget].name);
			append_process(out, session);
			append_escaped(g_string_append(out, ": "), doubt);
			g_string_append_c(out, '\n');
		} else if (is_listed && size_bytes > workshop->options->budgets[budget]) {
			append_verdict(out, "FAIL", budget, size_bytes, workshop->options);
			append_process(g_string_append(out, " in "), session);
			if (kind != HEAP_MALLOC)
				append_escaped(g_string_append(out, ", pool "), heap_name(session->heap, kind));
			g_string_append(out,
					(budget == BUDGET_LEAK ? facts_number(session->past_leaks, "lost_bytes")
							       : session->execs)
						? ", or a program before its exec\n"
						: "\n");
			if (budget == BUDGET_LEAK)
				report_unread_memory(out, session->last_facts);
			blame(session, budget, kind);
		}
	}
}

int budgets_report(const struct workshop *workshop, GString *out)
{
	g_string_append(out, workshop->verdicts->str);
	if (workshop->over_budget + workshop->unjudged > LISTED_PROCESSES)
		g_string_append_printf(out, "%u more verdicts like these are not shown.\n",
				       workshop->over_budget + workshop->unjudged - LISTED_PROCESSES);
	for (enum budget budget = 0; budget < BUDGETS; budget++) {
		if (workshop->options->budgets[budget] == NO_LIMIT ||
		    workshop->worst[budget] > workshop->options->budgets[budget])
			continue;
		append_verdict(out, "ok", budget, workshop->worst[budget], workshop->options);
		if (workshop->judged > 1)
			g_string_append_printf(out, ", the most of %s processes",
					       word_count(workshop->judged).text);
		g_string_append_c(out, '\n');
	}
	return workshop->unjudged ? EXIT_MEMSPY_FAILED : workshop->over_budget ? EXIT_OVER_BUDGET : 0;
}
