/* Answers each kind of ptrace stop, so that the process behaves as it would untraced. */
#include "target/thread.h"

#include <errno.h>
#include <linux/sched.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum {
	BIRTH_LIMIT_US = 5 * G_USEC_PER_SEC,
	POLL_LIMIT = 256,
	ENDING_LIMIT_US = G_USEC_PER_SEC,
	ENDING_SLICE_US = 1000
};

/** The first stops of children that came before their parents' reports, by tid. */
static GHashTable *strays;

static struct {
	pid_t pid;
	int *status;
} awaited;

void targets_await_exit(pid_t pid, int *status)
{
	awaited.pid = pid;
	awaited.status = status;
}

child_signal_guard child_signal_block(void)
{
	sigset_t child, before;
	sigemptyset(&child);
	sigaddset(&child, SIGCHLD);
	pthread_sigmask(SIG_BLOCK, &child, &before);
	return before;
}

void child_signal_unblock(child_signal_guard *guard)
{
	// A signal taken while waiting may have stood for another thread's news too.
	raise(SIGCHLD);
	pthread_sigmask(SIG_SETMASK, guard, NULL);
}

bool report_peek(pid_t tid, int64_t deadline_us, struct report *report)
{
	for (;;) {
		siginfo_t info = {};
		if (waitid(tid ? P_PID : P_ALL, (id_t)tid, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) != 0)
			return false;
		if (info.si_pid) {
			bool ended = info.si_code != CLD_TRAPPED;
			*report = (struct report){
				.tid = info.si_pid,
				.ended = ended,
				.signal = ended ? 0 : info.si_status & 0xff,
				.event = ended ? 0 : info.si_status >> 8,
				.exit_status = info.si_status + (info.si_code == CLD_EXITED ? 0 : 128),
			};
			return true;
		}
		int64_t left_us = deadline_us ? deadline_us - g_get_monotonic_time() : 0;
		if (left_us <= 0)
			return false;
		sigset_t child;
		sigemptyset(&child);
		sigaddset(&child, SIGCHLD);
		sigtimedwait(&child, NULL,
			     &(struct timespec){ left_us / G_USEC_PER_SEC, left_us % G_USEC_PER_SEC * 1000 });
	}
}

void report_consume(const struct report *report)
{
	// If a stopped thread has been killed meanwhile, its end is a report of its own.
	siginfo_t info;
	waitid(P_PID, (id_t)report->tid, &info, (report->ended ? WEXITED : WSTOPPED) | WNOHANG | __WALL);
}

void thread_interrupt(struct thread *thread)
{
	thread->interrupted = ptrace(PTRACE_INTERRUPT, thread->tid, 0, 0) == 0;
}

static void resume(struct thread *thread, int signal)
{
	bool follows_calls = thread->restart.active || thread->target->expects_traps;
	restart_catch_woken_thread(thread);
	thread->state = THREAD_RUNNING;
	ptrace(follows_calls ? PTRACE_SYSCALL : PTRACE_CONT, thread->tid, 0, signal);
}

void thread_continue(struct thread *thread, int signal)
{
	// Any stop uses up a pending interrupt.
	if (thread_is_to_stop(thread) && thread->state != THREAD_ENDING)
		thread_interrupt(thread);
	if (thread->state == THREAD_HELD && thread->job_stopped &&
	    ptrace(PTRACE_LISTEN, thread->tid, 0, 0) == 0)
		thread->state = THREAD_LISTENING;
	else
		resume(thread, signal);
}

static bool is_stop_signal(int signal)
{
	return signal == SIGSTOP || signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU;
}

static void hold(struct thread *thread, const struct report *report)
{
	report_consume(report);
	thread->state = THREAD_HELD;
	thread->held_since_us = g_get_monotonic_time();
}

static void on_event_stop(struct thread *thread, const struct report *report)
{
	struct target *target = thread->target;
	bool was_job_stopped = thread->job_stopped;
	thread->job_stopped = is_stop_signal(report->signal);
	if (!thread->job_stopped && !was_job_stopped)
		restart_interrupted_call(thread);
	if (target->expects_traps) {
		if (traps_pending(thread)) {
			// It stops again at once, for the signal, which an interrupt would keep putting off.
			thread->interrupted = true;
			resume(thread, 0);
			return;
		}
		traps_note_mask(thread);
	}
	if (thread->unwanted) {
		ptrace(PTRACE_DETACH, thread->tid, 0, 0);
		thread_remove(thread);
	} else if (thread_is_to_stop(thread)) {
		hold(thread, report);
	} else {
		thread->state = THREAD_HELD;
		thread_continue(thread, 0);
	}
}

