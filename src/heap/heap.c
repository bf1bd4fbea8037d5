/* Turns events into changes of the model. */
#include "heap/model.h"

#include <string.h>

enum { PREFETCH_DISTANCE = 24 };

/** The block that an event is about. */
struct place {
	remote_addr address;
	uint64_t hash;
};

static void make_indexes(struct heap *heap)
{
	for (size_t kind = 0; kind < HEAP_KINDS; kind++)
		heap->other_sites[kind] = g_hash_table_new(NULL, NULL);
	heap->findings = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	heap->contexts = g_hash_table_new_full(NULL, NULL, NULL, g_free);
	heap->discards = g_hash_table_new_full(NULL, NULL, NULL, (GDestroyNotify)g_array_unref);
	heap->lookout = NULL;
	extents_init(&heap->extents);
}

struct heap *heap_new(const struct catalog *catalog, struct heap_setup setup)
{
	struct heap *heap = g_new0(struct heap, 1);
	heap->catalog = catalog;
	heap->setup = setup;
	// Number 0 of each stands for none.
	heap->site_count = heap->cohort_count = heap->histogram_count = 1;
	segment_reserve(&heap->sites, sizeof(struct site));
	segment_reserve(&heap->cohorts, sizeof(struct cohort));
	stack_tree_init(&heap->stacks);
	live_table_init(&heap->live, LIVE_SHARD_BITS);
	make_indexes(heap);
	threads_init(heap);
	mappings_init(heap);
	pools_init(heap);
	return heap;
}

struct heap *heap_fork(const struct heap *heap)
{
	struct heap *copy = g_memdup2(heap, sizeof *heap);
	copy->stacks = stack_tree_copy(&heap->stacks);
	copy->sites = segment_copy(&heap->sites, heap->site_count * sizeof(struct site));
	copy->histograms =
		segment_copy(&heap->histograms, MIN(heap->histograms.size_bytes,
						    heap->histogram_count * sizeof(uint64_t[SIZE_CLASSES])));
	copy->cohorts = segment_copy(&heap->cohorts, heap->cohort_count * sizeof(struct cohort));
	copy->changed_sites = (struct segment){};
	make_indexes(copy);
	sites_change_all(copy);
	for (uint32_t id = 1; id < heap->site_count; id++) {
		struct site *site = site_at(copy, id);
		bool had_findings = site->has_findings;
		site->has_findings = site->has_past_losses = false;
		if (had_findings)
			site_set_finding(copy, id, SITE_SEGMENT_OF,
					 heap_site(heap, id).counters[SITE_SEGMENT_OF]);
		if (site->heap != HEAP_MALLOC)
			g_hash_table_insert(copy->other_sites[site->heap], GUINT_TO_POINTER(site->node),
					    GUINT_TO_POINTER(id));
	}
	for (GTreeNode *node = g_tree_node_first(heap->extents.mapped); node; node = g_tree_node_next(node))
		extents_inherit(&copy->extents, g_tree_node_key(node));
	live_table_copy(&copy->live, &heap->live);
	mappings_copy(copy, heap);
	pools_copy(copy, heap);
	threads_copy_as_ended(copy, heap);
	copy->inherited_serial = heap->thread_serial;
	return copy;
}

void heap_free(struct heap *heap)
{
	if (!heap)
		return;
	stack_tree_clear(&heap->stacks);
	segment_free(&heap->sites);
	segment_free(&heap->changed_sites);
	segment_free(&heap->histograms);
	segment_free(&heap->cohorts);
	live_table_clear(&heap->live);
	threads_clear(heap);
	mappings_clear(heap);
	pools_clear(heap);
	extents_clear(&heap->extents);
	for (size_t kind = 0; kind < HEAP_KINDS; kind++)
		g_hash_table_destroy(heap->other_sites[kind]);
	g_hash_table_destroy(heap->findings);
	g_hash_table_destroy(heap->contexts);
	g_hash_table_destroy(heap->discards);
	g_free(heap);
}

