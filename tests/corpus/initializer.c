// build: cc -O2 -g {src} -o {out}
// build: cc -O0 -g {src} -o {out}
/* Hundreds of calls, each made once, from a frame too large to copy: memspy learns them before they are made. */
#include "corpus.h"

SITE site_entry(size_t n)
{
	return GOT(malloc(n), n);
}

#define TWO(n) site_entry(2 * (n) + 1), release(site_entry(2 * (n) + 2))
#define EIGHT(n) TWO(4 * (n)), TWO(4 * (n) + 1), TWO(4 * (n) + 2), TWO(4 * (n) + 3)
#define THIRTY_TWO(n) EIGHT(4 * (n)), EIGHT(4 * (n) + 1), EIGHT(4 * (n) + 2), EIGHT(4 * (n) + 3)

FRAME void initialize(void)
{
	char temporaries[40000];
	explicit_bzero(temporaries, sizeof temporaries);
	THIRTY_TWO(0UL), THIRTY_TWO(1UL), THIRTY_TWO(2UL), THIRTY_TWO(3UL), THIRTY_TWO(4UL), THIRTY_TWO(5UL);
}

int main(void)
{
	initialize();
	say("STACK site_entry initialize main");
	say("ALIKE site_entry");
	return report();
}
