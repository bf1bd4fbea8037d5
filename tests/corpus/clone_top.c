// build: cc -O2 -g {src} -o {out}
/* A clone() child that ends in a jump to a probed function, with only the return address left on its stack. */
#include "clone_child.h"

SITE site_parent(size_t n)
{
	return GOT(malloc(n), n);
}

static int unmap(void *page)
{
	return munmap(page, PAGE_BYTES);
}

static void discard(void *block)
{
	free(block);
}

static void *make(void *size)
{
	return malloc((size_t)size);
}

int main(void)
{
	site_parent(10);
	run_child(unmap, mmap(NULL, PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	run_child(discard, NULL);
	run_child(make, (void *)24);
	return report();
}
