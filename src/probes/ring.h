/* Reads events out of one ring. The target can write anything there, so nothing is taken on trust. */
#pragma once

#include "probes/event.h"

struct ring_reader {
	const uint8_t *bytes; /* @size_bytes, and RECORDER_MAX_EVENT_BYTES more */
	uint64_t size_bytes;
	uint64_t position;
	uint64_t end;
	uint32_t depth; /* of the last stack */
};

/** How many words each part of a probe's events takes; 0 if it has no such events. */
struct event_shape {
	const struct probe_spec *spec;
	uint8_t words[2]; /* at the entry and at the return, less header, stamp and frames */
};

static inline struct event_shape event_shape_of(const struct probe_spec *spec)
{
	uint8_t at_return = (uint8_t)(spec->arg_count + 1 + (spec->pointee_arg != NO_ARG));
	return (struct event_shape){
		spec, { spec->at_entry ? spec->arg_count : 0, spec->at_return ? at_return : 0 }
	};
}

static inline const uint64_t *ring_next_words(const struct ring_reader *ring)
{
	return (const uint64_t *)(ring->bytes + (ring->position & (ring->size_bytes - 1)));
}

/** False if @head cannot be right. */
static inline bool ring_set_end(struct ring_reader *ring, uint64_t head)
{
	ring->end = head;
	return head - ring->position <= ring->size_bytes && head % sizeof(uint64_t) == 0;
}

/** Of the next event, which must exist. Events from before there were two threads have a stamp of 0. */
static inline uint64_t ring_next_stamp(const struct ring_reader *ring)
{
	const volatile uint64_t *words = ring_next_words(ring);
	return (union recorder_event){ words[0] }.stamped ? words[1] : 0;
}

/** Takes the next event, which must exist, and returns its probe's id; or -1 if it is malformed. */
static inline int ring_take(struct ring_reader *ring, const struct event_shape *shapes, size_t shape_count,
			    struct raw_event *event)
{
	const uint64_t *words = ring_next_words(ring);
	union recorder_event header = { *(const volatile uint64_t *)words };
	if (header.probe >= shape_count)
		return -1;
	const struct event_shape *shape = &shapes[header.probe];
	size_t fixed = shape->words[header.returned];
	uint64_t size_bytes = (1U + header.fixed_words + (header.fresh + 1U) / 2) * sizeof *words;
	uint32_t depth = (uint32_t)header.kept + header.fresh;
	if (!fixed || header.fixed_words != header.stamped + fixed || size_bytes > ring->end - ring->position ||
	    header.kept > ring->depth || depth > RECORDER_STACK_CAPACITY)
		return -1;
	ring->depth = header.returned && !(header.memo & MEMO_RECALLS) ? depth : ring->depth;
	ring->position += size_bytes;
	event->spec = shape->spec;
	event->args = words + 1 + header.stamped;
	event->frames = (const uint32_t *)(event->args + fixed);
	event->is_copy = header.is_copy;
	event->memo = header.memo;
	event->kept = header.kept;
	event->fresh = header.fresh;
	event->kind = header.returned ? EVENT_RETURN : EVENT_ENTRY;
	return header.probe;
}
