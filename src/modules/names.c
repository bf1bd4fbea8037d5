#include "modules/names.h"

#include "modules/debug_info.h"
#include "modules/perf_map.h"
#include "modules/spelling.h"

#include <dwarf.h>
#include <libiberty/demangle.h>
#include <string.h>

struct source {
	struct image *image;
	struct debug_info *debug_info;
	struct perf_map *perf_map;
	unsigned checked_in_round;
};

struct symbolizer {
	GHashTable *sources;  /* by module */
	GHashTable *readable; /* by the address of a symbol in an open image */
	GStringChunk *strings;
	unsigned round;
};

static void source_close(struct source *source)
{
	g_clear_pointer(&source->debug_info, debug_info_free);
	g_clear_pointer(&source->image, image_free);
}

static void source_free(void *data)
{
	struct source *source = data;
	source_close(source);
	perf_map_free(source->perf_map);
	g_free(source);
}

struct symbolizer *symbolizer_new(void)
{
	struct symbolizer *symbolizer = g_new(struct symbolizer, 1);
	*symbolizer = (struct symbolizer){ g_hash_table_new_full(NULL, NULL, NULL, source_free),
					   g_hash_table_new(NULL, NULL), g_string_chunk_new(1 << 16), 1 };
	return symbolizer;
}

void symbolizer_free(struct symbolizer *symbolizer)
{
	if (!symbolizer)
		return;
	g_hash_table_destroy(symbolizer->sources);
	g_hash_table_destroy(symbolizer->readable);
	g_string_chunk_free(symbolizer->strings);
	g_free(symbolizer);
}

void symbolizer_refresh(struct symbolizer *symbolizer)
{
	symbolizer->round++;
}

static struct source *source_of(struct symbolizer *symbolizer, const struct module *module)
{
	struct source *source = g_hash_table_lookup(symbolizer->sources, module);
	if (!source) {
		source = g_new0(struct source, 1);
		source->perf_map = module->path ? NULL : perf_map_new();
		g_hash_table_insert(symbolizer->sources, (void *)module, source);
	}
	if (source->perf_map) {
		if (source->checked_in_round != symbolizer->round)
			perf_map_update(source->perf_map, module);
		source->checked_in_round = symbolizer->round;
		return source;
	}
	if (source->image && image_is_stale(source->image)) {
		g_hash_table_remove_all(symbolizer->readable);
		source_close(source);
	}
	if (!source->image && (source->image = image_open(module, true)))
		source->debug_info = debug_info_new(source->image);
	return source;
}

static const char *keep(struct symbolizer *symbolizer, const char *text)
{
	return text ? g_string_chunk_insert_const(symbolizer->strings, text) : NULL;
}

/** libiberty does not know C++20's constraints, which come among template arguments or behind the name. */
static char *demangle_in_part(const char *name)
{
	enum { MAX_NAME_BYTES = 1024 };
	char *demangled = cplus_demangle_v3(name, DMGL_ANSI);
	for (size_t end = strnlen(name, MAX_NAME_BYTES); !demangled && end-- > 0;) {
		if (name[end] != 'I')
			continue;
		g_autofree char *start = g_strdup_printf("%.*s%s", (int)end, name, name[2] == 'N' ? "E" : "");
		// With parameters, it insists on having read all.
		g_autofree char *scoped = cplus_demangle_v3(start, DMGL_ANSI | DMGL_PARAMS);
		demangled = scoped ? g_strconcat(scoped, "<...>", NULL) : NULL;
	}
	return demangled;
}

/** What a C++ module owns is demangled as name@module. */
static char *without_modules(char *name)
{
	for (char *mark = name; (mark = strchr(mark, '@'));) {
		const char *rest = mark + 1 + strspn(mark + 1, G_CSET_a_2_z G_CSET_A_2_Z G_CSET_DIGITS "_.");
		memmove(mark, rest, strlen(rest) + 1);
	}
	return name;
}

