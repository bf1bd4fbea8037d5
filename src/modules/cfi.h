/* Call frame information: how to get from a frame to its caller's. */
#pragma once

#include "modules/image.h"

enum frame_shape {
	FRAME_UNKNOWN,   /* there is no CFI here */
	FRAME_PLAIN,     /* CFA = @cfa_register + @cfa_offset, with the return address just below it */
	FRAME_REALIGNED, /* CFA = *(fp + @cfa_offset), and the caller's fp is at fp; see cfi_step() for the rest
			  */
	FRAME_OUTERMOST,
	FRAME_COMPLEX, /* only cfi_step() can follow it */
};

struct frame_rule {
	uint8_t shape;
	uint8_t cfa_register;
	int32_t cfa_offset;
	int32_t saved_at[ARCH_KEPT_REGS]; /* from the CFA, in the order of arch_kept_regs; 0 if unchanged */
};

/** @address is inside the instruction of interest: for a return address, one less. */
struct frame_rule cfi_rule(struct image *image, remote_addr address);

typedef bool cfi_word_reader(void *data, remote_addr address, uint64_t *word);

/** Turns @regs into the caller's by any CFI, expressions included. Sets @signal_frame if its pc is exact. */
bool cfi_step(struct image *image, remote_addr address, cfi_word_reader *read, void *data,
	      uint64_t regs[ARCH_DWARF_REGS], bool *signal_frame);

/** Calls @visit until it is false. A passive function lets an exception pass with no code being run. */
void cfi_visit_functions(struct image *image, bool only_passive,
			 bool (*visit)(void *data, struct remote_range function), void *data);
/** The function whose CFI covers @address; empty if there is none. */
struct remote_range cfi_function_at(struct image *image, remote_addr address);
/** The function that starts at @start, by its symbol or else its CFI; empty if there is none. */
struct remote_range cfi_function_from(struct image *image, remote_addr start);
