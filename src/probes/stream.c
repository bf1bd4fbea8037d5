#include "probes/stream.h"

#include "probes/engine.h"
#include "probes/ring.h"

#include <string.h>

/** No stamp is honestly this far ahead of the clock. */
static constexpr uint64_t implausible_lead = 1ULL << 32;

enum { PREFETCH_AHEAD_BYTES = 1024 };

enum lane_state { LANE_UNUSED, LANE_KNOWN, LANE_OPEN };

struct lane {
	struct ring_reader ring;
	struct recorder_slot *slot;
	uint64_t stamp; /* of the next event */
	uint64_t tail;  /* as last published */
	uint16_t index;
	uint8_t state;
	bool retired;
	uint64_t tid;
	alignas(uint64_t) char name[THREAD_NAME_BYTES];
};

struct stream {
	struct channel *channel;
	struct recorder_shared *shared;
	struct target *target;
	struct unwinder *unwinder;
	GArray *probes;
	GArray *shapes;
	GPtrArray *lanes;
	GPtrArray *queue; /* a binary heap, by stamp, of the lanes that have events in this round */
	GPtrArray *lent;  /* the lanes into whose rings the last batch points */
	uint64_t horizon, rounds;
	uint32_t retired_count;
	uint64_t malformed;
};

struct stream *stream_new(struct channel *channel, struct target *target, struct unwinder *unwinder,
			  GArray *probes)
{
	struct stream *stream = g_new(struct stream, 1);
	*stream = (struct stream){
		.channel = channel,
		.shared = channel_shared(channel),
		.target = target,
		.unwinder = unwinder,
		.probes = probes,
		.shapes = g_array_new(FALSE, FALSE, sizeof(struct event_shape)),
		.lanes = g_ptr_array_new_with_free_func(g_free),
		.queue = g_ptr_array_new(),
		.lent = g_ptr_array_new(),
	};
	return stream;
}

void stream_free(struct stream *stream)
{
	if (!stream)
		return;
	g_array_unref(stream->shapes);
	g_ptr_array_unref(stream->lanes);
	g_ptr_array_unref(stream->queue);
	g_ptr_array_unref(stream->lent);
	g_free(stream);
}

static void catch_up(struct stream *stream)
{
	while (stream->shapes->len < stream->probes->len) {
		struct event_shape shape =
			event_shape_of(g_array_index(stream->probes, struct probe, stream->shapes->len).spec);
		g_array_append_val(stream->shapes, shape);
	}
	uint32_t used = MIN(stream->shared->slots_used, channel_slot_count(stream->channel));
	while (stream->lanes->len < used) {
		struct channel_slot seat = channel_slot(stream->channel, stream->lanes->len);
		struct lane *lane = g_new0(struct lane, 1);
		lane->slot = seat.slot;
		lane->ring = (struct ring_reader){ .bytes = seat.slot->ring, .size_bytes = seat.ring_bytes };
		lane->index = (uint16_t)stream->lanes->len;
		g_ptr_array_add(stream->lanes, lane);
	}
}

static void identify(struct stream *stream, struct lane *lane)
{
	if (lane->state != LANE_UNUSED)
		return;
	lane->tid = (uint64_t)target_outer_tid(stream->target, lane->slot->tid);
	lane->state = LANE_KNOWN;
}

void stream_retire(struct stream *stream, pid_t tid, remote_addr thread_pointer)
{
	catch_up(stream);
	for (guint i = 0; i < stream->lanes->len; i++) {
		struct lane *lane = stream->lanes->pdata[i];
		_Atomic uint64_t *key = &stream->shared->seats[i].key;
		if (lane->retired || !(*key & 1))
			continue;
		identify(stream, lane);
		// A vfork child may have taken the slot in the thread's name.
		bool by_key = !stream->shared->keyed_by_tid && *key == recorder_key(thread_pointer);
		if (lane->tid != (uint64_t)tid && !by_key)
			continue;
		*key = KEY_RETIRED;
		lane->retired = true;
		memset(lane->name, 0, sizeof lane->name);
		proc_thread_name(tid, lane->name);
		stream->retired_count++;
	}
}