/** Brings the lane's stack up to date with a return, and gives its innermost node. */
static inline uint32_t follow_stack(struct heap *heap, struct heap_lane *lane, const struct raw_event *event,
				    uint32_t location_count)
{
	if (event->memo && G_UNLIKELY(!lane->memos))
		lane->memos = g_new0(uint32_t, RECORDER_MEMOS);
	if (event->memo & MEMO_RECALLS)
		return lane->latest = lane->memos[event->memo % RECORDER_MEMOS];
	uint32_t *path = lane->nodes + event->kept;
	uint32_t node = *path;
	lane->depth = (uint32_t)event->kept + event->fresh;
	for (uint32_t i = event->fresh; i-- > 0;) {
		uint32_t location = ((const volatile uint32_t *)event->frames)[i];
		if (G_UNLIKELY(location - 1 >= location_count - 1)) {
			location = LOCATION_UNWINDING_FAILED;
			heap->damaged_events++;
		}
		*++path = node = stack_tree_child(&heap->stacks, node, location);
	}
	if (event->memo)
		lane->memos[event->memo % RECORDER_MEMOS] = node;
	return lane->latest = node;
}

/** Counts the end of a block of the malloc heap, and returns how many it stood for. */
static inline uint64_t end_block(struct heap *heap, remote_addr address, struct live_block block)
{
	if (G_LIKELY(!heap->setup.sample_bytes)) {
		block_end(heap, HEAP_MALLOC, address, block, 1);
		return 1;
	}
	uint64_t weight = block_weight(heap, &block);
	block_end(heap, HEAP_MALLOC, 0, block, weight);
	return weight;
}

void heap_drop_block(struct heap *heap, remote_addr address)
{
	struct live_block block = live_table_take(&heap->live, address);
	if (block.cohort)
		end_block(heap, 0, block);
}

static struct live_block make_sample(struct heap *heap, uint32_t site, uint32_t thread, remote_addr address,
				     uint64_t size_bytes)
{
	double weight = sample_weight(heap, size_bytes);
	// Steps of the golden ratio are evenly spread, and the same in each run.
	heap->random += ARCH_MULTIPLIER;
	bool rounds_up = (double)heap->random / 0x1p64 < weight - floor(weight);
	struct live_block block =
		block_make(heap, HEAP_MALLOC, site, thread, address, size_bytes, (uint64_t)weight + rounds_up);
	block.size_bytes |= rounds_up ? ROUNDED_UP : 0;
	return block;
}

static inline void allocate(struct heap *heap, const struct heap_lane *lane, uint32_t node, struct place place,
			    uint64_t size_bytes)
{
	uint32_t site = stack_tree_node(&heap->stacks, node)->site;
	if (G_UNLIKELY(!site))
		site = stack_tree_node(&heap->stacks, node)->site = site_new(heap, HEAP_MALLOC, node, lane);
	size_bytes = MIN(size_bytes, MAX_BLOCK_BYTES);
	struct live_block block =
		G_UNLIKELY(heap->setup.sample_bytes)
			? make_sample(heap, site, lane->thread, place.address, size_bytes)
			: block_make(heap, HEAP_MALLOC, site, lane->thread, place.address, size_bytes, 1);
	struct live_block replaced = live_table_put_hashed(&heap->live, place.address, place.hash, block);
	if (G_UNLIKELY(replaced.cohort)) {
		heap->totals[HEAP_MALLOC].unseen_frees++;
		end_block(heap, 0, replaced);
	}
}

static inline void release(struct heap *heap, const struct heap_lane *lane, remote_addr address,
			   struct live_block block)
{
	if (block.cohort) {
		uint64_t weight = end_block(heap, address, block);
		thread_at(heap, lane->thread)->view.counters[THREAD_FREES] += weight;
	}
}

static void begin_resize(struct heap *heap, const struct heap_lane *lane, remote_addr address,
			 struct live_block block)
{
	struct thread_record *thread = thread_at(heap, lane->thread);
	if (G_UNLIKELY(thread->pending_count == MAX_PENDING_RESIZES)) {
		// Its return was never reported, since it was inside another probed call.
		release(heap, lane, 0, thread->pending[0].block);
		memmove(thread->pending, thread->pending + 1,
			--thread->pending_count * sizeof *thread->pending);
	}
	thread->pending[thread->pending_count++] = (struct pending_block){ address, block };
}

