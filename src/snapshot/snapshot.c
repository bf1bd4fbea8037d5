/* Decodes a snapshot's changes. A recording is untrusted: every length and index is checked. */
#include "snapshot/snapshot.h"

#include "snapshot/format.h"

enum { MAX_FRAMES_AT_LOCATION = 256, MAX_ARENA_HISTORY = 512, MAX_EVENT_DELAY = 256 };

struct snapshot *snapshot_new(void)
{
	struct snapshot *self = g_new(struct snapshot, 1);
	*self = (struct snapshot){
		.frames = g_array_new(FALSE, TRUE, sizeof(struct snapshot_frame)),
		.locations = g_array_new(FALSE, TRUE, sizeof(struct snapshot_location)),
		.nodes = g_array_new(FALSE, FALSE, sizeof(struct snapshot_node)),
		.sites = g_array_new(FALSE, FALSE, sizeof(struct snapshot_site)),
		.histograms = g_array_new(FALSE, TRUE, sizeof(uint64_t[SIZE_CLASSES])),
		.threads = g_array_new(FALSE, TRUE, sizeof(struct thread_view)),
		.timeline = g_array_new(FALSE, TRUE, sizeof(struct sample)),
		.events = g_array_new(FALSE, TRUE, sizeof(struct extent_event)),
		.arena_history = json_array(),
		.heap_names = { "malloc", "mmap" },
		.lenders = g_ptr_array_new_with_free_func((GDestroyNotify)snapshot_free),
		.strings = g_string_chunk_new(1 << 16),
	};
	g_array_set_size(self->locations, LOCATION_FIRST);
	g_array_append_vals(self->nodes, &(struct snapshot_node){}, 1);
	g_array_set_size(self->histograms, 1);
	return self;
}

void snapshot_free(struct snapshot *self)
{
	if (!self)
		return;
	json_decref(self->facts);
	json_decref(self->arena_history);
	snapshot_free(self->older);
	g_ptr_array_unref(self->lenders);
	GArray *tables[] = { self->frames,     self->locations, self->nodes,    self->sites,
			     self->histograms, self->threads,   self->timeline, self->events };
	for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
		g_array_unref(tables[i]);
	g_string_chunk_free(self->strings);
	g_free(self);
}

/** Once @bad, it gives only zeros. */
struct cursor {
	const uint8_t *at, *end;
	bool bad;
};

static uint64_t spoil(struct cursor *in)
{
	in->bad = true;
	in->at = in->end;
	return 0;
}

static inline uint64_t get_number(struct cursor *in)
{
	if (G_LIKELY(in->at < in->end && *in->at < 0x80))
		return *in->at++;
	uint64_t value = 0;
	for (unsigned shift = 0; in->at < in->end && shift < 64; shift += 7) {
		uint8_t byte = *in->at++;
		value |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			return value;
	}
	return spoil(in);
}

static inline uint32_t get_below(struct cursor *in, uint32_t limit)
{
	uint64_t value = get_number(in);
	return (uint32_t)(value < limit ? value : spoil(in));
}

static struct cursor get_bytes(struct cursor *in)
{
	uint64_t size_bytes = get_number(in);
	if (size_bytes > (size_t)(in->end - in->at))
		size_bytes = spoil(in);
	in->at += size_bytes;
	return (struct cursor){ in->at - size_bytes, in->at, false };
}

static const char *get_text(struct snapshot *self, struct cursor *in)
{
	struct cursor bytes = get_bytes(in);
	g_autofree char *text = g_strndup((const char *)bytes.at, (size_t)(bytes.end - bytes.at));
	return text && *text ? g_string_chunk_insert_const(self->strings, text) : NULL;
}

static void remember_arenas(struct snapshot *self)
{
	static const char *const keys[] = { "allocator",       "index",      "name",       "resident_bytes",
					    "committed_bytes", "live_bytes", "dirty_bytes" };
	json_t *history = self->arena_history, *rows = json_array(), *arena = NULL;
	size_t index = 0;
	json_array_foreach (facts_get(self->facts, "arenas"), index, arena) {
		json_t *row = json_object();
		for (size_t i = 0; i < G_N_ELEMENTS(keys); i++)
			if (facts_get(arena, keys[i]))
				json_object_set(row, keys[i], facts_get(arena, keys[i]));
		json_array_append_new(rows, row);
	}
	bool is_full = json_array_size(history) == MAX_ARENA_HISTORY;
	for (size_t i = 1; is_full && i < json_array_size(history); i++)
		json_array_remove(history, i);
	json_array_append_new(history, json_pack("{so so}", "elapsed_ms",
						 json_count(facts_number(self->facts, "rss.elapsed_ms")),
						 "arenas", rows));
}

