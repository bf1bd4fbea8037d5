/* Leaks to ignore, in LeakSanitizer's format: lines of "leak:PATTERN". */
#pragma once

#include "modules/names.h"

/** Adds a GPatternSpec to @patterns for each line. */
bool suppressions_load(GPtrArray *patterns, const char *path, GError **error);
bool suppressions_parse(GPtrArray *patterns, const char *text, GError **error);
/** Whether a pattern matches a function, file or module of @location. */
bool suppressions_match(const GPtrArray *patterns, struct symbolizer *symbolizer,
			const struct location *location);
