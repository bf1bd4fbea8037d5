/*
 * Break probes: a breakpoint on each entry, whose instruction runs from a copy so that it is never lifted. A
 * call's return address is replaced with that of another breakpoint; where an exception may have to pass, a
 * debug register watches it instead.
 */
#include "probes/breaks.h"

#include "target/stack_scan.h"

#include <errno.h>
#include <string.h>

/** An event with its own storage. */
struct record {
	struct raw_event event;
	uint16_t id;
	bool on_watched_stack;
	uint64_t words[ARCH_MAX_ARGS + 2];
	uint32_t frames[];
};

struct tracked_thread {
	uint16_t lane;
	GArray *open_calls;
	GPtrArray *records; /* one for each open call */
	size_t watch_count;
	remote_addr watched[ARCH_WATCHED_RETURNS];
};

static void tracked_thread_free(void *data)
{
	struct tracked_thread *thread = data;
	g_array_unref(thread->open_calls);
	g_ptr_array_unref(thread->records);
	g_free(thread);
}

static struct record *record_new(enum event_kind kind, uint16_t lane, uint32_t frame_count)
{
	struct record *record = g_malloc0(sizeof *record + frame_count * sizeof *record->frames);
	record->event = (struct raw_event){ .args = record->words,
					    .frames = record->frames,
					    .lane = lane,
					    .fresh = (uint16_t)frame_count,
					    .kind = kind };
	return record;
}

static struct tracked_thread *track(struct breaks *breaks, pid_t tid)
{
	struct tracked_thread *thread = g_hash_table_lookup(breaks->threads, GINT_TO_POINTER(tid));
	if (thread)
		return thread;
	if (breaks->free_lanes->len == 0 && breaks->lane_count == MAX_LANES) {
		if (!breaks->failure)
			g_set_error(&breaks->failure, MEMSPY_ERROR, ERROR_FAILED,
				    "more than %d threads are allocating", MAX_LANES);
		return NULL;
	}
	thread = g_new0(struct tracked_thread, 1);
	if (breaks->free_lanes->len) {
		thread->lane = g_array_index(breaks->free_lanes, uint16_t, 0);
		g_array_remove_index_fast(breaks->free_lanes, 0);
	} else {
		thread->lane = (uint16_t)breaks->lane_count++;
	}
	thread->open_calls = g_array_new(FALSE, FALSE, sizeof(struct open_call));
	thread->records = g_ptr_array_new_with_free_func(g_free);
	g_hash_table_insert(breaks->threads, GINT_TO_POINTER(tid), thread);
	struct record *record = record_new(EVENT_LANE_OPENS, thread->lane, 0);
	record->words[0] = (uint64_t)tid;
	g_queue_push_tail(&breaks->waiting, record);
	return thread;
}

static struct open_call *open_call_at(const struct tracked_thread *thread, guint index)
{
	return &g_array_index(thread->open_calls, struct open_call, index);
}

static struct record *close_call(struct tracked_thread *thread, guint index)
{
	g_array_remove_index(thread->open_calls, index);
	return g_ptr_array_steal_index(thread->records, index);
}

/** Its return address is left on the stack, for an exception to pass. */
static bool is_watched(const struct open_call *call)
{
	return call->on_stack == call->return_address;
}

static void update_watches(struct breaks *breaks, struct tracked_thread *thread, pid_t tid)
{
	remote_addr wanted[ARCH_WATCHED_RETURNS] = {};
	size_t count = 0;
	for (guint i = thread->open_calls->len; i-- > 0 && count < ARCH_WATCHED_RETURNS;)
		if (is_watched(open_call_at(thread, i)))
			wanted[count++] = open_call_at(thread, i)->return_address;
	if (count == thread->watch_count && memcmp(wanted, thread->watched, sizeof wanted) == 0)
		return;
	thread->watch_count = count;
	memcpy(thread->watched, wanted, sizeof wanted);
	if (!arch_watch_code(tid, wanted, count) && errno != ESRCH && !breaks->failure)
		fail_with_errno(&breaks->failure,
				"break probes on functions that may throw need a debug register of thread %d",
				tid);
}

/**
 * Drops the calls that an exception or a longjmp has left, or that have ended in a jump to @next, a call of the
 * probe
 * @id. Returns whether one of the latter stays, because it shows the calls inside it.
 */
