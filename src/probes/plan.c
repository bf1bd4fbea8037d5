/* Works out, while the target runs, how each wanted function is to be probed. */
#include "probes/engine.h"

void placement_free(void *data)
{
	struct placement *placement = data;
	if (placement->probes)
		g_array_unref(placement->probes);
	if (placement->added)
		g_array_unref(placement->added);
	g_array_unref(placement->borrowed_frames);
	g_free(placement);
}

static struct placement *add_placement(struct probes *probes, const struct loaded_module *module)
{
	struct placement *placement = g_new0(struct placement, 1);
	placement->module = module;
	placement->borrowed_frames = g_array_new(FALSE, FALSE, sizeof(struct arch_borrowed_frame));
	g_ptr_array_add(probes->placements, placement);
	return placement;
}

void plan_module_change(void *data, const struct loaded_module *module, bool loaded)
{
	struct probes *probes = data;
	unwinder_forget(probes->unwinder, module->range);
	if (loaded) {
		add_placement(probes, module);
		g_hash_table_insert(probes->taken, (void *)module,
				    g_array_new(FALSE, FALSE, sizeof(struct remote_range)));
		return;
	}
	probes->setup.client.module_unloaded(probes->setup.client.data, module);
	probes->engine->code_changed(probes, module->range);
	changes_forget(probes->changes, probes->target, module->range);
	g_hash_table_remove(probes->taken, module);
	for (guint i = probes->placements->len; i-- > 0;) {
		const struct placement *placement = probes->placements->pdata[i];
		if (placement->module != module)
			continue;
		if (placement->stubs.end)
			g_array_append_val(probes->orphans, placement->stubs);
		g_ptr_array_remove_index(probes->placements, i);
	}
}

GArray *plan_taken(const struct probes *probes, const struct loaded_module *module)
{
	return g_hash_table_lookup(probes->taken, module);
}

void probes_add(struct probes *probes, const struct loaded_module *module, const void *group,
		const struct probe_request *request)
{
	struct placement *placement = NULL;
	for (guint i = 0; i < probes->placements->len; i++) {
		struct placement *other = probes->placements->pdata[i];
		if (other->module == module && other->group == group && !other->probes)
			placement = other;
	}
	if (!placement) {
		placement = add_placement(probes, module);
		placement->group = group;
		placement->added = g_array_new(FALSE, FALSE, sizeof *request);
	}
	g_array_append_vals(placement->added, request, 1);
	probes->has_additions = true;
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

/** A module that is loaded again keeps the ids of its survey. */
static bool id_for(struct probes *probes, const struct placement *placement,
		   const struct probe_request *request, uint16_t *id, GError **error)
{
	void *known = NULL;
	if (!g_hash_table_lookup_extended(probes->ids, request, NULL, &known)) {
		if (probes->table->len == RECORDER_MAX_PROBES)
			return fail(error, ERROR_FAILED, "more than %d functions would have to be probed",
				    RECORDER_MAX_PROBES);
		known = GUINT_TO_POINTER(probes->table->len);
		const struct location marker = { .module = placement->module->module,
						 .address = request->function.start,
						 .marks = request->spec,
						 .call = request->symbol };
		struct probe probe = { .spec = request->spec, .symbol = request->symbol };
		probe.marker = catalog_intern(surveys_catalog(probes->surveys), marker);
		g_array_append_val(probes->table, probe);
		if (!placement->added)
			g_hash_table_insert(probes->ids, (void *)request, known);
	}
	*id = (uint16_t)GPOINTER_TO_UINT(known);
	probe_by_id(probes, *id)->function =
		(struct remote_range){ request->function.start + placement->module->bias,
				       request->function.end + placement->module->bias };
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
		if (!spec->waits && !spec->optional)
			g_array_append_val(probed->ids, id);
	}
	g_ptr_array_add(probes->probed, probed);
}

