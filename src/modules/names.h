/* Turns locations into functions, files and lines. */
#pragma once

#include "modules/catalog.h"

/** Use each one from a single thread: libdw takes no locks for us. */
struct symbolizer;

struct source_frame {
	const char *function; /* demangled; NULL if no symbol covers the address */
	const char *file;     /* NULL if not known */
	uint32_t line;
};

struct symbolizer *symbolizer_new(void);
void symbolizer_free(struct symbolizer *symbolizer);

/**
 * Appends to @frames a `struct source_frame` for each call that is inlined at @location, innermost first, then
 * one for the function that holds them. The strings are as the file has them, and live as long as @symbolizer.
 */
void symbolizer_lookup(struct symbolizer *symbolizer, const struct location *location, GArray *frames);
/** Has the next look-ups read what has been added to perf maps. */
void symbolizer_refresh(struct symbolizer *symbolizer);