static void read_facts(struct snapshot *self, struct cursor *in)
{
	json_decref(self->facts);
	self->facts = json_loadb((const char *)in->at, (size_t)(in->end - in->at), 0, NULL);
	in->at = in->end;
	in->bad = !json_is_object(self->facts);
	remember_arenas(self);
	for (size_t kind = HEAP_FIRST_POOL; kind < HEAP_KINDS; kind++) {
		const char *name = json_string_value(
			json_array_get(facts_get(self->facts, "pools"), kind - HEAP_FIRST_POOL));
		if (name && self->heap_names[kind - 1])
			self->heap_names[kind] = g_string_chunk_insert_const(self->strings, name);
	}
	for (size_t kind = 0; kind < HEAP_KINDS && self->heap_names[kind]; kind++) {
		uint64_t peak_bytes =
			facts_number(facts_heap(self->facts, self->heap_names[kind]), "peak_bytes");
		if (peak_bytes != self->peak_bytes[kind])
			self->peaked_in[kind] = (uint32_t)self->applied;
		self->peak_bytes[kind] = peak_bytes;
	}
}

static void read_location(struct snapshot *self, struct cursor *in)
{
	uint32_t id = get_below(in, LOCATION_LIMIT);
	struct snapshot_frame frame = { .module = get_text(self, in) };
	frame.offset = get_number(in);
	struct snapshot_location location = { self->frames->len, get_below(in, MAX_FRAMES_AT_LOCATION) };
	if (id < LOCATION_FIRST)
		spoil(in);
	for (uint32_t i = 0; !in->bad && i < location.frame_count; i++) {
		frame.function = get_text(self, in);
		frame.file = get_text(self, in);
		frame.line = get_below(in, UINT32_MAX);
		frame.inlined = i + 1 < location.frame_count;
		g_array_append_val(self->frames, frame);
	}
	if (in->bad)
		return;
	g_array_set_size(self->locations, MAX(self->locations->len, id + 1));
	*SNAPSHOT_ROW(self, locations, snapshot_location, id) = location;
}

static void read_node(struct snapshot *self, struct cursor *in)
{
	uint32_t id = self->nodes->len;
	uint32_t parent = id - 1 - get_below(in, id);
	struct snapshot_node node = *SNAPSHOT_ROW(self, nodes, snapshot_node, parent);
	node.parent = parent;
	node.location = get_below(in, self->locations->len);
	if (node.location < LOCATION_FIRST)
		node.ending = node.location == LOCATION_TOO_DEEP    ? STACK_TOO_DEEP
			      : node.location == LOCATION_RECLAIMED ? STACK_RECLAIMED
								    : STACK_UNWINDING_FAILED;
	if (node.depth++ == RECORDER_STACK_CAPACITY)
		spoil(in);
	*SNAPSHOT_ROW(self, nodes, snapshot_node, self->nodes->len++) = node;
}

static void read_site(struct snapshot *self, struct cursor *in)
{
	uint32_t index = get_below(in, self->sites->len + 1);
	if (index == self->sites->len)
		*SNAPSHOT_ROW(self, sites, snapshot_site, self->sites->len++) = (struct snapshot_site){};
	struct snapshot_site *site = SNAPSHOT_ROW(self, sites, snapshot_site, index);
	if (site->changed_in == 0 && self->applied > 0)
		site->first_live_bytes = site->counters[SITE_LIVE_BYTES];
	site->changed_in = (uint32_t)self->applied;
	site->heap = (uint8_t)get_below(in, HEAP_KINDS);
	site->node = get_below(in, self->nodes->len);
	struct cursor in_registers = *in;
	for (size_t i = 0; i < SITE_COUNTERS; i++)
		site->counters[i] = get_number(&in_registers);
	*in = in_registers;
	uint64_t pools = site->counters[SITE_SEGMENT_OF];
	if (!self->heap_names[site->heap] || pools >> HEAP_KINDS || !self->heap_names[g_bit_storage(pools) - 1])
		spoil(in);
	uint64_t classes = get_number(in);
	if (classes && !site->histogram) {
		site->histogram = self->histograms->len;
		g_array_set_size(self->histograms, site->histogram + 1);
	}
	uint64_t *calls = (uint64_t *)self->histograms->data + (size_t)site->histogram * SIZE_CLASSES;
	for (size_t class = 0; classes && class < SIZE_CLASSES; class++)
		calls[class] = classes >> class & 1 ? get_number(in) : 0;
}

