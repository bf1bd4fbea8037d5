#include "probes/questions.h"

#include "probes/stream.h"
#include "target/seccomp.h"

#include <linux/capability.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/** How far above its outermost frame a stack's own end can be: thread-local data, or arguments and environment.
 */
enum { MAX_STACK_CAP_BYTES = 4 << 20 };
/** An entry point may take the arguments off the stack. Beyond that they, and the environment, are not worth
 * copying. */
enum { ENTRY_SLACK_BYTES = 128 };

static bool check_policy(const struct seccomp_policy *policy, GError **error)
{
	static const struct {
		const char *name;
		struct arch_syscall call;
	} needed[] = {
		{ "futex", { SYS_futex, { 0, FUTEX_WAIT } } },
		{ "futex", { SYS_futex, { 0, FUTEX_WAKE, 1 } } },
		{ "gettid", { SYS_gettid, {} } },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(needed); i++) {
		if (!seccomp_policy_check(policy, &needed[i].call, needed[i].name, 0, error)) {
			g_prefix_error(error,
				       "jump probes cannot run (--probes=break makes no system calls): ");
			return false;
		}
	}
	return true;
}

bool recorder_check_threads(const struct target *target, GError **error)
{
	g_autofree char *status = proc_read(target_tid(target), "status", NULL);
	if (g_str_has_prefix(proc_field(status, "x86_Thread_features"), "shstk"))
		return fail(error, ERROR_FAILED, "process %d has a shadow stack, which probes would trip",
			    target_pid(target));
	g_autoptr(GArray) tids = target_stopped_threads(target);
	for (guint i = 0; i < tids->len; i++) {
		g_autoptr(seccomp_policy) policy = seccomp_policy_read(g_array_index(tids, pid_t, i));
		// What could not be taken out again is not put in.
		if (!check_policy(policy, error) ||
		    !seccomp_policy_check(policy, &(struct arch_syscall){ .number = SYS_munmap }, "munmap", 0,
					  error))
			return false;
	}
	return true;
}

/** A thread is about to put itself under seccomp. @mode counts as prctl() does. */
static bool check_new_filter(const struct target *target, uint64_t mode, remote_addr program_at, GError **error)
{
	if (mode == SECCOMP_MODE_STRICT)
		return fail(error, ERROR_FAILED,
			    "jump probes cannot run in seccomp's strict mode; use --probes=break");
	struct sock_fprog program;
	g_autofree struct sock_filter *steps = g_new(struct sock_filter, BPF_MAXINSNS);
	// What cannot be read, the kernel will refuse.
	if (mode != SECCOMP_MODE_FILTER || !target_read(target, program_at, &program, sizeof program, NULL) ||
	    program.len == 0 || program.len > BPF_MAXINSNS ||
	    !target_read(target, (uintptr_t)program.filter, steps, program.len * sizeof *steps, NULL))
		return true;
	g_autoptr(seccomp_policy) policy = seccomp_policy_new(target_pid(target));
	seccomp_policy_add(policy, steps, program.len);
	return check_policy(policy, error);
}

