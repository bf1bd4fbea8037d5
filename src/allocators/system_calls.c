/* Reads an allocator's calls of mmap(), madvise() and their kin as operations on its arenas. */
#include "allocators/glibc.h"
#include "allocators/lookout_private.h"

#include <sys/mman.h>

enum { UNPLACED_LIMIT_MS = 1000, MAX_UNPLACED = 256, CODE_MARGIN_BYTES = 1 << 20, SEARCHED_STACK_WORDS = 64 };

static struct remote_range range_of(const struct extent_event *event)
{
	return (struct remote_range){ event->address, event->address + event->size_bytes };
}

/** EXTENT_OPERATIONS if it is none. */
static enum extent_operation operation_of(const struct probe_spec *spec, const uint64_t *args)
{
	switch (signature_of(spec)->operation) {
	case OP_MAP:
		return !(args[3] & MAP_FIXED)      ? EXTENT_ALLOC
		       : (int)args[2] == PROT_NONE ? EXTENT_DECOMMIT
						   : EXTENT_COMMIT;
	case OP_PROTECT:
		return (int)args[2] == PROT_NONE ? EXTENT_DECOMMIT : EXTENT_COMMIT;
	case OP_ADVISE:
		return (int)args[2] == MADV_DONTNEED ? EXTENT_PURGE_FORCED
		       : (int)args[2] == MADV_FREE   ? EXTENT_PURGE_LAZY
						     : EXTENT_OPERATIONS;
	case OP_MOVE_BREAK:
		return !args[0] ? EXTENT_OPERATIONS : (int64_t)args[0] > 0 ? EXTENT_ALLOC : EXTENT_DALLOC;
	default:
		return EXTENT_DALLOC;
	}
}

/* Events whose arena is not known yet: an allocator maps memory first, and registers it afterwards. */

#define UNPLACED(lookout, index) (&g_array_index((lookout)->unplaced, struct extent_event, index))

static void release(struct lookout *lookout, guint index, int32_t arena)
{
	struct extent_event event = *UNPLACED(lookout, index);
	g_array_remove_index(lookout->unplaced, index);
	event.arena = arena;
	if (event.operation == EXTENT_ALLOC && !event.purpose && arena != ARENA_UNKNOWN)
		event.purpose = lookout->releases_mappings || event.size_bytes < METADATA_UNIT_BYTES
					? PURPOSE_EXACT
					: PURPOSE_GROWTH;
	lookout->listener(lookout->data, &event);
}

static int32_t glibc_arena_at(struct lookout *lookout, remote_addr address)
{
	void *heap = GSIZE_TO_POINTER(align_down(address, GLIBC_HEAP_BYTES));
	int32_t arena = GPOINTER_TO_INT(g_hash_table_lookup(lookout->glibc_heaps, heap)) - 1;
	for (guint i = 0; arena < 0 && i < lookout->tenants->len; i++)
		if (TENANT(lookout, i)->name == glibc_allocator.name)
			arena = glibc_arena_of_heap(&lookout->peeker, TENANT(lookout, i)->data,
						    GPOINTER_TO_SIZE(heap));
	if (arena >= 0)
		g_hash_table_insert(lookout->glibc_heaps, heap, GINT_TO_POINTER(arena + 1));
	return arena;
}

static int32_t place(struct lookout *lookout, struct extent_event *event)
{
	if (event->allocator == glibc_allocator.name)
		return glibc_arena_at(lookout, event->address);
	struct jemalloc_extent extent;
	for (guint i = 0; i < lookout->tenants->len; i++) {
		const struct jemalloc *jemalloc = &TENANT(lookout, i)->jemalloc;
		if (jemalloc_extent_of(jemalloc, &lookout->peeker, event->address, &extent) ||
		    jemalloc_extent_of(jemalloc, &lookout->peeker, range_of(event).end - 1, &extent)) {
			if (extent.state == STATE_ACTIVE &&
			    extent.range.end - extent.range.start == event->size_bytes && !event->purpose)
				event->purpose = PURPOSE_EXACT;
			return extent.arena;
		}
	}
	int32_t arena = event->size_bytes % METADATA_UNIT_BYTES
				? ARENA_UNKNOWN
				: jemalloc_metadata_owner(&lookout->peeker, event->address);
	event->purpose = arena >= 0 ? PURPOSE_METADATA : event->purpose;
	return arena;
}

