/* Fills in the templates of stubs.S. */
#include "arch/arch.h"

#include <assert.h>
#include <string.h>
#include <sys/syscall.h>

extern const uint8_t injector[], injector_plain[], injector_saved[], injector_name[], injector_end[];

enum {
	SYSCALL_INSTRUCTION_BYTES = 2,
	SAVE_INSTRUCTION_BYTES = 8,
	MULTIPLY_INSTRUCTION_BYTES = 9,
	MAX_BORROWED_FRAME_BYTES = 192,
	TRAP_FLAG = 0x100
};

struct stub_data {
	uint64_t enter, leave, stubs_start, stubs_bytes, hiding_place, tag, countdowns, filter, multiplier,
		measure;
};

/** Each offset but @entry is of the end of the instruction that it names, or 0 if the template has none. */
struct stub_template {
	const uint8_t *start;
	uint32_t entry, end, block, open, return_point, size, caller_sp, close, stack_arg, fp_back;
};

/** By entry report, wrapping, and whether it samples. */
extern const struct stub_template stub_templates[3][4][2];

static size_t distance(const uint8_t *from, const uint8_t *to)
{
	return (uintptr_t)to - (uintptr_t)from;
}

/** Fills the 32-bit field that ends at @end. */
static void fill_blank(uint8_t *end, int64_t value)
{
	int32_t field = (int32_t)value;
	memcpy(end - sizeof field, &field, sizeof field);
}

bool arch_frame_borrow(struct arch_borrowed_frame *frame)
{
	if (frame->has_fp && (frame->frame_bytes != 16 || frame->saved_at[ARCH_KEPT_FP] != -16))
		return false;
	frame->frame_bytes = frame->has_fp ? ARCH_FP_FRAME_BYTES : frame->frame_bytes;
	int64_t size = frame->frame_bytes;
	if (size % 16 != 0 || size > MAX_BORROWED_FRAME_BYTES || size < ARCH_FRAME_BYTES + 8)
		return false;
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		if (frame->saved_at[i] &&
		    (frame->saved_at[i] > -16 || size + frame->saved_at[i] < ARCH_FRAME_BYTES))
			return false;
	return true;
}

const struct arch_borrowed_frame arch_own_fp_frame = { .frame_bytes = ARCH_FP_FRAME_BYTES,
						       .saved_at[ARCH_KEPT_FP] = -16,
						       .has_fp = true };

static void imitate_frame(uint8_t *code, const struct stub_template *template,
			  const struct arch_borrowed_frame *frame)
{
	int64_t size = frame->frame_bytes;
	uint8_t *opened = code + template->open;
	fill_blank(opened, size - 8);
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		fill_blank(opened + (i + 1) * SAVE_INSTRUCTION_BYTES,
			   frame->saved_at[i] ? size + frame->saved_at[i] : 0);
	static const uint8_t nop[SAVE_INSTRUCTION_BYTES] = { 0x0f, 0x1f, 0x84 };
	uint8_t *fp_changes[] = { opened + (size_t)ARCH_KEPT_REGS * SAVE_INSTRUCTION_BYTES,
				  code + template->fp_back - SAVE_INSTRUCTION_BYTES };
	for (size_t i = 0; i < G_N_ELEMENTS(fp_changes); i++)
		if (frame->has_fp)
			fill_blank(fp_changes[i] + SAVE_INSTRUCTION_BYTES, size - 16);
		else
			memcpy(fp_changes[i], nop, sizeof nop);
}

static int64_t saved_arg_offset(uint8_t argument)
{
	return (int64_t)(offsetof(struct arch_call_frame, args) + (argument - 1U) * sizeof(uint64_t));
}

static void aim_sampling(uint8_t *code, const struct stub_template *template,
			 const struct arch_sampling *sampling)
{
	static const uint8_t nop[MULTIPLY_INSTRUCTION_BYTES] = { 0x66, 0x0f, 0x1f, 0x84 };
	if (template->block && sampling->block_arg == 2)
		code[template->block - 1] = 0xf0; /* mov %rsi, %rax */
	if (!template->size)
		return;
	fill_blank(code + template->size, saved_arg_offset(sampling->size_arg));
	if (sampling->count_arg)
		fill_blank(code + template->size + sizeof nop, saved_arg_offset(sampling->count_arg));
	else
		memcpy(code + template->size, nop, sizeof nop);
}

