#include "cli/closing.h"

#include "cli/messages.h"
#include "report/words.h"

enum { SUMMARY_SITES = 5, LISTED_FAILURES = 3, NEGLIGIBLE_SHARE = 20 };

struct followed_child {
	pid_t pid;
	char *path;
	const struct writer_file *file;
	GError *failure;
};

struct followed_child *followed_child_new(pid_t pid, const char *path, const struct writer_file *file,
					  const GError *failure)
{
	struct followed_child *child = g_new(struct followed_child, 1);
	*child = (struct followed_child){ pid, g_strdup(path), file, failure ? g_error_copy(failure) : NULL };
	return child;
}

void followed_child_free(void *data)
{
	struct followed_child *child = data;
	g_free(child->path);
	g_clear_error(&child->failure);
	g_free(child);
}

static void append_ending(GString *out, const struct session *session)
{
	double stop_ms = (double)target_longest_stop_ns(session->target) / 1e6;
	size_t threads = session->threads_at_detach;
	if (target_state(session->target) == TARGET_ENDED)
		g_string_append_printf(out, "The process ended with status %d.\n",
				       target_exit_status(session->target));
	else if (session->left_probes)
		g_string_append(out, "Detached, but the probes could not be taken out.\n");
	else
		g_string_append_printf(out,
				       "Detached: code restored, %zu thread%s let go, longest stop %.1f ms.\n",
				       threads, plural(threads), stop_ms);
	if (session->left_mappings)
		g_string_append(out, "memspy's mappings could not be removed. They are inert; the next attach "
				     "tries again.\n");
}

static void append_recordings(GString *out, const struct session *first, const GPtrArray *followed)
{
	unsigned snapshots = writer_file_snapshots(first->record.file), children = 0;
	if (snapshots) {
		g_string_append_printf(out, "%u snapshot%s: memspy report ", snapshots, plural(snapshots));
		bool plain = strspn(first->path, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "/._+-") ==
			     strlen(first->path);
		g_autofree char *path = g_strconcat(first->path[0] == '-' ? "./" : "", first->path, NULL);
		g_autofree char *quoted = plain ? g_strdup(path) : g_shell_quote(path);
		append_escaped(out, quoted);
		g_string_append_c(out, '\n');
	}
	const char *example = NULL;
	for (guint i = 0; i < followed->len; i++) {
		const struct followed_child *child = followed->pdata[i];
		if (child->file && writer_file_snapshots(child->file) && children++ == 0)
			example = child->path;
	}
	if (children) {
		g_string_append_printf(out, "%s child process%s recorded, %s ", word_count(children).text,
				       children == 1 ? " was" : "es were",
				       children == 1 ? "in" : "in files like");
		append_escaped(out, example);
		g_string_append_c(out, '\n');
	}
}

static enum site_counter choose_counter(const struct session *first)
{
	if (facts_number(first->leaks, "lost_bytes"))
		return SITE_LOST_BYTES;
	// Of a program that has cleaned up after itself, the peak is what is worth knowing.
	const struct heap_totals *totals = heap_totals(first->heap, HEAP_MALLOC);
	return totals->live_bytes > totals->peak_bytes / NEGLIGIBLE_SHARE ? SITE_LIVE_BYTES
									  : SITE_BYTES_AT_PEAK;
}

static void append_summary(GString *text, const struct session *first, const GPtrArray *followed)
{
	enum site_counter counter = choose_counter(first);
	g_autoptr(GArray) top = heap_top_sites(first->heap, HEAP_MALLOC, counter, SUMMARY_SITES);
	for (size_t pool = HEAP_FIRST_POOL; pool < heap_kind_count(first->heap); pool++) {
		g_autoptr(GArray) more = heap_top_sites(first->heap, pool, counter, SUMMARY_SITES);
		g_array_append_vals(top, more->data, more->len);
	}
	g_autoptr(snapshot) excerpt = session_excerpt(first, top);
	report_summary(text, excerpt);
	// The verdicts name the sites that matter more.
	if (!first->workshop->verdicts->len)
		report_site_lines(text, excerpt, counter);
	append_ending(text, first);
	append_recordings(text, first, followed);
}

