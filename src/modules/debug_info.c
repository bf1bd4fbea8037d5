#include "modules/debug_info.h"

#include "target/bulk.h"

#include <dwarf.h>

enum { MAX_NESTING = 64 };

struct span {
	struct remote_range range;
	Dwarf_Die die;
};

struct debug_info {
	Dwarf_Addr bias;
	GArray *units;         /* spans */
	GHashTable *functions; /* of the units that have been asked about, to spans */
};

static void add_spans(GArray *spans, Dwarf_Die *die)
{
	Dwarf_Addr base = 0, start = 0, end = 0;
	for (ptrdiff_t at = 0; (at = dwarf_ranges(die, at, &base, &start, &end)) > 0;) {
		// The linker leaves code that it has dropped at address 0 or 1.
		struct span span = { { start, end }, *die };
		if (start > 1 && start < end)
			g_array_append_val(spans, span);
	}
}

static int compare_address(const void *key, const void *element)
{
	remote_addr address = *(const remote_addr *)key;
	const struct span *span = element;
	return address < span->range.start ? -1 : address >= span->range.end;
}

static struct span *find_span(const GArray *spans, remote_addr address)
{
	return spans->len ? bsearch(&address, spans->data, spans->len, sizeof(struct span), compare_address)
			  : NULL;
}

struct debug_info *debug_info_new(struct image *image)
{
	struct debug_info *info = g_new0(struct debug_info, 1);
	info->units = g_array_new(FALSE, FALSE, sizeof(struct span));
	info->functions = g_hash_table_new_full(NULL, NULL, NULL, (GDestroyNotify)g_array_unref);
	Dwarf *dwarf = image_dwarf(image, &info->bias);
	Dwarf_Die die;
	for (Dwarf_CU *unit = NULL; dwarf && dwarf_get_units(dwarf, unit, &unit, NULL, NULL, &die, NULL) == 0;)
		if (die.addr)
			add_spans(info->units, &die);
	bulk_sort(info->units);
	return info;
}

void debug_info_free(struct debug_info *info)
{
	if (!info)
		return;
	g_array_unref(info->units);
	g_hash_table_destroy(info->functions);
	g_free(info);
}

static bool can_hold_functions(int tag)
{
	return tag == DW_TAG_namespace || tag == DW_TAG_module || tag == DW_TAG_class_type ||
	       tag == DW_TAG_structure_type || tag == DW_TAG_union_type || tag == DW_TAG_enumeration_type ||
	       tag == DW_TAG_subprogram || tag == DW_TAG_lexical_block;
}

static GArray *index_functions(Dwarf_Die *unit)
{
	GArray *spans = g_array_new(FALSE, FALSE, sizeof(struct span));
	Dwarf_Die path[MAX_NESTING];
	size_t depth = dwarf_child(unit, &path[0]) == 0;
	while (depth > 0) {
		Dwarf_Die *die = &path[depth - 1];
		int tag = dwarf_tag(die);
		if (tag == DW_TAG_subprogram)
			add_spans(spans, die);
		if (can_hold_functions(tag) && depth < MAX_NESTING && dwarf_child(die, &path[depth]) == 0) {
			depth++;
			continue;
		}
		while (depth > 0 && dwarf_siblingof(&path[depth - 1], &path[depth - 1]) != 0)
			depth--;
	}
	bulk_sort(spans);
	return spans;
}

static GArray *functions_of(struct debug_info *info, Dwarf_Die *unit)
{
	GArray *spans = g_hash_table_lookup(info->functions, unit->cu);
	if (!spans) {
		// With -gsplit-dwarf, the functions are in another file.
		Dwarf_Die split = {};
		uint8_t type = 0;
		dwarf_cu_info(unit->cu, NULL, &type, NULL, &split, NULL, NULL, NULL);
		spans = index_functions(type == DW_UT_skeleton && split.addr ? &split : unit);
		g_hash_table_insert(info->functions, unit->cu, spans);
	}
	return spans;
}

