// build: c++ -std=c++23 -O2 -g -DALLOCATOR -shared -fPIC {src} -o {out}.so && c++ -std=c++23 -O2 -g {src} {out}.so -o {out}
// build: c++ -std=c++23 -O2 -g -DALLOCATOR -fno-omit-frame-pointer -shared -fPIC {src} -o {out}.so && c++ -std=c++23 -O2 -g {src} {out}.so -o {out}
/* A small allocator whose operator new throws. With frame pointers, as some distributions build everything, it has
 * only such frames for a probe to imitate. The values that the catcher keeps in registers must come through. */
#include "corpus.h"
#include <new>

#ifdef ALLOCATOR
extern "C" void *__libc_malloc(size_t size);
extern "C" void __libc_free(void *block);

extern "C" void *malloc(size_t n) noexcept
{
	return __libc_malloc(n);
}
extern "C" void free(void *p) noexcept
{
	__libc_free(p);
}

FRAME void *carve(size_t n)
{
	char scratch[120];
	HIDE(scratch);
	__asm__ volatile(".nops 8");
	void *p = __libc_malloc(n);
	if (!p)
		throw std::bad_alloc();
	return p;
}

FRAME void spare_frame(long n)
{
	char scratch[120];
	HIDE(scratch);
	__asm__ volatile(".nops 8");
	usleep(n);
}

void *operator new(size_t n)
{
	return carve(n);
}
void *operator new[](size_t n)
{
	return carve(n);
}
void operator delete(void *p) noexcept
{
	__libc_free(p);
}
void operator delete[](void *p) noexcept
{
	__libc_free(p);
}
#else
SITE site_new(size_t n)
{
	return GOT(operator new(n), n);
}
SITE site_array(size_t n)
{
	return GOT(operator new[](n), n);
}

FRAME long catches(long a, long b, long c, long d, long e, long f)
{
	try {
		HIDE(operator new[](TOO_BIG) != nullptr);
	} catch (const std::bad_alloc &) {
		return a + 10 * b + 100 * c + 1000 * d + 10000 * e + 100000 * f;
	}
	return 0;
}

int main()
{
	for (size_t n = 1; n < 50; n++) {
		operator delete(forget(site_new(n)));
		site_array(n);
		CHECK(catches(1, 2, 3, 4, 5, 6) == 654321);
	}
	say("STACK site_array main");
	return report();
}
#endif
