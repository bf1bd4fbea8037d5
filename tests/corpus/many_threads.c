// build: cc -O2 -g -pthread {src} -o {out}
/* Thousands of threads that are all alive at once, and then as many again, one after another. */
#include "corpus.h"

enum { THREADS = 2000 };
static pthread_barrier_t all_there;

SITE site_together(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_in_turn(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void *together(void *arg)
{
	struct block first = site_together(100);
	pthread_barrier_wait(&all_there);
	release(first);
	site_together(7);
	return arg;
}

FRAME void *in_turn(void *arg)
{
	release(site_in_turn(9));
	return (long)arg % 100 ? NULL : site_in_turn(11).p;
}

int main(void)
{
	static pthread_t threads[THREADS];
	pthread_attr_t small;
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 16);
	pthread_barrier_init(&all_there, NULL, THREADS);
	for (int i = 0; i < THREADS; i++)
		CHECK(pthread_create(&threads[i], &small, together, NULL) == 0);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(spawn(in_turn, i), NULL);
	say("STACK site_together together");
	return report();
}
