#include "cli/session.h"

/** Samples start this close together and thin out with time, to MAX_SAMPLE_MS apart. */
enum { MIN_SAMPLE_MS = 20, MAX_SAMPLE_MS = 1000, SAMPLE_THINNING = 50 };
/** More than all rings can hold: a target that keeps running cannot keep a drain going for ever. */
enum { MAX_DRAIN_BATCHES = 1 << 16 };

uint64_t session_elapsed_ms(const struct session *session)
{
	return (uint64_t)(g_get_monotonic_time() - session->started_us) / 1000;
}

static size_t take_batch(struct session *session, bool final, uint64_t now_ms)
{
	struct raw_event events[EVENT_BATCH];
	size_t count = probes_read(session->probes, final, events);
	heap_apply(session->heap, events, count, now_ms);
	return count;
}

/** Takes in every event up to now. */
static void drain(struct session *session, bool final)
{
	if (!session->probes)
		return;
	// The round that is under way began earlier, so it takes two.
	uint64_t until = probes_rounds(session->probes) + 2;
	for (int batches = 0; batches < MAX_DRAIN_BATCHES; batches++)
		if (take_batch(session, final, session_elapsed_ms(session)) == 0 ||
		    (!final && probes_rounds(session->probes) >= until))
			return;
}

static void take_sample(struct session *session)
{
	uint64_t now_ms = session_elapsed_ms(session);
	session->next_sample_ms = now_ms + CLAMP(now_ms / SAMPLE_THINNING, MIN_SAMPLE_MS, MAX_SAMPLE_MS);
	uint64_t own_bytes = session->probes ? probes_resident_bytes(session->probes) : 0;
	uint64_t rss_bytes = target_resident_bytes(session->target);
	if (!rss_bytes)
		return;
	session->last_sample = (struct sample){ { now_ms, heap_totals(session->heap, HEAP_MALLOC)->live_bytes,
						  heap_take_recent_peak(session->heap), rss_bytes,
						  MIN(own_bytes, rss_bytes) } };
	if (!session->first_rss_bytes)
		session->first_rss_bytes = rss_bytes - MIN(own_bytes, rss_bytes);
	if (session->measured)
		drafter_add_sample(session->drafter, &session->last_sample);
}

static void write_snapshot(struct session *session, const char *reason)
{
	json_decref(session->last_facts);
	session->last_facts = facts_of(session, reason);
	writer_write(session->workshop->writer, session->file,
		     drafter_take(session->drafter, session->heap, session->last_facts));
}

static void on_thread_pointer_shared(void *data)
{
	const struct session *session = data;
	if (session->probes)
		probes_thread_pointer_shared(session->probes);
}

static void on_thread_ends(void *data, pid_t tid, remote_addr thread_pointer, bool process_ends)
{
	struct session *session = data;
	if (session->probes)
		probes_thread_ends(session->probes, tid, thread_pointer);
	// The last chance to see its memory.
	if (process_ends) {
		drain(session, false);
		take_sample(session);
		if (!session->measured)
			facts_note_mappings(session);
	}
}

static void on_child_born(void *data, struct target *child, pid_t parent)
{
	struct session *session = data;
	struct newborn *newborn = g_new(struct newborn, 1);
	*newborn = (struct newborn){ .target = child,
				     .parent_pid = target_pid(session->target),
				     .attached = session->attached,
				     .started_us = session->started_us };
	bool is_copy = target_state(child) == TARGET_ALIVE && session->probes;
	if (is_copy)
		newborn->inheritance = probes_inheritance(session->probes, parent);
	if (!session->workshop->options->follow) {
		session->untraced_children++;
	} else if (is_copy) {
		drain(session, false);
		newborn->heap = heap_fork(session->heap);
	}
	g_queue_push_tail(&session->workshop->newborns, newborn);
}

static enum trap_verdict on_trap(void *data, pid_t tid, struct arch_regs *regs, bool watched)
{
	const struct session *session = data;
	return session->probes ? probes_trap(session->probes, tid, regs, watched) : TRAP_NOT_OURS;
}

