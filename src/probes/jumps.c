/* Jump probes: a jump over each entry leads to a stub, which calls the recorder. */
#include "probes/borrow.h"
#include "probes/questions.h"
#include "probes/stream.h"

#include "target/stack_scan.h"

#include <string.h>

enum {
	STUB_ALIGNMENT = 64,
	STUB_ROOM_BYTES = 768,
	GROWTH_WHEN_MOVED = 4,
};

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

static struct arch_stub describe_stub(const struct probes *probes, const struct placement *placement,
				      const struct planned_probe *planned)
{
	const uint16_t id = planned->id;
	const struct probe_spec *spec = probe_by_id(probes, id)->spec;
	bool sampled = is_sampled(probes, spec), borrows = spec->may_throw && placement->borrowed.hiding_place;
	const union recorder_tag tag = {
		.probe = id,
		.only_arg0 = spec->only_arg0,
		.arg_count = spec->arg_count,
		.needed_arg = spec->needed_arg,
		.unless_arg = spec->unless_arg,
		.pointee_arg = spec->pointee_arg,
		.size_arg = spec->size,
		.count_arg = spec->count,
		.reports_entry = spec->at_entry,
		.waits = spec->waits,
		.waits_at_return = spec->waits_at_return,
		.inner = spec->inner,
		.sampled = sampled,
		.reach_words = MIN(align_up(planned->stack_args.reach_bytes, 8) / 8, RECORDER_ANY_REACH),
		.may_be_variadic = planned->stack_args.may_vary,
		// madvise() can make guard pages too.
		.changes_mappings = spec->changes_mappings || spec->waits == WAIT_IF_WATCHED,
		.plain = !sampled && !spec->inner && !spec->waits && !spec->waits_at_return &&
			 !probes->setup.tripwire.is_set &&
			 (!spec->at_entry || (spec->needed_arg == ARG0 && !spec->unless_arg))
	};
	struct arch_stub stub = {
		.report = spec->waits      ? ARCH_REPORT_REGISTERS
			  : spec->at_entry ? ARCH_REPORT_ARGS
					   : ARCH_REPORT_NOTHING,
		.wrapping = !spec->at_return ? ARCH_WRAP_NONE
			    : borrows        ? ARCH_WRAP_UNWINDABLE
					     : ARCH_WRAP_PLAIN,
		.has_stack_arg = spec->arg_count > ARCH_REGISTER_ARGS,
		.tag = tag.word,
		.stubs = placement->stubs,
		.borrowed.frame_bytes = ARCH_FRAME_BYTES + sizeof(remote_addr),
		.sampling = { .block_arg = spec->needed_arg, .size_arg = spec->size, .count_arg = spec->count },
	};
	if (spec->may_throw && placement->passes_arguments) {
		stub.wrapping = ARCH_WRAP_PASSING;
		stub.borrowed = arch_own_fp_frame;
	}
	if (borrows)
		stub.borrowed = placement->borrowed;
	channel_aim_stub(probes->channel, sampled, &stub);
	return stub;
}

/** Has the borrowed frame's hidden jump lead to @return_point. */
static bool lead_back(struct probes *probes, struct injection *injection, const struct placement *placement,
		      remote_addr return_point, struct patch_set *patches, GError **error)
{
	remote_addr to = return_point;
	if (placement->lender != placement->module) {
		space_refresh(probes->space, NULL);
		remote_addr gap = space_gap_near(probes->space, placement->lender, ARCH_PAGE_BYTES);
		to = gap ? probes_map_trampoline(probes, injection, (struct remote_range){ gap, gap + 1 },
						 return_point)
			 : 0;
	}
	add_patch(patches->passages, arch_jump(placement->borrowed.hiding_place, to));
	return to || fail(error, ERROR_FAILED, "there is no free address near %s%s",
			  placement->lender->module->path, probes->engine->remedy);
}

/** The jump of @plan can lead only where the bytes behind its function, as they are about to be, allow. */
static bool add_overhanging_jump(struct probes *probes, struct injection *injection, remote_addr entry,
				 size_t own_bytes, remote_addr stub, struct patch_set *patches)
{
	uint8_t bytes[ARCH_JUMP_BYTES];
	if (!target_read(probes->target, entry, bytes, sizeof bytes, NULL))
		return false;
	for (guint i = 0; i < patches->entries->len; i++) {
		const struct arch_patch *next = &g_array_index(patches->entries, struct arch_patch, i);
		uint64_t offset = next->address - entry;
		if (offset < sizeof bytes)
			memcpy(bytes + offset, next->bytes, MIN(next->size_bytes, sizeof bytes - offset));
	}
	remote_addr to =
		probes_map_trampoline(probes, injection, arch_overhang_window(entry, bytes, own_bytes), stub);
	struct arch_patch jump = arch_jump(entry, to);
	jump.size_bytes = own_bytes;
	if (to)
		add_patch(patches->entries, jump);
	return to;
}

