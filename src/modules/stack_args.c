#include "modules/stack_args.h"

#include "modules/cfi.h"
#include "modules/debug_info.h"

enum { MAX_FOLLOWED_FUNCTIONS = 256, LINKAGE_STUB_BYTES = 16 };
/** For code that hardly ever leads to an argument, and then to a near one. */
enum { UNLIKELY_BYTES = 1 << 10 };

/** A slot of the GOT. */
struct import {
	remote_addr slot;
	const char *name;
	remote_addr function; /* if the module itself defines it; else 0 */
};

struct search {
	struct image *image;
	GArray *imports;
	GArray *functions; /* struct remote_range: the first, and those that jumps lead to */
	struct stack_args found;
	uint32_t doubted_bytes; /* how far they may reach in ways that @found does not show */
};

/** What allocators commonly end in, and whose code is in another module or is chosen at run time. */
static bool is_known_to_take_none(const char *name)
{
	return g_regex_match_simple("^((m|c|re|v|aligned_)alloc|reallocarray|memalign|mmap(64)?|mremap|sbrk|"
				    "(__)?(mem(set|p?cpy|move)|str(n?cpy|n?dup))(_chk)?|"
				    "_Zn[wa]m(St11align_val_t)?(RKSt9nothrow_t)?)(@|$)",
				    name, G_REGEX_DEFAULT, G_REGEX_MATCH_DEFAULT);
}

static GArray *read_imports(struct image *image)
{
	GArray *imports = g_array_new(FALSE, FALSE, sizeof(struct import));
	Elf *elf = dwfl_module_getelf(image_dwfl(image), &(Dwarf_Addr){ 0 });
	GElf_Shdr header, table;
	for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));) {
		if (!gelf_getshdr(section, &header) || header.sh_type != SHT_RELA ||
		    !gelf_getshdr(elf_getscn(elf, header.sh_link), &table))
			continue;
		Elf_Data *entries = elf_getdata(section, NULL),
			 *symbols = elf_getdata(elf_getscn(elf, header.sh_link), NULL);
		GElf_Rela entry;
		GElf_Sym symbol;
		for (int i = 0; gelf_getrela(entries, i, &entry); i++) {
			if (!arch_relocation_imports(GELF_R_TYPE(entry.r_info)) ||
			    !gelf_getsym(symbols, (int)GELF_R_SYM(entry.r_info), &symbol))
				continue;
			bool defined = symbol.st_shndx != SHN_UNDEF && GELF_ST_TYPE(symbol.st_info) == STT_FUNC;
			struct import import = { entry.r_offset, elf_strptr(elf, table.sh_link, symbol.st_name),
						 defined ? symbol.st_value : 0 };
			if (import.name)
				g_array_append_val(imports, import);
		}
	}
	return imports;
}

static remote_addr slot_at(struct image *image, remote_addr address)
{
	struct arch_code code =
		image_code(image, (struct remote_range){ address, address + LINKAGE_STUB_BYTES });
	return arch_slot_jumped_through(&code);
}

static struct remote_range function_at(struct image *image, remote_addr address)
{
	const struct symbol *symbol = image_function_at(image, address);
	return symbol ? symbol->range : cfi_function_at(image, address);
}

/** Adds the function at @address to the search. False if that cannot be done. */
static bool follow(struct search *search, remote_addr address)
{
	for (guint i = 0; i < search->functions->len; i++)
		if (range_contains(g_array_index(search->functions, struct remote_range, i), address))
			return true;
	const struct symbol *symbol = image_function_at(search->image, address);
	if (symbol && is_known_to_take_none(symbol->name))
		return true;
	struct remote_range function = function_at(search->image, address);
	g_array_append_val(search->functions, function);
	return function.start < function.end && search->functions->len <= MAX_FOLLOWED_FUNCTIONS;
}

static const struct import *import_at(const GArray *imports, remote_addr slot)
{
	for (guint i = 0; i < imports->len; i++)
		if (g_array_index(imports, struct import, i).slot == slot)
			return &g_array_index(imports, struct import, i);
	return NULL;
}

static bool follow_slot(struct search *search, remote_addr slot)
{
	const struct import *import = import_at(search->imports, slot);
	return import &&
	       (is_known_to_take_none(import->name) || (import->function && follow(search, import->function)));
}

static void doubt(struct search *search, uint32_t size_bytes)
{
	search->doubted_bytes = MAX(search->doubted_bytes, size_bytes);
}

/** A jump that is made with a frame still on the stack is no tail call. */
static bool has_frame(struct image *image, remote_addr pc)
{
	struct frame_rule rule = cfi_rule(image, pc);
	return rule.shape == FRAME_PLAIN &&
	       (rule.cfa_register != ARCH_DWARF_SP || rule.cfa_offset != sizeof(remote_addr));
}

