/* Stopping a process's threads, and letting them go. */
#include "target/thread.h"

#include <sys/ptrace.h>

enum { STOP_LIMIT_MS = 250, LATE_LIMIT_S = 60, PARKING_US = 2000, WAIT_SLICE_US = 1000, DETACH_TRIES = 8 };

static GHashTable *left_behind;

bool thread_was_left_behind(pid_t tid)
{
	return left_behind && g_hash_table_remove(left_behind, GINT_TO_POINTER(tid));
}

void target_begin_pause(struct target *target)
{
	if (!target->stopping)
		target->stopped_since_us = g_get_monotonic_time();
	target->stopping = true;
}

static void end_pause(struct target *target)
{
	if (target->stopping)
		target->longest_stop_us =
			MAX(target->longest_stop_us, g_get_monotonic_time() - target->stopped_since_us);
	target->stopping = target->stops_guests = false;
}

int64_t target_pause_began_us(const struct target *target)
{
	return target->stopped_since_us;
}

/** Interrupts each thread that has not stopped yet, and lists it. */
static GArray *interrupt_running(struct target *target)
{
	GArray *running = g_array_new(FALSE, FALSE, sizeof(pid_t));
	for_each_thread (thread, target) {
		if (thread->state == THREAD_HELD || thread->state == THREAD_ENDING ||
		    !thread_is_to_stop(thread) || thread->parked)
			continue;
		if (!thread->interrupted)
			thread_interrupt(thread);
		g_array_append_val(running, thread->tid);
	}
	return running;
}

/** A thread that waits for a disk or a vfork child will stop before it runs another instruction. */
static void park_sleepers(const GArray *running)
{
	for (guint i = 0; i < running->len; i++) {
		struct thread *thread = thread_find(g_array_index(running, pid_t, i));
		g_autofree char *status = thread ? proc_read(thread->tid, "status", NULL) : NULL;
		if (thread && thread->interrupted && *proc_field(status, "State") == 'D')
			thread->parked = true;
	}
}

static void tell_of_waiting(const struct target *target, pid_t late_tid)
{
	if (target->hooks.waiting)
		target->hooks.waiting(target->hooks.data, late_tid);
}

/** Returns 0 once all threads that are to stop are held or parked; else, if none has stopped for a while,
 * one of the rest. */
static pid_t await_stops(struct target *target)
{
	BLOCK_CHILD_SIGNAL();
	int64_t progress_us = 0;
	for (guint fewest = G_MAXUINT;;) {
		g_autoptr(GArray) running = interrupt_running(target);
		if (running->len == 0)
			return 0;
		pid_t first = g_array_index(running, pid_t, 0);
		int64_t now_us = g_get_monotonic_time();
		progress_us = running->len < fewest ? now_us : progress_us;
		fewest = MIN(fewest, running->len);
		if (now_us - progress_us > STOP_LIMIT_MS * G_TIME_SPAN_MILLISECOND)
			return first;
		tell_of_waiting(target, target->stopping ? 0 : first);
		// To ask for any tracee takes as long as there are tracees, so ask by name while that gets
		// answers.
		struct report report;
		bool heard = false;
		for (guint i = 0; i < running->len; i++) {
			if (report_peek(g_array_index(running, pid_t, i), 0, &report)) {
				report_answer(&report);
				heard = true;
			}
		}
		if (!heard && report_peek(0, g_get_monotonic_time() + WAIT_SLICE_US, &report))
			report_answer(&report);
		else if (!heard && g_get_monotonic_time() > progress_us + PARKING_US)
			park_sleepers(running);
	}
}

static pid_t hold_all(struct target *target)
{
	target_begin_pause(target);
	for_each_thread (thread, target) {
		thread->parked = false;
		if (thread->state == THREAD_HELD)
			target->stopped_since_us = MIN(target->stopped_since_us, thread->held_since_us);
	}
	pid_t straggler = await_stops(target);
	// A vfork child is given the time to end, so that its parent can stop.
	target->stops_guests |= !straggler;
	return straggler ? straggler : await_stops(target);
}

/** An exec takes a thread's id away, perhaps with no report. */
static bool is_worth_waiting_for(const struct target *target, pid_t tid, int64_t deadline_us)
{
	return tid && target->state == TARGET_ALIVE && g_get_monotonic_time() < deadline_us &&
	       proc_is_our_tracee(tid);
}

/**
 * A system call can run for seconds, so the other threads go on until those that are late have stopped. These
 * then stay so, or two could take turns for ever.
 */
static pid_t hold_all_patiently(struct target *target)
{
	// To leave breakpoints behind would kill the process.
	int64_t deadline_us =
		target->expects_traps ? INT64_MAX : g_get_monotonic_time() + LATE_LIMIT_S * G_TIME_SPAN_SECOND;
	pid_t straggler = hold_all(target);
	while (is_worth_waiting_for(target, straggler, deadline_us)) {
		for_each_thread (thread, target)
			thread->late |= thread->state != THREAD_HELD && thread_is_to_stop(thread);
		target_resume(target);
		if (!(straggler = await_stops(target)))
			straggler = hold_all(target);
	}
	for_each_thread (thread, target)
		thread->late = false;
	return straggler;
}

static void note_shared_thread_pointers(struct target *target)
{
	g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
	for_each_thread (thread, target) {
		struct arch_regs regs;
		if (thread->state == THREAD_HELD && thread_get_regs(thread->tid, &regs, NULL) &&
		    !g_hash_table_add(seen, GSIZE_TO_POINTER(arch_thread_pointer_of(&regs))))
			target->shares_thread_pointers = true;
	}
}

