/* Reads a stopped process, and finds its roots. leak_verdict.c draws the conclusions. */
#include "heap/leak_scan.h"

#include "allocators/glibc.h"
#include "heap/model.h"
#include "target/shared_pages.h"

#include <string.h>

struct leak_scan *leak_scan_new(struct census *taken, enum scan_moment moment)
{
	struct leak_scan *scan = g_new0(struct leak_scan, 1);
	scan->census = taken;
	scan->moment = moment;
	scan->roots = g_array_new(FALSE, FALSE, sizeof(struct root));
	scan->examples = g_array_new(FALSE, FALSE, sizeof(struct example));
	graph_init(&scan->graph, &taken->reading.room);
	return scan;
}

void leak_scan_free(struct leak_scan *scan)
{
	glibc_bins_free(scan->bins);
	graph_clear(&scan->graph);
	g_array_unref(scan->roots);
	g_free(scan->fates);
	g_free(scan->first_edges);
	g_array_unref(scan->examples);
	g_clear_pointer(&scan->top_sites, g_array_unref);
	g_free(scan);
}

static void add_root(void *data, remote_addr at, uint32_t node)
{
	struct leak_scan *scan = data;
	if (node == NO_NODE || fate_of(scan->fates, node) == FATE_REACHED)
		return;
	fate_give(scan->fates, node, FATE_REACHED);
	struct root root = scan->next_root;
	root.at = root.kind == ROOT_MEMORY ? at : root.at;
	root.node = node;
	if (room_take(scan->graph.room, sizeof root))
		g_array_append_val(scan->roots, root);
}

/** What holds stale pointers, or an allocator's own, or is no memory at all. */
static void exclude_non_roots(const struct census *taken, GTree *roots)
{
	const struct maps *list = taken->residency->maps;
	for (const struct mapping *row = list->rows; row < list->rows + list->count; row++)
		if (strcmp(row->path, OWN_MEMORY_PATH) == 0 || g_str_has_prefix(row->path, "[v") ||
		    mapping_is_device(row) ||
		    (row->inode && !row->writable && (row->shared || row->executable)))
			range_set_remove(roots, row->range);
	for (guint i = 0; i < taken->own->len; i++)
		range_set_remove(roots, g_array_index(taken->own, struct remote_range, i));
	for (guint i = 0; taken->knows_all_blocks && i < taken->unread->len; i++)
		range_set_remove(roots, g_array_index(taken->unread, struct remote_range, i));
	for (guint i = 0; i < taken->tenants->len; i++) {
		const struct tenant *tenant = &g_array_index(taken->tenants, struct tenant, i);
		if (tenant->is_only_allocator && (taken->knows_all_blocks || tenant->jemalloc.found))
			range_set_remove(roots, tenant->data);
	}
	for (guint i = 0; i < taken->reading.arenas->len; i++) {
		const struct arena *arena = taken->reading.arenas->pdata[i];
		const GArray *extents = arena->extents;
		// glibc points to the headers of free chunks, and a header overlaps the last word of the block
		// before it.
		range_set_remove(roots, arena->record);
		for (guint j = 0; j < extents->len; j++)
			range_set_remove(roots, g_array_index(extents, struct extent, j).range);
	}
	for (guint i = 0; i < taken->reading.gaps->len; i++)
		range_set_put(roots, (struct owned_range){ .range = g_array_index(taken->reading.gaps,
										  struct remote_range, i) });
}

/** Where the frames of the first thread end, if that has ended before the others; else 0. */
static remote_addr end_of_dead_frames(const struct residency *residency, const GArray *threads)
{
	for (guint i = 0; i < threads->len; i++)
		if (g_array_index(threads, struct thread_roots, i).tid == (uint32_t)residency->pid)
			return 0;
	return proc_first_sp(residency->tid);
}

/** Of the stack of a thread that has ended, only the control block is in use, or the arguments and environment.
 */
static void mark_stacks(const struct census *taken, const GArray *threads, GTree *roots)
{
	const struct peeker peeker = peeker_of_residency(taken->residency);
	const remote_addr dead_end = end_of_dead_frames(taken->residency, threads);
	bool has_unseen = false;
	for (guint i = 0; i < threads->len; i++)
		has_unseen |= !g_array_index(threads, struct thread_roots, i).sp;
	for (guint i = 0; i < taken->stacks->len; i++) {
		const struct thread_stack *stack = &g_array_index(taken->stacks, struct thread_stack, i);
		struct owned_range used = {
			{ 0, stack->control_block ? stack->control_block : stack->range.end }, NULL, 0
		};
		for (guint j = 0; j < threads->len; j++) {
			struct thread_roots *thread = &g_array_index(threads, struct thread_roots, j);
			if (range_contains(stack->range, thread->sp) &&
			    (!used.owner || thread->sp < used.range.start)) {
				used.range.start = thread->sp;
				used.owner = thread;
			}
			// A thread that is in a signal handler or a coroutine has left its own stack at some
			// unknown depth.
			if (!used.owner && thread->sp && stack->control_block == thread->thread_pointer)
				used = (struct owned_range){ { stack->range.start, used.range.end },
							     thread,
							     0 };
		}
		if (!used.owner && range_contains(stack->range, dead_end))
			range_set_remove(roots, (struct remote_range){ stack->range.start, dead_end });
		// Of two threads that call exit() at once, one may go unseen, at an unknown depth.
		if (!used.owner && (!stack->control_block ||
				    (has_unseen && !glibc_thread_has_finished(&peeker, stack->control_block))))
			continue;
		range_set_remove(roots, (struct remote_range){ stack->range.start, used.range.end });
		if (used.owner)
			range_set_put(roots, used);
		else
			range_set_remove(roots, glibc_reaped_result(&peeker, stack->control_block));
	}
}

