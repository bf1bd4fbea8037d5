/* Makes room for a jump at a function's entry, and moves the instructions that were there. */
#include "arch/x86_64/decode.h"

#include <string.h>

enum {
	SHORT_JUMP_BYTES = 2,
	MAX_DISPLACED_BYTES = 256,
	FUNCTION_ALIGNMENT = 16,
	OPCODE_JUMP = 0xe9,
	OPCODE_SHORT_JUMP = 0xeb,
	OPCODE_TRAP = 0xcc,
};

/** `nopl 0(%rax,%rax,1)`, the tail of every longer no-op. It is still one whatever its last five bytes hold. */
static const uint8_t long_nop[] = { 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0 };

static bool is_call(const struct instruction *instruction)
{
	return instruction->info.mnemonic == ZYDIS_MNEMONIC_CALL;
}

static bool is_plain_conditional(const struct instruction *instruction)
{
	uint8_t family = instruction->info.opcode & 0xf0;
	return instruction->info.opcode_map == ZYDIS_OPCODE_MAP_DEFAULT ? family == 0x70 : family == 0x80;
}

static bool is_movable(const struct instruction *instruction)
{
	if (is_call(instruction)) {
		// The return address is pushed first, which would shift an operand on the stack.
		const ZydisDecodedOperand *operand = &instruction->operands[0];
		return instruction->info.meta.branch_type != ZYDIS_BRANCH_TYPE_FAR &&
		       (operand->type != ZYDIS_OPERAND_TYPE_MEMORY || operand->mem.base != ZYDIS_REGISTER_RSP);
	}
	if (instruction->target)
		return instruction->info.mnemonic == ZYDIS_MNEMONIC_JMP || is_plain_conditional(instruction);
	// A thread may be blocked in a system call, and a trap is a debugger's or a uprobe's.
	return instruction->info.mnemonic != ZYDIS_MNEMONIC_SYSCALL &&
	       instruction->info.mnemonic != ZYDIS_MNEMONIC_INT3;
}

static bool is_free(const GArray *taken, struct remote_range range)
{
	for (guint i = 0; i < taken->len; i++)
		if (range_overlaps(g_array_index(taken, struct remote_range, i), range))
			return false;
	return true;
}

/** The end of the filler that follows a function ending at @end. An aligned address may start the next one. */
static remote_addr padding_end(const struct arch_code *code, remote_addr end)
{
	remote_addr limit = align_up(end, FUNCTION_ALIGNMENT);
	struct instruction instruction;
	while (end < limit && instruction_decode(code, end, &instruction) && instruction.next <= limit &&
	       (instruction.info.mnemonic == ZYDIS_MNEMONIC_NOP || instruction.bytes[0] == OPCODE_TRAP))
		end = instruction.next;
	return end;
}

/** The end of the last branch of @function, at or after @end, that lands inside the entry's bytes up to @end.
 */
static remote_addr last_branch_into(const struct arch_code *code, struct remote_range function, remote_addr end)
{
	remote_addr last = 0;
	struct instruction instruction;
	for (remote_addr at = end; at < function.end && instruction_decode(code, at, &instruction);
	     at = instruction.next)
		if (instruction.target > function.start && instruction.target < end)
			last = instruction.next;
	return last;
}

/** Finds how much must move so that nothing runs, or returns to, the first @jump_bytes of @function. */
static const char *measure_displaced(const struct arch_code *code, struct remote_range function,
				     size_t jump_bytes, size_t *displaced_bytes)
{
	remote_addr jump_end = function.start + jump_bytes;
	remote_addr needed = MIN(jump_end, function.end);
	remote_addr at = function.start;
	bool called = false;
	struct instruction instruction = {};
	while (at < needed) {
		if (called)
			return "a call returns into its first bytes";
		if (!instruction_decode(code, at, &instruction) || !is_movable(&instruction))
			return "it starts with an instruction that cannot be moved";
		called = is_call(&instruction);
		at = instruction.next;
		if (at >= needed)
			needed = last_branch_into(code, function, at);
		if (needed > function.start + MAX_DISPLACED_BYTES)
			return "it branches back into its first bytes";
	}
	if (at < jump_end && (!instruction_ends_flow(&instruction) || padding_end(code, at) < jump_end))
		return "it is too short for a jump and has no padding";
	*displaced_bytes = at - function.start;
	return NULL;
}

static bool ends_in_long_nop(const struct arch_code *code, remote_addr end)
{
	size_t offset = end - code->address;
	return offset >= sizeof long_nop && offset <= code->size_bytes &&
	       memcmp(code->bytes + offset - sizeof long_nop, long_nop, sizeof long_nop) == 0;
}

remote_addr arch_find_hiding_place(const struct arch_code *code, remote_addr from)
{
	struct instruction instruction;
	for (remote_addr at = code->address; instruction_decode(code, at, &instruction); at = instruction.next)
		if (at >= from && instruction.info.mnemonic == ZYDIS_MNEMONIC_NOP &&
		    instruction.info.length >= sizeof long_nop && ends_in_long_nop(code, instruction.next))
			return instruction.next - ARCH_JUMP_BYTES;
	return 0;
}

