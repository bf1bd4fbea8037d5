// build: cc -O2 -g {src} -o {out}
/* Entries that resist a five-byte jump and can still take one. free is one byte with padding behind it; malloc loops
 * back into its own first bytes; calloc starts with a call, and realloc with a call that returns into them. */
#include "corpus.h"

#define BEGIN(name) ".p2align 4\n.globl " #name "\n.type " #name ", @function\n" #name ":\n.cfi_startproc\n"
#define END(name) ".cfi_endproc\n.size " #name ", . - " #name "\n"

__asm__(".pushsection .text\n" BEGIN(free) "ret\n" END(free)
		BEGIN(malloc) "xor %eax, %eax\n 1: inc %eax\n cmp $3, %eax\n jne 1b\n jmp carve\n" END(malloc)
			BEGIN(calloc) "push %rax\n.cfi_adjust_cfa_offset 8\n call product\n pop "
				      "%rcx\n.cfi_adjust_cfa_offset -8\n ret\n" END(calloc) BEGIN(
					      realloc) "push %rax\n.cfi_adjust_cfa_offset 8\n call *%rdx\n pop "
						       "%rcx\n.cfi_adjust_cfa_offset -8\n ret\n" END(
							       realloc) ".p2align 4\n.popsection");

static char heap[1 << 20];
static size_t used;

FRAME void *carve(size_t n)
{
	return heap + ADD(used, n) - n;
}
FRAME void *product(size_t k, size_t n)
{
	return carve(k * n);
}
FRAME void *regrow(void *old, size_t n)
{
	return carve(n);
}

SITE site_malloc(size_t n)
{
	return GOT(malloc(n), n);
}
SITE site_calloc(size_t k, size_t n)
{
	return GOT(calloc(k, n), k * n);
}

SITE site_realloc(struct block b, size_t n)
{
	return REGOT(b, ((void *(*)(void *, size_t, void *))HIDE((char *)realloc))(b.p, n, regrow), n);
}

int main(void)
{
	for (int i = 0; i < 100; i++) {
		release(site_realloc(site_malloc(20), 50));
		site_calloc(3, 10);
	}
	say("STACK site_realloc main");
	return report();
}
