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

/** Tells all the drafters of @heap which sites have changed. */
void drafters_note_changes(struct heap *heap, struct drafter *const *drafters, size_t count);
/** After heap_reclaim(), which has given @kept. Its last draft must be from just before that. */
void drafter_note_reclaim(struct drafter *drafter, const GArray *kept);
/** What has changed in @heap since the last draft, as far as it has been told. It costs no more than that. */
struct draft *drafter_take(struct drafter *drafter, struct heap *heap, const json_t *facts);
/** A draft that stands alone and has only the sites whose @ids are given, in that order. */
struct draft *draft_excerpt(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			    const GArray *ids);
/** The same with one site, which has nothing but the stack @node. */
struct draft *draft_of_stack(const struct catalog *catalog, const struct heap *heap, const json_t *facts,
			     uint32_t node);
void draft_free(struct draft *draft);

/** The totals of each heap, by its name. */
json_t *draft_heap_facts(const struct heap *heap);
