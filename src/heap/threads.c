/* Totals for each thread. Their number does not grow with time: most ended threads are summed in one record. */
#include "heap/model.h"

#include <string.h>

enum { ENDED_SUM = 0, MAX_LISTED_ENDED = 1024 };

static void thread_clear(void *data)
{
	struct thread_record *thread = data;
	if (thread->unmapping)
		g_array_unref(thread->unmapping);
}

static void lane_free(void *lane)
{
	if (lane)
		g_free(((struct heap_lane *)lane)->memos);
	g_free(lane);
}

void threads_init(struct heap *heap)
{
	heap->threads = g_array_new(FALSE, TRUE, sizeof(struct thread_record));
	g_array_set_clear_func(heap->threads, thread_clear);
	g_array_set_size(heap->threads, 1);
	thread_at(heap, ENDED_SUM)->view.ended = true;
	heap->living = g_hash_table_new(NULL, NULL);
	heap->free_threads = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	heap->lanes = g_ptr_array_new_with_free_func(lane_free);
}

void threads_clear(struct heap *heap)
{
	g_array_unref(heap->threads);
	g_hash_table_destroy(heap->living);
	g_array_unref(heap->free_threads);
	g_ptr_array_unref(heap->lanes);
}

void threads_unlist(struct heap *heap, uint32_t index)
{
	struct thread_record *thread = thread_at(heap, index), *sum = thread_at(heap, ENDED_SUM);
	for (size_t i = 0; i < THREAD_COUNTERS; i++)
		sum->view.counters[i] += thread->view.counters[i];
	*thread = (struct thread_record){ .view.ended = true };
	g_array_append_val(heap->free_threads, index);
}

/** What was in the middle of being resized or unmapped is still the program's, as far as anyone knows. */
static void end_thread(struct heap *heap, uint32_t index)
{
	struct thread_record *thread = thread_at(heap, index);
	thread->view.ended = true;
	thread->pending_count = thread->lane_count = thread->resizing.block.cohort = 0;
	g_clear_pointer(&thread->unmapping, g_array_unref);
	if (heap->listed_ended < MAX_LISTED_ENDED)
		heap->listed_ended++;
	else if (thread->view.counters[THREAD_LIVE_BLOCKS] == 0)
		threads_unlist(heap, index);
	else
		thread->unlisted = true;
}

void threads_copy_as_ended(struct heap *copy, const struct heap *heap)
{
	threads_init(copy);
	g_array_set_size(copy->threads, 0);
	g_array_append_vals(copy->threads, heap->threads->data, heap->threads->len);
	g_array_append_vals(copy->free_threads, heap->free_threads->data, heap->free_threads->len);
	for (guint i = 0; i < copy->threads->len; i++) {
		struct thread_record *thread = thread_at(copy, i);
		thread->unmapping = NULL;
		if (!thread->view.ended)
			end_thread(copy, i);
	}
}

void threads_open_lane(struct heap *heap, uint16_t number, uint32_t tid)
{
	uint32_t index = GPOINTER_TO_UINT(g_hash_table_lookup(heap->living, GUINT_TO_POINTER(tid)));
	if (!index) {
		index = heap->threads->len;
		if (heap->free_threads->len) {
			index = g_array_index(heap->free_threads, uint32_t, 0);
			g_array_remove_index_fast(heap->free_threads, 0);
		} else {
			g_array_set_size(heap->threads, index + 1);
		}
		*thread_at(heap, index) =
			(struct thread_record){ .view.tid = tid, .serial = ++heap->thread_serial };
		g_hash_table_insert(heap->living, GUINT_TO_POINTER(tid), GUINT_TO_POINTER(index));
	}
	thread_at(heap, index)->lane_count++;
	struct heap_lane *lane = g_new(struct heap_lane, 1);
	lane->thread = index;
	lane->depth = 0;
	lane->memos = NULL;
	lane->latest = lane->nodes[0] = STACK_ROOT;
	g_ptr_array_set_size(heap->lanes, MAX((int)heap->lanes->len, number + 1));
	heap->lanes->pdata[number] = lane;
}

void threads_close_lane(struct heap *heap, uint16_t number, const char *name)
{
	struct heap_lane *lane = g_steal_pointer(&heap->lanes->pdata[number]);
	struct thread_record *thread = thread_at(heap, lane->thread);
	if (name)
		memcpy(thread->view.name, name, THREAD_NAME_BYTES - 1);
	if (--thread->lane_count == 0) {
		g_hash_table_remove(heap->living, GUINT_TO_POINTER(thread->view.tid));
		if (heap->lookout)
			lookout_thread_ends(heap->lookout, thread->view.tid);
		end_thread(heap, lane->thread);
	}
	lane_free(lane);
}

uint32_t heap_thread_count(const struct heap *heap)
{
	return heap->threads->len;
}

struct thread_view *heap_thread(const struct heap *heap, uint32_t index)
{
	return &thread_at(heap, index)->view;
}

uint64_t heap_own_blocks(const struct heap *heap)
{
	uint64_t count = 0;
	for (guint i = 0; i < heap->threads->len; i++)
		if (thread_at(heap, i)->serial > heap->inherited_serial)
			count += thread_at(heap, i)->view.counters[THREAD_LIVE_BLOCKS];
	return count;
}

uint64_t heap_thread_events(const struct heap *heap, uint32_t tid)
{
	uint64_t count = 0;
	for (guint i = 0; i < heap->threads->len; i++) {
		const struct thread_view *thread = &thread_at(heap, i)->view;
		count += thread->tid == tid ? thread->counters[THREAD_CALLS] + thread->counters[THREAD_FREES]
					    : 0;
	}
	return count;
}

bool heap_is_moving_a_block(const struct heap *heap)
{
	for (guint i = 0; i < heap->threads->len; i++)
		if (thread_at(heap, i)->pending_count)
			return true;
	return false;
}

uint32_t heap_last_stack(const struct heap *heap, uint32_t tid)
{
	for (guint i = 0; i < heap->lanes->len; i++) {
		const struct heap_lane *lane = heap->lanes->pdata[i];
		if (lane && thread_at(heap, lane->thread)->view.tid == tid)
			return lane->latest;
	}
	return STACK_ROOT;
}
