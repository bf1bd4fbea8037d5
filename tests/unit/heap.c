/* Random events through the model and the recording, against a model that is too simple to be wrong. */
#include "allocators/entry_points.h"
#include "snapshot/writer.h"
#include "support/support.h"

enum { SITES = 12, THREADS = 3, ADDRESSES = 200, STEPS = 20000, SNAPSHOTS = 10 };

struct naive_block {
	uint64_t size, born_ms;
	int site, thread;
	bool live;
};

struct naive {
	struct naive_block blocks[ADDRESSES];
	uint64_t sites[SITES][SITE_COUNTERS];
	int last_made[THREADS];
	uint64_t live_bytes, peak_bytes;
};

static void naive_free(struct naive *naive, int address)
{
	struct naive_block *block = &naive->blocks[address];
	uint64_t *site = naive->sites[block->site];
	site[SITE_LIVE_BLOCKS]--;
	site[SITE_LIVE_BYTES] -= block->size;
	site[SITE_TEMPORARY] += naive->last_made[block->thread] == address;
	naive->live_bytes -= block->size;
	block->live = false;
}

static void naive_make(struct naive *naive, int address, struct naive_block block)
{
	uint64_t *site = naive->sites[block.site];
	naive->blocks[address] = block;
	naive->last_made[block.thread] = address;
	site[SITE_CALLS]++;
	site[SITE_BYTES] += block.size;
	site[SITE_LARGEST] = MAX(site[SITE_LARGEST], block.size);
	site[SITE_LIVE_BLOCKS]++;
	site[SITE_LIVE_BYTES] += block.size;
	site[SITE_PEAK_BYTES] = MAX(site[SITE_PEAK_BYTES], site[SITE_LIVE_BYTES]);
	naive->live_bytes += block.size;
	for (int i = 0; naive->live_bytes > naive->peak_bytes && i < SITES; i++)
		naive->sites[i][SITE_BYTES_AT_PEAK] = naive->sites[i][SITE_LIVE_BYTES];
	naive->peak_bytes = MAX(naive->peak_bytes, naive->live_bytes);
}

static void feed(struct heap *heap, const struct signature *signature, enum event_kind kind,
		 const struct naive_block *call, const uint64_t *args)
{
	// A site is told by its depth.
	uint32_t frames[SITES];
	for (int i = 0; i < SITES; i++)
		frames[i] = LOCATION_UNWINDING_FAILED;
	const struct raw_event event = { .spec = signature ? &signature->spec : NULL,
					 .args = args,
					 .frames = frames,
					 .lane = (uint16_t)call->thread,
					 .fresh = (uint16_t)(call->site + 1),
					 .kind = kind };
	heap_apply(heap, &event, 1, call->born_ms);
}

static uint64_t address_of(int index)
{
	return 0x1000 + 16 * (uint64_t)index;
}

static void take_step(struct heap *heap, struct naive *naive, GRand *random, uint64_t now_ms)
{
	int at = g_rand_int_range(random, 0, ADDRESSES), to = g_rand_int_range(random, 0, ADDRESSES);
	struct naive_block call = { 1 + (g_rand_int(random) >> g_rand_int_range(random, 18, 32)), now_ms,
				    g_rand_int_range(random, 0, SITES), g_rand_int_range(random, 0, THREADS),
				    true };
	// Some sites are seldom used, so that snapshots pass them by.
	call.site = g_rand_int_range(random, 0, 500) ? call.site % 6 : call.site;
	if (!naive->blocks[at].live) {
		feed(heap, &sig_malloc, EVENT_RETURN, &call, (uint64_t[]){ call.size, address_of(at) });
		naive_make(naive, at, call);
	} else if (naive->blocks[at].site >= 6 && g_rand_int_range(random, 0, 20)) {
		return;
	} else if (g_rand_boolean(random)) {
		feed(heap, &sig_free, EVENT_ENTRY, &call, (uint64_t[]){ address_of(at) });
		naive_free(naive, at);
	} else {
		bool fails = to != at && naive->blocks[to].live;
		const uint64_t args[] = { address_of(at), call.size, fails ? 0 : address_of(to) };
		feed(heap, &sig_realloc, EVENT_ENTRY, &call, args);
		feed(heap, &sig_realloc, EVENT_RETURN, &call, args);
		if (!fails) {
			naive_free(naive, at);
			naive_make(naive, to, call);
		}
	}
}

