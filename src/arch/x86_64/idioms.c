/* Recognises what a few instructions are for, where no symbol says. */
#include "arch/x86_64/decode.h"

#include <elf.h>

enum { LOOK_BACK_BYTES = 128, MAX_PATH_INSTRUCTIONS = 24, MAX_FORKS = 2 };

remote_addr arch_find_return(const struct arch_code *code, remote_addr from)
{
	struct instruction instruction;
	for (remote_addr at = code->address; instruction_decode(code, at, &instruction); at = instruction.next)
		if (at >= from && instruction.info.mnemonic == ZYDIS_MNEMONIC_RET &&
		    instruction.info.length == 1)
			return at;
	return 0;
}

remote_addr arch_next_return_address(const struct arch_code *code)
{
	struct instruction instruction = { .next = code->address };
	while (instruction_decode(code, instruction.next, &instruction))
		if (instruction.info.mnemonic == ZYDIS_MNEMONIC_CALL)
			return instruction.next;
	return 0;
}

static int field_offset(const ZydisDecodedOperand *operand)
{
	bool is_field = operand->type == ZYDIS_OPERAND_TYPE_MEMORY &&
			operand->mem.index == ZYDIS_REGISTER_NONE && operand->mem.base != ZYDIS_REGISTER_RIP &&
			operand->mem.base != ZYDIS_REGISTER_RSP && operand->mem.disp.value >= 0 &&
			operand->mem.disp.value <= INT8_MAX;
	return is_field ? (int)operand->mem.disp.value : -1;
}

/** Decodes from @start. False unless that leads to a call which ends at @return_address. */
static bool offset_from(const struct arch_code *code, remote_addr start, remote_addr return_address,
			int *offset)
{
	int loaded[ZYDIS_REGISTER_R15 - ZYDIS_REGISTER_RAX + 1];
	memset(loaded, -1, sizeof loaded);
	struct instruction instruction = { .next = start };
	while (instruction.next < return_address) {
		if (!instruction_decode(code, instruction.next, &instruction))
			return false;
		for (ZydisRegister reg = ZYDIS_REGISTER_RAX; reg <= ZYDIS_REGISTER_R15; reg++)
			if (writes(&instruction, reg))
				loaded[reg - ZYDIS_REGISTER_RAX] =
					instruction.info.mnemonic == ZYDIS_MNEMONIC_MOV
						? field_offset(&instruction.operands[1])
						: -1;
	}
	if (instruction.next != return_address || instruction.info.mnemonic != ZYDIS_MNEMONIC_CALL)
		return false;
	const ZydisDecodedOperand *callee = &instruction.operands[0];
	*offset = callee->type == ZYDIS_OPERAND_TYPE_REGISTER
			  ? loaded[whole(callee->reg.value) - ZYDIS_REGISTER_RAX]
			  : field_offset(callee);
	return true;
}

int arch_called_offset(const struct arch_code *code, remote_addr return_address)
{
	// Decoding from a wrong place falls into step within a few instructions.
	int offset = -1;
	remote_addr start = return_address - MIN(return_address - code->address, LOOK_BACK_BYTES);
	while (start < return_address && !offset_from(code, start, return_address, &offset))
		start++;
	return offset;
}

static bool is_zeroing(const struct instruction *instruction)
{
	const ZydisDecodedOperand *from = &instruction->operands[1];
	if (instruction->info.mnemonic == ZYDIS_MNEMONIC_XOR)
		return from->type == ZYDIS_OPERAND_TYPE_REGISTER &&
		       from->reg.value == instruction->operands[0].reg.value;
	return instruction->info.mnemonic == ZYDIS_MNEMONIC_MOV && from->type == ZYDIS_OPERAND_TYPE_IMMEDIATE &&
	       from->imm.value.u == 0;
}

/** Looks for memset(address, 0, size) as the first call on the path from @at. */
static bool path_zeroes(const struct arch_code *code, remote_addr at, int forks)
{
	bool has_address = false, has_zero = false, has_size = false;
	struct instruction instruction;
	for (int count = 0; count < MAX_PATH_INSTRUCTIONS && instruction_decode(code, at, &instruction);
	     count++) {
		ZydisMnemonic mnemonic = instruction.info.mnemonic;
		bool ready = forks > 0 && has_address && has_zero && has_size;
		if (mnemonic == ZYDIS_MNEMONIC_CALL || (mnemonic == ZYDIS_MNEMONIC_JMP && ready))
			return ready;
		if (instruction.target && mnemonic != ZYDIS_MNEMONIC_JMP)
			return forks < MAX_FORKS && (path_zeroes(code, instruction.target, forks + 1) ||
						     path_zeroes(code, instruction.next, forks + 1));
		if (!instruction.target && instruction_ends_flow(&instruction))
			return false;
		has_address |= writes(&instruction, ZYDIS_REGISTER_RDI);
		has_size |= writes(&instruction, ZYDIS_REGISTER_RDX) && !is_zeroing(&instruction);
		if (writes(&instruction, ZYDIS_REGISTER_RSI))
			has_zero = is_zeroing(&instruction);
		at = instruction.target ? instruction.target : instruction.next;
	}
	return false;
}

bool arch_falls_back_on_zeroing(const struct arch_code *code, remote_addr return_address)
{
	return path_zeroes(code, return_address, 0);
}

static int dwarf_number(ZydisRegister frame_register)
{
	return frame_register == ZYDIS_REGISTER_RSP ? ARCH_DWARF_SP : ARCH_DWARF_FP;
}