static void release_slot(struct stream *stream, struct lane *lane)
{
	lane->slot->own = (struct recorder_own){};
	lane->state = LANE_UNUSED;
	lane->retired = false;
	lane->ring.depth = 0;
	stream->retired_count--;
	stream->shared->seats[lane->index].key = KEY_FREE;
}

/** Something in the target has written over the ring. The next event must bring its whole stack. */
static void skip_damage(struct stream *stream, struct lane *lane)
{
	lane->ring.position = lane->ring.end = align_down(lane->ring.end, sizeof(uint64_t));
	lane->ring.depth = 0;
	stream->malformed++;
	stream->shared->epoch++;
}

static bool is_due(const struct stream *stream, struct lane *lane)
{
	if (lane->ring.position == lane->ring.end)
		return false;
	lane->stamp = ring_next_stamp(&lane->ring);
	return lane->stamp <= stream->horizon || lane->stamp - stream->horizon > implausible_lead;
}

static void sift_down(GPtrArray *queue, guint at)
{
	struct lane **lanes = (struct lane **)queue->pdata;
	struct lane *moving = lanes[at];
	for (guint child; (child = 2 * at + 1) < queue->len; at = child) {
		child += child + 1 < queue->len && lanes[child + 1]->stamp < lanes[child]->stamp;
		if (moving->stamp <= lanes[child]->stamp)
			break;
		lanes[at] = lanes[child];
	}
	lanes[at] = moving;
}

static struct raw_event lane_event(const struct lane *lane, enum event_kind kind, const void *args)
{
	return (struct raw_event){ .args = args, .lane = lane->index, .kind = kind };
}

/** Returns the number of lanes that it closes, which are all the events of this batch if there are any. */
static size_t close_lanes(struct stream *stream, struct raw_event *events)
{
	size_t count = 0;
	for (guint i = 0; stream->retired_count && i < stream->lanes->len && count < EVENT_BATCH; i++) {
		struct lane *lane = stream->lanes->pdata[i];
		if (!lane->retired || lane->ring.position != lane->slot->head)
			continue;
		if (lane->state == LANE_OPEN)
			events[count++] = lane_event(lane, EVENT_LANE_CLOSES, lane->name);
		release_slot(stream, lane);
	}
	return count;
}

static void begin_round(struct stream *stream, bool final)
{
	stream->horizon =
		channel_stamps(stream->channel) == STAMPS_CLOCK ? arch_stamp() : stream->shared->counter;
	if (final)
		stream->horizon = UINT64_MAX;
	arch_stamp_fence();
	stream->rounds++;
	catch_up(stream);
	for (guint i = 0; i < stream->lanes->len; i++) {
		struct lane *lane = stream->lanes->pdata[i];
		if (!ring_set_end(&lane->ring, lane->slot->head)) {
			skip_damage(stream, lane);
			g_ptr_array_add(stream->lent, lane);
		}
		if (is_due(stream, lane))
			g_ptr_array_add(stream->queue, lane);
	}
	for (guint at = stream->queue->len / 2; at-- > 0;)
		sift_down(stream->queue, at);
}

static void give_back_room(struct stream *stream)
{
	for (guint i = 0; i < stream->lent->len; i++) {
		struct lane *lane = stream->lent->pdata[i];
		// A waiting thread is woken for a good part of its ring, not for each batch.
		bool worth_it = lane->ring.position - lane->tail >= lane->ring.size_bytes / 8 ||
				lane->ring.position == lane->ring.end;
		if (worth_it && lane->tail != lane->ring.position) {
			lane->slot->tail = lane->tail = lane->ring.position;
			channel_signal(lane->slot);
		}
	}
	g_ptr_array_set_size(stream->lent, 0);
}

