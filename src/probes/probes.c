/* Keeps the probes in step with the target's modules, whichever kind they are. */
#include "probes/channel.h"
#include "probes/engine.h"
#include "probes/stream.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { STOP_TRIES = 8, BUSY_NAP_US = 20000, LEFTOVER_TRIES = 12, REMOVAL_TRIES = 40 };

static void placement_free(void *data)
{
	struct placement *placement = data;
	if (placement->probes)
		g_array_unref(placement->probes);
	g_array_unref(placement->borrowed_frames);
	g_free(placement);
}

static void probed_module_free(void *data)
{
	g_array_unref(((struct probed_module *)data)->ids);
	g_free(data);
}

static void on_module(void *data, const struct loaded_module *module, bool loaded)
{
	struct probes *probes = data;
	unwinder_forget(probes->unwinder, module->range);
	if (loaded) {
		struct placement *placement = g_new0(struct placement, 1);
		placement->module = module;
		placement->borrowed_frames = g_array_new(FALSE, FALSE, sizeof(struct arch_borrowed_frame));
		g_ptr_array_add(probes->placements, placement);
		return;
	}
	probes->engine->code_changed(probes, module->range);
	changes_forget(probes->changes, probes->target, module->range);
	for (guint i = 0; i < probes->placements->len; i++) {
		const struct placement *placement = probes->placements->pdata[i];
		if (placement->module != module)
			continue;
		if (placement->stubs.end)
			g_array_append_val(probes->orphans, placement->stubs);
		g_ptr_array_remove_index(probes->placements, i);
		break;
	}
}

static const struct survey *survey_of(void *probes, const struct loaded_module *module)
{
	return surveys_get(((struct probes *)probes)->surveys, module);
}

static void on_rule(void *data, remote_addr pc, union recorder_rule rule)
{
	const struct probes *probes = data;
	if (probes->channel)
		channel_set_rule(probes->channel, pc, rule);
}

static struct arch_code code_of(const struct placement *placement, struct remote_range function)
{
	return image_code_around(placement->module->image, function, ARCH_NEARBY_BYTES);
}

/** Whether the function of @request only jumps to another whose probe sees the same. */
static bool is_forwarder(const struct placement *placement, const struct probe_request *request)
{
	struct arch_code code = code_of(placement, request->function);
	remote_addr target = arch_jump_target(&code, request->function.start);
	const GArray *requests = placement->survey->requests;
	for (guint i = 0; target && i < requests->len; i++) {
		const struct probe_request *other = &g_array_index(requests, struct probe_request, i);
		if (other != request && other->function.start == target &&
		    other->spec->at_return == request->spec->at_return)
			return true;
	}
	return false;
}

static bool id_for(struct probes *probes, const struct probe_request *request, uint16_t *id, GError **error)
{
	void *known = NULL;
	if (!g_hash_table_lookup_extended(probes->ids, request, NULL, &known)) {
		if (probes->table->len == RECORDER_MAX_PROBES)
			return fail(error, ERROR_FAILED, "more than %d functions would have to be probed",
				    RECORDER_MAX_PROBES);
		known = GUINT_TO_POINTER(probes->table->len);
		struct probe probe = { request->spec, request->symbol, 0 };
		g_array_append_val(probes->table, probe);
		g_hash_table_insert(probes->ids, (void *)request, known);
	}
	*id = (uint16_t)GPOINTER_TO_UINT(known);
	return true;
}

static void list_allocator(struct probes *probes, const struct placement *placement)
{
	for (guint i = 0; i < probes->probed->len; i++)
		if (((const struct probed_module *)probes->probed->pdata[i])->survey == placement->survey)
			return;
	struct probed_module *probed = g_new(struct probed_module, 1);
	*probed = (struct probed_module){ placement->module->module->path, placement->survey,
					  g_array_new(FALSE, FALSE, sizeof(uint16_t)) };
	for (guint i = 0; i < placement->probes->len; i++) {
		uint16_t id = g_array_index(placement->probes, struct planned_probe, i).id;
		const struct probe_spec *spec = probe_by_id(probes, id)->spec;
		if (!spec->synchronous && !spec->optional)
			g_array_append_val(probed->ids, id);
	}
	g_ptr_array_add(probes->probed, probed);
}

