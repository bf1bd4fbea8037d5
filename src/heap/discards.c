/* jemalloc's arena.N.reset and arena.N.destroy free all the blocks of an arena at once. */
#include "heap/model.h"

/** The live blocks that are in active extents of @arena. */
static GArray *list_blocks(const struct heap *heap, int32_t arena)
{
	GArray *blocks = g_array_new(FALSE, FALSE, sizeof(remote_addr));
	g_autoptr(GTree) known = range_set_new();
	struct live_gathering full;
	for (struct live_cursor cursor = {}; live_table_gather(&heap->live, &cursor, &full);) {
		for (size_t i = 0; i < full.count; i++) {
			remote_addr address = full.entries[i]->address;
			struct jemalloc_extent extent;
			if (!range_set_find(known, address) &&
			    lookout_active_extent(heap->lookout, address, &extent))
				range_set_put(known,
					      (struct owned_range){ extent.range,
								    extent.arena == arena ? blocks : NULL, 0 });
			const struct owned_range *holder = range_set_find(known, address);
			if (holder && holder->owner)
				g_array_append_val(blocks, address);
		}
	}
	return blocks;
}

void heap_note_discard(struct heap *heap, const struct waiting_call *call)
{
	int32_t arena = lookout_discarded_arena(heap->lookout, call);
	void *thread = GINT_TO_POINTER(call->tid);
	if (arena < 0)
		return;
	if (!call->returned) {
		g_hash_table_insert(heap->discards, thread, list_blocks(heap, arena));
		return;
	}
	const GArray *blocks = g_hash_table_lookup(heap->discards, thread);
	for (guint i = 0; blocks && (int)call->result == 0 && i < blocks->len; i++) {
		struct jemalloc_extent extent;
		remote_addr address = g_array_index(blocks, remote_addr, i);
		// What a destroyed arena has unmapped may be another's already.
		if (!lookout_active_extent(heap->lookout, address, &extent))
			heap_drop_block(heap, address);
	}
	g_hash_table_remove(heap->discards, thread);
}
