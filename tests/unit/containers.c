/* The hand-written containers, against GLib's. */
#include "heap/live_table.h"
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
			void *key = GSIZE_TO_POINTER((uint64_t)node << 32 | location);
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

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(the_live_table_is_a_map_through_growing_and_splitting),
		CASE(the_stack_tree_has_one_node_for_each_path),
	};
	return RUN_CASES(cases);
}
