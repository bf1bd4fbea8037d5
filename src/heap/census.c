#include "heap/census.h"

#include "allocators/glibc.h"

#include <string.h>

enum { MAX_MAPPINGS = 200, CONTROL_BLOCK_SEARCH_BYTES = 2 * ARCH_PAGE_BYTES };

#define LAST_SEEN(census) g_array_index((census)->seen, struct remote_range, (census)->seen->len - 1)
#define TENANT(census, index) (&g_array_index((census)->tenants, struct tenant, index))

static bool is_readable(const struct tenant *tenant)
{
	return tenant->is_jemalloc ? tenant->jemalloc.found : tenant->name == glibc_allocator.name;
}

static bool has_readable(const struct census *self, const char *allocator)
{
	for (guint i = 0; i < self->tenants->len; i++)
		if (TENANT(self, i)->name == allocator && is_readable(TENANT(self, i)))
			return true;
	return false;
}

static void mapping_clear(void *mapping)
{
	g_free(((struct census_mapping *)mapping)->name);
}

struct census *census_new(const struct target *target, const struct lookout *lookout,
			  const struct probes *probes, const struct extents *extents, int64_t room_bytes)
{
	struct census *self = g_new0(struct census, 1);
	self->residency = residency_new(target);
	self->tenants = g_array_copy((GArray *)lookout_tenants(lookout));
	self->has_background_thread = lookout_lost_background_thread(lookout);
	self->own = probes ? probes_mappings(probes) : g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	self->unread = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	self->seen = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	self->stacks = g_array_new(FALSE, FALSE, sizeof(struct thread_stack));
	self->mappings = g_array_new(FALSE, FALSE, sizeof(struct census_mapping));
	g_array_set_clear_func(self->mappings, mapping_clear);
	self->page_maps = g_ptr_array_new_with_free_func(g_free);
	self->reading.room = room_bytes;
	self->reading.arenas = g_ptr_array_new_with_free_func(arena_free);
	self->reading.gaps = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	self->reading.notes = g_ptr_array_new_with_free_func(g_free);
	for (GTreeNode *node = extents ? g_tree_node_first(extents->mapped) : NULL; node;
	     node = g_tree_node_next(node)) {
		const struct owned_range *mapped = g_tree_node_key(node);
		if (!has_readable(self, ((const struct arena_history *)mapped->owner)->allocator))
			g_array_append_val(self->unread, mapped->range);
		else if (self->seen->len && LAST_SEEN(self).end == mapped->range.start)
			LAST_SEEN(self).end = mapped->range.end;
		else
			g_array_append_val(self->seen, mapped->range);
	}
	return self;
}

void census_free(struct census *self)
{
	if (!self)
		return;
	tally_clear(&self->reading.tally);
	residency_free(self->residency);
	GArray *arrays[] = { self->tenants, self->own,      self->unread,      self->seen,
			     self->stacks,  self->mappings, self->reading.gaps };
	for (size_t i = 0; i < G_N_ELEMENTS(arrays); i++)
		g_array_unref(arrays[i]);
	g_ptr_array_unref(self->page_maps);
	g_ptr_array_unref(self->reading.arenas);
	g_ptr_array_unref(self->reading.notes);
	g_free(self);
}

static void explain_unread(struct census *self, const struct tenant *tenant)
{
	struct reading *reading = &self->reading;
	self->unread_allocator = tenant->name;
	if (!tenant->is_jemalloc)
		reading_fall_short(
			reading, "memspy cannot read the structures of the %s allocator, so %s.", tenant->name,
			self->knows_all_blocks
				? "its pages that hold no live block are unexplained: they may be free or "
				  "metadata"
				: "its memory is unexplained, but for the blocks that memspy has seen made");
	else if (!tenant->jemalloc.layout)
		reading_fall_short(reading,
				   "memspy does not know the layout of jemalloc %s; it reads 5.2.1 and 5.3. "
				   "Its operations have no arena.",
				   tenant->jemalloc.version);
	else
		reading_fall_short(reading,
				   "jemalloc %s has not been used yet, or is built with a layout that memspy "
				   "does not know.",
				   tenant->jemalloc.version);
}

