// build: cc -O2 -g {src} -o {out}
// build: cc -O2 -g -fno-omit-frame-pointer {src} -o {out}
// build: cc -O2 -g -static {src} -o {out}
/* Coroutines on stacks with guard pages. Each stack is unmapped, and a shorter one takes its place, so the bounds
 * that were right for the first lead off the second. */
#include "corpus.h"
#include <sys/mman.h>
#include <ucontext.h>

enum { COROUTINES = 8, PAGE = 4096, LARGEST = 32 * PAGE };
static ucontext_t scheduler, contexts[COROUTINES];

SITE site_in_coroutine(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_in_scheduler(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void nested(int index, int levels)
{
	char padding[1500];
	HIDE(padding);
	release(site_in_coroutine(10 + levels));
	CHECK(swapcontext(&contexts[index], &scheduler) == 0);
	if (levels)
		nested(index, levels - 1);
	site_in_coroutine(5);
}

FRAME void coroutine(int index)
{
	nested(index, 9);
}

int main(void)
{
	char *area = mmap(NULL, (size_t)COROUTINES * LARGEST, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	for (size_t size = LARGEST - PAGE; size > 8UL * PAGE; size -= 3UL * PAGE) {
		for (int i = 0; i < COROUTINES; i++) {
			char *stack = area + (size_t)i * LARGEST;
			CHECK(mprotect(stack, LARGEST, PROT_NONE) == 0 &&
			      mprotect(stack, size, PROT_READ | PROT_WRITE) == 0);
			getcontext(&contexts[i]);
			contexts[i].uc_stack = (stack_t){ .ss_sp = stack, .ss_size = size };
			contexts[i].uc_link = &scheduler;
			makecontext(&contexts[i], (void (*)(void))coroutine, 1, i);
		}
		for (int turn = 0; turn < 11 * COROUTINES; turn++) {
			CHECK(swapcontext(&scheduler, &contexts[turn % COROUTINES]) == 0);
			release(site_in_scheduler(20));
		}
	}
	say("STACK site_in_coroutine nested coroutine");
	say("STACK site_in_scheduler main");
	return report();
}
