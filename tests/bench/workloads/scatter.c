/* Keeps as many blocks as its first argument says, of the size in its second, each with as many pointers to random
 * others as its third. With a fourth, it says so and waits. */
#include "corpus.h"

static void *kept;

int main(int argc, char **argv)
{
	size_t count = strtoul(argv[1], NULL, 10), size = strtoul(argv[2], NULL, 10),
	       links = strtoul(argv[3], NULL, 10);
	void ***blocks = calloc(count, sizeof *blocks);
	for (size_t i = 0; i < count; i++)
		blocks[i] = calloc(1, size);
	for (size_t i = 0; i < count * links; i++)
		blocks[i / links][i % links] = blocks[(size_t)random() % count];
	*HIDE(&kept) = blocks[0];
	free(blocks);
	say("ready");
	return argc > 4 ? pause() : 0;
}