struct arch_stub_layout arch_stub_build(const struct arch_stub *stub, GByteArray *out)
{
	const struct stub_template *template =
		&stub_templates[stub->report][stub->wrapping][stub->sampling.countdowns != 0];
	const struct stub_data data = {
		.enter = stub->enter,
		.leave = stub->leave,
		.stubs_start = stub->stubs.start,
		.stubs_bytes = stub->stubs.end - stub->stubs.start,
		.hiding_place = stub->borrowed.hiding_place
					? stub->borrowed.hiding_place
					: stub->stubs.start + out->len + template->return_point,
		.tag = stub->tag,
		.countdowns = stub->sampling.countdowns,
		.filter = stub->sampling.filter,
		.multiplier = ARCH_MULTIPLIER,
		.measure = stub->measure,
	};
	size_t start = out->len;
	uint8_t *code = g_byte_array_append(out, template->start, template->end)->data + start;
	memcpy(code, &data, sizeof data);
	aim_sampling(code, template, &stub->sampling);
	if (template->stack_arg)
		fill_blank(code + template->stack_arg, ARCH_FRAME_BYTES + (stub->has_stack_arg ? 8 : 0));
	int64_t frame_bytes = ARCH_FRAME_BYTES + 8;
	if (stub->wrapping >= ARCH_WRAP_UNWINDABLE) {
		imitate_frame(code, template, &stub->borrowed);
		frame_bytes = stub->borrowed.frame_bytes;
	}
	if (stub->wrapping != ARCH_WRAP_NONE) {
		fill_blank(code + template->caller_sp,
			   (int64_t)offsetof(struct arch_return_state, call) + frame_bytes);
		fill_blank(code + template->close, frame_bytes - 8);
	}
	return (struct arch_stub_layout){ template->entry, template->return_point };
}

const uint8_t arch_stub_epilogue[5] = { 0x48, 0x83, 0xc4, ARCH_FRAME_BYTES, 0xc3 };

void arch_regs_at_return(const struct arch_return_state *state, remote_addr caller_sp, struct arch_regs *regs)
{
	struct user_regs_struct *r = &regs->raw;
	unsigned long long *const in_order[] = { &r->r15, &r->r14, &r->r13, &r->r12, &r->rbx,
						 &r->rbp, &r->rdi, &r->rsi, &r->rdx, &r->rcx,
						 &r->r8,  &r->r9,  &r->r11, &r->r10, &r->rax };
	for (size_t i = 0; i < G_N_ELEMENTS(in_order); i++)
		memcpy(in_order[i], (const uint64_t *)state + i, sizeof(uint64_t));
	r->rsp = caller_sp;
	r->orig_rax = (uint64_t)-1;
}

void arch_regs_before_return(struct arch_regs *regs, remote_addr return_instruction)
{
	regs->raw.rsp -= sizeof(remote_addr);
	regs->raw.rip = return_instruction;
}

void arch_injector_build(const struct arch_regs *resume, uint8_t code[ARCH_INJECTOR_BYTES])
{
	struct user_regs_struct r = resume->raw;
	long error = -(long)r.rax;
	bool repeats = error == ERESTARTSYS || error == ERESTARTNOINTR || error == ERESTARTNOHAND;
	if ((long)r.orig_rax >= 0 && (repeats || error == ERESTART_RESTARTBLOCK)) {
		r.rax = repeats ? r.orig_rax : SYS_restart_syscall;
		r.rip -= SYSCALL_INSTRUCTION_BYTES;
	}
	const uint64_t saved[] = { r.rax, r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12, r.rip };
	assert(distance(injector, injector_end) <= ARCH_INJECTOR_BYTES);
	memset(code, 0, ARCH_INJECTOR_BYTES);
	memcpy(code, injector, distance(injector, injector_end));
	memcpy(code + distance(injector, injector_saved), saved, sizeof saved);
}

remote_addr arch_injector_name(remote_addr at)
{
	return at + distance(injector, injector_name);
}

void arch_injector_aim(struct arch_regs *regs, remote_addr at, const struct arch_syscall *call, bool opens,
		       int open_fd)
{
	struct user_regs_struct *r = &regs->raw;
	r->rip = opens ? at : at + distance(injector, injector_plain);
	r->orig_rax = (uint64_t)-1;
	r->eflags &= ~(unsigned long long)TRAP_FLAG;
	r->rax = (uint64_t)call->number;
	r->rdi = call->args[0];
	r->rsi = call->args[1];
	r->rdx = call->args[2];
	r->r10 = call->args[3];
	r->r8 = call->args[4];
	r->r9 = call->args[5];
	r->r12 = (unsigned long long)open_fd;
}

remote_addr arch_continuation_frame_at(const struct arch_regs *regs, remote_addr code)
{
	bool inside = regs->raw.rip == code + SYSCALL_INSTRUCTION_BYTES;
	return inside ? regs->raw.rsp : arch_red_zone(regs) - sizeof(struct arch_continuation);
}

void arch_continuation_aim(struct arch_regs *regs, remote_addr code, uint64_t second, uint64_t third,
			   struct arch_continuation *frame)
{
	struct user_regs_struct *r = &regs->raw;
	remote_addr frame_at = arch_continuation_frame_at(regs, code);
	if (frame_at != r->rsp) {
		frame->done = 0;
		frame->args[0] = r->rsi;
		frame->args[1] = r->rdx;
		frame->pc = r->rip;
	}
	frame->done += r->rax;
	r->rsp = frame_at;
	r->rip = code + SYSCALL_INSTRUCTION_BYTES;
	r->rax = (uint64_t)-ERESTARTNOHAND;
	r->rsi = second;
	r->rdx = third;
}
