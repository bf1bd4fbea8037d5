/*
 * libdw inflates all of a file's debug sections with zlib before it reads one. For libc, which is in nearly
 * every stack, that takes longer than all else in a short run; libdeflate needs a third of the time.
 */
#pragma once

#include <libelf.h>
#include <stddef.h>

/**
 * An ELF file with the sections of @elf that name code, inflated. NULL if libdw should read @elf itself: it is
 * not compressed with zlib, refers to another file by its place, or is damaged. The caller frees it.
 */
void *elf_unpack_dwarf(Elf *elf, size_t *size_bytes);