/** Puts the locations of the copied stack in its place in the ring. False if the call is not to be reported. */
static bool walk_copy(struct stream *stream, struct raw_event *event)
{
	const struct recorder_copy *copy = (const void *)event->frames;
	size_t size_bytes = event->fresh * sizeof *event->frames;
	if (size_bytes < sizeof *copy) {
		stream->malformed++;
		return false;
	}
	remote_addr start = copy->start;
	const struct unwound_stack *stack =
		unwinder_walk(stream->unwinder,
			      &(struct unwind_start){ .caller_sp = start + sizeof start,
						      .kept = copy->kept,
						      .inner = event->spec->inner,
						      .copy = (const uint8_t *)copy->words,
						      .copied = { start, start + size_bytes - sizeof *copy } });
	uint32_t *locations = (uint32_t *)event->frames;
	memcpy(locations, stack->locations, MIN(stack->count, event->fresh) * sizeof *locations);
	// Only CFI that goes round in circles finds more frames than there are words.
	if (stack->count > event->fresh)
		locations[event->fresh - 1] = LOCATION_UNWINDING_FAILED;
	event->fresh = (uint16_t)MIN(stack->count, event->fresh);
	event->is_copy = false;
	return !stack->nested;
}

/** Takes the events of @lane up to the stamp @limit, and at least one. */
static size_t take_run(struct stream *stream, struct lane *lane, uint64_t limit, struct raw_event *events,
		       size_t count)
{
	const struct event_shape *shapes = (const void *)stream->shapes->data;
	struct probe *probes = (void *)stream->probes->data;
	struct ring_reader ring = lane->ring;
	int id = 0;
	do {
		struct raw_event *event = &events[count];
		__builtin_prefetch((const uint8_t *)ring_next_words(&ring) + PREFETCH_AHEAD_BYTES);
		id = ring_take(&ring, shapes, stream->shapes->len, event);
		if (id < 0)
			break;
		if (G_UNLIKELY(event->is_copy)) {
			ring.depth = 0;
			if (!walk_copy(stream, event))
				continue;
		}
		event->lane = lane->index;
		probes[id].returns += event->kind == EVENT_RETURN;
		if (G_UNLIKELY(event->spec->changes_mappings))
			channel_forget_stacks(
				stream->channel,
				(struct remote_range){ event->args[0], event->args[0] + event->args[1] });
		count++;
	} while (count < EVENT_BATCH && ring.position != ring.end && ring_next_stamp(&ring) <= limit);
	lane->ring = ring;
	if (id < 0)
		skip_damage(stream, lane);
	return count;
}

static uint64_t second_stamp(const struct stream *stream)
{
	uint64_t stamp = stream->horizon;
	for (guint i = 1; i < MIN(stream->queue->len, 3); i++)
		stamp = MIN(stamp, ((const struct lane *)stream->queue->pdata[i])->stamp);
	return stamp;
}

size_t stream_read(struct stream *stream, bool final, struct raw_event *events)
{
	give_back_room(stream);
	size_t count = 0;
	if (stream->queue->len == 0) {
		count = close_lanes(stream, events);
		if (count)
			return count;
		begin_round(stream, final);
	}
	while (stream->queue->len && count + 1 < EVENT_BATCH) {
		struct lane *lane = stream->queue->pdata[0];
		if (lane->state != LANE_OPEN) {
			identify(stream, lane);
			lane->state = LANE_OPEN;
			events[count++] = lane_event(lane, EVENT_LANE_OPENS, &lane->tid);
		}
		count = take_run(stream, lane, second_stamp(stream), events, count);
		g_ptr_array_add(stream->lent, lane);
		if (!is_due(stream, lane))
			g_ptr_array_remove_index_fast(stream->queue, 0);
		if (stream->queue->len > 1)
			sift_down(stream->queue, 0);
	}
	return count;
}

bool stream_has_retired_slots(const struct stream *stream)
{
	return stream->retired_count > 0;
}

uint64_t stream_rounds(const struct stream *stream)
{
	return stream->rounds;
}

uint64_t stream_lost_events(const struct stream *stream)
{
	return stream->shared->lost_events + stream->malformed;
}
