/* Starts a program so that it can be traced from its first instruction. */
#pragma once

#include "target/target.h"

struct launch_setting {
	int terminal; /* controls the program, and replaces each standard stream that is a terminal; or -1 */
	int master;   /* its other end */
	bool own_session; /* so that it can be left stopped: the kernel hangs up on a stopped job that loses its
				     parent */
};

struct launch {
	pid_t pid;
	int socket;
	const char *program;
};

/**
 * Forks a child that waits to run @argv. Call it before memspy starts a thread or changes its signals or
 * limits, which the program would inherit. If memspy dies or cancels, the program never runs.
 */
bool launch_prepare(char *const *argv, struct launch_setting setting, struct launch *launch, GError **error);
/** Returns the target in the state TARGET_EXECUTED. */
struct target *launch_start(struct launch *launch, GError **error);
void launch_cancel(struct launch *launch);
