#include "target/inject.h"

#include "target/seccomp.h"
#include "target/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/rseq.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

enum { CALL_LIMIT_US = 10 * G_USEC_PER_SEC, CALL_SLICE_US = 2000, MAX_SIGNALS = 100000, MAX_ERRNO = 4095 };

struct injection {
	struct target *target;
	pid_t tid;
	struct seccomp_policy *policy;
	remote_addr scratch;
	uint8_t scratch_before[ARCH_INJECTOR_BYTES];
	struct arch_regs saved;
	bool borrowed;  /* the thread's registers are not its own */
	bool abandoned; /* control of it has been lost, and the injector's tail will see it home */
	bool killed;    /* that was why */
	int open_fd;
};

/** The kernel would not restart an rseq section that it last saw the thread outside of. */
static void leave_rseq_section(const struct injection *injection, struct arch_regs *regs)
{
	struct __ptrace_rseq_configuration area = {};
	uint64_t current = 0;
	struct rseq_cs section;
	if (ptrace(PTRACE_GET_RSEQ_CONFIGURATION, injection->tid, sizeof area, &area) > 0 &&
	    area.rseq_abi_pointer &&
	    target_read(injection->target, area.rseq_abi_pointer + offsetof(struct rseq, rseq_cs), &current,
			sizeof current, NULL) &&
	    current && target_read(injection->target, current, &section, sizeof section, NULL) &&
	    arch_pc(regs) - section.start_ip < section.post_commit_offset)
		arch_set_pc(regs, section.abort_ip);
}

static bool save_thread(struct injection *injection, GError **error)
{
	uint8_t code[ARCH_INJECTOR_BYTES];
	if (!thread_get_regs(injection->tid, &injection->saved, error))
		return false;
	leave_rseq_section(injection, &injection->saved);
	arch_injector_build(&injection->saved, code);
	return target_write(injection->target, injection->scratch, code, sizeof code, error);
}

/** Picks a thread, once sure that none is still in the code that a killed memspy left at @scratch. */
static pid_t choose_thread(struct target *target, remote_addr scratch, GError **error)
{
	pid_t chosen = 0;
	bool any_parked = false;
	for_each_thread (thread, target) {
		struct arch_regs regs;
		any_parked |= thread->parked;
		if (thread->state != THREAD_HELD)
			continue;
		if (!thread_get_regs(thread->tid, &regs, error))
			return 0;
		if (arch_pc(&regs) - scratch < ARCH_INJECTOR_BYTES) {
			g_set_error(error, MEMSPY_ERROR, ERROR_TARGET_BUSY,
				    "thread %d has yet to leave the code of an earlier memspy", thread->tid);
			return 0;
		}
		if (!thread->guest && arch_regs_are_native(&regs) &&
		    (!chosen || thread->tid == target->living_tid))
			chosen = thread->tid;
	}
	if (!chosen && any_parked)
		g_set_error(error, MEMSPY_ERROR, ERROR_TARGET_BUSY,
			    "every thread of process %d is blocked in the kernel, or waits for a vfork child",
			    target->pid);
	else if (!chosen)
		g_set_error(error, MEMSPY_ERROR, ERROR_TARGET_CHANGED, "process %d has no thread left",
			    target->pid);
	return chosen;
}

struct injection *injection_begin(struct target *target, remote_addr scratch, GError **error)
{
	if (!scratch) {
		g_set_error(error, MEMSPY_ERROR, ERROR_FAILED,
			    "no module of process %d has %d spare bytes of code", target->pid,
			    ARCH_INJECTOR_BYTES);
		return NULL;
	}
	g_autofree struct injection *injection = g_new(struct injection, 1);
	*injection = (struct injection){ .target = target,
					 .tid = choose_thread(target, scratch, error),
					 .scratch = scratch,
					 .open_fd = -1 };
	if (!injection->tid ||
	    !target_read(target, scratch, injection->scratch_before, ARCH_INJECTOR_BYTES, error) ||
	    !save_thread(injection, error))
		return NULL;
	injection->policy = seccomp_policy_read(injection->tid);
	return g_steal_pointer(&injection);
}

