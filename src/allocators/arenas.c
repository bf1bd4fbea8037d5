#include "allocators/arenas.h"

const char *const operation_names[] = { "alloc",      "dalloc",       "destroy", "commit", "decommit",
					"purge_lazy", "purge_forced", "split",   "merge",  NULL };
const char *const purpose_names[] = { "", "metadata", "growth", "exact", NULL };
const char *const cause_names[] = { "allocation", "free", "decay", "background", "explicit", "unknown", NULL };

struct arena *reading_add_arena(struct reading *reading, const char *allocator, int32_t index,
				uint32_t measured)
{
	struct arena *arena = g_new(struct arena, 1);
	*arena = (struct arena){ .allocator = allocator,
				 .index = index,
				 .extents = g_array_new(FALSE, FALSE, sizeof(struct extent)),
				 .classes = g_array_new(FALSE, TRUE, sizeof(struct size_class)) };
	for (size_t i = 0; i < ARENA_FIGURES; i++)
		arena->figures[i] = measured >> i & 1 ? 0 : FIGURE_UNKNOWN;
	g_array_set_size(arena->classes, CLASS_COUNT);
	g_ptr_array_add(reading->arenas, arena);
	return arena;
}

void arena_free(void *data)
{
	struct arena *arena = data;
	g_array_unref(arena->extents);
	g_array_unref(arena->classes);
	g_free(arena);
}

void arena_add_extent(struct arena *arena, struct remote_range range, enum extent_state state)
{
	struct extent *last = arena->extents->len
				      ? &g_array_index(arena->extents, struct extent, arena->extents->len - 1)
				      : NULL;
	if (last && last->range.end == range.start && last->state == state)
		last->range.end = range.end;
	else if (range.start < range.end)
		g_array_append_vals(arena->extents, &(struct extent){ range, state }, 1);
}

uint64_t arena_claim(struct reading *reading, struct arena *arena, struct remote_range range,
		     enum ledger_row row)
{
	uint64_t resident_bytes = tally_claim(&reading->tally, range, row);
	arena->figures[ARENA_RESIDENT] += (int64_t)resident_bytes;
	if (row == ROW_PINNED)
		arena->figures[ARENA_PINNED] += (int64_t)resident_bytes;
	return resident_bytes;
}

void reading_fall_short(struct reading *reading, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	char *note = g_strdup_vprintf(format, args);
	va_end(args);
	reading->partial = true;
	if (g_ptr_array_find_with_equal_func(reading->notes, note, g_str_equal, NULL))
		g_free(note);
	else
		g_ptr_array_add(reading->notes, note);
}

uint64_t class_size(unsigned index)
{
	return index < 16 ? 8 * (index + 1ULL) : (5ULL + index % 4) << (index / 4 + 1);
}

static bool read_target(void *target, remote_addr address, void *buffer, size_t size_bytes)
{
	return target_peek(target, address, buffer, size_bytes);
}

struct peeker peeker_of_target(const struct target *target)
{
	return (struct peeker){ read_target, (void *)target };
}

static bool read_residency(void *residency, remote_addr address, void *buffer, size_t size_bytes)
{
	return residency_read(residency, address, buffer, size_bytes);
}

struct peeker peeker_of_residency(struct residency *residency)
{
	return (struct peeker){ read_residency, residency };
}

static bool read_cached(void *residency, remote_addr address, void *buffer, size_t size_bytes)
{
	return residency_read_cached(residency, address, buffer, size_bytes);
}

struct peeker peeker_with_cache(struct residency *residency)
{
	return (struct peeker){ read_cached, residency };
}

uint64_t peek_word(const struct peeker *peeker, remote_addr address)
{
	uint64_t word = 0;
	return peeker->read(peeker->data, address, &word, sizeof word) ? word : 0;
}