void lookout_settle(struct lookout *lookout, uint64_t now_ms, bool final)
{
	for (guint i = 0; i < lookout->unplaced->len;) {
		int32_t arena = place(lookout, UNPLACED(lookout, i));
		if (arena >= 0 || final || lookout->unplaced->len > MAX_UNPLACED ||
		    now_ms - UNPLACED(lookout, i)->ms > UNPLACED_LIMIT_MS)
			release(lookout, i, arena);
		else
			i++;
	}
}

static void place_overlapping(struct lookout *lookout, struct remote_range range, int32_t arena)
{
	for (guint i = 0; i < lookout->unplaced->len;)
		if (range_overlaps(range_of(UNPLACED(lookout, i)), range))
			release(lookout, i, arena);
		else
			i++;
}

/** jemalloc aligns a mapping by unmapping its ends or all of it, and at its start it tries madvise() on a page.
 */
static bool belongs_to_mapping(struct lookout *lookout, const struct extent_event *event, uint32_t node)
{
	for (guint i = lookout->unplaced->len; i-- > 0;) {
		struct extent_event *mapping = UNPLACED(lookout, i);
		struct remote_range whole = range_of(mapping), part = range_of(event);
		if (mapping->tid != event->tid || part.start < whole.start || part.end > whole.end)
			continue;
		if (event->operation != EXTENT_DALLOC ||
		    (mapping->node != node && whole.end - whole.start > ARCH_PAGE_BYTES))
			return mapping->size_bytes == ARCH_PAGE_BYTES;
		mapping->address = part.start == whole.start ? part.end : whole.start;
		mapping->size_bytes -= event->size_bytes;
		if (!mapping->size_bytes)
			g_array_remove_index(lookout->unplaced, i);
		return true;
	}
	return false;
}

/* jemalloc, while its thread waits */

/** calloc() zeroes reused pages with the same madvise() as a purge, but calls memset() if that fails. */
static bool is_zeroing(struct lookout *lookout, struct probes *probes, const struct waiting_call *call)
{
	remote_addr callers[2];
	bool zeroes = false;
	for (size_t i = probes_callers(probes, call, callers, G_N_ELEMENTS(callers)); i-- > 0;) {
		void *known = NULL;
		const struct loaded_module *module = space_module_at(probes_space(probes), callers[i]);
		if (module && !g_hash_table_lookup_extended(lookout->zeroing, GSIZE_TO_POINTER(callers[i]),
							    NULL, &known)) {
			remote_addr at = callers[i] - module->bias;
			struct arch_code code = image_code_around(
				module->image, (struct remote_range){ at, at }, CODE_MARGIN_BYTES);
			known = GINT_TO_POINTER(arch_falls_back_on_zeroing(&code, at));
			g_hash_table_insert(lookout->zeroing, GSIZE_TO_POINTER(callers[i]), known);
		}
		zeroes |= known != NULL;
	}
	return zeroes;
}

/** An extent is out of the tree when it is unmapped, but its callers still have its record at hand. */
static bool find_record(const struct lookout *lookout, const struct jemalloc *jemalloc,
			const struct waiting_call *call, struct remote_range range,
			struct jemalloc_extent *extent)
{
	uint64_t words[ARCH_KEPT_REGS + SEARCHED_STACK_WORDS] = {};
	memcpy(words, &call->kept, sizeof call->kept);
	target_read_some(lookout->target, call->caller_sp, words + ARCH_KEPT_REGS,
			 SEARCHED_STACK_WORDS * sizeof *words);
	for (size_t i = 0; jemalloc->found && i < G_N_ELEMENTS(words); i++)
		if (words[i] > ARCH_PAGE_BYTES && words[i] % 64 == 0 &&
		    jemalloc_extent_at(jemalloc, &lookout->peeker, words[i], extent) &&
		    extent->range.start == range.start && extent->range.end == range.end)
			return true;
	return false;
}