static bool lost_thread(struct injection *injection, GError **error)
{
	injection->borrowed = false;
	return fail(error, ERROR_TARGET_CHANGED, "thread %d has been killed", injection->tid);
}

static bool await_stop(struct injection *injection, struct report *report, GError **error)
{
	int64_t deadline_us = g_get_monotonic_time() + CALL_LIMIT_US;
	while (!report_peek(injection->tid, g_get_monotonic_time() + CALL_SLICE_US, report)) {
		// A thread that is killed while it is held goes to its last stop, from which we may have run it
		// unawares. If it is the first, its end is not reported until the others have been seen off.
		if (proc_has_ended(injection->tid)) {
			thread_find(injection->tid)->state = THREAD_ENDING;
			return lost_thread(injection, error);
		}
		if (g_get_monotonic_time() > deadline_us)
			return fail(error, ERROR_FAILED, "thread %d does not come back from a system call",
				    injection->tid);
	}
	if (!report->ended && report->event != PTRACE_EVENT_EXIT && report->event != PTRACE_EVENT_EXEC)
		return true;
	report_answer(report);
	return lost_thread(injection, error);
}

static bool step(struct injection *injection, enum __ptrace_request request, struct report *report,
		 GError **error)
{
	struct thread *thread = thread_find(injection->tid);
	if (!thread)
		return lost_thread(injection, error);
	if (ptrace(request, injection->tid, 0, 0) != 0 && errno != ESRCH)
		return fail_with_errno(error, "cannot run thread %d", injection->tid);
	thread->state = THREAD_RUNNING;
	return await_stop(injection, report, error);
}

/**
 * At an event stop or a signal's stop: gives the thread its own registers, with which the kernel then restarts
 * or fails its call, and has it held.
 */
static bool give_back(struct injection *injection, struct report *report, GError **error)
{
	if (!thread_set_regs(injection->tid, &injection->saved, error))
		return false;
	injection->borrowed = false;
	for (;;) {
		report_answer(report);
		const struct thread *thread = thread_find(injection->tid);
		if (thread && thread->state == THREAD_HELD)
			return true;
		if (!thread || !await_stop(injection, report, error))
			return thread ? false : lost_thread(injection, error);
	}
}

static bool run_call(struct injection *injection, const struct arch_syscall *call, bool opens, long *result,
		     GError **error)
{
	BLOCK_CHILD_SIGNAL();
	struct report report = {};
	struct arch_regs regs;
	for (int signals = 0; signals < MAX_SIGNALS; signals++) {
		regs = injection->saved;
		arch_injector_aim(&regs, injection->scratch, call, opens, injection->open_fd);
		if (!thread_set_regs(injection->tid, &regs, error))
			return false;
		injection->borrowed = true;
		if (!step(injection, PTRACE_SYSCALL, &report, error))
			return false;
		if (report.signal == SYSCALL_STOP_SIGNAL) {
			if (!step(injection, PTRACE_SYSCALL, &report, error) ||
			    !thread_get_regs(injection->tid, &regs, error))
				return false;
			*result = arch_syscall_result(&regs);
			return true;
		}
		// A signal came first. It is delivered to the thread as it really is; then that state is
		// borrowed.
		if (!give_back(injection, &report, error) || !save_thread(injection, error))
			return false;
	}
	return fail(error, ERROR_TARGET_BUSY, "thread %d gets signals without a break", injection->tid);
}

static bool fail_as_abandoned(const struct injection *injection, GError **error)
{
	return fail(error, injection->killed ? ERROR_TARGET_CHANGED : ERROR_FAILED,
		    "control of thread %d has been lost", injection->tid);
}

