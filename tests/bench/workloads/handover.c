/* One thread allocates and another frees, through a queue. */
#include "corpus.h"

enum { BATCHES = 4000, BATCH = 500 };

static int queue[2];

FRAME void *produce(void *arg)
{
	for (int i = 0; i < BATCHES; i++) {
		char *batch[BATCH];
		for (size_t j = 0; j < BATCH; j++)
			batch[j] = memset(malloc(32 + j), 1, 32);
		CHECK(write(queue[1], batch, sizeof batch) == sizeof batch);
	}
	close(queue[1]);
	return arg;
}

int main(void)
{
	CHECK(pipe(queue) == 0);
	pthread_t producer = spawn(produce, 0);
	for (char *batch[BATCH]; read(queue[0], batch, sizeof batch) == sizeof batch;)
		for (size_t j = 0; j < BATCH; j++)
			free(batch[j]);
	pthread_join(producer, NULL);
	return failures != 0;
}