static bool plan_module(struct probes *probes, struct placement *placement, GError **error)
{
	placement->survey = surveys_get(probes->surveys, placement->module);
	placement->probes = g_array_new(FALSE, FALSE, sizeof(struct planned_probe));
	g_autoptr(GArray) taken = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	const GArray *requests = placement->survey->requests;
	bool any_throws = false;
	for (guint i = 0; i < requests->len; i++) {
		const struct probe_request *request = &g_array_index(requests, struct probe_request, i);
		struct arch_code code = code_of(placement, request->function);
		struct planned_probe planned;
		const char *obstacle = probes->engine->plan(&code, request->function, taken, &planned.plan);
		// A static program has its allocator from the start; only a dynamic one depends on its loader's
		// probe.
		bool dispensable = request->spec->optional ||
				   (request->spec == &loader_spec && placement->survey->allocator &&
				    placement->module->is_program);
		if (obstacle && (dispensable || is_forwarder(placement, request)))
			continue;
		if (obstacle)
			return fail(error, ERROR_FAILED, "cannot put a %s probe on %s in %s: %s%s",
				    probes->engine->name, request->symbol, placement->module->module->path,
				    obstacle, probes->engine->remedy);
		if (!id_for(probes, request, &planned.id, error))
			return false;
		g_array_append_val(placement->probes, planned);
		any_throws |= request->spec->may_throw;
	}
	if (any_throws && probes->engine->prepare)
		probes->engine->prepare(placement, taken);
	if (placement->survey->allocator)
		list_allocator(probes, placement);
	return true;
}

/** Lists in @waiting, unless that is NULL, the placements that have probes still to be placed. */
static bool plan_modules(struct probes *probes, GPtrArray *waiting, GError **error)
{
	if (!space_refresh(probes->space, error))
		return false;
	for (guint i = 0; i < probes->placements->len; i++) {
		struct placement *placement = probes->placements->pdata[i];
		if (!placement->probes && !plan_module(probes, placement, error))
			return false;
		if (waiting && !placement->placed && placement->probes->len)
			g_ptr_array_add(waiting, placement);
	}
	return true;
}

struct probes *probes_new(struct target *target, struct surveys *surveys, enum probe_kind kind, GError **error)
{
	struct probes *probes = g_new(struct probes, 1);
	struct catalog *catalog = surveys_catalog(surveys);
	*probes = (struct probes){
		.target = target,
		.surveys = surveys,
		.engine = kind == PROBES_JUMP ? &jump_engine : &break_engine,
		.space = space_new(target, catalog, on_module, probes),
		.changes = changes_new(),
		.placements = g_ptr_array_new_with_free_func(placement_free),
		.table = g_array_new(FALSE, FALSE, sizeof(struct probe)),
		.ids = g_hash_table_new(NULL, NULL),
		.probed = g_ptr_array_new_with_free_func(probed_module_free),
		.orphans = g_array_new(FALSE, FALSE, sizeof(struct remote_range)),
	};
	probes->unwinder = unwinder_new(target, probes->space, catalog,
					&(struct unwinder_client){ survey_of, on_rule, probes });
	if (plan_modules(probes, NULL, error))
		return probes;
	probes_free(probes);
	return NULL;
}

void probes_free(struct probes *probes)
{
	if (!probes)
		return;
	probes->engine->free(probes);
	unwinder_free(probes->unwinder);
	space_free(probes->space);
	changes_free(probes->changes);
	g_ptr_array_unref(probes->placements);
	g_array_unref(probes->table);
	g_hash_table_destroy(probes->ids);
	g_ptr_array_unref(probes->probed);
	g_array_unref(probes->orphans);
	g_free(probes);
}

