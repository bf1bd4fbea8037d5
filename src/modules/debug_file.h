/* Symbols that the user gives for a stripped module. Those of another build would put probes amid instructions.
 */
#pragma once

#include "modules/module.h"

struct debug_file {
	char *path;
	char *build_id; /* or NULL, and then it is known by the others */
	char *code_digest;
	uint32_t checksum;
};

bool debug_file_load(const char *path, struct debug_file *file, GError **error);
void debug_file_clear(struct debug_file *file);
/** The one of @files that is certainly for @module, or NULL. */
const struct debug_file *debug_file_for(const GArray *files, const struct module *module);
/** Of the whole file, as a debuglink has it. */
uint32_t debug_file_checksum(int fd);
