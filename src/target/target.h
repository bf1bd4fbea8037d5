/*
 * A traced process. ptrace ties a tracee to one thread of its tracer, so use all targets from one thread, and
 * start any other with helper_thread_new().
 */
#pragma once

#include "arch/arch.h"
#include "target/helper.h"
#include "target/proc.h"

#include <signal.h>

struct target;

enum target_state {
	TARGET_ALIVE,
	TARGET_EXECUTED, /* held at the first instruction of a new program, until target_accept_program() */
	TARGET_DETACHED,
	TARGET_ENDED,
};

enum trap_verdict {
	TRAP_NOT_OURS,
	TRAP_HANDLED,
	TRAP_HOLD, /* handled, and the thread stays stopped until the next target_resume() */
};

/** Called from within targets_poll() and target_stop(). They must call neither. Any may be NULL. */
struct target_hooks {
	/** A new thread has the thread pointer of the one that made it. Neither has run since. */
	void (*thread_pointer_shared)(void *data);
	/** The thread has run its last instruction. @last is set once for the process, while it still has its
	 * memory. @regs is NULL for a thread that has gone without a stop. */
	void (*thread_ends)(void *data, pid_t tid, const struct arch_regs *regs, bool last);
	/**
	 * Takes @child, which is stopped. It is a copy of the target, made by the thread @parent, or else a
	 * vfork child in the state TARGET_EXECUTED. Until its exec, a vfork child counts as a thread.
	 */
	void (*child_born)(void *data, struct target *child, pid_t parent);
	/** A thread has hit a breakpoint; what is left in @regs is written back. See target_expect_traps(). */
	enum trap_verdict (*trap)(void *data, pid_t tid, struct arch_regs *regs, bool watched);
	/** Whether a vfork child is to be traced. If not, it is let go before it runs. */
	bool (*wants_guest)(void *data);
	/** A signal is being passed on. */
	void (*signalled)(void *data, const siginfo_t *info);
	/** Called often while threads are being stopped or resumed. All but @late_tid run, unless that is 0. */
	void (*waiting)(void *data, pid_t late_tid);
	void *data;
};

/** Fails unless @pid is a process that memspy could trace as far as /proc tells. Touches nothing. */
bool target_check(pid_t pid, GError **error);
/** Starts to trace every thread of @pid, and stops none. */
struct target *target_seize(pid_t pid, GError **error);
/** A target that is only read, and is TARGET_DETACHED from the start. */
struct target *target_observe(pid_t pid, GError **error);
/** @room is ARCH_CONTINUATION_BYTES of executable memory that nothing uses, and that is never given back. */
void target_offer_room(struct target *target, remote_addr room);
/** Keeps the stopped thread @tid where it is until the detach, or with @stays_stopped, until a SIGCONT after
 * it. */
void target_pin(struct target *target, pid_t tid, bool stays_stopped);
void target_set_hooks(struct target *target, const struct target_hooks *hooks);
/** Lets go of the process, in whatever state it is. */
void target_detach(struct target *target);
/** Detaches first if need be. */
void target_free(struct target *target);

/** How the file that memspy shares with a target shows among its mappings. */
#define OWN_MEMORY_PATH "/memfd:memspy"

/** Answers every stop that has been reported, of all targets. */
void targets_poll(void);
/** Ends the waits that have been started again, and whose time is up. Call it now and then. */
void targets_mind_timeouts(int64_t now_us);
/** Has the exit status of our child @pid put in @status, should it end after it has been let go. */
void targets_await_exit(pid_t pid, int *status);

/** Stops all threads, or sees that they cannot leave the kernel without stopping. If one does neither soon, the
 * others run until it does. */
bool target_stop(struct target *target, GError **error);
/** The same, but for a second it waits for a thread that has really stopped, as none has during an exec. */
bool target_await_stop(struct target *target, GError **error);
void target_resume(struct target *target);
/** Moves from TARGET_EXECUTED to TARGET_ALIVE, still stopped. Fails if the program is not one for memspy. */
bool target_accept_program(struct target *target, GError **error);

