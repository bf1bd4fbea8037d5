/* Reads a frame's shape out of code that has no CFI, as musl and the recorder's stubs do not. */
#include "arch/x86_64/decode.h"

#include <string.h>

enum { MAX_STEPS = 2000, MAX_OPEN_PATHS = 64, WINDOW_BYTES = 256, MAX_CALL_BYTES = 8 };

static const ZydisRegister kept_registers[ARCH_KEPT_REGS] = {
	ZYDIS_REGISTER_RBX, ZYDIS_REGISTER_RBP, ZYDIS_REGISTER_R12,
	ZYDIS_REGISTER_R13, ZYDIS_REGISTER_R14, ZYDIS_REGISTER_R15,
};

/** One way forward. Offsets are from the stack pointer at the start or, once @from_fp, from the frame pointer.
 */
struct path {
	remote_addr pc;
	int64_t sp;
	int64_t lowest_own; /* what lies below this was pushed on the way, and is not part of the frame */
	int64_t restored_from[ARCH_KEPT_REGS];
	bool restored[ARCH_KEPT_REGS];
	bool from_fp;
	bool sp_unknown;
	bool fp_changed;
};

enum outcome { GOES_ON, RETURNS, DEAD_END };

static bool is_register(const ZydisDecodedOperand *operand, ZydisRegister reg)
{
	return operand->type == ZYDIS_OPERAND_TYPE_REGISTER &&
	       ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, operand->reg.value) == reg;
}

static void pop_into(struct path *path, ZydisRegister reg)
{
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++) {
		if (kept_registers[i] == reg && path->sp >= path->lowest_own) {
			path->restored[i] = true;
			path->restored_from[i] = path->sp;
		}
	}
	path->fp_changed |= reg == ZYDIS_REGISTER_RBP;
	path->sp += 8;
}

static enum outcome reset_sp_from_fp(struct path *path, int64_t offset)
{
	if (path->fp_changed)
		return DEAD_END;
	*path = (struct path){ .pc = path->pc, .sp = offset, .lowest_own = offset, .from_fp = true };
	return GOES_ON;
}

static enum outcome write_sp(struct path *path, const struct instruction *instruction)
{
	const ZydisDecodedOperand *source = &instruction->operands[1];
	ZydisMnemonic mnemonic = instruction->info.mnemonic;
	bool immediate = source->type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
	bool lea = mnemonic == ZYDIS_MNEMONIC_LEA && source->mem.index == ZYDIS_REGISTER_NONE;
	if (immediate && mnemonic == ZYDIS_MNEMONIC_ADD)
		path->sp += source->imm.value.s;
	else if (immediate && mnemonic == ZYDIS_MNEMONIC_SUB)
		path->sp -= source->imm.value.s;
	else if (lea && source->mem.base == ZYDIS_REGISTER_RSP)
		path->sp += source->mem.disp.value;
	else if (lea && source->mem.base == ZYDIS_REGISTER_RBP)
		return reset_sp_from_fp(path, source->mem.disp.value);
	else if (mnemonic == ZYDIS_MNEMONIC_MOV && is_register(source, ZYDIS_REGISTER_RBP))
		return reset_sp_from_fp(path, 0);
	else
		path->sp_unknown = true;
	return GOES_ON;
}

static enum outcome follow(struct path *path, const struct instruction *instruction,
			   struct remote_range function)
{
	const ZydisDecodedOperand *first = &instruction->operands[0];
	enum outcome returns = path->sp_unknown || path->sp < path->lowest_own ? DEAD_END : RETURNS;
	path->pc = instruction->next;
	switch (instruction->info.mnemonic) {
	case ZYDIS_MNEMONIC_RET:
		return returns;
	case ZYDIS_MNEMONIC_JMP:
		path->pc = instruction->target;
		return instruction->target ? GOES_ON : DEAD_END;
	case ZYDIS_MNEMONIC_CALL:
		// What follows a call that never returns belongs to another function.
		return instruction->next == function.end ? DEAD_END : GOES_ON;
	case ZYDIS_MNEMONIC_UD2:
	case ZYDIS_MNEMONIC_HLT:
	case ZYDIS_MNEMONIC_INT3:
		return DEAD_END;
	case ZYDIS_MNEMONIC_PUSH:
	case ZYDIS_MNEMONIC_PUSHFQ:
		path->lowest_own = MAX(path->lowest_own, path->sp);
		path->sp -= 8;
		return GOES_ON;
	case ZYDIS_MNEMONIC_POP:
	case ZYDIS_MNEMONIC_POPFQ:
		pop_into(path,
			 first->type == ZYDIS_OPERAND_TYPE_REGISTER ? first->reg.value : ZYDIS_REGISTER_NONE);
		return GOES_ON;
	case ZYDIS_MNEMONIC_LEAVE:
		if (reset_sp_from_fp(path, 0) == DEAD_END)
			return DEAD_END;
		pop_into(path, ZYDIS_REGISTER_RBP);
		return GOES_ON;
	default:
		if (!instruction->info.operand_count_visible ||
		    !(first->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE))
			return GOES_ON;
		path->fp_changed |= is_register(first, ZYDIS_REGISTER_RBP);
		return is_register(first, ZYDIS_REGISTER_RSP) ? write_sp(path, instruction) : GOES_ON;
	}
}

