/* Keeps as many blocks as its first argument says, of the size in its second. With a third, it says so and waits. */
#include "corpus.h"

static void **newest;

int main(int argc, char **argv)
{
	size_t size = argc > 2 ? strtoul(argv[2], NULL, 10) : 16;
	for (long count = strtol(argv[1], NULL, 10); count > 0; count--) {
		void **block = memset(malloc(size), 1, size);
		*block = newest;
		*HIDE(&newest) = block;
	}
	say("ready");
	return argc > 3 ? pause() : 0;
}
