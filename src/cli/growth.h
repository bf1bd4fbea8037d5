#pragma once

#include "cli/options.h"

/** Within one recording, children cannot be judged. */
bool growth_check_alone(const struct snapshot *snap, const char *path, GError **error);
/** Adds to @snap, which is from @path, the last snapshots of the children that were recorded beside it. */
bool growth_add_children(struct snapshot *snap, const char *path, GError **error);
/** Says the verdicts, and returns the exit status that they call for. */
int growth_judge(const struct options *options, const struct snapshot *diff, GError **error);
