/*
 * The live blocks by address, in 16 bytes each. It is one open-addressed table until that is large; then it
 * splits, a shard at a time, so that growing never stalls for long.
 */
#pragma once

#include "arch/arch.h"
#include "target/helper.h"
#include "target/segment.h"

static constexpr uint64_t LIVE_VALUE_MASK = (1ULL << 48) - 1;

enum {
	LIVE_DIRECTORY_BITS = 10,
	LIVE_SHARD_BITS = 20,

	LIVE_HOME_SHIFT = 32 - LIVE_DIRECTORY_BITS
};

struct live_block {
	uint64_t size_bytes; /* at most LIVE_VALUE_MASK */
	uint32_t cohort;     /* never 0 for a block that exists */
};

struct live_entry {
	uint64_t address : 48;
	uint64_t size_high : 16;
	uint32_t size_low;
	uint32_t cohort;
};

struct live_shard {
	struct segment entries;
	uint32_t mask;
	uint32_t room;  /* for how many more entries */
	uint32_t depth; /* all its hashes share this many top bits */
};

struct live_table {
	struct live_shard *directory[1 << LIVE_DIRECTORY_BITS];
	unsigned shard_bits;
};

/** A shard splits when it has 2^@shard_bits entries; LIVE_SHARD_BITS is the usual value. */
void live_table_init(struct live_table *table, unsigned shard_bits);
void live_table_copy(struct live_table *copy, const struct live_table *table);
void live_table_clear(struct live_table *table);
void live_table_make_room(struct live_table *table, struct live_shard *shard);

struct live_cursor {
	size_t shard, entry;
	size_t left_out; /* at the end of the directory */
};

/** For one of @share.count parts of a table that does not change. */
struct live_cursor live_table_share(const struct live_table *table, struct work_share share);

/** The next entries, full or empty, @limit at most; NULL at the end. If the table changes meanwhile, some may
 * be missed or met twice. */
const struct live_entry *live_table_slice(const struct live_table *table, struct live_cursor *cursor,
					  size_t limit, size_t *count);

enum { LIVE_GATHERED_ENTRIES = 256 };

struct live_gathering {
	size_t count;
	const struct live_entry *entries[LIVE_GATHERED_ENTRIES];
};

/** The same, but it lists only the full ones, which may be none. False at the end. */
bool live_table_gather(const struct live_table *table, struct live_cursor *cursor, struct live_gathering *full);

static inline uint64_t live_hash(remote_addr address)
{
	// One multiplication leaves the middle bits in step for addresses that are a fixed stride apart.
	uint64_t mixed = (address & LIVE_VALUE_MASK) * 0x9e3779b97f4a7c15;
	return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
}

static inline struct live_shard *live_shard_of(const struct live_table *table, uint64_t hash)
{
	return table->directory[hash >> (64 - LIVE_DIRECTORY_BITS)];
}

static inline uint32_t live_home(const struct live_shard *shard, uint64_t hash)
{
	return (uint32_t)(hash >> LIVE_HOME_SHIFT) & shard->mask;
}

static inline void live_table_prefetch(const struct live_table *table, uint64_t hash)
{
	const struct live_shard *shard = live_shard_of(table, hash);
	// gcc 12 takes a function that only has __builtin_prefetch() for one with no effect, and drops calls to
	// it.
	const struct live_entry *home = (const struct live_entry *)shard->entries.base + live_home(shard, hash);
	arch_prefetch_for_write(home);
	arch_prefetch_for_write(home + 1);
}

/** The entry for @address, or the empty one where it belongs. */
static inline struct live_entry *live_shard_find(const struct live_shard *shard, remote_addr address,
						 uint64_t hash)
{
	struct live_entry *entries = shard->entries.base;
	uint32_t at = live_home(shard, hash);
	while (entries[at].cohort && entries[at].address != (address & LIVE_VALUE_MASK))
		at = (at + 1) & shard->mask;
	return &entries[at];
}

static inline struct live_block live_entry_block(const struct live_entry *entry)
{
	return (struct live_block){ (uint64_t)entry->size_high << 32 | entry->size_low, entry->cohort };
}

/** Its cohort is 0 if there is none. */
static inline struct live_block live_table_get(const struct live_table *table, remote_addr address)
{
	return live_entry_block(
		live_shard_find(live_shard_of(table, live_hash(address)), address, live_hash(address)));
}

/** Returns the block that was there, whose cohort is 0 if there was none. */
static inline struct live_block live_table_put_hashed(struct live_table *table, remote_addr address,
						      uint64_t hash, struct live_block block)
{
	struct live_shard *shard = live_shard_of(table, hash);
	struct live_entry *entry = live_shard_find(shard, address, hash);
	struct live_block before = live_entry_block(entry);
	*entry = (struct live_entry){ address & LIVE_VALUE_MASK, (uint16_t)(block.size_bytes >> 32),
				      (uint32_t)block.size_bytes, block.cohort };
	if (G_LIKELY(!before.cohort) && G_UNLIKELY(--shard->room == 0))
		live_table_make_room(table, shard);
	return before;
}

/** Removes and returns the block at @address, whose cohort is 0 if there is none. */
static inline struct live_block live_table_take_hashed(struct live_table *table, remote_addr address,
						       uint64_t hash)
{
	struct live_shard *shard = live_shard_of(table, hash);
	struct live_entry *entries = shard->entries.base;
	struct live_entry *entry = live_shard_find(shard, address, hash);
	struct live_block block = live_entry_block(entry);
	if (!block.cohort)
		return block;
	// Later entries of the run move back into the hole, so that no tombstone is needed.
	uint32_t mask = shard->mask, hole = (uint32_t)(entry - entries);
	for (uint32_t at = (hole + 1) & mask; entries[at].cohort; at = (at + 1) & mask) {
		if (((at - live_home(shard, live_hash(entries[at].address))) & mask) >= ((at - hole) & mask)) {
			entries[hole] = entries[at];
			hole = at;
		}
	}
	entries[hole] = (struct live_entry){};
	shard->room++;
	return block;
}

static inline struct live_block live_table_put(struct live_table *table, remote_addr address,
					       struct live_block block)
{
	return live_table_put_hashed(table, address, live_hash(address), block);
}

static inline struct live_block live_table_take(struct live_table *table, remote_addr address)
{
	return live_table_take_hashed(table, address, live_hash(address));
}
