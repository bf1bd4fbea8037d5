/* Address ranges that do not overlap, each with an owner. */
#pragma once

#include "arch/address.h"

#include <glib.h>

struct owned_range {
	struct remote_range range;
	void *owner;
	uint64_t since_ms;
};

/** A tree whose keys are `struct owned_range`s. */
GTree *range_set_new(void);
/** Replaces what it overlaps. */
void range_set_put(GTree *set, struct owned_range added);
/** Returns how many bytes were in the set. */
uint64_t range_set_remove(GTree *set, struct remote_range range);
const struct owned_range *range_set_find(GTree *set, remote_addr address);
/** A copy of the `struct owned_range`s, by address. */
GArray *range_set_list(GTree *set);
