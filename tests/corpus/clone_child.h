/* Runs a function in a clone() child that has nothing on its stack above the return address. */
#pragma once

#include "corpus.h"
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { STACK_BYTES = 1 << 20, PAGE_BYTES = 4096 };

static inline void run_child(void *function, void *argument)
{
	char *stack = (char *)mmap(NULL, STACK_BYTES + PAGE_BYTES, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(mprotect(stack + STACK_BYTES, PAGE_BYTES, PROT_NONE) == 0);
	int status = 0;
	pid_t pid = clone((int (*)(void *))function, stack + STACK_BYTES, CLONE_VM | CLONE_VFORK | SIGCHLD,
			  argument);
	CHECK(waitpid(pid, &status, 0) == pid && WIFEXITED(status));
}
