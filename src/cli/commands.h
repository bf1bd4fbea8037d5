/* Each returns the exit status. If it sets @error, that is for the caller to say. */
#pragma once

#include "cli/options.h"

/** `memspy run` and `memspy attach`. */
int watch_command(const struct options *options, GError **error);
int snapshot_command(const struct options *options, GError **error);
int report_command(const struct options *options, GError **error);
int view_command(const struct options *options, GError **error);
int diff_command(const struct options *options, GError **error);

/** Writes @snapshot in the chosen format, to the chosen place. */
bool print_snapshot(const struct options *options, const struct snapshot *snapshot, GError **error);
