#include "modules/image.h"

#include "modules/debug_file.h"
#include "modules/unpack.h"
#include "target/bulk.h"

#include <elfutils/libdwelf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

struct image {
	const struct module *module;
	bool may_download;
	int fd; /* libdw's */
	Dwfl *dwfl;
	Dwfl_Module *dwfl_module;
	const uint8_t *file;
	size_t file_bytes;
	GArray *segments;
	GArray *functions;
	bool functions_sorted, names_interpreter;
	bool has_sought_index, has_sought_debug_frame, has_debug_frame;
	/* The file again, with its section headers hidden. */
	void *bare_file;
	Elf *bare_elf;
	Dwarf_CFI *bare_cfi;
	/* Its debug information, if that was compressed. */
	void *unpacked_file;
	Elf *unpacked_elf;
	Dwarf *unpacked_dwarf;
};

static int open_if_it_matches(const struct module *module, int root_fd, const char *path, GElf_Word checksum)
{
	g_auto(descriptor) fd = proc_open_in_root(root_fd, path);
	if (fd < 0)
		return -1;
	g_autofree char *build_id = module_read_build_id(fd);
	bool matches = module->build_id ? g_strcmp0(build_id, module->build_id) == 0
					: debug_file_checksum(fd) == checksum;
	return matches ? g_steal_fd(&fd) : -1;
}

/** The places where gdb would look, first in the target's root and then in ours. */
static int open_debug_file(const struct module *module, const char *link, GElf_Word checksum, char **found)
{
	if (module->debug_file) {
		*found = strdup(module->debug_file->path);
		return open(module->debug_file->path, O_RDONLY | O_CLOEXEC);
	}
	g_autoptr(GPtrArray) paths = g_ptr_array_new_with_free_func(g_free);
	if (module->build_id)
		g_ptr_array_add(paths, g_strdup_printf("/usr/lib/debug/.build-id/%.2s/%s.debug",
						       module->build_id, module->build_id + 2));
	if (link) {
		g_autofree char *folder = g_path_get_dirname(module->path);
		g_ptr_array_add(paths, g_build_filename(folder, link, NULL));
		g_ptr_array_add(paths, g_build_filename(folder, ".debug", link, NULL));
		g_ptr_array_add(paths, g_build_filename("/usr/lib/debug", folder, link, NULL));
	}
	g_auto(descriptor) own_root_fd = open("/", O_PATH | O_CLOEXEC);
	const int roots[] = { module->root_fd, own_root_fd };
	for (size_t root = 0; root < G_N_ELEMENTS(roots); root++) {
		for (guint i = 0; i < paths->len; i++) {
			// A link may name the stripped file itself.
			if (strcmp(paths->pdata[i], module->path) == 0)
				continue;
			int fd = open_if_it_matches(module, roots[root], paths->pdata[i], checksum);
			if (fd >= 0) {
				*found = strdup(paths->pdata[i]);
				return fd;
			}
		}
	}
	return -1;
}

static int find_debuginfo(Dwfl_Module *dwfl_module, void **user_data, const char *name, Dwarf_Addr base,
			  const char *file_name, const char *link, GElf_Word checksum, char **found)
{
	const struct image *image = *user_data;
	const struct module *module = image->module;
	// libdwfl comes here a second time for the file that dwz shares, which libdw can find by itself.
	Dwarf_Addr dwarf_bias = 0;
	dwfl_module_info(dwfl_module, NULL, NULL, NULL, &dwarf_bias, NULL, NULL, NULL);
	int fd = -1;
	if (dwarf_bias == (Dwarf_Addr)-1)
		fd = open_debug_file(module, link, checksum, found);
	const char *servers = getenv("DEBUGINFOD_URLS");
	if (fd < 0 && image->may_download && servers && *servers)
		fd = dwfl_standard_find_debuginfo(dwfl_module, user_data, name, base, file_name, link, checksum,
						  found);
	return fd;
}

