#pragma once

#include "report/report.h"

/** The format that the end of @path suggests, or else the default. */
const struct report_format *report_format_for_path(const char *path);
