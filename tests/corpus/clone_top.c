// build: cc -O2 -g {src} -o {out}
/* A clone() child that ends in a jump to a probed function, with only the return address left on its stack. */
#include "corpus.h"
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { STACK_BYTES = 1 << 20, PAGE_BYTES = 4096 };

SITE site_parent(size_t n)
{
	return GOT(malloc(n), n);
}

static int unmap(void *page)
{
	return munmap(page, PAGE_BYTES);
}

static void discard(void *block)
{
	free(block);
}

static void *make(void *size)
{
	return malloc((size_t)size);
}

static void run_child(void *function, void *argument)
{
	char *stack = mmap(NULL, STACK_BYTES + PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			   -1, 0);
	CHECK(mprotect(stack + STACK_BYTES, PAGE_BYTES, PROT_NONE) == 0);
	int status = 0;
	pid_t pid = clone((int (*)(void *))function, stack + STACK_BYTES, CLONE_VM | CLONE_VFORK | SIGCHLD,
			  argument);
	CHECK(waitpid(pid, &status, 0) == pid && WIFEXITED(status));
}

int main(void)
{
	site_parent(10);
	run_child(unmap, mmap(NULL, PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	run_child(discard, NULL);
	run_child(make, (void *)24);
	return report();
}