static void on_signal(struct thread *thread, const struct report *report)
{
	struct target *target = thread->target;
	enum trap_verdict verdict =
		report->signal == SIGTRAP && target->expects_traps ? traps_handle(thread) : TRAP_NOT_OURS;
	if (verdict == TRAP_HOLD) {
		hold(thread, report);
		return;
	}
	if (verdict == TRAP_NOT_OURS) {
		siginfo_t info;
		if (target->hooks.signalled && ptrace(PTRACE_GETSIGINFO, thread->tid, 0, &info) == 0)
			target->hooks.signalled(target->hooks.data, &info);
		// Only a traced thread is woken by a signal that it ignores.
		if (!is_stop_signal(report->signal))
			restart_interrupted_call(thread);
		// The handler's mask shows at a stop just before its first instruction.
		if (target->expects_traps)
			thread_interrupt(thread);
	}
	thread_continue(thread, verdict == TRAP_NOT_OURS ? report->signal : 0);
}

static void on_syscall_stop(struct thread *thread)
{
	struct arch_regs regs;
	if (thread_get_regs(thread->tid, &regs, NULL)) {
		restart_at_syscall_stop(thread, &regs);
		if (thread->target->expects_traps)
			traps_at_syscall_stop(thread, &regs);
	}
	thread_continue(thread, 0);
}

static uint64_t clone_flags(const struct thread *parent)
{
	struct arch_regs regs;
	if (!thread_get_regs(parent->tid, &regs, NULL))
		return 0;
	struct arch_syscall call = arch_syscall_of(&regs);
	uint64_t flags = 0;
	if (call.number == SYS_clone3) {
		// During an attach, an exec may have taken away the thread through which the process is read.
		if (syscall(SYS_ptrace, PTRACE_PEEKDATA, parent->tid, call.args[0], &flags) != 0)
			target_read_some(parent->target, call.args[0], &flags, sizeof flags);
	} else if (call.number == SYS_clone) {
		flags = call.args[0];
	} else if (call.number == SYS_vfork) {
		flags = CLONE_VM | CLONE_VFORK;
	}
	return flags;
}

bool thread_claim_first_stop(struct thread *thread)
{
	g_autofree struct report *first = NULL;
	if (!strays ||
	    !g_hash_table_steal_extended(strays, GINT_TO_POINTER(thread->tid), NULL, (void **)&first))
		return false;
	on_event_stop(thread, first);
	return true;
}

/** Waits until the only thread of @process is held or gone. Nothing can make that take long. */
static void settle(struct target *process)
{
	BLOCK_CHILD_SIGNAL();
	int64_t deadline_us = g_get_monotonic_time() + BIRTH_LIMIT_US;
	struct report report;
	for (const struct thread *thread; (thread = thread_find(process->pid)) &&
					  thread->state == THREAD_RUNNING &&
					  report_peek(process->pid, deadline_us, &report);)
		report_answer(&report);
}

static void hand_over(struct target *target, struct target *child, pid_t parent)
{
	if (target->hooks.child_born)
		target->hooks.child_born(target->hooks.data, child, parent);
	else
		target_free(child);
}

static void adopt_process(struct thread *parent, pid_t pid)
{
	struct target *child = target_new(pid);
	child->all_threads_found = true;
	child->trap_action = parent->target->trap_action;
	child->trap_action_lost = parent->target->trap_action_lost;
	target_begin_pause(child);
	if (!thread_claim_first_stop(thread_add(child, pid)))
		settle(child);
	target_open_memory(child, NULL);
	hand_over(parent->target, child, parent->tid);
}