static bool drop_dead_calls(const struct probes *probes, struct tracked_thread *thread,
			    const struct open_call *next, int id)
{
	bool continued = false;
	for (guint i = thread->open_calls->len; i-- > 0;) {
		const struct open_call *call = open_call_at(thread, i);
		remote_addr now = 0;
		if (call->caller_sp == next->caller_sp && call->on_stack == next->return_address &&
		    call->enclosure.nesting == NESTING_SHOWS &&
		    ((const struct record *)thread->records->pdata[i])->id != id)
			continued = true;
		else if (call->caller_sp == next->caller_sp ||
			 (is_watched(call) &&
			  (!target_read(probes->target, call->caller_sp - sizeof now, &now, sizeof now, NULL) ||
			   now != call->on_stack)))
			g_free(close_call(thread, i));
	}
	return continued;
}

static void queue_entry(struct breaks *breaks, const struct tracked_thread *thread,
			const struct probe_spec *spec, const uint64_t *args)
{
	if (!spec->at_entry)
		return;
	struct record *record = record_new(EVENT_ENTRY, thread->lane, 0);
	record->event.spec = spec;
	memcpy(record->words, args, spec->arg_count * sizeof *args);
	g_queue_push_tail(&breaks->waiting, record);
}

static void open_call(struct probes *probes, pid_t tid, const struct arch_regs *regs, uint16_t id,
		      const uint64_t *args, bool reports_entry)
{
	struct breaks *breaks = probes->breaks;
	const struct probe_spec *spec = probe_by_id(probes, id)->spec;
	struct tracked_thread *thread = track(breaks, tid);
	remote_addr slot = arch_return_address_at(regs);
	struct open_call call = { .caller_sp = slot + sizeof slot };
	// With our own return address there, this is the tail call of a function whose call is open already.
	if (!thread || !target_read(probes->target, slot, &call.return_address, sizeof slot, NULL) ||
	    call.return_address == breaks->return_trap)
		return;
	bool continues = drop_dead_calls(probes, thread, &call, id);
	const struct unwind_start start = { .caller_sp = call.caller_sp,
					    .return_address = call.return_address,
					    .kept = arch_kept_of(regs),
					    .open_calls = open_call_at(thread, 0),
					    .open_call_count = thread->open_calls->len,
					    .inner = spec->inner };
	const struct unwound_stack *stack = unwinder_walk(probes->unwinder, &start);
	call.enclosure = (struct enclosure){ probe_by_id(probes, id)->marker, spec->nesting,
					     spec->may_throw && !spec->inner
						     ? space_module_at(probes->space, arch_pc(regs))
						     : NULL };
	call.on_stack = spec->may_throw || continues ? call.return_address : breaks->return_trap;
	if (!stack->nested &&
	    (is_watched(&call) || target_write(probes->target, slot, &call.on_stack, sizeof slot, NULL))) {
		if (reports_entry)
			queue_entry(breaks, thread, spec, args);
		struct record *record = record_new(EVENT_RETURN, thread->lane, stack->count);
		record->event.spec = spec;
		record->id = id;
		record->on_watched_stack = stack->watched;
		memcpy(record->words, args, spec->arg_count * sizeof *args);
		memcpy(record->frames, stack->locations, stack->count * sizeof *stack->locations);
		g_array_append_val(thread->open_calls, call);
		g_ptr_array_add(thread->records, record);
	}
	update_watches(breaks, thread, tid);
}

static void show_entry(struct probes *probes, pid_t tid, const struct arch_regs *regs,
		       const struct probe_spec *spec, const uint64_t *args)
{
	remote_addr slot = arch_return_address_at(regs);
	struct waiting_call call = {
		.spec = spec, .tid = tid, .caller_sp = slot + sizeof slot, .kept = arch_kept_of(regs)
	};
	memcpy(call.args, args, sizeof call.args);
	if (!target_read(probes->target, slot, &call.return_address, sizeof slot, NULL) ||
	    call.return_address == probes->breaks->return_trap)
		return;
	if (spec->execs && target_has_thread(probes->target, tid)) {
		exec_clear_unused_args(&call);
		probes->breaks->exec = call;
	} else if (!spec->execs &&
		   (spec->waits == WAIT_ALWAYS || range_contains(probes->watched, call.return_address))) {
		probes->setup.client.look(probes->setup.client.data, &call);
	}
}

