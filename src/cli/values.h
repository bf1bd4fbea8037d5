/* Values as people type them. Each failure says what would have been right. */
#pragma once

#include "target/error.h"

#include <stdint.h>
#include <sys/types.h>

/** "500ms", "30", "1.5 min", "1h30m". It is more than 0. */
bool parse_time(const char *text, int64_t *duration_ms, GError **error);
/** "4096", "512k", "64MiB", "1.5 GB"; always powers of 1024. */
bool parse_size(const char *text, uint64_t *size_bytes, GError **error);
bool parse_number(const char *text, const char *what, int64_t least, int64_t *value, GError **error);
/** Finds @text in a table whose rows start with their name and whose last row has none. */
const void *parse_choice(const char *text, const void *table, size_t row_bytes, GError **error);
/** A process's id, or a name that only one has. */
bool parse_process(const char *text, pid_t *pid, GError **error);
/** The row of such a table whose name @text may be a slip for, or NULL. */
const char *nearest_choice(const char *text, const void *table, size_t row_bytes);
