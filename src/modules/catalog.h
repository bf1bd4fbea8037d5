/* The modules and code locations of all targets, each held once. For the tracing thread alone. */
#pragma once

#include "modules/debug_file.h"
#include "modules/image.h"

/** A place in code, named by its module, so that it means the same after that has been unloaded. */
struct location {
	const struct module *module;
	remote_addr address; /* within the module, inside the instruction that made the call */
	bool in_allocator;
	bool ends_handler; /* a signal handler returns here */
	/* If set, this is no frame but marks a probed call that has not returned: its probe_spec and its name.
	 */
	const void *marks;
	const char *call;
};

struct catalog;

/** Ids below @first_id are left to the caller, and none reaches @id_limit. Borrows @debug_files. */
struct catalog *catalog_new(uint32_t first_id, uint32_t id_limit, const GArray *debug_files);
void catalog_free(struct catalog *catalog);

/** A descriptor for the root directory of @target, which the catalog owns. */
int catalog_root(struct catalog *catalog, const struct target *target);
/** The module behind @mapping, or NULL if that is no ELF file. */
const struct module *catalog_module(struct catalog *catalog, const struct target *target, int root_fd,
				    const struct maps *maps, const struct mapping *mapping);
/** A new stand-in module for the code that @target makes at run time. */
const struct module *catalog_generated_code(struct catalog *catalog, const struct target *target, int root_fd);
struct image *catalog_image(const struct catalog *catalog, const struct module *module);
/** Every `struct module` that is a file. */
GList *catalog_modules(const struct catalog *catalog);
/** Whether any module has matched @file. */
bool catalog_uses_debug_file(const struct catalog *catalog, const struct debug_file *file);

/** The id of @location, or 0 if there are too many. */
uint32_t catalog_intern(struct catalog *catalog, struct location location);
/** One more than the highest id. */
uint32_t catalog_location_count(const struct catalog *catalog);
/** Valid until the next catalog_intern(). An id that was left to the caller has no module. */
const struct location *catalog_location(const struct catalog *catalog, uint32_t id);
