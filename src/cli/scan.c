/* A scan for leaks: stopping the process, gathering what its threads hold, and wording the result. */
#include "cli/session.h"
#include "cli/suppressions.h"

#include <sys/syscall.h>

enum { STOP_TRIES = 20, RETRY_NAP_US = 500 };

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
	if (session->workshop->options->leaks)
		add_thread(session, session->ended_threads, tid, regs, NULL);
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
		targets_poll();
		if (!probes_serve(session->probes, error))
			return NULL;
	}
}

struct judging {
	struct session *session;
	int64_t next_break_us;
};

/** The process runs again, and would wait for its rings until the verdict. It gets up to half of the time. */
static void keep_up(void *data)
{
	struct judging *judging = data;
	int64_t began_us = g_get_monotonic_time();
	if (began_us < judging->next_break_us)
		return;
	probes_answer_stacks(judging->session->probes);
	session_drain(judging->session, false);
	int64_t ended_us = g_get_monotonic_time();
	judging->next_break_us = ended_us + (ended_us - began_us);
}

static bool is_suppressed(void *data, uint32_t node)
{
	const struct session *session = ((const struct judging *)data)->session;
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
		"{so so so so so so so so sf sb so}", "elapsed_ms", json_count(census->taken_ms), "lost_blocks",
		json_count(verdict->lost_blocks), "lost_bytes", json_count(verdict->lost_bytes),
		"indirect_blocks", json_count(verdict->indirect_blocks), "indirect_bytes",
		json_count(verdict->indirect_bytes), "suppressed_blocks",
		json_count(verdict->suppressed_blocks), "suppressed_bytes",
		json_count(verdict->suppressed_bytes), "scanned_bytes", json_count(verdict->scanned_bytes),
		"pause_ms", (double)pause_us / 1000, "may_miss_some",
		census->unread_allocator && !census->knows_all_blocks, "paths", paths);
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
	static const char *const sums[] = { "lost_blocks",       "lost_bytes",        "indirect_blocks",
					    "indirect_bytes",    "suppressed_blocks", "suppressed_bytes",
					    "unscanned_programs" };
	for (size_t i = 0; i < G_N_ELEMENTS(sums); i++)
		json_object_set_new(verdict, sums[i],
				    json_count(facts_number(verdict, sums[i]) + facts_number(past, sums[i])));
	json_object_set_new(verdict, "lost_before_exec_bytes", json_count(facts_number(past, "lost_bytes")));
	if (json_is_true(facts_get(past, "may_miss_some")))
		json_object_set_new(verdict, "may_miss_some", json_true());
}

static json_t *scan_now(struct session *session, enum scan_moment moment, const struct waiting_call *exec)
{
	g_autoptr(GError) failure = NULL;
	g_autoptr(GArray) threads = NULL;
	inspection_cancel(session);
	g_clear_pointer(&session->leaks, json_decref);
	int64_t started_us = g_get_monotonic_time();
	if (check_model(session, &failure))
		threads = moment == SCAN_ENDING ? g_array_ref(session->ended_threads)
						: stop_threads(session, exec, &failure);
	struct census *census = NULL;
	struct leak_scan *scan = NULL;
	if (threads) {
		scan = leak_scan_new(census = inspection_new_census(session), moment);
		leak_scan_read(scan, session->heap, session->target, threads, &failure);
	}
	int64_t pause_us = g_get_monotonic_time() - started_us;
	if (moment == SCAN_RUNNING)
		target_resume(session->target);
	const struct leak_client client = { session->workshop->options->suppressions->len ? is_suppressed
											  : NULL,
					    moment == SCAN_RUNNING ? keep_up : NULL,
					    &(struct judging){ session, 0 } };
	struct leak_verdict verdict = {};
	if (scan && !failure)
		verdict = leak_scan_judge(scan, session->heap, &client);
	if (scan)
		leak_scan_free(scan);
	json_t *facts = verdict.paths
				? verdict_facts(session, &verdict, census, pause_us)
				: json_pack("{so}", "failure", json_text(failure ? failure->message : NULL));
	if (verdict.paths) {
		add_past(facts, session->past_leaks);
		g_array_unref(verdict.paths);
	}
	// A running process must not wait for this.
	if (census && moment == SCAN_ENDING)
		inspection_finish(session, census);
	else
		census_free(census);
	session->screen.next_ms = 0;
	return facts;
}

void scan_for_leaks(struct session *session, bool ending)
{
	session->leaks = scan_now(session, ending ? SCAN_ENDING : SCAN_RUNNING, NULL);
}

json_t *scan_at_exec(struct session *session, const struct waiting_call *call)
{
	return scan_now(session, SCAN_BEFORE_EXEC, call);
}