static void read_allocators(struct census *self)
{
	for (guint i = 0; i < self->tenants->len; i++) {
		const struct tenant *tenant = TENANT(self, i);
		bool was_read = is_readable(tenant);
		if (!was_read)
			explain_unread(self, tenant);
		else if (tenant->is_jemalloc)
			jemalloc_read(&tenant->jemalloc, &self->reading);
		else
			was_read = glibc_read(tenant->data, &self->reading);
		if (was_read && !self->main_tenant)
			self->main_tenant = tenant;
		// glibc sets nothing up until its first call.
		self->has_reader |= was_read || (is_readable(tenant) && !tenant->is_guess);
	}
	if (!self->has_reader && !self->unread_allocator) {
		self->unread_allocator = "unknown";
		reading_fall_short(&self->reading,
				   "No allocator was found, so anonymous memory is unexplained.");
	}
}

/** A thread's control block starts with its own address; glibc's has that again in its third word. */
static remote_addr find_control_block(const struct residency *residency, struct remote_range stack)
{
	uint64_t words[CONTROL_BLOCK_SEARCH_BYTES / sizeof(uint64_t)];
	remote_addr start = stack.end - sizeof words;
	if (stack.end - stack.start < 2 * sizeof words ||
	    !residency_read(residency, start, words, sizeof words))
		return 0;
	for (size_t i = 0; i + 2 < G_N_ELEMENTS(words); i++) {
		remote_addr at = start + i * sizeof *words;
		if (words[i] == at && words[i + 1] != at &&
		    (words[i + 2] == at || range_contains(stack, words[i + 1])))
			return at;
	}
	return 0;
}

static void add_stack(struct census *self, struct thread_stack stack)
{
	tally_claim(&self->reading.tally, stack.range, ROW_STACKS);
	g_array_append_val(self->stacks, stack);
}

static void consider_stack(struct census *self, struct remote_range range, bool is_guarded, bool is_in_use)
{
	struct tally_step top =
		tally_first(&self->reading.tally, (struct remote_range){ range.end - 1, range.end });
	if (range.start == range.end || !(is_guarded || is_in_use) ||
	    (top.page && page_unclaimed_bytes(top.page) < ARCH_PAGE_BYTES))
		return;
	struct thread_stack stack = { range, find_control_block(self->residency, range) };
	if (stack.control_block || (is_guarded && is_in_use))
		add_stack(self, stack);
}

static void find_stacks(struct census *self)
{
	const struct residency *residency = self->residency;
	const struct maps *list = residency->maps;
	g_autoptr(GHashTable) in_use = g_hash_table_new(NULL, NULL);
	g_autoptr(GArray) tids = proc_threads(residency->pid);
	for (guint i = 0; i < tids->len; i++) {
		remote_addr sp = 0, pc = 0;
		char name[THREAD_NAME_BYTES] = "";
		if (proc_blocked_at(g_array_index(tids, pid_t, i), &(long){ 0 }, &sp, &pc))
			g_hash_table_add(in_use, (void *)maps_find(list, sp));
		if (has_readable(self, jemalloc_allocator.name))
			proc_thread_name(g_array_index(tids, pid_t, i), name);
		self->has_background_thread |= jemalloc_is_background_thread(name);
	}
	for (const struct mapping *row = list->rows; row < list->rows + list->count; row++) {
		if (strcmp(row->path, "[stack]") == 0) {
			add_stack(self, (struct thread_stack){ row->range, 0 });
			continue;
		}
		if (row->inode || !row->writable)
			continue;
		bool is_guarded =
			row > list->rows && row[-1].range.end == row->range.start && !row[-1].readable;
		// From glibc 2.42 and Linux 6.13, a guard is no mapping of its own, so stacks run together.
		for (remote_addr at = row->range.start; at < row->range.end; is_guarded = true) {
			struct remote_range guard = residency_guard_from(residency, row, at);
			consider_stack(self, (struct remote_range){ at, guard.start }, is_guarded,
				       g_hash_table_contains(in_use, row));
			at = guard.end;
		}
	}
}