static void read_thread(struct snapshot *self, struct cursor *in)
{
	uint32_t index = get_below(in, self->threads->len + 1);
	g_array_set_size(self->threads, MAX(self->threads->len, index + 1));
	struct thread_view *thread = SNAPSHOT_ROW(self, threads, thread_view, index);
	thread->tid = get_below(in, UINT32_MAX);
	thread->ended = get_below(in, 2);
	const char *name = get_text(self, in);
	g_strlcpy(thread->name, name ? name : "", sizeof thread->name);
	for (size_t i = 0; i < THREAD_COUNTERS; i++)
		thread->counters[i] = get_number(in);
}

static void read_sample(struct snapshot *self, struct cursor *in)
{
	struct sample sample;
	for (size_t i = 0; i < SAMPLE_FIELDS; i++)
		sample.fields[i] = get_number(in);
	g_array_append_val(self->timeline, sample);
}

static void read_event(struct snapshot *self, struct cursor *in)
{
	struct extent_event event = { .ms = get_number(in) };
	event.tid = get_below(in, UINT32_MAX);
	event.allocator = get_text(self, in);
	event.arena = (int32_t)get_below(in, INT32_MAX) + ARENA_MMAPPED;
	event.operation = (uint8_t)get_below(in, EXTENT_OPERATIONS);
	event.from_hook = get_below(in, 2);
	event.ok = get_below(in, 2);
	event.address = get_number(in);
	event.size_bytes = get_number(in);
	event.alignment = get_number(in);
	event.resident_bytes = (int64_t)(get_number(in) - 1);
	event.purpose = (uint8_t)get_below(in, EXTENT_PURPOSES);
	event.cause = (uint8_t)get_below(in, EXTENT_CAUSES);
	event.flags = (uint8_t)get_below(in, 2 * FLAGS_KNOWN);
	event.call = get_text(self, in);
	event.node = get_below(in, self->nodes->len);
	if (self->events->len == 2 * EXTENT_LOG_SIZE) {
		g_array_remove_range(self->events, 0, EXTENT_LOG_SIZE);
		self->dropped_events += EXTENT_LOG_SIZE;
	}
	// An event that had to wait for its arena comes a little late.
	guint at = self->events->len;
	while (at > 0 && at + MAX_EVENT_DELAY > self->events->len &&
	       SNAPSHOT_ROW(self, events, extent_event, at - 1)->ms > event.ms)
		at--;
	g_array_insert_val(self->events, at, event);
}

/** Lists the sites that stay, by the gaps between them. All stacks, sites and events are then written anew. */
static void read_reclaim(struct snapshot *self, struct cursor *in)
{
	guint count = 0;
	for (uint64_t kept = get_number(in), next = 0; kept > 0 && !in->bad; kept--, next++) {
		next += get_below(in, self->sites->len - (uint32_t)MIN(next, self->sites->len));
		if (!in->bad) {
			struct snapshot_site *site = SNAPSHOT_ROW(self, sites, snapshot_site, count++);
			*site = *SNAPSHOT_ROW(self, sites, snapshot_site, next);
			site->node = site->histogram = 0;
		}
	}
	bulk_truncate(self->sites, count);
	bulk_truncate(self->nodes, 1);
	bulk_truncate(self->histograms, 1);
	g_array_set_size(self->events, 0);
	self->reclaims++;
}

static const struct {
	const char *name;
	void (*read_row)(struct snapshot *self, struct cursor *in);
} sections[] = {
	[SECTION_FACTS] = { "facts", read_facts },      [SECTION_LOCATIONS] = { "locations", read_location },
	[SECTION_NODES] = { "stacks", read_node },      [SECTION_SITES] = { "sites", read_site },
	[SECTION_THREADS] = { "threads", read_thread }, [SECTION_TIMELINE] = { "timeline", read_sample },
	[SECTION_EVENTS] = { "events", read_event },    [SECTION_RECLAIM] = { "reclaimed sites", read_reclaim },
};

