/* Custom allocators that the user has named with --pool. */
#pragma once

#include "allocators/entry_points.h"
#include "probes/probes.h"

enum { MAX_POOLS = 8 };

struct pool_function {
	struct signature signature;
	char *name;   /* as it was given, without its module; NULL for module+offset */
	char *module; /* NULL for any */
	remote_addr offset;
	char *text; /* as it was given */
};

struct pool {
	const char *name; /* interned */
	GPtrArray *functions;
	bool resets, by_thread;
};

/** Adds the pool that @spec describes to @pools. */
bool pools_parse(GPtrArray *pools, const char *spec, GError **error);
void pool_free(void *pool);

/** Asks for probes on those of the functions that @module has, and adds them to the set @found. */
bool pools_probe(const GPtrArray *pools, struct probes *probes, const struct loaded_module *module,
		 GHashTable *found, GError **error);
/** Fails, with near matches, for a function that is not in @found and that names no module which is yet to
 * come. */
bool pools_check_found(const GPtrArray *pools, const struct space *space, GHashTable *found, bool has_children,
		       GError **error);
