#include "cli/session.h"

#include "cli/messages.h"

#include <sys/syscall.h>

/** More than all rings can hold: a target that keeps running cannot keep a drain going for ever. */
enum { MAX_DRAIN_BATCHES = 1 << 16 };
enum { ATTACH_TRIES = 50 };

uint64_t session_elapsed_ms(const struct session *session)
{
	return (uint64_t)((session->halted_us ? session->halted_us : g_get_monotonic_time()) -
			  session->started_us) /
	       1000;
}

static size_t take_batch(struct session *session, bool final, uint64_t now_ms)
{
	struct raw_event events[EVENT_BATCH];
	size_t count = probes_read(session->probes, final, events);
	heap_apply(session->heap, events, count, now_ms);
	session->events += count;
	return count;
}

void session_drain(struct session *session, bool final)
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

const char *session_name(const struct session *session)
{
	return facts_text(session->program, "name");
}

struct snapshot *session_excerpt(const struct session *session, const GArray *ids)
{
	return writer_name_draft(
		session->workshop->writer,
		draft_excerpt(session->workshop->catalog, session->heap, session->last_facts, ids));
}

static void on_thread_pointer_shared(void *data)
{
	const struct session *session = data;
	if (session->probes)
		probes_thread_pointer_shared(session->probes);
}

static void on_thread_ends(void *data, pid_t tid, const struct arch_regs *regs, bool process_ends)
{
	struct session *session = data;
	if (!session->probes)
		return;
	if (regs)
		probes_thread_ends(session->probes, tid, arch_thread_pointer_of(regs));
	bool is_killed = regs && arch_syscall_of(regs).number != SYS_exit;
	if (is_killed)
		lookout_thread_is_killed(session->lookout, tid);
	if (is_killed || !regs || process_ends)
		scan_note_ending(session, tid, regs);
	if (!process_ends)
		return;
	// The last chance to see its memory.
	session->saw_its_end = true;
	session_drain(session, true);
	lookout_settle(session->lookout, 0, true);
	outlets_take_sample(session);
	inspection_do_now(session);
	if (session->workshop->options->leaks)
		scan_conclude(scan_read(session, SCAN_ENDING, NULL));
}