bool probes_relocate(const struct probes *probes, const struct placement *placement,
		     const struct planned_probe *planned, remote_addr to, GByteArray *out, GArray *moves,
		     GError **error)
{
	const struct loaded_module *module = placement->module;
	const char *symbol = probe_by_id(probes, planned->id)->symbol;
	struct arch_entry_plan plan = planned->plan;
	struct arch_code code = image_code(
		module->image, (struct remote_range){ plan.entry, plan.entry + plan.displaced_bytes });
	plan.entry = code.address += module->bias;
	g_autofree uint8_t *live = g_malloc(code.size_bytes);
	if (!target_read(probes->target, plan.entry, live, code.size_bytes, error))
		return false;
	if (memcmp(live, code.bytes, code.size_bytes) != 0)
		return fail(error, ERROR_FAILED,
			    "%s in %s has been patched by something else, such as a uprobe or a hook", symbol,
			    module->module->path);
	return arch_relocate(&code, &plan, to, out, moves) ||
	       fail(error, ERROR_FAILED, "the start of %s in %s cannot be moved to %#lx", symbol,
		    module->module->path, to);
}

/** No thread can be in the stubs of a module that has been unloaded. */
static bool unmap_orphans(struct probes *probes, struct injection *injection, GError **error)
{
	while (probes->orphans->len) {
		struct remote_range stubs = g_array_index(probes->orphans, struct remote_range, 0);
		g_array_remove_index_fast(probes->orphans, 0);
		changes_forget(probes->changes, probes->target, stubs);
		unwinder_forget(probes->unwinder, stubs);
		const struct arch_syscall call = { SYS_munmap, { stubs.start, stubs.end - stubs.start } };
		if (!injection_call(injection, "munmap", call, NULL, error))
			return false;
	}
	return true;
}

bool probes_map_stubs(struct probes *probes, struct injection *injection, struct placement *placement,
		      size_t size_bytes, GError **error)
{
	size_bytes = align_up(size_bytes, ARCH_PAGE_BYTES);
	if (!unmap_orphans(probes, injection, error) || !space_refresh(probes->space, error))
		return false;
	remote_addr start = space_gap_near(probes->space, placement->module, size_bytes);
	if (!start)
		return fail(error, ERROR_FAILED, "there is no free address near %s",
			    placement->module->module->path);
	// Never writable: memspy fills it as a debugger would, which write-xor-execute policies allow.
	const struct arch_syscall call = { SYS_mmap,
					   { start, size_bytes, PROT_READ | PROT_EXEC,
					     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
					     (uint64_t)-1 } };
	if (!injection_call(injection, "mmap", call, NULL, error)) {
		g_prefix_error(error, "cannot map code for the probes: ");
		return false;
	}
	placement->stubs = (struct remote_range){ start, start + size_bytes };
	unwinder_forget(probes->unwinder, placement->stubs);
	unwinder_add_own_code(probes->unwinder, placement->stubs);
	return changes_note_mapping(probes->changes, probes->target, CHANGE_CODE, placement->stubs, error);
}

/** Runs @step, again after a while if the target is busy. */
static bool with_target_stopped(struct probes *probes, bool (*step)(struct probes *, GError **), GError **error)
{
	for (int tries = STOP_TRIES;; tries--) {
		g_autoptr(GError) failure = NULL;
		if (target_stop(probes->target, &failure) && step(probes, &failure))
			return true;
		if (tries == 1 || !error_is(failure, ERROR_TARGET_BUSY)) {
			g_propagate_error(error, g_steal_pointer(&failure));
			return false;
		}
		target_resume(probes->target);
		if (probes->channel)
			channel_beat(probes->channel);
		g_usleep(BUSY_NAP_US);
		targets_poll();
	}
}

static bool clear_leftovers(struct probes *probes, GError **error)
{
	g_autoptr(changes) leftovers = changes_find_leftovers(probes->target, space_maps(probes->space));
	g_autoptr(GError) failure = NULL;
	if (changes_are_empty(leftovers) ||
	    changes_undo(leftovers, probes->target, space_scratch(probes->space), LEFTOVER_TRIES, &failure))
		return true;
	// With the entries restored, what a thread still needs is in nobody's way.
	if (error_is(failure, ERROR_TARGET_BUSY))
		return target_stop(probes->target, error);
	g_propagate_prefixed_error(error, g_steal_pointer(&failure), "removing what an earlier memspy left: ");
	return false;
}

static bool place_waiting(struct probes *probes, GError **error)
{
	if (!probes->placed_once && (!space_refresh(probes->space, error) || !clear_leftovers(probes, error)))
		return false;
	probes->placed_once = true;
	g_autoptr(GPtrArray) waiting = g_ptr_array_new();
	return plan_modules(probes, waiting, error) &&
	       (waiting->len == 0 || probes->engine->place(probes, waiting, error));
}