char *symbol_readable(const char *symbol)
{
	static const char *const tails[] = { "@",         ".cold",       ".part.", ".isra.",  ".constprop.",
					     ".lto_priv", ".localalias", ".llvm.", ".__uniq." };
	if (!symbol || !*symbol)
		return NULL;
	g_autofree char *name = g_strdup(symbol);
	for (size_t i = 0; i < G_N_ELEMENTS(tails) && strpbrk(name, ".@"); i++) {
		// Rust's older mangling writes "::" as "..".
		char *tail = g_strrstr(name + 1, tails[i]);
		while (tail && tail > name + 1 && *tail == '@' && tail[-1] == '@')
			tail--;
		if (tail && tail[-1] != '.')
			*tail = '\0';
	}
	char *demangled = cplus_demangle(name, DMGL_AUTO | DMGL_PARAMS | DMGL_ANSI);
	if (!demangled && g_str_has_prefix(name, "_Z"))
		demangled = demangle_in_part(name);
	return demangled ? without_modules(demangled) : g_steal_pointer(&name);
}

static const char *readable_name(struct symbolizer *symbolizer, const char *symbol)
{
	const char *known = g_hash_table_lookup(symbolizer->readable, symbol);
	if (!known) {
		g_autofree char *name = symbol_readable(symbol);
		known = keep(symbolizer, name);
		g_hash_table_insert(symbolizer->readable, (void *)symbol, (void *)known);
	}
	return known;
}

static const char *string_attribute(Dwarf_Die *die, unsigned name)
{
	Dwarf_Attribute attribute;
	return dwarf_formstring(dwarf_attr_integrate(die, name, &attribute));
}

static Dwarf_Word number_attribute(Dwarf_Die *die, unsigned name, Dwarf_Word otherwise)
{
	Dwarf_Attribute attribute;
	Dwarf_Word value = 0;
	return dwarf_formudata(dwarf_attr(die, name, &attribute), &value) == 0 ? value : otherwise;
}

static const char *function_name(struct symbolizer *symbolizer, Dwarf_Die *die)
{
	// In C, a linkage name is an internal alias such as __GI_strdup.
	const char *linkage = string_attribute(die, DW_AT_linkage_name);
	if (!linkage)
		linkage = string_attribute(die, DW_AT_MIPS_linkage_name);
	if (linkage && (g_str_has_prefix(linkage, "_Z") || g_str_has_prefix(linkage, "_R")))
		return readable_name(symbolizer, linkage);
	return keep(symbolizer, string_attribute(die, DW_AT_name));
}

static const char *file_path(struct symbolizer *symbolizer, Dwarf_Die *unit, const char *file)
{
	const char *folder = string_attribute(unit, DW_AT_comp_dir);
	if (!file || file[0] == '/' || !folder || folder[0] != '/')
		return keep(symbolizer, file);
	g_autofree char *path = g_build_filename(folder, file, NULL);
	return keep(symbolizer, path);
}

/** Appends the inlined calls, and leaves in @frame the place in the function that holds them. */
static void add_inlined(struct symbolizer *symbolizer, struct code_place *place, struct source_frame *frame,
			GArray *frames)
{
	int line = 0;
	if (place->line && dwarf_lineno(place->line, &line) == 0) {
		frame->file = file_path(symbolizer, &place->unit, dwarf_linesrc(place->line, NULL, NULL));
		frame->line = (uint32_t)MAX(line, 0);
	}
	Dwarf_Files *files = NULL;
	dwarf_getsrcfiles(&place->unit, &files, NULL);
	for (size_t i = place->scope_count; i-- > 1;) {
		Dwarf_Die *call = &place->scopes[i];
		frame->function = function_name(symbolizer, call);
		g_array_append_val(frames, *frame);
		const char *file =
			dwarf_filesrc(files, number_attribute(call, DW_AT_call_file, SIZE_MAX), NULL, NULL);
		frame->file = file_path(symbolizer, &place->unit, file);
		frame->line = (uint32_t)number_attribute(call, DW_AT_call_line, 0);
	}
	frame->function = place->scope_count ? function_name(symbolizer, &place->scopes[0]) : NULL;
}