static bool hop_fits(const GArray *taken, remote_addr entry, remote_addr hop)
{
	int64_t distance = (int64_t)(hop - entry - SHORT_JUMP_BYTES);
	return distance >= INT8_MIN && distance <= INT8_MAX &&
	       is_free(taken, (struct remote_range){ hop, hop + ARCH_JUMP_BYTES });
}

/** A place for a long jump that a short one at the entry of @function can reach, clear of its first @bytes. */
static remote_addr find_hop(const struct arch_code *code, struct remote_range function, size_t bytes,
			    const GArray *taken)
{
	remote_addr entry = function.start;
	if (ends_in_long_nop(code, entry) && hop_fits(taken, entry, entry - ARCH_JUMP_BYTES))
		return entry - ARCH_JUMP_BYTES;
	remote_addr filler = MAX(function.end, entry + SHORT_JUMP_BYTES);
	if (padding_end(code, function.end) >= filler + ARCH_JUMP_BYTES && hop_fits(taken, entry, filler))
		return filler;
	size_t offset = entry - code->address;
	struct arch_code ahead = { code->bytes + offset, entry,
				   MIN(code->size_bytes - offset, ARCH_NEARBY_BYTES) };
	remote_addr hop = entry + bytes;
	do
		hop = arch_find_hiding_place(&ahead, hop);
	while (hop && !hop_fits(taken, entry, hop));
	return hop;
}

static void take(GArray *taken, remote_addr start, size_t size_bytes)
{
	struct remote_range range = { start, start + size_bytes };
	g_array_append_val(taken, range);
}

const char *arch_entry_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			    struct arch_entry_plan *plan)
{
	*plan = (struct arch_entry_plan){ .entry = function.start };
	const char *obstacle = NULL;
	const size_t jumps[] = { ARCH_JUMP_BYTES, SHORT_JUMP_BYTES };
	for (size_t i = 0; i < G_N_ELEMENTS(jumps); i++) {
		const char *why = measure_displaced(code, function, jumps[i], &plan->displaced_bytes);
		size_t bytes = MAX(jumps[i], plan->displaced_bytes);
		if (!why && !is_free(taken, (struct remote_range){ plan->entry, plan->entry + bytes }))
			why = "its first bytes belong to another probed function";
		obstacle = obstacle ? obstacle : why;
		if (why)
			continue;
		if (jumps[i] == SHORT_JUMP_BYTES) {
			plan->hop = find_hop(code, function, bytes, taken);
			if (!plan->hop)
				continue;
			take(taken, plan->hop, ARCH_JUMP_BYTES);
		}
		take(taken, plan->entry, bytes);
		return NULL;
	}
	return obstacle;
}

bool arch_overhang_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			struct arch_entry_plan *plan)
{
	*plan = (struct arch_entry_plan){ function.start, function.end - function.start, 0, true };
	struct instruction instruction = { .next = function.start };
	while (instruction.next < function.end)
		if (!instruction_decode(code, instruction.next, &instruction) || !is_movable(&instruction) ||
		    is_call(&instruction))
			return false;
	if (plan->displaced_bytes - 1 >= ARCH_JUMP_BYTES - 1 || instruction.next != function.end ||
	    !instruction_ends_flow(&instruction) || !is_free(taken, function))
		return false;
	take(taken, function.start, ARCH_JUMP_BYTES);
	return true;
}

struct remote_range arch_overhang_window(remote_addr entry, const uint8_t bytes[ARCH_JUMP_BYTES],
					 size_t own_bytes)
{
	int32_t field = 0;
	memcpy(&field, bytes + 1, sizeof field);
	uint64_t width = 1ULL << 8 * (own_bytes - 1);
	remote_addr start = entry + ARCH_JUMP_BYTES + align_down((uint64_t)field, width);
	return (struct remote_range){ start, start + width };
}

void arch_far_jump(remote_addr to, uint8_t code[ARCH_FAR_JUMP_BYTES])
{
	static const uint8_t through_next_word[] = { 0xff, 0x25, 0, 0, 0, 0 };
	memcpy(code, through_next_word, sizeof through_next_word);
	memcpy(code + sizeof through_next_word, &to, sizeof to);
}

const char *arch_trap_plan(const struct arch_code *code, remote_addr entry, struct arch_entry_plan *plan)
{
	struct instruction instruction;
	if (!instruction_decode(code, entry, &instruction) || !is_movable(&instruction))
		return "it starts with an instruction that cannot be moved";
	*plan = (struct arch_entry_plan){ .entry = entry, .displaced_bytes = instruction.info.length };
	return NULL;
}

/** One pass over the displaced code. Every form has a fixed size, so a first pass gives the second its
 * addresses. */
struct emitter {
	GByteArray *out;
	remote_addr origin; /* where byte 0 of @out will run */
	bool in_reach;
};

