/* Included ahead of a program with one thread, this has it print the longest that it waited over a malloc(), in ms. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double longest_ms;

static inline void *timed_malloc(size_t size)
{
	static unsigned calls;
	static double last_ms;
	if (calls++ % 64 == 0) {
		struct timespec now;
		clock_gettime(CLOCK_MONOTONIC, &now);
		double now_ms = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
		longest_ms = last_ms && now_ms - last_ms > longest_ms ? now_ms - last_ms : longest_ms;
		last_ms = now_ms;
	}
	return malloc(size);
}

__attribute__((destructor)) static void print_longest(void)
{
	printf("%.0f\n", longest_ms);
}

#define malloc timed_malloc