static enum trap_verdict at_entry(struct probes *probes, pid_t tid, struct arch_regs *regs,
				  const struct breakpoint *breakpoint)
{
	struct breaks *breaks = probes->breaks;
	const struct breakpoint hit = *breakpoint;
	const struct probe_spec *spec = probe_by_id(probes, hit.id)->spec;
	uint64_t args[ARCH_MAX_ARGS] = {};
	arch_register_args(regs, args);
	if (spec->arg_count > ARCH_REGISTER_ARGS)
		target_read(probes->target, arch_first_stack_arg(regs), &args[ARCH_REGISTER_ARGS], sizeof *args,
			    NULL);
	bool reports_entry = recorder_call_matters(spec->needed_arg, spec->unless_arg, args);
	if (reports_entry && spec->waits && spec != &loader_spec)
		show_entry(probes, tid, regs, spec, args);
	if (spec->at_return) {
		open_call(probes, tid, regs, hit.id, args, reports_entry);
	} else if (reports_entry && spec->at_entry) {
		const struct tracked_thread *thread = track(breaks, tid);
		if (thread)
			queue_entry(breaks, thread, spec, args);
	}
	arch_set_pc(regs, hit.displaced);
	breaks->loader_ran |= spec == &loader_spec || probes->has_additions;
	return breaks->loader_ran || breaks->exec.tid == tid ? TRAP_HOLD : TRAP_HANDLED;
}

/** A coroutine can return on another thread than the one on which it made the call. */
static struct tracked_thread *find_call(const struct breaks *breaks, pid_t tid, remote_addr caller_sp,
					remote_addr on_stack, guint *index)
{
	GHashTableIter others;
	g_hash_table_iter_init(&others, breaks->threads);
	struct tracked_thread *thread = g_hash_table_lookup(breaks->threads, GINT_TO_POINTER(tid));
	do {
		for (*index = thread ? thread->open_calls->len : 0; (*index)-- > 0;)
			if (open_call_at(thread, *index)->caller_sp == caller_sp &&
			    open_call_at(thread, *index)->on_stack == on_stack)
				return thread;
	} while (g_hash_table_iter_next(&others, NULL, (void **)&thread));
	return NULL;
}

static bool at_return(struct probes *probes, pid_t tid, struct arch_regs *regs, remote_addr on_stack)
{
	struct breaks *breaks = probes->breaks;
	guint index = 0;
	struct tracked_thread *thread = find_call(breaks, tid, arch_sp(regs), on_stack, &index);
	if (!thread)
		return false;
	arch_set_pc(regs, open_call_at(thread, index)->return_address);
	struct record *record = close_call(thread, index);
	const struct probe_spec *spec = record->event.spec;
	uint64_t *result = &record->words[spec->arg_count];
	result[0] = arch_function_result(regs);
	if (spec->pointee_arg != NO_ARG && (uint32_t)result[0] == 0)
		target_read(probes->target, record->words[spec->pointee_arg - ARG0], &result[1], sizeof *result,
			    NULL);
	struct probe *probe = probe_by_id(probes, record->id);
	probe->returns++;
	struct waiting_call call = { .spec = spec,
				     .tid = tid,
				     .returned = true,
				     .on_watched_stack = record->on_watched_stack,
				     .result = result[0],
				     .caller_sp = arch_sp(regs),
				     .return_address = arch_pc(regs) };
	memcpy(call.args, record->words, sizeof call.args);
	const struct probes_client *client = &probes->setup.client;
	if (spec->waits_at_return && recorder_call_matters(spec->needed_arg, spec->unless_arg, call.args))
		client->look(client->data, &call);
	g_queue_push_tail(&breaks->waiting, record);
	if (probes->setup.tripwire.is_set && !probes->caught && !breaks->leaving &&
	    client->trips(client->data, &call))
		catch_at_return(probes, tid, regs, probe, breaks->failure ? NULL : &breaks->failure);
	return true;
}

