/* When a session's figures go out: to the timeline, the recording, the dashboard and the metrics file. */
#include "cli/messages.h"
#include "cli/output.h"
#include "cli/session.h"

#include <string.h>
#include <time.h>

/** Samples start this close together and thin out with time, to MAX_SAMPLE_MS apart. */
enum { MIN_SAMPLE_MS = 20, MAX_SAMPLE_MS = 1000, SAMPLE_THINNING = 50 };
enum { SCREEN_PERIOD_MS = 500, CENSUS_PATIENCE_MS = 1000, METRIC_SITES = 2000 };

static uint64_t cpu_ms_of(pid_t pid)
{
	clockid_t clock;
	struct timespec time = {};
	if (clock_getcpuclockid(pid, &clock) == 0)
		clock_gettime(clock, &time);
	return (uint64_t)(time.tv_sec * 1000 + time.tv_nsec / 1000000);
}

void outlets_take_sample(struct session *session)
{
	uint64_t now_ms = session_elapsed_ms(session);
	session->next_sample_ms = now_ms + CLAMP(now_ms / SAMPLE_THINNING, MIN_SAMPLE_MS, MAX_SAMPLE_MS);
	uint64_t own_bytes = session->probes ? probes_resident_bytes(session->probes) : 0;
	g_autofree char *status = proc_read(target_tid(session->target), "status", NULL);
	uint64_t rss_bytes = strtoull(proc_field(status, "VmRSS"), NULL, 10) * 1024;
	uint64_t kernel_peak_bytes = strtoull(proc_field(status, "VmHWM"), NULL, 10) * 1024;
	if (!rss_bytes)
		return;
	own_bytes = MIN(own_bytes, rss_bytes);
	const struct heap_totals *totals = heap_totals(session->heap, HEAP_MALLOC);
	struct extents *extents = heap_extents(session->heap);
	extents_note_faults(extents, proc_faults(target_pid(session->target), false));
	session->last_sample =
		(struct sample){ { now_ms, totals->live_bytes, heap_take_recent_peak(session->heap), rss_bytes,
				   own_bytes, totals->calls, extents->purged_bytes,
				   extents->refaulted_bytes } };
	session->cpu_ms = MAX(session->cpu_ms, cpu_ms_of(target_pid(session->target)));
	// The kernel's mark catches what comes and goes between samples, once it rises above what it was at the
	// attach.
	bool has_peaked = kernel_peak_bytes != session->kernel_peak_bytes &&
			  (session->first_rss_bytes || !session->attached);
	session->peak_rss_bytes =
		MAX(session->peak_rss_bytes, MAX(rss_bytes, has_peaked ? kernel_peak_bytes : 0) - own_bytes);
	session->kernel_peak_bytes = kernel_peak_bytes;
	if (!session->first_rss_bytes) {
		session->first_rss_bytes = rss_bytes - own_bytes;
		session->first_cpu_ms = session->cpu_ms;
	}
	if (session->measured)
		drafter_add_sample(session->record.drafter, &session->last_sample);
	if (session->screen.drafter)
		drafter_add_sample(session->screen.drafter, &session->last_sample);
}

void outlets_note_exec(struct session *session)
{
	uint64_t peak_bytes = target_peak_before_exec(session->target),
		 own_bytes = session->last_sample.fields[SAMPLE_MEMSPY_BYTES];
	// The kernel's figure never falls, and takes in children's. Only a rise without those is this
	// program's.
	if (session->peak_before_exec_bytes && peak_bytes > MAX(session->peak_before_exec_bytes, own_bytes) &&
	    !proc_faults(target_pid(session->target), true))
		session->peak_rss_bytes = MAX(session->peak_rss_bytes, peak_bytes - own_bytes);
	session->peak_before_exec_bytes = peak_bytes;
}

static void note_changes(struct session *session)
{
	struct drafter *const drafters[] = { session->record.drafter, session->screen.drafter };
	drafters_note_changes(session->heap, drafters, session->screen.drafter ? 2 : 1);
}

static void send_to(struct session *session, const struct outlet *outlet, const json_t *facts)
{
	if (outlet->file)
		writer_write(session->workshop->writer, outlet->file,
			     drafter_take(outlet->drafter, session->heap, facts));
}

void outlets_write(struct session *session, const char *reason)
{
	json_decref(session->last_facts);
	session->last_facts = facts_of(session, reason);
	note_changes(session);
	send_to(session, &session->record, session->last_facts);
	if (session->screen_is_ready || session->over)
		send_to(session, &session->screen, session->last_facts);
	if (session->metrics && (session->over || !writer_file_is_busy(session->metrics))) {
		g_autoptr(GArray) top =
			heap_top_sites(session->heap, HEAP_MALLOC, SITE_LIVE_BYTES, METRIC_SITES);
		writer_write(
			session->workshop->writer, session->metrics,
			draft_excerpt(session->workshop->catalog, session->heap, session->last_facts, top));
	}
}

