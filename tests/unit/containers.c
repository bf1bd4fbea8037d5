/* The hand-written containers, against GLib's. */
#include "heap/live_table.h"
#include "heap/piles.h"
#include "heap/range_set.h"
#include "heap/scanner.h"
#include "heap/stack_tree.h"
#include "support/support.h"

static void assert_holds(struct live_table *table, GHashTable *expected)
{
	GHashTableIter iter;
	g_hash_table_iter_init(&iter, expected);
	for (void *address, *size; g_hash_table_iter_next(&iter, &address, &size);) {
		assert_int_equal(live_table_take(table, GPOINTER_TO_SIZE(address)).size_bytes,
				 GPOINTER_TO_SIZE(size));
		assert_int_equal(live_table_take(table, GPOINTER_TO_SIZE(address)).cohort, 0);
	}
}

TEST(the_live_table_is_a_map_through_growing_and_splitting)
{
	for (guint32 seed = 0; seed < 6; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		g_autoptr(GHashTable) expected = g_hash_table_new(NULL, NULL);
		struct live_table table, copy;
		live_table_init(&table, 4 + 2 * seed);
		for (int step = 0; step < 60000; step++) {
			remote_addr address = 0x7f0000000000 +
					      ((uint64_t)g_rand_int_range(random, 0, 30000) << (4 + 2 * seed));
			uint64_t had =
				GPOINTER_TO_SIZE(g_hash_table_lookup(expected, GSIZE_TO_POINTER(address)));
			uint64_t size = ((uint64_t)g_rand_int(random) << 16) + 1;
			bool puts = g_rand_int_range(random, 0, 3) > 0;
			struct live_block found =
				puts ? live_table_put(&table, address, (struct live_block){ size, 7 })
				     : live_table_take(&table, address);
			assert_int_equal(found.size_bytes, had);
			assert_int_equal(found.cohort, had ? 7 : 0);
			if (puts)
				g_hash_table_insert(expected, GSIZE_TO_POINTER(address),
						    GSIZE_TO_POINTER(size));
			else
				g_hash_table_remove(expected, GSIZE_TO_POINTER(address));
		}
		live_table_copy(&copy, &table);
		assert_holds(&table, expected);
		assert_holds(&copy, expected);
		live_table_clear(&table);
		live_table_clear(&copy);
	}
}

TEST(the_stack_tree_has_one_node_for_each_path)
{
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	g_autoptr(GHashTable) expected = g_hash_table_new(NULL, NULL);
	struct stack_tree tree;
	stack_tree_init(&tree);
	for (int stack = 0; stack < 30000; stack++) {
		if (stack == 15000) {
			struct stack_tree copy = stack_tree_copy(&tree);
			stack_tree_clear(&tree);
			tree = copy;
		}
		uint32_t node = STACK_ROOT;
		for (int depth = g_rand_int_range(random, 1, 12); depth > 0; depth--) {
			uint32_t location = (uint32_t)g_rand_int_range(random, 1, depth == 3 ? 500 : 4);
			void *key = GSIZE_TO_POINTER((uint64_t)node << 9 | location);
			if (!g_hash_table_contains(expected, key))
				g_hash_table_insert(expected, key,
						    GUINT_TO_POINTER(g_hash_table_size(expected) + 1));
			uint32_t child = stack_tree_child(&tree, node, location);
			assert_int_equal(child, GPOINTER_TO_UINT(g_hash_table_lookup(expected, key)));
			assert_int_equal(stack_tree_node(&tree, child)->parent, node);
			node = child;
		}
	}
	assert_int_equal(tree.count, g_hash_table_size(expected) + 1);
	stack_tree_clear(&tree);
}

struct row {
	uint64_t key, number;
};

static int by_key(const void *left, const void *right)
{
	uint64_t a = ((const struct row *)left)->key, b = ((const struct row *)right)->key;
	return (a > b) - (a < b);
}

