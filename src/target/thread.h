/* The insides of a target, for this folder alone. */
#pragma once

#include "target/target.h"

enum thread_state {
	THREAD_RUNNING,
	THREAD_HELD,      /* in a stop in which its registers may be changed */
	THREAD_LISTENING, /* stopped by job control */
	THREAD_ENDING,
};

/** A call that memspy made the kernel start again, and follows to its end. */
struct restart {
	bool active;
	long number;
	remote_addr pc, sp;
	int64_t deadline_us;
	bool would_overrun; /* it has started again since that was set */
};

struct thread {
	struct target *target;
	pid_t tid;
	pid_t inner_tid; /* 0 until someone asks */
	enum thread_state state;
	bool job_stopped;
	bool interrupted;
	bool guest;    /* a process of its own that shares the target's memory, as after vfork */
	bool unwanted; /* it is let go at its first stop */
	bool has_forked;
	bool blocks_traps;
	bool parked; /* it is interrupted, and sleeps in the kernel too deeply to stop */
	bool late;   /* it is to stop while the others run */
	bool pinned; /* see target_pin() */
	int64_t held_since_us;
	struct restart restart;
};

/** `struct sigaction` as the system call has it. */
struct kernel_sigaction {
	uint64_t handler, flags, restorer, mask;
};

struct target {
	pid_t pid;
	pid_t living_tid;
	enum target_state state;
	int exit_status;
	uint64_t peak_before_exec_bytes;
	GHashTable *threads; /* by tid */
	struct target_hooks hooks;
	int memory_fd, pagemap_fd, maps_fd;
	remote_addr first_stack;  /* an address above every frame on the first thread's stack */
	remote_addr continuation; /* see target_offer_room() */
	bool other_pid_namespace;
	bool shares_thread_pointers;
	bool all_threads_found;
	bool awaits_endings; /* see await_other_endings() */
	bool stopping;
	bool stops_guests; /* too, now that all other threads stand still */
	pid_t to_be_stopped;
	int64_t stopped_since_us;
	int64_t longest_stop_us;

	bool expects_traps;
	bool trap_action_lost;
	bool has_closed_itself;
	struct kernel_sigaction trap_action;
};

#define for_each_thread(thread, target)                                                                        \
	for (GHashTableIter thread##_iter, *thread##_once = thread_iter_start(&thread##_iter, target);         \
	     thread##_once; thread##_once = NULL)                                                              \
		for (struct thread * (thread);                                                                 \
		     g_hash_table_iter_next(&thread##_iter, NULL, (void **)&(thread));)

static inline GHashTableIter *thread_iter_start(GHashTableIter *iter, const struct target *target)
{
	g_hash_table_iter_init(iter, target->threads);
	return iter;
}

static inline uint64_t signal_bit(int signal)
{
	return 1ULL << (signal - 1);
}

/* target.c */

static inline bool thread_is_to_stop(const struct thread *thread)
{
	return thread->late || (thread->target->stopping && (!thread->guest || thread->target->stops_guests));
}

struct target *target_new(pid_t pid);
struct thread *thread_add(struct target *target, pid_t tid);
struct thread *thread_find(pid_t tid);
GList *threads_of_all_targets(void);
void thread_remove(struct thread *thread);

/** Always fails, for a target that has ended or called exec. */
bool fail_as_changed(const struct target *target, GError **error);

/* pause.c */

/** Whether @tid could not be let go with the rest of its target. It is forgotten once this has said so. */
bool thread_was_left_behind(pid_t tid);
/** Marks the start of a pause, unless one has begun. */
void target_begin_pause(struct target *target);

/* seize.c */

/** Seizes the threads that are not traced yet, and opens the memory of the program that they run. */
bool seize_all_threads(struct target *target, GError **error);
/** One pass over the threads that are not traced yet. Sets @again if another is called for. */
bool seize_new_threads(struct target *target, bool *again, GError **error);
/**
 * A thread that is in an exec when it is seized, or is not seized in time, takes the process's id with no
 * report. Drops the threads that have vanished so, and returns whether there were any.
 */
bool forget_replaced_threads(struct target *target);

/* admission.c */

enum { RACE_TRIES = 10 };
/** Always fails, after a call that has set errno. */
bool explain_refusal(pid_t pid, pid_t tid, bool tracing, GError **error);
bool check_program(pid_t pid, pid_t tid, GError **error);

/* stops.c */

/** A thread's news, as waitid() gives it. */
struct report {
	pid_t tid;
	bool ended;
	int signal;
	int event;
	int exit_status;
};

/**
 * Waits for news of @tid, or of any tracee if it is 0, and leaves it with the kernel: if memspy dies, a signal
 * that it has only looked at is still delivered. A deadline of 0 does not wait; any other needs SIGCHLD
 * blocked.
 */
bool report_peek(pid_t tid, int64_t deadline_us, struct report *report);
void report_consume(const struct report *report);
void report_answer(const struct report *report);
void target_choose_living_thread(struct target *target);
void thread_interrupt(struct thread *thread);
/** Lets a stopped thread go on, with @signal if that is not 0. */
void thread_continue(struct thread *thread, int signal);
/** Answers the first stop of a new thread, if that came before the thread was known. */
bool thread_claim_first_stop(struct thread *thread);

typedef sigset_t child_signal_guard;
child_signal_guard child_signal_block(void);
void child_signal_unblock(child_signal_guard *guard);
G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(child_signal_guard, child_signal_unblock)
/** To the end of the scope. */
#define BLOCK_CHILD_SIGNAL() [[maybe_unused]] g_auto(child_signal_guard) guard = child_signal_block()

enum { SYSCALL_STOP_SIGNAL = SIGTRAP | 0x80 };

/* memory.c */

bool target_open_memory(struct target *target, GError **error);
void target_close_memory(struct target *target);
/** Whether the kernel would refuse to open its memory now. */
bool target_is_out_of_reach(const struct target *target);

/* restart.c */

/** At a stop that the thread would not have noticed untraced: undoes the EINTR that it has caused. */
void restart_interrupted_call(struct thread *thread);
void restart_at_syscall_stop(struct thread *thread, const struct arch_regs *regs);
/**
 * Before @stopped goes on. It may take an ignored signal for which another thread has been woken, whose call
 * would then fail with no stop.
 */
void restart_catch_woken_thread(const struct thread *stopped);

/* transfer.c */
/** Whether the call in @regs has moved some of its bytes and not all. */
bool transfer_is_short(const struct target *target, const struct arch_regs *regs);
/** At a stop that the thread would not have noticed untraced: has a call that it cut short move the rest. */
void transfer_continue(const struct thread *thread, struct arch_regs *regs);

/* traps.c */

void traps_note_mask(struct thread *thread);
void traps_at_syscall_stop(struct thread *thread, const struct arch_regs *regs);
/** Whether the thread has hit a breakpoint whose signal it has not taken yet. */
bool traps_pending(const struct thread *thread);
enum trap_verdict traps_handle(struct thread *thread);
