/*
 * Some calls fail with EINTR when a tracer merely stops their thread, or when it is woken for a signal that it
 * ignores. They are made to start again, as the kernel does for other calls.
 */
#include "target/thread.h"

#include <errno.h>
#include <linux/io_uring.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum { PEEKED_SIGNALS = 8 };

enum timeout_kind {
	NO_TIMEOUT,
	MILLISECONDS_IN,
	TIMESPEC_AT,
	RING_OPTIONS_AFTER,
	RECEIVE_OPTION_OF,
	SEND_OPTION_OF
};

static const struct fragile_call {
	long number;
	enum timeout_kind timeout;
	int arg;
	long result_at_timeout;
} fragile_calls[] = {
	{ SYS_epoll_wait, MILLISECONDS_IN, 3, 0 },
	{ SYS_epoll_pwait, MILLISECONDS_IN, 3, 0 },
	{ SYS_epoll_pwait2, TIMESPEC_AT, 3, 0 },
	{ SYS_rt_sigtimedwait, TIMESPEC_AT, 2, -EAGAIN },
	{ SYS_semop, NO_TIMEOUT, 0, 0 },
	{ SYS_semtimedop, TIMESPEC_AT, 3, -EAGAIN },
	{ SYS_io_getevents, TIMESPEC_AT, 4, 0 },
	{ SYS_io_uring_enter, RING_OPTIONS_AFTER, 3, -ETIME },
	{ SYS_accept, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_accept4, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_read, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_readv, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_recvfrom, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_recvmsg, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_recvmmsg, RECEIVE_OPTION_OF, 0, -EAGAIN },
	{ SYS_connect, SEND_OPTION_OF, 0, -EINPROGRESS },
	{ SYS_write, SEND_OPTION_OF, 0, -EAGAIN },
	{ SYS_writev, SEND_OPTION_OF, 0, -EAGAIN },
	{ SYS_sendto, SEND_OPTION_OF, 0, -EAGAIN },
	{ SYS_sendmsg, SEND_OPTION_OF, 0, -EAGAIN },
	{ SYS_sendmmsg, SEND_OPTION_OF, 0, -EAGAIN },
	{ SYS_sendfile, SEND_OPTION_OF, 0, -EAGAIN },
};

static int64_t microseconds(int64_t seconds, int64_t extra_us)
{
	return MIN(seconds, INT32_MAX) * G_USEC_PER_SEC + extra_us;
}

static int64_t socket_timeout_us(pid_t pid, int fd, int option)
{
	g_auto(descriptor) copy = proc_copy_descriptor(pid, fd);
	struct timeval time;
	socklen_t size = sizeof time;
	if (copy < 0 || getsockopt(copy, SOL_SOCKET, option, &time, &size) != 0)
		return 0;
	return microseconds(time.tv_sec, time.tv_usec);
}

/** 0 if there is none. */
static int64_t timeout_us(const struct target *target, const struct fragile_call *call, const uint64_t *args)
{
	struct timespec time;
	struct io_uring_getevents_arg options;
	uint64_t arg = args[call->arg];
	switch (call->timeout) {
	case RING_OPTIONS_AFTER:
		// Any higher flag makes the time absolute, or keeps it elsewhere.
		if ((uint32_t)arg / IORING_ENTER_REGISTERED_RING > 1 || !(arg & IORING_ENTER_EXT_ARG) ||
		    !target_read(target, args[call->arg + 1], &options, sizeof options, NULL))
			return 0;
		return timeout_us(target, &(struct fragile_call){ .timeout = TIMESPEC_AT },
				  (uint64_t[]){ options.ts });
	case MILLISECONDS_IN:
		return (int)arg > 0 ? (int)arg * G_TIME_SPAN_MILLISECOND : 0;
	case TIMESPEC_AT:
		if (!arg || !target_read(target, arg, &time, sizeof time, NULL) || time.tv_sec < 0)
			return 0;
		return microseconds(time.tv_sec, time.tv_nsec / 1000 + 1);
	case RECEIVE_OPTION_OF:
		return socket_timeout_us(target->pid, (int)arg, SO_RCVTIMEO);
	case SEND_OPTION_OF:
		return socket_timeout_us(target->pid, (int)arg, SO_SNDTIMEO);
	default:
		return 0;
	}
}

/** The first of those that a call would overrun. */
static int64_t next_deadline_us = INT64_MAX;