TEST(bulk_sorts_agree_with_a_merge_sort)
{
	for (guint32 seed = 0; seed < 60; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		g_autoptr(GArray) rows = g_array_new(FALSE, FALSE, sizeof(struct row));
		for (uint64_t number = 0; number < (uint64_t)seed * seed * seed / 2; number++) {
			// Clusters that are far apart, with many equal keys in some.
			uint64_t key = (uint64_t)g_rand_int_range(random, 0, 3) << 62 |
				       g_rand_int(random) >> seed * 7 % 32;
			g_array_append_vals(rows, &(struct row){ seed % 5 ? key : number / 3, number }, 1);
		}
		g_autoptr(GArray) stable = g_array_copy(rows);
		g_autoptr(GArray) unstable = g_array_copy(rows);
		g_autoptr(GArray) expected = g_array_copy(rows);
		g_array_sort(expected, by_key);
		bulk_sort(stable);
		bulk_sort_unstably(unstable);
		assert_memory_equal(stable->data, expected->data, rows->len * sizeof(struct row));
		for (guint i = 0; i < rows->len; i++) {
			struct row row = g_array_index(unstable, struct row, i),
				   *original = &g_array_index(rows, struct row, row.number);
			assert_int_equal(row.key, g_array_index(expected, struct row, i).key);
			assert_memory_equal(&row, original, sizeof row);
			original->number = UINT64_MAX;
		}
	}
}

TEST(a_range_set_is_an_array_of_owners)
{
	enum { SPACE = 200 };
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	g_autoptr(GTree) set = range_set_new();
	void *owners[SPACE] = {};
	for (size_t step = 1; step < 5000; step++) {
		int start = g_rand_int_range(random, 0, SPACE),
		    end = g_rand_int_range(random, start + 1, MIN(start + 40, SPACE + 1));
		struct remote_range range = { (remote_addr)start, (remote_addr)end };
		void *owner = g_rand_boolean(random) ? GSIZE_TO_POINTER(step) : NULL;
		uint64_t had = 0;
		for (int at = start; at < end; owners[at++] = owner)
			had += owners[at] != NULL;
		if (owner)
			range_set_put(set, (struct owned_range){ range, owner, 0 });
		else
			assert_int_equal(range_set_remove(set, range), had);
		for (remote_addr at = 0; at < SPACE; at++)
			assert_ptr_equal(range_set_find(set, at) ? range_set_find(set, at)->owner : NULL,
					 owners[at]);
	}
}

enum { GRAPH_BLOCKS = 3000 };

#define ROW_OF(start, end) ((struct block_row[]){ block_row_of((struct remote_range){ start, end }, 1) })

struct test_block {
	remote_addr start;
	uint64_t size_bytes;
	bool is_tracked, is_removed;
};

/** In order of address. Some touch each other, and some cover whole tiles or regions. */
static void make_blocks(GRand *random, struct test_block *blocks, bool has_unaligned)
{
	remote_addr at = 0x7e00ffff0000;
	for (struct test_block *block = blocks; block < blocks + GRAPH_BLOCKS; block++) {
		int kind = g_rand_int_range(random, 0, 4),
		    least_shift = g_rand_int_range(random, 0, 300) ? 15 : 2;
		at += g_rand_boolean(random)
			      ? 0
			      : align_up(g_rand_int(random) >> g_rand_int_range(random, 8, 32), 8);
		*block = (struct test_block){ at,
					      g_rand_int(random) >> g_rand_int_range(random, least_shift, 32),
					      kind < 2, kind == 2 };
		if (!block->is_tracked)
			block->size_bytes = align_up(block->size_bytes + 1, 8);
		block->start += kind == 1 && has_unaligned && g_rand_int_range(random, 0, 8) == 0 ? 3 : 0;
		at = align_up(block->start + MAX(block->size_bytes, 1), 8);
	}
}