static bool checked_call(struct injection *injection, const char *name, struct arch_syscall call, bool opens,
			 uint64_t *result, GError **error)
{
	long returned = 0;
	if (injection->abandoned)
		return fail_as_abandoned(injection, error);
	if (!seccomp_policy_check(injection->policy, &call, name, injection->scratch, error))
		return false;
	GError *failure = NULL;
	if (!run_call(injection, &call, opens, &returned, &failure)) {
		injection->abandoned = true;
		injection->killed = error_is(failure, ERROR_TARGET_CHANGED);
		g_propagate_error(error, failure);
		return false;
	}
	if (returned < 0 && returned >= -MAX_ERRNO) {
		if (returned == -EMFILE)
			return fail(error, ERROR_FAILED,
				    "%s() failed in process %d, which has no descriptor left; raise its limit "
				    "with `prlimit --nofile`, or use `memspy snapshot`",
				    name, injection->target->pid);
		errno = (int)-returned;
		return fail_with_errno(error, "%s() failed in process %d", name, injection->target->pid);
	}
	if (result)
		*result = (uint64_t)returned;
	return true;
}

bool injection_call(struct injection *injection, const char *name, struct arch_syscall call, uint64_t *result,
		    GError **error)
{
	return checked_call(injection, name, call, false, result, error);
}

bool injection_create_file(struct injection *injection, int *remote_fd, int *local_fd, GError **error)
{
	const struct arch_syscall create = {
		SYS_memfd_create, { arch_injector_name(injection->scratch), MFD_CLOEXEC | MFD_ALLOW_SEALING }
	};
	uint64_t fd = 0;
	if (!seccomp_policy_check(injection->policy, &(struct arch_syscall){ .number = SYS_close }, "close",
				  injection->scratch, error) ||
	    !checked_call(injection, "memfd_create", create, true, &fd, error))
		return false;
	*remote_fd = injection->open_fd = (int)fd;
	g_autofree char *name = g_strdup_printf("fd/%d", *remote_fd);
	*local_fd = proc_open(injection->tid, name, O_RDWR);
	return *local_fd >= 0 || fail_with_errno(error, "cannot open /proc/%d/%s", injection->tid, name);
}

remote_addr injection_spare_stack(const struct injection *injection, size_t size_bytes)
{
	return align_down(arch_red_zone(&injection->saved) - size_bytes, 16);
}

static bool return_thread(struct injection *injection, GError **error)
{
	if (!injection->borrowed)
		return true;
	// From a system call's stop, the kernel would not restart the thread's own call. From this stop it
	// does.
	BLOCK_CHILD_SIGNAL();
	struct report report;
	if (ptrace(PTRACE_INTERRUPT, injection->tid, 0, 0) != 0 && errno != ESRCH)
		return fail_with_errno(error, "cannot interrupt thread %d", injection->tid);
	return step(injection, PTRACE_CONT, &report, error) && give_back(injection, &report, error);
}

bool injection_end(struct injection *injection, GError **error)
{
	const struct arch_syscall close_call = { SYS_close, { (uint64_t)injection->open_fd } };
	g_autoptr(GError) failure = NULL;
	if (injection->open_fd >= 0) {
		// Should memspy die now, the tail must not close the number again: another thread may have
		// reused it.
		injection->open_fd = -1;
		injection_call(injection, "close", close_call, NULL, &failure);
	}
	// A thread that could not be given back still needs the injector's tail.
	if (!injection->abandoned && return_thread(injection, failure ? NULL : &failure))
		target_write(injection->target, injection->scratch, injection->scratch_before,
			     ARCH_INJECTOR_BYTES, failure ? NULL : &failure);
	bool ok = !failure && !injection->abandoned;
	if (failure)
		g_propagate_error(error, g_steal_pointer(&failure));
	else if (!ok)
		fail_as_abandoned(injection, error);
	seccomp_policy_free(injection->policy);
	g_free(injection);
	return ok;
}
