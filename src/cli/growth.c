/* Holds a difference against --max-growth. What could not be measured never passes. */
#include "cli/growth.h"

#include "cli/messages.h"
#include "report/words.h"
#include "snapshot/diff.h"
#include "snapshot/recording.h"

#include <math.h>

enum { SURE_DEVIATIONS = 3 };

static bool was_let_go(const json_t *facts)
{
	return g_strcmp0(facts_text(facts, "reason"), "detach") == 0 &&
	       !json_is_true(facts_get(facts, "capture.attached"));
}

bool growth_check_alone(const struct snapshot *snap, const char *path, GError **error)
{
	return json_is_true(facts_get(snap->facts, "capture.attached")) ||
	       !(facts_number(snap->facts, "capture.untraced_children") +
		 facts_number(snap->facts, "capture.followed_children")) ||
	       fail(error, ERROR_FAILED,
		    "no verdict: %s leaves out the program's children; compare two runs with --follow, or "
		    "attach",
		    path);
}

bool growth_add_children(struct snapshot *snap, const char *path, GError **error)
{
	if (facts_number(snap->facts, "capture.untraced_children") &&
	    !json_is_true(facts_get(snap->facts, "capture.attached")))
		return fail(error, ERROR_FAILED,
			    "no verdict: %s leaves out the program's children; record with --follow", path);
	int64_t missing = (int64_t)facts_number(snap->facts, "capture.followed_children");
	uint64_t stillborn = facts_number(snap->facts, "capture.stillborn_children");
	g_autofree char *folder = g_path_get_dirname(path), *first = g_path_get_basename(path);
	g_autoptr(GDir) listing = missing ? g_dir_open(folder, 0, NULL) : NULL;
	for (const char *name; listing && (name = g_dir_read_name(listing));) {
		g_autofree char *other = g_build_filename(folder, name, NULL);
		g_autoptr(snapshot) child = recording_is_numbered(name, first)
						    ? recording_read(other, SNAPSHOT_LAST, NULL, NULL, NULL)
						    : NULL;
		// An earlier run may have left files of the same form.
		if (!child || child->cut_short ||
		    !json_equal(facts_get(child->facts, "capture.id"), facts_get(snap->facts, "capture.id")))
			continue;
		if (report_doubt(child->facts) && !report_lacks_a_heap(child->facts))
			return fail(error, ERROR_FAILED, "no verdict: in %s, %s", other,
				    report_doubt(child->facts));
		missing += (int64_t)facts_number(child->facts, "capture.followed_children") - 1;
		stillborn = MAX(stillborn, facts_number(child->facts, "capture.stillborn_children"));
		if (was_let_go(child->facts))
			json_object_set(snap->facts, "reason", facts_get(child->facts, "reason"));
		snapshot_absorb(snap, g_steal_pointer(&child));
	}
	return missing == (int64_t)stillborn ||
	       fail(error, ERROR_FAILED,
		    "no verdict: the recordings of the program's children are not all beside "
		    "%s, under its name",
		    path);
}

/** A sample stands for about one interval of bytes. Of counts, this says nothing. */
static double variance_of(const json_t *facts, const struct ranking *ranking)
{
	double interval = (double)facts_number(facts, "capture.sample_bytes");
	return interval == 0 ? 0
	       : ranking->is_count
		       ? INFINITY
		       : ((double)facts_number(facts_heap(facts, "malloc"), ranking->total) + interval) *
				 interval;
}

/** Returns the exit status. */
static int judge_heap(const struct options *options, const struct snapshot *diff, size_t kind)
{
	const struct ranking *ranking = options->report.ranking;
	const char *heap = diff->heap_names[kind];
	const json_t *old = facts_get(diff->facts, "old"), *new = facts_get(diff->facts, "new");
	uint64_t before = facts_number(facts_heap(old, heap), ranking->total), limit = options->max_growth;
	int64_t growth = (int64_t)facts_number(facts_heap(diff->facts, heap), ranking->total);
	if (options->max_growth_percent >= 0)
		limit = MIN(limit, (uint64_t)MIN((double)before * options->max_growth_percent / 100, 0x1p63));
	bool is_over = growth > 0 && (uint64_t)growth > limit;
	const char *doubt = NULL;
	if (!facts_heap(old, heap) || !facts_heap(new, heap))
		doubt = "only one of the recordings has that pool";
	else if (kind == HEAP_MALLOC &&
		 fabs((double)growth - (double)limit) <
			 SURE_DEVIATIONS * sqrt(variance_of(old, ranking) + variance_of(new, ranking)))
		doubt = "the estimates from --sample are too rough to tell";
	else if (!is_over && was_let_go(new))
		doubt = "memspy let the new one go before it ended";
	if (doubt)
		say("no verdict on the growth in %s: %s", heap, doubt);
	else
		say("%-4s  growth of %s in %s: %s%s, from %s (budget %s)", is_over ? "FAIL" : "ok",
		    ranking->description, heap, growth < 0 ? "-" : "+", word_count((uint64_t)ABS(growth)).text,
		    word_count(before).text, word_count(limit).text);
	return doubt ? EXIT_MEMSPY_FAILED : is_over ? EXIT_OVER_BUDGET : 0;
}

int growth_judge(const struct options *options, const struct snapshot *diff, GError **error)
{
	const json_t *sides[] = { facts_get(diff->facts, "old"), facts_get(diff->facts, "new") };
	for (size_t i = 0; i < G_N_ELEMENTS(sides); i++) {
		const char *doubt = report_doubt(sides[i]);
		if (doubt || !facts_get(facts_heap(sides[i], "malloc"), options->report.ranking->total)) {
			g_set_error(error, MEMSPY_ERROR, ERROR_FAILED, "no verdict: in the %s snapshot, %s",
				    i ? "new" : "old", doubt ? doubt : "that figure has no total");
			return EXIT_MEMSPY_FAILED;
		}
	}
	int status = 0;
	for (size_t kind = 0; kind < HEAP_KINDS && diff->heap_names[kind]; kind++) {
		int verdict = kind == HEAP_MMAP ? 0 : judge_heap(options, diff, kind);
		status = MAX(status, verdict);
	}
	return status;
}
