/* All that memspy knows of the processor. A new architecture implements this header in a folder beside x86_64.
 */
#pragma once

#include "arch/address.h"
#include "arch/x86_64/inside.h"

#include <elf.h>
#include <glib.h>
#include <linux/audit.h>
#include <sys/types.h>
#include <sys/user.h>

#define ARCH_NAME "x86-64"
#define ARCH_ELF_MACHINE EM_X86_64
#define ARCH_AUDIT AUDIT_ARCH_X86_64
/** How far a patched entry can be from its stub, less room for the module's own data. */
static constexpr uint64_t ARCH_JUMP_REACH_BYTES = 1ULL << 30;

/* Registers */

struct arch_regs {
	struct user_regs_struct raw;
};

enum { ARCH_DWARF_FP = 6, ARCH_DWARF_SP = 7, ARCH_DWARF_PC = 16, ARCH_DWARF_REGS = 17 };
enum { ARCH_KEPT_REGS = 6, ARCH_KEPT_FP = 1 };

/** DWARF numbers of the registers that a function must preserve. */
extern const uint8_t arch_kept_regs[ARCH_KEPT_REGS];

remote_addr arch_pc(const struct arch_regs *regs);
void arch_set_pc(struct arch_regs *regs, remote_addr pc);
remote_addr arch_sp(const struct arch_regs *regs);
void arch_set_sp(struct arch_regs *regs, remote_addr sp);
remote_addr arch_thread_pointer_of(const struct arch_regs *regs);
/** Whether the recorder may use arch_thread_pointer(). */
bool arch_thread_pointer_is_readable(void);
bool arch_regs_are_native(const struct arch_regs *regs);
void arch_regs_to_dwarf(const struct arch_regs *regs, uint64_t dwarf[ARCH_DWARF_REGS]);
/** Appends, as uint64_t, whatever the stopped thread @tid may hold a pointer in. With a @tid of 0, only @regs.
 */
void arch_all_registers(pid_t tid, const struct arch_regs *regs, GArray *words);
void arch_kept_to_dwarf(const struct arch_kept_regs *kept, uint64_t dwarf[ARCH_DWARF_REGS]);

/* System calls */

struct arch_syscall {
	long number; /* negative outside a call */
	uint64_t args[6];
};

/** The kernel's own results for a call that it will restart; user space never sees them. */
enum { ERESTARTSYS = 512, ERESTARTNOINTR = 513, ERESTARTNOHAND = 514, ERESTART_RESTARTBLOCK = 516 };

struct arch_syscall arch_syscall_of(const struct arch_regs *regs);
long arch_syscall_result(const struct arch_regs *regs);
void arch_set_syscall_result(struct arch_regs *regs, long result);

enum { ARCH_INJECTOR_BYTES = 208 };

/**
 * Code that makes one system call and, if nobody stops it, closes a descriptor and goes on as @resume would
 * have. It ends with the string "memspy".
 */
void arch_injector_build(const struct arch_regs *resume, uint8_t code[ARCH_INJECTOR_BYTES]);
remote_addr arch_injector_name(remote_addr injector);
/** Aims @regs at the injector. It closes the call's result if @opens, else @open_fd, which may be -1. */
void arch_injector_aim(struct arch_regs *regs, remote_addr injector, const struct arch_syscall *call,
		       bool opens, int open_fd);

/** Code that repeats a system call, adds an earlier result to its own, and goes on behind the first call. */
enum { ARCH_CONTINUATION_BYTES = 32, ARCH_CONTINUATION_SPARE_BYTES = 320 };
extern const uint8_t arch_continuation_code[ARCH_CONTINUATION_BYTES];

/** What that keeps on the stack. */
struct arch_continuation {
	uint64_t done, args[2], pc;
	uint8_t spare[ARCH_CONTINUATION_SPARE_BYTES];
};

remote_addr arch_continuation_frame_at(const struct arch_regs *regs, remote_addr code);
/**
 * Has the call in @regs run again at @code with other second and third arguments, unless a signal handler runs
 * first. @frame comes in as it is in the target.
 */
void arch_continuation_aim(struct arch_regs *regs, remote_addr code, uint64_t second, uint64_t third,
			   struct arch_continuation *frame);

/** Where a signal frame keeps the interrupted stack pointer, in words from its saved pc. */
enum { ARCH_SIGNAL_SP_FROM_PC = -1, ARCH_SIGNAL_WORDS_AFTER_PC = 2 };
/** Whether @word looks like the saved pc of a signal frame. Reads ARCH_SIGNAL_WORDS_AFTER_PC further words. */
bool arch_is_signal_pc(const uint64_t *word);

/* Patching */

/** A copy of some of the target's code. */
struct arch_code {
	const uint8_t *bytes;
	remote_addr address;
	size_t size_bytes;
};

enum { ARCH_PATCH_MAX_BYTES = 8, ARCH_JUMP_BYTES = 5, ARCH_NEARBY_BYTES = 160 };

struct arch_patch {
	remote_addr address;
	uint64_t size_bytes;
	uint8_t bytes[ARCH_PATCH_MAX_BYTES];
};

