/* Lays the live blocks over a census, to find what each site has resident and what it pins. */
#pragma once

#include "heap/census.h"
#include "heap/heap.h"

enum { DETAILED_SITES = 10, DETAILED_BLOCKS = 12, DETAILED_THREADS = 6 };

/** The largest live blocks of a site, and the threads that hold most there. */
struct site_detail {
	uint32_t site;
	uint32_t block_count, thread_count;
	struct detailed_block {
		remote_addr address;
		uint64_t size_bytes, born_ms;
		uint32_t tid;
	} blocks[DETAILED_BLOCKS];
	struct detailed_thread {
		uint64_t blocks, size_bytes;
		uint32_t tid;
	} threads[DETAILED_THREADS];
};

struct assessor;

/** Borrows both. The largest sites get details, and so does @focus unless that is 0. */
struct assessor *assessor_new(struct heap *heap, struct census *census, uint32_t focus);
/**
 * Goes through some more blocks, and is true when all are done and the sites have their figures. The heap may
 * change between calls; those figures are then as approximate as the census.
 */
bool assessor_step(struct assessor *assessor);
/** The `struct site_detail`s, once it is done. */
GArray *assessor_details(const struct assessor *assessor);
void assessor_free(struct assessor *assessor);
