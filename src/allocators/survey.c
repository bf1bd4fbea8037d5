/* Matches a module's symbols with the tables. */
#include "allocators/entry_points.h"
#include "allocators/jemalloc.h"

#include <string.h>

enum { MAX_NAME_BYTES = 64 };

/** An allocator of its own comes before the libc that it is linked with. */
static const struct allocator *const allocators[] = {
	&jemalloc_allocator, &mimalloc_allocator, &tcmalloc_allocator, &glibc_allocator, &musl_allocator,
};

/** A prefix counts only in the allocator that uses it: other programs have a je_free() or tc_free() of their
 * own. */
static const struct prefix {
	const char *text;
	const struct allocator *allocator;
} prefixes[] = {
	{ "", NULL },
	{ "je_", &jemalloc_allocator },
	{ "_rjem_", &jemalloc_allocator },
	{ "mi_", &mimalloc_allocator },
	{ "tc_", &tcmalloc_allocator },
};

static const char *joined(const char *prefix, const char *name)
{
	g_autofree char *full = g_strconcat(prefix, name, NULL);
	return g_intern_string(full);
}

static void want(GHashTable *wanted, const char *prefix, const char *name)
{
	g_hash_table_add(wanted, (void *)joined(prefix, name));
}

static void want_table(GHashTable *wanted, const char *prefix, const struct entry_point *table)
{
	for (; table && table->name; table++)
		want(wanted, prefix, table->name);
}

/** Every name that any table could ask for. */
static GHashTable *wanted_names(void)
{
	static GHashTable *wanted;
	if (wanted)
		return wanted;
	wanted = g_hash_table_new(g_str_hash, g_str_equal);
	want_table(wanted, "", cxx_operators);
	want_table(wanted, "", mapping_functions);
	want_table(wanted, "", libc_mapping_functions);
	for (size_t p = 0; p < G_N_ELEMENTS(prefixes); p++) {
		want_table(wanted, prefixes[p].text, malloc_family);
		for (size_t a = 0; a < G_N_ELEMENTS(allocators); a++) {
			if (prefixes[p].allocator && prefixes[p].allocator != allocators[a])
				continue;
			want_table(wanted, prefixes[p].text, allocators[a]->extras);
			for (const char *const *marker = allocators[a]->markers; *marker; marker++)
				want(wanted, prefixes[p].text, *marker);
		}
	}
	return wanted;
}

struct search {
	GHashTable *found; /* name to struct symbol */
	struct survey *survey;
};

static void collect(const struct loaded_module *module, struct search *search)
{
	size_t count = 0;
	const struct symbol *functions = image_functions(module->image, &count);
	for (const struct symbol *symbol = functions; symbol < functions + count; symbol++) {
		// Nearly all of a large C++ program's symbols are turned away here.
		if (symbol->name[0] == '_' && symbol->name[1] == 'Z' && symbol->name[2] != 'n' &&
		    symbol->name[2] != 'd')
			continue;
		// The part of a function that a compiler has split off has its name and a suffix.
		char name[MAX_NAME_BYTES];
		size_t length = strcspn(symbol->name, "@.");
		if (length >= sizeof name)
			continue;
		memcpy(name, symbol->name, length);
		name[length] = '\0';
		char *key = g_hash_table_lookup(wanted_names(), name);
		if (!key)
			continue;
		if (g_str_has_prefix(name, "_Zn"))
			g_array_append_val(search->survey->plumbing, symbol->range);
		const struct symbol *rival = g_hash_table_lookup(search->found, key);
		if (symbol->name[length] != '.' && (!rival || (rival->local && !symbol->local)))
			g_hash_table_insert(search->found, key, (void *)symbol);
	}
}

static const struct symbol *find(const struct search *search, const char *prefix, const char *name)
{
	g_autofree char *full = g_strconcat(prefix, name, NULL);
	return g_hash_table_lookup(search->found, full);
}

static bool has_allocator(const struct search *search, const struct allocator *allocator)
{
	for (size_t p = 0; p < G_N_ELEMENTS(prefixes); p++)
		for (const char *const *marker = allocator->markers; *marker; marker++)
			if ((!prefixes[p].allocator || prefixes[p].allocator == allocator) &&
			    find(search, prefixes[p].text, *marker))
				return true;
	return false;
}

