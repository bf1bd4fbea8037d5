/*
 * glibc's fast bins, when they are too long for a read at a time. They can have millions of chunks, in any
 * order. So whatever looks like a link is collected from memory in bulk, and is followed afterwards, with no
 * process.
 */
#pragma once

#include "target/bulk.h"
#include "target/residency.h"

typedef struct glibc_bins glibc_bins;

/** Borrows both. */
struct glibc_bins *glibc_bins_new(const struct residency *residency, memory_room *room);
void glibc_bins_free(struct glibc_bins *bins);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(glibc_bins, glibc_bins_free)

/** Adds the bin that starts at the chunk @first. Links are plain before glibc 2.32. */
void glibc_bins_add(struct glibc_bins *bins, remote_addr first, uint64_t size_bytes, bool are_plain);
bool glibc_bins_are_empty(const struct glibc_bins *bins);

/** Collects from a copy of some whole pages. Each thread that does so has a @share of its own. */
void glibc_bins_collect(void *bins, unsigned share, struct remote_range pages, const uint64_t *words);
/** Reads @range for that, on several threads. */
void glibc_bins_read(struct glibc_bins *bins, struct remote_range range);

/** Works for about a millisecond. Call it, once all is collected, until it is false. */
bool glibc_bins_follow(struct glibc_bins *bins);
/** False if a bin led to no chunk, in a circle, or to what there was no room for. */
bool glibc_bins_are_whole(const struct glibc_bins *bins);
/** Visits in order the chunks in the bins whose blocks start in @range. */
void glibc_bins_visit(const struct glibc_bins *bins, struct remote_range range,
		      void (*visit)(void *data, remote_addr chunk), void *data);