static void read_segments(struct image *image, Elf *elf)
{
	size_t count = 0;
	elf_getphdrnum(elf, &count);
	for (size_t i = 0; i < count; i++) {
		GElf_Phdr segment;
		if (!gelf_getphdr(elf, (int)i, &segment))
			continue;
		image->names_interpreter |= segment.p_type == PT_INTERP;
		if (segment.p_type == PT_LOAD && segment.p_offset <= image->file_bytes &&
		    segment.p_filesz <= image->file_bytes - segment.p_offset)
			g_array_append_val(image->segments, segment);
	}
}

struct image *image_open(const struct module *module, bool may_download)
{
	static const Dwfl_Callbacks callbacks = { .find_debuginfo = find_debuginfo };
	struct image *image = g_new0(struct image, 1);
	image->module = module;
	image->may_download = may_download;
	image->segments = g_array_new(FALSE, FALSE, sizeof(GElf_Phdr));
	image->dwfl = dwfl_begin(&callbacks);
	g_auto(descriptor) fd = fcntl(module->fd, F_DUPFD_CLOEXEC, 0);
	if (image->dwfl && module_file_is_intact(module, fd))
		image->dwfl_module = dwfl_report_elf(image->dwfl, module->path, module->path, fd, 0, true);
	if (!image->dwfl_module) {
		image_free(image);
		return NULL;
	}
	image->fd = g_steal_fd(&fd);
	dwfl_report_end(image->dwfl, NULL, NULL);
	void **user_data = NULL;
	dwfl_module_info(image->dwfl_module, &user_data, NULL, NULL, NULL, NULL, NULL, NULL);
	*user_data = image;
	Dwarf_Addr bias = 0;
	Elf *elf = dwfl_module_getelf(image->dwfl_module, &bias);
	image->file = (const uint8_t *)elf_rawfile(elf, &image->file_bytes);
	read_segments(image, elf);
	return image;
}

void image_free(struct image *image)
{
	if (!image)
		return;
	dwarf_end(image->unpacked_dwarf);
	elf_end(image->unpacked_elf);
	g_free(image->unpacked_file);
	dwarf_cfi_end(image->bare_cfi);
	elf_end(image->bare_elf);
	if (image->bare_file)
		munmap(image->bare_file, image->file_bytes);
	dwfl_end(image->dwfl);
	g_array_unref(image->segments);
	if (image->functions)
		g_array_unref(image->functions);
	g_free(image);
}

bool image_is_stale(const struct image *image)
{
	return !module_file_is_intact(image->module, image->fd);
}

bool image_names_interpreter(const struct image *image)
{
	return image->names_interpreter;
}

Dwfl_Module *image_dwfl(const struct image *image)
{
	return image->dwfl_module;
}

Elf_Scn *elf_find_section(Elf *elf, const char *name)
{
	size_t names = 0;
	elf_getshdrstrndx(elf, &names);
	for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));) {
		GElf_Shdr header;
		if (gelf_getshdr(section, &header) && header.sh_type != SHT_NOBITS &&
		    g_strcmp0(elf_strptr(elf, names, header.sh_name), name) == 0)
			return section;
	}
	return NULL;
}

/**
 * libdw misses an index that follows .eh_frame, as gold's does, and then reads all entries up to the one that
 * it wants. In a file with no sections it finds the index through the segments.
 */
static void open_bare_cfi(struct image *image)
{
	Elf *elf = dwfl_module_getelf(image->dwfl_module, &(Dwarf_Addr){ 0 });
	Elf_Scn *entries = elf_find_section(elf, ".eh_frame"), *index = elf_find_section(elf, ".eh_frame_hdr");
	if (!entries || !index || elf_ndxscn(index) < elf_ndxscn(entries))
		return;
	Elf64_Ehdr *header = mmap(NULL, image->file_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
				  image->fd, 0);
	if (header == MAP_FAILED)
		return;
	header->e_shoff = header->e_shnum = header->e_shstrndx = 0;
	image->bare_file = header;
	image->bare_elf = elf_memory(image->bare_file, image->file_bytes);
	image->bare_cfi = dwarf_getcfi_elf(image->bare_elf);
}

