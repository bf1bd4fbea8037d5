#pragma once

#include "cli/options.h"

/** `memspy run` and `memspy attach`. Returns the exit status; if it sets @error, that is for the caller to say.
 */
int watch_command(const struct options *options, GError **error);
