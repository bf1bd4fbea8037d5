/*
 * Templates of the code that memspy copies into the target; stub.c fills them in. They never run in memspy.
 *
 * Stubs preserve every register, because gcc keeps caller-saved ones live across a call to a function in the
 * same file. They read nothing above the return address but stack arguments: a clone() child's stack ends
 * there. Each template starts with its data (struct stub_data) and ends where the relocated code begins.
 */
#include "arch/x86_64/inside.h"

#define ENTER 0
#define LEAVE 8
#define STUBS_START 16
#define STUBS_BYTES 24
#define HIDING_PLACE 32
#define TAG 40
#define COUNTDOWNS 48
#define FILTER 56
#define MULTIPLIER 64
#define MEASURE 72
#define DATA_BYTES 80

#define COOKIE 8
#define ARGS 16
#define SIZE (ARGS + 48)
#define SCRATCH_BYTES 72
#define KEPT_BYTES 48

/* A 32-bit field whose value stub.c supplies. */
#define BLANK 0x7fffffff

/* As enum arch_entry_report and enum arch_wrapping. */
#define REPORT_ARGS 1
#define REPORT_REGISTERS 2
#define WRAP_PLAIN 1
#define WRAP_UNWINDABLE 2
#define WRAP_PASSING 3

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

.macro push_kept
	.irp reg, rbp, rbx, r12, r13, r14, r15
	push %\reg
	.endr
.endm

.macro report_entry name, report
	push_scratch
	mov .L\name + TAG(%rip), %rdi
	mov %rsp, %rsi
	.if \report == REPORT_REGISTERS
	push_kept
	call *.L\name + ENTER(%rip)
	add $KEPT_BYTES, %rsp
	.else
	call *.L\name + ENTER(%rip)
	.endif
	pop_scratch
.endm

.macro enter_every_call name, report
.L\name\()_entry:
	/* A probed function that ends in a jump to this one has reported the call already. */
	push %rax
	mov 8(%rsp), %rax
	sub .L\name + STUBS_START(%rip), %rax
	cmp .L\name + STUBS_BYTES(%rip), %rax
	pop %rax
	jb 9f
	.if \report
	report_entry \name, \report
	.endif
.endm

/* A call that comes by such a jump finds its sample forgotten already, and its return is found to be nested. */
.macro enter_sampled name, report
	.if \report
4:	report_entry \name, \report
	jmp 2f
	.balign 16, 0xcc
	.endif
.L\name\()_entry:
	.if \report
	push %rax
	mov %rdi, %rax
.L\name\()_block:
	shr $ARCH_FILTER_SHIFT, %rax
	and $((1 << ARCH_FILTER_BITS) - 1), %eax
	add .L\name + FILTER(%rip), %rax
	cmpb $0, (%rax)
	pop %rax
	jne 4b
2:
	.endif
.endm

.macro save_args sampled
	movq $ARCH_FRAME_COOKIE, COOKIE(%rsp)
	mov %rdi, ARGS(%rsp)
	mov %rsi, ARGS + 8(%rsp)
	mov %rdx, ARGS + 16(%rsp)
	mov %rcx, ARGS + 24(%rsp)
	.if !\sampled
	mov %r8, ARGS + 32(%rsp)
	mov %r9, ARGS + 40(%rsp)
	.endif
.endm

.macro load_size name
	mov BLANK(%rsp), %rdi
.L\name\()_size:
	imul BLANK(%rsp), %rdi
.endm

/*
 * Takes the size in %rdi. arch_sampled_bytes() and arch_countdown_index() say the same. A caller can rely
 * only on registers that the function has left alone, so two of them are put back as they were at the entry.
 */
.macro count_down name
	shl $16, %rdi
	shr $16, %rdi
	inc %rdi
	mov %rsp, %rsi
	shr $16, %rsi
	imul .L\name + MULTIPLIER(%rip), %rsi
	shr $(64 - ARCH_COUNTDOWN_BITS), %rsi
	shl $6, %esi
	add .L\name + COUNTDOWNS(%rip), %rsi
	sub %rdi, (%rsi)
	mov ARGS(%rsp), %rdi
	mov ARGS + 8(%rsp), %rsi
.endm

.macro call_recorder name, function, tag
	push_scratch
	push_kept
	.if \function == MEASURE
	lea (KEPT_BYTES + SCRATCH_BYTES + ARCH_FP_FRAME_BYTES)(%rsp), %rdx
	.else
	lea BLANK(%rsp), %rdx
.L\name\()_caller_sp:
	.endif
	mov \tag, %rdi
	mov %rsp, %rsi
	call *.L\name + \function(%rip)
	add $KEPT_BYTES, %rsp
	pop_scratch
.endm

.macro report_return name, sampled, tag
	.if \sampled
	count_down \name
	jle 5f
	.else
	call_recorder \name, LEAVE, \tag
	.endif
3:	movq $0, COOKIE(%rsp)
	add $BLANK, %rsp