bool probes_place(struct probes *probes, GError **error)
{
	return with_target_stopped(probes, place_waiting, error);
}

bool probes_follow_loader(struct probes *probes, GError **error)
{
	g_autoptr(GPtrArray) waiting = g_ptr_array_new();
	return plan_modules(probes, waiting, error) && (waiting->len == 0 || probes_place(probes, error));
}

static bool withdraw(struct probes *probes, GError **error)
{
	return (!probes->engine->withdraw || probes->engine->withdraw(probes, error)) &&
	       changes_undo_entries(probes->changes, probes->target, error);
}

bool probes_remove(struct probes *probes, bool *whole, GError **error)
{
	*whole = true;
	// Threads that wait in the recorder leave it now, not during the pause.
	if (probes->channel)
		channel_switch_off(probes->channel);
	if (changes_are_empty(probes->changes))
		return true;
	if (!with_target_stopped(probes, withdraw, error))
		return false;
	g_autoptr(GError) failure = NULL;
	*whole = changes_undo(probes->changes, probes->target, space_scratch(probes->space), REMOVAL_TRIES,
			      &failure) ||
		 error_is(failure, ERROR_TARGET_CHANGED);
	return true;
}

bool probes_serve(struct probes *probes, GError **error)
{
	return probes->engine->serve(probes, error);
}

size_t probes_read(struct probes *probes, bool final, struct raw_event *events)
{
	return probes->engine->read(probes, final, events);
}

uint64_t probes_rounds(const struct probes *probes)
{
	return probes->stream ? stream_rounds(probes->stream) : 0;
}

bool probes_await_loader(const struct probes *probes)
{
	bool has_loader = false;
	for (guint i = 0; i < probes->placements->len; i++) {
		const struct placement *placement = probes->placements->pdata[i];
		if (placement->survey->is_libc)
			return false;
		has_loader |= placement->module->is_interpreter && placement->probes->len;
	}
	return has_loader;
}

struct doorbell probes_doorbell(const struct probes *probes)
{
	struct recorder_shared *shared = probes->channel ? channel_shared(probes->channel) : NULL;
	return shared ? (struct doorbell){ &shared->doorbell, &shared->sleeping } : (struct doorbell){ 0 };
}

void probes_thread_pointer_shared(struct probes *probes)
{
	if (probes->channel)
		channel_shared(probes->channel)->keyed_by_tid = true;
}

void probes_thread_ends(struct probes *probes, pid_t tid, remote_addr thread_pointer)
{
	probes->engine->thread_ends(probes, tid, thread_pointer);
}

enum trap_verdict probes_trap(struct probes *probes, pid_t tid, struct arch_regs *regs, bool watched)
{
	return probes->breaks ? breaks_trap(probes, tid, regs, watched) : TRAP_NOT_OURS;
}

struct inheritance probes_inheritance(const struct probes *probes, pid_t forking_thread)
{
	struct inheritance inheritance = { changes_copy(probes->changes), space_scratch(probes->space) };
	if (probes->breaks)
		breaks_note_returns(probes, forking_thread, inheritance.changes);
	return inheritance;
}

bool inheritance_undo(struct inheritance *inheritance, struct target *child, GError **error)
{
	g_autoptr(changes) inherited = g_steal_pointer(&inheritance->changes);
	if (!changes_undo_entries(inherited, child, error) ||
	    !target_restore_trap_action(child, inheritance->scratch, error))
		return false;
	changes_undo(inherited, child, inheritance->scratch, 1, NULL);
	return true;
}

const GPtrArray *probes_allocators(const struct probes *probes)
{
	return probes->probed;
}

const char *probes_symbol(const struct probes *probes, uint16_t id)
{
	return probe_by_id(probes, id)->symbol;
}

uint64_t probes_returns(const struct probes *probes, uint16_t id)
{
	return probe_by_id(probes, id)->returns;
}

uint64_t probes_lost_events(const struct probes *probes)
{
	return probes->stream ? stream_lost_events(probes->stream) : 0;
}

uint64_t probes_resident_bytes(const struct probes *probes)
{
	return changes_resident_bytes(probes->changes, probes->target);
}
