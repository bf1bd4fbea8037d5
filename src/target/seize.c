/* Taking hold of every thread of a process, while they come, go and call exec. */
#include "target/thread.h"

#include <errno.h>
#include <setjmp.h>
#include <sys/ptrace.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { SEIZE_PATIENCE_US = 20000 };

// Never PTRACE_O_EXITKILL: the target must outlive memspy.
static const long trace_options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK |
				  PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT;

static sigjmp_buf seize_timeout;
static volatile sig_atomic_t seizing;

static void abandon_seize(int signal)
{
	if (seizing)
		siglongjmp(seize_timeout, signal);
}

/**
 * PTRACE_SEIZE waits for an exec in progress, which waits for us to reap the threads that we have seized, and
 * the kernel restarts it after any signal handler. Only a jump out of the handler breaks that circle.
 */
static int seize_with_timeout(pid_t tid)
{
	if (sigsetjmp(seize_timeout, false) != 0) {
		seizing = false;
		return EAGAIN;
	}
	seizing = true;
	int result = ptrace(PTRACE_SEIZE, tid, 0, trace_options) == 0 ? 0 : errno;
	seizing = false;
	return result;
}

static bool seize_thread(struct target *target, pid_t tid, bool *again, GError **error)
{
	// The first thread's id is refused while that is a zombie, and a moment later belongs to a thread that
	// calls exec.
	int result = EPERM;
	for (int try = 0; result == EPERM && try < RACE_TRIES; try++) {
		result = seize_with_timeout(tid);
		if (result != EPERM && result != EAGAIN)
			break;
		// A thread that one of ours has just made is ours already.
		bool is_ours = proc_is_our_tracee(tid);
		bool has_ended = !is_ours && proc_has_ended(tid);
		if (has_ended && result == EPERM)
			return true;
		// The timeout may have struck after the call had worked, on a thread that has the process's id
		// by now. If it is listed, forget_replaced_threads() sees to it.
		if (is_ours || has_ended)
			result = 0;
	}
	if (result == 0)
		thread_claim_first_stop(thread_add(target, tid));
	*again |= result == 0 || result == EAGAIN;
	errno = result;
	return result == 0 || result == ESRCH || result == EAGAIN ||
	       explain_refusal(target->pid, tid, true, error);
}

bool forget_replaced_threads(struct target *target)
{
	g_autoptr(GPtrArray) gone = g_ptr_array_new();
	for_each_thread (thread, target)
		if (waitid(P_PID, (id_t)thread->tid, &(siginfo_t){}, WEXITED | WNOHANG | WNOWAIT | __WALL) != 0)
			g_ptr_array_add(gone, thread);
	for (guint i = 0; i < gone->len; i++)
		thread_remove(gone->pdata[i]);
	struct thread *first = gone->len ? thread_find(target->pid) : NULL;
	if (first && first->state == THREAD_HELD)
		thread_continue(first, 0);
	if (first)
		thread_remove(first);
	return gone->len > 0;
}

bool seize_new_threads(struct target *target, bool *again, GError **error)
{
	const struct sigaction action = { .sa_handler = abandon_seize, .sa_flags = SA_NODEFER | SA_RESTART };
	struct sigaction before;
	sigaction(SIGALRM, &action, &before);
	const struct timeval patience = { 0, SEIZE_PATIENCE_US };
	setitimer(ITIMER_REAL, &(struct itimerval){ patience, patience }, NULL);

	g_autoptr(GArray) tids = proc_threads(target->pid);
	bool ok = true;
	*again = false;
	for (guint i = 0; ok && i < tids->len; i++)
		if (!thread_find(g_array_index(tids, pid_t, i)))
			ok = seize_thread(target, g_array_index(tids, pid_t, i), again, error);

	setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
	sigaction(SIGALRM, &before, NULL);
	return ok;
}

bool seize_all_threads(struct target *target, GError **error)
{
	target->living_tid = proc_living_thread(target->pid);
	bool again = true;
	for (int empty_passes = 0; again && target->state == TARGET_ALIVE;) {
		if (!seize_new_threads(target, &again, error))
			return false;
		targets_poll();
		again |= target->state == TARGET_ALIVE && forget_replaced_threads(target);
		again |= g_hash_table_size(target->threads) == 0 && ++empty_passes < RACE_TRIES;
	}
	if (!thread_find(target->living_tid))
		target_choose_living_thread(target);
	if (g_hash_table_size(target->threads) == 0) {
		target->state = TARGET_ENDED;
		return fail_as_changed(target, error);
	}
	// If this fails the target is ending or calling exec, which its next stop will tell.
	target_open_memory(target, NULL);
	return true;
}

struct target *target_seize(pid_t pid, GError **error)
{
	struct target *target = target_new(pid);
	if (seize_all_threads(target, error))
		return target;
	target_free(target);
	return NULL;
}
