/* A process and its threads. */
#include "target/thread.h"

#include <errno.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

/** Of all targets, since waitid() does not tell them apart. */
static GHashTable *all_threads;

struct thread *thread_find(pid_t tid)
{
	return all_threads ? g_hash_table_lookup(all_threads, GINT_TO_POINTER(tid)) : NULL;
}

GList *threads_of_all_targets(void)
{
	return g_hash_table_get_values(all_threads);
}

struct thread *thread_add(struct target *target, pid_t tid)
{
	if (!all_threads)
		all_threads = g_hash_table_new(NULL, NULL);
	struct thread *thread = g_new0(struct thread, 1);
	thread->target = target;
	thread->tid = tid;
	g_hash_table_insert(all_threads, GINT_TO_POINTER(tid), thread);
	g_hash_table_insert(target->threads, GINT_TO_POINTER(tid), thread);
	return thread;
}

static void thread_free(void *data)
{
	struct thread *thread = data;
	g_hash_table_remove(all_threads, GINT_TO_POINTER(thread->tid));
	g_free(thread);
}

void thread_remove(struct thread *thread)
{
	g_hash_table_remove(thread->target->threads, GINT_TO_POINTER(thread->tid));
}

struct target *target_new(pid_t pid)
{
	struct target *target = g_new0(struct target, 1);
	target->pid = target->living_tid = pid;
	target->exit_status = target->memory_fd = target->pagemap_fd = target->maps_fd = -1;
	target->threads = g_hash_table_new_full(NULL, NULL, NULL, thread_free);
	return target;
}

struct target *target_observe(pid_t pid, GError **error)
{
	struct target *target = target_new(pid);
	target->living_tid = proc_living_thread(pid);
	target->state = TARGET_DETACHED;
	if (target_open_memory(target, NULL))
		return target;
	explain_refusal(pid, target->living_tid, false, error);
	target_free(target);
	return NULL;
}

bool fail_as_changed(const struct target *target, GError **error)
{
	return fail(error, ERROR_TARGET_CHANGED, "process %d has %s", target->pid,
		    target->state == TARGET_EXECUTED ? "started another program" : "ended");
}

void target_set_hooks(struct target *target, const struct target_hooks *hooks)
{
	target->hooks = *hooks;
}

void target_pin(struct target *target, pid_t tid, bool stays_stopped)
{
	thread_find(tid)->pinned = true;
	target->to_be_stopped = stays_stopped ? tid : 0;
}

bool target_accept_program(struct target *target, GError **error)
{
	target->state = TARGET_ALIVE;
	return target_stop(target, error) && check_program(target->pid, target->pid, error);
}

void target_free(struct target *target)
{
	if (!target)
		return;
	target_detach(target);
	target_close_memory(target);
	g_hash_table_destroy(target->threads);
	g_free(target);
}

enum target_state target_state(const struct target *target)
{
	return target->state;
}

pid_t target_pid(const struct target *target)
{
	return target->pid;
}

pid_t target_tid(const struct target *target)
{
	return target->living_tid;
}

uint64_t target_peak_before_exec(const struct target *target)
{
	return target->peak_before_exec_bytes;
}

int target_exit_status(const struct target *target)
{
	return target->exit_status;
}

bool target_is_job_stopped(const struct target *target)
{
	const struct thread *thread = thread_find(target->living_tid);
	return thread && thread->state == THREAD_LISTENING;
}

bool target_shares_thread_pointers(const struct target *target)
{
	return target->shares_thread_pointers;
}

bool target_has_thread(const struct target *target, pid_t tid)
{
	const struct thread *thread = thread_find(tid);
	return thread && thread->target == target && !thread->guest;
}

size_t target_thread_count(const struct target *target)
{
	return g_hash_table_size(target->threads);
}

pid_t target_outer_tid(struct target *target, pid_t inner_tid)
{
	if (!target->other_pid_namespace)
		return inner_tid;
	for_each_thread (thread, target) {
		if (!thread->inner_tid)
			thread->inner_tid = proc_inner_id(thread->tid);
		if (thread->inner_tid == inner_tid)
			return thread->tid;
	}
	return inner_tid;
}

uint64_t target_longest_stop_ns(const struct target *target)
{
	return (uint64_t)target->longest_stop_us * 1000;
}

GArray *target_stopped_threads(const struct target *target)
{
	GArray *tids = g_array_new(FALSE, FALSE, sizeof(pid_t));
	for_each_thread (thread, target)
		if (thread->state == THREAD_HELD)
			g_array_append_val(tids, thread->tid);
	return tids;
}

static bool fail_on_thread(const char *doing, pid_t tid, GError **error)
{
	if (errno == ESRCH)
		return fail(error, ERROR_TARGET_CHANGED, "thread %d has been killed", tid);
	return fail_with_errno(error, "cannot %s the registers of thread %d", doing, tid);
}

bool thread_get_regs(pid_t tid, struct arch_regs *regs, GError **error)
{
	return ptrace(PTRACE_GETREGS, tid, 0, &regs->raw) == 0 || fail_on_thread("read", tid, error);
}

bool thread_set_regs(pid_t tid, const struct arch_regs *regs, GError **error)
{
	return ptrace(PTRACE_SETREGS, tid, 0, &regs->raw) == 0 || fail_on_thread("set", tid, error);
}

GArray *target_thread_places(const struct target *target, GError **error)
{
	g_autoptr(GArray) places = g_array_new(FALSE, FALSE, sizeof(struct thread_place));
	for_each_thread (thread, target) {
		struct thread_place place = { .tid = thread->state == THREAD_HELD ? thread->tid : 0 };
		remote_addr sp = 0, pc = 0;
		long number = 0;
		if (place.tid) {
			if (!thread_get_regs(thread->tid, &place.regs, error))
				return NULL;
		} else if (!thread->parked || thread->state == THREAD_ENDING) {
			continue;
		} else if (proc_blocked_at(thread->tid, &number, &sp, &pc)) {
			place.awaits_child = number == SYS_vfork || number == SYS_clone || number == SYS_clone3;
			place.is_in_exec = !thread->guest && (number == SYS_execve || number == SYS_execveat);
			arch_set_sp(&place.regs, sp);
			arch_set_pc(&place.regs, pc);
		} else {
			g_set_error(error, MEMSPY_ERROR, ERROR_TARGET_BUSY, "thread %d has yet to stop",
				    thread->tid);
			return NULL;
		}
		g_array_append_val(places, place);
	}
	return g_steal_pointer(&places);
}
