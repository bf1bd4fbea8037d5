/* Turns events into changes of the model. */
#include "heap/model.h"

#include <string.h>

enum { PREFETCH_DISTANCE = 12 };

struct heap *heap_new(const struct catalog *catalog)
{
	struct heap *heap = g_new0(struct heap, 1);
	heap->catalog = catalog;
	// Number 0 of each stands for none.
	heap->site_count = heap->cohort_count = heap->histogram_count = 1;
	segment_reserve(&heap->sites, sizeof(struct site));
	segment_reserve(&heap->cohorts, sizeof(struct cohort));
	stack_tree_init(&heap->stacks);
	live_table_init(&heap->live, LIVE_SHARD_BITS);
	threads_init(heap);
	mappings_init(heap);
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
	copy->changed_sites = (struct segment){ 0 };
	uint32_t *changed = segment_reserve(&copy->changed_sites, heap->site_count * sizeof *changed);
	copy->changed_count = 0;
	for (uint32_t id = 1; id < heap->site_count; id++) {
		site_at(copy, id)->changed = true;
		changed[copy->changed_count++] = id;
	}
	live_table_copy(&copy->live, &heap->live);
	mappings_copy(copy, heap);
	threads_copy_as_ended(copy, heap);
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
	g_free(heap);
}

/** Brings the lane's stack up to date with a return, and gives its innermost node. */
static inline uint32_t follow_stack(struct heap *heap, struct heap_lane *lane, const struct raw_event *event,
				    uint32_t location_count)
{
	uint32_t *path = lane->nodes + event->kept;
	uint32_t node = *path;
	for (uint32_t i = event->fresh; i-- > 0;) {
		uint32_t location = ((const volatile uint32_t *)event->frames)[i];
		if (G_UNLIKELY(location - 1 >= location_count - 1)) {
			location = LOCATION_UNWINDING_FAILED;
			heap->damaged_events++;
		}
		*++path = node = stack_tree_child(&heap->stacks, node, location);
	}
	return node;
}

static inline void allocate(struct heap *heap, const struct heap_lane *lane, uint32_t node, remote_addr address,
			    uint64_t size_bytes)
{
	uint32_t site = stack_tree_node(&heap->stacks, node)->site;
	if (G_UNLIKELY(!site))
		site = stack_tree_node(&heap->stacks, node)->site =
			site_new(heap, HEAP_MALLOC, node, node ? lane->nodes[1] : 0);
	struct live_block block =
		block_make(heap, HEAP_MALLOC, site, lane->thread, address, MIN(size_bytes, LIVE_VALUE_MASK));
	struct live_block replaced = live_table_put(&heap->live, address, block);
	if (G_UNLIKELY(replaced.cohort)) {
		heap->totals[HEAP_MALLOC].unseen_frees++;
		block_end(heap, HEAP_MALLOC, 0, replaced);
	}
}

static inline void release(struct heap *heap, const struct heap_lane *lane, remote_addr address,
			   struct live_block block)
{
	if (!block.cohort)
		return;
	struct thread_record *thread = thread_at(heap, lane->thread);
	thread->changed = true;
	thread->view.counters[THREAD_FREES]++;
	block_end(heap, HEAP_MALLOC, address, block);
}

static void begin_resize(struct heap *heap, const struct heap_lane *lane, remote_addr address)
{
	struct live_block block = live_table_take(&heap->live, address);
	if (!block.cohort)
		return;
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
	return (struct live_block){ 0 };
}

static inline remote_addr result_of(const struct raw_event *event)
{
	return event->args[event->spec->arg_count + (event->spec->pointee_arg != NO_ARG)];
}

static inline uint64_t size_of(const struct raw_event *event, const struct signature *signature)
{
	uint64_t size_bytes = event_arg(event, signature->size);
	if (signature->count &&
	    __builtin_mul_overflow(size_bytes, event_arg(event, signature->count), &size_bytes))
		return UINT64_MAX;
	return size_bytes;
}