bool snapshot_apply(struct snapshot *self, const uint8_t *payload, size_t size_bytes, GError **error)
{
	struct cursor in = { payload, payload + size_bytes, false };
	g_clear_pointer(&self->facts, json_decref);
	while (in.at < in.end) {
		uint32_t section = get_below(&in, G_N_ELEMENTS(sections));
		struct cursor body = get_bytes(&in);
		if (in.bad || !sections[section].name)
			return fail(error, ERROR_FAILED, "its sections are malformed");
		// These rows are added with no test for room. Each has at least a byte for each number.
		if (section == SECTION_NODES)
			bulk_make_room(self->nodes, (size_t)(body.end - body.at) / 2);
		else if (section == SECTION_SITES)
			bulk_make_room(self->sites, (size_t)(body.end - body.at) / (SITE_COUNTERS + 4));
		while (body.at < body.end)
			sections[section].read_row(self, &body);
		if (body.bad)
			return fail(error, ERROR_FAILED, "its %s are malformed", sections[section].name);
	}
	self->index = self->applied++;
	return self->facts || fail(error, ERROR_FAILED, "its facts are missing");
}

void snapshot_settle(struct snapshot *self)
{
	// A site that has not changed since the heap last peaked, or since the first snapshot, held then what
	// it holds now.
	for (guint i = 0; i < self->sites->len; i++) {
		struct snapshot_site *site = SNAPSHOT_ROW(self, sites, snapshot_site, i);
		if (site->changed_in < self->peaked_in[site->heap])
			site->counters[SITE_BYTES_AT_PEAK] = site->counters[SITE_LIVE_BYTES];
		if (site->changed_in == 0 && self->index > 0)
			site->first_live_bytes = site->counters[SITE_LIVE_BYTES];
	}
}

void snapshot_stack(const struct snapshot *self, uint32_t first, GArray *frames)
{
	guint count = 0;
	for (uint32_t id = first; id != STACK_ROOT;) {
		const struct snapshot_node *node = SNAPSHOT_ROW(self, nodes, snapshot_node, id);
		struct snapshot_location location =
			*SNAPSHOT_ROW(self, locations, snapshot_location, node->location);
		if (count + location.frame_count > frames->len)
			g_array_set_size(frames, count + location.frame_count + node->depth);
		for (uint32_t i = 0; i < location.frame_count; i++)
			g_array_index(frames, uint32_t, count++) = location.first_frame + i;
		id = node->parent;
	}
	g_array_set_size(frames, count);
}

void snapshot_class_calls(const struct snapshot *self, const struct snapshot_site *site,
			  uint64_t calls[SIZE_CLASSES])
{
	memcpy(calls, (const uint64_t *)self->histograms->data + (size_t)site->histogram * SIZE_CLASSES,
	       sizeof(uint64_t[SIZE_CLASSES]));
	if (!site->histogram)
		calls[size_class_of(site->counters[SITE_LARGEST])] = site->counters[SITE_CALLS];
}

json_t *facts_get(const json_t *facts, const char *path)
{
	for (const char *dot; (dot = strchr(path, '.')); path = dot + 1)
		facts = json_object_getn(facts, path, (size_t)(dot - path));
	json_t *value = json_object_get(facts, path);
	return json_is_null(value) ? NULL : value;
}

json_t *facts_heap(const json_t *facts, const char *name)
{
	return json_object_get(facts_get(facts, "heaps"), name);
}

const char *facts_text(const json_t *facts, const char *path)
{
	return json_string_value(facts_get(facts, path));
}

json_t *snapshot_site_facts(const struct snapshot *self, const char *table, const struct snapshot_site *site)
{
	char key[24];
	snprintf(key, sizeof key, "%zu", (size_t)(site - SNAPSHOT_ROW(self, sites, snapshot_site, 0)));
	return json_object_get(facts_get(self->facts, table), key);
}

uint64_t facts_number(const json_t *facts, const char *path)
{
	return (uint64_t)json_integer_value(facts_get(facts, path));
}

json_t *json_text(const char *text)
{
	if (!text)
		return json_null();
	g_autofree char *valid = g_utf8_make_valid(text, -1);
	return json_string(valid);
}

json_t *json_count(uint64_t value)
{
	return json_integer((json_int_t)MIN(value, INT64_MAX));
}