void arch_visit_frame_operands(const struct arch_code *code,
			       void (*visit)(void *data, struct arch_frame_operand operand), void *data)
{
	struct instruction instruction;
	for (remote_addr at = code->address; instruction_decode(code, at, &instruction);
	     at = instruction.next) {
		if (writes(&instruction, ZYDIS_REGISTER_RSP))
			continue;
		for (size_t i = 0; i < instruction.info.operand_count_visible; i++) {
			const ZydisDecodedOperand *operand = &instruction.operands[i];
			bool is_direct = operand->mem.type == ZYDIS_MEMOP_TYPE_MEM &&
					 operand->mem.index == ZYDIS_REGISTER_NONE;
			if (operand->type == ZYDIS_OPERAND_TYPE_MEMORY && is_frame_register(operand->mem.base))
				visit(data, (struct arch_frame_operand){
						    at, dwarf_number(operand->mem.base),
						    operand->mem.disp.value, is_direct ? operand->size / 8U : 0,
						    operand->mem.index != ZYDIS_REGISTER_NONE });
			// Behind the copy that sets up a frame pointer, the frame no longer goes by the stack
			// pointer.
			else if (operand->type == ZYDIS_OPERAND_TYPE_REGISTER && i > 0 &&
				 is_frame_register(operand->reg.value))
				visit(data, (struct arch_frame_operand){ instruction.next,
									 dwarf_number(operand->reg.value), 0, 0,
									 false });
		}
	}
}

static bool replaces_return_address(const struct instruction *instruction)
{
	const ZydisDecodedOperand *to = &instruction->operands[0];
	return instruction->info.mnemonic == ZYDIS_MNEMONIC_MOV && to->type == ZYDIS_OPERAND_TYPE_MEMORY &&
	       to->mem.base == ZYDIS_REGISTER_RSP && to->mem.disp.value == 0;
}

/** A switch loads an entry of its table, and adds the table's address. Follows the register that has the sum or
 * the entry. */
static ZydisRegister follow_table_entry(const struct instruction *instruction, ZydisRegister entry)
{
	const ZydisDecodedOperand *to = &instruction->operands[0], *from = &instruction->operands[1];
	if (instruction->info.mnemonic == ZYDIS_MNEMONIC_MOVSXD && from->type == ZYDIS_OPERAND_TYPE_MEMORY &&
	    from->mem.scale == sizeof(int32_t))
		return to->reg.value;
	if (instruction->info.mnemonic == ZYDIS_MNEMONIC_ADD && to->type == ZYDIS_OPERAND_TYPE_REGISTER &&
	    from->type == ZYDIS_OPERAND_TYPE_REGISTER && (to->reg.value == entry || from->reg.value == entry))
		return to->reg.value;
	return writes(instruction, entry) || instruction_ends_flow(instruction) ? ZYDIS_REGISTER_NONE : entry;
}

void arch_visit_exits(const struct arch_code *code, bool (*visit)(void *data, struct arch_exit exit),
		      void *data)
{
	struct instruction instruction, last = {};
	ZydisRegister entry = ZYDIS_REGISTER_NONE;
	for (remote_addr at = code->address; instruction_decode(code, at, &instruction);
	     at = instruction.next, last = instruction, entry = follow_table_entry(&instruction, entry)) {
		ZydisInstructionCategory category = instruction.info.meta.category;
		const ZydisDecodedOperand *to = &instruction.operands[0];
		// A retpoline is an indirect jump, made with the stack as it is at the start.
		if (category == ZYDIS_CATEGORY_RET && replaces_return_address(&last) &&
		    !visit(data, (struct arch_exit){ .pc = code->address }))
			return;
		bool stays = instruction.target && instruction.target - code->address < code->size_bytes;
		bool is_switch = to->type == ZYDIS_OPERAND_TYPE_REGISTER &&
				 last.info.mnemonic == ZYDIS_MNEMONIC_ADD && to->reg.value == entry;
		if ((category == ZYDIS_CATEGORY_UNCOND_BR || category == ZYDIS_CATEGORY_COND_BR) && !stays &&
		    !visit(data, (struct arch_exit){ at, instruction.target, is_switch }))
			return;
	}
}

void arch_visit_calls(const struct arch_code *code,
		      void (*visit)(void *data, remote_addr pc, remote_addr target), void *data)
{
	struct instruction instruction;
	for (remote_addr at = code->address; instruction_decode(code, at, &instruction); at = instruction.next)
		if (instruction.info.mnemonic == ZYDIS_MNEMONIC_CALL && instruction.target)
			visit(data, at, instruction.target);
}

/** False unless the code at @address is a jump, perhaps behind a landing pad. */
static bool decode_jump(const struct arch_code *code, remote_addr address, struct instruction *jump)
{
	return instruction_decode(code, address, jump) &&
	       (jump->info.mnemonic != ZYDIS_MNEMONIC_ENDBR64 || instruction_decode(code, jump->next, jump)) &&
	       jump->info.mnemonic == ZYDIS_MNEMONIC_JMP;
}

remote_addr arch_jump_target(const struct arch_code *code, remote_addr address)
{
	struct instruction jump;
	return decode_jump(code, address, &jump) ? jump.target : 0;
}

remote_addr arch_slot_jumped_through(const struct arch_code *code)
{
	struct instruction jump;
	const ZydisDecodedOperand *to = &jump.operands[0];
	return decode_jump(code, code->address, &jump) && to->type == ZYDIS_OPERAND_TYPE_MEMORY &&
			       to->mem.base == ZYDIS_REGISTER_RIP
		       ? jump.next + (uint64_t)to->mem.disp.value
		       : 0;
}

bool arch_relocation_imports(uint64_t type)
{
	return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
}
