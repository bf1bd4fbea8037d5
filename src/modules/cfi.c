#include "modules/cfi.h"

#include <dwarf.h>
#include <string.h>

enum { EXPRESSION_DEPTH = 32 };

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Dwarf_Frame, free)

static Dwarf_Frame *frame_at(struct image *image, remote_addr address)
{
	Dwarf_CFI *(*const sources[])(struct image *, Dwarf_Addr *) = { image_eh_frame, image_debug_frame };
	for (size_t i = 0; i < G_N_ELEMENTS(sources); i++) {
		Dwarf_Addr bias = 0;
		Dwarf_CFI *cfi = sources[i](image, &bias);
		Dwarf_Frame *frame = NULL;
		if (cfi && dwarf_cfi_addrframe(cfi, address - bias, &frame) == 0)
			return frame;
	}
	return NULL;
}

/** A register's rule. @ops may point into @storage, so it is not to be copied. */
struct expression {
	Dwarf_Op storage[3];
	Dwarf_Op *ops;
	size_t count;
};

static bool register_rule(Dwarf_Frame *frame, int number, struct expression *rule)
{
	return dwarf_frame_register(frame, number, rule->storage, &rule->ops, &rule->count) == 0;
}

static bool fits_32_bits(uint64_t value)
{
	return (int64_t)value == (int32_t)value;
}

/** libdw calls an untouched rbx undefined, so a register with no rule is taken to be unchanged. */
static bool saved_offset(Dwarf_Frame *frame, int number, int32_t *offset)
{
	struct expression rule;
	*offset = 0;
	if (!register_rule(frame, number, &rule))
		return false;
	if (rule.count == 0)
		return true;
	if (rule.count != 2 || rule.ops[0].atom != DW_OP_call_frame_cfa ||
	    rule.ops[1].atom != DW_OP_plus_uconst || !fits_32_bits(rule.ops[1].number))
		return false;
	*offset = (int32_t)rule.ops[1].number;
	return true;
}

/** What gcc emits for a function that both realigns its stack and changes its size. */
static bool is_realigned(Dwarf_Frame *frame, const Dwarf_Op *cfa, size_t count)
{
	struct expression fp;
	return count == 2 && cfa[0].atom == DW_OP_breg0 + ARCH_DWARF_FP && cfa[1].atom == DW_OP_deref &&
	       fits_32_bits(cfa[0].number) && register_rule(frame, ARCH_DWARF_FP, &fp) && fp.count == 2 &&
	       fp.ops[1].atom == DW_OP_breg0 + ARCH_DWARF_FP && fp.ops[1].number == 0;
}

static bool sp_is_cfa(Dwarf_Frame *frame)
{
	struct expression sp;
	return register_rule(frame, ARCH_DWARF_SP, &sp) &&
	       (sp.count == 0 || (sp.count == 2 && sp.ops[0].atom == DW_OP_call_frame_cfa &&
				  sp.ops[1].atom == DW_OP_stack_value));
}

struct frame_rule cfi_rule(struct image *image, remote_addr address)
{
	g_autoptr(Dwarf_Frame) frame = frame_at(image, address);
	if (!frame)
		return (struct frame_rule){ .shape = FRAME_UNKNOWN };
	const struct frame_rule complex = { .shape = FRAME_COMPLEX };
	bool signal_frame = false;
	int pc_register = dwarf_frame_info(frame, NULL, NULL, &signal_frame);
	int32_t pc_offset = 0;
	Dwarf_Op *cfa = NULL;
	size_t count = 0;
	if (signal_frame || !saved_offset(frame, pc_register, &pc_offset))
		return complex;
	if (pc_offset == 0)
		return (struct frame_rule){ .shape = FRAME_OUTERMOST };
	if (pc_offset != -8 || dwarf_frame_cfa(frame, &cfa, &count) != 0 || !sp_is_cfa(frame))
		return complex;
	if (is_realigned(frame, cfa, count))
		return (struct frame_rule){ .shape = FRAME_REALIGNED, .cfa_offset = (int32_t)cfa[0].number };
	if (count != 1 || cfa->atom != DW_OP_bregx || cfa->number >= ARCH_DWARF_REGS ||
	    !fits_32_bits(cfa->number2))
		return complex;
	struct frame_rule rule = { FRAME_PLAIN, (uint8_t)cfa->number, (int32_t)cfa->number2, {} };
	for (size_t i = 0; i < ARCH_KEPT_REGS; i++)
		if (!saved_offset(frame, arch_kept_regs[i], &rule.saved_at[i]))
			return complex;
	return rule;
}

