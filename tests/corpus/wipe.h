/* For programs whose leaks are counted. */
#include "corpus.h"

/* Finished calls leave pointers on the stack, which would hide leaks. */
FRAME void wipe_stack(void)
{
	char area[1 << 16];
	explicit_bzero(area, sizeof area);
}