void symbolizer_lookup(struct symbolizer *symbolizer, const struct location *location, GArray *frames)
{
	if (location->marks)
		return;
	struct source *source = source_of(symbolizer, location->module);
	struct source_frame frame = {};
	if (source->perf_map) {
		frame.function = keep(symbolizer, perf_map_find(source->perf_map, location->address));
	} else if (source->image) {
		struct code_place place;
		if (debug_info_find(source->debug_info, location->address, &place))
			add_inlined(symbolizer, &place, &frame, frames);
		const struct symbol *symbol = image_function_at(source->image, location->address);
		if (symbol)
			frame.function = readable_name(symbolizer, symbol->name);
	}
	g_array_append_val(frames, frame);
}

bool function_is_called(const char *function, const char *wanted)
{
	size_t length = strlen(wanted);
	for (const char *at = function; function && (at = strstr(at, wanted)); at++) {
		// A template's name comes after its return type.
		bool starts = at == function || at[-1] == ' ' || at[-1] == ':';
		bool in_parameters = memchr(function, '(', (size_t)(at - function)) && at[-1] != ':';
		if (starts && !in_parameters && !memchr(function, '<', (size_t)(at - function)) &&
		    (!at[length] || strchr("(<[", at[length])))
			return true;
	}
	return false;
}

char *name_in_module(const struct loaded_module *module, remote_addr address)
{
	GElf_Off offset = 0;
	GElf_Sym symbol;
	address -= module->bias;
	const char *name =
		dwfl_module_addrinfo(image_dwfl(module->image), address, &offset, &symbol, NULL, NULL, NULL);
	if (name && *name && offset < symbol.st_size)
		return symbol_readable(name);
	g_autofree char *file = g_path_get_basename(module->module->path);
	return g_strdup_printf("%s+%#lx", file, address);
}

struct function_cursor {
	const struct space *space;
	size_t module, symbol;
};

/** The readable name of the next function in any module, or NULL after the last. */
static char *next_function(struct function_cursor *cursor)
{
	for (const struct loaded_module *module; (module = space_module(cursor->space, cursor->module));
	     cursor->module++, cursor->symbol = 0) {
		size_t count = 0;
		const struct symbol *symbols = image_functions(module->image, &count);
		while (cursor->symbol < count) {
			char *name = symbol_readable(symbols[cursor->symbol++].name);
			if (name)
				return name;
		}
	}
	return NULL;
}

char *functions_near(const struct space *space, const char *wanted)
{
	enum { SUGGESTIONS = 3 };
	char *names[SUGGESTIONS + 1] = { NULL };
	size_t distances[SUGGESTIONS] = { SIZE_MAX, SIZE_MAX, SIZE_MAX };
	struct function_cursor cursor = { .space = space };
	for (char *name; (name = next_function(&cursor)); g_free(name)) {
		name[strcspn(name, "(")] = '\0';
		const char *scope = strstr(wanted, "::") ? NULL : g_strrstr(name, "::");
		size_t distance = spelling_distance(wanted, scope ? scope + 2 : name), at = SUGGESTIONS;
		while (at > 0 && distance < distances[at - 1])
			at--;
		if (at == SUGGESTIONS || g_strv_contains((const char *const *)names, name))
			continue;
		g_free(names[SUGGESTIONS - 1]);
		memmove(names + at + 1, names + at, (SUGGESTIONS - 1 - at) * sizeof *names);
		memmove(distances + at + 1, distances + at, (SUGGESTIONS - 1 - at) * sizeof *distances);
		names[at] = g_steal_pointer(&name);
		distances[at] = distance;
	}
	char *list = names[0] ? g_strjoinv(", ", names) : NULL;
	for (size_t i = 0; i < SUGGESTIONS; i++)
		g_free(names[i]);
	return list;
}

bool functions_have(const struct space *space, const char *wanted)
{
	struct function_cursor cursor = { .space = space };
	bool found = false;
	for (char *name; !found && (name = next_function(&cursor)); g_free(name))
		found = function_is_called(name, wanted);
	return found;
}
