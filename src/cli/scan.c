/* A scan for leaks: stopping the process, gathering what its threads hold, and wording the result. */
#include "cli/session.h"
#include "cli/suppressions.h"

#include <sys/syscall.h>

enum { STOP_TRIES = 20, RETRY_NAP_US = 500, BREAK_GAP_US = 500 };

struct scan {
	struct session *session;
	enum scan_moment moment;
	unsigned number;
	struct census *census;
	struct leak_scan *reading;
	GError *failure;
	int64_t pause_us, next_break_us;
};

static void thread_roots_clear(void *thread)
{
	g_array_unref(((struct thread_roots *)thread)->words);
}

GArray *scan_new_thread_list(void)
{
	GArray *threads = g_array_new(FALSE, FALSE, sizeof(struct thread_roots));
	g_array_set_clear_func(threads, thread_roots_clear);
	return threads;
}

static void add_thread(const struct session *session, GArray *threads, pid_t tid, const struct arch_regs *regs,
		       const struct waiting_call *exec)
{
	struct thread_roots thread = { (uint32_t)tid, arch_red_zone(regs), arch_thread_pointer_of(regs),
				       g_array_new(FALSE, FALSE, sizeof(uint64_t)) };
	uint64_t caller[ARCH_DWARF_REGS];
	// The frames of exit() lie over those of the program's last calls, and leave stale pointers showing.
	if (arch_syscall_of(regs).number == SYS_exit_group &&
	    probes_caller_of_exit(session->probes, regs, caller)) {
		thread.sp = caller[ARCH_DWARF_SP];
		for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
			g_array_append_val(thread.words, caller[arch_kept_regs[i]]);
	} else if (exec && exec->tid == tid) {
		thread.sp = exec->caller_sp;
		g_array_append_vals(thread.words, &exec->kept, ARCH_KEPT_REGS);
		g_array_append_vals(thread.words, exec->args, exec->spec->arg_count);
	} else {
		arch_all_registers(tid, regs, thread.words);
	}
	g_array_append_val(threads, thread);
}

void scan_note_ending(struct session *session, pid_t tid, const struct arch_regs *regs)
{
	if (!session->workshop->options->leaks)
		return;
	if (regs)
		add_thread(session, session->ended_threads, tid, regs, NULL);
	else
		g_array_append_vals(
			session->ended_threads,
			&(struct thread_roots){ .tid = (uint32_t)tid,
						.words = g_array_new(FALSE, FALSE, sizeof(uint64_t)) },
			1);
}

static bool check_no_exec(const GArray *places, GError **error)
{
	for (guint i = 0; i < places->len; i++)
		if (g_array_index(places, struct thread_place, i).is_in_exec)
			return fail(error, ERROR_TARGET_BUSY, "a thread is in the middle of an exec");
	return true;
}

/** A thread that was blocked in the kernel may have woken since, and be on its way to the stop. */
static GArray *await_places(struct target *target, GError **error)
{
	for (int tries = STOP_TRIES; target_stop(target, error); tries--) {
		g_autoptr(GError) failure = NULL;
		g_autoptr(GArray) places = target_thread_places(target, &failure);
		if (places && check_no_exec(places, &failure))
			return g_steal_pointer(&places);
		if (tries == 0 || !error_is(failure, ERROR_TARGET_BUSY)) {
			g_propagate_error(error, g_steal_pointer(&failure));
			break;
		}
	}
	return NULL;
}

/** What the main loop would do for the threads that wait. False once that loop has more to see to. */
static bool serve(struct session *session)
{
	targets_poll();
	return target_state(session->target) == TARGET_ALIVE && !session->trouble &&
	       probes_serve(session->probes, &session->trouble);
}

/** A block that realloc() is moving is in neither place, so another moment is better, unless an @exec would go
 * ahead meanwhile. */