static void on_signal(void *data, const siginfo_t *info)
{
	struct session *session = data;
	if (info->si_pid != getpid())
		session->signalled_us[info->si_signo % NSIG] = g_get_monotonic_time();
}

struct session *session_new(struct workshop *workshop, struct target *target, struct recording *recording)
{
	struct session *session = g_new(struct session, 1);
	*session = (struct session){
		.workshop = workshop,
		.target = target,
		.heap = heap_new(workshop->catalog),
		.drafter = drafter_new(workshop->catalog),
		.recording = recording,
		.path = g_strdup(recording_path(recording)),
		.started_us = g_get_monotonic_time(),
		.next_snapshot_ms = (uint64_t)workshop->options->interval_ms,
		.probed = json_array(),
	};
	target_set_hooks(target, &(struct target_hooks){ on_thread_pointer_shared, on_thread_ends,
							 on_child_born, on_trap, on_signal, session });
	facts_note_program(session);
	return session;
}

void session_free(struct session *session)
{
	if (!session)
		return;
	target_free(session->target);
	heap_free(session->heap);
	drafter_free(session->drafter);
	recording_free(session->recording);
	json_t *facts[] = { session->command, session->probed, session->mappings, session->last_facts };
	for (size_t i = 0; i < G_N_ELEMENTS(facts); i++)
		json_decref(facts[i]);
	g_clear_error(&session->failure);
	g_free(session->name);
	g_free(session->path);
	g_free(session);
}

static bool has_allocator(const struct session *session)
{
	return session->probes && probes_allocators(session->probes)->len > 0;
}

static bool begin_recording(struct session *session, GError **error)
{
	if (!recording_begin(session->recording, error))
		return false;
	session->file = writer_open(session->workshop->writer, g_steal_pointer(&session->recording));
	return true;
}

/** An older file of the same name is kept until there is something to put in its place. */
static bool note_allocator(struct session *session, GError **error)
{
	if (session->measured || !has_allocator(session))
		return true;
	session->measured = true;
	return begin_recording(session, error);
}

static void retire_probes(struct session *session)
{
	if (!session->probes)
		return;
	drain(session, true);
	facts_note_probes(session);
	session->unmeasured_programs += !has_allocator(session) && session->has_run;
	g_clear_pointer(&session->probes, probes_free);
	session->workshop->turnover++;
}

static bool plan_probes(struct session *session, GError **error)
{
	session->probes = probes_new(session->target, session->workshop->surveys,
				     session->workshop->options->probes, error);
	return session->probes;
}

static bool place_probes(struct session *session, GError **error)
{
	if (!probes_place(session->probes, error))
		return false;
	target_resume(session->target);
	session->has_run = true;
	session->workshop->turnover++;
	return note_allocator(session, error);
}

static bool follow_exec(struct session *session, GError **error)
{
	retire_probes(session);
	if (session->forked_from && !session->last_facts) {
		// What it has inherited says nothing of the program that it was forked to run.
		heap_free(session->heap);
		drafter_free(session->drafter);
		session->heap = heap_new(session->workshop->catalog);
		session->drafter = drafter_new(session->workshop->catalog);
		session->started_us = g_get_monotonic_time();
		session->next_snapshot_ms = (uint64_t)session->workshop->options->interval_ms;
		session->next_sample_ms = session->first_rss_bytes = 0;
		session->forked_from = 0;
		session->attached = false;
		json_array_clear(session->probed);
	} else if (session->has_run) {
		heap_end_program(session->heap, session_elapsed_ms(session));
		session->execs++;
	}
	if (!target_accept_program(session->target, error))
		return false;
	facts_note_program(session);
	return plan_probes(session, error) && place_probes(session, error);
}

/** A target that has ended or called exec meanwhile is not a failure: its next report says which. */
static void handle_failure(struct session *session, GError *failure)
{
	if (error_is(failure, ERROR_TARGET_CHANGED)) {
		g_error_free(failure);
		target_resume(session->target);
	} else {
		session_end(session, failure);
	}
}

