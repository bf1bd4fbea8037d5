/* Jump probes: a jump over each entry leads to a stub, which calls the recorder. */
#include "probes/engine.h"
#include "probes/questions.h"
#include "probes/stream.h"

#include "target/stack_scan.h"

#include <string.h>

enum {
	STUB_ALIGNMENT = 64,
	STUB_ROOM_BYTES = 512,
	GROWTH_WHEN_MOVED = 4,
	WANTED_FRAMES = 4,
	MAX_SEARCHED_BYTES = 1 << 16
};

struct frame_search {
	struct placement *placement;
	const GArray *taken;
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
	struct image *image = search->placement->module->image;
	GArray *found = search->placement->borrowed_frames;
	struct arch_code code = image_code(image, function);
	code.size_bytes = MIN(code.size_bytes, MAX_SEARCHED_BYTES);
	for (remote_addr place = 0;
	     found->len < WANTED_FRAMES && (place = arch_find_hiding_place(&code, place));) {
		struct frame_rule rule = cfi_rule(image, place - 1);
		struct arch_borrowed_frame frame = {
			place, (uint32_t)rule.cfa_offset, { 0 }, rule.cfa_register == ARCH_DWARF_FP
		};
		memcpy(frame.saved_at, rule.saved_at, sizeof frame.saved_at);
		if (rule.shape == FRAME_PLAIN && (frame.has_fp || rule.cfa_register == ARCH_DWARF_SP) &&
		    arch_frame_borrow(&frame) && !is_taken(search->taken, place))
			g_array_append_val(found, frame);
	}
	return found->len < WANTED_FRAMES;
}

/** A return address in a stub has no CFI, which would abort a program that throws through it. */
static void find_frames_to_borrow(struct placement *placement, GArray *taken)
{
	cfi_visit_passive_functions(placement->module->image, search_function,
				    &(struct frame_search){ placement, taken });
}

/** Some may still be in use by what an earlier memspy had to leave behind. */
static bool take_frame(const struct probes *probes, struct placement *placement,
		       struct arch_borrowed_frame *frame)
{
	static const uint8_t untouched[ARCH_JUMP_BYTES];
	while (placement->borrowed_frames->len) {
		*frame = g_array_index(placement->borrowed_frames, struct arch_borrowed_frame, 0);
		g_array_remove_index(placement->borrowed_frames, 0);
		frame->hiding_place += placement->module->bias;
		uint8_t now[ARCH_JUMP_BYTES];
		if (target_read(probes->target, frame->hiding_place, now, sizeof now, NULL) &&
		    memcmp(now, untouched, sizeof now) == 0)
			return true;
	}
	return false;
}

/** What is to be written once all stubs are in place. */
struct patch_set {
	GArray *passages; /* struct arch_patch */
	GArray *entries;
	GArray *moves; /* struct arch_move */
};

static void add_patch(GArray *patches, struct arch_patch patch)
{
	g_array_append_val(patches, patch);
}

static enum arch_stub_kind stub_kind(const struct probe_spec *spec)
{
	if (!spec->at_return)
		return ARCH_STUB_ENTER;
	return spec->may_throw ? ARCH_STUB_UNWINDABLE : spec->at_entry ? ARCH_STUB_BOTH : ARCH_STUB_LEAVE;
}

static bool build_stub(struct probes *probes, struct placement *placement, const struct planned_probe *planned,
		       GByteArray *code, struct patch_set *patches, GError **error)
{
	const struct loaded_module *module = placement->module;
	const struct probe *probe = probe_by_id(probes, planned->id);
	const struct probe_spec *spec = probe->spec;
	const union recorder_tag tag = { .probe = planned->id,
					 .only_arg0 = spec->only_arg0,
					 .arg_count = spec->arg_count,
					 .needed_arg = spec->needed_arg,
					 .pointee_arg = spec->pointee_arg,
					 .synchronous = spec->synchronous };
	struct arch_stub stub = { .kind = stub_kind(spec),
				  .tag = tag.word,
				  .stubs = placement->stubs,
				  .borrowed.frame_bytes = ARCH_FRAME_BYTES + sizeof(remote_addr) };
	channel_aim_stub(probes->channel, &stub);
	bool borrows = spec->may_throw && !placement->borrowed.hiding_place;
	if (borrows && !take_frame(probes, placement, &placement->borrowed))
		return fail(error, ERROR_FAILED,
			    "cannot put a jump probe on %s in %s: an exception could not pass through it%s",
			    probe->symbol, module->module->path, probes->engine->remedy);

	if (spec->may_throw)
		stub.borrowed = placement->borrowed;
	while (code->len % STUB_ALIGNMENT)
		g_byte_array_append(code, (const uint8_t[]){ 0 }, 1);
	remote_addr start = placement->stubs.start + code->len;
	struct arch_stub_layout layout = arch_stub_build(&stub, code);
	if (!probes_relocate(probes, placement, planned, placement->stubs.start + code->len, code,
			     patches->moves, error))
		return false;

	if (borrows) {
		add_patch(patches->passages,
			  arch_jump(stub.borrowed.hiding_place, start + layout.return_point));
		unwinder_add_return_point(probes->unwinder, stub.borrowed.hiding_place, &stub.borrowed, module);
	} else if (spec->at_return && !spec->may_throw) {
		unwinder_add_return_point(probes->unwinder, start + layout.return_point, &stub.borrowed, NULL);
	}
	remote_addr entry = planned->plan.entry + module->bias, hop = planned->plan.hop + module->bias;
	if (planned->plan.hop)
		add_patch(patches->passages, arch_jump(hop, start + layout.entry));
	add_patch(patches->entries,
		  planned->plan.hop ? arch_short_jump(entry, hop) : arch_jump(entry, start + layout.entry));
	return true;
}

