/* The heaps of custom allocators, whose blocks can all be freed at once. */
#include "heap/model.h"

/** The blocks of one instance of a pool, or of one thread. */
struct owner {
	uint64_t key;
	GArray *blocks; /* remote_addr */
};

struct pool_heap {
	struct live_table live;
	struct live_table places;    /* a block to its `struct owner *` as the size, and 1 + its index there */
	GHashTable *owners;          /* by key */
	GHashTable *sites;           /* node to site, or to NO_SITE for a call that is part of another */
	struct remote_range segment; /* the one that has served last */
	bool takes_ints;
};

#define NO_SITE UINT32_MAX

static void owner_free(void *data)
{
	g_array_unref(((struct owner *)data)->blocks);
	g_free(data);
}

/** GLib's own hash would drop the thread. */
static guint hash_key(const void *key)
{
	return (guint)(GPOINTER_TO_SIZE(key) * ARCH_MULTIPLIER >> 32);
}

static const struct pool *spec_of(const struct heap *heap, size_t kind)
{
	return heap->setup.pools->pdata[kind - HEAP_FIRST_POOL];
}

static struct pool_heap *pool_of(const struct heap *heap, size_t kind)
{
	return &heap->pools[kind - HEAP_FIRST_POOL];
}

void pools_init(struct heap *heap)
{
	heap->pools = g_new0(struct pool_heap, heap_kind_count(heap) - HEAP_FIRST_POOL);
	for (size_t kind = HEAP_FIRST_POOL; kind < heap_kind_count(heap); kind++) {
		struct pool_heap *pool = pool_of(heap, kind);
		live_table_init(&pool->live, LIVE_SHARD_BITS);
		live_table_init(&pool->places, LIVE_SHARD_BITS);
		pool->owners = g_hash_table_new_full(hash_key, NULL, NULL, owner_free);
		pool->sites = heap->other_sites[kind];
	}
}

void pools_clear(struct heap *heap)
{
	for (size_t kind = HEAP_FIRST_POOL; kind < heap_kind_count(heap); kind++) {
		live_table_clear(&pool_of(heap, kind)->live);
		live_table_clear(&pool_of(heap, kind)->places);
		g_hash_table_destroy(pool_of(heap, kind)->owners);
	}
	g_free(heap->pools);
}

const struct live_table *heap_live_table(const struct heap *heap, size_t kind)
{
	return kind == HEAP_MALLOC ? &heap->live : kind == HEAP_MMAP ? NULL : &pool_of(heap, kind)->live;
}

static void enlist(struct pool_heap *pool, uint64_t key, remote_addr address)
{
	struct owner *owner = g_hash_table_lookup(pool->owners, GSIZE_TO_POINTER(key));
	if (!owner) {
		owner = g_new(struct owner, 1);
		*owner = (struct owner){ key, g_array_new(FALSE, FALSE, sizeof address) };
		g_hash_table_insert(pool->owners, GSIZE_TO_POINTER(key), owner);
	}
	g_array_append_val(owner->blocks, address);
	live_table_put(&pool->places, address, (struct live_block){ (uintptr_t)owner, owner->blocks->len });
}

/** Returns the key of the owner that had it, or @otherwise. */
static uint64_t delist(struct pool_heap *pool, remote_addr address, uint64_t otherwise)
{
	struct live_block place = live_table_take(&pool->places, address);
	if (!place.cohort)
		return otherwise;
	struct owner *owner = GSIZE_TO_POINTER(place.size_bytes);
	uint64_t key = owner->key;
	g_array_remove_index_fast(owner->blocks, place.cohort - 1);
	if (place.cohort <= owner->blocks->len)
		live_table_put(&pool->places, g_array_index(owner->blocks, remote_addr, place.cohort - 1),
			       place);
	if (owner->blocks->len == 0)
		g_hash_table_remove(pool->owners, GSIZE_TO_POINTER(key));
	return key;
}

