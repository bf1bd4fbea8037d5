/* Fills in the templates of stubs.S. */
#include "arch/arch.h"

#include <assert.h>
#include <string.h>
#include <sys/syscall.h>

extern const uint8_t stub_enter[], stub_enter_end[];
extern const uint8_t stub_leave[], stub_leave_return[], stub_leave_end[];
extern const uint8_t stub_both[], stub_both_return[], stub_both_end[];
extern const uint8_t stub_unwindable[], stub_unwindable_return[], stub_unwindable_end[];
extern const uint8_t stub_unwindable_open[], stub_unwindable_caller_sp[], stub_unwindable_close[];
extern const uint8_t injector[], injector_plain[], injector_saved[], injector_name[], injector_end[];

enum {
	SYSCALL_INSTRUCTION_BYTES = 2,
	SAVE_INSTRUCTION_BYTES = 8,
	FREE_FRAME_BYTES = 128,
	MAX_BORROWED_FRAME_BYTES = 192,
	TRAP_FLAG = 0x100
};

struct stub_data {
	uint64_t enter, leave, stubs_start, stubs_bytes, hiding_place, tag;
};

static const struct stub_template {
	const uint8_t *start, *return_point, *end;
} templates[] = {
	[ARCH_STUB_ENTER] = { stub_enter, stub_enter, stub_enter_end },
	[ARCH_STUB_LEAVE] = { stub_leave, stub_leave_return, stub_leave_end },
	[ARCH_STUB_BOTH] = { stub_both, stub_both_return, stub_both_end },
	[ARCH_STUB_UNWINDABLE] = { stub_unwindable, stub_unwindable_return, stub_unwindable_end },
};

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
	frame->frame_bytes = frame->has_fp ? FREE_FRAME_BYTES : frame->frame_bytes;
	int64_t size = frame->frame_bytes;
	if (size % 16 != 0 || size > MAX_BORROWED_FRAME_BYTES || size < ARCH_FRAME_BYTES + 8)
		return false;
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		if (frame->saved_at[i] &&
		    (frame->saved_at[i] > -16 || size + frame->saved_at[i] < ARCH_FRAME_BYTES))
			return false;
	return true;
}

static void imitate_frame(uint8_t *code, const struct arch_borrowed_frame *frame)
{
	int64_t size = frame->frame_bytes;
	uint8_t *opened = code + distance(stub_unwindable, stub_unwindable_open);
	fill_blank(opened, size - 8);
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		fill_blank(opened + (i + 1) * SAVE_INSTRUCTION_BYTES,
			   frame->saved_at[i] ? size + frame->saved_at[i] : 0);
	static const uint8_t nop[SAVE_INSTRUCTION_BYTES] = { 0x0f, 0x1f, 0x84 };
	uint8_t *fp_changes[] = { opened + (size_t)ARCH_KEPT_REGS * SAVE_INSTRUCTION_BYTES,
				  code + distance(stub_unwindable, stub_unwindable_return) };
	for (size_t i = 0; i < G_N_ELEMENTS(fp_changes); i++)
		if (frame->has_fp)
			fill_blank(fp_changes[i] + SAVE_INSTRUCTION_BYTES, size - 16);
		else
			memcpy(fp_changes[i], nop, sizeof nop);
	fill_blank(code + distance(stub_unwindable, stub_unwindable_caller_sp),
		   (int64_t)offsetof(struct arch_return_state, call) + size);
	fill_blank(code + distance(stub_unwindable, stub_unwindable_close), size - 8);
}

struct arch_stub_layout arch_stub_build(const struct arch_stub *stub, GByteArray *out)
{
	const struct stub_template *template = &templates[stub->kind];
	const struct stub_data data = {
		stub->enter,
		stub->leave,
		stub->stubs.start,
		stub->stubs.end - stub->stubs.start,
		stub->borrowed.hiding_place,
		stub->tag,
	};
	size_t start = out->len;
	g_byte_array_append(out, template->start, (guint)distance(template->start, template->end));
	memcpy(out->data + start, &data, sizeof data);
	if (stub->kind == ARCH_STUB_UNWINDABLE)
		imitate_frame(out->data + start, &stub->borrowed);
	return (struct arch_stub_layout){ sizeof data, distance(template->start, template->return_point) };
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