static GArray *stop_threads(struct session *session, const struct waiting_call *exec, GError **error)
{
	for (int tries = exec ? 0 : STOP_TRIES;; tries--) {
		g_autoptr(GArray) places = await_places(session->target, error);
		if (!places)
			return NULL;
		session_drain(session, true);
		if (tries == 0 || !heap_is_moving_a_block(session->heap)) {
			GArray *threads = scan_new_thread_list();
			for (guint i = 0; i < places->len; i++)
				add_thread(session, threads, g_array_index(places, struct thread_place, i).tid,
					   &g_array_index(places, struct thread_place, i).regs, exec);
			return threads;
		}
		target_resume(session->target);
		g_usleep(RETRY_NAP_US);
		if (!serve(session)) {
			g_set_error_literal(error, MEMSPY_ERROR, ERROR_FAILED,
					    session->trouble ? session->trouble->message
							     : "the process has ended or called exec");
			return NULL;
		}
	}
}

/** The process runs again, and would wait for its rings, signals and forks until the verdict. It gets up to
 * half of the time. */
static bool keep_up(void *data)
{
	struct scan *scan = data;
	struct session *session = scan->session;
	int64_t began_us = g_get_monotonic_time();
	if (began_us >= scan->next_break_us) {
		serve(session);
		session_drain(session, false);
		int64_t ended_us = g_get_monotonic_time();
		scan->next_break_us = ended_us + MAX(ended_us - began_us, BREAK_GAP_US);
	}
	// An exit or an exec has a scan of its own.
	return session->scans == scan->number;
}

static bool is_suppressed(void *data, uint32_t node)
{
	const struct session *session = ((const struct scan *)data)->session;
	const struct workshop *workshop = session->workshop;
	const struct stack_tree *stacks = heap_stacks(session->heap);
	for (; node != STACK_ROOT; node = stack_tree_node(stacks, node)->parent)
		if (suppressions_match(
			    workshop->options->suppressions, workshop->symbolizer,
			    catalog_location(workshop->catalog, stack_tree_node(stacks, node)->location)))
			return true;
	return false;
}

static json_t *path_facts(const struct session *session, const struct leak_path *path, GHashTable *names)
{
	struct space *space = probes_space(session->probes);
	char *root = g_hash_table_lookup(names, GSIZE_TO_POINTER(path->root));
	if (!root) {
		root = path->root_kind == ROOT_STACK ? g_strdup_printf("the stack of thread %lu", path->root)
		       : path->root_kind == ROOT_REGISTER
			       ? g_strdup_printf("a register of thread %lu", path->root)
		       : space_module_at(space, path->root)
			       ? facts_name_at(space, path->root)
			       : g_strdup_printf("thread-local or mapped memory at %#lx", path->root);
		if (path->root_kind == ROOT_MEMORY)
			g_hash_table_insert(names, GSIZE_TO_POINTER(path->root), root);
	}
	json_t *steps = json_array();
	for (uint32_t i = 0; i < path->step_count; i++)
		json_array_append_new(steps, path->steps[i] ? json_integer(path->steps[i] - 1) : json_null());
	json_t *facts = json_pack("{so sb so}", "root", json_text(root), "is_variable",
				  path->root_kind == ROOT_MEMORY && space_module_at(space, path->root),
				  "through", steps);
	if (path->root_kind != ROOT_MEMORY)
		g_free(root);
	return facts;
}

static json_t *verdict_facts(const struct session *session, const struct leak_verdict *verdict,
			     const struct census *census, int64_t pause_us)
{
	g_autoptr(GHashTable) names = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	json_t *paths = json_object();
	for (guint i = 0; i < verdict->paths->len; i++) {
		const struct leak_path *path = &g_array_index(verdict->paths, struct leak_path, i);
		g_autofree char *key = g_strdup_printf("%u", path->site - 1);
		json_object_set_new(paths, key, path_facts(session, path, names));
	}
	return json_pack(
		"{so so so so so so so so so sf sb so}", "elapsed_ms", json_count(census->taken_ms),
		"lost_blocks", json_count(verdict->lost_blocks), "lost_bytes", json_count(verdict->lost_bytes),
		"indirect_blocks", json_count(verdict->indirect_blocks), "indirect_bytes",
		json_count(verdict->indirect_bytes), "suppressed_blocks",
		json_count(verdict->suppressed_blocks), "suppressed_bytes",
		json_count(verdict->suppressed_bytes), "scanned_bytes", json_count(verdict->scanned_bytes),
		"unread_bytes", json_count(verdict->lost_blocks ? verdict->unread_bytes : 0), "pause_ms",
		(double)pause_us / 1000, "may_miss_some", census->unread_allocator && !census->knows_all_blocks,
		"paths", paths);
}

