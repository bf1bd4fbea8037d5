#pragma once

#include <stddef.h>
#include <stdint.h>

/** An address in the target. It is never a pointer in memspy. */
typedef uint64_t remote_addr;

struct remote_range {
	remote_addr start;
	remote_addr end;
};

static inline bool range_contains(struct remote_range range, remote_addr address)
{
	return address >= range.start && address < range.end;
}

static inline bool range_overlaps(struct remote_range a, struct remote_range b)
{
	return a.start < b.end && b.start < a.end;
}

/** @unit is a power of two. */
static inline uint64_t align_down(uint64_t value, uint64_t unit)
{
	return value & ~(unit - 1);
}

static inline uint64_t align_up(uint64_t value, uint64_t unit)
{
	return align_down(value + unit - 1, unit);
}
