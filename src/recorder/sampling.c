/* The slow side of sampling. The stubs do the rest: they count bytes down, and look in the filter. */
#include "recorder/recorder.h"

static int64_t draw_interval(struct recorder_sampling *sampling)
{
	uint64_t mixed = atomic_fetch_add(&sampling->random, ARCH_MULTIPLIER);
	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
	return (int64_t)sampling->intervals[(mixed >> 32) % SAMPLE_INTERVALS];
}

bool sampling_decide(struct recorder_sampling *sampling, const struct arch_call_frame *frame,
		     uint64_t size_bytes)
{
	_Atomic int64_t *countdown = &sampling->countdowns[arch_countdown_index(frame)].bytes;
	int64_t spent = (int64_t)arch_sampled_bytes(size_bytes);
	int64_t left = peek(*countdown) == -spent ? draw_interval(sampling) - spent : 0;
	publish(*countdown, left > 0 ? left : draw_interval(sampling));
	return left <= 0;
}

/** Puts @after in place of @before in the bucket of @block. */
static bool exchange(struct recorder_sampling *sampling, remote_addr block, uint64_t before, uint64_t after)
{
	_Atomic uint64_t *bucket = sampling->blocks[arch_filter_index(block) % SAMPLE_BUCKETS];
	for (size_t way = 0; way < SAMPLE_WAYS; way++) {
		uint64_t expected = before;
		if (peek(bucket[way]) == before &&
		    atomic_compare_exchange_strong(&bucket[way], &expected, after))
			return true;
	}
	return false;
}

void sampling_remember(struct recorder_sampling *sampling, remote_addr block)
{
	if (exchange(sampling, block, 0, block))
		sampling->filter[arch_filter_index(block)]++;
	else
		sampling->filter[arch_filter_index(block)] |= FILTER_OVERFLOWED;
}

bool sampling_forget(struct recorder_sampling *sampling, remote_addr block)
{
	_Atomic uint8_t *count = &sampling->filter[arch_filter_index(block)];
	if (!exchange(sampling, block, block, 0))
		return peek(*count) & FILTER_OVERFLOWED;
	(*count)--;
	return true;
}