static inline struct live_block take_pending(struct thread_record *thread, remote_addr address)
{
	for (uint32_t i = thread->pending_count; i-- > 0;) {
		if (thread->pending[i].address == address) {
			struct live_block block = thread->pending[i].block;
			thread->pending[i] = thread->pending[--thread->pending_count];
			return block;
		}
	}
	return (struct live_block){};
}

/** Returns whether the call has given a block at @place. */
static inline bool end_resize(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
			      struct place *place, uint64_t size_bytes)
{
	const struct signature *signature = signature_of(event->spec);
	remote_addr old = event_arg(event, signature->block);
	if (signature->operation == OP_RESIZE) {
		struct live_block block = take_pending(thread_at(heap, lane->thread), old);
		if (place->address || size_bytes == 0 || signature->null_frees)
			release(heap, lane, old, block);
		else if (block.cohort && (block = live_table_put(&heap->live, old, block)).cohort)
			end_block(heap, 0, block);
		return true;
	}
	if (!place->address || place->address < size_bytes)
		return false;
	release(heap, lane, old, live_table_take(&heap->live, old));
	*place = (struct place){ old, live_hash(old) };
	return true;
}

[[gnu::noinline]] static void apply_rare(struct heap *heap, const struct raw_event *event,
					 uint32_t location_count)
{
	if (event->kind == EVENT_LANE_OPENS) {
		threads_open_lane(heap, event->lane, (uint32_t)event->args[0]);
	} else if (event->kind == EVENT_LANE_CLOSES) {
		threads_close_lane(heap, event->lane, (const char *)event->args);
	} else {
		struct heap_lane *lane = heap->lanes->pdata[event->lane];
		uint32_t node = event->kind == EVENT_RETURN ? follow_stack(heap, lane, event, location_count)
							    : STACK_ROOT;
		(signature_of(event->spec)->pool ? pools_apply : mappings_apply)(heap, event, lane, node);
	}
}

static inline bool is_rare(const struct raw_event *event)
{
	return G_UNLIKELY(event->kind >= EVENT_LANE_OPENS || event->spec->inner);
}

static inline void apply(struct heap *heap, const struct raw_event *event, struct place place,
			 uint32_t location_count)
{
	struct heap_lane *lane = heap->lanes->pdata[event->lane];
	uint8_t operation = signature_of(event->spec)->operation;
	if (event->kind == EVENT_RETURN) {
		uint32_t node = follow_stack(heap, lane, event, location_count);
		uint64_t size_bytes = spec_size(event->spec, event->args);
		if ((G_LIKELY(operation == OP_ALLOC) || end_resize(heap, event, lane, &place, size_bytes)) &&
		    G_LIKELY(place.address))
			allocate(heap, lane, node, place, size_bytes);
		return;
	}
	struct live_block block = live_table_take_hashed(&heap->live, place.address, place.hash);
	// The return of a realloc() that is no sample is not reported.
	if (G_LIKELY(operation == OP_FREE) || heap->setup.sample_bytes)
		release(heap, lane, place.address, block);
	else if (block.cohort)
		begin_resize(heap, lane, place.address, block);
}

static inline struct place place_of(const struct heap *heap, const struct raw_event *event)
{
	const struct probe_spec *spec = event->spec;
	remote_addr address = is_rare(event)
				      ? 0
				      : event->args[event->kind == EVENT_RETURN
							    ? spec->arg_count + (spec->pointee_arg != NO_ARG)
							    : signature_of(spec)->block - ARG0];
	struct place place = { address, live_hash(address) };
	live_table_prefetch(&heap->live, place.hash);
	return place;
}

static void set_time(struct heap *heap, uint64_t now_ms)
{
	heap->now_ms = MAX(now_ms, heap->sealed_ms);
	heap->open_ms = MAX(heap->now_ms - MIN(heap->now_ms, COHORT_MS - 1), heap->sealed_ms);
}

[[gnu::flatten]] void heap_apply(struct heap *heap, const struct raw_event *events, size_t count,
				 uint64_t now_ms)
{
	set_time(heap, now_ms);
	uint32_t location_count = catalog_location_count(heap->catalog);
	struct place places[EVENT_BATCH];
	for (size_t i = 0; i < MIN(count, PREFETCH_DISTANCE); i++)
		places[i] = place_of(heap, &events[i]);
	for (size_t i = 0; i < count; i++) {
		if (i + PREFETCH_DISTANCE < count)
			places[i + PREFETCH_DISTANCE] = place_of(heap, &events[i + PREFETCH_DISTANCE]);
		if (is_rare(&events[i]))
			apply_rare(heap, &events[i], location_count);
		else
			apply(heap, &events[i], places[i], location_count);
	}
}

