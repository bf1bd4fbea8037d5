/* Which pages of a process the kernel holds. To ask changes nothing; to read any other page would. */
#pragma once

#include "arch/arch.h"

enum page_state { PAGES_ANONYMOUS, PAGES_FILE, PAGES_SWAPPED };

struct page_run {
	struct remote_range range;
	/* For the list's user. */
	union {
		uint64_t first_page;
		uint64_t source;
	};
	uint8_t state;
};

/**
 * Appends the `struct page_run`s of @range. The sizes are what smaps gives for it, or UINT64_MAX and 0; before
 * Linux 6.7, nothing else tells the shared zero page from one that a fork has shared.
 */
void pages_list(int pagemap_fd, struct remote_range range, uint64_t resident_bytes, uint64_t swapped_bytes,
		GArray *runs);
/** Whether the page at @address is mapped in. */
bool pages_have(int pagemap_fd, remote_addr address);