static void mark_unread(struct census *self, struct remote_range range)
{
	for_each_page (step, &self->reading.tally, range)
		step.page->is_unread |=
			page_claim(step.page, ROW_UNEXPLAINED, ARCH_PAGE_BYTES) == ARCH_PAGE_BYTES;
}

static void find_unread_pages(struct census *self)
{
	const struct maps *list = self->residency->maps;
	for (guint i = 0; i < self->unread->len; i++)
		mark_unread(self, g_array_index(self->unread, struct remote_range, i));
	// With no history, any anonymous mapping but a module's variables may be theirs.
	bool may_be_anywhere =
		self->reading.missed_heaps || (self->unread_allocator && !self->knows_all_blocks);
	for (const struct mapping *row = list->rows;
	     (self->unread_allocator || may_be_anywhere) && row < list->rows + list->count; row++) {
		bool is_variables = row > list->rows && row[-1].inode && row[-1].writable &&
				    row[-1].range.end == row->range.start && !*row->path;
		if (strcmp(row->path, "[heap]") == 0 || (may_be_anywhere && !row->inode && !row->executable &&
							 !is_variables && !g_str_has_prefix(row->path, "[v")))
			mark_unread(self, row->range);
	}
}

/** The kernel refuses to purge locked pages. */
static void discount_locked(struct census *self)
{
	const struct maps *list = self->residency->maps;
	bool has_said = false;
	for (guint i = 0; self->kernel.figures[AREA_LOCKED] && i < self->reading.arenas->len; i++) {
		struct arena *arena = self->reading.arenas->pdata[i];
		uint64_t rows[LEDGER_ROWS] = {};
		for (guint j = 0; j < arena->extents->len; j++) {
			struct remote_range range = g_array_index(arena->extents, struct extent, j).range;
			const struct mapping *row = maps_find(list, range.start);
			if (row && self->residency->areas[row - list->rows].figures[AREA_LOCKED])
				tally_sum(&self->reading.tally,
					  (struct remote_range){
						  align_down(range.start, ARCH_PAGE_BYTES),
						  align_up(MIN(range.end, row->range.end), ARCH_PAGE_BYTES) },
					  rows);
		}
		arena->figures[ARENA_RETURNABLE] -=
			MIN(arena->figures[ARENA_RETURNABLE], (int64_t)rows[ROW_RETURNABLE]);
		if (rows[ROW_RETURNABLE] && !has_said)
			g_ptr_array_add(
				self->reading.notes,
				g_strdup("Some free pages are locked into memory, and cannot be returned."));
		has_said |= rows[ROW_RETURNABLE] != 0;
	}
}

void census_take(struct census *self)
{
	int64_t started_us = g_get_monotonic_time();
	if (!residency_take(self->residency))
		return;
	struct tally *tally = &self->reading.tally;
	tally_init(tally, self->residency);
	const struct maps *list = self->residency->maps;
	for (guint i = 0; i < self->own->len; i++)
		tally_claim(tally, g_array_index(self->own, struct remote_range, i), ROW_OWN);
	for (const struct mapping *row = list->rows; row < list->rows + list->count; row++)
		if (strcmp(row->path, OWN_MEMORY_PATH) == 0)
			tally_claim(tally, row->range, ROW_OWN);
	read_allocators(self);
	find_stacks(self);
	find_unread_pages(self);
	tally_spread_burdens(tally);
	self->kernel = self->residency->sum;
	discount_locked(self);
	self->is_exact = residency_is_current(self->residency) &&
			 self->residency->page_count * ARCH_PAGE_BYTES == self->kernel.figures[AREA_RESIDENT];
	// Reads fail one by one when a process ends.
	self->succeeded = !self->residency->is_abandoned && residency_has_memory(self->residency);
	self->took_us = g_get_monotonic_time() - started_us;
}

void census_abandon(struct census *self)
{
	self->residency->is_abandoned = true;
}

uint64_t census_block_bytes(const struct census *self, uint64_t size_bytes)
{
	if (!self->main_tenant)
		return size_bytes;
	return self->main_tenant->is_jemalloc ? jemalloc_block_bytes(&self->main_tenant->jemalloc, size_bytes)
					      : glibc_block_bytes(size_bytes);
}

