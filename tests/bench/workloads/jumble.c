/* Makes as many blocks as its first argument says, of random sizes up to its second, and frees a random quarter: in
 * the order that its third names. The others point into each other. With a fourth, it says so and waits. */
#include "corpus.h"

static void *kept;

int main(int argc, char **argv)
{
	size_t count = strtoul(argv[1], NULL, 10), most_bytes = strtoul(argv[2], NULL, 10), doomed_count = 0;
	bool shuffles = strcmp(argv[3], "random") == 0;
	char **doomed = calloc(count, sizeof *doomed), *last = NULL;
	for (size_t i = 0; i < count; i++) {
		size_t size_bytes = sizeof last + (size_t)random() % (most_bytes - sizeof last);
		char *block = calloc(1, size_bytes);
		if (random() % 4) {
			*(char **)block = last;
			last = block + size_bytes / 2;
			continue;
		}
		size_t place = shuffles ? (size_t)random() % (doomed_count + 1) : doomed_count;
		doomed[doomed_count++] = doomed[place];
		doomed[place] = block;
	}
	for (size_t i = 0; i < doomed_count; i++)
		free(doomed[i]);
	free(doomed);
	*HIDE(&kept) = last;
	say("ready");
	return argc > 4 ? pause() : 0;
}