struct machine {
	cfi_word_reader *read;
	void *data;
	const uint64_t *regs;
	uint64_t cfa;
	uint64_t stack[EXPRESSION_DEPTH];
	size_t depth;
};

static bool push(struct machine *machine, uint64_t value)
{
	if (machine->depth == EXPRESSION_DEPTH)
		return false;
	machine->stack[machine->depth++] = value;
	return true;
}

static bool push_register(struct machine *machine, uint64_t number, uint64_t offset)
{
	return number < ARCH_DWARF_REGS && push(machine, machine->regs[number] + offset);
}

static bool combine(struct machine *machine, uint8_t atom)
{
	if (machine->depth < 2)
		return false;
	uint64_t b = machine->stack[--machine->depth];
	uint64_t a = machine->stack[--machine->depth];
	switch (atom) {
	case DW_OP_plus:
		return push(machine, a + b);
	case DW_OP_minus:
		return push(machine, a - b);
	case DW_OP_mul:
		return push(machine, a * b);
	case DW_OP_and:
		return push(machine, a & b);
	case DW_OP_or:
		return push(machine, a | b);
	case DW_OP_shl:
		return push(machine, b < 64 ? a << b : 0);
	case DW_OP_shr:
		return push(machine, b < 64 ? a >> b : 0);
	case DW_OP_ge:
		return push(machine, (int64_t)a >= (int64_t)b);
	case DW_OP_lt:
		return push(machine, (int64_t)a < (int64_t)b);
	default:
		return false;
	}
}

static bool execute(struct machine *machine, const Dwarf_Op *op)
{
	if (op->atom >= DW_OP_lit0 && op->atom <= DW_OP_lit31)
		return push(machine, op->atom - DW_OP_lit0);
	if (op->atom >= DW_OP_breg0 && op->atom <= DW_OP_breg31)
		return push_register(machine, op->atom - DW_OP_breg0, op->number);
	if (op->atom >= DW_OP_const1u && op->atom <= DW_OP_consts)
		return push(machine, op->number);
	uint64_t *top = machine->depth ? &machine->stack[machine->depth - 1] : NULL;
	switch (op->atom) {
	case DW_OP_call_frame_cfa:
		return push(machine, machine->cfa);
	case DW_OP_bregx:
		return push_register(machine, op->number, op->number2);
	case DW_OP_regx:
		return push_register(machine, op->number, 0);
	case DW_OP_plus_uconst:
		return push(machine, op->number) && combine(machine, DW_OP_plus);
	case DW_OP_deref:
		return top && machine->read(machine->data, *top, top);
	case DW_OP_dup:
		return top && push(machine, *top);
	case DW_OP_drop:
		return top && machine->depth--;
	case DW_OP_stack_value:
		return true;
	default:
		return combine(machine, op->atom);
	}
}

static bool evaluate(struct machine *machine, const Dwarf_Op *ops, size_t count, uint64_t *value)
{
	machine->depth = 0;
	for (size_t i = 0; i < count; i++)
		if (!execute(machine, &ops[i]))
			return false;
	if (machine->depth == 0)
		return false;
	*value = machine->stack[machine->depth - 1];
	return true;
}

static bool recover_register(struct machine *machine, Dwarf_Frame *frame, int number, uint64_t *value)
{
	struct expression rule;
	if (!register_rule(frame, number, &rule) || !evaluate(machine, rule.ops, rule.count, value))
		return false;
	uint8_t last = rule.ops[rule.count - 1].atom;
	return last == DW_OP_stack_value || last == DW_OP_regx || machine->read(machine->data, *value, value);
}

bool cfi_step(struct image *image, remote_addr address, cfi_word_reader *read, void *data,
	      uint64_t regs[ARCH_DWARF_REGS], bool *signal_frame)
{
	g_autoptr(Dwarf_Frame) frame = frame_at(image, address);
	struct machine machine = { .read = read, .data = data, .regs = regs };
	Dwarf_Op *ops = NULL;
	size_t count = 0;
	uint64_t caller[ARCH_DWARF_REGS];
	if (!frame || dwarf_frame_cfa(frame, &ops, &count) != 0 ||
	    !evaluate(&machine, ops, count, &machine.cfa) ||
	    !recover_register(&machine, frame, dwarf_frame_info(frame, NULL, NULL, signal_frame),
			      &caller[ARCH_DWARF_PC]))
		return false;
	for (int number = 0; number < ARCH_DWARF_PC; number++)
		if (!recover_register(&machine, frame, number, &caller[number]))
			caller[number] = number == ARCH_DWARF_SP ? machine.cfa : regs[number];
	memcpy(regs, caller, sizeof caller);
	return true;
}