static void describe(const struct path *path, struct arch_derived_frame *frame)
{
	frame->from_fp = path->from_fp;
	frame->cfa_offset = path->sp + 8;
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		frame->saved_at[i] = path->restored[i] ? path->restored_from[i] - frame->cfa_offset : 0;
}

bool arch_derive_frame(arch_code_reader *read, void *data, remote_addr pc, bool after_call,
		       struct remote_range function, struct arch_derived_frame *frame)
{
	if (pc == function.end)
		return false;
	g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);
	uint8_t window[WINDOW_BYTES];
	struct arch_code code = { window, 0, 0 };
	struct path paths[MAX_OPEN_PATHS] = { { .pc = pc } };
	size_t open = 1;
	for (int step = 0; open && step < MAX_STEPS; step++) {
		struct path *path = &paths[open - 1];
		struct instruction instruction;
		bool decoded = instruction_decode(&code, path->pc, &instruction);
		if (!decoded) {
			code.address = path->pc;
			code.size_bytes = read(data, path->pc, window, sizeof window);
			decoded = instruction_decode(&code, path->pc, &instruction);
		}
		enum outcome outcome = DEAD_END;
		if (decoded && g_hash_table_add(seen, GSIZE_TO_POINTER(path->pc)))
			outcome = follow(path, &instruction, function);
		// Calls are made from aligned frames. A path that disagrees has run on into another function.
		if (outcome == RETURNS && after_call && !path->from_fp && (path->sp + 8) % 16 != 0)
			outcome = DEAD_END;
		if (outcome == RETURNS) {
			describe(path, frame);
			return !path->from_fp || path->restored[ARCH_KEPT_FP];
		}
		if (outcome == DEAD_END) {
			open--;
		} else if (instruction.info.meta.category == ZYDIS_CATEGORY_COND_BR && open < MAX_OPEN_PATHS) {
			paths[open++] = *path;
			path->pc = instruction.target;
		}
	}
	return false;
}

enum arch_call_kind arch_call_before(arch_code_reader *read, void *data, remote_addr return_address)
{
	uint8_t bytes[MAX_CALL_BYTES];
	const struct arch_code code = { bytes, return_address - sizeof bytes, sizeof bytes };
	if (read(data, code.address, bytes, sizeof bytes) != sizeof bytes)
		return ARCH_CALL_NONE;
	// The commonest lengths come first: the tail of a long call can also read as a short one.
	static const uint8_t lengths[] = { 5, 6, 2, 3, 4, 7, 8 };
	for (size_t i = 0; i < G_N_ELEMENTS(lengths); i++) {
		struct instruction instruction;
		if (instruction_decode(&code, return_address - lengths[i], &instruction) &&
		    instruction.info.mnemonic == ZYDIS_MNEMONIC_CALL && instruction.next == return_address)
			return instruction.info.attributes & ZYDIS_ATTRIB_IS_RELATIVE ? ARCH_CALL_FIXED
										      : ARCH_CALL_COMPUTED;
	}
	return ARCH_CALL_NONE;
}

bool arch_is_signal_return(arch_code_reader *read, void *data, remote_addr pc)
{
	static const uint8_t sigreturn[] = {
		0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05
	}; /* mov $15, %rax; syscall */
	uint8_t bytes[sizeof sigreturn];
	return read(data, pc, bytes, sizeof bytes) == sizeof bytes &&
	       memcmp(bytes, sigreturn, sizeof bytes) == 0;
}
