/*
 * Merges the threads' rings into one stream. It reads the clock, takes from every ring what is stamped before
 * that, and never waits for a slow thread: whatever caused an event was published before that was stamped.
 */
#pragma once

#include "probes/channel.h"
#include "probes/unwind.h"

struct stream;

/** @probes holds `struct probe`s by id, and may grow. */
struct stream *stream_new(struct channel *channel, struct target *target, struct unwinder *unwinder,
			  GArray *probes);
void stream_free(struct stream *stream);

/** As probes_read(). */
size_t stream_read(struct stream *stream, bool final, struct raw_event *events);
/** Frees the slots of a thread that has ended, once they have been read. */
void stream_retire(struct stream *stream, pid_t tid, remote_addr thread_pointer);
/** Whether some slot will be free after the next reads. */
bool stream_has_retired_slots(const struct stream *stream);
uint64_t stream_rounds(const struct stream *stream);
uint64_t stream_lost_events(const struct stream *stream);
