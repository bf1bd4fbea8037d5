/* Makes up functions, patches them as a probe would, and runs them before and after. */
#include "arch/arch.h"
#include "support/support.h"

#include <sys/mman.h>

enum {
	AREA_BYTES = 1 << 16,
	DATA_AT = 0,
	POINTER_AT = 8,
	HELPER_AT = 32,
	FUNCTION_AT = 256,
	STUB_AT = 1 << 15
};

struct maker {
	uint8_t *area;
	size_t at;
};

#define EMIT(maker, ...) emit(maker, (const uint8_t[]){ __VA_ARGS__ }, sizeof((const uint8_t[]){ __VA_ARGS__ }))

static void emit(struct maker *maker, const uint8_t *bytes, size_t size)
{
	memcpy(maker->area + maker->at, bytes, size);
	maker->at += size;
}

static void emit_distance(struct maker *maker, size_t target, size_t bytes_after)
{
	int32_t distance = (int32_t)(target - maker->at - 4 - bytes_after);
	emit(maker, (const uint8_t *)&distance, 4);
}

/** Each piece changes %rdi in its own way. %esi counts down, and bounds the loops. */
static void emit_piece(struct maker *maker, GRand *random, const size_t *starts, int count)
{
	uint8_t value = (uint8_t)g_rand_int_range(random, 1, 100);
	switch (g_rand_int_range(random, 0, 10)) {
	case 0: /* nop */
		EMIT(maker, 0x90);
		break;
	case 1: /* add %edi, %edi */
		EMIT(maker, 0x01, 0xff);
		break;
	case 2: /* add data(%rip), %rdi */
		EMIT(maker, 0x48, 0x03, 0x3d);
		emit_distance(maker, DATA_AT, 0);
		break;
	case 3: /* imul $value, data(%rip), %eax; xor %eax, %edi */
		EMIT(maker, 0x6b, 0x05);
		emit_distance(maker, DATA_AT, 1);
		EMIT(maker, value, 0x31, 0xc7);
		break;
	case 4: /* test %edi, %edi; jp over; inc %edi */
		EMIT(maker, 0x85, 0xff, 0x7a, 2, 0xff, 0xc7);
		break;
	case 5: /* jmp over; ud2 */
		EMIT(maker, 0xeb, 2, 0x0f, 0x0b);
		break;
	case 6: /* call helper */
		EMIT(maker, 0xe8);
		emit_distance(maker, HELPER_AT, 0);
		break;
	case 7: /* call *pointer(%rip), or call *%rdx */
		if (value % 2) {
			EMIT(maker, 0xff, 0xd2);
			break;
		}
		EMIT(maker, 0xff, 0x15);
		emit_distance(maker, POINTER_AT, 0);
		break;
	case 8: /* a long nop */
		EMIT(maker, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0);
		break;
	default: /* dec %esi; jg some earlier piece */
		EMIT(maker, 0xff, 0xce, 0x0f, 0x8f);
		emit_distance(maker, starts[g_rand_int_range(random, 0, count + 1)], 0);
	}
}

static struct remote_range make_function(uint8_t *area, GRand *random)
{
	memset(area, 0, FUNCTION_AT + 512);
	const uint64_t data[] = { g_rand_int(random), (uintptr_t)area + HELPER_AT };
	memcpy(area, data, sizeof data);
	struct maker maker = { area, HELPER_AT };
	EMIT(&maker, 0x8d, 0x7c, 0x7f, 0x01, 0xc3); /* lea 1(%rdi,%rdi,2), %edi; ret */
	maker.at = FUNCTION_AT;
	size_t starts[8];
	for (int count = 0, pieces = g_rand_int_range(random, 0, 8); count < pieces; count++) {
		starts[count] = maker.at;
		emit_piece(&maker, random, starts, count);
	}
	EMIT(&maker, 0x97, 0xc3); /* xchg %eax, %edi; ret */
	if (g_rand_boolean(random))
		memset(area + maker.at, 0xcc, align_up(maker.at, 16) - maker.at);
	return (struct remote_range){ (uintptr_t)area + FUNCTION_AT, (uintptr_t)area + maker.at };
}

__attribute__((no_sanitize("undefined"))) static uint64_t results(uint8_t *area)
{
	uint32_t (*function)(uint64_t, int, void *) = (void *)(area + FUNCTION_AT);
	uint64_t digest = 0;
	for (int i = 0; i < 8; i++)
		digest = digest * 1000003 + function((uint64_t)i * 7919, i % 4, area + HELPER_AT);
	return digest;
}