/** mlockall() counts memspy's mappings against the limit, and so would fail where it had worked. */
static bool would_spoil_locking(const struct probes *probes)
{
	pid_t tid = target_tid(probes->target);
	g_autofree char *status = proc_read(tid, "status", NULL);
	g_autoptr(GArray) own = changes_mappings(probes->changes);
	uint64_t mapped_bytes = strtoull(proc_field(status, "VmSize"), NULL, 10) * 1024, own_bytes = 0;
	for (guint i = 0; i < own->len; i++)
		own_bytes += g_array_index(own, struct remote_range, i).end -
			     g_array_index(own, struct remote_range, i).start;
	struct rlimit limit;
	return !(strtoull(proc_field(status, "CapEff"), NULL, 16) >> CAP_IPC_LOCK & 1) &&
	       prlimit(tid, RLIMIT_MEMLOCK, NULL, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY &&
	       mapped_bytes - own_bytes <= limit.rlim_cur && limit.rlim_cur < mapped_bytes + 2 * own_bytes;
}

static remote_addr return_address_of(const struct probes *probes, const struct recorder_ask *ask)
{
	remote_addr pc = 0;
	target_read(probes->target, ask->sp - sizeof pc, &pc, sizeof pc, NULL);
	return pc;
}

static bool check_arguments(struct probes *probes, const struct recorder_ask *ask, GError **error)
{
	return unwinder_call_passes_little(probes->unwinder, return_address_of(probes, ask)) ||
	       fail(error, ERROR_FAILED,
		    "a call of %s may have over %d KiB of arguments on the stack, which a jump probe does not "
		    "copy%s",
		    probe_by_id(probes, ask->probe)->symbol, RECORDER_MAX_COPY_BYTES >> 10,
		    probes->engine->remedy);
}

static bool answer_probe(struct probes *probes, const struct recorder_slot *slot,
			 const struct recorder_ask *ask, GError **error)
{
	const struct probe_spec *spec = probe_by_id(probes, ask->probe)->spec;
	const struct probes_client *client = &probes->setup.client;
	if (spec == &seccomp_prctl_spec)
		return check_new_filter(probes->target, ask->args[1], ask->args[2], error);
	if (spec == &seccomp_syscall_spec)
		return check_new_filter(probes->target, (uint32_t)ask->args[1] + SECCOMP_MODE_STRICT,
					ask->args[3], error);
	struct waiting_call call = { .spec = spec,
				     .tid = target_outer_tid(probes->target, slot->tid),
				     .returned = ask->question != QUESTION_ENTRY,
				     .on_watched_stack = slot->answer.trips,
				     .result = ask->result,
				     .return_address = return_address_of(probes, ask),
				     .caller_sp = ask->sp,
				     .kept = ask->kept };
	memcpy(call.args, ask->args, sizeof call.args);
	bool ok = true;
	if (spec == &mlockall_spec) {
		ok = !would_spoil_locking(probes) || (catch_in_recorder(probes, call.tid, ask, error) &&
						      fail(error, ERROR_FAILED,
							   "the program locks its memory, and its limit for "
							   "that leaves no room for jump probes; raise "
							   "`ulimit -l`, or use --probes=break"));
	} else if (spec->execs) {
		exec_clear_unused_args(&call);
		call.tid = target_outer_tid(probes->target, ask->tid);
		if (target_has_thread(probes->target, call.tid))
			client->before_exec(client->data, &call);
	} else if (ask->question == QUESTION_TRIPWIRE) {
		ok = !client->trips(client->data, &call) || catch_in_recorder(probes, call.tid, ask, error);
	} else {
		probes->loader_calls += spec == &loader_spec;
		// A copied stack must be walked before any of its code is unloaded.
		if (spec == &loader_spec)
			client->catch_up(client->data);
		else
			client->look(client->data, &call);
		ok = (spec != &loader_spec && !probes->has_additions) || probes_follow_loader(probes, error);
	}
	if (ok && !probes->caught)
		target_resume(probes->target);
	return ok;
}

/** The end of the stack that the thread was born with, if @walked lies in that; else 0. */
static remote_addr own_stack_end(struct probes *probes, struct remote_range walked, remote_addr thread_pointer)
{
	const struct maps *list = space_maps(probes->space);
	remote_addr first_stack_end = 0;
	for (size_t i = list->count; i-- > 0 && !first_stack_end;)
		if (strcmp(list->rows[i].path, "[stack]") == 0)
			first_stack_end = list->rows[i].range.end;
	if (!probes->first_sp)
		probes->first_sp = proc_first_sp(target_tid(probes->target));
	// A stack that pthread_create() has made lies just below the thread's control block.
	const remote_addr ends[] = { MIN(first_stack_end, probes->first_sp + ENTRY_SLACK_BYTES),
				     first_stack_end, thread_pointer };
	for (size_t i = 0; i < G_N_ELEMENTS(ends); i++)
		if (ends[i] >= walked.end && ends[i] - walked.end < MAX_STACK_CAP_BYTES &&
		    target_can_read(probes->target, (struct remote_range){ walked.start, ends[i] }))
			return ends[i];
	return 0;
}

/** @end is 0 if it is not known. */
static uint32_t bytes_of_frame(const struct target *target, remote_addr sp, remote_addr end)
{
	uint8_t bytes[RECORDER_MAX_COPY_BYTES + sizeof sp];
	return (uint32_t)target_read_some(target, sp, bytes, MIN(end - sp, sizeof bytes));
}

/** Returns the end of the first frame, or 0. */
static remote_addr answer_stack(struct probes *probes, struct recorder_slot *slot,
				const struct recorder_ask *ask)
{
	struct recorder_answer *answer = &slot->answer;
	const struct unwind_start start = { .caller_sp = ask->sp,
					    .kept = ask->kept,
					    .inner = probe_by_id(probes, ask->probe)->spec->inner };
	const struct unwound_stack *stack = unwinder_walk(probes->unwinder, &start);
	answer->nested = stack->nested;
	answer->trips = stack->watched;
	answer->count = stack->count;
	memcpy(answer->locations, stack->locations, stack->count * sizeof *stack->locations);
	answer->own_stack = (struct remote_range){};
	unwinder_learn_ahead(probes->unwinder);
	if (range_contains(slot->own.stack, ask->sp))
		return stack->first_frame_end;
	struct remote_range walked = { align_down(ask->sp - 8, ARCH_PAGE_BYTES), stack->top };
	remote_addr end = own_stack_end(probes, walked, ask->thread_pointer);
	if (end)
		answer->own_stack = (struct remote_range){ walked.start, end };
	else if (walked.end - walked.start < (uint64_t)ARCH_PAGE_BYTES << STACK_PAGE_COUNT_BITS &&
		 target_can_read(probes->target, walked))
		channel_allow_stack(probes->channel, walked);
	return stack->first_frame_end;
}

static bool answer(struct probes *probes, struct recorder_slot *slot, GError **error)
{
	uint32_t number = slot->asked;
	const struct recorder_ask ask = slot->ask;
	if (ask.probe >= probes->table->len)
		return true;
	if (ask.question == QUESTION_STACK)
		answer_stack(probes, slot, &ask);
	else if (ask.question == QUESTION_FRAME)
		slot->answer.frame_bytes =
			bytes_of_frame(probes->target, ask.sp, answer_stack(probes, slot, &ask));
	else if (ask.question == QUESTION_TOO_LARGE ? !check_arguments(probes, &ask, error)
						    : !answer_probe(probes, slot, &ask, error))
		return false;
	slot->answer.trips &= ask.question != QUESTION_TRIPWIRE;
	slot->answered = number;
	channel_beat(probes->channel);
	channel_signal(slot);
	return true;
}

static bool add_slots(struct probes *probes, GError **error)
{
	struct recorder_shared *shared = channel_shared(probes->channel);
	shared->wants_slots = 0;
	if (stream_has_retired_slots(probes->stream))
		return true;
	for (uint32_t index = channel_slot_count(probes->channel); index-- > 0;)
		if (shared->seats[index].key == KEY_FREE)
			return true;
	g_autoptr(GError) failure = NULL;
	struct injection *injection = NULL;
	if (target_stop(probes->target, &failure))
		injection = injection_begin(probes->target, space_scratch(probes->space), &failure);
	if (injection) {
		bool ok = channel_grow(probes->channel, probes->target, injection, probes->changes, &failure);
		injection_end(injection, ok ? &failure : NULL);
	}
	target_resume(probes->target);
	// The threads that wait will ask again.
	if (!failure || error_is(failure, ERROR_TARGET_BUSY))
		return true;
	g_propagate_prefixed_error(error, g_steal_pointer(&failure), "making room for more threads: ");
	return false;
}

bool questions_answer(struct probes *probes, GError **error)
{
	if (!probes->channel)
		return true;
	struct recorder_shared *shared = channel_shared(probes->channel);
	channel_beat(probes->channel);
	uint32_t count = channel_slot_count(probes->channel);
	for (uint32_t first = 0; first < count; first += 64) {
		_Atomic uint64_t *word = &shared->asking[first / 64];
		for (uint64_t bits = *word ? atomic_exchange(word, 0) : 0; bits; bits &= bits - 1) {
			uint32_t index = first + (uint32_t)__builtin_ctzll(bits);
			if (index < count && !probes->caught &&
			    !answer(probes, channel_slot(probes->channel, index).slot, error))
				return false;
		}
	}
	return !shared->wants_slots || probes->caught || add_slots(probes, error);
}
