#include "allocators/lookout_private.h"

#include <string.h>

enum { EAGER_DISCOVERIES = 64, OVERSIZE_BYTES = 8 << 20 };

struct lookout *lookout_new(const struct target *target, const struct catalog *catalog,
			    extent_listener *listener, void *data)
{
	struct lookout *lookout = g_new0(struct lookout, 1);
	lookout->target = target;
	lookout->catalog = catalog;
	lookout->peeker = peeker_of_target(target);
	lookout->listener = listener;
	lookout->data = data;
	lookout->tenants = g_array_new(FALSE, FALSE, sizeof(struct tenant));
	lookout->threads = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	lookout->unplaced = g_array_new(FALSE, FALSE, sizeof(struct extent_event));
	GHashTable **tables[] = { &lookout->hooks, &lookout->hook_probes, &lookout->zeroing,
				  &lookout->glibc_heaps };
	for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
		*tables[i] = g_hash_table_new(NULL, NULL);
	return lookout;
}

void lookout_free(struct lookout *lookout)
{
	if (!lookout)
		return;
	GHashTable *tables[] = { lookout->threads, lookout->hooks, lookout->hook_probes, lookout->zeroing,
				 lookout->glibc_heaps };
	for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
		g_hash_table_destroy(tables[i]);
	g_array_unref(lookout->tenants);
	g_array_unref(lookout->unplaced);
	g_free(lookout);
}

static struct remote_range data_of(const struct loaded_module *module)
{
	size_t count = 0;
	const GElf_Phdr *segments = image_segments(module->image, &count);
	for (size_t i = 0; i < count; i++)
		if (segments[i].p_flags & PF_W)
			return (struct remote_range){ align_down(module->bias + segments[i].p_vaddr,
								 ARCH_PAGE_BYTES),
						      module->range.end };
	return (struct remote_range){};
}

void lookout_add_module(struct lookout *lookout, struct probes *probes, const struct loaded_module *module,
			const struct survey *survey)
{
	struct tenant tenant = { .name = survey->allocator,
				 .module = module->module,
				 .range = module->range,
				 .data = data_of(module),
				 .is_only_allocator = survey->is_only_allocator };
	if (survey->jemalloc_version) {
		tenant.name = jemalloc_allocator.name;
		tenant.is_jemalloc = tenant.has_unprobed_entries = true;
		for (guint i = 0; i < survey->requests->len; i++)
			if (strstr(g_array_index(survey->requests, struct probe_request, i).symbol, "mallctl"))
				tenant.has_unprobed_entries = false;
		jemalloc_init(&tenant.jemalloc, survey->jemalloc_version, tenant.data);
		if (probes)
			probes_watch_callers(probes, module->range);
	}
	if (tenant.name)
		g_array_insert_vals(lookout->tenants, survey->allocator_is_libc ? lookout->tenants->len : 0,
				    &tenant, 1);
	// A static program may have libc's allocator beside another, or without its symbols.
	if (module->is_program && !survey->allocator_is_libc &&
	    !proc_auxiliary(target_tid(lookout->target), AT_BASE)) {
		tenant = (struct tenant){ .name = glibc_allocator.name,
					  .module = module->module,
					  .range = tenant.range,
					  .data = tenant.data,
					  .is_guess = true };
		g_array_append_val(lookout->tenants, tenant);
	}
}

static gboolean key_is_in(void *address, void *, void *range)
{
	return range_contains(*(const struct remote_range *)range, GPOINTER_TO_SIZE(address));
}

void lookout_remove_module(struct lookout *lookout, const struct loaded_module *module)
{
	for (guint i = lookout->tenants->len; i-- > 0;)
		if (TENANT(lookout, i)->range.start == module->range.start)
			g_array_remove_index(lookout->tenants, i);
	g_hash_table_foreach_remove(lookout->hooks, key_is_in, (void *)&module->range);
	g_hash_table_foreach_remove(lookout->zeroing, key_is_in, (void *)&module->range);
}

static void discover(struct lookout *lookout, bool hard)
{
	for (guint i = 0;
	     (hard || lookout->failed_discoveries < EAGER_DISCOVERIES) && i < lookout->tenants->len; i++)
		if (TENANT(lookout, i)->is_jemalloc)
			lookout->failed_discoveries +=
				!jemalloc_discover(&TENANT(lookout, i)->jemalloc, lookout->target);
}

