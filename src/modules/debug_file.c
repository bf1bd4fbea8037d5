#include "modules/debug_file.h"

#include <elfutils/libdwelf.h>
#include <fcntl.h>
#include <gelf.h>
#include <libdeflate.h>

uint32_t debug_file_checksum(int fd)
{
	g_autoptr(GMappedFile) file = g_mapped_file_new_from_fd(fd, FALSE, NULL);
	return file ? libdeflate_crc32(0, g_mapped_file_get_contents(file), g_mapped_file_get_length(file)) : 0;
}

/** Of all that is loaded, which stripping leaves alone. NULL for a file that has no code. */
static char *digest_code(Elf *elf)
{
	g_autoptr(GChecksum) sum = g_checksum_new(G_CHECKSUM_SHA1);
	bool has_code = false;
	GElf_Shdr header;
	for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));) {
		bool is_loaded = gelf_getshdr(section, &header) && (header.sh_flags & SHF_ALLOC) &&
				 header.sh_type == SHT_PROGBITS;
		const Elf_Data *data = is_loaded ? elf_rawdata(section, NULL) : NULL;
		if (!data || !data->d_buf)
			continue;
		g_checksum_update(sum, (const guchar *)&header.sh_addr, sizeof header.sh_addr);
		g_checksum_update(sum, data->d_buf, (gssize)data->d_size);
		has_code |= (header.sh_flags & SHF_EXECINSTR) != 0;
	}
	return has_code ? g_strdup(g_checksum_get_string(sum)) : NULL;
}

bool debug_file_load(const char *path, struct debug_file *file, GError **error)
{
	g_auto(descriptor) fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	if (fd < 0)
		return fail_with_errno(error, "cannot read %s", path);
	file->build_id = module_read_build_id(fd);
	g_autoptr(Elf) elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
	if (elf_kind(elf) != ELF_K_ELF)
		return fail(error, ERROR_USAGE, "%s is not an ELF file", path);
	if (!file->build_id) {
		file->code_digest = digest_code(elf);
		file->checksum = debug_file_checksum(fd);
	}
	file->path = g_canonicalize_filename(path, NULL);
	return true;
}

void debug_file_clear(struct debug_file *file)
{
	g_free(file->path);
	g_free(file->build_id);
	g_free(file->code_digest);
}

static bool is_for(const struct debug_file *file, const struct module *module)
{
	if (file->build_id || module->build_id)
		return g_strcmp0(file->build_id, module->build_id) == 0;
	g_autoptr(Elf) elf = elf_begin(module->fd, ELF_C_READ_MMAP, NULL);
	GElf_Word checksum = 0;
	if (elf && dwelf_elf_gnu_debuglink(elf, &checksum) && checksum == file->checksum)
		return true;
	g_autofree char *digest = file->code_digest ? digest_code(elf) : NULL;
	return digest && g_str_equal(digest, file->code_digest);
}

const struct debug_file *debug_file_for(const GArray *files, const struct module *module)
{
	for (guint i = 0; i < files->len; i++)
		if (is_for(&g_array_index(files, struct debug_file, i), module))
			return &g_array_index(files, struct debug_file, i);
	return NULL;
}