/** How a function's entry gives way to a jump. */
struct arch_entry_plan {
	remote_addr entry;
	size_t displaced_bytes;
	remote_addr hop; /* where the long jump goes if the entry has room only for a short one; else 0 */
	bool overhangs;  /* see arch_overhang_plan() */
};

/** An instruction that now runs elsewhere. */
struct arch_move {
	remote_addr from;
	remote_addr to;
};

/**
 * Plans the jump over @function. @code should reach ARCH_NEARBY_BYTES to each side. @taken holds the
 * `struct remote_range`s that must not be written, and gains the plan's. Returns NULL, or why it cannot be
 * done.
 */
const char *arch_entry_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			    struct arch_entry_plan *plan);

/**
 * Plans a jump over a function that is shorter than one. The bytes behind the function stay as they are, or as
 * earlier plans leave them, and are the end of the jump; so it can lead only into arch_overhang_window().
 */
bool arch_overhang_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			struct arch_entry_plan *plan);
/** @bytes are those at @entry, of which @own_bytes may be written. */
struct remote_range arch_overhang_window(remote_addr entry, const uint8_t bytes[ARCH_JUMP_BYTES],
					 size_t own_bytes);
enum { ARCH_FAR_JUMP_BYTES = 14 };
void arch_far_jump(remote_addr to, uint8_t code[ARCH_FAR_JUMP_BYTES]);
/** Appends the displaced code, to run at @to, and a `struct arch_move` for each instruction but the first. */
bool arch_relocate(const struct arch_code *code, const struct arch_entry_plan *plan, remote_addr to,
		   GByteArray *out, GArray *moves);

struct arch_patch arch_jump(remote_addr from, remote_addr to);
struct arch_patch arch_short_jump(remote_addr from, remote_addr to);

/**
 * Finds, at or after @from, a place where a jump can hide inside a no-op instruction: the code around it runs
 * as before. @code must start with an instruction. Returns 0 if there is none.
 */
remote_addr arch_find_hiding_place(const struct arch_code *code, remote_addr from);

/** If the code at @address does nothing but jump to a fixed place, that place; else 0. */
remote_addr arch_jump_target(const struct arch_code *code, remote_addr address);

/* Breakpoints */

enum { ARCH_TRAP_BYTES = 1, ARCH_WATCHED_RETURNS = 4 };

struct arch_patch arch_trap(remote_addr address);
/** Plans to displace the one instruction at @entry. Returns NULL, or why it cannot be done. */
const char *arch_trap_plan(const struct arch_code *code, remote_addr entry, struct arch_entry_plan *plan);
/** At a function's entry: the arguments that are in registers. The next one is at arch_first_stack_arg(). */
enum { ARCH_REGISTER_ARGS = 6 };
void arch_register_args(const struct arch_regs *regs, uint64_t args[ARCH_REGISTER_ARGS]);
remote_addr arch_first_stack_arg(const struct arch_regs *regs);
/** At a function's entry: where its return address lies. Its caller's stack pointer is just above. */
remote_addr arch_return_address_at(const struct arch_regs *regs);
uint64_t arch_function_result(const struct arch_regs *regs);
struct arch_kept_regs arch_kept_of(const struct arch_regs *regs);
/** The lowest address below the stack pointer that the thread's code may be using. */
remote_addr arch_red_zone(const struct arch_regs *regs);
/** Has the stopped thread @tid trap before it runs the code at any of @addresses, with no change to that code.
 */
bool arch_watch_code(pid_t tid, const remote_addr *addresses, size_t count);

/* Stubs */

enum arch_entry_report {
	ARCH_REPORT_NOTHING,
	ARCH_REPORT_ARGS,
	ARCH_REPORT_REGISTERS, /* also those from which a stack can be walked */
};

enum arch_wrapping {
	ARCH_WRAP_NONE,
	ARCH_WRAP_PLAIN,      /* calls the function and reports its return */
	ARCH_WRAP_UNWINDABLE, /* the same, and an exception can pass through it */
	ARCH_WRAP_PASSING,    /* that, with a copy of the stack arguments; it needs a frame pointer */
};

/** The frame of an existing function, which an unwindable stub imitates so that its CFI describes it. */
struct arch_borrowed_frame {
	remote_addr hiding_place;
	uint32_t frame_bytes;             /* from the stack pointer to the CFA */
	int32_t saved_at[ARCH_KEPT_REGS]; /* from the CFA, in the order of arch_kept_regs; 0 if not saved */
	bool has_fp;
};

/** For a passing stub that has no frame to borrow. */
extern const struct arch_borrowed_frame arch_own_fp_frame;

/** Arguments count from 1 here; 0 is none. A sampled function has none on the stack, and four at most are
 * reported. */
struct arch_sampling {
	remote_addr countdowns; /* 64 bytes apart; 0 to report every call */
	remote_addr filter;     /* an entry is reported only if the byte for its block is not 0 */
	uint8_t block_arg;      /* 1 or 2 */
	uint8_t size_arg, count_arg;
};

