/* Keeps breakpoints from showing in a thread's signal mask or in the process's action for SIGTRAP. */
#include "target/inject.h"
#include "target/thread.h"

#include <errno.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

enum { PEEK_BATCH = 32 };

void traps_note_mask(struct thread *thread)
{
	uint64_t mask = 0;
	if (ptrace(PTRACE_GETSIGMASK, thread->tid, sizeof mask, &mask) == 0)
		thread->blocks_traps = mask & signal_bit(SIGTRAP);
}

static bool may_close_process(long number)
{
	static const long numbers[] = { SYS_prctl,     SYS_setuid,    SYS_setgid,   SYS_setreuid, SYS_setregid,
					SYS_setresuid, SYS_setresgid, SYS_setfsuid, SYS_setfsgid };
	for (size_t i = 0; i < G_N_ELEMENTS(numbers); i++)
		if (numbers[i] == number)
			return true;
	return false;
}

bool target_has_closed_itself(const struct target *target)
{
	return target->has_closed_itself;
}

void traps_at_syscall_stop(struct thread *thread, const struct arch_regs *regs)
{
	// Read at the entry, because the call may write the old action over the new one.
	struct arch_syscall call = arch_syscall_of(regs);
	struct target *target = thread->target;
	bool entering = arch_syscall_result(regs) == -ENOSYS;
	if (entering && call.number == SYS_rt_sigaction && call.args[0] == SIGTRAP && call.args[1] &&
	    !thread->guest)
		target_read(target, call.args[1], &target->trap_action, sizeof target->trap_action, NULL);
	// The thread must not fork a child whose breakpoints memspy could not take out.
	if (!entering && may_close_process(call.number) && target_is_out_of_reach(target)) {
		target->has_closed_itself = true;
		target_begin_pause(target);
	}
	// rt_sigreturn leaves no number behind.
	if (!entering && (call.number == SYS_rt_sigprocmask || call.number < 0))
		traps_note_mask(thread);
}

static bool is_breakpoint(const siginfo_t *info)
{
	return info->si_signo == SIGTRAP && (info->si_code == SI_KERNEL || info->si_code == TRAP_HWBKPT);
}

bool traps_pending(const struct thread *thread)
{
	siginfo_t queue[PEEK_BATCH];
	struct __ptrace_peeksiginfo_args window = { .nr = PEEK_BATCH };
	for (long count; (count = ptrace(PTRACE_PEEKSIGINFO, thread->tid, &window, queue)) > 0;
	     window.off += (uint64_t)count)
		for (long i = 0; i < count; i++)
			if (is_breakpoint(&queue[i]))
				return true;
	return false;
}

enum trap_verdict traps_handle(struct thread *thread)
{
	struct target *target = thread->target;
	siginfo_t info;
	struct arch_regs regs;
	if (!target->hooks.trap || ptrace(PTRACE_GETSIGINFO, thread->tid, 0, &info) != 0 ||
	    !is_breakpoint(&info) || !thread_get_regs(thread->tid, &regs, NULL))
		return TRAP_NOT_OURS;
	enum trap_verdict verdict =
		target->hooks.trap(target->hooks.data, thread->tid, &regs, info.si_code == TRAP_HWBKPT);
	if (verdict == TRAP_NOT_OURS)
		return verdict;
	thread_set_regs(thread->tid, &regs, NULL);

	uint64_t mask = 0;
	if (thread->blocks_traps && ptrace(PTRACE_GETSIGMASK, thread->tid, sizeof mask, &mask) == 0) {
		mask |= signal_bit(SIGTRAP);
		ptrace(PTRACE_SETSIGMASK, thread->tid, sizeof mask, &mask);
	}
	// A vfork child has actions of its own, and its parent cannot stop while it is held.
	if (thread->guest)
		return TRAP_HANDLED;
	uint64_t handler = target->trap_action.handler;
	if (handler == (uintptr_t)SIG_IGN || (handler != (uintptr_t)SIG_DFL && thread->blocks_traps)) {
		target->trap_action_lost = true;
		return TRAP_HOLD;
	}
	return verdict;
}

static bool exchange_action(struct target *target, remote_addr scratch, bool set, GError **error)
{
	struct injection *injection = injection_begin(target, scratch, error);
	if (!injection)
		return false;
	struct kernel_sigaction *action = &target->trap_action;
	bool ok = true;
	// A signal that arrives meanwhile builds its frame over the spare stack; then the call is made again.
	remote_addr at = 0;
	while (ok && at != injection_spare_stack(injection, sizeof *action)) {
		at = injection_spare_stack(injection, sizeof *action);
		const struct arch_syscall call = {
			SYS_rt_sigaction, { SIGTRAP, set ? at : 0, set ? 0 : at, sizeof action->mask }
		};
		ok = (!set || target_write(target, at, action, sizeof *action, error)) &&
		     injection_call(injection, "rt_sigaction", call, NULL, error) &&
		     (set || target_read(target, at, action, sizeof *action, error));
	}
	return injection_end(injection, ok ? error : NULL) && ok;
}

static bool lists_trap(const char *status, const char *field)
{
	return proc_signals(status, field) & signal_bit(SIGTRAP);
}

bool target_expect_traps(struct target *target, remote_addr scratch, GError **error)
{
	g_autofree char *status = proc_read(target->living_tid, "status", NULL);
	target->trap_action =
		(struct kernel_sigaction){ .handler = lists_trap(status, "SigIgn") ? (uintptr_t)SIG_IGN : 0 };
	if (lists_trap(status, "SigCgt") && !exchange_action(target, scratch, false, error))
		return false;
	for_each_thread (thread, target)
		if (thread->state == THREAD_HELD)
			traps_note_mask(thread);
	target->expects_traps = true;
	return true;
}

bool target_trap_action_is_lost(const struct target *target)
{
	return target->trap_action_lost;
}

bool target_restore_trap_action(struct target *target, remote_addr scratch, GError **error)
{
	// Only with all threads stopped: to ignore a signal discards another thread's pending breakpoint.
	bool lost = target->trap_action_lost;
	target->trap_action_lost = false;
	return !lost || exchange_action(target, scratch, true, error);
}
