#include "snapshot/memory_facts.h"

#include "snapshot/snapshot.h"

#include <inttypes.h>

enum { BRIEF_EXTENTS = 24, ALL_EXTENTS = 10000, BRIEF_CLASSES = 12, BRIEF_MAPPINGS = 60 };

const char *const ledger_row_names[LEDGER_ROWS] = { "live",       "free_pinned", "free_returnable", "metadata",
						    "stacks",     "files",       "other_anonymous", "memspy",
						    "unexplained" };
static const char *const figure_keys[ARENA_FIGURES] = {
	"reserved_bytes",
	"committed_bytes",
	"resident_bytes",
	"active_bytes",
	"dirty_bytes",
	"muzzy_bytes",
	"retained_bytes",
	"metadata_bytes",
	"abandoned_bytes",
	"live_bytes",
	"free_bytes",
	"cached_bytes",
	"pinned_bytes",
	"returnable_bytes",
	"untrimmable_top_bytes",
	"resident_retained_bytes",
	"threads",
	"dirty_decay_ms",
	"muzzy_decay_ms",
	"decay_idle_ms",
};
static const char *const state_names[EXTENT_STATES] = { "active",   "dirty",    "muzzy", "retained",
							"reserved", "metadata", "heap" };
static const char *const area_keys[AREA_FIGURES] = { "kernel_bytes",  "proportional_bytes",
						     "shared_bytes",  "huge_bytes",
						     "hugetlb_bytes", "lazily_freed_bytes",
						     "swapped_bytes", "locked_bytes" };

static json_t *json_address(remote_addr address)
{
	return json_sprintf("0x%" PRIx64, address);
}

/** Keeps the @limit rows of @rows that are highest in @key, in the order that they have. */
static json_t *keep_highest(json_t *rows, const char *key, size_t limit)
{
	while (json_array_size(rows) > limit) {
		size_t lowest = 0;
		for (size_t i = 1; i < json_array_size(rows); i++)
			lowest = facts_number(json_array_get(rows, i), key) <
						 facts_number(json_array_get(rows, lowest), key)
					 ? i
					 : lowest;
		json_array_remove(rows, lowest);
	}
	return rows;
}

static json_t *class_facts(unsigned index, const struct size_class *class, bool has_pages)
{
	json_t *row = json_pack("{so so so}", "size", json_count(class_size(index)), "blocks",
				json_count(class->blocks), "live_bytes", json_count(class->live_bytes));
	if (has_pages)
		json_object_update_new(row,
				       json_pack("{so so}", "resident_bytes", json_count(class->resident_bytes),
						 "pinned_bytes", json_count(class->pinned_bytes)));
	if (class->slabs)
		json_object_update_new(row, json_pack("{so so}", "slabs", json_count(class->slabs), "slots",
						      json_count(class->slots)));
	return row;
}

static int largest_first(const void *left, const void *right)
{
	struct remote_range a = ((const struct extent *)left)->range, b = ((const struct extent *)right)->range;
	return a.end - a.start != b.end - b.start ? (a.end - a.start < b.end - b.start ? 1 : -1)
						  : (a.start > b.start) - (a.start < b.start);
}

static json_t *extents_facts(const struct arena *arena, size_t limit)
{
	g_autoptr(GArray) sorted = g_array_copy(arena->extents);
	g_array_sort(sorted, largest_first);
	json_t *rows = json_array();
	for (guint i = 0; i < MIN(sorted->len, limit); i++) {
		const struct extent *extent = &g_array_index(sorted, struct extent, i);
		json_array_append_new(rows,
				      json_pack("{so so ss}", "address", json_address(extent->range.start),
						"bytes", json_count(extent->range.end - extent->range.start),
						"state", state_names[extent->state]));
	}
	return rows;
}

static void add_hooks(json_t *row, const struct arena *arena, const struct hook_namer *namer)
{
	json_t *hooks = json_object(), *unseen = json_array();
	for (size_t i = 0; i < EXTENT_OPERATIONS; i++) {
		g_autofree char *name = arena->hooks[i] ? namer->name(namer->data, arena->hooks[i]) : NULL;
		json_object_set_new(hooks, operation_names[i], json_text(name));
		if (arena->hooks[i] && namer->sees && !namer->sees(namer->data, arena->hooks[i]))
			json_array_append_new(unseen, json_string(operation_names[i]));
	}
	g_autofree char *table = namer->name(namer->data, arena->hook_table);
	json_object_update_new(row, json_pack("{so so so}", "hook_table", json_text(table), "hooks", hooks,
					      "unseen_hooks", unseen));
}

static json_t *arena_row(const char *allocator, int32_t index)
{
	return json_pack("{ss so ss*}", "allocator", allocator, "index",
			 index >= 0 ? json_integer(index) : json_null(), "name",
			 index == ARENA_MMAPPED   ? "mmapped"
			 : index == ARENA_UNKNOWN ? "unknown"
						  : NULL);
}

