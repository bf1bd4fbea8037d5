// build: cc -O2 -g -DMIMALLOC {src} -o {out} -lmimalloc
// build: cc -O2 -g {src} -o {out} -ltcmalloc_minimal
/* mimalloc and tcmalloc, called by their own names. */
#include "corpus.h"

#ifdef MIMALLOC
#include <mimalloc.h>
SITE site_plain(size_t n)
{
	return GOT(mi_zalloc(n), n);
}
SITE site_aligned(size_t n)
{
	return GOT(mi_malloc_aligned(n, 256), n);
}
SITE site_other(size_t n)
{
	return GOT(mi_heap_calloc(mi_heap_get_default(), n, 3), n * 3);
}
SITE site_resize(struct block b, size_t n)
{
	return REGOT(b, mi_reallocn(b.p, n, 2), n * 2);
}
#define give mi_free
#else
#include <gperftools/tcmalloc.h>
SITE site_plain(size_t n)
{
	return GOT(tc_malloc(n), n);
}
SITE site_aligned(size_t n)
{
	return GOT(tc_memalign(256, n), n);
}
SITE site_other(size_t n)
{
	return GOT(tc_malloc_skip_new_handler(n), n);
}
SITE site_resize(struct block b, size_t n)
{
	return REGOT(b, tc_realloc(b.p, n), n);
}
#define give tc_free
#endif

int main(void)
{
	for (size_t n = 1; n < 3000; n += 37) {
		give(forget(site_resize(site_plain(n), 4 * n)));
		give(forget(site_aligned(n)));
		site_resize(site_other(n), n);
	}
	say("STACK site_resize main");
	return report();
}