.L\name\()_close:
	ret
	.if \sampled
5:	call_recorder \name, LEAVE, \tag
	jmp 3b
	.endif
.endm

.macro wrap_plain name, sampled
	sub $ARCH_FRAME_BYTES, %rsp
	save_args \sampled
	.if !\sampled
	mov BLANK(%rsp), %rdi
.L\name\()_stack_arg:
	mov %rdi, (%rsp)
	mov %rdi, ARGS + 48(%rsp)
	mov ARGS(%rsp), %rdi
	.endif
	call 9f
.L\name\()_return:
	.if \sampled
	load_size \name
	.endif
	report_return \name, \sampled, (.L\name+TAG)(%rip)
.endm

/* A place in a frame that has a frame pointer. */
#define FROM_FP(offset) ((offset) + 16 - ARCH_FP_FRAME_BYTES)(%rbp)

/*
 * Copies as much of the caller's frame as the recorder says, to a place with the same alignment. Above the copy,
 * an address of the recorder's stands where a search of the stack expects a live frame's return address.
 */
.macro pass_arguments name
	mov (%rbp), %rbp
	call_recorder \name, MEASURE, (.L\name+TAG)(%rip)
	lea (ARCH_FP_FRAME_BYTES - 16)(%rsp), %rbp
	cmpq $0, SIZE(%rsp)
	jns 6f
	movq $0, COOKIE(%rsp)
	leave
	jmp 9f
6:	mov SIZE(%rsp), %rdi
	pushq .L\name + MEASURE(%rip)
	mov %rdi, %rsi
	not %rsi
	and $56, %esi
	sub %rsi, %rsp
	jmp 8f
7:	pushq 16(%rbp, %rdi)
8:	sub $8, %rdi
	jns 7b
	mov FROM_FP(ARGS), %rdi
	mov FROM_FP(ARGS + 8), %rsi
.endm

/*
 * The function returns to a jump hidden in code whose CFI describes this frame. Several stubs can share that
 * jump, so the tag goes where a stack argument would, and the size to count down where its copy would.
 */
.macro wrap_unwindable name, sampled, passes
	sub $BLANK, %rsp
.L\name\()_open:
	.irp reg, rbx, rbp, r12, r13, r14, r15
	mov %\reg, BLANK(%rsp)
	.endr
	lea BLANK(%rsp), %rbp
	save_args \sampled
	pushq .L\name + TAG(%rip)
	popq (%rsp)
	.if \passes
	pass_arguments \name
	.elseif \sampled
	load_size \name
	mov %rdi, SIZE(%rsp)
	mov ARGS(%rsp), %rdi
	.endif
	/* Calling keeps the processor's return predictions in step for the frames above. */
	call 1f
.L\name\()_return:
	.if \passes
	lea FROM_FP(0), %rsp
	.endif
	mov BLANK(%rsp), %rbp
.L\name\()_fp_back:
	.if \sampled
	mov SIZE(%rsp), %rdi
	.endif
	report_return \name, \sampled, (KEPT_BYTES+SCRATCH_BYTES)(%rsp)
1:	pushq .L\name + HIDING_PLACE(%rip)
	popq (%rsp)
.endm

/* One template, and its row of stub_templates (struct stub_template). */
.macro template name, report, wrapping, sampled
	.section .rodata
	.balign 16
.L\name:
	.skip DATA_BYTES
	.if \sampled
	enter_sampled \name, \report
	.else
	enter_every_call \name, \report
	.endif
	.if \wrapping == WRAP_PLAIN
	wrap_plain \name, \sampled
	.elseif \wrapping == WRAP_UNWINDABLE
	wrap_unwindable \name, \sampled, 0
	.elseif \wrapping == WRAP_PASSING && !\sampled
	wrap_unwindable \name, 0, 1
	.endif
9:
.L\name\()_end:
	.section .data.rel.ro, "aw"
	.quad .L\name
	.irp part, entry, end, block, open, return, size, caller_sp, close, stack_arg, fp_back
	part_offset \name, \part
	.endr
.endm

.macro part_offset name, part
	.ifdef .L\name\()_\part
	.long .L\name\()_\part - .L\name
	.else
	.long 0
	.endif
.endm

	.section .data.rel.ro, "aw"
	.balign 8
	label stub_templates
	.irp report, 0, 1, 2
	.irp wrapping, 0, 1, 2, 3
	.irp sampled, 0, 1
	template stub\report\wrapping\sampled, \report, \wrapping, \sampled
	.endr
	.endr
	.endr

	.section .rodata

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

	label arch_continuation_code
	syscall
	test %rax, %rax
	jns 1f
	xor %eax, %eax
1:	pop %rcx
	add %rcx, %rax
	pop %rsi
	pop %rdx
	ret $(320 + 128) /* the spare bytes and the red zone */
	.org arch_continuation_code + 32, 0xcc

	.section .note.GNU-stack, "", @progbits