void outlets_reclaim(struct session *session)
{
	if (!session->measured || !session->probes)
		return;
	inspection_cancel(session);
	lookout_settle(session->lookout, 0, true);
	// The dashboard starts afresh, and has no use for what is about to go.
	session->screen_is_ready = false;
	outlets_write(session, "memory limit");
	g_autoptr(GArray) kept = heap_reclaim(session->heap);
	drafter_note_reclaim(session->record.drafter, kept);
	if (session->screen.drafter)
		drafter_note_reclaim(session->screen.drafter, g_array_set_size(kept, 0));
	session->screen.next_ms = 0;
	// These name sites by their old numbers.
	json_object_del(session->inspection.facts, "site_details");
	json_object_del(session->leaks, "paths");
	session->inspection.focus = 0;
}

bool outlets_are_busy(const struct session *session)
{
	return (session->record.file && writer_file_is_busy(session->record.file)) ||
	       (session->screen.drafter &&
		(!session->screen.next_ms || writer_file_is_busy(session->screen.file) ||
		 !session->screen_is_ready));
}

static void write_due_snapshot(struct session *session, uint64_t now_ms)
{
	// It waits a little for a census. While the writer is behind, changes add up here instead of queueing
	// there.
	if (!session->snapshot_due_ms) {
		session->snapshot_due_ms = now_ms + 1;
		session->inspection.next_ms = session->snapshot_wanted ? 0 : session->inspection.next_ms;
		session_drain(session, false);
		inspection_start(session, now_ms);
	}
	if (writer_file_is_busy(session->record.file) ||
	    (session->inspection.census && now_ms < session->snapshot_due_ms + CENSUS_PATIENCE_MS))
		return;
	session_drain(session, false);
	outlets_take_sample(session);
	outlets_write(session, session->snapshot_wanted ? "signal" : "interval");
	session->snapshot_wanted = false;
	session->snapshot_due_ms = 0;
	uint64_t interval_ms = (uint64_t)session->workshop->options->interval_ms,
		 *next_ms = &session->record.next_ms;
	if (now_ms >= *next_ms)
		*next_ms += (now_ms - *next_ms) / interval_ms * interval_ms + interval_ms;
}

void outlets_step(struct session *session, uint64_t now_ms)
{
	if (now_ms >= session->next_sample_ms) {
		outlets_take_sample(session);
		lookout_refresh(session->lookout, session->probes, false);
	}
	if (session->measured && (now_ms >= session->record.next_ms || session->snapshot_wanted))
		write_due_snapshot(session, now_ms);
	if (!session->screen_is_ready || now_ms < session->screen.next_ms ||
	    writer_file_is_busy(session->screen.file) || probes_await_loader(session->probes))
		return;
	inspection_start(session, now_ms);
	json_auto_t *facts = facts_of(session, "live");
	note_changes(session);
	send_to(session, &session->screen, facts);
	session->screen.next_ms = now_ms + SCREEN_PERIOD_MS;
}

void outlets_open_screen(struct session *session, payload_taker *take, void *data)
{
	session->screen = (struct outlet){ drafter_new(session->workshop->catalog),
					   writer_open_feed(session->workshop->writer, take, data), 0 };
}

static bool open_metrics(const char *path, struct output *output, GError **error)
{
	// node_exporter runs as a user of its own.
	return output_open(output, path, OUTPUT_PUBLIC, error);
}

static void write_metrics(void *path, GString *payload)
{
	static bool has_complained;
	g_autoptr(snapshot) excerpt = snapshot_new();
	g_autoptr(GError) failure = NULL;
	struct output output;
	if (snapshot_apply(excerpt, (const uint8_t *)payload->str, payload->len, &failure) &&
	    open_metrics(path, &output, &failure)) {
		report_metrics(output.stream, excerpt);
		output_close(&output, &failure);
	}
	if (failure && !has_complained)
		say("%s", failure->message);
	has_complained = failure != NULL;
	g_string_free(payload, TRUE);
}

bool outlets_check_metrics(const struct options *options, GError **error)
{
	struct output output;
	if (!options->metrics)
		return true;
	g_autofree char *metrics = g_canonicalize_filename(options->metrics, NULL),
			*recording = options->output ? g_canonicalize_filename(options->output, NULL) : NULL;
	if (g_strcmp0(metrics, recording) == 0 || strcmp(options->metrics, "-") == 0)
		return fail(error, ERROR_USAGE, "--metrics needs a file of its own");
	if (!open_metrics(options->metrics, &output, error))
		return false;
	output_discard(&output);
	return true;
}

void outlets_open_metrics(struct session *session)
{
	session->metrics = writer_open_feed(session->workshop->writer, write_metrics,
					    (void *)session->workshop->options->metrics);
}