Dwarf_CFI *image_eh_frame(struct image *image, Dwarf_Addr *bias)
{
	if (!image->has_sought_index)
		open_bare_cfi(image);
	image->has_sought_index = true;
	Dwarf_CFI *cfi = dwfl_module_eh_cfi(image->dwfl_module, bias);
	return image->bare_cfi ? image->bare_cfi : cfi;
}

static bool holds_debug_frame(Elf *elf)
{
	return elf_find_section(elf, ".debug_frame") || elf_find_section(elf, ".zdebug_frame");
}

/** NULL if there is none on this machine. It needs no descriptor. */
static Elf *open_debug_elf(const struct image *image)
{
	GElf_Word checksum = 0;
	const char *link =
		dwelf_elf_gnu_debuglink(dwfl_module_getelf(image->dwfl_module, &(Dwarf_Addr){ 0 }), &checksum);
	g_autofree char *path = NULL;
	g_auto(descriptor) fd = open_debug_file(image->module, link, checksum, &path);
	Elf *debug = fd < 0 ? NULL : elf_begin(fd, ELF_C_READ_MMAP, NULL);
	elf_cntl(debug, ELF_C_FDREAD);
	return debug;
}

static bool find_debug_frame(const struct image *image)
{
	if (holds_debug_frame(dwfl_module_getelf(image->dwfl_module, &(Dwarf_Addr){ 0 })))
		return true;
	g_autoptr(Elf) debug = open_debug_elf(image);
	return debug && holds_debug_frame(debug);
}

Dwarf *image_dwarf(struct image *image, Dwarf_Addr *bias)
{
	Elf *elf = dwfl_module_getelf(image->dwfl_module, bias);
	g_autoptr(Elf) debug = elf_find_section(elf, ".debug_info") ? NULL : open_debug_elf(image);
	size_t size_bytes = 0;
	if (!image->unpacked_file &&
	    (image->unpacked_file = elf_unpack_dwarf(debug ? debug : elf, &size_bytes))) {
		image->unpacked_elf = elf_memory(image->unpacked_file, size_bytes);
		image->unpacked_dwarf = dwarf_begin_elf(image->unpacked_elf, DWARF_C_READ, NULL);
	}
	return image->unpacked_dwarf ? image->unpacked_dwarf : dwfl_module_getdwarf(image->dwfl_module, bias);
}

Dwarf_CFI *image_debug_frame(struct image *image, Dwarf_Addr *bias)
{
	// To look for it, libdw would decompress all debug information, while a thread of the target waits.
	if (!image->has_sought_debug_frame)
		image->has_debug_frame = find_debug_frame(image);
	image->has_sought_debug_frame = true;
	return image->has_debug_frame ? dwfl_module_dwarf_cfi(image->dwfl_module, bias) : NULL;
}

const GElf_Phdr *image_segments(const struct image *image, size_t *count)
{
	*count = image->segments->len;
	return (const void *)image->segments->data;
}

struct arch_code image_code_around(const struct image *image, struct remote_range range, size_t margin_bytes)
{
	for (guint i = 0; i < image->segments->len; i++) {
		const GElf_Phdr *segment = &g_array_index(image->segments, GElf_Phdr, i);
		uint64_t offset = range.start - segment->p_vaddr;
		if (offset >= segment->p_filesz || !(segment->p_flags & PF_X))
			continue;
		uint64_t before = MIN(offset, margin_bytes);
		uint64_t after = MIN(segment->p_filesz - offset, range.end - range.start + margin_bytes);
		return (struct arch_code){ image->file + segment->p_offset + offset - before,
					   range.start - before, before + after };
	}
	return (struct arch_code){ image->file, range.start, 0 };
}

struct arch_code image_code(const struct image *image, struct remote_range range)
{
	return image_code_around(image, range, 0);
}

