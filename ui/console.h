/* The terminal of a program that runs behind the dashboard. */
#pragma once

#include "target/error.h"

#include <sys/types.h>

struct console;

/** Forks, so call it before any thread starts. */
struct console *console_new(GError **error);
/** For the program's standard streams. */
int console_terminal(const struct console *console, int *master);
/** Starts to take in the output of @program, which has been forked. */
void console_start(struct console *console);

/** Appends its latest lines to @text, escaped. */
void console_lines(struct console *console, GString *text);
/** Rises with each piece of output. */
unsigned console_version(const struct console *console);
void console_type(struct console *console, const char *bytes, size_t size_bytes);
void console_resize(const struct console *console, int rows, int columns);

/** Writes all its output so far to the real terminal, where the rest then goes. With @with_input, so do keys.
 */
void console_hand_over(struct console *console, bool with_input);
/** A helper process carries on for as long as the program writes, as it does if memspy is killed. */
void console_free(struct console *console);
