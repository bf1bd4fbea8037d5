/* Reads 'alloc=ngx_palloc(pool,size) reset=ngx_destroy_pool(pool) scope=thread'. */
#include "allocators/pools.h"

#include <string.h>

#define BLANKS " \t\r\n"

enum { PARAM_SIZE, PARAM_COUNT, PARAM_PTR, PARAM_POOL, PARAMS };
static const char *const parameter_names[PARAMS] = { "size", "count", "ptr", "pool" };

static const struct role {
	const char *key;
	enum operation operation;
	unsigned needed, allowed;
} roles[] = {
	{ "alloc", OP_ALLOC, 1 << PARAM_SIZE, 1 << PARAM_COUNT },
	{ "free", OP_FREE, 1 << PARAM_PTR, 1 << PARAM_SIZE | 1 << PARAM_COUNT },
	{ "realloc", OP_RESIZE, 1 << PARAM_SIZE | 1 << PARAM_PTR, 1 << PARAM_COUNT },
	{ "reset", OP_RESET, 0, 0 },
};

static void function_free(void *data)
{
	struct pool_function *function = data;
	g_free(function->name);
	g_free(function->module);
	g_free(function->text);
	g_free(function);
}

void pool_free(void *data)
{
	struct pool *pool = data;
	g_ptr_array_unref(pool->functions);
	g_free(pool);
}

static bool parse_parameters(const char *list, const struct role *role, uint8_t at[PARAMS], uint8_t *count,
			     GError **error)
{
	g_auto(GStrv) names = g_strsplit(list[strspn(list, BLANKS)] ? list : "", ",", -1);
	*count = (uint8_t)MIN(g_strv_length(names), ARCH_REGISTER_ARGS);
	for (size_t place = 0; names[place]; place++) {
		const char *name = g_strstrip(names[place]);
		size_t i = 0;
		while (i < PARAMS && g_ascii_strcasecmp(name, parameter_names[i]) != 0)
			i++;
		if (i == PARAMS && strcmp(name, "_") != 0 && g_ascii_strcasecmp(name, "void") != 0)
			return fail(error, ERROR_USAGE, "'%s' is not size, count, ptr, pool or _", name);
		if (i < PARAMS && (at[i] || !((role->needed | role->allowed | 1 << PARAM_POOL) >> i & 1)))
			return fail(error, ERROR_USAGE, at[i] ? "it has %s twice" : "it cannot have %s",
				    parameter_names[i]);
		if (i < PARAMS && place >= ARCH_REGISTER_ARGS)
			return fail(error, ERROR_USAGE, "%s must be among its first %d arguments",
				    parameter_names[i], ARCH_REGISTER_ARGS);
		if (i < PARAMS)
			at[i] = (uint8_t)(ARG0 + place);
	}
	for (size_t i = 0; i < PARAMS; i++)
		if (role->needed >> i & 1 && !at[i])
			return fail(error, ERROR_USAGE, "it needs an argument named %s", parameter_names[i]);
	return true;
}

/** With blanks around its types as a demangler has them. */
static char *respaced(const char *name)
{
	g_auto(GStrv) types = g_regex_split_simple("\\s*,\\s*", name, G_REGEX_RAW, 0);
	g_autofree char *listed = g_strjoinv(", ", types);
	g_auto(GStrv) parts = g_regex_split_simple("(?<=\\()\\s+|\\s+(?=[*&)])", listed, G_REGEX_RAW, 0);
	return g_strjoinv("", parts);
}

/** "module+0x1f0", "module:name" or "name", which may have "::" in it. */
static void parse_name(struct pool_function *function)
{
	const char *text = function->text, *plus = strrchr(text, '+'), *colon = strchr(text, ':');
	char *end = NULL;
	if (plus && plus > text && g_ascii_isxdigit(plus[1]) &&
	    (function->offset = g_ascii_strtoull(plus + 1, &end, 16), !*end)) {
		function->module = g_strndup(text, (size_t)(plus - text));
	} else if (colon && colon > text && colon[1] != ':') {
		function->module = g_strndup(text, (size_t)(colon - text));
		function->name = respaced(colon + 1);
	} else {
		function->name = respaced(text);
	}
}

