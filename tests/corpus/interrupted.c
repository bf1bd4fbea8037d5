// build: cc -O2 -g {src} -o {out}
// build: cc -O2 -g -DSHARED_POINTER {src} -o {out}
/* An allocator that may be entered at any time. A timer's handler allocates wherever it strikes, which is mostly
 * inside a probe. Or else a thread made by bare clone(), which shares its maker's thread pointer, does. */
#include "corpus.h"
#include <sched.h>
#include <sys/time.h>

static size_t used, freed;
static int ticks, finished;

/* The blocks are never touched, so they need not exist. */
__attribute__((noipa)) void *malloc(size_t n)
{
	return (void *)(0x100000000000 + ADD(used, n));
}
__attribute__((noipa)) void free(void *p)
{
	ADD(freed, p != NULL);
}

SITE site_main(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_intruder(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void intrude(int sig, siginfo_t *info, void *context)
{
	release(site_intruder(24));
	site_intruder(8);
	ADD(ticks, 1);
}

FRAME int twin(void *arg)
{
	for (int i = 0; i < (getenv("SHORT_RUN") ? 300 : 100000); i++)
		intrude(0, NULL, NULL);
	return ADD(finished, 1);
}

int main(void)
{
#ifdef SHARED_POINTER
	static char stack[1 << 16];
	CHECK(clone(twin, stack + sizeof stack,
		    CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD, NULL) > 0);
	while (!LOAD(finished))
		release(site_main(16));
#else
	handle(SIGALRM, intrude, SA_RESTART);
	struct timeval period = { 0, getenv("SHORT_RUN") ? 2000 : 200 };
	setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL);
	while (LOAD(ticks) < 300)
		release(site_main(16));
	signal(SIGALRM, SIG_IGN);
	say("STACK site_intruder intrude main");
#endif
	say("STACK site_main main");
	return report();
}