void pools_copy(struct heap *copy, const struct heap *heap)
{
	pools_init(copy);
	for (size_t kind = HEAP_FIRST_POOL; kind < heap_kind_count(heap); kind++) {
		live_table_clear(&pool_of(copy, kind)->live);
		live_table_copy(&pool_of(copy, kind)->live, &pool_of(heap, kind)->live);
		GHashTableIter iter;
		g_hash_table_iter_init(&iter, pool_of(heap, kind)->owners);
		for (const struct owner *owner; g_hash_table_iter_next(&iter, NULL, (void **)&owner);)
			for (guint i = 0; i < owner->blocks->len; i++)
				enlist(pool_of(copy, kind), owner->key,
				       g_array_index(owner->blocks, remote_addr, i));
	}
}

static void reset_owner(struct heap *heap, size_t kind, const struct owner *owner)
{
	struct pool_heap *pool = pool_of(heap, kind);
	for (guint i = 0; i < owner->blocks->len; i++) {
		remote_addr address = g_array_index(owner->blocks, remote_addr, i);
		struct live_block block = live_table_take(&pool->live, address);
		live_table_take(&pool->places, address);
		if (block.cohort)
			block_end(heap, kind, 0, block, 1);
	}
}

/** A key has the thread above the 47 bits of an address, or the number, that names the instance. */
enum { THREAD_SHIFT = 47 };

static uint64_t owner_key(const struct heap *heap, size_t kind, const struct raw_event *event,
			  const struct heap_lane *lane)
{
	const struct signature *signature = signature_of(event->spec);
	uint64_t instance = signature->owner ? event_arg(event, signature->owner) << (64 - THREAD_SHIFT) >>
						       (64 - THREAD_SHIFT)
					     : 0;
	return spec_of(heap, kind)->by_thread
		       ? instance | (uint64_t)thread_at(heap, lane->thread)->serial << THREAD_SHIFT
		       : instance;
}

static void reset(struct heap *heap, size_t kind, uint64_t key, bool names_instance)
{
	struct pool_heap *pool = pool_of(heap, kind);
	const struct owner *owner = g_hash_table_lookup(pool->owners, GSIZE_TO_POINTER(key));
	heap->totals[kind].resets++;
	if (names_instance) {
		if (owner)
			reset_owner(heap, kind, owner);
		g_hash_table_remove(pool->owners, GSIZE_TO_POINTER(key));
		return;
	}
	GHashTableIter iter;
	g_hash_table_iter_init(&iter, pool->owners);
	while (g_hash_table_iter_next(&iter, NULL, (void **)&owner)) {
		if (owner->key >> THREAD_SHIFT == key >> THREAD_SHIFT) {
			reset_owner(heap, kind, owner);
			g_hash_table_iter_remove(&iter);
		}
	}
}

static uint8_t find_enclosing(const struct heap *heap, uint32_t node, uint8_t only, bool passes_signals)
{
	for (; heap_kind_count(heap) > HEAP_FIRST_POOL && node != STACK_ROOT;
	     node = stack_tree_node(&heap->stacks, node)->parent) {
		const struct location *location =
			catalog_location(heap->catalog, stack_tree_node(&heap->stacks, node)->location);
		uint8_t pool = location->marks ? signature_of(location->marks)->pool : 0;
		if (pool && (!only || pool == only))
			return pool;
		if (location->ends_handler && !passes_signals)
			break;
	}
	return 0;
}

uint8_t pools_enclosing(const struct heap *heap, uint32_t node, uint8_t only)
{
	return find_enclosing(heap, node, only, false);
}

/** A pool's first segment is often made before, or outside, its alloc function. */
static void find_segment(struct heap *heap, size_t kind, remote_addr address, remote_addr instance)
{
	struct pool_heap *pool = pool_of(heap, kind);
	if (range_contains(pool->segment, address))
		return;
	const struct pending_block *found =
		g_tree_lookup(heap->mappings, &(struct pending_block){ address, { 1, 0 } });
	struct pending_block holder =
		found ? *found : (struct pending_block){ instance, live_table_get(&heap->live, instance) };
	pool->segment = (struct remote_range){ holder.address, holder.address + holder.block.size_bytes };
	if (!holder.block.cohort || !range_contains(pool->segment, address))
		return;
	uint32_t site = cohort_at(heap, holder.block.cohort)->site;
	site_set_finding(heap, site, SITE_SEGMENT_OF,
			 heap_site(heap, site).counters[SITE_SEGMENT_OF] | 1U << kind);
}

