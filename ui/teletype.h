#pragma once

#include <glib.h>

/** Appends the lines that a terminal would show for @bytes, escaped. Only edits within a line are followed. */
void teletype_lines(const char *bytes, GString *text);
