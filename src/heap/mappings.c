/* The mmap heap: anonymous mappings that the program itself has made. Unlike blocks, they can be cut up. */
#include "heap/model.h"

#include <sys/mman.h>

static struct remote_range range_of(const struct pending_block *piece)
{
	return (struct remote_range){ piece->address, piece->address + piece->block.size_bytes };
}

static int compare_pieces(const void *left, const void *right, void *)
{
	struct remote_range a = range_of(left), b = range_of(right);
	return a.end <= b.start ? -1 : a.start >= b.end;
}

static void put(struct heap *heap, struct pending_block piece)
{
	struct pending_block *kept = g_memdup2(&piece, sizeof piece);
	g_tree_insert(heap->mappings, kept, kept);
}

void mappings_init(struct heap *heap)
{
	heap->mappings = g_tree_new_full(compare_pieces, NULL, g_free, NULL);
}

void mappings_copy(struct heap *copy, const struct heap *heap)
{
	mappings_init(copy);
	for (GTreeNode *node = g_tree_node_first(heap->mappings); node; node = g_tree_node_next(node))
		put(copy, *(const struct pending_block *)g_tree_node_key(node));
}

void mappings_clear(struct heap *heap)
{
	g_tree_unref(heap->mappings);
}

/** Puts back a part of @whole, which from now on counts as a block of its own. */
static void put_part(struct heap *heap, const struct pending_block *whole, struct remote_range part)
{
	if (part.start >= part.end)
		return;
	struct cohort *cohort = cohort_at(heap, whole->block.cohort);
	struct site *site = site_at(heap, cohort->site);
	site_touch(heap, site, cohort->site, &heap->totals[HEAP_MMAP]);
	cohort->live_blocks++;
	site->live_blocks++;
	heap->totals[HEAP_MMAP].live_blocks++;
	put(heap, (struct pending_block){ part.start, { part.end - part.start, whole->block.cohort } });
}

/** Takes the pages of @size_bytes at @address out of the tree, and lists them in @pieces, still counted as
 * live. */
static void cut_out(struct heap *heap, remote_addr address, uint64_t size_bytes, GArray *pieces)
{
	if (address > LIVE_VALUE_MASK || size_bytes == 0 || size_bytes > LIVE_VALUE_MASK ||
	    address % ARCH_PAGE_BYTES)
		return;
	const struct pending_block cut = { address, { align_up(size_bytes, ARCH_PAGE_BYTES), 0 } };
	for (const struct pending_block *found; (found = g_tree_lookup(heap->mappings, &cut));) {
		struct pending_block piece = *found;
		struct remote_range whole = range_of(&piece);
		g_tree_remove(heap->mappings, &piece);
		put_part(heap, &piece, (struct remote_range){ whole.start, address });
		put_part(heap, &piece, (struct remote_range){ range_of(&cut).end, whole.end });
		piece.address = MAX(whole.start, address);
		piece.block.size_bytes = MIN(whole.end, range_of(&cut).end) - piece.address;
		g_array_append_val(pieces, piece);
	}
}

static void end_pieces(struct heap *heap, GArray *pieces)
{
	for (guint i = 0; i < pieces->len; i++) {
		const struct pending_block *piece = &g_array_index(pieces, struct pending_block, i);
		block_end(heap, HEAP_MMAP, piece->address, piece->block, 1);
	}
	g_array_set_size(pieces, 0);
}

static void replace_range(struct heap *heap, remote_addr address, uint64_t size_bytes)
{
	g_autoptr(GArray) pieces = g_array_new(FALSE, FALSE, sizeof(struct pending_block));
	cut_out(heap, address, size_bytes, pieces);
	end_pieces(heap, pieces);
}

static void restore_pieces(struct heap *heap, GArray *pieces)
{
	for (guint i = 0; i < pieces->len; i++) {
		struct pending_block piece = g_array_index(pieces, struct pending_block, i);
		replace_range(heap, piece.address, piece.block.size_bytes);
		put(heap, piece);
	}
	g_array_set_size(pieces, 0);
}

static void add_mapping(struct heap *heap, const struct heap_lane *lane, uint32_t node, remote_addr address,
			uint64_t size_bytes)
{
	uint32_t site =
		GPOINTER_TO_UINT(g_hash_table_lookup(heap->other_sites[HEAP_MMAP], GUINT_TO_POINTER(node)));
	if (!site) {
		site = site_new(heap, HEAP_MMAP, node, lane);
		g_hash_table_insert(heap->other_sites[HEAP_MMAP], GUINT_TO_POINTER(node),
				    GUINT_TO_POINTER(site));
	}
	put(heap, (struct pending_block){
			  address, block_make(heap, HEAP_MMAP, site, lane->thread, address, size_bytes, 1) });
}

void mappings_apply(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
		    uint32_t node)
{
	const struct signature *signature = signature_of(event->spec);
	bool is_applications = event->kind == EVENT_RETURN && signature->operation != OP_CONTROL &&
			       !context_interpret(heap, event, lane, node);
	if (signature->operation >= OP_PROTECT)
		return;
	struct thread_record *thread = thread_at(heap, lane->thread);
	if (!thread->unmapping)
		thread->unmapping = g_array_new(FALSE, FALSE, sizeof(struct pending_block));
	GArray *pending = thread->unmapping;
	if (event->kind == EVENT_ENTRY) {
		// Any that are left were unmapped by a call whose return was lost.
		end_pieces(heap, pending);
		cut_out(heap, event_arg(event, ARG0), event_arg(event, ARG1), pending);
		return;
	}
	uint64_t result = event->args[event->spec->arg_count];
	if (signature->operation == OP_UNMAP) {
		((uint32_t)result == 0 ? end_pieces : restore_pieces)(heap, pending);
		return;
	}
	uint64_t size_bytes = spec_size(event->spec, event->args), flags = event_arg(event, ARG3);
	bool mapped =
		result <= LIVE_VALUE_MASK && result % ARCH_PAGE_BYTES == 0 && size_bytes - 1 < LIVE_VALUE_MASK;
	bool anonymous = flags & MAP_ANONYMOUS;
	if (signature->operation == OP_REMAP) {
		anonymous = pending->len > 0 || (mapped && is_applications && heap->lookout &&
						 lookout_is_anonymous(heap->lookout, result));
		(mapped && !(flags & MREMAP_DONTUNMAP) ? end_pieces : restore_pieces)(heap, pending);
	}
	if (!mapped)
		return;
	replace_range(heap, result, size_bytes);
	if (anonymous && is_applications)
		add_mapping(heap, lane, node, result, size_bytes);
}