void session_attach(struct session *session)
{
	GError *failure = NULL;
	session->attached = session->has_run = true;
	take_sample(session);
	bool planned = plan_probes(session, &failure);
	if (planned && !has_allocator(session) && !probes_await_loader(session->probes)) {
		facts_note_mappings(session);
		session_end(session, NULL);
	} else if (!planned || !place_probes(session, &failure)) {
		handle_failure(session, failure);
	}
}

struct session *session_follow(struct workshop *workshop, struct newborn *newborn, struct recording *recording)
{
	struct session *session = session_new(workshop, newborn->target, recording);
	if (target_state(session->target) != TARGET_ALIVE) {
		heap_free(newborn->heap);
		return session;
	}
	if (newborn->heap) {
		heap_free(session->heap);
		session->heap = newborn->heap;
		session->started_us = newborn->started_us;
		session->next_snapshot_ms += session_elapsed_ms(session);
		session->forked_from = newborn->parent_pid;
	}
	session->attached = newborn->attached;
	GError *failure = NULL;
	if (!plan_probes(session, &failure) || !place_probes(session, &failure))
		handle_failure(session, failure);
	return session;
}

static void write_due_snapshot(struct session *session, uint64_t now_ms)
{
	// While the writer is behind, changes add up here instead of queueing there.
	if (!session->measured || writer_file_is_busy(session->file))
		return;
	drain(session, false);
	take_sample(session);
	write_snapshot(session, session->snapshot_wanted ? "signal" : "interval");
	session->snapshot_wanted = false;
	uint64_t interval_ms = (uint64_t)session->workshop->options->interval_ms;
	if (now_ms >= session->next_snapshot_ms)
		session->next_snapshot_ms +=
			(now_ms - session->next_snapshot_ms) / interval_ms * interval_ms + interval_ms;
}

size_t session_step(struct session *session)
{
	GError *failure = NULL;
	enum target_state state = target_state(session->target);
	if (state == TARGET_ENDED || (session->file && writer_file_failure(session->file))) {
		session_end(session, NULL);
		return 0;
	}
	if (state == TARGET_EXECUTED ? !follow_exec(session, &failure)
				     : session->probes && !(probes_serve(session->probes, &failure) &&
							    note_allocator(session, &failure))) {
		handle_failure(session, failure);
		return 0;
	}
	if (!session->probes)
		return 0;
	uint64_t now_ms = session_elapsed_ms(session);
	size_t count = take_batch(session, false, now_ms);
	if (now_ms >= session->next_snapshot_ms || session->snapshot_wanted)
		write_due_snapshot(session, now_ms);
	if (now_ms >= session->next_sample_ms)
		take_sample(session);
	return count;
}

static void detach(struct session *session, GError **error)
{
	bool whole = true;
	g_autoptr(GError) failure = NULL;
	if (target_state(session->target) == TARGET_ALIVE) {
		drain(session, false);
		take_sample(session);
		if (session->probes && !probes_remove(session->probes, &whole, &failure) &&
		    !error_is(failure, ERROR_TARGET_CHANGED))
			g_propagate_prefixed_error(error, g_steal_pointer(&failure),
						   "cannot take the probes out: ");
	}
	session->left_mappings = !whole;
	session->threads_at_detach = target_thread_count(session->target);
	target_detach(session->target);
}

void session_end(struct session *session, GError *failure)
{
	session->failure = failure;
	session->over = true;
	// Nothing is lost by ending a program that has not begun, and the user has no use for it untraced.
	if (failure && !session->has_run && session->is_ours && target_state(session->target) != TARGET_ENDED)
		kill(target_pid(session->target), SIGKILL);
	GError *trouble = NULL;
	detach(session, &trouble);
	if (trouble) {
		session->left_probes = true;
		g_clear_error(&session->failure);
		session->failure = trouble;
	}
	retire_probes(session);
	if (!session->file && session->mappings && !session->failure &&
	    !recording_would_replace(session->recording))
		begin_recording(session, &session->failure);
	if (!session->file)
		return;
	write_snapshot(session, target_state(session->target) == TARGET_ENDED ? "exit" : "detach");
	writer_close(session->workshop->writer, session->file);
}