static bool add_function(struct pool *pool, uint8_t number, const struct role *role, const char *value,
			 GError **error)
{
	const char *open = strrchr(value, '(');
	if (!open && role->operation == OP_RESET)
		open = value + strlen(value);
	else if (!open || !g_str_has_suffix(value, ")"))
		return fail(error, ERROR_USAGE, "its arguments are missing, as in %s=NAME(%s)", role->key,
			    role->operation == OP_ALLOC  ? "size"
			    : role->operation == OP_FREE ? "ptr"
							 : "ptr,size");
	struct pool_function *function = g_new0(struct pool_function, 1);
	g_ptr_array_add(pool->functions, function);
	function->text = g_strstrip(g_strndup(value, (size_t)(open - value)));
	g_autofree char *list = *open ? g_strndup(open + 1, strlen(open) - 2) : g_strdup("");
	uint8_t at[PARAMS] = {}, count = 0;
	if (!*function->text)
		return fail(error, ERROR_USAGE, "the function's name is missing");
	if (!parse_parameters(list, role, at, &count, error))
		return false;
	parse_name(function);
	bool returns = role->needed >> PARAM_SIZE & 1;
	function->signature = (struct signature){
		{ .arg_count = MAX(count, 1),
		  .at_entry = role->operation != OP_ALLOC,
		  .at_return = returns,
		  .inner = true,
		  .nesting = NESTING_SHOWS,
		  .may_throw = returns,
		  .needed_arg = at[PARAM_PTR],
		  .size = returns ? at[PARAM_SIZE] : NO_ARG,
		  .count = returns ? at[PARAM_COUNT] : NO_ARG },
		.operation = role->operation,
		.block = at[PARAM_PTR],
		.pool = number + 1,
		.owner = at[PARAM_POOL],
	};
	pool->resets |= role->operation == OP_RESET;
	if (role->operation == OP_ALLOC && !pool->name)
		pool->name = g_intern_string(function->name ? function->name : function->text);
	return true;
}

static bool add_clause(struct pool *pool, uint8_t number, const char *key, const char *value, GError **error)
{
	for (const struct role *role = roles; role < roles + G_N_ELEMENTS(roles); role++)
		if (g_ascii_strcasecmp(key, role->key) == 0)
			return add_function(pool, number, role, value, error);
	if (g_ascii_strcasecmp(key, "scope") != 0)
		return fail(error, ERROR_USAGE, "it is not alloc, free, realloc, reset or scope");
	pool->by_thread = g_ascii_strcasecmp(value, "thread") == 0;
	return pool->by_thread || g_ascii_strcasecmp(value, "process") == 0 ||
	       fail(error, ERROR_USAGE, "it must be thread or process");
}

/** A reset that names its pool can find only the blocks whose pool was named. */
static bool settle_owners(struct pool *pool, GError **error)
{
	bool by_pool = false;
	for (guint i = 0; i < pool->functions->len; i++) {
		const struct signature *signature =
			&((const struct pool_function *)pool->functions->pdata[i])->signature;
		by_pool |= signature->operation == OP_RESET && signature->owner;
	}
	for (guint i = 0; by_pool && i < pool->functions->len; i++) {
		const struct pool_function *function = pool->functions->pdata[i];
		if (function->signature.operation == OP_ALLOC && !function->signature.owner)
			return fail(error, ERROR_USAGE, "a reset has a pool argument, so %s needs one too",
				    function->text);
	}
	return true;
}

bool pools_parse(GPtrArray *pools, const char *spec, GError **error)
{
	if (pools->len == MAX_POOLS)
		return fail(error, ERROR_USAGE, "there can be at most %d pools", MAX_POOLS);
	struct pool *pool = g_new0(struct pool, 1);
	pool->functions = g_ptr_array_new_with_free_func(function_free);
	g_ptr_array_add(pools, pool);
	// A demangled name can have blanks and commas in it, so a clause ends only where the next key starts.
	g_auto(GStrv) parts = g_regex_split_simple("(?:^|[\\s;,]+)([A-Za-z_]+)\\s*=\\s*", spec, G_REGEX_RAW, 0);
	if (!parts[0] || *g_strstrip(parts[0]))
		return fail(error, ERROR_USAGE, "'%s' is not such as 'alloc=NAME(size) free=NAME(ptr)'", spec);
	for (char **part = parts + 1; part[0]; part += 2) {
		const char *value = part[1] ? g_strstrip(part[1]) : "";
		if (!add_clause(pool, (uint8_t)(pools->len - 1), part[0], value, error)) {
			g_prefix_error(error, "%s=%s: ", part[0], value);
			return false;
		}
		if (!part[1])
			break;
	}
	if (!pool->name)
		return fail(error, ERROR_USAGE, "'%s' has no alloc function", spec);
	for (guint i = 0; i + 1 < pools->len; i++)
		if (((const struct pool *)pools->pdata[i])->name == pool->name)
			return fail(error, ERROR_USAGE, "two pools start with %s", pool->name);
	if (strcmp(pool->name, "malloc") == 0 || strcmp(pool->name, "mmap") == 0)
		return fail(error, ERROR_USAGE, "%s is a heap already", pool->name);
	return settle_owners(pool, error);
}
