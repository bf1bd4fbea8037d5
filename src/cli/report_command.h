#pragma once

#include "cli/options.h"

bool report_command(const struct options *options, GError **error);
