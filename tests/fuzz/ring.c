/* Takes its input as what a target has written to a ring, and follows it through the model into a snapshot. */
#include "fuzz/fuzz.h"

#include "allocators/entry_points.h"
#include "probes/ring.h"
#include "snapshot/draft.h"

enum { RING_BYTES = 1 << 15 };

static GArray *all_shapes(void)
{
	static GArray *shapes;
	const struct entry_point *tables[] = { malloc_family, mapping_functions, jemalloc_allocator.extras,
					       mimalloc_allocator.extras };
	for (size_t i = shapes ? G_N_ELEMENTS(tables) : 0; i < G_N_ELEMENTS(tables); i++) {
		shapes = shapes ? shapes : g_array_new(FALSE, FALSE, sizeof(struct event_shape));
		for (const struct entry_point *entry = tables[i]; entry->name; entry++) {
			struct event_shape shape = event_shape_of(&entry->signature->spec);
			g_array_append_val(shapes, shape);
		}
	}
	return shapes;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	// It starts near the end, so that events run on behind the ring.
	const uint64_t start = RING_BYTES - 64;
	g_autofree uint8_t *bytes = g_malloc0(RING_BYTES + RECORDER_MAX_EVENT_BYTES);
	for (size_t i = 0; i < MIN(size, RING_BYTES); i++)
		bytes[(start + i) % RING_BYTES] =
			bytes[MIN(start + i, RING_BYTES + RECORDER_MAX_EVENT_BYTES - 1)] = data[i];
	g_autoptr(GArray) no_files = g_array_new(FALSE, FALSE, sizeof(struct debug_file));
	struct catalog *catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, no_files);
	struct heap *heap = heap_new(catalog, (struct heap_setup){});
	heap_apply(heap, &(struct raw_event){ .args = &(uint64_t){ INT32_MAX }, .kind = EVENT_LANE_OPENS }, 1,
		   0);
	struct ring_reader ring = { .bytes = bytes, .size_bytes = RING_BYTES, .position = start };
	struct raw_event event = {};
	const GArray *shapes = all_shapes();
	for (bool valid = ring_set_end(&ring, start + size); valid && ring.position != ring.end;) {
		valid = ring_next_stamp(&ring) != 1 &&
			ring_take(&ring, (const void *)shapes->data, shapes->len, &event) >= 0;
		heap_apply(heap, &event, valid, ring.position);
	}
	for (enum heap_kind kind = 0; kind < HEAP_KINDS; kind++) {
		uint64_t live_bytes = 0;
		for (uint32_t id = 1; id <= heap_site_count(heap); id++)
			live_bytes += heap_site(heap, id).heap == kind
					      ? heap_site(heap, id).counters[SITE_LIVE_BYTES]
					      : 0;
		g_assert(live_bytes == heap_totals(heap, kind)->live_bytes);
	}
	struct heap *child = heap_fork(heap);
	heap_end_program(heap, ring.position, true);
	struct drafter *drafter = drafter_new(catalog);
	json_auto_t *facts = json_object();
	drafters_note_changes(child, &drafter, 1);
	struct draft *draft = drafter_take(drafter, child, facts);
	g_autoptr(snapshot) snap = snapshot_new();
	g_assert(snapshot_apply(snap, (const uint8_t *)draft->sections->str, draft->sections->len, NULL));
	draft_free(draft);
	drafter_free(drafter);
	heap_free(child);
	heap_free(heap);
	catalog_free(catalog);
	return 0;
}
