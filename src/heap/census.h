/* One reading of a process's arenas and pages, and the ledger that comes of it. */
#pragma once

#include "allocators/lookout.h"
#include "heap/extents.h"

enum { ARENA_MAP_CELLS = 256 };

struct census_mapping {
	struct remote_range range;
	char *name; /* NULL for anonymous memory */
	uint64_t rows[LEDGER_ROWS];
	uint64_t resident_bytes, swapped_bytes;
	char permissions[5];
};

struct census {
	/* What it starts from. */
	struct residency *residency; /* NULL once it is closed */
	GArray *tenants;
	GArray *own;              /* struct remote_range: memspy's mappings */
	GArray *unread;           /* the same of allocators that have no reader, as far as they are known */
	GArray *seen;             /* the same of those that have one, with neighbours joined */
	bool knows_all_blocks;    /* memspy has seen each block made, and each mapping of an allocator */
	bool counts_older_blocks; /* there are blocks from before the attach, and memspy knows all others */
	uint64_t taken_ms;
	/* What census_take() finds. */
	bool succeeded;
	bool is_exact;   /* neither the process nor the kernel changed its pages meanwhile */
	bool has_reader; /* for some allocator */
	const char *unread_allocator;
	const struct tenant *main_tenant; /* the first that has been read */
	bool has_background_thread;
	struct reading reading;
	GArray *stacks; /* struct thread_stack */
	struct area kernel;
	int64_t took_us;
	/* What heap_assess() adds. */
	bool is_assessed;
	struct size_class tracked[CLASS_COUNT];
	/* What census_close() sums up. */
	uint64_t rows[LEDGER_ROWS];
	GArray *mappings;     /* the most resident first */
	GPtrArray *page_maps; /* a string for each arena */
};

struct thread_stack {
	struct remote_range range;
	remote_addr control_block; /* 0 if it has none */
};

/** For the tracing thread. @probes and @extents may be NULL. */
struct census *census_new(const struct target *target, const struct lookout *lookout,
			  const struct probes *probes, const struct extents *extents, int64_t room_bytes);
/** The slow part, for any thread. It neither stops nor changes the process. */
void census_take(struct census *census);
/** Has a census_take() on another thread fail soon. */
void census_abandon(struct census *census);
/** Sums up, and frees what is kept for each page. */
void census_close(struct census *census);
void census_free(struct census *census);

/** The size of the block that the process's main allocator gives for a request. */
uint64_t census_block_bytes(const struct census *census, uint64_t size_bytes);
