#include "heap/extents.h"

/** Past this, purges are forgotten, and the estimate of refaults is too low. */
enum { MAX_PURGED_RANGES = 1 << 16 };

void extents_init(struct extents *extents)
{
	*extents = (struct extents){ .arenas = g_ptr_array_new_with_free_func(g_free),
				     .mapped = range_set_new(),
				     .purged = range_set_new(),
				     .log = g_new0(struct extent_event, EXTENT_LOG_SIZE) };
}

void extents_clear(struct extents *extents)
{
	g_ptr_array_unref(extents->arenas);
	g_tree_unref(extents->mapped);
	g_tree_unref(extents->purged);
	g_free(extents->log);
}

void extents_end_program(struct extents *extents)
{
	g_tree_remove_all(extents->mapped);
	g_tree_remove_all(extents->purged);
	g_ptr_array_set_size(extents->arenas, 0);
}

struct arena_history *extents_history(const struct extents *extents, const char *allocator, int32_t index)
{
	for (guint i = 0; i < extents->arenas->len; i++) {
		struct arena_history *arena = extents->arenas->pdata[i];
		if (arena->index == index && arena->allocator == allocator)
			return arena;
	}
	return NULL;
}

static struct arena_history *history_for(struct extents *extents, const char *allocator, int32_t index)
{
	struct arena_history *arena = extents_history(extents, allocator, index);
	if (!arena) {
		arena = g_memdup2(&(struct arena_history){ .allocator = allocator, .index = index },
				  sizeof *arena);
		g_ptr_array_add(extents->arenas, arena);
	}
	return arena;
}

void extents_inherit(struct extents *extents, const struct owned_range *mapped)
{
	const struct arena_history *parents = mapped->owner;
	range_set_put(extents->mapped,
		      (struct owned_range){ mapped->range,
					    history_for(extents, parents->allocator, parents->index),
					    mapped->since_ms });
}

static void count_refault(struct extents *extents, struct arena_history *arena, uint64_t size_bytes)
{
	// What another arena had purged may have been mapped anew for this one.
	size_bytes = MIN(size_bytes, arena->purged_bytes - arena->refaulted_bytes);
	arena->refaulted_bytes += size_bytes;
	extents->refaulted_bytes += size_bytes;
}

static void note_release(struct extents *extents, struct arena_history *arena, const struct extent_event *event,
			 struct remote_range range)
{
	if (event->operation <= EXTENT_DESTROY)
		range_set_remove(extents->mapped, range);
	if (event->operation == EXTENT_PURGE_LAZY || event->keeps_pages)
		return;
	uint64_t again_bytes = range_set_remove(extents->purged, range);
	// malloc_trim() purges every free chunk each time, touched or not.
	if (event->resident_bytes >= 0)
		count_refault(extents, arena, MIN(again_bytes, (uint64_t)event->resident_bytes));
	else if (event->cause != CAUSE_EXPLICIT)
		arena->suspected_bytes += again_bytes;
	arena->explicitly_purged_bytes += event->cause == CAUSE_EXPLICIT ? event->size_bytes : 0;
	arena->purged_bytes += event->size_bytes;
	extents->purged_bytes += event->size_bytes;
	if (g_tree_nnodes(extents->purged) >= MAX_PURGED_RANGES)
		g_tree_remove_all(extents->purged);
	range_set_put(extents->purged, (struct owned_range){ range, arena, event->ms });
}

void extents_add(void *data, const struct extent_event *event)
{
	struct extents *extents = data;
	*extents_event(extents, extents->event_count++) = *event;
	struct arena_history *arena = history_for(extents, event->allocator, event->arena);
	struct operation_count *count = &arena->operations[event->operation];
	// The index of a destroyed arena is used again, and its counts go on.
	if (event->purpose == PURPOSE_METADATA && event->ok && (!count->ok || arena->is_destroyed))
		arena->first_metadata = event->address;
	arena->is_destroyed &= event->operation != EXTENT_ALLOC;
	arena->is_destroyed |= operation_releases(event->operation) &&
			       event->address == arena->first_metadata && arena->first_metadata &&
			       event->cause == CAUSE_EXPLICIT;
	count->calls++;
	struct remote_range range = { event->address, event->address + event->size_bytes };
	if (!event->ok)
		return;
	count->ok++;
	count->bytes += event->size_bytes;
	if (event->operation == EXTENT_ALLOC) {
		range_set_put(extents->mapped, (struct owned_range){ range, arena, event->ms });
		arena->uncommitted_growths +=
			event->purpose == PURPOSE_GROWTH && event->flags && !(event->flags & FLAG_COMMIT_OUT);
		arena->misaligned_allocs += event->alignment && event->address % event->alignment;
	} else if (operation_releases(event->operation)) {
		note_release(extents, arena, event, range);
	}
}

void extents_note_faults(struct extents *extents, uint64_t faults)
{
	uint64_t faulted_bytes = (faults - MIN(faults, extents->faults)) * ARCH_PAGE_BYTES;
	extents->faults = faults;
	for (guint i = 0; i < extents->arenas->len; i++) {
		struct arena_history *arena = extents->arenas->pdata[i];
		uint64_t confirmed_bytes = MIN(arena->suspected_bytes, faulted_bytes);
		count_refault(extents, arena, confirmed_bytes);
		faulted_bytes -= confirmed_bytes;
		arena->suspected_bytes = 0;
	}
}

void extents_note_residency(struct extents *extents, const struct residency *residency, uint64_t taken_ms)
{
	g_autoptr(GArray) purged = range_set_list(extents->purged);
	for (guint i = 0; i < purged->len; i++) {
		const struct owned_range *was = &g_array_index(purged, struct owned_range, i);
		for (const struct page_run *run = residency_run_from(residency, was->range.start);
		     was->since_ms <= taken_ms && run < residency_end(residency) &&
		     run->range.start < was->range.end;
		     run++) {
			struct remote_range back = { MAX(run->range.start, was->range.start),
						     MIN(run->range.end, was->range.end) };
			count_refault(extents, was->owner, range_set_remove(extents->purged, back));
		}
	}
}
