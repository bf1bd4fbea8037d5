#include "modules/unpack.h"

#include "modules/image.h"
#include "target/bulk.h"

#include <libdeflate.h>
#include <string.h>

enum { SECTION_ALIGNMENT = 16, DEFLATE_MAX_RATIO = 1032 };

static const char *const wanted[] = { ".shstrtab",       ".debug_info",     ".debug_abbrev",      ".debug_line",
				      ".debug_line_str", ".debug_str",      ".debug_str_offsets", ".debug_addr",
				      ".debug_ranges",   ".debug_rnglists", ".debug_types" };

struct part {
	size_t index;
	GElf_Shdr header; /* as it is to be */
	const Elf_Data *data;
	bool is_packed;
};

static bool describe(Elf_Scn *section, struct part *part)
{
	GElf_Chdr packing = {};
	*part = (struct part){ .index = elf_ndxscn(section), .data = elf_rawdata(section, NULL) };
	if (!part->data || !gelf_getshdr(section, &part->header) || part->data->d_size != part->header.sh_size)
		return false;
	part->is_packed = part->header.sh_flags & SHF_COMPRESSED;
	if (!part->is_packed)
		return true;
	if (!gelf_getchdr(section, &packing))
		return false;
	part->header.sh_flags &= ~(GElf_Xword)SHF_COMPRESSED;
	part->header.sh_size = packing.ch_size;
	return packing.ch_type == ELFCOMPRESS_ZLIB && packing.ch_size / DEFLATE_MAX_RATIO <= part->data->d_size;
}

static bool fill(uint8_t *file, const struct part *part, struct libdeflate_decompressor *inflater)
{
	const uint8_t *from = part->data->d_buf;
	uint8_t *to = file + part->header.sh_offset;
	((Elf64_Shdr *)(file + sizeof(Elf64_Ehdr)))[part->index] = part->header;
	if (!part->is_packed)
		return !from || memcpy(to, from, part->header.sh_size);
	return libdeflate_zlib_decompress(inflater, from + sizeof(Elf64_Chdr),
					  part->data->d_size - sizeof(Elf64_Chdr), to, part->header.sh_size,
					  NULL) == LIBDEFLATE_SUCCESS;
}

void *elf_unpack_dwarf(Elf *elf, size_t *size_bytes)
{
	const Elf64_Ehdr *original = elf64_getehdr(elf);
	if (!original || elf_find_section(elf, ".gnu_debugaltlink"))
		return NULL;
	struct part parts[G_N_ELEMENTS(wanted)], *end = parts;
	bool any_packed = false;
	*size_bytes = sizeof *original + original->e_shnum * sizeof(Elf64_Shdr);
	for (size_t i = 0; i < G_N_ELEMENTS(wanted); i++) {
		Elf_Scn *section = elf_find_section(elf, wanted[i]);
		if (!section)
			continue;
		if (!describe(section, end) || end->index >= original->e_shnum)
			return NULL;
		end->header.sh_offset = align_up(*size_bytes, SECTION_ALIGNMENT);
		*size_bytes = end->header.sh_offset + end->header.sh_size;
		any_packed |= end++->is_packed;
	}
	g_autofree uint8_t *file = any_packed ? g_try_malloc0(*size_bytes) : NULL;
	struct libdeflate_decompressor *inflater = file ? libdeflate_alloc_decompressor() : NULL;
	if (!inflater)
		return NULL;
	bulk_prefer_huge_block(file);
	Elf64_Ehdr *header = memcpy(file, original, sizeof *original);
	header->e_phoff = header->e_phnum = 0;
	header->e_shoff = sizeof *header;
	bool ok = true;
	for (const struct part *part = parts; ok && part < end; part++)
		ok = fill(file, part, inflater);
	libdeflate_free_decompressor(inflater);
	return ok ? g_steal_pointer(&file) : NULL;
}