static bool look_at_jump(void *data, struct arch_exit jump)
{
	struct search *search = data;
	remote_addr slot = slot_at(search->image, jump.target ? jump.target : jump.pc);
	// A switch may lead to a cold part of the function, which lies elsewhere.
	if (!slot && !jump.target && (jump.is_switch || has_frame(search->image, jump.pc)))
		doubt(search, UNLIKELY_BYTES);
	else if (!(slot ? follow_slot(search, slot) : jump.target && follow(search, jump.target)))
		doubt(search, STACK_ARGS_UNBOUNDED);
	return search->functions->len <= MAX_FOLLOWED_FUNCTIONS;
}

static void look_at_operand(void *data, struct arch_frame_operand operand)
{
	struct search *search = data;
	struct frame_rule rule = cfi_rule(search->image, operand.pc);
	if (rule.shape != FRAME_PLAIN) {
		doubt(search, STACK_ARGS_UNBOUNDED);
		search->found.may_vary |= rule.shape == FRAME_UNKNOWN && operand.offset > 0;
		return;
	}
	if (rule.cfa_register != operand.base)
		return;
	int64_t reach_bytes = operand.offset - rule.cfa_offset + MAX(operand.size_bytes, 1);
	// With an index, or an offset that is added later, any address in the frame can lead to an argument.
	if (!operand.size_bytes)
		doubt(search, operand.is_indexed || reach_bytes > 0 ? STACK_ARGS_UNBOUNDED : UNLIKELY_BYTES);
	search->found.may_vary |= reach_bytes > 0;
	search->found.reach_bytes =
		(uint32_t)CLAMP(reach_bytes, search->found.reach_bytes, STACK_ARGS_UNBOUNDED);
}

struct caller_search {
	struct image *image;
	remote_addr function, slot;
	uint32_t least_bytes;
};

static void look_at_call(void *data, remote_addr pc, remote_addr target)
{
	struct caller_search *search = data;
	if (target != search->function && (!search->slot || slot_at(search->image, target) != search->slot))
		return;
	struct frame_rule rule = cfi_rule(search->image, pc);
	if (rule.shape == FRAME_PLAIN && rule.cfa_register == ARCH_DWARF_SP)
		search->least_bytes = MIN(search->least_bytes, (uint32_t)rule.cfa_offset - (uint32_t)sizeof pc);
}

static bool look_at_caller(void *data, struct remote_range caller)
{
	struct caller_search *search = data;
	struct arch_code code = image_code(search->image, caller);
	arch_visit_calls(&code, look_at_call, search);
	return search->least_bytes > UNLIKELY_BYTES;
}

/** The size of a frame in the same file from which @function is called; a small one, if there is any. */
static uint32_t bytes_of_a_caller(const struct search *search, remote_addr function)
{
	struct caller_search callers = { search->image, function, 0, STACK_ARGS_UNBOUNDED };
	for (guint i = 0; i < search->imports->len; i++)
		if (g_array_index(search->imports, struct import, i).function == function)
			callers.slot = g_array_index(search->imports, struct import, i).slot;
	cfi_visit_functions(search->image, false, look_at_caller, &callers);
	return callers.least_bytes;
}

struct stack_args stack_args_of(struct image *image, struct remote_range function)
{
	g_autoptr(GArray) imports = read_imports(image);
	g_autoptr(GArray) functions = g_array_new(FALSE, FALSE, sizeof function);
	g_array_append_val(functions, function);
	struct search search = { .image = image, .imports = imports, .functions = functions };
	for (guint i = 0; i < MIN(functions->len, MAX_FOLLOWED_FUNCTIONS); i++) {
		struct arch_code code = image_code(image, g_array_index(functions, struct remote_range, i));
		arch_visit_frame_operands(&code, look_at_operand, &search);
		arch_visit_exits(&code, look_at_jump, &search);
	}
	if (search.doubted_bytes <= search.found.reach_bytes)
		return search.found;
	struct debug_info *info = debug_info_new(image);
	bool has_none = !search.found.reach_bytes && debug_info_fits_registers(info, function.start);
	debug_info_free(info);
	if (!has_none && !search.found.may_vary && search.doubted_bytes == STACK_ARGS_UNBOUNDED)
		search.doubted_bytes = bytes_of_a_caller(&search, function.start);
	return (struct stack_args){ has_none ? 0 : search.doubted_bytes, search.found.may_vary };
}

static bool may_copy(void *data, remote_addr target)
{
	const struct search *search = data;
	const struct import *import = import_at(search->imports, slot_at(search->image, target));
	const struct symbol *symbol = image_function_at(search->image, target);
	const char *name = import ? import->name : symbol ? symbol->name : NULL;
	return !name || strstr(name, "memcpy") || strstr(name, "memmove");
}

bool stack_args_of_call_fit(struct image *image, remote_addr return_address, uint64_t size_bytes)
{
	struct remote_range caller = function_at(image, return_address - 1);
	if (caller.start == caller.end)
		return false;
	g_autoptr(GArray) imports = read_imports(image);
	struct arch_code code = image_code(image, (struct remote_range){ caller.start, return_address });
	return arch_bytes_copied_for_call(&code, may_copy,
					  &(struct search){ .image = image, .imports = imports }) <= size_bytes;
}
