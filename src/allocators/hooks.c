/* An application's own extent hooks: which functions they are, and what each call of one means. */
#include "allocators/lookout_private.h"

#include "modules/cfi.h"
#include "modules/names.h"

enum { CALL_SITE_BYTES = 256 };
enum { PURGING_SLOTS = 1 << EXTENT_DECOMMIT | 1 << EXTENT_PURGE_LAZY | 1 << EXTENT_PURGE_FORCED };

/** Each hook has its table first. An offset of 0 is none. */
static const struct hook_form {
	uint8_t address, offset, size, second_size, arena;
} forms[EXTENT_OPERATIONS] = {
	[EXTENT_ALLOC] = { .address = 1, .size = 2, .arena = 6 },
	[EXTENT_DALLOC] = { .address = 1, .size = 2, .arena = 4 },
	[EXTENT_DESTROY] = { .address = 1, .size = 2, .arena = 4 },
	[EXTENT_COMMIT] = { .address = 1, .offset = 3, .size = 4, .arena = 5 },
	[EXTENT_DECOMMIT] = { .address = 1, .offset = 3, .size = 4, .arena = 5 },
	[EXTENT_PURGE_LAZY] = { .address = 1, .offset = 3, .size = 4, .arena = 5 },
	[EXTENT_PURGE_FORCED] = { .address = 1, .offset = 3, .size = 4, .arena = 5 },
	[EXTENT_SPLIT] = { .address = 1, .size = 2, .arena = 6 },
	[EXTENT_MERGE] = { .address = 1, .size = 2, .second_size = 4, .arena = 6 },
};
enum { ALLOC_ALIGNMENT = 3, ALLOC_ZERO = 4, ALLOC_COMMIT = 5 };

/** An event says only which spec it has, so each function has its own. Locations point to it for good. */
static const struct probe_spec *spec_for(const struct module *module, remote_addr function, unsigned slots)
{
	static GHashTable *made;
	if (!made)
		made = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
	bool waits = slots & (1 << EXTENT_ALLOC | PURGING_SLOTS);
	g_autofree char *key = g_strdup_printf("%p %lx %d", (const void *)module, function, waits);
	struct signature *signature = g_hash_table_lookup(made, key);
	if (!signature) {
		signature = g_new(struct signature, 1);
		*signature = (struct signature){ { .arg_count = ARCH_MAX_ARGS,
						   .at_return = true,
						   .inner = true,
						   .nesting = NESTING_RESETS,
						   .optional = true,
						   .waits = waits ? WAIT_ALWAYS : WAIT_NEVER,
						   .waits_at_return = waits },
						 .operation = OP_HOOK };
		g_hash_table_insert(made, g_steal_pointer(&key), signature);
	}
	return &signature->spec;
}

static bool is_code(const struct space *space, remote_addr address)
{
	const struct mapping *row = maps_find(space_maps(space), address);
	return row && row->executable;
}

void hooks_probe_table(struct lookout *lookout, struct probes *probes, const struct tenant *tenant,
		       remote_addr table)
{
	struct space *space = probes_space(probes);
	remote_addr functions[EXTENT_OPERATIONS];
	if (table == tenant->jemalloc.default_hooks || table % sizeof table ||
	    target_read_some(lookout->target, table, functions, sizeof functions) != sizeof functions)
		return;
	for (size_t i = 0; i < EXTENT_OPERATIONS; i++)
		if ((functions[i] || i == EXTENT_ALLOC) && !is_code(space, functions[i]))
			return;
	for (size_t i = 0; i < EXTENT_OPERATIONS; i++) {
		void *key = GSIZE_TO_POINTER(functions[i]);
		unsigned known = GPOINTER_TO_UINT(g_hash_table_lookup(lookout->hooks, key)), slots = known;
		const struct loaded_module *module = space_module_at(space, functions[i]);
		if (!module)
			continue;
		for (size_t slot = 0; slot < EXTENT_OPERATIONS; slot++)
			slots |= (unsigned)(functions[slot] == functions[i]) << slot;
		struct remote_range function = {};
		if (!known)
			function = cfi_function_from(module->image, functions[i] - module->bias);
		if (known || function.start < function.end)
			g_hash_table_insert(lookout->hooks, key, GUINT_TO_POINTER(slots));
		if (function.start == function.end)
			continue;
		g_autofree char *name = name_in_module(module, functions[i]);
		const struct probe_request request = { spec_for(module->module, function.start, slots),
						       g_intern_string(name), function };
		g_hash_table_insert(lookout->hook_probes, (void *)request.spec, key);
		probes_add(probes, module, lookout, &request);
	}
}

bool lookout_sees_hook(const struct lookout *lookout, const struct probes *probes, remote_addr function)
{
	return g_hash_table_contains(lookout->hooks, GSIZE_TO_POINTER(function)) &&
	       !probes_miss(probes, function);
}

static unsigned slots_of(const struct lookout *lookout, const struct probe_spec *spec)
{
	return GPOINTER_TO_UINT(
		g_hash_table_lookup(lookout->hooks, g_hash_table_lookup(lookout->hook_probes, spec)));
}

