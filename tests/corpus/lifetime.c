// build: cc -O2 -g {src} -o {out}
// build: cc -O2 -g -static {src} -o {out}
// build: musl-gcc -O2 -g {src} -o {out}
/* Allocates before main, after it, and after closing every descriptor but its output. */
#include "corpus.h"

SITE site_constructor(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_no_descriptors(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_at_exit(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_destructor(size_t n)
{
	return GOT(malloc(n), n);
}

__attribute__((constructor)) static void first(void)
{
	site_constructor(11);
}

static void at_exit(void)
{
	site_at_exit(33);
}

__attribute__((destructor)) static void last(void)
{
	site_destructor(44);
	_exit(report());
}

int main(void)
{
	atexit(at_exit);
	for (int fd = 0; fd < 1024; fd++)
		CHECK(fd == STDOUT_FILENO || (close(fd) == 0) == (fd <= STDERR_FILENO));
	site_no_descriptors(22);
	return 0;
}