static void assert_same(const struct snapshot *snap, const struct naive *naive)
{
	assert_int_equal(facts_number(snap->facts, "heaps.malloc.peak_bytes"), naive->peak_bytes);
	uint64_t live_bytes = 0;
	for (guint i = 0; i < snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(snap, sites, snapshot_site, i);
		int number = SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->depth - 1;
		for (size_t counter = 0; counter <= SITE_TEMPORARY; counter++)
			assert_int_equal(site->counters[counter], naive->sites[number][counter]);
		uint64_t oldest_ms = UINT64_MAX, calls[SIZE_CLASSES], sum = 0;
		for (const struct naive_block *block = naive->blocks; block < naive->blocks + ADDRESSES;
		     block++)
			oldest_ms = block->live && block->site == number ? MIN(oldest_ms, block->born_ms)
									 : oldest_ms;
		if (oldest_ms != UINT64_MAX)
			assert_in_range(site->counters[SITE_OLDEST_MS], oldest_ms - MIN(oldest_ms, 99),
					oldest_ms);
		snapshot_class_calls(snap, site, calls);
		for (size_t class = 0; class < SIZE_CLASSES; class++)
			sum += calls[class];
		assert_int_equal(sum, site->counters[SITE_CALLS]);
		live_bytes += site->counters[SITE_LIVE_BYTES];
	}
	assert_int_equal(live_bytes, naive->live_bytes);
}

static void record_random_run(guint32 seed, struct naive *history)
{
	g_autoptr(GRand) random = g_rand_new_with_seed(seed);
	g_autoptr(GArray) no_files = g_array_new(FALSE, FALSE, sizeof(struct debug_file));
	struct catalog *catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, no_files);
	struct heap *heap = heap_new(catalog, (struct heap_setup){});
	struct drafter *drafter = drafter_new(catalog);
	struct writer *writer = writer_new();
	unlink(RECORDING);
	struct writer_file *file = writer_open(writer, recording_create(RECORDING, NAME_AS_GIVEN, NULL));
	struct naive naive = { .last_made = { -1, -1, -1 } };
	for (int thread = 0; thread < THREADS; thread++)
		feed(heap, NULL, EVENT_LANE_OPENS, &(struct naive_block){ .thread = thread },
		     (uint64_t[]){ INT32_MAX - (uint64_t)thread });
	for (int step = 1; step <= STEPS; step++) {
		take_step(heap, &naive, random, (uint64_t)step / 2);
		if (step % (STEPS / SNAPSHOTS))
			continue;
		*history++ = naive;
		json_auto_t *facts = json_pack("{so}", "heaps", draft_heap_facts(heap));
		drafters_note_changes(heap, &drafter, 1);
		writer_write(writer, file, drafter_take(drafter, heap, facts));
	}
	writer_free(writer);
	drafter_free(drafter);
	heap_free(heap);
	catalog_free(catalog);
}

TEST(every_snapshot_equals_the_naive_model)
{
	static struct naive history[SNAPSHOTS];
	for (guint32 seed = 0; seed < 20; seed++) {
		record_random_run(seed, history);
		for (long i = 0; i < SNAPSHOTS; i++) {
			g_autoptr(snapshot) snap = recording_read(RECORDING, i, NULL, NULL, NULL);
			assert_non_null(snap);
			assert_same(snap, &history[i]);
		}
	}
}

TEST(no_cut_or_changed_byte_gives_wrong_figures)
{
	static struct naive history[SNAPSHOTS];
	record_random_run(1, history);
	g_autofree uint8_t *bytes = NULL;
	size_t size = 0, readable = 0;
	assert_true(g_file_get_contents(RECORDING, (char **)&bytes, &size, NULL));
	for (size_t at = 0; at < size; at++) {
		g_autoptr(snapshot) cut = recording_parse(bytes, at, SNAPSHOT_LAST, NULL, NULL, NULL);
		bytes[at] ^= (uint8_t)(1 << at % 8);
		g_autoptr(snapshot) changed = recording_parse(bytes, size, SNAPSHOT_LAST, NULL, NULL, NULL);
		bytes[at] ^= (uint8_t)(1 << at % 8);
		if (cut)
			assert_same(cut, &history[cut->index]);
		if (changed) {
			assert_same(changed, &history[changed->index]);
			assert_true(changed->cut_short || changed->index == SNAPSHOTS - 1);
		}
		readable += cut != NULL;
	}
	assert_true(readable > size / 2);
}