struct allocator_roots {
	struct leak_scan *scan;
	const struct heap *heap;
	const struct module *module;
};

static void add_allocators_root(void *data, remote_addr at, uint32_t node)
{
	const struct allocator_roots *roots = data;
	const struct heap *heap = roots->heap;
	struct live_block block =
		live_table_get(&heap->live, scanner_tracked_start(&roots->scan->scanner, node));
	if (!block.cohort)
		return;
	uint32_t caller =
		stack_tree_node(&heap->stacks, site_at(heap, cohort_at(heap, block.cohort)->site)->node)
			->location;
	if (catalog_location(heap->catalog, caller)->module == roots->module)
		add_root(roots->scan, at, node);
}

/** An allocator's variables hold only the blocks that it has asked for itself, as tcmalloc does. */
static void find_allocators_roots(struct leak_scan *scan, const struct heap *heap)
{
	scan->next_root = (struct root){ .kind = ROOT_MEMORY };
	for (guint i = 0; i < scan->census->tenants->len; i++) {
		const struct tenant *tenant = &g_array_index(scan->census->tenants, struct tenant, i);
		if (tenant->is_only_allocator)
			scanner_scan(&scan->scanner, tenant->data, false, add_allocators_root,
				     &(struct allocator_roots){ scan, heap, tenant->module });
	}
}

static void find_roots(struct leak_scan *scan, const struct heap *heap, const GArray *threads)
{
	g_autoptr(GTree) set = range_set_new();
	range_set_put(set, (struct owned_range){ .range = { 0, GRAPH_ADDRESS_LIMIT } });
	exclude_non_roots(scan->census, set);
	mark_stacks(scan->census, threads, set);
	g_autoptr(GArray) ranges = range_set_list(set);
	// Variables come first: a path from one says more than a path from a stack.
	for (int stacks = 0; stacks < 2; stacks++) {
		for (uint32_t i = 0; i < ranges->len; i++) {
			const struct owned_range *root = &g_array_index(ranges, struct owned_range, i);
			const struct thread_roots *thread = root->owner;
			scan->next_root =
				(struct root){ thread ? thread->tid : 0, 0, thread ? ROOT_STACK : ROOT_MEMORY };
			// A block may lie in memory that is a root otherwise, if its allocator has no reader.
			if (stacks == (thread != NULL))
				scanner_scan(&scan->scanner, root->range, true, add_root, scan);
		}
	}
	for (guint i = 0; i < threads->len; i++) {
		const struct thread_roots *thread = &g_array_index(threads, struct thread_roots, i);
		scan->next_root = (struct root){ thread->tid, 0, ROOT_REGISTER };
		for (guint j = 0; j < thread->words->len; j++)
			add_root(scan, 0,
				 scanner_find(&scan->scanner, g_array_index(thread->words, uint64_t, j)));
	}
	for (guint i = 0; i < heap->threads->len; i++) {
		const struct thread_record *thread = thread_at(heap, i);
		scan->next_root = (struct root){ thread->view.tid, 0, ROOT_REGISTER };
		for (const struct pending_block *moving = thread->pending;
		     moving < thread->pending + thread->pending_count; moving++) {
			struct remote_range range = { moving->address,
						      moving->address + moving->block.size_bytes };
			scanner_scan(&scan->scanner, range, false, add_root, scan);
		}
	}
}

static bool fail_for_room(GError **error)
{
	return fail(error, ERROR_FAILED,
		    "it needs more memory than memspy's limit leaves; --memory-limit allows more");
}

bool leak_scan_read(struct leak_scan *scan, struct heap *heap, const GArray *threads, GError **error)
{
	struct census *taken = scan->census;
	scan->sealed_ms = heap_seal(heap);
	taken->reading.late_bins = scan->bins = glibc_bins_new(taken->residency, scan->graph.room);
	// What glibc was seen to take holds no memory of the program's own, and its blocks are all tracked.
	taken->reading.skipped = taken->knows_all_blocks ? taken->seen : NULL;
	leak_scan_find_blocks(scan, heap);
	taken->reading.late_bins = NULL;
	if (taken->knows_all_blocks || glibc_bins_are_empty(scan->bins))
		g_clear_pointer(&scan->bins, glibc_bins_free);
	if (!taken->succeeded)
		return fail(error, ERROR_FAILED, "the process's memory could not be read");
	if (*scan->graph.room < 0)
		return fail_for_room(error);
	if (!taken->knows_all_blocks && taken->reading.partial && !taken->unread_allocator)
		return fail(error, ERROR_FAILED, "not all of the older blocks could be found: %s",
			    (const char *)taken->reading.notes->pdata[0]);
	scan->unread_bytes = shared_pages_add(taken->residency, scan->moment != SCAN_RUNNING);
	if (!graph_number(&scan->graph))
		return fail(error, ERROR_FAILED, "the heap has more than two billion blocks");
	if (!room_take(scan->graph.room, (uint64_t)scan->graph.node_count * VERDICT_BYTES_OF_NODE))
		return fail_for_room(error);
	scan->fates = g_new0(uint64_t, scan->graph.node_count / FATES_IN_WORD + 1);
	bulk_prefer_huge_block(scan->fates);
	scan->scanner = (struct scanner){ taken->residency, &scan->graph, &heap->live, 0 };
	find_roots(scan, heap, threads);
	find_allocators_roots(scan, heap);
	if (!scanner_link(&scan->scanner, scan->bins ? glibc_bins_collect : NULL, scan->bins))
		return fail(error, ERROR_FAILED, "the heap has more than a billion pointers");
	return *scan->graph.room >= 0 || fail_for_room(error);
}
