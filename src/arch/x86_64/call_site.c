/* Works out from a caller's code how much it can pass on the stack. */
#include "arch/x86_64/decode.h"

enum { REGISTERS = ZYDIS_REGISTER_R15 - ZYDIS_REGISTER_RAX + 1, WORD_BITS = 64 };

/** What a call's code has stored since the last call that was no copy. */
struct stores {
	uint64_t size_bytes;
	remote_addr last_call, last_moving_store;
	uint64_t constants[REGISTERS]; /* that each register derives from, or 0 */
};

static uint64_t *constant_in(struct stores *stores, ZydisRegister reg)
{
	size_t index = (size_t)whole(reg) - ZYDIS_REGISTER_RAX;
	return index < G_N_ELEMENTS(stores->constants) ? &stores->constants[index] : NULL;
}

static void follow_constants(struct stores *stores, const struct instruction *instruction)
{
	const ZydisDecodedOperand *to = &instruction->operands[0], *from = &instruction->operands[1];
	ZydisMnemonic mnemonic = instruction->info.mnemonic;
	uint64_t *constant =
		to->type == ZYDIS_OPERAND_TYPE_REGISTER ? constant_in(stores, to->reg.value) : NULL;
	if (!constant || !writes(instruction, whole(to->reg.value)) || mnemonic == ZYDIS_MNEMONIC_SHR ||
	    mnemonic == ZYDIS_MNEMONIC_AND)
		return;
	const uint64_t *given = from->type == ZYDIS_OPERAND_TYPE_IMMEDIATE ? &from->imm.value.u
				: from->type == ZYDIS_OPERAND_TYPE_REGISTER
					? constant_in(stores, from->reg.value)
					: NULL;
	*constant = given && (mnemonic == ZYDIS_MNEMONIC_MOV || mnemonic == ZYDIS_MNEMONIC_ADD)
			    ? (uint64_t)MAX((int32_t)*given, 0)
			    : 0;
}

static void add_stores(struct stores *stores, const struct instruction *instruction)
{
	// A push has its place among the hidden operands.
	const ZydisDecodedOperand *to = instruction->operands, *end = to + instruction->info.operand_count;
	while (to < end &&
	       !(to->type == ZYDIS_OPERAND_TYPE_MEMORY && (to->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE)))
		to++;
	if (to == end) {
		bool ends_copying_loop = instruction->info.meta.category == ZYDIS_CATEGORY_COND_BR &&
					 instruction->target > stores->last_call &&
					 instruction->target <= stores->last_moving_store;
		stores->size_bytes += ends_copying_loop ? UINT32_MAX : 0;
	} else if (!(instruction->info.attributes & ZYDIS_ATTRIB_HAS_REP)) {
		stores->size_bytes += to->size / 8U;
		if (to->size >= WORD_BITS &&
		    (to->mem.index != ZYDIS_REGISTER_NONE || !is_frame_register(to->mem.base)))
			stores->last_moving_store = instruction->address;
	} else if (instruction->operands[1].type == ZYDIS_OPERAND_TYPE_MEMORY) {
		stores->size_bytes += *constant_in(stores, ZYDIS_REGISTER_RCX) * (to->size / 8U);
	}
}

uint64_t arch_bytes_copied_for_call(const struct arch_code *code,
				    bool (*may_copy)(void *data, remote_addr target), void *data)
{
	struct stores stores = {};
	struct instruction instruction = { .next = code->address };
	while (instruction_decode(code, instruction.next, &instruction)) {
		if (instruction.info.mnemonic != ZYDIS_MNEMONIC_CALL) {
			add_stores(&stores, &instruction);
			follow_constants(&stores, &instruction);
			continue;
		}
		if (instruction.next == code->address + code->size_bytes)
			return stores.size_bytes;
		uint64_t *length = constant_in(&stores, ZYDIS_REGISTER_RDX);
		stores.size_bytes =
			*length && may_copy(data, instruction.target) ? stores.size_bytes + *length : 0;
		stores.last_call = instruction.address;
		*length = 0;
	}
	return UINT64_MAX;
}
