// build: cc -O2 -g -pthread {src} -o {out}
// build: cc -O2 -g -pthread -static {src} -o {out}
// build: musl-gcc -O2 -g -pthread -static {src} -o {out}
// build: cc -O2 -g -pthread {src} -o {out} -ljemalloc
// build: cc -O2 -g -pthread {src} -o {out} -lmimalloc
// build: cc -O2 -g -pthread {src} -o {out} -ltcmalloc
/* Blocks are freed by threads other than their makers and the addresses are
 * reused at once, so events recorded out of order give wrong live counts. The
 * hard case is realloc: its old address can be handed to another thread before
 * realloc returns. One arena and sizes above glibc's per-thread cache make that
 * likely, and a share of the blocks is kept so that a misplaced free shows. */
#include "corpus.h"
#include <malloc.h>

#define ROUNDS (getenv("SHORT_RUN") ? 1000 : 20000)
enum { QUEUE = 64 };
static struct block queue[QUEUE];
static unsigned head, tail;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

SITE site_produce(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_seed(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_grow(struct block b, size_t n)
{
	return REGOT(b, realloc(b.p, n), n);
}
SITE site_kept(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void *producer(void *arg)
{
	for (int i = 0; i < ROUNDS; i++) {
		struct block b = fill(site_produce(i % 2 ? 48 : 1100), 0x5a);
		pthread_mutex_lock(&lock);
		while (head - tail == QUEUE)
			pthread_cond_wait(&changed, &lock);
		queue[head++ % QUEUE] = b;
		pthread_cond_broadcast(&changed);
		pthread_mutex_unlock(&lock);
	}
	return arg;
}

FRAME void *consumer(void *arg)
{
	for (int i = 0; i < ROUNDS; i++) {
		pthread_mutex_lock(&lock);
		while (head == tail)
			pthread_cond_wait(&changed, &lock);
		struct block b = queue[tail++ % QUEUE];
		pthread_cond_broadcast(&changed);
		pthread_mutex_unlock(&lock);
		CHECK(holds(b.p, b.size, 0x5a));
		if (i % 100)
			release(b);
	}
	return arg;
}

FRAME void *racer(void *arg)
{
	for (int i = 0; i < ROUNDS / 2; i++) {
		struct block b = fill(site_seed(1100), i), fence = site_kept(1100);
		b = site_grow(b, 3000);
		CHECK(holds(b.p, 1100, i));
		release(b);
		if (i % 4)
			release(fence);
	}
	return arg;
}

int main(void)
{
#ifdef M_ARENA_MAX
	mallopt(M_ARENA_MAX, 1);
#endif
	void *(*roles[])(void *) = { producer, producer, consumer, consumer, racer, racer, racer, racer };
	pthread_t threads[8];
	for (int i = 0; i < 8; i++)
		threads[i] = spawn(roles[i], 0);
	for (int i = 0; i < 8; i++)
		pthread_join(threads[i], NULL);
	say("STACK site_grow racer");
	return report();
}