struct arch_stub {
	enum arch_entry_report report;
	enum arch_wrapping wrapping;
	bool has_stack_arg;
	uint64_t tag;              /* handed to the three functions below */
	remote_addr enter;         /* void (tag, the args of a struct arch_entry_state) */
	remote_addr leave;         /* void (tag, struct arch_return_state *, remote_addr caller_sp) */
	remote_addr measure;       /* the same, before a passing stub calls; see arch_pass_bytes() */
	struct remote_range stubs; /* a call that returns into here is a tail call of a probed function */
	struct arch_borrowed_frame borrowed;
	struct arch_sampling sampling;
};

/** Offsets within a stub. The relocated code must follow it at once. */
struct arch_stub_layout {
	size_t entry;
	size_t return_point; /* 0 for ARCH_WRAP_NONE */
};

/** Whether a stub fits in @frame. If that has a frame pointer, its CFA offset comes in and a size for it goes
 * out. */
bool arch_frame_borrow(struct arch_borrowed_frame *frame);
/** @out has what is to lie at the start of `stub->stubs`. */
struct arch_stub_layout arch_stub_build(const struct arch_stub *stub, GByteArray *out);

/** How a plain stub leaves its frame. */
extern const uint8_t arch_stub_epilogue[5];
/** Sets @regs as they will be back in the caller, but for the pc. Reads only what @state shares with an
 * arch_entry_state. */
void arch_regs_at_return(const struct arch_return_state *state, remote_addr caller_sp, struct arch_regs *regs);
/** Turns the registers of a thread that has just returned to its pc into those at @return_instruction before.
 */
void arch_regs_before_return(struct arch_regs *regs, remote_addr return_instruction);

/* Reading code */

/** The first return instruction at or after @from in @code, which starts with an instruction; or 0. */
remote_addr arch_find_return(const struct arch_code *code, remote_addr from);
/** Where the first call in @code, which starts with an instruction, returns to; or 0. */
remote_addr arch_next_return_address(const struct arch_code *code);
/** The offset in a table of function pointers that the call before @return_address went through; or -1. */
int arch_called_offset(const struct arch_code *code, remote_addr return_address);
/** Whether the code at @return_address tests the result, and in one case fills a range with zeros. */
bool arch_falls_back_on_zeroing(const struct arch_code *code, remote_addr return_address);
/** An operand at @offset from the DWARF register @base. */
struct arch_frame_operand {
	remote_addr pc;
	int base;
	int64_t offset;
	uint32_t size_bytes; /* 0 if it is indexed, or its address is taken */
	bool is_indexed;
};
void arch_visit_frame_operands(const struct arch_code *code,
			       void (*visit)(void *data, struct arch_frame_operand operand), void *data);
struct arch_exit {
	remote_addr pc, target; /* @target is 0 for an indirect jump */
	bool is_switch;
};
/** Calls @visit, until it is false, for each jump that may leave @code. */
void arch_visit_exits(const struct arch_code *code, bool (*visit)(void *data, struct arch_exit exit),
		      void *data);
/** Calls @visit for each direct call in @code. */
void arch_visit_calls(const struct arch_code *code,
		      void (*visit)(void *data, remote_addr pc, remote_addr target), void *data);
/**
 * The most that the call at the end of @code, which starts with an instruction, can have as arguments on the
 * stack. Compilers put those in place with stores and copies of a fixed size, and make no other call in
 * between.
 */
uint64_t arch_bytes_copied_for_call(const struct arch_code *code,
				    bool (*may_copy)(void *data, remote_addr target), void *data);
/** If @code only jumps through a pointer at a fixed address, as a PLT entry does, that address; else 0. */
remote_addr arch_slot_jumped_through(const struct arch_code *code);
/** Whether an ELF relocation of this type fills a slot of the GOT with a symbol's address. */
bool arch_relocation_imports(uint64_t type);

/* Code with no CFI */

/** Fills @buffer from the target's code and returns how many bytes it got. */
typedef size_t arch_code_reader(void *data, remote_addr address, void *buffer, size_t size_bytes);

struct arch_derived_frame {
	bool from_fp; /* the CFA is relative to the frame pointer, not to the stack pointer */
	int64_t cfa_offset;
	int64_t saved_at[ARCH_KEPT_REGS]; /* from the CFA; 0 if not saved */
};

/** Works out the frame at @pc by following its code to a return. @function is empty if it is not known. */
bool arch_derive_frame(arch_code_reader *read, void *data, remote_addr pc, bool after_call,
		       struct remote_range function, struct arch_derived_frame *frame);

enum arch_call_kind { ARCH_CALL_NONE, ARCH_CALL_FIXED, ARCH_CALL_COMPUTED };
/** What kind of call instruction ends at @return_address. */
enum arch_call_kind arch_call_before(arch_code_reader *read, void *data, remote_addr return_address);
/** Whether the code at @pc returns from a signal handler. */
bool arch_is_signal_return(arch_code_reader *read, void *data, remote_addr pc);
/** Where, from the stack pointer at such code, the interrupted value of each DWARF register lies. */
extern const uint16_t arch_signal_reg_offsets[ARCH_DWARF_REGS];