static Elf_Data *find_eh_frame(Elf *elf, GElf_Addr *address)
{
	Elf_Scn *section = elf_find_section(elf, ".eh_frame");
	GElf_Shdr header;
	if (section && gelf_getshdr(section, &header)) {
		*address = header.sh_addr;
		return elf_rawdata(section, NULL);
	}
	// A module rebuilt from memory has no sections. Its .eh_frame_hdr points to the data, whose end is
	// marked.
	size_t count = 0, file_bytes = 0;
	const char *file = elf_rawfile(elf, &file_bytes);
	elf_getphdrnum(elf, &count);
	for (size_t i = 0; i < count; i++) {
		GElf_Phdr segment;
		int32_t distance = 0;
		if (!gelf_getphdr(elf, (int)i, &segment) || segment.p_type != PT_GNU_EH_FRAME ||
		    segment.p_offset >= file_bytes - 8 ||
		    file[segment.p_offset + 1] != (DW_EH_PE_pcrel | DW_EH_PE_sdata4))
			continue;
		memcpy(&distance, file + segment.p_offset + 4, sizeof distance);
		uint64_t offset = segment.p_offset + 4 + (uint64_t)distance;
		*address = segment.p_vaddr + 4 + (uint64_t)distance;
		return offset < file_bytes
			       ? elf_getdata_rawchunk(elf, (int64_t)offset, file_bytes - offset, ELF_T_BYTE)
			       : NULL;
	}
	return NULL;
}

void cfi_visit_functions(struct image *image, bool only_passive,
			 bool (*visit)(void *data, struct remote_range function), void *data)
{
	Dwarf_Addr bias = 0, address = 0;
	Elf *elf = dwfl_module_getelf(image_dwfl(image), &bias);
	Elf_Data *section = find_eh_frame(elf, &address);
	const unsigned char *ident = (const unsigned char *)elf_getident(elf, NULL);
	Dwarf_CFI_Entry entry, common;
	for (Dwarf_Off at = 0, next = 0, ignored = 0;
	     section && dwarf_next_cfi(ident, section, true, at, &next, &entry) == 0; at = next) {
		// With "zR" alone there is no personality routine. The "R" gives the encoding of the range.
		int32_t range[2];
		if (dwarf_cfi_cie_p(&entry) || (size_t)(entry.fde.end - entry.fde.start) < sizeof range ||
		    dwarf_next_cfi(ident, section, true, entry.fde.CIE_pointer, &ignored, &common) != 0 ||
		    !dwarf_cfi_cie_p(&common) ||
		    !(only_passive ? strcmp(common.cie.augmentation, "zR") == 0
				   : g_str_has_suffix(common.cie.augmentation, "R")) ||
		    common.cie.augmentation_data_size == 0 ||
		    common.cie.augmentation_data[common.cie.augmentation_data_size - 1] !=
			    (DW_EH_PE_pcrel | DW_EH_PE_sdata4))
			continue;
		memcpy(range, entry.fde.start, sizeof range);
		remote_addr start =
			address + (uint64_t)(entry.fde.start - (const uint8_t *)section->d_buf + range[0]);
		if (!visit(data, (struct remote_range){ start, start + (uint32_t)range[1] }))
			return;
	}
}

static bool keep_if_it_covers(void *wanted, struct remote_range function)
{
	struct remote_range *range = wanted;
	bool covers = range_contains(function, range->start);
	if (covers)
		*range = function;
	return !covers;
}

struct remote_range cfi_function_at(struct image *image, remote_addr address)
{
	struct remote_range range = { address, address };
	cfi_visit_functions(image, false, keep_if_it_covers, &range);
	return range;
}

struct remote_range cfi_function_from(struct image *image, remote_addr start)
{
	const struct symbol *symbol = image_function_at(image, start);
	struct remote_range range =
		symbol && symbol->range.start == start ? symbol->range : cfi_function_at(image, start);
	return range.start == start ? range : (struct remote_range){ start, start };
}
