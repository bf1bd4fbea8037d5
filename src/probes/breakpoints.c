/* Places breakpoints, and the copies of the instructions that they replace. */
#include "probes/breaks.h"

#include <string.h>

const char *breaks_plan(const struct arch_code *code, struct remote_range function, GArray *taken,
			struct arch_entry_plan *plan)
{
	struct remote_range entry = { function.start, function.start + ARCH_TRAP_BYTES };
	for (guint i = 0; i < taken->len; i++)
		if (range_overlaps(g_array_index(taken, struct remote_range, i), entry))
			return "it is probed already";
	g_array_append_val(taken, entry);
	return arch_trap_plan(code, function.start, plan);
}

static bool write_passage(struct probes *probes, remote_addr address, const GByteArray *code, GError **error)
{
	for (size_t at = 0; at < code->len; at += ARCH_PATCH_MAX_BYTES) {
		struct arch_patch patch = { address + at, MIN(code->len - at, ARCH_PATCH_MAX_BYTES), {} };
		memcpy(patch.bytes, code->data + at, patch.size_bytes);
		if (!changes_patch(probes->changes, probes->target, CHANGE_PASSAGE, &patch, error))
			return false;
	}
	return true;
}

/** The module's own slack if that is enough, so that a target which may not map code can be probed. */
static bool find_room(struct probes *probes, struct placement *placement, size_t size_bytes, remote_addr *room,
		      GError **error)
{
	struct remote_range slack = placement->module->slack;
	remote_addr scratch = space_scratch(probes->space);
	if (range_contains(slack, scratch))
		slack.start = scratch + SPACE_SCRATCH_BYTES;
	while (slack.start < slack.end && changes_have_code_at(probes->changes, slack.start))
		slack.start += ARCH_PATCH_MAX_BYTES;
	*room = slack.start;
	if (slack.end >= slack.start + size_bytes) {
		unwinder_add_own_code(probes->unwinder, slack);
		return true;
	}
	struct injection *injection = injection_begin(probes->target, scratch, error);
	if (!injection)
		return false;
	bool ok = probes_map_stubs(probes, injection, placement, size_bytes, error);
	*room = placement->stubs.start;
	return injection_end(injection, ok ? error : NULL) && ok;
}

/** With @breakpoints NULL, only measures. */
static bool build_displaced(const struct probes *probes, const struct placement *placement, remote_addr room,
			    GByteArray *code, GHashTable *breakpoints, GError **error)
{
	g_autoptr(GArray) moves = g_array_new(FALSE, FALSE, sizeof(struct arch_move));
	for (guint i = 0; i < placement->probes->len; i++) {
		const struct planned_probe *planned =
			&g_array_index(placement->probes, struct planned_probe, i);
		const struct breakpoint breakpoint = { planned->id, room + code->len };
		if (!probes_relocate(probes, placement, planned, breakpoint.displaced, code, moves, error))
			return false;
		if (breakpoints)
			g_hash_table_insert(breakpoints,
					    GSIZE_TO_POINTER(planned->plan.entry + placement->module->bias),
					    g_memdup2(&breakpoint, sizeof breakpoint));
	}
	return true;
}

static bool place_module(struct probes *probes, struct placement *placement, GError **error)
{
	g_autoptr(GByteArray) code = g_byte_array_new();
	remote_addr room = 0;
	if (!build_displaced(probes, placement, placement->module->range.start, code, NULL, error) ||
	    !find_room(probes, placement, code->len, &room, error))
		return false;
	g_byte_array_set_size(code, 0);
	if (!build_displaced(probes, placement, room, code, probes->breaks->breakpoints, error) ||
	    !write_passage(probes, room, code, error))
		return false;
	placement->placed = true;
	for (guint i = 0; i < placement->probes->len; i++) {
		struct arch_patch trap =
			arch_trap(g_array_index(placement->probes, struct planned_probe, i).plan.entry +
				  placement->module->bias);
		if (!changes_patch(probes->changes, probes->target, CHANGE_ENTRY, &trap, error))
			return false;
	}
	return true;
}

bool breaks_place(struct probes *probes, GPtrArray *placements, GError **error)
{
	bool ok = probes->breaks || breaks_start(probes, error);
	for (guint i = 0; ok && i < placements->len; i++)
		ok = place_module(probes, placements->pdata[i], error);
	return ok;
}
