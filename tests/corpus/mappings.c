// build: cc -O2 -g {src} -o {out}
// build: cc -O2 -g -static {src} -o {out}
// build: musl-gcc -O2 -g {src} -o {out}
// build: cc -O2 -g {src} -o {out} -ljemalloc
// build: cc -O2 -g {src} -o {out} -ltcmalloc
/* The mmap heap: mappings cut at either end and in the middle, moved, and mapped over. A file's mapping and the
 * one behind a large malloc are not in it. */
#include "corpus.h"
#include <fcntl.h>
#include <sys/mman.h>

#define PAGES(n) ((size_t)(n) * 4096)
#define ANONYMOUS(at, n, flags)                                                                                \
	HIDE((char *)mmap(at, n, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (flags), -1, 0))

FRAME char *map_cut(size_t n)
{
	return ANONYMOUS(NULL, n, 0);
}
FRAME char *map_seed(size_t n)
{
	return ANONYMOUS(NULL, n, 0);
}
FRAME char *map_under(size_t n)
{
	return ANONYMOUS(NULL, n, 0);
}
FRAME char *map_over(char *at, size_t n)
{
	return ANONYMOUS(at, n, MAP_FIXED);
}
FRAME char *map_fails(size_t n)
{
	return ANONYMOUS(NULL, n, 0);
}
FRAME char *map_moved(char *old, size_t had, size_t n)
{
	return HIDE((char *)mremap(old, had, n, MREMAP_MAYMOVE));
}
FRAME char *map_file(const char *path)
{
	return HIDE((char *)mmap(NULL, 100, PROT_READ, MAP_PRIVATE, open(path, O_RDONLY), 0));
}
SITE site_large(size_t n)
{
	return GOT(malloc(n), n);
}

int main(int argc, char **argv)
{
	char *cut = map_cut(PAGES(10));
	CHECK(munmap(cut, PAGES(1)) == 0 && munmap(cut + PAGES(9), 1) == 0 &&
	      munmap(cut + PAGES(4), PAGES(2)) == 0);
	CHECK(munmap(cut + PAGES(1) + 1, PAGES(1)) != 0);
	say("EXPECT map_cut calls=1 bytes=%zu live_blocks=2 live_bytes=%zu", PAGES(10), PAGES(6));

	char *seed = map_seed(PAGES(3));
	CHECK(map_moved(seed, PAGES(3), TOO_BIG) == MAP_FAILED);
	CHECK(map_moved(seed, PAGES(3), PAGES(300)) != MAP_FAILED);
	CHECK(munmap(map_seed(5000), 5000) == 0);
	say("EXPECT map_seed calls=2 bytes=%zu live_blocks=0 live_bytes=0", PAGES(3) + 5000);
	say("EXPECT map_moved calls=1 bytes=%zu live_blocks=1 live_bytes=%zu", PAGES(300), PAGES(300));

	map_over(map_under(PAGES(8)) + PAGES(6), PAGES(2));
	say("EXPECT map_under calls=1 live_blocks=1 live_bytes=%zu", PAGES(6));
	say("EXPECT map_over calls=1 live_blocks=1 live_bytes=%zu", PAGES(2));

	CHECK(map_fails(TOO_BIG) == MAP_FAILED && map_file(argv[0]) != MAP_FAILED);
	say("EXPECT map_fails calls=0");
	say("EXPECT map_file calls=0");
	release(site_large(40 << 20));
	site_large(50 << 20);
	say("STACK map_moved main");
	return report();
}
