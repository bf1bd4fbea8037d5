/* Turns locations into functions, files and lines. */
#pragma once

#include "modules/space.h"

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
 * one for the function that holds them; for a marker, nothing. The strings are as the file has them, and live
 * as long as @symbolizer.
 */
void symbolizer_lookup(struct symbolizer *symbolizer, const struct location *location, GArray *frames);
/** Has the next look-ups read what has been added to perf maps. */
void symbolizer_refresh(struct symbolizer *symbolizer);

/** A symbol as its author wrote it: no version, none of the marks that compilers put on copies, and demangled.
 */
char *symbol_readable(const char *symbol);
/** Whether the readable name @function, which may be NULL, is @wanted, with or without its scope and
 * parameters. */
bool function_is_called(const char *function, const char *wanted);
/** The function or variable that covers @address in the target, or else module+offset. */
char *name_in_module(const struct loaded_module *module, remote_addr address);
/** A few functions of @space that @wanted may be a slip for, with commas between them; or NULL. */
char *functions_near(const struct space *space, const char *wanted);
/** Whether some module of @space has a symbol for the function @wanted. */
bool functions_have(const struct space *space, const char *wanted);
