// build: cc -O2 -g -DWRAPPER -DPROGRAM {src} -o {out}
// build: cc -O2 -g -DWRAPPER -DPROGRAM -DHEADER=32 {src} -o {out}
// build: cc -O2 -g -DWRAPPER -DHEADER=16 -shared -fPIC {src} -o {out}.so && cc -O2 -g -DPROGRAM {src} {out}.so -o {out}
/* The program or a library overrides malloc and passes each call on to libc's, as it is or with a header in front.
 * Each block counts once, with the size asked of the outer function; so does a call straight to libc's. */
#include "corpus.h"

void *__libc_malloc(size_t size);
void *__libc_realloc(void *block, size_t size);
void __libc_free(void *block);

#ifdef WRAPPER
#ifndef HEADER
#define HEADER 0
#endif

FRAME char *fetch(size_t n)
{
	return HIDE((char *)__libc_malloc(n + HEADER));
}

__attribute__((noipa)) void *malloc(size_t n)
{
	char *p = fetch(n);
	return p ? p + HEADER : NULL;
}

__attribute__((noipa)) void free(void *p)
{
	__libc_free(p ? (char *)p - HEADER : NULL);
}

__attribute__((noipa)) void *calloc(size_t k, size_t n)
{
	return memset(HIDE((char *)malloc(k * n)), 0, k * n);
}

__attribute__((noipa)) void *realloc(void *old, size_t n)
{
	char *p = __libc_realloc(old ? (char *)old - HEADER : NULL, n + HEADER);
	return p ? p + HEADER : NULL;
}
#endif

#ifdef PROGRAM
SITE site_malloc(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_calloc(size_t n)
{
	return GOT(calloc(2, n), 2 * n);
}
SITE site_realloc(struct block b, size_t n)
{
	return REGOT(b, realloc(b.p, n), n);
}
SITE site_libc(size_t n)
{
	return GOT(__libc_malloc(n), n);
}

int main(void)
{
	for (size_t n = 1; n <= 200; n++) {
		release(site_realloc(site_malloc(n), n * 30));
		site_realloc(site_calloc(n), n);
		site_realloc(site_malloc(3), TOO_BIG);
		__libc_free(forget(site_libc(n)));
	}
	site_libc(5);
	say("STACK site_realloc main");
	say("EXPECT fetch calls=0");
	return report();
}
#endif