void targets_mind_timeouts(int64_t now_us)
{
	if (now_us < next_deadline_us)
		return;
	next_deadline_us = INT64_MAX;
	g_autoptr(GList) threads = threads_of_all_targets();
	for (const GList *item = threads; item; item = item->next) {
		struct thread *thread = item->data;
		if (!thread->restart.active || !thread->restart.would_overrun)
			continue;
		if (now_us < thread->restart.deadline_us)
			next_deadline_us = MIN(next_deadline_us, thread->restart.deadline_us);
		else if (thread->state == THREAD_RUNNING)
			thread_interrupt(thread);
	}
}

static bool is_same_call(const struct restart *restart, const struct arch_regs *regs)
{
	return restart->active && restart->number == arch_syscall_of(regs).number &&
	       restart->pc == arch_pc(regs) && restart->sp == arch_sp(regs);
}

void restart_interrupted_call(struct thread *thread)
{
	struct arch_regs regs;
	if (!thread_get_regs(thread->tid, &regs, NULL))
		return;
	if (arch_syscall_result(&regs) != -EINTR) {
		transfer_continue(thread, &regs);
		return;
	}
	struct arch_syscall made = arch_syscall_of(&regs);
	const struct fragile_call *call = fragile_calls;
	while (call->number != made.number)
		if (++call == fragile_calls + G_N_ELEMENTS(fragile_calls))
			return;

	// Each start has the whole timeout again, so a call that keeps being interrupted is timed from here.
	struct restart *restart = &thread->restart;
	int64_t now_us = g_get_monotonic_time();
	if (is_same_call(restart, &regs)) {
		restart->would_overrun = true;
		next_deadline_us = MIN(next_deadline_us, restart->deadline_us);
	} else {
		int64_t limit_us = timeout_us(thread->target, call, made.args);
		*restart = (struct restart){ true,
					     made.number,
					     arch_pc(&regs),
					     arch_sp(&regs),
					     limit_us > 0 ? now_us + limit_us : INT64_MAX,
					     false };
	}
	// With this result the call still fails with EINTR if a handler runs, as it should.
	long result = -ERESTARTNOHAND;
	if (now_us >= restart->deadline_us) {
		result = call->result_at_timeout;
		restart->active = false;
	}
	arch_set_syscall_result(&regs, result);
	thread_set_regs(thread->tid, &regs, NULL);
}

void restart_at_syscall_stop(struct thread *thread, const struct arch_regs *regs)
{
	// At a call's entry, the kernel has put -ENOSYS in the result.
	long result = arch_syscall_result(regs);
	thread->restart.active =
		is_same_call(&thread->restart, regs) && (result == -ENOSYS || result == -EINTR);
	// A stop on the way out of the call uses up the interrupt that made it fail, so no other stop may
	// follow.
	if (result == -EINTR || transfer_is_short(thread->target, regs))
		thread_interrupt(thread);
}

/** Whether @thread, once it goes on, will take a signal that was sent to its process, which ignores it. */
static bool would_take_ignored_signal(const struct thread *thread)
{
	siginfo_t queue[PEEKED_SIGNALS];
	struct __ptrace_peeksiginfo_args window = { .flags = PTRACE_PEEKSIGINFO_SHARED, .nr = PEEKED_SIGNALS };
	uint64_t pending = 0, blocked = 0;
	for (long left = ptrace(PTRACE_PEEKSIGINFO, thread->tid, &window, queue); left > 0; left--)
		pending |= signal_bit(queue[left - 1].si_signo);
	if (!pending || ptrace(PTRACE_GETSIGMASK, thread->tid, sizeof blocked, &blocked) != 0 ||
	    !(pending &= ~blocked))
		return false;
	g_autofree char *status = proc_read(thread->tid, "status", NULL);
	uint64_t by_default =
		signal_bit(SIGCHLD) | signal_bit(SIGCONT) | signal_bit(SIGURG) | signal_bit(SIGWINCH);
	return pending & (proc_signals(status, "SigIgn") | (by_default & ~proc_signals(status, "SigCgt")));
}

void restart_catch_woken_thread(const struct thread *stopped)
{
	const struct target *target = stopped->target;
	if (target->stopping || stopped->guest || target_thread_count(target) == 1 ||
	    !would_take_ignored_signal(stopped))
		return;
	for_each_thread (thread, target)
		if (thread != stopped && thread->state == THREAD_RUNNING && !thread->interrupted &&
		    !thread->restart.active)
			thread_interrupt(thread);
}