static remote_addr emitter_here(const struct emitter *emitter)
{
	return emitter->origin + emitter->out->len;
}

static void emit(struct emitter *emitter, const void *bytes, size_t size_bytes)
{
	g_byte_array_append(emitter->out, bytes, (guint)size_bytes);
}

/** Points the 32-bit field that starts @back bytes before the end of the last instruction at @target. */
static void aim_field(struct emitter *emitter, size_t back, remote_addr target)
{
	int64_t distance = (int64_t)(target - emitter_here(emitter));
	int32_t field = (int32_t)distance;
	emitter->in_reach &= field == distance;
	memcpy(emitter->out->data + emitter->out->len - back, &field, sizeof field);
}

static void emit_jump(struct emitter *emitter, remote_addr target)
{
	emit(emitter, (const uint8_t[ARCH_JUMP_BYTES]){ OPCODE_JUMP }, ARCH_JUMP_BYTES);
	aim_field(emitter, 4, target);
}

static void emit_copy(struct emitter *emitter, const struct instruction *instruction)
{
	const ZydisDecodedInstruction *info = &instruction->info;
	emit(emitter, instruction->bytes, info->length);
	if (info->attributes & ZYDIS_ATTRIB_IS_RELATIVE)
		aim_field(emitter, (size_t)info->length - info->raw.disp.offset,
			  instruction->next + (uint64_t)info->raw.disp.value);
}

/** The callee returns to the original code, which has CFI and outlives the stub. */
static void emit_call(struct emitter *emitter, const struct instruction *instruction)
{
	size_t length = instruction->info.length;
	uint8_t jump_bytes = (uint8_t)(instruction->target ? ARCH_JUMP_BYTES : length);
	emit(emitter, (const uint8_t[]){ 0xff, 0x35, jump_bytes, 0, 0, 0 }, 6); /* pushq jump_bytes(%rip) */
	if (instruction->target) {
		emit_jump(emitter, instruction->target);
	} else {
		emit_copy(emitter, instruction);
		// ff /2 is a call, ff /4 the jump with the same operand.
		emitter->out->data[emitter->out->len - length + instruction->info.raw.modrm.offset] ^=
			(0x2 ^ 0x4) << 3;
	}
	emit(emitter, &instruction->next, sizeof instruction->next);
}

static void emit_moved(struct emitter *emitter, const struct instruction *instruction, remote_addr target)
{
	if (is_call(instruction)) {
		emit_call(emitter, instruction);
	} else if (!instruction->target) {
		emit_copy(emitter, instruction);
	} else if (instruction->info.mnemonic == ZYDIS_MNEMONIC_JMP) {
		emit_jump(emitter, target);
	} else {
		emit(emitter, (const uint8_t[6]){ 0x0f, 0x80 | (instruction->info.opcode & 0x0f) }, 6);
		aim_field(emitter, 4, target);
	}
}

bool arch_relocate(const struct arch_code *code, const struct arch_entry_plan *plan, remote_addr to,
		   GByteArray *out, GArray *moves)
{
	const struct remote_range displaced = { plan->entry, plan->entry + plan->displaced_bytes };
	remote_addr moved_to[MAX_DISPLACED_BYTES + ZYDIS_MAX_INSTRUCTION_LENGTH] = {};
	guint start = out->len;
	struct emitter emitter = { out, to - start, true };
	for (int pass = 0; pass < 2; pass++) {
		g_byte_array_set_size(out, start);
		emitter.in_reach = true;
		struct instruction instruction;
		for (remote_addr at = displaced.start; at < displaced.end; at = instruction.next) {
			if (!instruction_decode(code, at, &instruction))
				return false;
			struct arch_move move = { at, emitter_here(&emitter) };
			moved_to[at - displaced.start] = move.to;
			if (pass == 1 && at != displaced.start)
				g_array_append_val(moves, move);
			remote_addr target = instruction.target;
			if (range_contains(displaced, target))
				target = moved_to[target - displaced.start];
			// A branch into the middle of a moved instruction has nowhere to go.
			emitter.in_reach &= target || !instruction.target;
			emit_moved(&emitter, &instruction, target);
		}
		emit_jump(&emitter, displaced.end);
	}
	return emitter.in_reach;
}

struct arch_patch arch_jump(remote_addr from, remote_addr to)
{
	struct arch_patch patch = { from, ARCH_JUMP_BYTES, { OPCODE_JUMP } };
	int32_t distance = (int32_t)(to - from - ARCH_JUMP_BYTES);
	memcpy(patch.bytes + 1, &distance, sizeof distance);
	return patch;
}

struct arch_patch arch_short_jump(remote_addr from, remote_addr to)
{
	return (struct arch_patch){ from,
				    SHORT_JUMP_BYTES,
				    { OPCODE_SHORT_JUMP, (uint8_t)(to - from - SHORT_JUMP_BYTES) } };
}

struct arch_patch arch_trap(remote_addr address)
{
	return (struct arch_patch){ address, ARCH_TRAP_BYTES, { OPCODE_TRAP } };
}