static void fill_graph(struct graph *graph, struct live_table *live, const struct test_block *blocks)
{
	// An allocator's reader finds all of them, to the end of their last words.
	for (int pass = 0; pass < 3; pass++) {
		for (size_t i = 0; i < GRAPH_BLOCKS; i++) {
			struct test_block block = blocks[i * 7 % GRAPH_BLOCKS];
			remote_addr start = align_down(block.start, 8),
				    end = align_up(block.start + MAX(block.size_bytes, 1), 8);
			if (pass == 0)
				graph_add_older(graph, ROW_OF(start, end), 1);
			if (pass == 1 && (block.is_removed || block.is_tracked))
				graph_remove(graph,
					     ROW_OF(block.start + block.size_bytes / 2,
						    block.start + block.size_bytes / 2 + 1),
					     1);
			if (pass == 2 && block.is_tracked) {
				graph_add_tracked(
					graph, ROW_OF(block.start, block.start + MAX(block.size_bytes, 1)), 1);
				live_table_put(live, block.start, (struct live_block){ block.size_bytes, 1 });
			}
		}
	}
	graph_add_tracked(graph, ROW_OF(1ULL << 46, 1ULL << 47), 1);
	assert_true(graph_number(graph));
}

TEST(the_graph_finds_each_block_by_its_edges_and_no_gap)
{
	static struct test_block blocks[GRAPH_BLOCKS + 1];
	for (guint32 seed = 0; seed < 10; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		struct graph graph;
		struct live_table live;
		const struct scanner scanner = { .graph = &graph, .live = &live };
		memory_room room = INT64_MAX;
		graph_init(&graph, &room);
		live_table_init(&live, LIVE_SHARD_BITS);
		make_blocks(random, blocks, seed % 2);
		fill_graph(&graph, &live, blocks);
		uint32_t count = 0;
		for (const struct test_block *block = blocks; block < blocks + GRAPH_BLOCKS; block++) {
			uint32_t node = block->is_removed ? NO_NODE : count++;
			remote_addr end = block->start + MAX(block->size_bytes, 1);
			assert_int_equal(scanner_find(&scanner, block->start), node);
			assert_int_equal(scanner_find(&scanner, block->start + block->size_bytes / 3), node);
			assert_int_equal(scanner_find(&scanner, end - 1), node);
			if (end != block[1].start)
				assert_int_equal(scanner_find(&scanner, end), NO_NODE);
			if (node != NO_NODE)
				assert_int_equal(graph_node_start(&graph, node), align_down(block->start, 8));
		}
		assert_int_equal(graph.node_count, count);
		live_table_clear(&live);
		graph_clear(&graph);
	}
}

TEST(two_unaligned_blocks_can_share_a_word)
{
	struct graph graph;
	struct live_table live;
	memory_room room = INT64_MAX;
	graph_init(&graph, &room);
	live_table_init(&live, LIVE_SHARD_BITS);
	enum { START = 0x10000, SIZE = 21, COUNT = 50 };
	for (remote_addr at = START; at < START + COUNT * SIZE; at += SIZE) {
		graph_add_tracked(&graph, ROW_OF(at, at + SIZE), 1);
		live_table_put(&live, at, (struct live_block){ SIZE, 1 });
	}
	assert_true(graph_number(&graph));
	for (uint32_t offset = 0; offset <= COUNT * SIZE; offset++)
		assert_int_equal(
			scanner_find(&(struct scanner){ .graph = &graph, .live = &live }, START + offset),
			offset < COUNT * SIZE ? offset / SIZE : NO_NODE);
	live_table_clear(&live);
	graph_clear(&graph);
}

TEST(older_blocks_side_by_side_are_a_node_each)
{
	for (uint64_t size_bytes = 8; size_bytes < 100000; size_bytes = align_up(size_bytes * 3 / 2, 8)) {
		enum { START = 0xfffff00, COUNT = 300 };
		struct graph graph;
		memory_room room = INT64_MAX;
		graph_init(&graph, &room);
		const struct block_row row =
			block_row_of((struct remote_range){ START, START + size_bytes }, COUNT);
		graph_add_older(&graph, &row, 1);
		assert_true(graph_number(&graph));
		for (uint32_t i = 0; i <= COUNT; i++)
			assert_int_equal(scanner_find(&(struct scanner){ .graph = &graph },
						      START + (i + 1) * size_bytes - 1),
					 i < COUNT ? i : NO_NODE);
		graph_clear(&graph);
	}
}