static void on_birth(struct thread *parent, const struct report *report)
{
	struct target *target = parent->target;
	unsigned long tid = 0;
	uint64_t flags = clone_flags(parent);
	// A thread that has been killed since is in its last stop by now, whose message is not a child's id.
	siginfo_t info;
	if (ptrace(PTRACE_GETEVENTMSG, parent->tid, 0, &tid) != 0 ||
	    ptrace(PTRACE_GETSIGINFO, parent->tid, 0, &info) != 0 || info.si_code >> 8 != report->event)
		return;
	parent->has_forked |= !(flags & CLONE_THREAD);
	if (!(flags & CLONE_VM)) {
		adopt_process(parent, (pid_t)tid);
	} else {
		if (!(flags & (CLONE_SETTLS | CLONE_VFORK))) {
			target->shares_thread_pointers = true;
			if (target->hooks.thread_pointer_shared)
				target->hooks.thread_pointer_shared(target->hooks.data);
		}
		struct thread *child = thread_find((pid_t)tid);
		// A thread that the scan of /proc found first may have ended since.
		if (!child && (target->all_threads_found || !proc_has_ended((pid_t)tid)))
			child = thread_add(target, (pid_t)tid);
		if (child) {
			child->guest = !(flags & CLONE_THREAD);
			// Traced, it would not get the privileges of a set-user-ID program.
			child->unwanted = child->guest && (flags & CLONE_VFORK) && target->hooks.wants_guest &&
					  !target->hooks.wants_guest(target->hooks.data);
			thread_claim_first_stop(child);
		}
	}
	thread_continue(parent, 0);
}

static gboolean is_own_thread(void *, void *thread, void *)
{
	return !((const struct thread *)thread)->guest;
}

static void on_exec(const struct report *report)
{
	struct rusage usage = {};
	syscall(SYS_waitid, P_PID, report->tid, &(siginfo_t){}, WSTOPPED | WNOHANG | WNOWAIT | __WALL, &usage);
	// The thread has taken the process's id, and the kernel accepts no request for it until this is
	// consumed.
	report_consume(report);
	unsigned long former = 0;
	ptrace(PTRACE_GETEVENTMSG, report->tid, 0, &former);
	struct thread *thread = thread_find((pid_t)former);
	if (!thread && !(thread = thread_find(report->tid))) {
		ptrace(PTRACE_DETACH, report->tid, 0, 0);
		return;
	}
	struct target *origin = thread->target;
	struct target *target = thread->guest ? target_new(report->tid) : origin;
	if (thread->guest)
		thread_remove(thread);
	else
		g_hash_table_foreach_remove(target->threads, is_own_thread, NULL);
	target_close_memory(target);
	target->living_tid = target->pid;
	target->state = TARGET_EXECUTED;
	target->peak_before_exec_bytes = (uint64_t)usage.ru_maxrss * 1024;
	target->all_threads_found = true;
	target->continuation = 0;
	target->shares_thread_pointers = target->expects_traps = target->trap_action_lost = false;
	// This stop is inside execve(), which would overwrite a register on its way out.
	target_begin_pause(target);
	thread_continue(thread_add(target, report->tid), 0);
	if (target != origin)
		hand_over(origin, target, 0);
}

void target_choose_living_thread(struct target *target)
{
	for_each_thread (thread, target) {
		if (thread->state != THREAD_ENDING && !thread->guest) {
			target->living_tid = thread->tid;
			if (thread->tid == target->pid)
				return;
		}
	}
}

/** A thread that is killed in fork() does not report its child, which is traced all the same. */
static void adopt_unreported_child(struct thread *thread, const struct arch_regs *regs)
{
	long number = arch_syscall_of(regs).number;
	pid_t pid = (pid_t)arch_syscall_result(regs);
	if ((number == SYS_clone || number == SYS_clone3 || number == SYS_fork) && pid > 0 &&
	    !thread->target->other_pid_namespace && !thread_find(pid) && proc_is_our_tracee(pid) &&
	    proc_status_number(pid, "Tgid") == pid && !(clone_flags(thread) & CLONE_VM))
		adopt_process(thread, pid);
}

/** @regs is NULL if it has made no last stop, or has been killed out of it. */
static void note_ending(struct thread *thread, const struct arch_regs *regs)
{
	struct target *target = thread->target;
	thread->state = THREAD_ENDING;
	if (thread->tid == target->living_tid)
		target_choose_living_thread(target);
	// Only if no other thread is left does this one still stand for the process.
	bool last = regs && thread->tid == target->living_tid;
	// A vfork child's thread pointer is its parent's.
	if (target->hooks.thread_ends && !thread->guest)
		target->hooks.thread_ends(target->hooks.data, thread->tid, regs, last);
}

/** The threads that an exec kills have neither called exit_group() nor got a signal's status. */
static bool ends_process(const struct thread *thread, const struct arch_regs *regs)
{
	unsigned long status = 0;
	return !thread->guest &&
	       (arch_syscall_of(regs).number == SYS_exit_group ||
		(ptrace(PTRACE_GETEVENTMSG, thread->tid, 0, &status) == 0 && WIFSIGNALED((int)status)));
}

