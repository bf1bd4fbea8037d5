#include "probes/borrow.h"

#include "modules/cfi.h"

#include <string.h>

/** Some may be in use by what an earlier memspy had to leave behind, or by other added probes. */
enum { WANTED_FRAMES = 4, WANTED_FOR_ADDED = 12, MAX_SEARCHED_BYTES = 1 << 16 };

struct frame_search {
	struct placement *placement;
	const GArray *taken;
	guint wanted;
};

static bool is_taken(const GArray *taken, remote_addr place)
{
	for (guint i = 0; i < taken->len; i++)
		if (range_overlaps(g_array_index(taken, struct remote_range, i),
				   (struct remote_range){ place, place + ARCH_JUMP_BYTES }))
			return true;
	return false;
}

static bool search_function(void *data, struct remote_range function)
{
	const struct frame_search *search = data;
	struct image *image = search->placement->lender->image;
	GArray *found = search->placement->borrowed_frames;
	struct arch_code code = image_code(image, function);
	code.size_bytes = MIN(code.size_bytes, MAX_SEARCHED_BYTES);
	for (remote_addr place = 0;
	     found->len < search->wanted && (place = arch_find_hiding_place(&code, place));) {
		struct frame_rule rule = cfi_rule(image, place - 1);
		struct arch_borrowed_frame frame = {
			place, (uint32_t)rule.cfa_offset, {}, rule.cfa_register == ARCH_DWARF_FP
		};
		memcpy(frame.saved_at, rule.saved_at, sizeof frame.saved_at);
		if (rule.shape == FRAME_PLAIN &&
		    (frame.has_fp ||
		     (rule.cfa_register == ARCH_DWARF_SP && !search->placement->passes_arguments)) &&
		    arch_frame_borrow(&frame) && !is_taken(search->taken, place))
			g_array_append_val(found, frame);
	}
	return found->len < search->wanted;
}

void borrow_find_frames(struct probes *probes, struct placement *placement)
{
	// An application may be too small to have one. Its loader is large enough, and is never unloaded.
	placement->lender = placement->module;
	const struct loaded_module *module = NULL;
	for (size_t i = 0; placement->added && (module = space_module(probes->space, i)); i++)
		if (module->is_interpreter)
			placement->lender = module;
	struct frame_search search = { placement, plan_taken(probes, placement->lender),
				       placement->added ? WANTED_FOR_ADDED : WANTED_FRAMES };
	cfi_visit_functions(placement->lender->image, true, search_function, &search);
}

bool borrow_take_frame(struct probes *probes, struct placement *placement, const struct probe *probe,
		       GError **error)
{
	static const uint8_t untouched[ARCH_JUMP_BYTES];
	GArray *taken = plan_taken(probes, placement->lender);
	for (guint i = 0; i < placement->borrowed_frames->len; i++) {
		struct arch_borrowed_frame frame =
			g_array_index(placement->borrowed_frames, struct arch_borrowed_frame, i);
		struct remote_range place = { frame.hiding_place, frame.hiding_place + ARCH_JUMP_BYTES };
		frame.hiding_place += placement->lender->bias;
		uint8_t now[ARCH_JUMP_BYTES];
		if (!is_taken(taken, place.start) &&
		    target_read(probes->target, frame.hiding_place, now, sizeof now, NULL) &&
		    memcmp(now, untouched, sizeof now) == 0) {
			g_array_append_val(taken, place);
			placement->borrowed = frame;
			return true;
		}
	}
	// musl has no CFI to lend. A module that has neither of these does not throw by itself.
	struct image *image = placement->module->image;
	static const char *const signs[] = { "__cxa_throw", "_Unwind_Resume" };
	bool may_throw = !placement->added;
	for (size_t i = 0; i < G_N_ELEMENTS(signs); i++)
		may_throw |= image_search(image, false, 0, signs[i], strlen(signs[i])) != 0;
	return !may_throw ||
	       fail(error, ERROR_FAILED,
		    "cannot put a jump probe on %s in %s: an exception could not pass through it%s",
		    probe->symbol, placement->module->module->path, probes->engine->remedy);
}