/** Whether its program is set-user-ID or the like, and the kernel has withheld that because it is traced. */
bool target_lost_privileges(const struct target *target);
enum target_state target_state(const struct target *target);
pid_t target_pid(const struct target *target);
/** A living thread, through which to use /proc: the process's own id leads nowhere once its first thread ends.
 */
pid_t target_tid(const struct target *target);
/** As a shell gives it, or -1 if the target has not been seen to end. */
int target_exit_status(const struct target *target);
/** The highest RSS of its programs before the last exec, and of the children that it had waited for. */
uint64_t target_peak_before_exec(const struct target *target);
bool target_is_job_stopped(const struct target *target);
/** Whether two threads may have one thread pointer. */
bool target_shares_thread_pointers(const struct target *target);
/** A vfork child is none. */
bool target_has_thread(const struct target *target, pid_t tid);
size_t target_thread_count(const struct target *target);
/** Our id for the thread that knows itself as @inner_tid; @inner_tid if there is no such thread. */
pid_t target_outer_tid(struct target *target, pid_t inner_tid);
/** Of the latest pause: since when some thread has stood still. */
int64_t target_pause_began_us(const struct target *target);
uint64_t target_longest_stop_ns(const struct target *target);

/** The ids of the stopped threads, as `pid_t`s. */
GArray *target_stopped_threads(const struct target *target);
/** A thread of a stopped target. One that is blocked in the kernel has an id of 0, and only its pc and sp. */
struct thread_place {
	pid_t tid;
	bool awaits_child; /* of a vfork, which runs in the target's memory and may not be traced */
	bool is_in_exec;   /* which may replace the target's memory at any moment */
	struct arch_regs regs;
};
/** The `struct thread_place` of every thread, or NULL. */
GArray *target_thread_places(const struct target *target, GError **error);
bool thread_get_regs(pid_t tid, struct arch_regs *regs, GError **error);
bool thread_set_regs(pid_t tid, const struct arch_regs *regs, GError **error);

/* Memory */

/** Reads what the target itself could, up to the first page that it could not. Returns the number of bytes. */
size_t target_read_some(const struct target *target, remote_addr address, void *buffer, size_t size_bytes);
bool target_read(const struct target *target, remote_addr address, void *buffer, size_t size_bytes,
		 GError **error);
struct maps *target_maps(const struct target *target, GError **error);
/** Writes to read-only memory too. */
bool target_write(const struct target *target, remote_addr address, const void *bytes, size_t size_bytes,
		  GError **error);
/** Whether every page of @range can be read. A line of maps does not tell: it can hide guard pages. */
bool target_can_read(const struct target *target, struct remote_range range);
/** Brings no page in: what is not resident reads as zeros, and makes this false. */
bool target_peek(const struct target *target, remote_addr address, void *buffer, size_t size_bytes);
/** The `struct page_run`s of @range, which is whole pages. */
GArray *target_pages(const struct target *target, struct remote_range range);
uint64_t target_resident_bytes_in(const struct target *target, struct remote_range range);

/* Breakpoints */

/**
 * A breakpoint that is hit while SIGTRAP is blocked or ignored resets its mask and its action before the tracer
 * hears of it. From this call on, the stopped target's system calls are followed so that both can be put back.
 * @scratch is as for injection_begin().
 */
bool target_expect_traps(struct target *target, remote_addr scratch, GError **error);
/** Whether a thread is held because it has dropped privileges, so that memspy could not reach a child of it. */
bool target_has_closed_itself(const struct target *target);
/** Whether a thread is held until target_restore_trap_action(). */
bool target_trap_action_is_lost(const struct target *target);
/** The target must be stopped. */
bool target_restore_trap_action(struct target *target, remote_addr scratch, GError **error);
