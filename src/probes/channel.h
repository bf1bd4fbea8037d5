/* memspy's side of the memory that it shares with the recorder. */
#pragma once

#include "probes/changes.h"
#include "probes/event.h"

struct channel;

/** A slot as memspy sees it. Its size is kept here, where the target cannot change it. */
struct channel_slot {
	struct recorder_slot *slot;
	uint64_t ring_bytes;
};

/** Maps the recorder and its memory into the stopped target. Whatever it has done is in @changes, also on
 * failure. */
struct channel *channel_open(struct target *target, struct injection *injection, struct changes *changes,
			     GError **error);
void channel_free(struct channel *channel);

struct recorder_shared *channel_shared(const struct channel *channel);
struct remote_range channel_code(const struct channel *channel);
/** Fills in the addresses of the recorder's entry points and, if it is @sampled, tables. */
void channel_aim_stub(const struct channel *channel, bool sampled, struct arch_stub *stub);
void channel_start_sampling(struct channel *channel, uint64_t mean_bytes, uint64_t seed);
/** How the recorder stamps events once there are several threads. */
enum recorder_stamps channel_stamps(const struct channel *channel);

uint32_t channel_slot_count(const struct channel *channel);
struct channel_slot channel_slot(const struct channel *channel, uint32_t index);
/** Doubles the number of slots. */
bool channel_grow(struct channel *channel, struct target *target, struct injection *injection,
		  struct changes *changes, GError **error);
/** Tells the thread of @slot that something it may wait for has happened. */
void channel_signal(struct recorder_slot *slot);

void channel_beat(struct channel *channel);
/** From now on the recorder only passes calls on. */
void channel_switch_off(struct channel *channel);

void channel_set_rule(struct channel *channel, remote_addr pc, union recorder_rule rule);
/** Lets the recorder read @stack, a part of some coroutine's or signal handler's stack. */
void channel_allow_stack(struct channel *channel, struct remote_range stack);
/** Takes back any such leave that reaches into @range. */
void channel_forget_stacks(struct channel *channel, struct remote_range range);
