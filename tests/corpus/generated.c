// build: cc -O2 -g -fno-omit-frame-pointer {src} -o {out}
/* Code made at run time calls back into C: one piece keeps a frame pointer, and the other has put rubbish there,
 * in turn a guard page, the top of the stack and nothing at all. */
#include "corpus.h"
#include <sys/mman.h>

SITE site_framed(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_rubbish(size_t n)
{
	return GOT(malloc(n), n);
}

SITE site_fleeting(size_t n)
{
	return GOT(malloc(n), n);
}

FRAME void under_fleeting(void)
{
	site_fleeting(30);
}
FRAME void under_framed(void)
{
	site_framed(10);
}
FRAME void under_rubbish(void)
{
	site_rubbish(20);
}

int main(int argc, char **argv)
{
	/* push %rbp; mov %rsp or %rsi, %rbp; call *%rdi; pop %rbp; ret */
	static const unsigned char framed[] = { 0x55, 0x48, 0x89, 0xe5, 0xff, 0xd7, 0x5d, 0xc3 };
	static const unsigned char rubbish[] = { 0x55, 0x48, 0x89, 0xf5, 0xff, 0xd7, 0x5d, 0xc3 };
	char *code = mmap(NULL, 8192, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(code, framed, sizeof framed);
	memcpy(code + 64, rubbish, sizeof rubbish);
	CHECK(mprotect(code + 4096, 4096, PROT_NONE) == 0);
	char *top = (char *)(((uintptr_t)argv[0] | 4095) + 1);
	char *values[] = { code + 4096, top - 8, top - 16, top + 4096, (char *)argv, NULL, (char *)-8 };
	for (size_t i = 0; i < 70; i++) {
		((void (*)(void (*)(void)))code)(under_framed);
		((void (*)(void (*)(void), char *))(code + 64))(under_rubbish, values[i % 7]);
	}
	// These pieces are no code any more by the time that memspy looks.
	for (size_t i = 0; i < 2; i++) {
		char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS,
				  -1, 0);
		((void (*)(void (*)(void)))memcpy(page + 64 * i, framed, sizeof framed))(under_fleeting);
		CHECK((i ? munmap(page, 4096) : mprotect(page, 4096, PROT_READ)) == 0);
	}
	say("STACK site_fleeting under_fleeting ? main");
	say("STACK site_framed under_framed ? main");
	say("STACK site_rubbish under_rubbish ?");
	return report();
}
