/* A file of code that some target has mapped. Addresses in this folder are the file's own, with no bias. */
#pragma once

#include "target/target.h"

#include <libelf.h>
#include <sys/stat.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Elf, elf_end)

/** The fields never change, so any thread may read them. A module lives as long as its catalog. */
struct module {
	char *path;     /* as the target sees it; NULL for the code that a process has made at run time */
	char *build_id; /* in hex, or NULL */
	int fd;
	int root_fd; /* the target's root directory */
	struct timespec modified;
	uint64_t size_bytes;
	const struct debug_file *debug_file; /* given by the user, or NULL */
	pid_t inner_pid;                     /* if there is no path: the id in the name of its perf map */
	uid_t owner;                         /* and who may have written that */
};

/**
 * Opens the file behind @mapping: the very one, even if it has been deleted or replaced since, or lies in
 * another mount namespace. Gives -1 if it is no ELF file for this processor.
 */
int module_open_file(const struct target *target, int root_fd, const struct maps *maps,
		     const struct mapping *mapping);
/** In hex, or NULL. */
char *module_read_build_id(int fd);
/** Keeps a private copy of a small file, which may be rebuilt in place once the target has unloaded it. */
void module_preserve(const struct module *module);
/** Whether the file behind @fd still has the contents that @module was made from. */
bool module_file_is_intact(const struct module *module, int fd);
void module_free(struct module *module);
