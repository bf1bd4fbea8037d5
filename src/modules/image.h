/* A module as libdw reads it. libdw takes no locks, so each thread opens its own. */
#pragma once

#include "modules/module.h"

#include <elfutils/libdwfl.h>

struct image;

struct symbol {
	struct remote_range range;
	const char *name; /* mangled, and perhaps with a version; it lives as long as the image */
	bool local;
};

/** @may_download lets it ask debuginfod, where the user's environment names a server. NULL if it is no ELF. */
struct image *image_open(const struct module *module, bool may_download);
void image_free(struct image *image);
/** Whether the file has been written to since; it must then not be read. */
bool image_is_stale(const struct image *image);
bool image_names_interpreter(const struct image *image);
Dwfl_Module *image_dwfl(const struct image *image);

/** Each of these four may give NULL. */
Dwarf *image_dwarf(struct image *image, Dwarf_Addr *bias);
Dwarf_CFI *image_eh_frame(struct image *image, Dwarf_Addr *bias);
Dwarf_CFI *image_debug_frame(struct image *image, Dwarf_Addr *bias);
Elf_Scn *elf_find_section(Elf *elf, const char *name);

/** The PT_LOAD segments. */
const GElf_Phdr *image_segments(const struct image *image, size_t *count);
/** The part of @range that the file holds, from its start to the end of that segment at most. */
struct arch_code image_code(const struct image *image, struct remote_range range);
/** As image_code(), with what the same segment holds within @margin_bytes on each side. */
struct arch_code image_code_around(const struct image *image, struct remote_range range, size_t margin_bytes);

/** The first place in the file's segments, of code or of constants, that has these bytes at or after @from; or
 * 0. */
remote_addr image_search(const struct image *image, bool in_code, remote_addr from, const void *bytes,
			 size_t size_bytes);
/** What the file has at @address, to the end of that segment. */
const uint8_t *image_bytes(const struct image *image, remote_addr address, size_t *size_bytes);
/** The defined functions, in no order. */
const struct symbol *image_functions(struct image *image, size_t *count);
/** The function that covers @address, never merely the nearest; or NULL. It may reorder image_functions(). */
const struct symbol *image_function_at(struct image *image, remote_addr address);
/** Whether @symbol is @name, in any version. */
bool symbol_is(const struct symbol *symbol, const char *name);