/** # live, + pinned by what is live, o free and resident, m metadata, - in use and untouched, . purged, _
 * reserved. */
static int cell_of(const uint64_t *rows, const uint64_t *states, uint64_t cell_bytes)
{
	uint64_t held = rows[ROW_LIVE] + rows[ROW_PINNED],
		 resident = held + rows[ROW_RETURNABLE] + rows[ROW_METADATA];
	size_t commonest = 0;
	for (size_t state = 0; state < EXTENT_STATES; state++)
		commonest = states[state] > states[commonest] ? state : commonest;
	if (resident < cell_bytes / 8 && !held)
		return commonest == STATE_RESERVED                                ? '_'
		       : commonest == STATE_ACTIVE || commonest == STATE_METADATA ? '-'
										  : '.';
	if (rows[ROW_METADATA] > resident / 2)
		return 'm';
	return held < resident / 8 ? 'o' : rows[ROW_LIVE] >= resident / 4 * 3 ? '#' : '+';
}

static char *draw_pages(struct tally *tally, const struct arena *arena)
{
	uint64_t total = 0, filled = 0, rows[LEDGER_ROWS] = {}, states[EXTENT_STATES] = {};
	const struct extent *extents = (const struct extent *)arena->extents->data;
	for (guint i = 0; i < arena->extents->len; i++)
		total += extents[i].range.end - extents[i].range.start;
	uint64_t cell_bytes = align_up(total / ARENA_MAP_CELLS + 1, ARCH_PAGE_BYTES);
	GString *map = g_string_new(NULL);
	for (guint i = 0; i < arena->extents->len; i++) {
		for (remote_addr at = extents[i].range.start; at < extents[i].range.end;) {
			uint64_t part = MIN(cell_bytes - filled, extents[i].range.end - at);
			tally_sum(tally, (struct remote_range){ at, at + part }, rows);
			states[extents[i].state] += part;
			at += part;
			filled += part;
			if (filled < cell_bytes && (i + 1 < arena->extents->len || at < extents[i].range.end))
				continue;
			g_string_append_c(map, (char)cell_of(rows, states, filled));
			memset(rows, 0, sizeof rows);
			memset(states, 0, sizeof states);
			filled = 0;
		}
	}
	return g_string_free(map, FALSE);
}

static int most_resident_first(const void *left, const void *right)
{
	uint64_t a = ((const struct census_mapping *)left)->resident_bytes,
		 b = ((const struct census_mapping *)right)->resident_bytes;
	return (a < b) - (a > b);
}

void census_close(struct census *self)
{
	struct tally *tally = &self->reading.tally;
	const struct maps *list = self->residency->maps;
	tally_sum(tally, (struct remote_range){ 0, UINT64_MAX }, self->rows);
	for (size_t i = 0; i < list->count; i++) {
		const struct mapping *row = &list->rows[i];
		struct census_mapping mapping = { .range = row->range,
						  .swapped_bytes =
							  self->residency->areas[i].figures[AREA_SWAPPED],
						  .permissions = { "-r"[row->readable], "-w"[row->writable],
								   "-x"[row->executable], "ps"[row->shared] } };
		tally_sum(tally, row->range, mapping.rows);
		for (size_t j = 0; j < LEDGER_ROWS; j++)
			mapping.resident_bytes += mapping.rows[j];
		if (!mapping.resident_bytes && !mapping.swapped_bytes)
			continue;
		mapping.name = *row->path ? g_strdup(row->path) : NULL;
		g_array_append_val(self->mappings, mapping);
	}
	g_array_sort(self->mappings, most_resident_first);
	g_array_set_size(self->mappings, MIN(self->mappings->len, MAX_MAPPINGS));
	for (guint i = 0; i < self->reading.arenas->len; i++)
		g_ptr_array_add(self->page_maps, draw_pages(tally, self->reading.arenas->pdata[i]));
	tally_clear(tally);
	g_clear_pointer(&self->residency, residency_free);
}
