/* What memspy says when it has let go of every process. */
#pragma once

#include "cli/session.h"

/** What is kept of a child that was to be traced. */
struct followed_child;

/** Copies @path and @failure. Each of the last three may be NULL. */
struct followed_child *followed_child_new(pid_t pid, const char *path, const struct writer_file *file,
					  const GError *failure);
void followed_child_free(void *child);

/** Waits for the recordings, and prints the summary and any failure. Returns 0, or the exit status that they
 * call for. */
int closing_report(const struct session *first, const GPtrArray *followed);