static bool check_model(const struct session *session, GError **error)
{
	if (session->workshop->options->sample_bytes)
		return fail(error, ERROR_FAILED, "it needs every block, and --sample records only some");
	if (session->lacks_allocator)
		return fail(error, ERROR_FAILED, "no allocator was found");
	return !facts_lost_events(session) ||
	       fail(error, ERROR_FAILED, "events were lost, so memspy does not know which blocks are live");
}

/** Adds to a @verdict those on the programs that the process has left behind. */
static void add_past(json_t *verdict, const json_t *past)
{
	static const char *const sums[] = { "lost_blocks",        "lost_bytes",        "indirect_blocks",
					    "indirect_bytes",     "suppressed_blocks", "suppressed_bytes",
					    "unscanned_programs", "unread_bytes" };
	for (size_t i = 0; i < G_N_ELEMENTS(sums); i++)
		json_object_set_new(verdict, sums[i],
				    json_count(facts_number(verdict, sums[i]) + facts_number(past, sums[i])));
	json_object_set_new(verdict, "lost_before_exec_bytes", json_count(facts_number(past, "lost_bytes")));
	if (json_is_true(facts_get(past, "may_miss_some")))
		json_object_set_new(verdict, "may_miss_some", json_true());
}

struct scan *scan_read(struct session *session, enum scan_moment moment, const struct waiting_call *exec)
{
	struct scan *scan = g_new(struct scan, 1);
	*scan = (struct scan){ .session = session, .moment = moment };
	g_autoptr(GArray) threads = NULL;
	inspection_cancel(session);
	g_clear_pointer(&session->leaks, json_decref);
	int64_t started_us = g_get_monotonic_time();
	if (check_model(session, &scan->failure))
		threads = moment == SCAN_ENDING ? g_array_ref(session->ended_threads)
						: stop_threads(session, exec, &scan->failure);
	if (threads) {
		scan->reading = leak_scan_new(scan->census = inspection_new_census(session), moment);
		leak_scan_read(scan->reading, session->heap, threads, &scan->failure);
	}
	scan->number = ++session->scans;
	scan->pause_us = g_get_monotonic_time() - MAX(started_us, target_pause_began_us(session->target));
	if (moment == SCAN_RUNNING)
		target_resume(session->target);
	return scan;
}

json_t *scan_judge(struct scan *scan)
{
	struct session *session = scan->session;
	bool is_waited_for = scan->moment == SCAN_RUNNING && target_state(session->target) == TARGET_ALIVE;
	const struct leak_client client = { session->workshop->options->suppressions->len ? is_suppressed
											  : NULL,
					    is_waited_for ? keep_up : NULL, scan };
	struct leak_verdict verdict = {};
	json_t *facts = NULL;
	bool is_overtaken = scan->moment == SCAN_RUNNING && session->leaks;
	if (!is_overtaken && scan->failure)
		facts = json_pack("{so}", "failure", json_text(scan->failure->message));
	else if (!is_overtaken)
		verdict = leak_scan_judge(scan->reading, session->heap, &client);
	g_clear_pointer(&scan->reading, leak_scan_free);
	if (verdict.paths) {
		facts = verdict_facts(session, &verdict, scan->census, scan->pause_us);
		add_past(facts, session->past_leaks);
		g_array_unref(verdict.paths);
	} else if (verdict.failure) {
		facts = json_pack("{ss}", "failure", verdict.failure);
	} else if (!facts && !session->leaks) {
		facts = json_pack("{ss}", "failure", "the process called exec meanwhile");
	}
	census_free(scan->census);
	session->screen.next_ms = 0;
	g_clear_error(&scan->failure);
	g_free(scan);
	return facts;
}

void scan_conclude(struct scan *scan)
{
	struct session *session = scan->session;
	json_t *facts = scan_judge(scan);
	if (facts) {
		json_decref(session->leaks);
		session->leaks = facts;
	}
}