enum trap_verdict breaks_trap(struct probes *probes, pid_t tid, struct arch_regs *regs, bool watched)
{
	struct breaks *breaks = probes->breaks;
	if (watched) {
		struct tracked_thread *thread = g_hash_table_lookup(breaks->threads, GINT_TO_POINTER(tid));
		if (!thread)
			return TRAP_NOT_OURS;
		bool any = false;
		while (probes->caught != tid && at_return(probes, tid, regs, arch_pc(regs)))
			any = true;
		if (!any)
			drop_dead_calls(probes, thread, &(struct open_call){}, -1);
		update_watches(breaks, thread, tid);
		return probes->caught == tid ? TRAP_HOLD : TRAP_HANDLED;
	}
	remote_addr address = arch_pc(regs) - ARCH_TRAP_BYTES;
	if (address == breaks->return_trap)
		return !at_return(probes, tid, regs, address) ? TRAP_NOT_OURS
		       : probes->caught == tid                ? TRAP_HOLD
							      : TRAP_HANDLED;
	const struct breakpoint *breakpoint =
		g_hash_table_lookup(breaks->breakpoints, GSIZE_TO_POINTER(address));
	if (!breakpoint)
		return TRAP_NOT_OURS;
	arch_set_pc(regs, address);
	return at_entry(probes, tid, regs, breakpoint);
}

bool breaks_start(struct probes *probes, GError **error)
{
	remote_addr scratch = space_scratch(probes->space);
	if (!scratch)
		return fail(error, ERROR_FAILED, "no module of process %d has room for a breakpoint",
			    target_pid(probes->target));
	if (!target_expect_traps(probes->target, scratch, error))
		return false;
	struct breaks *breaks = probes->breaks = g_new0(struct breaks, 1);
	breaks->breakpoints = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	breaks->threads = g_hash_table_new_full(NULL, NULL, NULL, tracked_thread_free);
	breaks->free_lanes = g_array_new(FALSE, FALSE, sizeof(uint16_t));
	breaks->lent = g_ptr_array_new_with_free_func(g_free);
	breaks->return_trap = scratch + ARCH_INJECTOR_BYTES;
	struct arch_patch trap = arch_trap(breaks->return_trap);
	return changes_patch(probes->changes, probes->target, CHANGE_PASSAGE, &trap, error);
}

static bool breaks_serve(struct probes *probes, GError **error)
{
	struct breaks *breaks = probes->breaks;
	struct target *target = probes->target;
	if (breaks && target_has_closed_itself(target))
		return fail(error, ERROR_FAILED,
			    "process %d has dropped privileges or is no longer dumpable, so breakpoints could "
			    "not be taken out of "
			    "its children; give memspy CAP_SYS_PTRACE, or use jump probes",
			    target_pid(target));
	if (!breaks || (!breaks->loader_ran && !breaks->exec.tid && !breaks->failure &&
			!target_trap_action_is_lost(target)))
		return true;
	// Each stop of all threads can bring in more of each.
	while (!breaks->failure &&
	       (breaks->loader_ran || breaks->exec.tid || target_trap_action_is_lost(target))) {
		if (breaks->loader_ran) {
			breaks->loader_ran = false;
			probes->loader_calls++;
			probes_follow_loader(probes, &breaks->failure);
		} else if (breaks->exec.tid) {
			const struct waiting_call call = breaks->exec;
			breaks->exec.tid = 0;
			probes->setup.client.before_exec(probes->setup.client.data, &call);
		} else if (target_stop(target, &breaks->failure)) {
			target_restore_trap_action(target, space_scratch(probes->space), &breaks->failure);
		}
	}
	if (breaks->failure && !error_is(breaks->failure, ERROR_TARGET_BUSY)) {
		g_propagate_error(error, g_steal_pointer(&breaks->failure));
		return false;
	}
	g_clear_error(&breaks->failure);
	target_resume(target);
	return true;
}

static size_t breaks_read(struct probes *probes, bool, struct raw_event *events)
{
	struct breaks *breaks = probes->breaks;
	if (!breaks)
		return 0;
	g_ptr_array_set_size(breaks->lent, 0);
	for (struct record *record;
	     breaks->lent->len < EVENT_BATCH && (record = g_queue_pop_head(&breaks->waiting));) {
		events[breaks->lent->len] = record->event;
		g_ptr_array_add(breaks->lent, record);
	}
	return breaks->lent->len;
}

