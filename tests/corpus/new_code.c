// build: cc -O2 -g -shared -fPIC -DPLUGIN {src} -o {out}.so && cc -O2 -g {src} -o {out}
/* Stacks with new return addresses, whose code or process is gone a moment later. */
#include "corpus.h"

#ifdef PLUGIN
FRAME void site_in_destructor(void)
{
	(void)HIDE((char *)malloc(77));
}

static __attribute__((destructor)) void unload(void)
{
	// memspy is still behind when the library goes.
	for (int i = 0; i < (getenv("SHORT_RUN") ? 1 : 200000); i++)
		free(HIDE((char *)malloc(1)));
	site_in_destructor();
}
#else
#include <dlfcn.h>

SITE site_last(size_t n)
{
	return GOT(malloc(n), n);
}

int main(int argc, char **argv)
{
	char path[4096];
	snprintf(path, sizeof path, "%s.so", argv[0]);
	void *library = dlopen(path, RTLD_NOW);
	CHECK(library && dlclose(library) == 0);

	say("STACK site_in_destructor dlclose main");
	say("STACK site_last main");
	site_last(5);
	_exit(report());
}
#endif
