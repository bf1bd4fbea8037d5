/* A shared mapping can hold data in pages that its process has not mapped in, as after a fork. */
#pragma once

#include "target/residency.h"

/**
 * Lets residency_touched_from() give those pages of writable mappings too, up to a limit, and returns how many
 * bytes that leaves out which may hold data. Only a program that @is_ending waits for a disk, or gains pages.
 */
uint64_t shared_pages_add(struct residency *residency, bool is_ending);
