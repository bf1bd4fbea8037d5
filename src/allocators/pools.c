/* Finds the functions that a pool's spec names. */
#include "allocators/pools.h"

#include "modules/cfi.h"
#include "modules/debug_info.h"
#include "modules/names.h"

#include <string.h>

static bool is_module(const struct loaded_module *module, const char *name)
{
	g_autofree char *file = g_path_get_basename(module->module->path);
	// "libfoo.so" stands for "libfoo.so.1.2" too.
	return strcmp(module->module->path, name) == 0 ||
	       (g_str_has_prefix(file, name) && (!file[strlen(name)] || file[strlen(name)] == '.'));
}

/** The last identifier of a name, which a mangled symbol has in it as it is. */
static char *bare_name(const char *name)
{
	const char *end = name + strcspn(name, "<("), *start = end;
	while (start > name && (g_ascii_isalnum(start[-1]) || start[-1] == '_'))
		start--;
	return g_strndup(start, (size_t)(end - start));
}

static bool add_request(struct probes *probes, const struct loaded_module *module, const struct pool *pool,
			const struct pool_function *function, struct remote_range range, GHashTable *taken,
			GError **error)
{
	const struct pool_function *rival = g_hash_table_lookup(taken, GSIZE_TO_POINTER(range.start));
	if (rival)
		return rival == function ||
		       fail(error, ERROR_USAGE, "--pool: %s and %s are the same code in %s", rival->text,
			    function->text, module->module->path);
	g_hash_table_insert(taken, GSIZE_TO_POINTER(range.start), (void *)function);
	probes_add(
		probes, module, pool,
		&(struct probe_request){ &function->signature.spec, g_intern_string(function->text), range });
	return true;
}

/** clang drops a constant argument of a static function, and keeps its name. */
static bool check_convention(const struct loaded_module *module, const struct pool_function *function,
			     remote_addr start, GError **error)
{
	struct debug_info *info = debug_info_new(module->image);
	bool departs = debug_info_departs_from_abi(info, start);
	debug_info_free(info);
	g_autofree char *file = g_path_get_basename(module->module->path);
	return !departs || fail(error, ERROR_USAGE,
				"--pool: %s is compiled to take its arguments in other places than usual; if "
				"some are only left out, name it %s+%#lx, with those that it has",
				function->text, file, start);
}

static bool probe_function(struct probes *probes, const struct loaded_module *module, const struct pool *pool,
			   const struct pool_function *function, GHashTable *taken, GHashTable *found,
			   GError **error)
{
	if (!function->name) {
		struct remote_range range = cfi_function_from(module->image, function->offset);
		g_hash_table_add(found, (void *)function);
		return range.start < range.end
			       ? add_request(probes, module, pool, function, range, taken, error)
			       : fail(error, ERROR_USAGE, "--pool: no function starts at %s", function->text);
	}
	g_autofree char *bare = bare_name(function->name), *first = NULL;
	size_t count = 0;
	const struct symbol *symbols = image_functions(module->image, &count);
	for (const struct symbol *symbol = symbols; symbol < symbols + count; symbol++) {
		g_autofree char *name = strstr(symbol->name, bare) ? symbol_readable(symbol->name) : NULL;
		if (!name || (!symbol_is(symbol, function->name) && !function_is_called(name, function->name)))
			continue;
		// A compiler's copy of a function may take other arguments, and its cold part takes none.
		const char *copy = strstr(symbol->name, ".constprop.");
		copy = copy ? copy : strstr(symbol->name, ".isra.");
		if (strstr(symbol->name, ".cold") || (strstr(symbol->name, ".part.") && !copy))
			continue;
		if (copy && strcmp(symbol->name, function->name) != 0)
			return fail(error, ERROR_USAGE,
				    "--pool: the compiler has made a copy of %s, %s, whose arguments may "
				    "differ; name "
				    "it so, with the arguments that it has",
				    function->text, symbol->name);
		if (!copy && !check_convention(module, function, symbol->range.start, error))
			return false;
		if (first && strcmp(first, name) != 0)
			return fail(error, ERROR_USAGE, "--pool: %s could be %s or %s; give the whole name",
				    function->text, first, name);
		if (!first)
			first = g_strdup(name);
		g_hash_table_add(found, (void *)function);
		if (!add_request(probes, module, pool, function, symbol->range, taken, error))
			return false;
	}
	return true;
}

bool pools_probe(const GPtrArray *pools, struct probes *probes, const struct loaded_module *module,
		 GHashTable *found, GError **error)
{
	g_autoptr(GHashTable) taken = g_hash_table_new(NULL, NULL);
	for (guint i = 0; i < pools->len; i++) {
		const struct pool *pool = pools->pdata[i];
		for (guint j = 0; j < pool->functions->len; j++) {
			const struct pool_function *function = pool->functions->pdata[j];
			if ((!function->module || is_module(module, function->module)) &&
			    !probe_function(probes, module, pool, function, taken, found, error))
				return false;
		}
	}
	return true;
}

bool pools_check_found(const GPtrArray *pools, const struct space *space, GHashTable *found, bool has_children,
		       GError **error)
{
	for (guint i = 0; i < pools->len; i++) {
		const struct pool *pool = pools->pdata[i];
		for (guint j = 0; j < pool->functions->len; j++) {
			const struct pool_function *function = pool->functions->pdata[j];
			bool may_come = function->module && (has_children || strstr(function->module, ".so"));
			const struct loaded_module *module = NULL;
			for (size_t k = 0; may_come && (module = space_module(space, k)); k++)
				may_come = !is_module(module, function->module);
			if (may_come || g_hash_table_contains(found, function))
				continue;
			g_autofree char *near = function->name ? functions_near(space, function->name) : NULL;
			return fail(error, ERROR_USAGE, "--pool: the program has no function %s%s%s",
				    function->text,
				    near ? "; it has "
					 : " (it may be inlined or stripped; for a plugin, write "
					   "libNAME.so:FUNCTION)",
				    near ? near : "");
		}
	}
	return true;
}