static json_t *arena_facts(const struct arena *arena, const char *page_map, const struct hook_namer *namer,
			   bool brief)
{
	json_t *row = arena_row(arena->allocator, arena->index), *classes = json_array();
	for (size_t i = 0; i < ARENA_FIGURES; i++)
		if (arena->figures[i] != FIGURE_UNKNOWN)
			json_object_set_new(row, figure_keys[i], json_integer(arena->figures[i]));
	if (arena->hook_table)
		add_hooks(row, arena, namer);
	bool has_pages = arena->allocator == jemalloc_allocator.name;
	for (unsigned i = 0; i < CLASS_COUNT; i++) {
		const struct size_class *class = &g_array_index(arena->classes, struct size_class, i);
		if (class->blocks || class->slabs)
			json_array_append_new(classes, class_facts(i, class, has_pages));
	}
	keep_highest(classes, has_pages ? "resident_bytes" : "live_bytes", brief ? BRIEF_CLASSES : CLASS_COUNT);
	json_object_update_new(row, json_pack("{ss so si so}", "page_map", page_map, "size_classes", classes,
					      "extent_count", arena->extents->len, "extents",
					      extents_facts(arena, brief ? BRIEF_EXTENTS : ALL_EXTENTS)));
	return row;
}

static json_t *all_classes_facts(const struct census *census)
{
	json_t *rows = json_array();
	for (unsigned i = 0; census->main_tenant && i < CLASS_COUNT; i++) {
		struct size_class sum = {};
		for (guint j = 0; j < census->reading.arenas->len; j++) {
			const struct arena *arena = census->reading.arenas->pdata[j];
			const struct size_class *class = &g_array_index(arena->classes, struct size_class, i);
			if (arena->allocator == census->main_tenant->name)
				sum = (struct size_class){ sum.blocks + class->blocks,
							   sum.slots + class->slots,
							   sum.slabs + class->slabs,
							   sum.live_bytes + class->live_bytes,
							   sum.resident_bytes + class->resident_bytes,
							   sum.pinned_bytes + class->pinned_bytes };
		}
		if (!sum.blocks && !sum.slabs)
			continue;
		json_t *row = class_facts(i, &sum, census->main_tenant->is_jemalloc);
		if (census->counts_older_blocks)
			json_object_set_new(
				row, "older_blocks",
				json_count(sum.blocks - MIN(sum.blocks, census->tracked[i].blocks)));
		json_array_append_new(rows, row);
	}
	return rows;
}

static json_t *rss_facts(const struct census *census)
{
	json_t *parts = json_object(), *notes = json_array();
	uint64_t total = 0, returnable = 0;
	// An allocator that has no reader may hold any amount in the rows that only a reader fills.
	bool is_blind = census->unread_allocator &&
			!(census->main_tenant && census->rows[ROW_UNEXPLAINED] < census->rows[ROW_LIVE]);
	for (size_t row = 0; row < LEDGER_ROWS; row++) {
		total += census->rows[row];
		if (census->rows[row] || row >= CLAIMED_ROWS || !is_blind)
			json_object_set_new(parts, ledger_row_names[row], json_count(census->rows[row]));
	}
	for (guint i = 0; i < census->reading.arenas->len; i++)
		returnable += (uint64_t)((const struct arena *)census->reading.arenas->pdata[i])
				      ->figures[ARENA_RETURNABLE];
	for (guint i = 0; i < census->reading.notes->len; i++)
		json_array_append_new(notes, json_text(census->reading.notes->pdata[i]));
	json_t *rss =
		json_pack("{so so so sb sb so so sf}", "total_bytes", json_count(total), "returnable_bytes",
			  is_blind ? json_null() : json_count(returnable), "parts", parts, "approximate",
			  !census->is_exact, "partial", census->reading.partial, "notes", notes, "elapsed_ms",
			  json_count(census->taken_ms), "reading_ms", (double)census->took_us / 1000);
	for (size_t i = 0; i < AREA_FIGURES; i++)
		json_object_set_new(rss, area_keys[i], json_count(census->kernel.figures[i]));
	return rss;
}

static json_t *mappings_facts(const struct census *census, size_t limit)
{
	json_t *rows = json_array();
	for (guint i = 0; i < MIN(census->mappings->len, limit); i++) {
		const struct census_mapping *mapping =
			&g_array_index(census->mappings, struct census_mapping, i);
		json_t *parts = json_object();
		for (size_t row = 0; row < LEDGER_ROWS; row++)
			if (mapping->rows[row])
				json_object_set_new(parts, ledger_row_names[row],
						    json_count(mapping->rows[row]));
		json_array_append_new(
			rows, json_pack("{so so so so ss so so}", "address", json_address(mapping->range.start),
					"bytes", json_count(mapping->range.end - mapping->range.start),
					"resident_bytes", json_count(mapping->resident_bytes), "swapped_bytes",
					json_count(mapping->swapped_bytes), "permissions", mapping->permissions,
					"name", json_text(mapping->name), "parts", parts));
	}
	return rows;
}