void system_calls_look(struct lookout *lookout, struct probes *probes, const struct waiting_call *call,
		       uint64_t now_ms)
{
	struct note *note = &lookout_notes(lookout, (uint32_t)call->tid)->call;
	const struct loaded_module *module = space_module_at(probes_space(probes), call->return_address);
	const struct tenant *tenant = module ? lookout_jemalloc_in(lookout, module->module) : NULL;
	struct remote_range range = { call->args[0], call->args[0] + call->args[1] };
	*note = (struct note){ false, range.start, ARENA_UNKNOWN, operation_of(call->spec, call->args),
			       0,     -1,          false };
	// What is about to be unmapped must be placed while it is still there.
	lookout_settle(lookout, now_ms, false);
	if (!tenant || note->operation == EXTENT_ALLOC || note->operation == EXTENT_OPERATIONS)
		return;
	note->is_set = true;
	struct jemalloc_extent extent;
	bool unmaps = note->operation == EXTENT_DALLOC;
	if (note->operation == EXTENT_PURGE_FORCED && is_zeroing(lookout, probes, call)) {
		note->operation = EXTENT_OPERATIONS;
	} else if (unmaps ? find_record(lookout, &tenant->jemalloc, call, range, &extent)
			  : jemalloc_extent_of(&tenant->jemalloc, &lookout->peeker, range.start, &extent)) {
		// In a static program, the caller may be the application, with a block of its own.
		note->is_set = tenant->is_only_allocator || !extent.class_bytes;
		note->arena = extent.arena;
		note->operation = unmaps && extent.state == STATE_RETAINED ? EXTENT_DESTROY : note->operation;
		lookout->releases_mappings |= note->operation == EXTENT_DALLOC;
		place_overlapping(lookout, range, extent.arena);
	} else {
		note->arena = jemalloc_metadata_owner(&lookout->peeker, range.start);
	}
	if (note->arena >= 0 && operation_releases(note->operation))
		note->resident_bytes = (int64_t)target_resident_bytes_in(lookout->target, range);
}

/* Each allocator's calls, once they have returned */

static bool interpret_jemalloc(struct lookout *lookout, const struct tenant *tenant, const struct note *note,
			       const struct call_context *context, struct extent_event *event)
{
	bool is_its_own = tenant->is_only_allocator || context->owner == tenant->module;
	event->allocator = tenant->name;
	if (event->operation == EXTENT_ALLOC && is_its_own) {
		event->arena = ARENA_UNKNOWN;
		lookout_explain(lookout, event, context);
		if (event->ok)
			g_array_append_vals(lookout->unplaced, event, 1);
		else
			lookout->listener(lookout->data, event);
		return true;
	}
	if (!note->is_set || note->address != event->address || (note->arena < 0 && !is_its_own))
		return is_its_own;
	if (note->operation == EXTENT_OPERATIONS ||
	    (note->arena < 0 && belongs_to_mapping(lookout, event, context->node)))
		return true;
	event->arena = note->arena >= 0 ? note->arena : event->arena;
	event->operation = note->operation;
	event->resident_bytes = note->resident_bytes;
	lookout_tell(lookout, event, context);
	return true;
}

/** Returns false for a call that is only a step in setting up a thread's heap. */
static bool trim_to_heap(struct thread_notes *notes, const struct raw_event *call, struct extent_event *event)
{
	if (event->operation == EXTENT_ALLOC && (int)call->args[2] == PROT_NONE && event->ok) {
		remote_addr heap = align_up(event->address, GLIBC_HEAP_BYTES);
		notes->reserved = range_of(event);
		notes->kept = (struct remote_range){ heap, heap + GLIBC_HEAP_BYTES <= notes->reserved.end
								   ? heap + GLIBC_HEAP_BYTES
								   : heap };
		event->address = heap;
		event->size_bytes = notes->kept.end - heap;
		event->purpose = PURPOSE_GROWTH;
		return event->size_bytes;
	}
	if (event->operation == EXTENT_DALLOC && range_contains(notes->reserved, event->address))
		return range_contains(notes->kept, event->address);
	notes->reserved = (struct remote_range){};
	return true;
}

