/* Makes as many blocks as its first argument says, of random sizes up to its second, and frees a random quarter. The
 * others point into their neighbours. With a third, it says so and waits. */
#include "corpus.h"

static void *kept;

int main(int, char **argv)
{
	size_t count = strtoul(argv[1], NULL, 10), most_bytes = strtoul(argv[2], NULL, 10);
	char *lists[2] = {};
	for (size_t i = 0; i < count; i++) {
		size_t size_bytes = sizeof(char *) + (size_t)random() % (most_bytes - sizeof(char *));
		char **block = calloc(1, size_bytes), **list = &lists[random() % 4 == 0];
		*block = *list;
		*list = (char *)block + (list == lists ? size_bytes / 2 : 0);
	}
	for (char *block = lists[1], *next; block; block = next) {
		next = *(char **)block;
		free(block);
	}
	*HIDE(&kept) = lists[0];
	say("ready");
	return argv[3] ? pause() : 0;
}
