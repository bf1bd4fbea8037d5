/* Finds the blocks of the malloc heap that nothing points to. */
#pragma once

#include "heap/census.h"
#include "heap/heap.h"

enum { MAX_PATH_STEPS = 4, MAX_PATHS = 200 };

/** What a thread holds outside memory. */
struct thread_roots {
	uint32_t tid;
	remote_addr sp; /* nothing below this on its stack is in use; 0 if the thread has gone unseen */
	remote_addr thread_pointer;
	GArray *words; /* its registers */
};

enum root_kind { ROOT_MEMORY, ROOT_STACK, ROOT_REGISTER };

/** How one block of a site is reached. */
struct leak_path {
	uint32_t site;
	uint8_t root_kind;
	remote_addr root; /* the word's address, or else the thread's id */
	uint32_t step_count;
	uint32_t steps[MAX_PATH_STEPS]; /* the sites of the blocks on the way, from the root; 0 for older blocks
					 */
};

struct leak_verdict {
	uint64_t lost_blocks, lost_bytes, indirect_blocks, indirect_bytes, suppressed_blocks, suppressed_bytes,
		scanned_bytes;
	uint64_t unread_bytes; /* of shared memory, which may hold pointers */
	GArray *paths;         /* NULL if there is no verdict */
	const char *failure;   /* why, unless it was not wanted */
};

enum scan_moment { SCAN_RUNNING, SCAN_BEFORE_EXEC, SCAN_ENDING };

struct leak_scan;

/** Borrows @census, which is yet to be taken. The scan fails rather than exceed its room. */
struct leak_scan *leak_scan_new(struct census *census, enum scan_moment moment);
/** Takes the census, and reads the stopped process. @threads holds `struct thread_roots`. */
bool leak_scan_read(struct leak_scan *scan, struct heap *heap, const GArray *threads, GError **error);

/** Either function may be NULL. */
struct leak_client {
	/** What the unreachable blocks of such a stack point to is not lost either. */
	bool (*is_suppressed)(void *data, uint32_t node);
	/** Is called often, and may apply events to the heap. Returns whether the verdict is still wanted. */
	bool (*keep_up)(void *data);
	void *data;
};

/** Gives each site its lost blocks. The process may be running again, but no site may have been reclaimed.
 * A verdict that is not wanted has no paths, and changes no site. */
struct leak_verdict leak_scan_judge(struct leak_scan *scan, struct heap *heap,
				    const struct leak_client *client);
void leak_scan_free(struct leak_scan *scan);
