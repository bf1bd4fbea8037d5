/* Keeps the probes in step with the target's modules, whichever kind they are. */
#include "probes/channel.h"
#include "probes/engine.h"
#include "probes/stream.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { STOP_TRIES = 8, BUSY_NAP_US = 20000, LEFTOVER_TRIES = 12, REMOVAL_TRIES = 40 };
enum { MAX_TRAMPOLINE_SEARCH_BYTES = 16 * ARCH_PAGE_BYTES };

static void probed_module_free(void *data)
{
	g_array_unref(((struct probed_module *)data)->ids);
	g_free(data);
}

static const struct survey *survey_of(void *probes, const struct loaded_module *module)
{
	return surveys_get_of_file(((struct probes *)probes)->surveys, module);
}

static bool is_watched(void *probes, const struct location *location)
{
	const struct probes_client *client = &((struct probes *)probes)->setup.client;
	return client->watches && client->watches(client->data, location);
}

static void on_rule(void *data, remote_addr pc, union recorder_rule rule)
{
	const struct probes *probes = data;
	if (probes->channel)
		channel_set_rule(probes->channel, pc, rule);
}

struct probes *probes_new(struct target *target, struct surveys *surveys, const struct probes_setup *setup,
			  GError **error)
{
	struct probes *probes = g_new(struct probes, 1);
	struct catalog *catalog = surveys_catalog(surveys);
	*probes = (struct probes){
		.target = target,
		.surveys = surveys,
		.engine = setup->kind == PROBES_JUMP ? &jump_engine : &break_engine,
		.setup = *setup,
		.space = space_new(target, catalog, plan_module_change, probes),
		.taken = g_hash_table_new_full(NULL, NULL, NULL, (GDestroyNotify)g_array_unref),
		.missed = g_hash_table_new(NULL, NULL),
		.changes = changes_new(),
		.placements = g_ptr_array_new_with_free_func(placement_free),
		.table = g_array_new(FALSE, FALSE, sizeof(struct probe)),
		.ids = g_hash_table_new(NULL, NULL),
		.probed = g_ptr_array_new_with_free_func(probed_module_free),
		.orphans = g_array_new(FALSE, FALSE, sizeof(struct remote_range)),
	};
	probes->unwinder = unwinder_new(target, probes->space, catalog,
					&(struct unwinder_client){ survey_of, on_rule, is_watched, probes });
	if (plan_modules(probes, NULL, error)) {
		remote_addr scratch = space_scratch(probes->space);
		target_offer_room(target, scratch ? scratch + SPACE_CONTINUATION_AT : 0);
		return probes;
	}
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
	g_hash_table_destroy(probes->taken);
	g_hash_table_destroy(probes->missed);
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

static bool map_code(struct probes *probes, struct injection *injection, struct remote_range range,
		     GError **error)
{
	// Never writable: memspy fills it as a debugger would, which write-xor-execute policies allow.
	const struct arch_syscall call = { SYS_mmap,
					   { range.start, range.end - range.start, PROT_READ | PROT_EXEC,
					     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
					     (uint64_t)-1 } };
	if (!injection_call(injection, "mmap", call, NULL, error)) {
		g_prefix_error(error, "cannot map code for the probes: ");
		return false;
	}
	unwinder_forget(probes->unwinder, range);
	unwinder_add_own_code(probes->unwinder, range);
	return changes_note_mapping(probes->changes, probes->target, CHANGE_CODE, range, error);
}

bool probes_map_stubs(struct probes *probes, struct injection *injection, struct placement *placement,
		      size_t size_bytes, GError **error)
{
	size_bytes = align_up(size_bytes, ARCH_PAGE_BYTES);
	if (!unmap_orphans(probes, injection, error) || !space_refresh(probes->space, error))
		return false;
	remote_addr start = space_gap_near(probes->space, placement->module, size_bytes);
	if (!start)
		return fail(error, ERROR_FAILED, "there is no free address near %s%s",
			    placement->module->module->path, probes->engine->remedy);
	struct remote_range stubs = { start, start + size_bytes };
	if (!map_code(probes, injection, stubs, error))
		return false;
	placement->stubs = stubs;
	return true;
}

remote_addr probes_map_trampoline(struct probes *probes, struct injection *injection,
				  struct remote_range window, remote_addr to)
{
	static const uint8_t unused[ARCH_FAR_JUMP_BYTES];
	uint8_t code[ARCH_FAR_JUMP_BYTES];
	window.end = MIN(window.end, window.start + MAX_TRAMPOLINE_SEARCH_BYTES);
	for (remote_addr at = window.start; at < window.end;) {
		struct remote_range pages = { align_down(at, ARCH_PAGE_BYTES),
					      align_up(at + sizeof code, ARCH_PAGE_BYTES) };
		bool ours = changes_have_code_at(probes->changes, at) &&
			    changes_have_code_at(probes->changes, at + sizeof code) &&
			    !maps_find(space_maps(probes->space), at);
		if (!ours && (space_is_in_way_of_stack(probes->space, at) ||
			      !map_code(probes, injection, pages, NULL))) {
			at = pages.start + ARCH_PAGE_BYTES;
		} else if (!target_read(probes->target, at, code, sizeof code, NULL) ||
			   memcmp(code, unused, sizeof code) != 0) {
			at += sizeof code;
		} else {
			arch_far_jump(to, code);
			return target_write(probes->target, at, code, sizeof code, NULL) ? at : 0;
		}
	}
	return 0;
}

void probes_beat(const struct probes *probes)
{
	if (probes->channel)
		channel_beat(probes->channel);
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
		probes_beat(probes);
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
	if (!probes->engine->serve(probes, error))
		return false;
	if (!probes->has_additions || probes->caught)
		return true;
	bool ok = probes_follow_loader(probes, error);
	if (ok)
		target_resume(probes->target);
	return ok;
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
		if (!placement->probes)
			continue;
		if (placement->survey->is_libc)
			return false;
		has_loader |= placement->module->is_interpreter && placement->probes->len;
	}
	return has_loader;
}