static bool write_stubs(struct probes *probes, struct placement *placement, struct patch_set *patches,
			GError **error)
{
	g_autoptr(GByteArray) code = g_byte_array_new();
	for (guint i = 0; i < placement->probes->len; i++)
		if (!build_stub(probes, placement, &g_array_index(placement->probes, struct planned_probe, i),
				code, patches, error))
			return false;
	g_assert(code->len <= placement->stubs.end - placement->stubs.start);
	placement->placed = true;
	return target_write(probes->target, placement->stubs.start, code->data, code->len, error);
}

static remote_addr moved_to(const GArray *moves, remote_addr pc)
{
	for (guint i = 0; i < moves->len; i++)
		if (g_array_index(moves, struct arch_move, i).from == pc)
			return g_array_index(moves, struct arch_move, i).to;
	return 0;
}

struct mover {
	const struct target *target;
	const GArray *moves;
};

static bool move_signal_frame(void *data, remote_addr address, const uint64_t *word, GError **error)
{
	const struct mover *mover = data;
	remote_addr to = moved_to(mover->moves, *word);
	return !to || target_write(mover->target, address, &to, sizeof to, error);
}

/** Moves each thread, and each signal frame, that is amid the displaced instructions to their copy. */
static bool move_threads(const struct target *target, const GArray *moves, GError **error)
{
	g_autoptr(GArray) tids = target_stopped_threads(target);
	for (guint i = 0; i < tids->len; i++) {
		pid_t tid = g_array_index(tids, pid_t, i);
		struct arch_regs regs;
		if (!thread_get_regs(tid, &regs, error) ||
		    !stack_scan(target, &regs, (struct remote_range){ 0 }, move_signal_frame,
				&(struct mover){ target, moves }, error))
			return false;
		remote_addr to = moved_to(moves, arch_pc(&regs));
		arch_set_pc(&regs, to);
		if (to && !thread_set_regs(tid, &regs, error))
			return false;
	}
	return true;
}

static bool apply(struct probes *probes, enum change_kind kind, const GArray *patches, GError **error)
{
	for (guint i = 0; i < patches->len; i++)
		if (!changes_patch(probes->changes, probes->target, kind,
				   &g_array_index(patches, struct arch_patch, i), error))
			return false;
	return true;
}

static bool map_all(struct probes *probes, struct injection *injection, GPtrArray *placements, GError **error)
{
	if (!probes->channel) {
		probes->channel = channel_open(probes->target, injection, probes->changes, error);
		if (!probes->channel)
			return false;
		probes->stream = stream_new(probes->channel, probes->target, probes->table);
		unwinder_add_own_code(probes->unwinder, channel_code(probes->channel));
	}
	for (guint i = 0; i < placements->len; i++) {
		struct placement *placement = placements->pdata[i];
		size_t size_bytes = 0;
		for (guint j = 0; j < placement->probes->len; j++)
			size_bytes +=
				STUB_ROOM_BYTES +
				GROWTH_WHEN_MOVED * g_array_index(placement->probes, struct planned_probe, j)
							    .plan.displaced_bytes;
		if (!placement->stubs.end && !probes_map_stubs(probes, injection, placement, size_bytes, error))
			return false;
	}
	return true;
}

static bool jumps_place(struct probes *probes, GPtrArray *placements, GError **error)
{
	if (!probes->channel && !recorder_check_threads(probes->target, error))
		return false;
	struct injection *injection = injection_begin(probes->target, space_scratch(probes->space), error);
	if (!injection)
		return false;
	bool ok = map_all(probes, injection, placements, error);
	ok = injection_end(injection, ok ? error : NULL) && ok;

	g_autoptr(GArray) passages = g_array_new(FALSE, FALSE, sizeof(struct arch_patch));
	g_autoptr(GArray) entries = g_array_new(FALSE, FALSE, sizeof(struct arch_patch));
	g_autoptr(GArray) moves = g_array_new(FALSE, FALSE, sizeof(struct arch_move));
	for (guint i = 0; ok && i < placements->len; i++)
		ok = write_stubs(probes, placements->pdata[i], &(struct patch_set){ passages, entries, moves },
				 error);
	// In this order, the target is sound after any one write.
	return ok && move_threads(probes->target, moves, error) &&
	       apply(probes, CHANGE_PASSAGE, passages, error) && apply(probes, CHANGE_ENTRY, entries, error);
}

static size_t jumps_read(struct probes *probes, bool final, struct raw_event *events)
{
	return probes->stream ? stream_read(probes->stream, final, events) : 0;
}

static void jumps_thread_ends(struct probes *probes, pid_t tid, remote_addr thread_pointer)
{
	if (probes->stream)
		stream_retire(probes->stream, tid, thread_pointer);
}

static void jumps_code_changed(struct probes *probes, struct remote_range range)
{
	(void)range;
	if (probes->channel)
		channel_shared(probes->channel)->epoch++;
}

static void jumps_free(struct probes *probes)
{
	stream_free(probes->stream);
	channel_free(probes->channel);
}

const struct engine jump_engine = {
	.name = "jump",
	.remedy = "; use --probes=break",
	.plan = arch_entry_plan,
	.prepare = find_frames_to_borrow,
	.place = jumps_place,
	.serve = questions_answer,
	.read = jumps_read,
	.thread_ends = jumps_thread_ends,
	.code_changed = jumps_code_changed,
	.free = jumps_free,
};
