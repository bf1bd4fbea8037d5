#include "arch/x86_64/decode.h"

bool instruction_decode(const struct arch_code *code, remote_addr address, struct instruction *instruction)
{
	size_t offset = address - code->address;
	if (offset >= code->size_bytes)
		return false;
	ZydisDecoder decoder;
	ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
	instruction->bytes = code->bytes + offset;
	if (!ZYAN_SUCCESS(ZydisDecoderDecodeFull(&decoder, instruction->bytes, code->size_bytes - offset,
						 &instruction->info, instruction->operands)))
		return false;
	instruction->address = address;
	instruction->next = address + instruction->info.length;
	instruction->target = 0;
	if (instruction->info.raw.imm[0].is_relative)
		instruction->target = instruction->next + (uint64_t)instruction->info.raw.imm[0].value.s;
	return true;
}

bool instruction_ends_flow(const struct instruction *instruction)
{
	ZydisMnemonic mnemonic = instruction->info.mnemonic;
	return mnemonic == ZYDIS_MNEMONIC_RET || mnemonic == ZYDIS_MNEMONIC_JMP ||
	       mnemonic == ZYDIS_MNEMONIC_UD2 || mnemonic == ZYDIS_MNEMONIC_HLT;
}