/** Jump probes need no tracer, and a child that is not followed should not be touched. */
static bool wants_guest(void *data)
{
	struct session *session = data;
	const struct options *options = session->workshop->options;
	bool wanted = options->follow || options->probes == PROBES_BREAK;
	session->untraced_children += !wanted;
	return wanted;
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
	bool follows = session->workshop->options->follow;
	++*(follows ? &session->followed_children : &session->untraced_children);
	if (follows && is_copy) {
		session_drain(session, false);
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

static void on_waiting(void *data, pid_t late_tid)
{
	struct session *session = data;
	if (session->probes)
		probes_beat(session->probes);
	if (!late_tid)
		return;
	if (late_tid != session->late_tid)
		say("waiting for thread %d to come out of the kernel", late_tid);
	session->late_tid = late_tid;
	if (session->was_probed)
		session_drain(session, false);
}

static bool on_module_loaded(void *data, struct probes *probes, const struct loaded_module *module,
			     GError **error)
{
	struct session *session = data;
	say_progress("Reading the symbols of %s", module->module->path);
	lookout_add_module(session->lookout, probes, module, surveys_get(session->workshop->surveys, module));
	return pools_probe(session->workshop->options->pools, probes, module,
			   session->workshop->found_pool_functions, error);
}

static void on_module_unloaded(void *data, const struct loaded_module *module)
{
	lookout_remove_module(((struct session *)data)->lookout, module);
}

static bool on_program_loaded(void *data, struct probes *probes, GError **error)
{
	struct session *session = data;
	const struct options *options = session->workshop->options;
	lookout_refresh(session->lookout, probes, true);
	// A launcher may go on to the program that is meant, by exec or in a child.
	bool is_meant = session->is_first && !session->execs &&
			(session->attached || !proc_is_launcher(target_tid(session->target)));
	for (guint i = 0; is_meant && i < options->stop.functions->len; i++) {
		const char *function = options->stop.functions->pdata[i];
		if (functions_have(probes_space(probes), function))
			continue;
		g_autofree char *near = functions_near(probes_space(probes), function);
		say("no symbol is named %s, which matches only if it is inlined or loaded later%s%s", function,
		    near ? "; there are " : "", near ? near : "");
	}
	if (!is_meant || pools_check_found(options->pools, probes_space(probes),
					   session->workshop->found_pool_functions, options->follow, error))
		return true;
	// None of the program's own code has run.
	session->has_run = session->attached;
	return false;
}

static void catch_up(void *session)
{
	session_drain(session, false);
}

static void on_waiting_call(void *data, const struct waiting_call *call)
{
	struct session *session = data;
	session_drain(session, false);
	lookout_look(session->lookout, session->probes, call, session_elapsed_ms(session));
	heap_note_discard(session->heap, call);
}

static struct heap *new_heap(const struct workshop *workshop)
{
	return heap_new(workshop->catalog,
			(struct heap_setup){ workshop->options->sample_bytes, workshop->options->pools });
}

struct session *session_new(struct workshop *workshop, struct target *target, struct recording *recording)
{
	struct session *session = g_new(struct session, 1);
	*session = (struct session){
		.workshop = workshop,
		.target = target,
		.heap = new_heap(workshop),
		.record = { drafter_new(workshop->catalog), NULL, (uint64_t)workshop->options->interval_ms },
		.ended_threads = scan_new_thread_list(),
		.exec_paths = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
		.program = facts_of_program(target),
		.recording = recording,
		.path = g_strdup(recording_path(recording)),
		.started_us = g_get_monotonic_time(),
		.probed = json_array(),
	};
	target_set_hooks(target,
			 &(struct target_hooks){ on_thread_pointer_shared, on_thread_ends, on_child_born,
						 on_trap, wants_guest, on_signal, on_waiting, session });
	return session;
}

void session_free(struct session *session)
{
	if (!session)
		return;
	target_free(session->target);
	heap_free(session->heap);
	drafter_free(session->record.drafter);
	drafter_free(session->screen.drafter);
	recording_free(session->recording);
	g_array_unref(session->ended_threads);
	g_hash_table_destroy(session->exec_paths);
	json_t *facts[] = { session->program,    session->probed,     session->leaks,
			    session->exec.leaks, session->past_leaks, session->inspection.facts,
			    session->last_facts };
	for (size_t i = 0; i < G_N_ELEMENTS(facts); i++)
		json_decref(facts[i]);
	g_clear_error(&session->failure);
	g_clear_error(&session->trouble);
	g_free(session->stop_reason);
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
	session->record.file = writer_open(session->workshop->writer, g_steal_pointer(&session->recording));
	return true;
}

/** An older file of the same name is kept until there is something to put in its place. */
static bool note_allocator(struct session *session, GError **error)
{
	session->lacks_allocator = !has_allocator(session);
	if (session->measured || session->lacks_allocator || !session->was_probed)
		return true;
	session->measured = true;
	return begin_recording(session, error);
}

static void drop_probes(struct session *session)
{
	heap_set_lookout(session->heap, NULL);
	g_clear_pointer(&session->probes, probes_free);
	g_clear_pointer(&session->lookout, lookout_free);
	session->workshop->turnover++;
}

/** Nothing is missed of a program that is still being loaded, or that was gone before its probes were placed.
 */
static void note_fate(struct session *session)
{
	enum target_state state = target_state(session->target);
	bool is_early = !session->attached && probes_are_early(session->probes);
	bool is_left = session->attached ? state == TARGET_EXECUTED && !session->was_probed
					 : state != TARGET_ENDED && is_early;
	bool ended_in_placing = state == TARGET_ENDED && session->lacks_allocator && has_allocator(session);
	session->lacks_allocator &= !(is_left && session->measured) && !ended_in_placing;
	session->was_unborn =
		is_left || ended_in_placing || (state == TARGET_ENDED && (is_early || !session->was_probed));
	session->unmeasured_programs +=
		!has_allocator(session) && session->has_run && !session->failure && !is_left;
}

static void retire_probes(struct session *session)
{
	inspection_cancel(session);
	if (session->probes) {
		session_drain(session, true);
		lookout_settle(session->lookout, 0, true);
		facts_note_probes(session);
		note_fate(session);
		session->hooks_were_late |= lookout_was_late(session->lookout);
	}
	drop_probes(session);
}

static bool plan_probes(struct session *session, GError **error)
{
	const struct options *options = session->workshop->options;
	const struct probes_setup setup = {
		.kind = options->probes,
		.sample_bytes = options->sample_bytes,
		.seed = (options->seed >= 0 ? (uint64_t)options->seed : g_random_int()) << 32,
		.tripwire = tripwire_of(options),
		.client = { on_module_loaded, on_module_unloaded, on_program_loaded, catch_up, on_waiting_call,
			    tripwire_trips, options->stop.functions->len ? tripwire_watches : NULL,
			    options->leaks ? scan_before_exec : NULL, session },
	};
	session->lookout = lookout_new(session->target, session->workshop->catalog, extents_add,
				       heap_extents(session->heap));
	heap_set_lookout(session->heap, session->lookout);
	session->probes = probes_new(session->target, session->workshop->surveys, &setup, error);
	session->lacks_allocator = !has_allocator(session);
	if (session->probes)
		tripwire_arm(session);
	return session->probes;
}

static bool place_probes(struct session *session, GError **error)
{
	if (!probes_place(session->probes, error))
		return false;
	target_resume(session->target);
	session->has_run = session->was_probed = true;
	session->workshop->turnover++;
	return note_allocator(session, error);
}

/** An exec by a thread that was not seized yet looks like the process's end at first. */
static void forget_last_look(struct session *session)
{
	session->saw_its_end = false;
	g_clear_pointer(&session->inspection.facts, json_decref);
	g_clear_pointer(&session->leaks, json_decref);
	g_array_set_size(session->ended_threads, 0);
}

static bool follow_exec(struct session *session, GError **error)
{
	outlets_note_exec(session);
	retire_probes(session);
	bool was_scanned = scan_follow_exec(session);
	if (session->forked_from && !session->last_facts && !facts_number(session->past_leaks, "lost_blocks")) {
		// What it has inherited says nothing of the program that it was forked to run.
		heap_free(session->heap);
		drafter_free(session->record.drafter);
		session->heap = new_heap(session->workshop);
		session->record.drafter = drafter_new(session->workshop->catalog);
		session->started_us = g_get_monotonic_time();
		session->record.next_ms = (uint64_t)session->workshop->options->interval_ms;
		session->next_sample_ms = session->first_rss_bytes = session->peak_rss_bytes = session->events =
			0;
		session->forked_from = 0;
		session->attached = false;
		json_array_clear(session->probed);
	} else if (session->has_run) {
		heap_end_program(session->heap, session_elapsed_ms(session), was_scanned);
		session->execs++;
		session->attached = false;
	}
	forget_last_look(session);
	if (!target_accept_program(session->target, error))
		return false;
	json_decref(session->program);
	session->program = facts_of_program(session->target);
	if (target_lost_privileges(session->target)) {
		if (session->is_ours && !session->has_run)
			return fail(error, ERROR_FAILED,
				    "%s is set-user-ID or the like, and would run without that when traced; "
				    "run memspy as root",
				    session_name(session));
		say("%s (%d) is set-user-ID or the like, and runs without that because it is traced",
		    session_name(session), target_pid(session->target));
	}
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

static bool has_anything_to_probe(const struct session *session)
{
	return has_allocator(session) || probes_await_loader(session->probes);
}

/** Plans while the process runs, to keep its pause short. */
static bool plan_attach(struct session *session, GError **error)
{
	GError *failure = NULL;
	if (plan_probes(session, &failure) ? has_anything_to_probe(session)
					   : !error_is(failure, ERROR_TARGET_CHANGED)) {
		if (failure)
			g_propagate_error(error, failure);
		return !failure;
	}
	// A process in the middle of an exec or an exit has no modules. A stop brings that to light.
	g_clear_error(&failure);
	if (!target_await_stop(session->target, error))
		return false;
	drop_probes(session);
	return plan_probes(session, error);
}

void session_attach(struct session *session)
{
	session->attached = session->has_run = true;
	for (int tries = ATTACH_TRIES;; tries--) {
		GError *failure = NULL;
		outlets_take_sample(session);
		if (plan_attach(session, &failure)) {
			if (!has_anything_to_probe(session)) {
				session_end(session, NULL);
				return;
			}
			if (place_probes(session, &failure))
				return;
		}
		if (tries == 1 || !error_is(failure, ERROR_TARGET_REPLACED)) {
			handle_failure(session, failure);
			return;
		}
		g_error_free(failure);
		drop_probes(session);
		forget_last_look(session);
		json_decref(session->program);
		session->program = facts_of_program(session->target);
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
		session->record.next_ms += session_elapsed_ms(session);
		session->forked_from = newborn->parent_pid;
	}
	session->attached = newborn->attached;
	GError *failure = NULL;
	if (!plan_probes(session, &failure) || !place_probes(session, &failure))
		handle_failure(session, failure);
	return session;
}

size_t session_step(struct session *session)
{
	GError *failure = NULL;
	enum target_state state = target_state(session->target);
	if (state == TARGET_ENDED || (session->record.file && writer_file_failure(session->record.file))) {
		session_end(session, NULL);
		return 0;
	}
	if (state == TARGET_EXECUTED ? !follow_exec(session, &failure)
				     : session->probes && !(probes_serve(session->probes, &failure) &&
							    note_allocator(session, &failure))) {
		handle_failure(session, failure);
		return 0;
	}
	if (!session->probes || session->saw_its_end)
		return 0;
	if (probes_caught(session->probes)) {
		session_end(session, NULL);
		return 0;
	}
	uint64_t now_ms = session_elapsed_ms(session);
	size_t count = take_batch(session, false, now_ms);
	if (count < EVENT_BATCH / 2)
		lookout_settle(session->lookout, now_ms, false);
	if (session->scan_wanted) {
		session->scan_wanted = false;
		scan_conclude(scan_read(session, SCAN_RUNNING, NULL));
		if (session->trouble)
			handle_failure(session, g_steal_pointer(&session->trouble));
		return EVENT_BATCH;
	}
	bool is_assessing = inspection_step(session);
	outlets_step(session, now_ms);
	return is_assessing ? EVENT_BATCH : count;
}

/** Jump probes record nothing from the start of this, which may wait for long. So the clock stands still. */
static bool remove_probes(struct session *session, bool *whole, GError **error)
{
	session->halted_us = session->workshop->options->probes == PROBES_JUMP ? g_get_monotonic_time() : 0;
	bool ok = probes_remove(session->probes, whole, error);
	if (session->halted_us)
		session->started_us += g_get_monotonic_time() - session->halted_us;
	session->halted_us = 0;
	return ok;
}

static void detach(struct session *session, GError **error)
{
	bool whole = true;
	struct scan *scan = NULL;
	g_autoptr(GError) failure = NULL;
	if (target_state(session->target) == TARGET_ALIVE && !session->saw_its_end) {
		session_drain(session, false);
		outlets_take_sample(session);
		session->saw_its_end = true;
		if (session->probes && session->workshop->options->leaks && !session->failure)
			scan = scan_read(session, SCAN_RUNNING, NULL);
		session->stop_tid = session->probes ? probes_caught(session->probes) : 0;
		if (session->probes && !remove_probes(session, &whole, &failure) &&
		    !error_is(failure, ERROR_TARGET_CHANGED))
			g_propagate_prefixed_error(error, g_steal_pointer(&failure),
						   "cannot take the probes out: ");
	}
	session->left_mappings = !whole;
	session->threads_at_detach = target_thread_count(session->target);
	target_detach(session->target);
	if (scan)
		scan_conclude(scan);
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
	// The process is free again before its arenas are read, however long that takes.
	if (session->probes && target_state(session->target) == TARGET_DETACHED && !session->failure) {
		say_progress("Reading the arenas");
		session_drain(session, true);
		inspection_do_now(session);
	}
	retire_probes(session);
	if (!session->record.file && session->inspection.facts && !session->failure &&
	    !recording_would_replace(session->recording))
		begin_recording(session, &session->failure);
	outlets_write(session, target_state(session->target) == TARGET_ENDED ? "exit"
			       : session->stop_tid                           ? "stop"
									     : "detach");
	if (session->record.file)
		writer_close(session->workshop->writer, session->record.file);
	if (options_have_budget(session->workshop->options) && session->has_run)
		budgets_judge(session);
	if (session->stop_tid && target_state(session->target) == TARGET_DETACHED)
		tripwire_report(session);
}