static void patch(struct arch_patch made)
{
	memcpy(GSIZE_TO_POINTER(made.address), made.bytes, made.size_bytes);
}

TEST(a_patched_function_computes_the_same)
{
	uint8_t *area =
		// NOLINTNEXTLINE(clang-analyzer-security.MmapWriteExec)
		mmap(NULL, AREA_BYTES, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	const struct arch_code code = { area, (uintptr_t)area, FUNCTION_AT + 512 };
	const remote_addr stub = code.address + STUB_AT;
	int planned = 0, hops = 0, long_moves = 0, refused = 0;
	for (guint32 seed = 0; seed < 5000; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		struct remote_range function = make_function(area, random);
		uint64_t expected = results(area);
		g_autoptr(GArray) taken = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
		g_autoptr(GArray) moves = g_array_new(FALSE, FALSE, sizeof(struct arch_move));
		g_autoptr(GByteArray) moved = g_byte_array_new();
		struct arch_entry_plan plan;
		if (arch_entry_plan(&code, function, taken, &plan)) {
			refused++;
			continue;
		}
		assert_true(arch_relocate(&code, &plan, stub, moved, moves));
		memcpy(area + STUB_AT, moved->data, moved->len);
		// Nothing may run what has been displaced.
		memset(area + FUNCTION_AT, 0xcc, plan.displaced_bytes);
		patch(arch_jump(plan.hop ? plan.hop : plan.entry, stub));
		if (plan.hop)
			patch(arch_short_jump(plan.entry, plan.hop));
		assert_int_equal(results(area), expected);
		planned++;
		hops += plan.hop != 0;
		long_moves += plan.displaced_bytes > 20;
	}
	assert_true(planned > 4000 && hops > 10 && long_moves > 10 && refused > 10);
	munmap(area, AREA_BYTES);
}

TEST(what_is_out_of_reach_is_refused)
{
	static const uint8_t load[] = { 0x48, 0x8b, 0x05, 0, 0, 0, 0, 0xc3 };
	const struct arch_code code = { load, 0x1000, sizeof load };
	g_autoptr(GArray) moves = g_array_new(FALSE, FALSE, sizeof(struct arch_move));
	g_autoptr(GByteArray) moved = g_byte_array_new();
	const struct arch_entry_plan plan = { 0x1000, 7, 0, false };
	assert_true(arch_relocate(&code, &plan, 0x7fff0000, moved, moves));
	assert_false(arch_relocate(&code, &plan, 0x90000000, moved, moves));
}

static size_t read_code(void *data, remote_addr address, void *buffer, size_t size_bytes)
{
	const struct arch_code *code = data;
	size_t got = address < code->size_bytes ? MIN(size_bytes, code->size_bytes - address) : 0;
	memcpy(buffer, code->bytes + (got ? address : 0), got);
	return got;
}

static bool derive(const uint8_t *bytes, size_t size, struct arch_derived_frame *frame)
{
	return arch_derive_frame(read_code, &(struct arch_code){ bytes, 0, size }, 1, true,
				 (struct remote_range){}, frame);
}

TEST(a_frame_is_read_from_its_epilogue)
{
	struct arch_derived_frame frame;
	/* push %rax; pop %rcx; jne +2; ud2; add $24, %rsp; pop %rbx; pop %rbp; ret */
	static const uint8_t plain[] = { 0,    0x50, 0x59, 0x75, 2,    0x0f, 0x0b,
					 0x48, 0x83, 0xc4, 24,   0x5b, 0x5d, 0xc3 };
	assert_true(derive(plain, sizeof plain, &frame) && !frame.from_fp);
	assert_int_equal(frame.cfa_offset, 48);
	assert_true(frame.saved_at[0] == -24 && frame.saved_at[1] == -16 && frame.saved_at[2] == 0);
	/* sub %rax, %rsp; leave; ret */
	static const uint8_t framed[] = { 0, 0x48, 0x29, 0xc4, 0xc9, 0xc3 };
	assert_true(derive(framed, sizeof framed, &frame) && frame.from_fp && frame.cfa_offset == 16);
	/* The next function, after a call that never returns: push %rbx; pop %rbx; ret */
	static const uint8_t stranger[] = { 0, 0x53, 0x5b, 0xc3 };
	assert_false(derive(stranger, sizeof stranger, &frame));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(a_patched_function_computes_the_same),
		CASE(what_is_out_of_reach_is_refused),
		CASE(a_frame_is_read_from_its_epilogue),
	};
	return RUN_CASES(cases);
}
