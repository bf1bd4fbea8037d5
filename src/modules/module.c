#include "modules/module.h"

#include <elfutils/libdwelf.h>
#include <fcntl.h>
#include <gelf.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

enum { MAX_SEGMENTS = 64, MAX_REBUILT_BYTES = 1 << 30, MAX_PRESERVED_BYTES = 32 << 20 };

static bool is_native_elf(const Elf64_Ehdr *header)
{
	return memcmp(header->e_ident, ELFMAG, SELFMAG) == 0 && header->e_ident[EI_CLASS] == ELFCLASS64 &&
	       header->e_machine == ARCH_ELF_MACHINE;
}

/** The mapping of the same file that holds its ELF header. */
static const struct mapping *first_mapping(const struct maps *list, const struct mapping *mapping)
{
	for (size_t i = (size_t)(mapping - list->rows) + 1; i-- > 0;)
		if (list->rows[i].offset == 0 && list->rows[i].inode == mapping->inode &&
		    list->rows[i].device == mapping->device)
			return &list->rows[i];
	return NULL;
}

/** Device numbers in maps are not those of stat() on overlayfs and btrfs. The first page holds the build ID. */
static bool is_mapped_file(const struct target *target, const struct mapping *first, int fd)
{
	struct stat status;
	if (fd < 0 || fstat(fd, &status) != 0)
		return false;
	if (status.st_ino == first->inode && status.st_dev == first->device)
		return true;
	uint8_t on_disk[ARCH_PAGE_BYTES], in_memory[ARCH_PAGE_BYTES];
	ssize_t got = pread(fd, on_disk, sizeof on_disk, 0);
	return got > 0 && target_read(target, first->range.start, in_memory, (size_t)got, NULL) &&
	       memcmp(on_disk, in_memory, (size_t)got) == 0;
}

static bool copy_from_target(const struct target *target, remote_addr address, uint64_t size_bytes, int fd,
			     uint64_t offset)
{
	if (size_bytes > MAX_REBUILT_BYTES || offset > MAX_REBUILT_BYTES)
		return false;
	g_autofree void *bytes = g_malloc(size_bytes);
	return target_read(target, address, bytes, size_bytes, NULL) &&
	       pwrite(fd, bytes, size_bytes, (off_t)offset) == (ssize_t)size_bytes;
}

/** What is loaded gives dynamic symbols and CFI. Section headers are not loaded, except in the vDSO. */
static int rebuild_from_memory(const struct target *target, const struct mapping *first)
{
	g_auto(descriptor) fd = memfd_create("module", MFD_CLOEXEC);
	remote_addr start = first->range.start;
	// memspy has the same vDSO, and reading the target's would bring its pages in.
	if (!first->inode)
		return write(fd, GSIZE_TO_POINTER(getauxval(AT_SYSINFO_EHDR)), first->range.end - start) > 0
			       ? g_steal_fd(&fd)
			       : -1;
	Elf64_Ehdr header;
	Elf64_Phdr segments[MAX_SEGMENTS];
	if (!target_read(target, start, &header, sizeof header, NULL) || !is_native_elf(&header) ||
	    header.e_phnum > MAX_SEGMENTS ||
	    !target_read(target, start + header.e_phoff, segments, header.e_phnum * sizeof *segments, NULL))
		return -1;
	remote_addr bias = start;
	for (size_t i = 0; i < header.e_phnum; i++) {
		const Elf64_Phdr *segment = &segments[i];
		if (segment->p_type != PT_LOAD)
			continue;
		if (segment->p_offset == 0)
			bias = start - segment->p_vaddr;
		if (!copy_from_target(target, bias + segment->p_vaddr, segment->p_filesz, fd,
				      segment->p_offset))
			return -1;
	}
	header.e_shoff = header.e_shnum = header.e_shstrndx = 0;
	return pwrite(fd, &header, sizeof header, 0) == sizeof header ? g_steal_fd(&fd) : -1;
}

static int open_any(const struct target *target, int root_fd, const struct mapping *first)
{
	if (!first->inode)
		return rebuild_from_memory(target, first);
	int fd = proc_open_mapped(target_tid(target), first);
	if (fd >= 0 || mapping_is_device(first))
		return fd;
	g_auto(descriptor) by_path = first->deleted ? -1 : proc_open_in_root(root_fd, first->path);
	if (is_mapped_file(target, first, by_path))
		return g_steal_fd(&by_path);
	g_auto(descriptor) program = proc_open(target_tid(target), "exe", O_RDONLY);
	if (is_mapped_file(target, first, program))
		return g_steal_fd(&program);
	return rebuild_from_memory(target, first);
}

int module_open_file(const struct target *target, int root_fd, const struct maps *list,
		     const struct mapping *mapping)
{
	const struct mapping *first = first_mapping(list, mapping);
	g_auto(descriptor) fd = first ? open_any(target, root_fd, first) : -1;
	Elf64_Ehdr header;
	if (fd < 0 || pread(fd, &header, sizeof header, 0) != sizeof header || !is_native_elf(&header))
		return -1;
	return g_steal_fd(&fd);
}

char *module_read_build_id(int fd)
{
	elf_version(EV_CURRENT);
	g_autoptr(Elf) elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
	const uint8_t *bytes = NULL;
	ssize_t length = elf ? dwelf_elf_gnu_build_id(elf, (const void **)&bytes) : 0;
	if (length <= 0)
		return NULL;
	GString *hex = g_string_new(NULL);
	for (ssize_t i = 0; i < length; i++)
		g_string_append_printf(hex, "%02x", bytes[i]);
	return g_string_free(hex, FALSE);
}

bool module_file_is_intact(const struct module *module, int fd)
{
	struct stat status;
	return fstat(fd, &status) == 0 && status.st_mtim.tv_sec == module->modified.tv_sec &&
	       status.st_mtim.tv_nsec == module->modified.tv_nsec;
}

void module_preserve(const struct module *module)
{
	struct stat status;
	if (fstat(module->fd, &status) != 0 || status.st_nlink == 0 || status.st_size > MAX_PRESERVED_BYTES ||
	    !module_file_is_intact(module, module->fd))
		return;
	g_auto(descriptor) copy = memfd_create("module", MFD_CLOEXEC);
	const struct timespec times[] = { module->modified, module->modified };
	if (sendfile(copy, module->fd, &(off_t){}, (size_t)status.st_size) == status.st_size &&
	    futimens(copy, times) == 0)
		dup3(copy, module->fd, O_CLOEXEC);
}

void module_free(struct module *module)
{
	if (!module)
		return;
	if (module->fd >= 0)
		close(module->fd);
	g_free(module->path);
	g_free(module->build_id);
	g_free(module);
}