static uint8_t read_flags(const struct lookout *lookout, const uint64_t *args, uint8_t zero, uint8_t commit)
{
	uint8_t values[2] = {};
	target_read_some(lookout->target, args[ALLOC_ZERO], &values[0], 1);
	target_read_some(lookout->target, args[ALLOC_COMMIT], &values[1], 1);
	return (values[0] ? zero : 0) | (values[1] ? commit : 0);
}

/** Of the range that @args name, if they are a purging hook's; or -1. */
static int64_t resident_bytes_of(const struct lookout *lookout, const uint64_t *args)
{
	const struct hook_form *form = &forms[EXTENT_PURGE_FORCED];
	uint64_t offset = args[form->offset], size_bytes = args[form->size], whole_bytes = args[2];
	remote_addr start = args[form->address] + offset;
	if ((start | offset | size_bytes) % ARCH_PAGE_BYTES || whole_bytes >> 40 || offset > whole_bytes ||
	    size_bytes > whole_bytes - offset)
		return -1;
	return (int64_t)target_resident_bytes_in(lookout->target,
						 (struct remote_range){ start, start + size_bytes });
}

/** Which hook is being called is not known yet, so this notes what either kind would need. */
void hooks_look(struct lookout *lookout, const struct waiting_call *call)
{
	struct note *note = &lookout_notes(lookout, (uint32_t)call->tid)->hook;
	bool allocates = slots_of(lookout, call->spec) & 1 << EXTENT_ALLOC;
	if (call->returned) {
		if (allocates)
			note->flags |=
				read_flags(lookout, call->args, FLAG_ZERO_OUT, FLAG_COMMIT_OUT) | FLAGS_KNOWN;
		note->keeps_pages = note->resident_bytes > 0 && !(uint8_t)call->result &&
				    resident_bytes_of(lookout, call->args) >= note->resident_bytes;
		return;
	}
	*note = (struct note){ .is_set = true,
			       .address = call->args[1],
			       .resident_bytes = resident_bytes_of(lookout, call->args) };
	if (allocates)
		note->flags = read_flags(lookout, call->args, FLAG_ZERO_IN, FLAG_COMMIT_IN);
}

/** The slot through which @caller has called a function that fills @slots; or -1. */
static int slot_called(const struct lookout *lookout, const struct location *caller, unsigned slots)
{
	if (!caller->module || !lookout_jemalloc_in(lookout, caller->module))
		return -1;
	if (!(slots & (slots - 1)))
		return slots ? __builtin_ctz(slots) : -1;
	struct arch_code code = image_code_around(catalog_image(lookout->catalog, caller->module),
						  (struct remote_range){ caller->address, caller->address + 1 },
						  CALL_SITE_BYTES);
	int offset = arch_called_offset(&code, caller->address + 1);
	return offset >= 0 && offset % 8 == 0 && slots >> offset / 8 & 1 ? offset / 8 : -1;
}

void hooks_interpret(struct lookout *lookout, const struct raw_event *event, const struct call_context *context,
		     struct extent_event base)
{
	struct thread_notes *notes = lookout_notes(lookout, base.tid);
	struct note note = notes->hook;
	notes->hook.is_set = false;
	int slot = slot_called(lookout, &context->caller, slots_of(lookout, event->spec));
	if (slot < 0)
		return;
	const struct hook_form *form = &forms[slot];
	const uint64_t *args = event->args;
	uint64_t result = args[ARCH_MAX_ARGS];
	base.allocator = jemalloc_allocator.name;
	base.from_hook = true;
	base.operation = (uint8_t)slot;
	base.arena =
		(uint32_t)args[form->arena] < JEMALLOC_MAX_ARENAS ? (int32_t)args[form->arena] : ARENA_UNKNOWN;
	base.address = args[form->address] + (form->offset ? args[form->offset] : 0);
	base.size_bytes = args[form->size] + (form->second_size ? args[form->second_size] : 0);
	// A hook that returns bool returns false for success.
	base.ok = slot == EXTENT_ALLOC ? result != 0 : slot == EXTENT_DESTROY || (uint8_t)result == 0;
	if (slot == EXTENT_ALLOC) {
		base.address = result;
		base.alignment = args[ALLOC_ALIGNMENT];
		base.flags = note.is_set && (note.flags & FLAGS_KNOWN) ? note.flags : 0;
		bool is_metadata = (base.flags & FLAG_ZERO_IN) && (base.flags & FLAG_COMMIT_IN) &&
				   base.alignment == METADATA_UNIT_BYTES &&
				   !(context->origin && context->origin->operation == OP_ALLOC &&
				     base.size_bytes % METADATA_UNIT_BYTES);
		base.purpose = !base.flags                   ? PURPOSE_NONE
			       : is_metadata                 ? PURPOSE_METADATA
			       : base.flags & FLAG_COMMIT_IN ? PURPOSE_EXACT
							     : PURPOSE_GROWTH;
	} else if (note.is_set && 1 << slot & PURGING_SLOTS) {
		base.resident_bytes = note.resident_bytes;
		base.keeps_pages = note.keeps_pages;
	}
	lookout_tell(lookout, &base, context);
}
