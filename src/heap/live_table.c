#include "heap/live_table.h"

enum { FIRST_BITS = 10, DIRECTORY_SIZE = 1 << LIVE_DIRECTORY_BITS };

/**
 * A small table is kept sparse, for speed; a large one dense, for memory. Shards fill at one pace, so each has
 * a limit of its own, by its place @first in the directory: otherwise all would split at once.
 */
static struct live_shard *shard_new(const struct live_table *table, size_t first, size_t size, uint32_t depth)
{
	struct live_shard *shard = g_new0(struct live_shard, 1);
	segment_grow(&shard->entries, size * sizeof(struct live_entry));
	shard->mask = (uint32_t)(size - 1);
	shard->room = (uint32_t)(size >> table->shard_bits ? size * 17 / 20 - size * first / DIRECTORY_SIZE / 4
							   : size / 4);
	shard->depth = depth;
	return shard;
}

static void shard_free(struct live_shard *shard)
{
	segment_free(&shard->entries);
	g_free(shard);
}

static size_t span_of(const struct live_shard *shard)
{
	return DIRECTORY_SIZE >> shard->depth;
}

static void install(struct live_table *table, size_t first, struct live_shard *shard)
{
	for (size_t i = 0; i < span_of(shard); i++)
		table->directory[first + i] = shard;
}

void live_table_init(struct live_table *table, unsigned shard_bits)
{
	table->shard_bits = shard_bits;
	install(table, 0, shard_new(table, 0, 1ULL << MIN(FIRST_BITS, shard_bits), 0));
}

void live_table_copy(struct live_table *copy, const struct live_table *table)
{
	copy->shard_bits = table->shard_bits;
	for (size_t first = 0; first < DIRECTORY_SIZE; first += span_of(table->directory[first])) {
		struct live_shard *shard = g_memdup2(table->directory[first], sizeof *shard);
		shard->entries =
			segment_copy(&shard->entries, (shard->mask + 1ULL) * sizeof(struct live_entry));
		install(copy, first, shard);
	}
}

void live_table_clear(struct live_table *table)
{
	for (size_t first = 0; first < DIRECTORY_SIZE;) {
		struct live_shard *shard = table->directory[first];
		first += span_of(shard);
		shard_free(shard);
	}
}

void live_table_make_room(struct live_table *table, struct live_shard *full)
{
	size_t first = 0, size = full->mask + 1ULL;
	while (table->directory[first] != full)
		first++;
	if (size >> table->shard_bits && full->depth < LIVE_DIRECTORY_BITS) {
		install(table, first, shard_new(table, first, size, full->depth + 1));
		size_t second = first + span_of(full) / 2;
		install(table, second, shard_new(table, second, size, full->depth + 1));
	} else {
		install(table, first, shard_new(table, first, 2 * size, full->depth));
	}
	const struct live_entry *entries = full->entries.base;
	for (size_t i = 0; i < size; i++)
		if (entries[i].cohort)
			live_table_put(table, entries[i].address, live_entry_block(&entries[i]));
	shard_free(full);
}

struct live_cursor live_table_share(const struct live_table *table, struct work_share share)
{
	size_t first = share_edge(share, DIRECTORY_SIZE, 0);
	return (struct live_cursor){ align_up(first, span_of(table->directory[first])), 0,
				     DIRECTORY_SIZE - share_edge(share, DIRECTORY_SIZE, 1) };
}

const struct live_entry *live_table_slice(const struct live_table *table, struct live_cursor *cursor,
					  size_t limit, size_t *count)
{
	*count = 0;
	if (cursor->shard < DIRECTORY_SIZE && cursor->entry > table->directory[cursor->shard]->mask)
		*cursor = (struct live_cursor){ cursor->shard + span_of(table->directory[cursor->shard]), 0,
						cursor->left_out };
	if (cursor->shard >= DIRECTORY_SIZE - cursor->left_out)
		return NULL;
	const struct live_shard *shard = table->directory[cursor->shard];
	*count = MIN(limit, shard->mask + 1ULL - cursor->entry);
	cursor->entry += *count;
	return (const struct live_entry *)shard->entries.base + cursor->entry - *count;
}

bool live_table_gather(const struct live_table *table, struct live_cursor *cursor, struct live_gathering *full)
{
	size_t count = 0, found = 0;
	const struct live_entry *entries = live_table_slice(table, cursor, LIVE_GATHERED_ENTRIES, &count);
	// Whether an entry is full cannot be predicted, so that takes no branch.
	for (size_t i = 0; i < count; i++) {
		__builtin_prefetch((const char *)&entries[i] +
				   sizeof(struct live_entry[LIVE_GATHERED_ENTRIES]));
		full->entries[found] = &entries[i];
		found += entries[i].cohort != 0;
	}
	full->count = found;
	return entries;
}