void lookout_refresh(struct lookout *lookout, struct probes *probes, bool hard)
{
	discover(lookout, hard);
	guint known_hooks = g_hash_table_size(lookout->hooks);
	for (guint i = 0; probes && i < lookout->tenants->len; i++) {
		g_autoptr(GArray) arenas = g_array_new(FALSE, FALSE, sizeof(struct jemalloc_arena));
		jemalloc_list_arenas(&TENANT(lookout, i)->jemalloc, &lookout->peeker, arenas);
		for (guint j = 0; j < arenas->len; j++) {
			const struct jemalloc_arena *arena = &g_array_index(arenas, struct jemalloc_arena, j);
			lookout->decay_ms[arena->index] = arena->decay_ms[0];
			hooks_probe_table(lookout, probes, TENANT(lookout, i), arena->hooks);
		}
	}
	lookout->was_late |= lookout->has_refreshed && g_hash_table_size(lookout->hooks) > known_hooks;
	lookout->has_refreshed = true;
}

const GArray *lookout_tenants(const struct lookout *lookout)
{
	return lookout->tenants;
}

bool lookout_was_late(const struct lookout *lookout)
{
	return lookout->was_late;
}

struct thread_notes *lookout_notes(struct lookout *lookout, uint32_t tid)
{
	struct thread_notes *notes = g_hash_table_lookup(lookout->threads, GUINT_TO_POINTER(tid));
	if (!notes) {
		notes = g_new0(struct thread_notes, 1);
		if (lookout_jemalloc_in(lookout, NULL))
			proc_thread_name((pid_t)tid, notes->name);
		g_hash_table_insert(lookout->threads, GUINT_TO_POINTER(tid), notes);
	}
	return notes;
}

const struct extent_event *lookout_last_event(struct lookout *lookout, uint32_t tid)
{
	const struct extent_event *event = &lookout_notes(lookout, tid)->last;
	return event->allocator ? event : NULL;
}

void lookout_thread_ends(struct lookout *lookout, uint32_t tid)
{
	g_hash_table_remove(lookout->threads, GUINT_TO_POINTER(tid));
}

void lookout_thread_is_killed(struct lookout *lookout, pid_t tid)
{
	lookout->lost_background_thread |=
		jemalloc_is_background_thread(lookout_notes(lookout, (uint32_t)tid)->name);
}

bool lookout_lost_background_thread(const struct lookout *lookout)
{
	return lookout->lost_background_thread;
}

struct tenant *lookout_jemalloc_in(const struct lookout *lookout, const struct module *module)
{
	for (guint i = 0; i < lookout->tenants->len; i++)
		if (TENANT(lookout, i)->is_jemalloc && (!module || TENANT(lookout, i)->module == module))
			return TENANT(lookout, i);
	return NULL;
}

static bool keeps_no_dirty_pages(const struct lookout *lookout, int32_t arena)
{
	return arena < 0 || arena >= JEMALLOC_MAX_ARENAS || lookout->decay_ms[arena] == 0;
}

/** jemalloc purges within free() what it is told not to keep, and from 5.3, whatever is oversize. */
static bool purges_at_once(const struct lookout *lookout, const struct extent_event *event)
{
	return event->size_bytes >= OVERSIZE_BYTES || keeps_no_dirty_pages(lookout, event->arena);
}

void lookout_explain(struct lookout *lookout, struct extent_event *event, const struct call_context *context)
{
	bool allocating = context->origin && context->origin->operation == OP_ALLOC;
	bool obtains = event->operation == EXTENT_ALLOC || event->operation == EXTENT_COMMIT;
	const struct tenant *jemalloc =
		event->allocator == jemalloc_allocator.name ? lookout_jemalloc_in(lookout, NULL) : NULL;
	event->node = context->node;
	event->call = context->call ? context->call : "free";
	if (context->origin && context->origin->operation == OP_CONTROL) {
		event->cause = CAUSE_EXPLICIT;
	} else if (!context->origin &&
		   jemalloc_is_background_thread(lookout_notes(lookout, event->tid)->name)) {
		event->cause = CAUSE_BACKGROUND;
		event->call = NULL;
	} else if (!context->origin && (obtains || (jemalloc && jemalloc->has_unprobed_entries))) {
		event->cause = obtains ? CAUSE_ALLOCATION : CAUSE_UNKNOWN;
		event->call = NULL;
	} else if (!operation_releases(event->operation)) {
		event->cause = context->origin ? CAUSE_ALLOCATION : CAUSE_FREE;
	} else if (jemalloc) {
		event->cause =
			purges_at_once(lookout, event) &&
					(!allocating || keeps_no_dirty_pages(lookout, MAX(event->arena, 0)))
				? CAUSE_FREE
				: CAUSE_DECAY;
	} else {
		event->cause = allocating ? CAUSE_ALLOCATION : CAUSE_FREE;
	}
	lookout_notes(lookout, event->tid)->last = *event;
}

