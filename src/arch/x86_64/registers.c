#include "arch/arch.h"

#include <asm/hwcap2.h>
#include <sys/auxv.h>
#include <sys/ptrace.h>
#include <sys/ucontext.h>
#include <sys/uio.h>

enum { VECTOR_STATE_BYTES = 2688 };

enum { USER_CODE_SEGMENT = 0x33, USER_STACK_SEGMENT = 0x2b, RED_ZONE_BYTES = 128, DEBUG_CONTROL = 7 };

const uint8_t arch_kept_regs[ARCH_KEPT_REGS] = { 3, ARCH_DWARF_FP, 12, 13, 14, 15 };

#define SAVED(reg) (offsetof(ucontext_t, uc_mcontext) + sizeof(greg_t) * (reg))
const uint16_t arch_signal_reg_offsets[ARCH_DWARF_REGS] = {
	SAVED(REG_RAX), SAVED(REG_RDX), SAVED(REG_RCX), SAVED(REG_RBX), SAVED(REG_RSI), SAVED(REG_RDI),
	SAVED(REG_RBP), SAVED(REG_RSP), SAVED(REG_R8),  SAVED(REG_R9),  SAVED(REG_R10), SAVED(REG_R11),
	SAVED(REG_R12), SAVED(REG_R13), SAVED(REG_R14), SAVED(REG_R15), SAVED(REG_RIP),
};

remote_addr arch_pc(const struct arch_regs *regs)
{
	return regs->raw.rip;
}

void arch_set_pc(struct arch_regs *regs, remote_addr pc)
{
	regs->raw.rip = pc;
}

remote_addr arch_sp(const struct arch_regs *regs)
{
	return regs->raw.rsp;
}

void arch_set_sp(struct arch_regs *regs, remote_addr sp)
{
	regs->raw.rsp = sp;
}

remote_addr arch_thread_pointer_of(const struct arch_regs *regs)
{
	return regs->raw.fs_base;
}

bool arch_thread_pointer_is_readable(void)
{
	return getauxval(AT_HWCAP2) & HWCAP2_FSGSBASE;
}

bool arch_regs_are_native(const struct arch_regs *regs)
{
	return regs->raw.cs == USER_CODE_SEGMENT;
}

void arch_kept_to_dwarf(const struct arch_kept_regs *kept, uint64_t dwarf[ARCH_DWARF_REGS])
{
	const uint64_t values[ARCH_KEPT_REGS] = { kept->rbx, kept->fp,  kept->r12,
						  kept->r13, kept->r14, kept->r15 };
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		dwarf[arch_kept_regs[i]] = values[i];
}

struct arch_syscall arch_syscall_of(const struct arch_regs *regs)
{
	const struct user_regs_struct *r = &regs->raw;
	return (struct arch_syscall){ (long)r->orig_rax, { r->rdi, r->rsi, r->rdx, r->r10, r->r8, r->r9 } };
}

long arch_syscall_result(const struct arch_regs *regs)
{
	return (long)regs->raw.rax;
}

void arch_set_syscall_result(struct arch_regs *regs, long result)
{
	regs->raw.rax = (uint64_t)result;
}

bool arch_is_signal_pc(const uint64_t *word)
{
	// The flags follow the pc, then cs, gs, fs and ss in one word. Bit 1 of the flags is always set.
	return word[2] == ((uint64_t)USER_STACK_SEGMENT << 48 | USER_CODE_SEGMENT) && word[1] >> 22 == 0 &&
	       (word[1] & 2);
}

void arch_register_args(const struct arch_regs *regs, uint64_t args[ARCH_REGISTER_ARGS])
{
	const struct user_regs_struct *r = &regs->raw;
	const uint64_t values[ARCH_REGISTER_ARGS] = { r->rdi, r->rsi, r->rdx, r->rcx, r->r8, r->r9 };
	memcpy(args, values, sizeof values);
}

remote_addr arch_first_stack_arg(const struct arch_regs *regs)
{
	return regs->raw.rsp + 8;
}

remote_addr arch_return_address_at(const struct arch_regs *regs)
{
	return regs->raw.rsp;
}

uint64_t arch_function_result(const struct arch_regs *regs)
{
	return regs->raw.rax;
}

struct arch_kept_regs arch_kept_of(const struct arch_regs *regs)
{
	const struct user_regs_struct *r = &regs->raw;
	return (struct arch_kept_regs){ r->r15, r->r14, r->r13, r->r12, r->rbx, r->rbp };
}

remote_addr arch_red_zone(const struct arch_regs *regs)
{
	return regs->raw.rsp - RED_ZONE_BYTES;
}

static bool set_debug_register(pid_t tid, size_t number, uint64_t value)
{
	return ptrace(PTRACE_POKEUSER, tid, offsetof(struct user, u_debugreg) + number * sizeof value, value) ==
	       0;
}

bool arch_watch_code(pid_t tid, const remote_addr *addresses, size_t count)
{
	uint64_t enabled = 0;
	for (size_t i = 0; i < count; i++) {
		if (!set_debug_register(tid, i, addresses[i]))
			return false;
		enabled |= 1ULL << 2 * i;
	}
	return set_debug_register(tid, DEBUG_CONTROL, enabled);
}

void arch_regs_to_dwarf(const struct arch_regs *regs, uint64_t dwarf[ARCH_DWARF_REGS])
{
	struct arch_kept_regs kept = arch_kept_of(regs);
	arch_kept_to_dwarf(&kept, dwarf);
	dwarf[ARCH_DWARF_SP] = regs->raw.rsp;
	dwarf[ARCH_DWARF_PC] = regs->raw.rip;
}

void arch_all_registers(pid_t tid, const struct arch_regs *regs, GArray *words)
{
	uint64_t vectors[VECTOR_STATE_BYTES / sizeof(uint64_t)];
	struct iovec room = { vectors, sizeof vectors };
	g_array_append_vals(words, &regs->raw, sizeof regs->raw / sizeof *vectors);
	// Within a system call that libc has made, they hold only what earlier calls have left.
	if (tid && (long)regs->raw.orig_rax < 0 && ptrace(PTRACE_GETREGSET, tid, NT_X86_XSTATE, &room) == 0)
		g_array_append_vals(words, vectors, (guint)(room.iov_len / sizeof *vectors));
}