bool probes_are_early(const struct probes *probes)
{
	// A loader calls once before it maps the libraries, and once after.
	return probes->loader_calls < 2 && probes_await_loader(probes);
}

struct doorbell probes_doorbell(const struct probes *probes)
{
	struct recorder_shared *shared = probes->channel ? channel_shared(probes->channel) : NULL;
	return shared ? (struct doorbell){ &shared->doorbell, &shared->sleeping, &shared->ringer_processor,
					   &shared->memspy_processor }
		      : (struct doorbell){};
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

GArray *probes_mappings(const struct probes *probes)
{
	return changes_mappings(probes->changes);
}

uint64_t probes_resident_bytes(const struct probes *probes)
{
	g_autoptr(GArray) ranges = changes_mappings(probes->changes);
	uint64_t total = 0;
	for (guint i = 0; i < ranges->len; i++)
		total +=
			target_resident_bytes_in(probes->target, g_array_index(ranges, struct remote_range, i));
	return total;
}

bool probes_miss(const struct probes *probes, remote_addr address)
{
	return g_hash_table_contains(probes->missed, GSIZE_TO_POINTER(address));
}

void probes_watch_callers(struct probes *probes, struct remote_range code)
{
	struct remote_range *watched = &probes->watched;
	*watched = (struct remote_range){ watched->end ? MIN(watched->start, code.start) : code.start,
					  MAX(watched->end, code.end) };
	if (probes->channel)
		channel_shared(probes->channel)->watched = *watched;
}

void probes_allow(struct probes *probes, uint64_t size_bytes)
{
	probes->allowance_bytes = (int64_t)MIN(size_bytes, INT64_MAX);
	if (probes->channel)
		channel_shared(probes->channel)->allowance_bytes = probes->allowance_bytes;
}

pid_t probes_caught(const struct probes *probes)
{
	return probes->caught;
}

size_t probes_callers(struct probes *probes, const struct waiting_call *call, remote_addr *callers,
		      size_t count)
{
	const struct unwind_start start = { .caller_sp = call->caller_sp,
					    .return_address = call->return_address,
					    .kept = call->kept,
					    .inner = true,
					    .frame_limit = (uint32_t)count };
	const struct unwound_stack *stack = unwinder_walk(probes->unwinder, &start);
	count = MIN(count, MIN(stack->count, G_N_ELEMENTS(stack->pcs)));
	memcpy(callers, stack->pcs, count * sizeof *callers);
	return count;
}

bool probes_caller_of_exit(struct probes *probes, const struct arch_regs *regs,
			   uint64_t caller[ARCH_DWARF_REGS])
{
	return unwinder_caller_of_exit(probes->unwinder, regs, caller);
}

struct space *probes_space(const struct probes *probes)
{
	return probes->space;
}