static void request(struct search *search, const char *prefix, const struct entry_point *entry,
		    const struct symbol *symbol)
{
	const struct probe_spec *spec = &entry->signature->spec;
	GArray *requests = search->survey->requests;
	for (guint i = 0; i < requests->len; i++) {
		struct probe_request *alias = &g_array_index(requests, struct probe_request, i);
		if (alias->function.start == symbol->range.start) {
			if (spec->may_throw)
				alias->spec = spec;
			return;
		}
	}
	struct probe_request made = { spec, joined(prefix, entry->name), symbol->range };
	g_array_append_val(requests, made);
	if (!spec->inner)
		g_array_append_val(search->survey->plumbing, symbol->range);
}

/** Returns whether it has found any. */
static bool request_table(struct search *search, const char *prefix, const struct entry_point *table,
			  bool local_too)
{
	bool any = false;
	for (; table && table->name; table++) {
		const struct symbol *symbol = find(search, prefix, table->name);
		if (symbol && (local_too || !symbol->local)) {
			request(search, prefix, table, symbol);
			any |= !table->signature->spec.inner;
		}
	}
	return any;
}

static bool request_allocator(struct search *search, const struct allocator *allocator)
{
	bool any = false;
	for (size_t p = 0; p < G_N_ELEMENTS(prefixes); p++) {
		if (prefixes[p].allocator && prefixes[p].allocator != allocator)
			continue;
		any |= request_table(search, prefixes[p].text, malloc_family, true);
		any |= request_table(search, prefixes[p].text, allocator->extras, true);
	}
	return any;
}

struct version_search {
	const struct image *image;
	const char *version;
};

static void search_version(void *job, void *)
{
	struct version_search *search = job;
	search->version = jemalloc_find_version(search->image);
}

void allocators_survey(const struct loaded_module *module, struct survey *survey)
{
	g_autoptr(GHashTable) found = g_hash_table_new(g_str_hash, g_str_equal);
	struct search search = { found, survey };
	// A large program's constants take as long to search as its symbols, and it waits for both.
	struct version_search sign = { module->image, NULL };
	GThreadPool *searcher = module->is_program ? helper_start(search_version, &sign) : NULL;
	collect(module, &search);
	if (searcher)
		helper_finish(searcher);
	const struct symbol *plain_malloc = find(&search, "", "malloc");
	bool own_operators = false;
	for (size_t a = 0; a < G_N_ELEMENTS(allocators); a++) {
		if (!has_allocator(&search, allocators[a]))
			continue;
		survey->is_libc |= allocators[a]->is_libc;
		if (request_allocator(&search, allocators[a]) && !survey->allocator) {
			survey->allocator = allocators[a]->name;
			survey->allocator_is_libc = allocators[a]->is_libc;
			own_operators = !allocators[a]->is_libc;
		}
	}
	// Neither a lone private function with one of these names is an allocator, nor the loader's stopgap.
	bool whole_family = plain_malloc && find(&search, "", "free");
	if (!survey->allocator && !module->is_interpreter && (plain_malloc || find(&search, "", "free")) &&
	    request_table(&search, "", malloc_family, whole_family)) {
		survey->allocator = "custom";
		own_operators = plain_malloc;
	}
	if (survey->allocator ? !survey->allocator_is_libc : module->is_program)
		survey->jemalloc_version = searcher ? sign.version : jemalloc_find_version(module->image);
	if (survey->jemalloc_version && survey->allocator)
		survey->allocator = jemalloc_allocator.name;
	if (own_operators)
		request_table(&search, "", cxx_operators, true);
	if (survey->is_libc)
		request_table(&search, "", libc_mapping_functions, true);
	if (survey->allocator || survey->is_libc)
		request_table(&search, "", mapping_functions, survey->is_libc);
	g_autofree char *file = g_path_get_basename(module->module->path);
	survey->is_only_allocator = own_operators && !module->is_program && strstr(file, "malloc");
}