const uint8_t *image_bytes(const struct image *image, remote_addr address, size_t *size_bytes)
{
	*size_bytes = 0;
	for (guint i = 0; i < image->segments->len; i++) {
		const GElf_Phdr *segment = &g_array_index(image->segments, GElf_Phdr, i);
		if (address - segment->p_vaddr < segment->p_filesz) {
			*size_bytes = segment->p_filesz - (address - segment->p_vaddr);
			return image->file + segment->p_offset + (address - segment->p_vaddr);
		}
	}
	return image->file;
}

remote_addr image_search(const struct image *image, bool in_code, remote_addr from, const void *bytes,
			 size_t size_bytes)
{
	// Constants follow the code in a segment of their own, or, from older linkers, share its segment.
	bool has_constants = false;
	for (guint i = 0; i < image->segments->len; i++)
		has_constants |= g_array_index(image->segments, GElf_Phdr, i).p_flags == PF_R;
	for (guint i = 0; i < image->segments->len; i++) {
		const GElf_Phdr *segment = &g_array_index(image->segments, GElf_Phdr, i);
		remote_addr start = MAX(from, segment->p_vaddr);
		if (start - segment->p_vaddr >= segment->p_filesz ||
		    (in_code || !has_constants ? !(segment->p_flags & PF_X) : segment->p_flags != PF_R))
			continue;
		size_t left_bytes = 0;
		const uint8_t *text = image_bytes(image, start, &left_bytes);
		const uint8_t *found = memmem(text, left_bytes, bytes, size_bytes);
		if (found)
			return start + (size_t)(found - text);
	}
	return 0;
}

const struct symbol *image_functions(struct image *image, size_t *count)
{
	if (!image->functions) {
		image->functions = g_array_new(FALSE, FALSE, sizeof(struct symbol));
		int total = dwfl_module_getsymtab(image->dwfl_module);
		bulk_make_room(image->functions, (size_t)MAX(total, 0));
		for (int i = 1; i < total; i++) {
			GElf_Sym entry;
			GElf_Addr address = 0;
			const char *name = dwfl_module_getsym_info(image->dwfl_module, i, &entry, &address,
								   NULL, NULL, NULL);
			if (!name || GELF_ST_TYPE(entry.st_info) != STT_FUNC || entry.st_shndx == SHN_UNDEF ||
			    address + entry.st_size <= address)
				continue;
			struct symbol symbol = { { address, address + entry.st_size },
						 name,
						 GELF_ST_BIND(entry.st_info) == STB_LOCAL };
			g_array_append_val(image->functions, symbol);
		}
	}
	*count = image->functions->len;
	return (const void *)image->functions->data;
}

/** Of two names for one address, whether @a is the one that its callers would have written. */
static bool is_better_known(const struct symbol *a, const struct symbol *b)
{
	if (a->local != b->local)
		return b->local;
	size_t a_hidden = strspn(a->name, "_"), b_hidden = strspn(b->name, "_");
	return a_hidden != b_hidden ? a_hidden < b_hidden : strcmp(a->name, b->name) < 0;
}

const struct symbol *image_function_at(struct image *image, remote_addr address)
{
	size_t count = 0;
	image_functions(image, &count);
	if (!image->functions_sorted)
		bulk_sort_unstably(image->functions);
	image->functions_sorted = true;
	const struct symbol *functions = image_functions(image, &count);
	size_t above = 0;
	for (size_t end = count; above < end;) {
		size_t middle = above + (end - above) / 2;
		if (functions[middle].range.start <= address)
			above = middle + 1;
		else
			end = middle;
	}
	// Hand-written code can have a short function inside a long one.
	enum { LOOK_BACK = 8 };
	const struct symbol *best = NULL;
	for (size_t i = above;
	     i-- > 0 && (best ? functions[i].range.start == best->range.start : above - i <= LOOK_BACK);)
		if (range_contains(functions[i].range, address) &&
		    (!best || is_better_known(&functions[i], best)))
			best = &functions[i];
	return best;
}

bool symbol_is(const struct symbol *symbol, const char *name)
{
	if (*symbol->name != *name)
		return false;
	size_t length = strlen(name);
	return strncmp(symbol->name, name, length) == 0 &&
	       (!symbol->name[length] || symbol->name[length] == '@');
}
