// build: cc -O2 -g {src} -o {out}
/* A handler's stack is an array in main(), so the frames that it has interrupted lie below its own. */
#include "corpus.h"

SITE site_first(size_t n)
{
	return GOT(malloc(n), n);
}

SITE site_in_handler(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void on_usr1(int sig, siginfo_t *info, void *context)
{
	site_in_handler(10);
}

FRAME void send_signal(void)
{
	site_first(20);
	CHECK(raise(SIGUSR1) == 0);
}

int main(void)
{
	char area[32 << 10];
	CHECK(sigaltstack(&(stack_t){ .ss_sp = area, .ss_size = sizeof area }, NULL) == 0);
	handle(SIGUSR1, on_usr1, SA_ONSTACK);
	send_signal();
	say("STACK site_in_handler on_usr1 send_signal main");
	return report();
}