static bool any_held(const struct target *target)
{
	for_each_thread (thread, target)
		if (!thread->guest && (thread->state == THREAD_HELD || thread->parked))
			return true;
	return false;
}

bool target_stop(struct target *target, GError **error)
{
	for (bool again = true; again;) {
		if (target->state != TARGET_ALIVE)
			return fail_as_changed(target, error);
		pid_t straggler = hold_all_patiently(target);
		if (target->state != TARGET_ALIVE)
			return fail_as_changed(target, error);
		// A thread that was inside clone() when it was seized can have made one that is not traced.
		again = false;
		if (!target->all_threads_found && !straggler && !seize_new_threads(target, &again, error))
			return false;
		if (!target->all_threads_found && forget_replaced_threads(target)) {
			target_resume(target);
			return seize_all_threads(target, error) &&
			       (target->state == TARGET_ALIVE
					? fail(error, ERROR_TARGET_REPLACED,
					       "process %d keeps starting other programs", target->pid)
					: fail_as_changed(target, error));
		}
		if (straggler) {
			target_resume(target);
			return fail(error, proc_is_our_tracee(straggler) ? ERROR_FAILED : ERROR_TARGET_BUSY,
				    "thread %d does not stop", straggler);
		}
	}
	// No report is to come.
	if (g_hash_table_size(target->threads) == 0)
		target->state = TARGET_ENDED;
	if (!any_held(target))
		return fail_as_changed(target, error);
	if (!target->all_threads_found)
		note_shared_thread_pointers(target);
	target->all_threads_found = true;
	return target->memory_fd >= 0 || target_open_memory(target, error);
}

bool target_await_stop(struct target *target, GError **error)
{
	int64_t deadline_us = g_get_monotonic_time() + G_USEC_PER_SEC;
	for (;;) {
		g_autoptr(GError) failure = NULL;
		bool is_last_try = g_get_monotonic_time() > deadline_us;
		if (target_stop(target, &failure)) {
			g_autoptr(GArray) held = target_stopped_threads(target);
			if (held->len || is_last_try)
				return true;
		} else if (is_last_try || !error_is(failure, ERROR_TARGET_BUSY)) {
			g_propagate_error(error, g_steal_pointer(&failure));
			return false;
		}
	}
}

void target_resume(struct target *target)
{
	if (target->state == TARGET_EXECUTED)
		return;
	// The pause ends with the last thread, but none may be interrupted again on its way out.
	bool paused = target->stopping;
	target->stopping = false;
	for_each_thread (thread, target) {
		if (thread->state == THREAD_HELD && !thread->pinned && !thread->late)
			thread_continue(thread, 0);
		tell_of_waiting(target, 0);
	}
	target->stopping = paused;
	end_pause(target);
}

/** They would stay as zombies that memspy traces, on which a debugger waits for ever. */
static void reap_ending_threads(struct target *target)
{
	BLOCK_CHILD_SIGNAL();
	g_autoptr(GArray) ending = g_array_new(FALSE, FALSE, sizeof(pid_t));
	for_each_thread (thread, target)
		if (thread->state == THREAD_ENDING && thread->tid != target->pid)
			g_array_append_val(ending, thread->tid);
	int64_t deadline_us = g_get_monotonic_time() + STOP_LIMIT_MS * G_TIME_SPAN_MILLISECOND;
	struct report report;
	for (guint i = 0; i < ending->len; i++)
		if (report_peek(g_array_index(ending, pid_t, i), deadline_us, &report))
			report_answer(&report);
}

/**
 * An ignored signal is kept if the thread that it is addressed to is traced, and may wake one that no longer
 * is. So those that signals are addressed to go first, and those whose calls would fail go last.
 */
static int detach_rank(pid_t tid)
{
	const struct thread *thread = thread_find(tid);
	return (tid == thread->target->pid || thread->has_forked ? 0 : 2) + thread->restart.active;
}

static int in_order_of_detaching(const void *left, const void *right)
{
	return detach_rank(*(const pid_t *)left) - detach_rank(*(const pid_t *)right);
}

void target_detach(struct target *target)
{
	if (target->state == TARGET_DETACHED || target->state == TARGET_ENDED)
		return;
	target->hooks = (struct target_hooks){};
	// Only a stopped thread can be let go. One that never stops is freed by the kernel when memspy exits.
	for (int try = 0; try < DETACH_TRIES && target->state != TARGET_ENDED; try++) {
		bool complete = hold_all(target) == 0;
		// A thread takes its own signals before it runs another instruction.
		if (try == 0 && target->to_be_stopped)
			tgkill(target->pid, target->to_be_stopped, SIGSTOP);
		g_autoptr(GArray) held = target_stopped_threads(target);
		g_array_sort(held, in_order_of_detaching);
		for (guint i = 0; i < held->len; i++)
			if (ptrace(PTRACE_DETACH, g_array_index(held, pid_t, i), 0, 0) == 0)
				thread_remove(thread_find(g_array_index(held, pid_t, i)));
		if (complete)
			break;
	}
	end_pause(target);
	reap_ending_threads(target);
	for_each_thread (thread, target) {
		if (thread->state == THREAD_ENDING)
			continue;
		if (!left_behind)
			left_behind = g_hash_table_new(NULL, NULL);
		g_hash_table_add(left_behind, GINT_TO_POINTER(thread->tid));
	}
	g_hash_table_remove_all(target->threads);
	if (target->state != TARGET_ENDED)
		target->state = TARGET_DETACHED;
}