/** A function that was named for a script's program, or for a plugin, has had to wait for that. */
static bool report_missing_functions(const struct workshop *workshop)
{
	const GPtrArray *pools = workshop->options->pools;
	for (guint i = 0; i < pools->len; i++) {
		const GPtrArray *functions = ((const struct pool *)pools->pdata[i])->functions;
		for (guint j = 0; j < functions->len; j++) {
			if (!g_hash_table_contains(workshop->found_pool_functions, functions->pdata[j])) {
				say("--pool: no module that was loaded has %s, so that pool was not measured",
				    ((const struct pool_function *)functions->pdata[j])->text);
				return true;
			}
		}
	}
	return false;
}

static void explain_no_heap(const struct session *session)
{
	pid_t pid = target_pid(session->target);
	if (!session->inspection.facts || session->was_unborn) {
		say("%s (%d) %s before its allocator could be probed", session_name(session), pid,
		    target_state(session->target) == TARGET_ENDED ? "ended" : "was let go");
		return;
	}
	bool recorded = session->record.file && writer_file_snapshots(session->record.file);
	say("no allocator found in %s (%d), so its heap was not measured; for a stripped program, give "
	    "--debug-file%s%s",
	    session_name(session), pid, recorded ? "; its mappings are in " : "",
	    recorded ? session->path : "");
}

static const GError *failure_of(const GError *failure, const struct writer_file *file)
{
	return failure || !file ? failure : writer_file_failure(file);
}

int closing_report(const struct session *first, const GPtrArray *followed)
{
	g_autoptr(GString) text = g_string_new(NULL);
	if (first->measured && first->record.file && first->has_run)
		append_summary(text, first, followed);
	int status = first->has_run ? budgets_report(first->workshop, text) : 0;
	say_flush();
	fputs(text->str, stderr);
	writer_flush(first->workshop->writer);
	const GArray *debug_files = first->workshop->options->debug_files;
	for (guint i = 0; i < debug_files->len; i++) {
		const struct debug_file *file = &g_array_index(debug_files, struct debug_file, i);
		if (!catalog_uses_debug_file(first->workshop->catalog, file))
			say("%s was not used: %s", file->path,
			    file->build_id
				    ? "no module has its build ID"
				    : "it has no build ID, and no module has its code or a debuglink to it");
	}
	const struct stop_conditions *stop = &first->workshop->options->stop;
	if (stop->is_set && !first->workshop->stopped_pid && first->has_run)
		say("--stop-when: no call has met the condition%s",
		    stop->functions->len ? "; is the function spelt as a report spells it?" : "");
	unsigned failures = 0;
	for (guint i = 0; i < followed->len; i++) {
		const struct followed_child *child = followed->pdata[i];
		const GError *failure = failure_of(child->failure, child->file);
		if (failure && failures++ < LISTED_FAILURES)
			say("child %d: %s", child->pid, failure->message);
	}
	if (failures > LISTED_FAILURES)
		say("%u more children could not be recorded", failures - LISTED_FAILURES);
	const GError *failure = failure_of(first->failure, first->record.file);
	bool all_well = false;
	if (failure)
		say("%s", failure->message);
	else if (first->lacks_allocator || !first->measured)
		explain_no_heap(first);
	else if (first->workshop->options->leaks && !facts_get(first->leaks, "lost_bytes") &&
		 !options_have_budget(first->workshop->options))
		say("the scan for leaks failed: %s", first->leaks
							     ? facts_text(first->leaks, "failure")
							     : "the process ended before it could be made");
	else
		all_well = !failures && !report_missing_functions(first->workshop);
	say_flush();
	return all_well ? status : EXIT_MEMSPY_FAILED;
}
