// build: cc -O2 -g {src} -o {out}
/* A frame has a guard page in it, where the frames of the last stack have been, and stacks with new return
 * addresses pass through it. */
#include "corpus.h"

#include <sys/mman.h>

SITE site_deep(size_t n)
{
	return GOT(malloc(n), n);
}

SITE site_below_guard(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void descend(int levels)
{
	char pad[200];
	HIDE(pad);
	if (levels)
		descend(levels - 1);
	else
		site_deep(10);
}

FRAME void guard(void)
{
	char area[2 * 4096];
	char *page = (char *)(((uintptr_t)HIDE(&area[0]) + 4095) & ~(uintptr_t)4095);
	CHECK(mprotect(page, 4096, PROT_NONE) == 0);
	site_below_guard(20);
	CHECK(mprotect(page, 4096, PROT_READ | PROT_WRITE) == 0);
}

FRAME void go_deep(void)
{
	char pad[5000];
	HIDE(pad);
	descend(4);
}

FRAME void take_turns(size_t offset)
{
	HIDE((char *)__builtin_alloca(offset));
	// The second is walked by the recorder, which then remembers it.
	for (int i = 0; i < HIDE(3); i++)
		HIDE(i < 2 ? go_deep : guard)();
}

int main(void)
{
	for (size_t offset = 16; offset < 4096; offset += 64)
		for (int round = 0; round < (getenv("SHORT_RUN") ? 1 : 50); round++)
			take_turns(offset);
	say("STACK site_below_guard guard take_turns main");
	return report();
}
