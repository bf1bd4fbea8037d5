/* The commands that read recordings. */
#include "cli/commands.h"
#include "cli/growth.h"
#include "cli/messages.h"
#include "cli/output.h"

#include "report/words.h"
#include "snapshot/diff.h"
#include "snapshot/recording.h"
#include "target/target.h"
#include "ui/dashboard.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

enum { BUFFER_BYTES = 1 << 16 };

static char draft_path[PATH_MAX];

static void remove_draft(int number)
{
	unlink(draft_path);
	signal(number, SIG_DFL);
	raise(number);
}

static bool open_output(const struct options *options, struct output *output, GError **error)
{
	static char buffer[BUFFER_BYTES];

	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	// A report tells as much as its recording does, so a new one is as private.
	if (!output_open(output, options->output, OUTPUT_PRIVATE, error))
		return false;
	if (options->format->is_binary && isatty(fileno(output->stream))) {
		output_discard(output);
		return fail(error, ERROR_USAGE,
			    "%s is binary, so it is not written to a terminal; give -o FILE",
			    options->format->name);
	}
	static const int endings[] = { SIGINT, SIGTERM, SIGHUP };
	g_strlcpy(draft_path, output->draft_path ? output->draft_path : "", sizeof draft_path);
	for (size_t i = 0; i < G_N_ELEMENTS(endings); i++)
		if (signal(endings[i], remove_draft) == SIG_IGN)
			signal(endings[i], SIG_IGN);
	setvbuf(output->stream, buffer, _IOFBF, sizeof buffer);
	errno = 0;
	return true;
}

bool print_snapshot(const struct options *options, const struct snapshot *snap, GError **error)
{
	struct output output;
	if (!report_can_rank(snap->older ? facts_get(snap->facts, "old") : snap->facts, &options->report,
			     error) ||
	    (snap->older && !report_can_rank(facts_get(snap->facts, "new"), &options->report, error)))
		return false;
	if (options->format->needs_sites && !facts_get(snap->facts, "heaps"))
		return fail(error, ERROR_FAILED,
			    "the heap was not measured, so there is nothing to write as %s",
			    options->format->name);
	const struct report_format *format = options->format;
	struct report_options chosen = options->report;
	if (format->keys && !strstr(format->keys, chosen.ranking->key))
		return fail(error, ERROR_USAGE, "%s cannot be weighed by %s, only by: %s", format->name,
			    chosen.ranking->key, format->keys);
	if (!open_output(options, &output, error))
		return false;
	chosen.top = chosen.top ? chosen.top : format->whole_stacks;
	if (!options->report.top && chosen.top && snap->sites->len > chosen.top)
		say("sites beyond the top %s are summed, without their callers; --top keeps more",
		    word_count(chosen.top).text);
	(snap->older ? format->write_diff : format->write)(output.stream, snap, &chosen);
	return output_close(&output, error);
}

static void add_to_list(void *list, const struct snapshot *seen)
{
	json_array_append_new(list, report_list_entry(seen));
}

static void warn_if_unfinished(const char *path, const struct snapshot *chosen)
{
	if (chosen->cut_short)
		say("%s is cut short; snapshot %zu is its last whole one", path, chosen->count - 1);
	else if (chosen->index + 1 == chosen->count && !report_is_closing(chosen->facts))
		say("%s has no closing snapshot: memspy is still writing it, was killed, or ran out of disk",
		    path);
}

int report_command(const struct options *options, GError **error)
{
	const char *path = options->operands[0];
	json_auto_t *list = json_array();
	g_autoptr(snapshot) chosen =
		recording_read(path, options->snapshot, options->list ? add_to_list : NULL, list, error);
	struct output output;
	if (!chosen ||
	    !(options->list ? open_output(options, &output, error) : print_snapshot(options, chosen, error)))
		return EXIT_MEMSPY_FAILED;
	if (options->list) {
		options->format->write_list(output.stream, list);
		if (!output_close(&output, error))
			return EXIT_MEMSPY_FAILED;
	}
	warn_if_unfinished(path, chosen);
	return 0;
}

int view_command(const struct options *options, GError **error)
{
	return dashboard_view(options->operands[0], options->snapshot, error) ? 0 : EXIT_MEMSPY_FAILED;
}

struct side {
	const char *path;
	long index;
	struct snapshot *snap;
	GError *failure;
};

static void read_side(void *job, void *)
{
	struct side *side = job;
	side->snap = recording_read(side->path, side->index, NULL, NULL, &side->failure);
}

int diff_command(const struct options *options, GError **error)
{
	const char *old_path = options->operands[0],
		   *new_path = options->operands[options->operands[1] != NULL];
	long from = options->from == SNAPSHOT_LAST && old_path == new_path ? 0 : options->from;
	struct side old = { .path = old_path, .index = from },
		    new = { .path = new_path, .index = options->snapshot };
	GThreadPool *reader = helper_start(read_side, &old);
	read_side(&new, NULL);
	helper_finish(reader);
	g_autoptr(snapshot) older = old.snap;
	g_autoptr(snapshot) newer = new.snap;
	if (!older || !newer) {
		g_propagate_error(error, older ? g_steal_pointer(&new.failure) : old.failure);
		g_clear_error(&new.failure);
		return EXIT_MEMSPY_FAILED;
	}
	bool has_budget = options->max_growth != NO_LIMIT || options->max_growth_percent >= 0;
	const char *problem = NULL;
	if (old_path == new_path && older->count == 1)
		problem = "has only one snapshot; give a second recording, or record with a shorter --interval";
	else if (!facts_get(older->facts, "heaps") || !facts_get(newer->facts, "heaps"))
		problem = "has no heap: no allocator was found";
	else if (has_budget && (older->cut_short || newer->cut_short))
		problem = "is cut short, so there is no verdict";
	if (problem) {
		g_set_error(error, MEMSPY_ERROR, ERROR_FAILED, "%s %s",
			    facts_get(older->facts, "heaps") && !older->cut_short ? new_path : old_path,
			    problem);
		return EXIT_MEMSPY_FAILED;
	}
	if (old_path != new_path)
		warn_if_unfinished(old_path, older);
	warn_if_unfinished(new_path, newer);
	if (has_budget && !(old_path == new_path ? growth_check_alone(newer, new_path, error)
						 : growth_add_children(older, old_path, error) &&
							   growth_add_children(newer, new_path, error)))
		return EXIT_MEMSPY_FAILED;
	g_autoptr(snapshot) diff = snapshot_diff(g_steal_pointer(&older), g_steal_pointer(&newer));
	if (!print_snapshot(options, diff, error))
		return EXIT_MEMSPY_FAILED;
	return has_budget ? growth_judge(options, diff, error) : 0;
}