/**
 * A thread that is on its way out when the process ends makes no last stop. So the first one that does is kept
 * in it, and with it the memory, until the others have gone.
 */
static void await_other_endings(struct target *target, pid_t kept)
{
	BLOCK_CHILD_SIGNAL();
	g_autoptr(GArray) others = g_array_new(FALSE, FALSE, sizeof(pid_t));
	for_each_thread (thread, target)
		if (thread->tid != kept && !thread->guest)
			g_array_append_val(others, thread->tid);
	target->awaits_endings = true;
	int64_t deadline_us = g_get_monotonic_time() + ENDING_LIMIT_US;
	for (guint i = 0; i < others->len && g_get_monotonic_time() < deadline_us;) {
		struct thread *thread = thread_find(g_array_index(others, pid_t, i));
		struct report report;
		if (!thread || thread->state == THREAD_ENDING) {
			deadline_us = g_get_monotonic_time() + ENDING_LIMIT_US;
			i++;
		} else if (report_peek(thread->tid, g_get_monotonic_time() + ENDING_SLICE_US, &report)) {
			report_answer(&report);
		} else if (proc_has_ended(thread->tid)) {
			// The first thread's end is not reported before that of all others.
			note_ending(thread, NULL);
		}
	}
	target->awaits_endings = false;
}

static void on_ending(struct thread *thread)
{
	pid_t tid = thread->tid;
	struct arch_regs regs;
	bool has_regs = thread_get_regs(tid, &regs, NULL);
	if (has_regs)
		adopt_unreported_child(thread, &regs);
	if (has_regs && !thread->target->awaits_endings && ends_process(thread, &regs))
		await_other_endings(thread->target, tid);
	if ((thread = thread_find(tid)))
		note_ending(thread, has_regs ? &regs : NULL);
	ptrace(PTRACE_CONT, tid, 0, 0);
}

static void on_end(struct thread *thread, const struct report *report)
{
	struct target *target = thread->target;
	bool guest = thread->guest;
	if (thread->state != THREAD_ENDING)
		note_ending(thread, NULL);
	thread_remove(thread);
	if (report->tid == target->living_tid)
		target_choose_living_thread(target);
	// The first thread's end is reported last, unless it had ended before it could be seized.
	if (!guest && (report->tid == target->pid || (g_hash_table_size(target->threads) == 0 &&
						      proc_has_ended(proc_living_thread(target->pid))))) {
		target->state = TARGET_ENDED;
		target->exit_status = report->exit_status;
		g_hash_table_remove_all(target->threads);
	}
}

static void on_unknown(const struct report *report)
{
	report_consume(report);
	if (report->ended) {
		if (report->tid == awaited.pid)
			*awaited.status = report->exit_status;
		if (strays)
			g_hash_table_remove(strays, GINT_TO_POINTER(report->tid));
		return;
	}
	// This is a child's first stop, or else the next stop of a thread that was running when it was let go.
	if (report->event != PTRACE_EVENT_STOP || thread_was_left_behind(report->tid)) {
		bool for_signal = !report->event && report->signal != SYSCALL_STOP_SIGNAL;
		ptrace(PTRACE_DETACH, report->tid, 0, for_signal ? report->signal : 0);
		return;
	}
	if (!strays)
		strays = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	g_hash_table_insert(strays, GINT_TO_POINTER(report->tid), g_memdup2(report, sizeof *report));
}

void report_answer(const struct report *report)
{
	struct thread *thread = thread_find(report->tid);
	if (report->event == PTRACE_EVENT_EXEC) {
		on_exec(report);
		return;
	}
	if (!thread) {
		on_unknown(report);
		return;
	}
	if (report->ended) {
		report_consume(report);
		on_end(thread, report);
		return;
	}
	thread->interrupted = thread->parked = false;
	thread->state = THREAD_RUNNING;
	if (report->event == PTRACE_EVENT_STOP)
		on_event_stop(thread, report);
	else if (report->event == PTRACE_EVENT_EXIT)
		on_ending(thread);
	else if (report->event)
		on_birth(thread, report);
	else if (report->signal == SYSCALL_STOP_SIGNAL)
		on_syscall_stop(thread);
	else
		on_signal(thread, report);
}

void targets_poll(void)
{
	struct report report;
	for (int i = 0; i < POLL_LIMIT; i++) {
		if (!report_peek(0, 0, &report))
			return;
		report_answer(&report);
	}
	// The rest waits its turn.
	raise(SIGCHLD);
}
