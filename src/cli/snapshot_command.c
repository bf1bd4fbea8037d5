/* One look at a process that is not traced, stopped or written to. */
#include "cli/commands.h"
#include "cli/session.h"

static json_t *look(const struct options *options, struct target *target, struct space *space,
		    struct catalog *catalog, GError **error)
{
	struct surveys *surveys = surveys_new(catalog, allocators_survey);
	struct lookout *lookout = lookout_new(target, catalog, NULL, NULL);
	const struct loaded_module *module = NULL;
	for (size_t i = 0; (module = space_module(space, i)); i++)
		lookout_add_module(lookout, NULL, module, surveys_get(surveys, module));
	lookout_refresh(lookout, NULL, true);
	struct census *census =
		census_new(target, lookout, NULL, NULL, own_memory_room(default_memory_limit()));
	census_take(census);
	json_t *facts = NULL;
	if (census->succeeded) {
		census_close(census);
		facts = census_facts(census, &(struct hook_namer){ facts_name_at, NULL, space }, false);
		json_object_update_new(facts, facts_of_moment("snapshot", 0));
		json_object_set_new(facts, "process", facts_of_program(target));
	} else {
		g_set_error(error, MEMSPY_ERROR, ERROR_FAILED, "process %d ended while it was being read",
			    options->pid);
	}
	census_free(census);
	lookout_free(lookout);
	surveys_free(surveys);
	return facts;
}

int snapshot_command(const struct options *options, GError **error)
{
	struct target *target = target_check(options->pid, error) ? target_observe(options->pid, error) : NULL;
	if (!target)
		return EXIT_MEMSPY_FAILED;
	raise_file_limit();
	struct catalog *catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, options->debug_files);
	struct space *space = space_new(target, catalog, NULL, NULL);
	g_autoptr(snapshot) snap = snapshot_new();
	snap->count = 1;
	snap->facts = space_refresh(space, error) ? look(options, target, space, catalog, error) : NULL;
	space_free(space);
	catalog_free(catalog);
	target_free(target);
	return snap->facts && print_snapshot(options, snap, error) ? 0 : EXIT_MEMSPY_FAILED;
}