static inline void apply_return(struct heap *heap, const struct raw_event *event, const struct heap_lane *lane,
				uint32_t node)
{
	const struct signature *signature = signature_of(event->spec);
	remote_addr result = result_of(event);
	uint64_t size_bytes = size_of(event, signature);
	if (signature->operation != OP_ALLOC) {
		remote_addr old = event_arg(event, signature->block);
		if (signature->operation == OP_RESIZE) {
			struct live_block block = take_pending(thread_at(heap, lane->thread), old);
			if (result || size_bytes == 0 || signature->null_frees)
				release(heap, lane, old, block);
			else if (block.cohort && (block = live_table_put(&heap->live, old, block)).cohort)
				block_end(heap, HEAP_MALLOC, 0, block);
		} else if (result && result >= size_bytes) {
			release(heap, lane, old, live_table_take(&heap->live, old));
			result = old;
		} else {
			result = 0;
		}
	}
	if (G_LIKELY(result))
		allocate(heap, lane, node, result, size_bytes);
}

static inline void apply(struct heap *heap, const struct raw_event *event, uint32_t location_count)
{
	if (G_UNLIKELY(event->kind >= EVENT_LANE_OPENS)) {
		if (event->kind == EVENT_LANE_OPENS)
			threads_open_lane(heap, event->lane, (uint32_t)event->args[0]);
		else
			threads_close_lane(heap, event->lane, (const char *)event->args);
		return;
	}
	struct heap_lane *lane = heap->lanes->pdata[event->lane];
	const struct signature *signature = signature_of(event->spec);
	if (signature->operation == OP_FREE) {
		remote_addr address = event_arg(event, signature->block);
		release(heap, lane, address, live_table_take(&heap->live, address));
		return;
	}
	uint32_t node =
		event->kind == EVENT_RETURN ? follow_stack(heap, lane, event, location_count) : STACK_ROOT;
	if (G_UNLIKELY(signature->operation >= OP_MAP))
		mappings_apply(heap, event, lane, node);
	else if (event->kind == EVENT_RETURN)
		apply_return(heap, event, lane, node);
	else
		begin_resize(heap, lane, event_arg(event, signature->block));
}

static inline void prefetch_block(const struct heap *heap, const struct raw_event *event)
{
	if (G_LIKELY(event->kind <= EVENT_RETURN))
		live_table_prefetch(&heap->live,
				    event->args[event->kind == EVENT_RETURN ? event->spec->arg_count : 0]);
}

void heap_apply(struct heap *heap, const struct raw_event *events, size_t count, uint64_t now_ms)
{
	heap->now_ms = now_ms;
	uint32_t location_count = catalog_location_count(heap->catalog);
	for (size_t i = 0; i < MIN(count, PREFETCH_DISTANCE); i++)
		prefetch_block(heap, &events[i]);
	for (size_t i = 0; i < count; i++) {
		if (i + PREFETCH_DISTANCE < count)
			prefetch_block(heap, &events[i + PREFETCH_DISTANCE]);
		apply(heap, &events[i], location_count);
	}
}

void heap_end_program(struct heap *heap, uint64_t now_ms)
{
	heap->now_ms = now_ms;
	for (guint lane = 0; lane < heap->lanes->len; lane++)
		if (heap->lanes->pdata[lane])
			threads_close_lane(heap, (uint16_t)lane, NULL);
	for (uint32_t id = 1; id < heap->cohort_count; id++) {
		const struct cohort *cohort = cohort_at(heap, id);
		if (!cohort->site)
			continue;
		struct site *site = site_at(heap, cohort->site);
		site_touch(heap, site, cohort->site, &heap->totals[site->heap]);
		site->lifetime_ms += cohort->live_blocks * (now_ms - cohort->born_ms);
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
		thread->changed = true;
		if (thread->unlisted)
			threads_unlist(heap, i);
	}
	live_table_clear(&heap->live);
	live_table_init(&heap->live, LIVE_SHARD_BITS);
	g_tree_remove_all(heap->mappings);
}

const struct heap_totals *heap_totals(const struct heap *heap, enum heap_kind kind)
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