/** A caller may leave anything in the upper half of an int's register, and then the block cannot be that large.
 */
uint64_t heap_size_of_call(struct heap *heap, const struct probe_spec *spec, const uint64_t *given,
			   remote_addr address)
{
	uint64_t size_bytes = MIN(spec_size(spec, given), MAX_BLOCK_BYTES);
	if (size_bytes <= UINT32_MAX || !signature_of(spec)->pool)
		return size_bytes;
	struct pool_heap *pool = pool_of(heap, HEAP_FIRST_POOL + signature_of(spec)->pool - 1U);
	pool->takes_ints =
		pool->takes_ints ||
		(address &&
		 lookout_overruns(heap->lookout, (struct remote_range){ address, address + size_bytes }));
	uint64_t args[ARCH_MAX_ARGS] = {};
	for (size_t i = 0; i < spec->arg_count; i++)
		args[i] = (uint32_t)given[i];
	return pool->takes_ints ? MIN(spec_size(spec, args), MAX_BLOCK_BYTES) : size_bytes;
}

void pools_apply(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane, uint32_t node)
{
	const struct signature *signature = signature_of(event->spec);
	size_t kind = HEAP_FIRST_POOL + signature->pool - 1U;
	struct pool_heap *pool = pool_of(heap, kind);
	struct thread_record *thread = thread_at(heap, lane->thread);
	uint64_t key = owner_key(heap, kind, event, lane);
	remote_addr old = signature->block ? event_arg(event, signature->block) : 0;
	if (signature->operation == OP_RESET) {
		reset(heap, kind, key, signature->owner);
		return;
	}
	if (event->kind == EVENT_ENTRY) {
		struct live_block block = live_table_take(&pool->live, old);
		key = delist(pool, old, key);
		if (block.cohort && signature->operation == OP_RESIZE && !thread->resizing.block.cohort)
			thread->resizing = (struct pool_resize){ old, block, key, (uint8_t)kind };
		else if (block.cohort)
			block_end(heap, kind, old, block, 1);
		return;
	}
	uint32_t site = GPOINTER_TO_UINT(g_hash_table_lookup(pool->sites, GUINT_TO_POINTER(node)));
	if (!site) {
		site = pools_enclosing(heap, node, signature->pool) ? NO_SITE
								    : site_new(heap, kind, node, lane);
		g_hash_table_insert(pool->sites, GUINT_TO_POINTER(node), GUINT_TO_POINTER(site));
	}
	if (site == NO_SITE)
		return;
	remote_addr address = event->args[event->spec->arg_count];
	uint64_t size_bytes = heap_size_of_call(heap, event->spec, event->args, address);
	struct live_block block = {};
	heap->totals[kind].failed_calls += !address && size_bytes;
	// A signal handler's call does not end a resize that it has interrupted.
	if (thread->resizing.block.cohort && thread->resizing.kind == kind &&
	    (thread->resizing.address == old || !find_enclosing(heap, node, signature->pool, true))) {
		struct pool_resize resize = thread->resizing;
		thread->resizing.block.cohort = 0;
		key = signature->owner ? key : resize.key;
		if (address || !size_bytes || resize.address != old) {
			block_end(heap, kind, resize.address, resize.block, 1);
		} else {
			block = resize.block;
			address = old;
		}
	}
	if (!address)
		return;
	if (!block.cohort)
		block = block_make(heap, kind, site, lane->thread, address, size_bytes, 1);
	struct live_block replaced = live_table_put(&pool->live, address, block);
	if (replaced.cohort) {
		heap->totals[kind].unseen_frees += replaced.size_bytes != 0;
		block_end(heap, kind, 0, replaced, 1);
		delist(pool, address, 0);
	}
	if (spec_of(heap, kind)->resets)
		enlist(pool, key, address);
	find_segment(heap, kind, address, signature->owner ? event_arg(event, signature->owner) : 0);
}
