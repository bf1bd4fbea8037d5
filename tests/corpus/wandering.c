// build: cc -O2 -g {src} -o {out}
// build: cc -O2 -g -fno-omit-frame-pointer {src} -o {out}
// build: clang-22 -O1 -g {src} -o {out}
/* A seeded walk through frames of every shape, each of which leaves the last stack's words lying about. The size
 * of each block is a hash of the calls that led to it, so a stack that is remembered wrongly shows as a site with
 * more than one size. */
#include "corpus.h"
#include <alloca.h>

static unsigned seed = 7;
static void go(size_t path, int levels);

#define STEP(letter) go(path * 31 % 65521 + (letter), levels - 1)

FRAME void plain(size_t path, int levels)
{
	STEP(1);
}

FRAME void twin(size_t path, int levels)
{
	STEP(2);
}

FRAME void roomy(size_t path, int levels)
{
	char untouched[200];
	HIDE(untouched);
	STEP(3);
}

FRAME void growing(size_t path, int levels)
{
	HIDE((char *)alloca(16 + 16 * (size_t)(rand_r(&seed) % 16)));
	STEP(4);
}

FRAME void realigned(size_t path, int levels)
{
	char wide[64] __attribute__((aligned(64)));
	HIDE(wide);
	HIDE((char *)alloca(16 + 16 * (size_t)(rand_r(&seed) % 4)));
	STEP(5);
}

SITE site_one_size(size_t n)
{
	return GOT(malloc(n), n);
}

static __attribute__((noinline)) void go(size_t path, int levels)
{
	static void (*const shapes[])(size_t, int) = { plain, twin, roomy, growing, realigned };
	for (int turns = rand_r(&seed) % 3 + 1; turns > 0; turns--)
		if (levels && rand_r(&seed) % 5)
			HIDE(shapes[rand_r(&seed) % 5])(path, levels);
		else
			release(site_one_size(path + 1));
}

int main(void)
{
	int rounds = getenv("SHORT_RUN") ? 10 : 5000;
	for (int i = 0; i < rounds; i++) {
		go(0, 5);
		// Few stacks that come again and again keep the recorder recalling them.
		for (int j = 0; j < 20; j++)
			go(1000, j % 3);
	}
	say("STACK site_one_size go main");
	say("ALIKE site_one_size");
	return report();
}