uint64_t heap_seal(struct heap *heap)
{
	return heap->sealed_ms = heap->now_ms + 1;
}

void heap_end_program(struct heap *heap, uint64_t now_ms, bool keeps_losses)
{
	set_time(heap, now_ms);
	for (guint lane = 0; lane < heap->lanes->len; lane++)
		if (heap->lanes->pdata[lane])
			threads_close_lane(heap, (uint16_t)lane, NULL);
	for (uint32_t id = 1; id < heap->cohort_count; id++) {
		const struct cohort *cohort = cohort_at(heap, id);
		if (!cohort->site)
			continue;
		struct site *site = site_at(heap, cohort->site);
		site_touch(heap, site, cohort->site, &heap->totals[site->heap]);
		site->lifetime_ms += cohort->live_blocks * (heap->now_ms - cohort->born_ms);
		site->live_blocks = site->live_bytes = site->newest_cohort = 0;
	}
	heap->cohort_count = 1;
	heap->free_cohort = 0;
	memset(heap->cohort_cache, 0, sizeof heap->cohort_cache);
	for (size_t kind = 0; kind < HEAP_KINDS; kind++)
		heap->totals[kind].live_blocks = heap->totals[kind].live_bytes = 0;
	for (guint i = 0; i < heap->threads->len; i++) {
		struct thread_record *thread = thread_at(heap, i);
		thread->view.counters[THREAD_LIVE_BLOCKS] = thread->view.counters[THREAD_LIVE_BYTES] = 0;
		if (thread->unlisted)
			threads_unlist(heap, i);
	}
	live_table_clear(&heap->live);
	live_table_init(&heap->live, LIVE_SHARD_BITS);
	g_tree_remove_all(heap->mappings);
	pools_clear(heap);
	pools_init(heap);
	extents_end_program(&heap->extents);
	for (uint32_t id = 1; id < heap->site_count; id++)
		site_end_program(heap, id, keeps_losses);
}

const struct heap_totals *heap_totals(const struct heap *heap, size_t kind)
{
	return &heap->totals[kind];
}

uint64_t heap_take_recent_peak(struct heap *heap)
{
	uint64_t peak_bytes = heap->recent_peak_bytes;
	heap->recent_peak_bytes = heap->totals[HEAP_MALLOC].live_bytes;
	return peak_bytes;
}

uint64_t heap_damaged_events(const struct heap *heap)
{
	return heap->damaged_events;
}

const struct stack_tree *heap_stacks(const struct heap *heap)
{
	return &heap->stacks;
}

void heap_set_lookout(struct heap *heap, struct lookout *lookout)
{
	heap->lookout = lookout;
}

struct extents *heap_extents(struct heap *heap)
{
	return &heap->extents;
}

size_t heap_kind_count(const struct heap *heap)
{
	return HEAP_FIRST_POOL + (heap->setup.pools ? heap->setup.pools->len : 0);
}

const char *heap_name(const struct heap *heap, size_t kind)
{
	return kind == HEAP_MALLOC ? "malloc"
	       : kind == HEAP_MMAP
		       ? "mmap"
		       : ((const struct pool *)heap->setup.pools->pdata[kind - HEAP_FIRST_POOL])->name;
}

unsigned heap_segment_count(const struct heap *heap)
{
	const struct segment *own[] = { &heap->stacks.nodes,  &heap->stacks.pairs, &heap->sites,
					&heap->changed_sites, &heap->histograms,   &heap->cohorts };
	unsigned count = 0;
	for (size_t i = 0; i < G_N_ELEMENTS(own); i++)
		count += own[i]->base != NULL;
	for (size_t kind = 0, entries = 0; kind < heap_kind_count(heap); kind++)
		for (struct live_cursor cursor = {};
		     kind != HEAP_MMAP &&
		     live_table_slice(heap_live_table(heap, kind), &cursor, SIZE_MAX, &entries);)
			count++;
	return count;
}
