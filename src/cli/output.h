/* Where a report goes. A regular file is written under another name and then renamed, so that a failure leaves
 * the old one. */
#pragma once

#include "target/error.h"

#include <stdio.h>
#include <sys/types.h>

struct output {
	const char *name;
	FILE *stream;
	char *final_path, *draft_path;
};

enum { OUTPUT_PRIVATE = 0600, OUTPUT_PUBLIC = 0644 };

/** @path may be NULL or "-" for standard output, and must not be a recording. A new file gets @mode. */
bool output_open(struct output *output, const char *path, mode_t mode, GError **error);
bool output_close(struct output *output, GError **error);
/** Closes it and leaves no trace. */
void output_discard(struct output *output);
