/* Instruction decoding, for this folder alone. */
#pragma once

#include "arch/arch.h"

#include <Zydis/Zydis.h>

struct instruction {
	remote_addr address;
	remote_addr next;
	remote_addr target; /* of a relative branch or call; else 0 */
	const uint8_t *bytes;
	ZydisDecodedInstruction info;
	ZydisDecodedOperand operands[ZYDIS_MAX_OPERAND_COUNT];
};

/** False if @address is outside @code or holds no whole instruction. */
bool instruction_decode(const struct arch_code *code, remote_addr address, struct instruction *instruction);
/** Whether the next instruction can be reached only by a branch. */
bool instruction_ends_flow(const struct instruction *instruction);

static inline ZydisRegister whole(ZydisRegister part)
{
	return ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, part);
}

static inline bool writes(const struct instruction *instruction, ZydisRegister wanted)
{
	const ZydisDecodedOperand *first = &instruction->operands[0];
	return instruction->info.operand_count_visible && first->type == ZYDIS_OPERAND_TYPE_REGISTER &&
	       (first->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) && whole(first->reg.value) == wanted;
}

static inline bool is_frame_register(ZydisRegister reg)
{
	return reg == ZYDIS_REGISTER_RSP || reg == ZYDIS_REGISTER_RBP;
}
