/* Leaves a thread inside a probed call, with no probe on its stack, for a debugger or a system call to find. */
#include "probes/channel.h"
#include "probes/engine.h"

#include "modules/cfi.h"
#include "target/stack_scan.h"

/** A compiler's CFI goes on saying that a register is saved after it has been popped, and a debugger looks
 * there. */
static bool refill_saved_registers(struct target *target, struct frame_rule rule, const struct arch_regs *regs,
				   GError **error)
{
	uint64_t values[ARCH_DWARF_REGS];
	arch_regs_to_dwarf(regs, values);
	remote_addr cfa = arch_return_address_at(regs) + sizeof cfa;
	for (size_t i = 0; rule.shape == FRAME_PLAIN && i < ARCH_KEPT_REGS; i++) {
		remote_addr at = cfa + (uint64_t)rule.saved_at[i];
		if (range_contains((struct remote_range){ arch_red_zone(regs), arch_sp(regs) }, at) &&
		    !target_write(target, align_down(at, sizeof *values), &values[arch_kept_regs[i]],
				  sizeof *values, error))
			return false;
	}
	return true;
}

bool catch_at_return(struct probes *probes, pid_t tid, struct arch_regs *regs, const struct probe *probe,
		     GError **error)
{
	const struct loaded_module *module = space_module_at(probes->space, probe->function.start);
	remote_addr caller = arch_pc(regs), instruction = 0;
	if (module) {
		struct arch_code code =
			image_code(module->image, (struct remote_range){ probe->function.start - module->bias,
									 probe->function.end - module->bias });
		instruction = arch_find_return(&code, 0);
	}
	// A function that only jumps on has no return of its own; the thread then stays in its caller.
	if (instruction) {
		arch_regs_before_return(regs, instruction + module->bias);
		if (!target_write(probes->target, arch_return_address_at(regs), &caller, sizeof caller,
				  error) ||
		    !refill_saved_registers(probes->target, cfi_rule(module->image, instruction), regs, error))
			return false;
	}
	target_pin(probes->target, tid, true);
	probes->caught = tid;
	return true;
}

/** Code that leaves a stub's frame as the stub would, and whose CFI says so; or 0. */
static remote_addr find_stand_in(const struct probes *probes)
{
	const struct loaded_module *module = NULL;
	for (size_t i = 0; (module = space_module(probes->space, i)); i++) {
		remote_addr at = 0;
		while ((at = image_search(module->image, true, at + 1, arch_stub_epilogue,
					  sizeof arch_stub_epilogue))) {
			const struct frame_rule wanted = {
				FRAME_PLAIN, ARCH_DWARF_SP, ARCH_FRAME_BYTES + sizeof at, {}
			};
			struct frame_rule rule = cfi_rule(module->image, at - 1);
			if (rule.shape == wanted.shape && rule.cfa_register == wanted.cfa_register &&
			    rule.cfa_offset == wanted.cfa_offset &&
			    memcmp(rule.saved_at, wanted.saved_at, sizeof rule.saved_at) == 0)
				return at + module->bias;
		}
	}
	return 0;
}

static bool bypass_stub(void *data, remote_addr address, const uint64_t *word, GError **error)
{
	const struct probes *probes = data;
	const struct arch_call_frame *frame = (const void *)(word + 1);
	if (frame->cookie != ARCH_FRAME_COOKIE || !changes_have_code_at(probes->changes, *word) ||
	    space_module_at(probes->space, *word) || range_contains(channel_code(probes->channel), *word))
		return true;
	remote_addr stand_in = find_stand_in(probes);
	return !stand_in || target_write(probes->target, address, &stand_in, sizeof stand_in, error);
}

bool catch_in_recorder(struct probes *probes, pid_t tid, const struct recorder_ask *ask, GError **error)
{
	struct target *target = probes->target;
	struct arch_regs regs;
	struct arch_return_state state;
	remote_addr caller = 0;
	// It may have been taken away from its wait, to run a signal handler.
	if (!target_stop(target, NULL) || !thread_get_regs(tid, &regs, NULL) ||
	    !range_contains(channel_code(probes->channel), arch_pc(&regs)) ||
	    !target_read(target, ask->state, &state, offsetof(struct arch_return_state, call), NULL) ||
	    !target_read(target, ask->sp - sizeof caller, &caller, sizeof caller, NULL))
		return true;
	const struct probe *probe = probe_by_id(probes, ask->probe);
	arch_regs_at_return(&state, ask->sp, &regs);
	arch_set_pc(&regs, caller);
	if (ask->question == QUESTION_ENTRY) {
		arch_regs_before_return(&regs, probe->function.start);
		target_pin(target, tid, false);
	} else if (!catch_at_return(probes, tid, &regs, probe, error)) {
		return false;
	}
	return thread_set_regs(tid, &regs, error) &&
	       stack_scan(target, &regs, (struct remote_range){ 1, UINT64_MAX }, bypass_stub, probes, error);
}
