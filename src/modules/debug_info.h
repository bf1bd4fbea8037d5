/*
 * Finds an address in DWARF. libdw 0.188's own look-ups need .debug_aranges, which clang does not emit, miss
 * functions inside namespaces, and search from the start each time; so this keeps indexes of its own.
 */
#pragma once

#include "modules/image.h"

enum { MAX_INLINE_DEPTH = 128 };

struct code_place {
	Dwarf_Die unit;
	Dwarf_Line *line;                   /* or NULL */
	Dwarf_Die scopes[MAX_INLINE_DEPTH]; /* the function, then the calls inlined in it, outermost first */
	size_t scope_count;
};

struct debug_info;

/** Borrows @image, which need not have any DWARF. */
struct debug_info *debug_info_new(struct image *image);
void debug_info_free(struct debug_info *info);
/** Whether DWARF shows that the function at @start does not take its arguments as the ABI says. */
bool debug_info_departs_from_abi(struct debug_info *info, remote_addr start);
/** Whether DWARF shows that the function at @start has so few and small arguments that all are in registers. */
bool debug_info_fits_registers(struct debug_info *info, remote_addr start);
bool debug_info_find(struct debug_info *info, remote_addr address, struct code_place *place);