static bool build_stub(struct probes *probes, struct injection *injection, struct placement *placement,
		       const struct planned_probe *planned, GByteArray *code, struct patch_set *patches,
		       GError **error)
{
	const struct loaded_module *module = placement->module;
	const struct probe *probe = probe_by_id(probes, planned->id);
	const struct probe_spec *spec = probe->spec;
	bool first_thrower = spec->may_throw && !placement->borrowed.hiding_place;
	if (first_thrower && !borrow_take_frame(probes, placement, probe, error))
		return false;
	struct arch_stub stub = describe_stub(probes, placement, planned);
	while (code->len % STUB_ALIGNMENT)
		g_byte_array_append(code, (const uint8_t[]){}, 1);
	remote_addr start = placement->stubs.start + code->len;
	struct arch_stub_layout layout = arch_stub_build(&stub, code);
	if (!probes_relocate(probes, placement, planned, placement->stubs.start + code->len, code,
			     patches->moves, error))
		return false;

	struct enclosure enclosure = { probe->marker, spec->nesting,
				       spec->may_throw && !placement->added ? module : NULL };
	remote_addr return_point = start + layout.return_point, hiding_place = stub.borrowed.hiding_place;
	if (hiding_place && first_thrower &&
	    !lead_back(probes, injection, placement, return_point, patches, error))
		return false;
	if (hiding_place ? first_thrower : stub.wrapping != ARCH_WRAP_NONE)
		unwinder_add_return_point(probes->unwinder, hiding_place ? hiding_place : return_point, &stub,
					  enclosure);

	remote_addr entry = planned->plan.entry + module->bias, hop = planned->plan.hop + module->bias;
	if (planned->plan.overhangs) {
		if (add_overhanging_jump(probes, injection, entry, planned->plan.displaced_bytes,
					 start + layout.entry, patches))
			return true;
		g_hash_table_add(probes->missed, GSIZE_TO_POINTER(entry));
		return spec->optional ||
		       fail(error, ERROR_FAILED, "cannot put a jump probe on %s in %s: it is too short%s",
			    probe->symbol, module->module->path, probes->engine->remedy);
	}
	if (planned->plan.hop)
		add_patch(patches->passages, arch_jump(hop, start + layout.entry));
	add_patch(patches->entries,
		  planned->plan.hop ? arch_short_jump(entry, hop) : arch_jump(entry, start + layout.entry));
	return true;
}

static bool write_stubs(struct probes *probes, struct injection *injection, struct placement *placement,
			struct patch_set *patches, GError **error)
{
	g_autoptr(GByteArray) code = g_byte_array_new();
	for (guint i = 0; i < placement->probes->len; i++)
		if (!build_stub(probes, injection, placement,
				&g_array_index(placement->probes, struct planned_probe, i), code, patches,
				error))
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
static bool move_threads(const struct target *target, const GArray *places, const GArray *moves, GError **error)
{
	for (guint i = 0; i < places->len; i++) {
		struct thread_place place = g_array_index(places, struct thread_place, i);
		if (!stack_scan(target, &place.regs, (struct remote_range){}, move_signal_frame,
				&(struct mover){ target, moves }, error))
			return false;
		remote_addr to = moved_to(moves, arch_pc(&place.regs));
		if (to && !place.tid)
			return fail(error, ERROR_FAILED,
				    "a thread is blocked in the first instructions of a probed function");
		arch_set_pc(&place.regs, to);
		if (to && !thread_set_regs(place.tid, &place.regs, error))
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

static void brief_recorder(const struct probes *probes)
{
	struct recorder_shared *shared = channel_shared(probes->channel);
	const struct tripwire *tripwire = &probes->setup.tripwire;
	shared->watched = probes->watched;
	shared->has_tripwire = tripwire->is_set;
	shared->trips_if_inner = tripwire->inner_calls;
	shared->trip_bytes = tripwire->size_bytes;
	shared->allowance_bytes = probes->allowance_bytes;
	if (probes->setup.sample_bytes)
		channel_start_sampling(probes->channel, probes->setup.sample_bytes, probes->setup.seed);
}

static bool map_all(struct probes *probes, struct injection *injection, GPtrArray *placements, GError **error)
{
	if (!probes->channel) {
		probes->channel = channel_open(probes->target, injection, probes->changes, error);
		if (!probes->channel)
			return false;
		probes->stream = stream_new(probes->channel, probes->target, probes->unwinder, probes->table);
		unwinder_add_own_code(probes->unwinder, channel_code(probes->channel));
		brief_recorder(probes);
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
	g_autoptr(GArray) places = target_thread_places(probes->target, error);
	struct injection *injection =
		places ? injection_begin(probes->target, space_scratch(probes->space), error) : NULL;
	if (!injection)
		return false;
	bool ok = map_all(probes, injection, placements, error);

	g_autoptr(GArray) passages = g_array_new(FALSE, FALSE, sizeof(struct arch_patch));
	g_autoptr(GArray) entries = g_array_new(FALSE, FALSE, sizeof(struct arch_patch));
	g_autoptr(GArray) moves = g_array_new(FALSE, FALSE, sizeof(struct arch_move));
	for (guint i = 0; ok && i < placements->len; i++)
		ok = write_stubs(probes, injection, placements->pdata[i],
				 &(struct patch_set){ passages, entries, moves }, error);
	ok = injection_end(injection, ok ? error : NULL) && ok;
	// In this order, the target is sound after any one write.
	return ok && move_threads(probes->target, places, moves, error) &&
	       apply(probes, CHANGE_PASSAGE, passages, error) && apply(probes, CHANGE_ENTRY, entries, error);
}

static size_t jumps_read(struct probes *probes, bool final, struct raw_event *events)
{
	return probes->stream ? stream_read(probes->stream, final, events) : 0;
}

static void jumps_thread_ends(struct probes *probes, pid_t tid, remote_addr thread_pointer)
{
	if (!probes->stream)
		return;
	// Thousands can end in a row.
	channel_beat(probes->channel);
	stream_retire(probes->stream, tid, thread_pointer);
}

static void jumps_code_changed(struct probes *probes, struct remote_range)
{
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
	.prepare = borrow_find_frames,
	.place = jumps_place,
	.serve = questions_answer,
	.read = jumps_read,
	.thread_ends = jumps_thread_ends,
	.code_changed = jumps_code_changed,
	.free = jumps_free,
};
