/* The named, unchanging view of a process's heaps at one time. Reports read nothing else. */
#pragma once

#include "heap/heap.h"

#include <jansson.h>

/** Text is as the target had it: it may hold anything but NUL. */
struct snapshot_frame {
	const char *function; /* each NULL if not known */
	const char *file;
	const char *module;
	uint64_t offset;
	uint32_t line;
	bool inlined;
};

struct snapshot_location {
	uint32_t first_frame;
	uint32_t frame_count; /* 0 for a stand-in or a marker */
};

struct snapshot_node {
	uint32_t parent;
	uint32_t location;
	uint16_t depth;
	uint8_t ending;
};

struct snapshot_site {
	uint32_t node;
	uint32_t histogram; /* 0 if all its blocks are in the class of the largest */
	uint32_t changed_in;
	uint8_t heap;
	uint64_t counters[SITE_COUNTERS];
	uint64_t first_live_bytes; /* in the recording's first snapshot, unless this is that one */
};

enum sample_field {
	SAMPLE_MS,
	SAMPLE_LIVE_BYTES,
	SAMPLE_PEAK_BYTES,
	SAMPLE_RSS_BYTES,
	SAMPLE_MEMSPY_BYTES,
	/* These count from the start. */
	SAMPLE_CALLS,
	SAMPLE_PURGED_BYTES,
	SAMPLE_REFAULTED_BYTES,
	SAMPLE_FIELDS
};

struct sample {
	uint64_t fields[SAMPLE_FIELDS];
};

struct snapshot {
	size_t index, count;
	bool cut_short; /* the recording ends in a part of a snapshot */
	json_t *facts;  /* all that is not in a table, as the JSON report has it */
	GArray *frames;
	GArray *locations; /* by id */
	GArray *nodes;     /* the first is the root */
	GArray *sites;
	GArray *histograms; /* uint64_t[SIZE_CLASSES] */
	GArray *threads;    /* struct thread_view */
	GArray *timeline;
	GArray *events;          /* struct extent_event: at least the latest EXTENT_LOG_SIZE */
	uint64_t dropped_events; /* how many came before those */
	json_t *arena_history;   /* for some earlier snapshots and this one: "elapsed_ms" and the arenas' main
				    figures */
	const char *heap_names[HEAP_KINDS]; /* NULL past the last */
	unsigned reclaims;                  /* rises when sites and nodes get new numbers */
	struct snapshot *older;             /* set in a difference, which owns it */
	GPtrArray *lenders;                 /* the snapshots that it has absorbed, whose strings it uses */
	GStringChunk *strings;
	uint64_t peak_bytes[HEAP_KINDS];
	uint32_t peaked_in[HEAP_KINDS];
	size_t applied;
};

struct snapshot *snapshot_new(void);
void snapshot_free(struct snapshot *snapshot);
typedef struct snapshot snapshot;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(snapshot, snapshot_free)

/** Applies the next snapshot's changes. After a failure, @snapshot is good only for freeing. */
bool snapshot_apply(struct snapshot *snapshot, const uint8_t *payload, size_t size_bytes, GError **error);
/** Call after snapshot_apply(), before the sites are looked at. */
void snapshot_settle(struct snapshot *snapshot);

#define SNAPSHOT_ROW(snapshot, table, type, index) (&g_array_index((snapshot)->table, struct type, index))

/** 0 if there is no sample yet. */
static inline uint64_t snapshot_last_sample(const struct snapshot *snap, enum sample_field field)
{
	return snap->timeline->len
		       ? SNAPSHOT_ROW(snap, timeline, sample, snap->timeline->len - 1)->fields[field]
		       : 0;
}

/** Puts into @frames, as uint32_t, the indexes of the frames of the stack @node, innermost first. */
void snapshot_stack(const struct snapshot *snapshot, uint32_t node, GArray *frames);
void snapshot_class_calls(const struct snapshot *snapshot, const struct snapshot_site *site,
			  uint64_t calls[SIZE_CLASSES]);
/** What the facts say of @site alone, or NULL. */
json_t *snapshot_site_facts(const struct snapshot *snapshot, const char *table,
			    const struct snapshot_site *site);

/** The value at @path, such as "process.pid", in @facts; NULL if there is none. */
json_t *facts_get(const json_t *facts, const char *path);
/** The totals of the heap called @name, which may have dots in it; NULL if there is none. */
json_t *facts_heap(const json_t *facts, const char *name);
/** NULL if there is none. */
const char *facts_text(const json_t *facts, const char *path);
/** 0 if there is none. */
uint64_t facts_number(const json_t *facts, const char *path);
/** A JSON string of any bytes, and a JSON number of any size, as near as JSON can come. NULL gives null. */
json_t *json_text(const char *text);
json_t *json_count(uint64_t value);
