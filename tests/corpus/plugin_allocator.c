// build: cc -O2 -g -DPLUGIN -shared -fPIC {src} -o {out}.so -l:libjemalloc_pic.a -ftls-model=global-dynamic -Wl,-Bsymbolic -pthread -lm && cc -O2 -g {src} -o {out}
// build: cc -O2 -g -DPLUGIN -DOWN=_rjem_ -shared -fPIC {src} -o {out}.so && cc -O2 -g {src} -o {out}
// build: cc -O2 -g -DPLUGIN -DOWN=je_ -shared -fPIC {src} -o {out}.so && cc -O2 -g {src} -o {out}
// build: cc -O2 -g -DPLUGIN -DMIMALLOC -shared -fPIC {src} -o {out}.so -lmimalloc && cc -O2 -g {src} -o {out}
// command: env GLIBC_TUNABLES=glibc.rtld.optional_static_tls=16384
/* An allocator that arrives inside a plugin, while another thread is busy, and is private to it. With OWN it has
 * jemalloc's names under a prefix, is hidden, and is unloaded and loaded again. */
#include "corpus.h"
#include <dlfcn.h>

#ifdef PLUGIN
#ifdef OWN
#define JOINED(a, b) a##b
#define NAMED(prefix, name) JOINED(prefix, name)
#define HIDDEN __attribute__((visibility("hidden"), noipa))
#define take NAMED(OWN, malloc)
#define give NAMED(OWN, free)
static char arena[1 << 16];
static size_t used, returned;

HIDDEN void *take(size_t n)
{
	return arena + ADD(used, n) - n;
}
HIDDEN void give(void *p)
{
	ADD(returned, p != NULL);
}
HIDDEN int NAMED(OWN, mallctl)(void)
{
	return ENOENT;
}
#elif defined MIMALLOC
#include <mimalloc.h>
#define take mi_zalloc
#define give mi_free
#else
#define take malloc
#define give free
#endif

FRAME void *site_in_plugin(size_t n)
{
	return HIDE((char *)take(n));
}
FRAME void plugin_free(void *p)
{
	give(p);
}
#else
static int stop;

SITE site_busy(size_t n)
{
	return GOT(malloc(n), n);
}

static void *busy(void *arg)
{
	for (; !LOAD(stop); usleep(50))
		release(site_busy(10));
	return arg;
}

int main(int argc, char **argv)
{
	char path[4096];
	snprintf(path, sizeof path, "%s.so", argv[0]);
	pthread_t thread = spawn(busy, 0);
	for (int round = 0; round < 3; round++) {
		void *plugin = dlopen(path, RTLD_NOW);
		if (!plugin)
			return say("FAIL %s", dlerror()), 1;
		void *(*site)(size_t) = dlsym(plugin, "site_in_plugin");
		void (*plugin_free)(void *) = dlsym(plugin, "plugin_free");
		for (size_t n = 1; n <= 50; n++) {
			struct block b = record(TALLY("site_in_plugin"), site(n), n);
			if (round < 2 || n % 2)
				plugin_free(forget(b));
		}
		// The real ones leave a destructor for each thread behind.
		if (!dlsym(plugin, "mallctl") && !dlsym(plugin, "mi_free"))
			CHECK(dlclose(plugin) == 0);
	}
	ADD(stop, 1);
	pthread_join(thread, NULL);
	say("STACK site_in_plugin main");
	return report();
}
#endif