void lookout_tell(struct lookout *lookout, struct extent_event *event, const struct call_context *context)
{
	lookout_explain(lookout, event, context);
	lookout->listener(lookout->data, event);
}

void lookout_look(struct lookout *lookout, struct probes *probes, const struct waiting_call *call,
		  uint64_t now_ms)
{
	const struct signature *signature = signature_of(call->spec);
	discover(lookout, false);
	if (signature->operation == OP_HOOK) {
		hooks_look(lookout, call);
	} else if (signature->operation != OP_CONTROL) {
		system_calls_look(lookout, probes, call, now_ms);
	} else if (call->returned == (call->args[signature->block - ARG0] != 0)) {
		// After a write there may be a new table. Before a purge or the like, one may have been changed
		// in place.
		lookout_refresh(lookout, probes, false);
	} else if (!call->returned && lookout_jemalloc_in(lookout, NULL)) {
		// arenas.create calls the alloc hook before the arena can be found. What is written starts with
		// the table.
		remote_addr table = 0;
		if (call->args[signature->block - ARG0 + 1] >= sizeof table &&
		    target_read(lookout->target, call->args[signature->block - ARG0], &table, sizeof table,
				NULL))
			hooks_probe_table(lookout, probes, lookout_jemalloc_in(lookout, NULL), table);
	}
}

int32_t lookout_discarded_arena(const struct lookout *lookout, const struct waiting_call *call)
{
	const struct signature *signature = signature_of(call->spec);
	if (signature->operation != OP_CONTROL || !signature->block || call->args[signature->block - ARG0])
		return ARENA_UNKNOWN;
	return jemalloc_discarded_arena(lookout->target, call->spec, call->args);
}

bool lookout_active_extent(const struct lookout *lookout, remote_addr address, struct jemalloc_extent *extent)
{
	for (guint i = 0; i < lookout->tenants->len; i++)
		if (jemalloc_extent_of(&TENANT(lookout, i)->jemalloc, &lookout->peeker, address, extent) &&
		    extent->state == STATE_ACTIVE && range_contains(extent->range, address))
			return true;
	return false;
}

bool lookout_interpret(struct lookout *lookout, const struct raw_event *event,
		       const struct call_context *context, struct extent_event base)
{
	lookout_notes(lookout, base.tid)->last.allocator = NULL;
	// What a hook or a mapping function does to carry out its call is the same operation.
	uint8_t inside = context->inside ? context->inside->operation : OP_ALLOC;
	if (inside >= OP_MAP && inside != OP_CONTROL) {
		lookout_notes(lookout, base.tid)->call.is_set = false;
		return true;
	}
	base.resident_bytes = -1;
	if (signature_of(event->spec)->operation != OP_HOOK)
		return system_calls_interpret(lookout, event, context, base);
	hooks_interpret(lookout, event, context, base);
	return true;
}

bool lookout_overruns(const struct lookout *lookout, struct remote_range range)
{
	g_autoptr(maps) list = target_maps(lookout->target, NULL);
	remote_addr at = range.start;
	for (const struct mapping *row; list && at < range.end && (row = maps_find(list, at));)
		at = row->range.end;
	return at > range.start && at < range.end;
}

bool lookout_is_anonymous(const struct lookout *lookout, remote_addr address)
{
	g_autoptr(maps) list = target_maps(lookout->target, NULL);
	const struct mapping *row = list ? maps_find(list, address) : NULL;
	return row && !row->inode;
}