/** Returns NULL, or why it cannot be done. */
static const char *plan_function(const struct probes *probes, const struct placement *placement,
				 const struct probe_request *request, struct arch_entry_plan *plan)
{
	GArray *taken = plan_taken(probes, placement->module);
	struct arch_code code = code_of(placement, request->function);
	bool jumps = probes->setup.kind == PROBES_JUMP;
	const char *obstacle = probes->engine->plan(&code, request->function, taken, plan);
	// Applications have functions such as `return false;`, and -Os leaves no padding between them.
	return obstacle && jumps && placement->added &&
			       arch_overhang_plan(&code, request->function, taken, plan)
		       ? NULL
		       : obstacle;
}

static bool is_wanted(const struct probes *probes, const struct probe_spec *spec)
{
	return !(spec->guards_recorder && probes->setup.kind != PROBES_JUMP) &&
	       !(spec->execs && !probes->setup.client.before_exec) &&
	       !(spec->needs_every_block && probes->setup.sample_bytes);
}

static int highest_first(const void *left, const void *right)
{
	remote_addr a = ((const struct probe_request *)left)->function.start,
		    b = ((const struct probe_request *)right)->function.start;
	return (a < b) - (a > b);
}

static bool plan_module(struct probes *probes, struct placement *placement, GError **error)
{
	const struct loaded_module *module = placement->module;
	// A jump that overhangs its function depends on what becomes of the next one.
	if (placement->added)
		g_array_sort(placement->added, highest_first);
	else if (!probes->setup.client.module_loaded(probes->setup.client.data, probes, module, error))
		return false;
	placement->survey = surveys_get(probes->surveys, module);
	placement->probes = g_array_new(FALSE, FALSE, sizeof(struct planned_probe));
	const GArray *requests = placement->added ? placement->added : placement->survey->requests;
	bool any_throws = false;
	for (guint i = 0; i < requests->len; i++) {
		const struct probe_request *request = &g_array_index(requests, struct probe_request, i);
		if (!is_wanted(probes, request->spec))
			continue;
		struct planned_probe planned = {};
		const char *obstacle = plan_function(probes, placement, request, &planned.plan);
		// A static program has its allocator from the start; only a dynamic one depends on its loader's
		// probe.
		bool dispensable =
			request->spec->optional ||
			(request->spec == &loader_spec && placement->survey->allocator && module->is_program);
		if (obstacle && (dispensable || (!placement->added && is_forwarder(placement, request)))) {
			g_hash_table_add(probes->missed,
					 GSIZE_TO_POINTER(request->function.start + module->bias));
			continue;
		}
		if (obstacle)
			return fail(error, ERROR_FAILED, "cannot put a %s probe on %s in %s: %s%s",
				    probes->engine->name, request->symbol, module->module->path, obstacle,
				    probes->engine->remedy);
		if (!id_for(probes, placement, request, &planned.id, error))
			return false;
		if (probes->setup.kind == PROBES_JUMP && placement->added && request->spec->may_throw)
			planned.stack_args = stack_args_of(module->image, request->function);
		placement->passes_arguments |= planned.stack_args.reach_bytes != 0;
		g_array_append_val(placement->probes, planned);
		any_throws |= request->spec->may_throw;
	}
	if (placement->survey->allocator && !placement->added)
		list_allocator(probes, placement);
	if (any_throws && probes->engine->prepare)
		probes->engine->prepare(probes, placement);
	return true;
}

static bool plan_new_placements(struct probes *probes, GError **error)
{
	for (guint i = 0; i < probes->placements->len; i++) {
		struct placement *placement = probes->placements->pdata[i];
		if (!placement->probes && !plan_module(probes, placement, error))
			return false;
	}
	return true;
}

bool plan_modules(struct probes *probes, GPtrArray *waiting, GError **error)
{
	if (!space_refresh(probes->space, error) || !plan_new_placements(probes, error))
		return false;
	if (!probes->program_is_loaded && !probes_await_loader(probes)) {
		probes->program_is_loaded = true;
		if (!probes->setup.client.program_loaded(probes->setup.client.data, probes, error) ||
		    !plan_new_placements(probes, error))
			return false;
	}
	probes->has_additions &= !waiting;
	for (guint i = 0; waiting && i < probes->placements->len; i++) {
		struct placement *placement = probes->placements->pdata[i];
		if (!placement->placed && placement->probes->len)
			g_ptr_array_add(waiting, placement);
	}
	return true;
}
