/* The insides of a lookout, for its files alone. */
#pragma once

#include "allocators/lookout.h"

/** What was seen while a thread waited, for the return that follows. */
struct note {
	bool is_set;
	remote_addr address;
	int32_t arena;
	uint8_t operation, flags;
	int64_t resident_bytes;
	bool keeps_pages;
};

struct thread_notes {
	struct note call, hook;
	struct extent_event last;           /* with no allocator if there is none */
	struct remote_range reserved, kept; /* glibc maps more than a heap, to align it, and unmaps the rest */
	char name[THREAD_NAME_BYTES];
};

struct lookout {
	const struct target *target;
	const struct catalog *catalog;
	struct peeker peeker;
	extent_listener *listener;
	void *data;
	GArray *tenants;
	GHashTable *threads;                   /* tid to struct thread_notes */
	GArray *unplaced;                      /* struct extent_event: those whose arena is not known yet */
	GHashTable *hooks;                     /* function to the mask of the slots that it fills */
	GHashTable *hook_probes;               /* its probe_spec to the function */
	GHashTable *zeroing;                   /* return address to whether it falls back on zeroing */
	GHashTable *glibc_heaps;               /* address to 1 + arena */
	int64_t decay_ms[JEMALLOC_MAX_ARENAS]; /* as last read */
	unsigned failed_discoveries;
	bool has_refreshed, was_late, releases_mappings, lost_background_thread;
};

#define TENANT(lookout, index) (&g_array_index((lookout)->tenants, struct tenant, index))

struct thread_notes *lookout_notes(struct lookout *lookout, uint32_t tid);
/** NULL if there is none. */
struct tenant *lookout_jemalloc_in(const struct lookout *lookout, const struct module *module);
/** Fills in the cause and tells the listener. */
void lookout_tell(struct lookout *lookout, struct extent_event *event, const struct call_context *context);
void lookout_explain(struct lookout *lookout, struct extent_event *event, const struct call_context *context);

/* hooks.c */
void hooks_probe_table(struct lookout *lookout, struct probes *probes, const struct tenant *tenant,
		       remote_addr table);
void hooks_look(struct lookout *lookout, const struct waiting_call *call);
void hooks_interpret(struct lookout *lookout, const struct raw_event *event, const struct call_context *context,
		     struct extent_event base);

/* system_calls.c */
void system_calls_look(struct lookout *lookout, struct probes *probes, const struct waiting_call *call,
		       uint64_t now_ms);
bool system_calls_interpret(struct lookout *lookout, const struct raw_event *event,
			    const struct call_context *context, struct extent_event base);