static void descend(Dwarf_Die scope, remote_addr address, struct code_place *place)
{
	place->scopes[place->scope_count++] = scope;
	Dwarf_Die child;
	bool more = dwarf_child(&scope, &child) == 0;
	while (more && place->scope_count < MAX_INLINE_DEPTH) {
		int tag = dwarf_tag(&child);
		if ((tag != DW_TAG_inlined_subroutine && tag != DW_TAG_lexical_block) ||
		    dwarf_haspc(&child, address) != 1) {
			more = dwarf_siblingof(&child, &child) == 0;
			continue;
		}
		if (tag == DW_TAG_inlined_subroutine)
			place->scopes[place->scope_count++] = child;
		scope = child;
		more = dwarf_child(&scope, &child) == 0;
	}
}

bool debug_info_find(struct debug_info *info, remote_addr address, struct code_place *place)
{
	address -= info->bias;
	struct span *unit = find_span(info->units, address);
	if (!unit)
		return false;
	place->unit = unit->die;
	place->line = dwarf_getsrc_die(&place->unit, address);
	place->scope_count = 0;
	const struct span *function = find_span(functions_of(info, &place->unit), address);
	if (function)
		descend(function->die, address, place);
	return true;
}

/** A single location need not hold before the prologue has run, but a list says where it holds. */
static bool arrives_in_kept_register(Dwarf_Die *parameter, Dwarf_Addr start)
{
	Dwarf_Attribute location;
	Dwarf_Op *steps = NULL;
	size_t count = 0;
	if (!dwarf_attr(parameter, DW_AT_location, &location) || dwarf_whatform(&location) == DW_FORM_exprloc ||
	    dwarf_getlocation_addr(&location, start, &steps, &count, 1) != 1 || count != 1)
		return false;
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		if (steps->atom == DW_OP_reg0 + arch_kept_regs[i])
			return true;
	return false;
}

bool debug_info_departs_from_abi(struct debug_info *info, remote_addr start)
{
	struct code_place place;
	if (!debug_info_find(info, start, &place) || !place.scope_count)
		return false;
	Dwarf_Attribute attribute;
	Dwarf_Word convention = DW_CC_normal;
	dwarf_formudata(dwarf_attr_integrate(place.scopes, DW_AT_calling_convention, &attribute), &convention);
	if (convention != DW_CC_normal)
		return true;
	// gcc has no such mark for preserve_none.
	Dwarf_Die child;
	for (bool more = dwarf_child(place.scopes, &child) == 0; more;
	     more = dwarf_siblingof(&child, &child) == 0)
		if (dwarf_tag(&child) == DW_TAG_formal_parameter &&
		    arrives_in_kept_register(&child, start - info->bias))
			return true;
	return false;
}

static bool is_one_word(Dwarf_Die *typed)
{
	Dwarf_Attribute attribute;
	Dwarf_Die type;
	if (!dwarf_formref_die(dwarf_attr_integrate(typed, DW_AT_type, &attribute), &type) ||
	    dwarf_peel_type(&type, &type) != 0)
		return false;
	int tag = dwarf_tag(&type), size_bytes = dwarf_bytesize(&type);
	return tag == DW_TAG_pointer_type || tag == DW_TAG_reference_type ||
	       tag == DW_TAG_rvalue_reference_type ||
	       ((tag == DW_TAG_base_type || tag == DW_TAG_enumeration_type) && size_bytes > 0 &&
		size_bytes <= (int)sizeof(remote_addr));
}

bool debug_info_fits_registers(struct debug_info *info, remote_addr start)
{
	struct code_place place;
	// Without a type for the result, this may be -g1, which lists no parameters.
	if (!debug_info_find(info, start, &place) || !place.scope_count || !is_one_word(place.scopes))
		return false;
	// The copy of a function that is also inlined may leave out parameters.
	Dwarf_Attribute origin;
	Dwarf_Die function = place.scopes[0], child;
	dwarf_formref_die(dwarf_attr(place.scopes, DW_AT_abstract_origin, &origin), &function);
	int count = 0;
	for (bool more = dwarf_child(&function, &child) == 0; more;
	     more = dwarf_siblingof(&child, &child) == 0) {
		int tag = dwarf_tag(&child);
		if (tag == DW_TAG_unspecified_parameters || tag == DW_TAG_GNU_formal_parameter_pack ||
		    (tag == DW_TAG_formal_parameter && (++count > ARCH_REGISTER_ARGS || !is_one_word(&child))))
			return false;
	}
	return count > 0;
}
