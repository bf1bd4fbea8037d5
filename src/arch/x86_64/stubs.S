/*
 * Templates of the code that memspy copies into the target; stub.c fills them in. They never run in memspy.
 *
 * Stubs preserve every register, because gcc keeps caller-saved ones live across a call to a function in the
 * same file. Each template starts with its data (struct stub_data) and ends where the relocated code begins.
 */
#include "arch/x86_64/inside.h"

#define ENTER 0
#define LEAVE 8
#define STUBS_START 16
#define STUBS_BYTES 24
#define HIDING_PLACE 32
#define TAG 40
#define DATA_BYTES 48

#define COOKIE 8
#define ARGS 16
#define SCRATCH_BYTES 72
#define KEPT_BYTES 48

/* A 32-bit field whose value stub.c supplies. */
#define BLANK 0x7fffffff

	.section .rodata

.macro label name
	.globl \name
	.hidden \name
\name:
.endm

.macro push_scratch
	.irp reg, rax, r10, r11, r9, r8, rcx, rdx, rsi, rdi
	push %\reg
	.endr
.endm

.macro pop_scratch
	.irp reg, rdi, rsi, rdx, rcx, r8, r9, r11, r10, rax
	pop %\reg
	.endr
.endm

.macro begin name
	.balign 16
	label \name
.L\name:
	.skip DATA_BYTES
	/* A probed function that ends in a jump to this one has reported the call already. */
	push %rax
	mov 8(%rsp), %rax
	sub .L\name + STUBS_START(%rip), %rax
	cmp .L\name + STUBS_BYTES(%rip), %rax
	pop %rax
	jb 9f
.endm

.macro end name
9:
	label \name\()_end
.endm

.macro report_entry name
	push_scratch
	mov .L\name + TAG(%rip), %edi
	mov %rsp, %rsi
	call *.L\name + ENTER(%rip)
	pop_scratch
.endm

.macro save_args
	movq $ARCH_FRAME_COOKIE, COOKIE(%rsp)
	mov %rdi, ARGS(%rsp)
	mov %rsi, ARGS + 8(%rsp)
	mov %rdx, ARGS + 16(%rsp)
	mov %rcx, ARGS + 24(%rsp)
	mov %r8, ARGS + 32(%rsp)
	mov %r9, ARGS + 40(%rsp)
.endm

.macro report_return name, frame_bytes, tag
	push_scratch
	.irp reg, rbp, rbx, r12, r13, r14, r15
	push %\reg
	.endr
	lea \frame_bytes(%rsp), %rdx
	label \name\()_caller_sp
	mov \tag, %edi
	mov %rsp, %rsi
	call *.L\name + LEAVE(%rip)
	add $KEPT_BYTES, %rsp
	pop_scratch
	movq $0, COOKIE(%rsp)
.endm

.macro wrap name
	sub $ARCH_FRAME_BYTES, %rsp
	save_args
	mov ARCH_FRAME_BYTES + 8(%rsp), %rdi
	mov %rdi, (%rsp)
	mov %rdi, ARGS + 48(%rsp)
	mov ARGS(%rsp), %rdi
	call 9f
	label \name\()_return
	report_return \name, (KEPT_BYTES+SCRATCH_BYTES+ARCH_FRAME_BYTES+8), (.L\name+TAG)(%rip)
	add $ARCH_FRAME_BYTES, %rsp
	ret
.endm

	begin stub_enter
	report_entry stub_enter
	end stub_enter

	begin stub_leave
	wrap stub_leave
	end stub_leave

	begin stub_both
	report_entry stub_both
	wrap stub_both
	end stub_both

	/*
	 * The function returns to a jump hidden in code whose CFI describes this frame. Several stubs can share that
	 * jump, so the tag goes where a stack argument would.
	 */
	begin stub_unwindable
	sub $BLANK, %rsp
	label stub_unwindable_open
	.irp reg, rbx, rbp, r12, r13, r14, r15
	mov %\reg, BLANK(%rsp)
	.endr
	lea BLANK(%rsp), %rbp
	save_args
	pushq .Lstub_unwindable + TAG(%rip)
	popq (%rsp)
	/* Calling keeps the processor's return predictions in step for the frames above. */
	call 1f
	label stub_unwindable_return
	mov BLANK(%rsp), %rbp
	report_return stub_unwindable, BLANK, (KEPT_BYTES+SCRATCH_BYTES)(%rsp)
	add $BLANK, %rsp
	label stub_unwindable_close
	ret
1:	pushq .Lstub_unwindable + HIDING_PLACE(%rip)
	popq (%rsp)
	end stub_unwindable

	/* Nothing here touches the stack or the flags. */
	label injector
	syscall
	mov %eax, %r12d
	jmp 1f
	label injector_plain
	syscall
1:	mov %r12d, %edi
	mov $3, %eax /* close */
	syscall
	.set .Lat, 0
	.irp reg, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, r12
	mov .Lsaved + .Lat(%rip), %\reg
	.set .Lat, .Lat + 8
	.endr
	jmp *.Lsaved + .Lat(%rip)
	label injector_saved
.Lsaved:
	.skip .Lat + 8
	label injector_name
	.asciz "memspy"
	label injector_end

	.section .note.GNU-stack, "", @progbits