static void interpret_glibc(struct lookout *lookout, const struct raw_event *call,
			    const struct call_context *context, struct extent_event *event)
{
	enum operation made = signature_of(call->spec)->operation;
	bool maps_or_unmaps = event->operation == EXTENT_ALLOC || event->operation == EXTENT_DALLOC;
	event->purpose = event->operation != EXTENT_ALLOC ? PURPOSE_NONE
			 : made == OP_MOVE_BREAK          ? PURPOSE_GROWTH
							  : PURPOSE_EXACT;
	if (made != OP_MOVE_BREAK && made != OP_REMAP &&
	    !trim_to_heap(lookout_notes(lookout, event->tid), call, event))
		return;
	bool is_heap = event->size_bytes == GLIBC_HEAP_BYTES && event->address % GLIBC_HEAP_BYTES == 0;
	if (made == OP_MOVE_BREAK)
		event->arena = 0;
	else if (maps_or_unmaps && !is_heap)
		event->arena = ARENA_MMAPPED;
	else if (event->arena < 0 || event->operation == EXTENT_ALLOC)
		event->arena = glibc_arena_at(lookout, event->address);
	if (event->arena == ARENA_UNKNOWN && made == OP_ADVISE && context->origin &&
	    context->origin->operation == OP_CONTROL)
		event->arena = 0;
	if (is_heap && event->operation == EXTENT_DALLOC) {
		place_overlapping(lookout, range_of(event), event->arena);
		g_hash_table_remove(lookout->glibc_heaps, GSIZE_TO_POINTER(event->address));
	}
	lookout_explain(lookout, event, context);
	if (event->arena == ARENA_UNKNOWN && event->ok && event->operation != EXTENT_DALLOC) {
		g_array_append_vals(lookout->unplaced, event, 1);
		return;
	}
	if (event->arena > 0)
		place_overlapping(lookout,
				  (struct remote_range){ align_down(event->address, GLIBC_HEAP_BYTES),
							 range_of(event).end },
				  event->arena);
	lookout->listener(lookout->data, event);
}

static const struct tenant *find_tenant(const struct lookout *lookout, const struct module *module,
					const char *name)
{
	for (guint i = 0; i < lookout->tenants->len; i++)
		if (module ? TENANT(lookout, i)->module == module : TENANT(lookout, i)->name == name)
			return TENANT(lookout, i);
	return NULL;
}

static void interpret_other(struct lookout *lookout, const struct raw_event *call,
			    const struct call_context *context, struct extent_event event)
{
	if (event.allocator == glibc_allocator.name) {
		interpret_glibc(lookout, call, context, &event);
	} else {
		event.arena = 0;
		lookout_tell(lookout, &event, context);
	}
}

bool system_calls_interpret(struct lookout *lookout, const struct raw_event *event,
			    const struct call_context *context, struct extent_event base)
{
	enum operation made = signature_of(event->spec)->operation;
	const uint64_t *args = event->args;
	uint64_t result = args[event->spec->arg_count];
	base.operation = (uint8_t)operation_of(event->spec, args);
	base.ok = made == OP_MAP || made == OP_REMAP || made == OP_MOVE_BREAK ? result != UINT64_MAX
									      : (int)result == 0;
	base.address = base.operation == EXTENT_ALLOC ? (base.ok ? result : 0) : args[0];
	base.size_bytes = made == OP_MOVE_BREAK ? args[0] : align_up(args[1], ARCH_PAGE_BYTES);
	if (made == OP_MOVE_BREAK && base.operation == EXTENT_DALLOC) {
		base.address = result + args[0];
		base.size_bytes = -args[0];
	}
	struct thread_notes *notes = lookout_notes(lookout, base.tid);
	struct note note = notes->call;
	notes->call.is_set = false;
	// A free() that ends in a jump to munmap() leaves no frame, but the mapping is known.
	const struct tenant *tenant =
		find_tenant(lookout, context->owner, made == OP_UNMAP ? base.allocator : NULL);
	const struct tenant *caller =
		context->caller.module ? lookout_jemalloc_in(lookout, context->caller.module) : NULL;
	if (base.operation == EXTENT_OPERATIONS || (made == OP_MAP && !(args[3] & MAP_ANONYMOUS)))
		return context->owner;
	// jemalloc protects only guard pages.
	if (caller && (!tenant || tenant == caller))
		return made == OP_PROTECT || made == OP_REMAP
			       ? context->owner != NULL
			       : interpret_jemalloc(lookout, caller, &note, context, &base);
	if (!tenant || tenant->is_jemalloc)
		return context->owner;
	base.arena = base.allocator == tenant->name ? base.arena : ARENA_UNKNOWN;
	base.allocator = tenant->name;
	base.keeps_pages = made == OP_REMAP;
	if (made != OP_REMAP || base.ok)
		interpret_other(lookout, event, context, base);
	if (made == OP_REMAP) {
		base.operation = EXTENT_ALLOC;
		base.address = base.ok ? result : 0;
		base.size_bytes = align_up(args[2], ARCH_PAGE_BYTES);
		interpret_other(lookout, event, context, base);
	}
	return true;
}