TEST(size_classes_end_at_powers_of_two)
{
	assert_int_equal(size_class_of(0), 0);
	for (unsigned class = 0; class < SIZE_CLASSES - 1; class++) {
		assert_int_equal(size_class_of(16ULL << class), class);
		assert_int_equal(size_class_of((16ULL << class) + 1), class + 1);
	}
	assert_int_equal(size_class_of(UINT64_MAX), SIZE_CLASSES - 1);
}

TEST(a_stack_is_recalled_after_its_site_has_been_reclaimed)
{
	g_autoptr(GArray) no_files = g_array_new(FALSE, FALSE, sizeof(struct debug_file));
	struct catalog *catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, no_files);
	struct heap *heap = heap_new(catalog, (struct heap_setup){});
	const struct naive_block other = { .site = 4 };
	const uint64_t args[] = { 10, address_of(0) };
	feed(heap, NULL, EVENT_LANE_OPENS, &other, (uint64_t[]){ INT32_MAX });
	feed(heap, &sig_malloc, EVENT_RETURN, &other, (uint64_t[]){ 1, address_of(1) });
	struct raw_event event = { .spec = &sig_malloc.spec,
				   .args = args,
				   .frames = (uint32_t[]){ LOCATION_UNWINDING_FAILED, LOCATION_TOO_DEEP },
				   .fresh = 2,
				   .memo = MEMO_STORES | 7,
				   .kind = EVENT_RETURN };
	heap_apply(heap, &event, 1, 0);
	feed(heap, &sig_free, EVENT_ENTRY, &other, args + 1);
	feed(heap, &sig_malloc, EVENT_RETURN, &(struct naive_block){ .site = 6 },
	     (uint64_t[]){ 1, address_of(2) });
	g_array_unref(heap_reclaim(heap));
	event.fresh = 0;
	event.memo = MEMO_RECALLS | 7;
	heap_apply(heap, &event, 1, 0);

	struct site_view site = heap_site(heap, heap_site_count(heap));
	const struct stack_node *node = stack_tree_node(heap_stacks(heap), site.node);
	assert_int_equal(site.counters[SITE_LIVE_BYTES], 10);
	assert_int_equal(stack_tree_node(heap_stacks(heap), node->parent)->location, LOCATION_TOO_DEEP);
	assert_int_equal(heap_totals(heap, HEAP_MALLOC)->calls_by_ending[STACK_TOO_DEEP], 2);
	heap_free(heap);
	catalog_free(catalog);
}

TEST(blocks_from_after_a_seal_are_younger_than_it)
{
	g_autoptr(GArray) no_files = g_array_new(FALSE, FALSE, sizeof(struct debug_file));
	struct catalog *catalog = catalog_new(LOCATION_FIRST, LOCATION_LIMIT, no_files);
	struct heap *heap = heap_new(catalog, (struct heap_setup){});
	const struct naive_block call = { .born_ms = 500 };
	feed(heap, NULL, EVENT_LANE_OPENS, &call, (uint64_t[]){ 1 });
	feed(heap, &sig_malloc, EVENT_RETURN, &call, (uint64_t[]){ 8, address_of(0) });
	uint64_t sealed_ms = heap_seal(heap);
	feed(heap, &sig_malloc, EVENT_RETURN, &call, (uint64_t[]){ 8, address_of(1) });
	assert_true(heap_site(heap, 1).counters[SITE_OLDEST_MS] < sealed_ms);
	assert_true(heap_site(heap, 1).counters[SITE_NEWEST_MS] >= sealed_ms);
	heap_free(heap);
	catalog_free(catalog);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(every_snapshot_equals_the_naive_model),
		CASE(no_cut_or_changed_byte_gives_wrong_figures),
		CASE(blocks_from_after_a_seal_are_younger_than_it),
		CASE(size_classes_end_at_powers_of_two),
		CASE(a_stack_is_recalled_after_its_site_has_been_reclaimed),
	};
	return RUN_CASES(cases);
}