static void breaks_thread_ends(struct probes *probes, pid_t tid, remote_addr)
{
	struct breaks *breaks = probes->breaks;
	const struct tracked_thread *thread =
		breaks ? g_hash_table_lookup(breaks->threads, GINT_TO_POINTER(tid)) : NULL;
	if (!thread)
		return;
	struct record *record = record_new(EVENT_LANE_CLOSES, thread->lane, 0);
	proc_thread_name(tid, (char *)record->words);
	g_queue_push_tail(&breaks->waiting, record);
	g_array_append_val(breaks->free_lanes, thread->lane);
	g_hash_table_remove(breaks->threads, GINT_TO_POINTER(tid));
}

static gboolean is_in_range(void *address, void *, void *range)
{
	return range_contains(*(const struct remote_range *)range, GPOINTER_TO_SIZE(address));
}

static void breaks_code_changed(struct probes *probes, struct remote_range range)
{
	if (probes->breaks)
		g_hash_table_foreach_remove(probes->breaks->breakpoints, is_in_range, &range);
}

void breaks_note_returns(const struct probes *probes, pid_t tid, struct changes *noted)
{
	GHashTableIter iter;
	g_hash_table_iter_init(&iter, probes->breaks->threads);
	void *owner = NULL;
	for (struct tracked_thread *thread; g_hash_table_iter_next(&iter, &owner, (void **)&thread);) {
		for (guint i = 0; (!tid || GPOINTER_TO_INT(owner) == tid) && i < thread->open_calls->len; i++) {
			const struct open_call *call = open_call_at(thread, i);
			if (!is_watched(call))
				changes_note_word(noted, call->caller_sp - sizeof(remote_addr),
						  call->return_address, call->on_stack);
		}
	}
}

/** A signal can strike between a function's return and the breakpoint that it returns to. */
static bool restore_signal_frame(void *data, remote_addr address, const uint64_t *word, GError **error)
{
	const struct probes *probes = data;
	guint index = 0;
	const struct tracked_thread *thread = NULL;
	if (*word == probes->breaks->return_trap)
		thread = find_call(probes->breaks, 0, word[ARCH_SIGNAL_SP_FROM_PC], *word, &index);
	return !thread || target_write(probes->target, address, &open_call_at(thread, index)->return_address,
				       sizeof *word, error);
}

static bool breaks_withdraw(struct probes *probes, GError **error)
{
	struct breaks *breaks = probes->breaks;
	g_autoptr(GArray) places = target_thread_places(probes->target, error);
	if (!places)
		return false;
	for (guint i = 0; breaks && i < places->len; i++) {
		pid_t tid = g_array_index(places, struct thread_place, i).tid;
		struct arch_regs regs = g_array_index(places, struct thread_place, i).regs;
		breaks->leaving = true;
		if (!stack_scan(probes->target, &regs, (struct remote_range){}, restore_signal_frame, probes,
				error))
			return false;
		if (tid && arch_pc(&regs) == breaks->return_trap &&
		    at_return(probes, tid, &regs, breaks->return_trap) && !thread_set_regs(tid, &regs, error))
			return false;
		const struct tracked_thread *thread =
			g_hash_table_lookup(breaks->threads, GINT_TO_POINTER(tid));
		if (thread && thread->watch_count && !arch_watch_code(tid, NULL, 0))
			return fail_with_errno(error, "cannot clear the debug registers of thread %d", tid);
	}
	if (breaks)
		breaks_note_returns(probes, 0, probes->changes);
	return target_restore_trap_action(probes->target, space_scratch(probes->space), error);
}

static void breaks_free(struct probes *probes)
{
	struct breaks *breaks = probes->breaks;
	if (!breaks)
		return;
	g_hash_table_destroy(breaks->breakpoints);
	g_hash_table_destroy(breaks->threads);
	g_array_unref(breaks->free_lanes);
	g_queue_clear_full(&breaks->waiting, g_free);
	g_ptr_array_unref(breaks->lent);
	g_clear_error(&breaks->failure);
	g_free(breaks);
}

const struct engine break_engine = {
	.name = "break",
	.remedy = "",
	.plan = breaks_plan,
	.place = breaks_place,
	.serve = breaks_serve,
	.read = breaks_read,
	.thread_ends = breaks_thread_ends,
	.code_changed = breaks_code_changed,
	.withdraw = breaks_withdraw,
	.free = breaks_free,
};
