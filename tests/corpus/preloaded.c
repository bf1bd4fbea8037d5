// build: cc -O2 -g {src} -o {out} && echo libjemalloc.so.2 >{out}.preload
// build: cc -O2 -g {src} -o {out} && echo libmimalloc.so.2 >{out}.preload
// build: cc -O2 -g {src} -o {out} && echo libtcmalloc_minimal.so.4 >{out}.preload
// build: cc -O2 -g -static -pthread {src} -o {out} -ljemalloc -lm
// build: c++ -O2 -g -static -pthread -x c {src} -o {out} -ltcmalloc_minimal
/* A program that gets its allocator by LD_PRELOAD, after an exec of itself; or has it linked in statically. */
#include "corpus.h"
#include <fcntl.h>

SITE site_malloc(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_realloc(struct block b, size_t n)
{
	return REGOT(b, realloc(b.p, n), n);
}
SITE site_strdup(const char *s)
{
	return GOT(strdup(s), strlen(s) + 1);
}

int main(int argc, char **argv)
{
	char path[4096], library[64] = "";
	snprintf(path, sizeof path, "%s.preload", argv[0]);
	if (!getenv("LD_PRELOAD") && read(open(path, O_RDONLY | O_CLOEXEC), library, sizeof library - 1) > 0) {
		library[strcspn(library, "\n")] = '\0';
		setenv("LD_PRELOAD", library, 1);
		return execv(argv[0], argv);
	}
	for (size_t n = 1; n < 4 << 20; n = n * 3 / 2 + 1) {
		release(site_realloc(site_malloc(n), 2 * n));
		site_realloc(site_strdup(argv[0]), n);
	}
	say("STACK site_realloc main");
	return report();
}