struct shared_table {
	struct live_table live;
	struct live_cursor cursors[MAX_SHARES];
	bool has_begun[MAX_SHARES];
};

static bool pile_up_share(void *data, struct work_share share, struct piles *piles)
{
	struct shared_table *table = data;
	if (!table->has_begun[share.index])
		table->cursors[share.index] = live_table_share(&table->live, share);
	table->has_begun[share.index] = true;
	for (struct live_gathering full;
	     !piles->is_full && live_table_gather(&table->live, &table->cursors[share.index], &full);)
		for (const struct live_entry **entry = full.entries; entry < full.entries + full.count; entry++)
			pile_up(piles, (struct remote_range){ (*entry)->address,
							      (*entry)->address + (*entry)->size_low });
	return piles->is_full;
}

TEST(piles_on_several_threads_make_the_graph_that_one_does)
{
	enum { COUNT = 600000, SHARD_BITS = 14 };
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	g_autofree struct shared_table *table = g_new0(struct shared_table, 1);
	struct graph piled, plain;
	memory_room room = INT64_MAX;
	graph_init(&piled, &room);
	graph_init(&plain, &room);
	live_table_init(&table->live, SHARD_BITS);
	remote_addr at = 0x7e00ffff0000;
	for (int i = 0; i < COUNT; i++) {
		uint64_t size_bytes = 1 + (g_rand_int(random) >> (i % 20 ? 25 : i % 1000 ? 16 : 10));
		graph_add_tracked(&plain, ROW_OF(at, at + size_bytes), 1);
		live_table_put(&table->live, at, (struct live_block){ size_bytes, 1 });
		at = align_up(at + size_bytes, i % 100 ? 8 : 1);
	}
	piles_add_tracked(&piled, pile_up_share, table, COUNT);
	assert_true(graph_number(&piled) && graph_number(&plain));
	assert_int_equal(piled.node_count, plain.node_count);
	for (at = plain.span.start; at < plain.span.end; at += GRAPH_LINE_BYTES) {
		struct graph_line got = graph_line(&piled, at), wanted = graph_line(&plain, at);
		assert_true(got.starts == wanted.starts && got.whole == wanted.whole &&
			    got.tracked == wanted.tracked);
	}
	live_table_clear(&table->live);
	graph_clear(&piled);
	graph_clear(&plain);
}

TEST(a_graph_stops_growing_when_its_room_is_used_up)
{
	enum { ROOM_BYTES = 100000 };
	struct graph graph;
	memory_room room = ROOM_BYTES;
	graph_init(&graph, &room);
	for (remote_addr at = GRAPH_TILE_BYTES; at < 1 << 30; at += GRAPH_TILE_BYTES)
		(at % 3 ? graph_add_older : graph_add_tracked)(&graph, ROW_OF(at, at + 8), 1);
	room_give_back(&room, ROOM_BYTES);
	assert_true(room < 0);
	assert_in_range(graph.lines.size_bytes, ROOM_BYTES, 2 * ROOM_BYTES);
	graph_clear(&graph);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(the_live_table_is_a_map_through_growing_and_splitting),
		CASE(the_stack_tree_has_one_node_for_each_path),
		CASE(bulk_sorts_agree_with_a_merge_sort),
		CASE(a_range_set_is_an_array_of_owners),
		CASE(the_graph_finds_each_block_by_its_edges_and_no_gap),
		CASE(two_unaligned_blocks_can_share_a_word),
		CASE(older_blocks_side_by_side_are_a_node_each),
		CASE(piles_on_several_threads_make_the_graph_that_one_does),
		CASE(a_graph_stops_growing_when_its_room_is_used_up),
	};
	return RUN_CASES(cases);
}
