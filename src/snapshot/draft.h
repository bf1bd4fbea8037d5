/* A snapshot as the tracing thread hands it over: encoded, and complete but for the names. */
#pragma once

#include "snapshot/snapshot.h"

struct numbered_location {
	uint32_t id;
	struct location location;
};

struct draft {
	GArray *locations; /* struct numbered_location: those that no earlier draft has had */
	GString *sections;
};

/** Remembers what earlier drafts of one recording have held. */
struct drafter;

struct drafter *drafter_new(const struct catalog *catalog);
void drafter_free(struct drafter *drafter);
void drafter_add_sample(struct drafter *drafter, const struct sample *sample);

/** What has changed in @heap since the last draft. It costs no more than that. */
struct draft *drafter_take(struct drafter *drafter, struct heap *heap, const json_t *facts);
/** A draft that stands alone and has only the @count sites of the malloc heap that are highest in @counter. */
struct draft *draft_excerpt(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			    enum site_counter counter, size_t count);
void draft_free(struct draft *draft);

/** The totals of each heap, by its name. */
json_t *draft_heap_facts(const struct heap *heap);