json_t *census_facts(const struct census *census, const struct hook_namer *namer, bool brief)
{
	json_t *arenas = json_array(), *allocators = json_array();
	for (guint i = 0; i < census->reading.arenas->len; i++)
		json_array_append_new(arenas, arena_facts(census->reading.arenas->pdata[i],
							  census->page_maps->pdata[i], namer, brief));
	for (guint i = 0; i < census->tenants->len; i++) {
		const struct tenant *tenant = &g_array_index(census->tenants, struct tenant, i);
		if (tenant->is_guess && census->main_tenant != tenant)
			continue;
		json_array_append_new(
			allocators,
			json_pack("{ss so* so*}", "name", tenant->name, "version",
				  tenant->is_jemalloc ? json_text(tenant->jemalloc.version) : NULL,
				  "background_thread",
				  tenant->is_jemalloc ? json_boolean(census->has_background_thread) : NULL));
	}
	return json_pack("{so so so so so}", "rss", rss_facts(census), "allocators", allocators, "arenas",
			 arenas, "size_classes", all_classes_facts(census), "mappings",
			 mappings_facts(census, brief ? BRIEF_MAPPINGS : SIZE_MAX));
}

static bool is_row_of(const json_t *row, const json_t *key)
{
	static const char *const keys[] = { "allocator", "index", "name" };
	for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
		if (json_object_get(row, keys[i]) != json_object_get(key, keys[i]) &&
		    !json_equal(json_object_get(row, keys[i]), json_object_get(key, keys[i])))
			return false;
	return true;
}

static void add_history(json_t *row, const struct arena_history *history)
{
	json_t *operations = json_object(), *unseen = NULL;
	for (size_t i = 0; i < EXTENT_OPERATIONS; i++) {
		const struct operation_count *count = &history->operations[i];
		// Splitting and merging make no system call.
		if (count->calls || i < EXTENT_SPLIT || facts_get(row, "hooks"))
			json_object_set_new(operations, operation_names[i],
					    json_pack("{so so so}", "calls", json_count(count->calls), "ok",
						      json_count(count->ok), "bytes",
						      json_count(count->bytes)));
	}
	size_t index = 0;
	json_array_foreach (facts_get(row, "unseen_hooks"), index, unseen)
		json_object_del(operations, json_string_value(unseen));
	json_object_update_new(row, json_pack("{so so so}", "operations", operations, "purged_bytes",
					      json_count(history->purged_bytes), "refaulted_bytes",
					      json_count(history->refaulted_bytes)));
	if (history->uncommitted_growths || history->misaligned_allocs)
		json_object_update_new(row,
				       json_pack("{so so}", "uncommitted_growths",
						 json_count(history->uncommitted_growths), "misaligned_allocs",
						 json_count(history->misaligned_allocs)));
	if (history->explicitly_purged_bytes)
		json_object_set_new(row, "explicitly_purged_bytes",
				    json_count(history->explicitly_purged_bytes));
	if (history->is_destroyed)
		json_object_set_new(row, "destroyed", json_true());
}

json_t *arenas_with_history(const json_t *arenas, const struct extents *extents)
{
	json_t *rows = json_array();
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		json_array_append_new(rows, json_copy(json_array_get(arenas, i)));
		add_history(json_array_get(rows, i), &(struct arena_history){});
	}
	for (guint i = 0; i < extents->arenas->len; i++) {
		const struct arena_history *history = extents->arenas->pdata[i];
		json_auto_t *key = arena_row(history->allocator, history->index);
		size_t at = 0;
		while (at < json_array_size(rows) && !is_row_of(json_array_get(rows, at), key))
			at++;
		if (at == json_array_size(rows))
			json_array_append(rows, key);
		add_history(json_array_get(rows, at), history);
	}
	return rows;
}

json_t *site_details_facts(const GArray *details)
{
	json_t *sites = json_object();
	for (const struct site_detail *detail = (const void *)details->data;
	     detail < (const struct site_detail *)details->data + details->len; detail++) {
		json_t *blocks = json_array(), *threads = json_array();
		for (const struct detailed_block *block = detail->blocks;
		     block < detail->blocks + detail->block_count; block++)
			json_array_append_new(
				blocks, json_pack("{so so so si}", "address", json_address(block->address),
						  "bytes", json_count(block->size_bytes), "elapsed_ms",
						  json_count(block->born_ms), "thread", block->tid));
		for (const struct detailed_thread *thread = detail->threads;
		     thread < detail->threads + detail->thread_count; thread++)
			json_array_append_new(threads,
					      json_pack("{so so so}", "tid",
							thread->tid ? json_integer(thread->tid) : json_null(),
							"live_blocks", json_count(thread->blocks), "live_bytes",
							json_count(thread->size_bytes)));
		g_autofree char *key = g_strdup_printf("%u", detail->site - 1);
		json_object_set_new(sites, key,
				    json_pack("{so so}", "largest_blocks", blocks, "threads", threads));
	}
	return sites;
}
