/* pprof's heap profile. Messages that follow each other are read as one, so it is packed a piece at a time. */
#include "report/export.h"

#include "profile.pb-c.h"
#include "report/words.h"

#include <libdeflate.h>

/** Each module gets a made-up place, this far from the next. */
enum { MODULE_BITS = 40, COMPRESSION_LEVEL = 1 };

struct pprof {
	GString *bytes;
	const struct snapshot *snap;
	GHashTable *strings, *mappings;
	bool *has_location;
	uint64_t function_count;
};

static void put(struct pprof *pprof, Pprof__Profile *piece)
{
	piece->base.descriptor = &pprof__profile__descriptor;
	size_t length = pprof->bytes->len;
	g_string_set_size(pprof->bytes, length + pprof__profile__get_packed_size(piece));
	pprof__profile__pack(piece, (uint8_t *)pprof->bytes->str + length);
}

static void write_gzip(FILE *out, const GString *bytes)
{
	struct libdeflate_compressor *gzip = libdeflate_alloc_compressor(COMPRESSION_LEVEL);
	if (!gzip)
		g_error("out of memory");
	size_t capacity = libdeflate_gzip_compress_bound(gzip, bytes->len);
	g_autofree void *packed = g_malloc(capacity);
	fwrite(packed, 1, libdeflate_gzip_compress(gzip, bytes->str, bytes->len, packed, capacity), out);
	libdeflate_free_compressor(gzip);
}

static int64_t string_id(struct pprof *pprof, const char *text)
{
	g_autofree char *printable = escaped(text);
	void *id = NULL;
	if (!g_hash_table_lookup_extended(pprof->strings, printable, NULL, &id)) {
		put(pprof, &(Pprof__Profile){ .n_string_table = 1, .string_table = &printable });
		id = GUINT_TO_POINTER(g_hash_table_size(pprof->strings));
		g_hash_table_insert(pprof->strings, g_steal_pointer(&printable), id);
	}
	return GPOINTER_TO_UINT(id);
}

static uint64_t mapping_id(struct pprof *pprof, const char *path)
{
	uint64_t id = path ? GPOINTER_TO_SIZE(g_hash_table_lookup(pprof->mappings, path)) : 0;
	if (id || !path)
		return id;
	id = g_hash_table_size(pprof->mappings) + 1ULL;
	g_hash_table_insert(pprof->mappings, (void *)path, GSIZE_TO_POINTER(id));
	const char *build_id =
		json_string_value(json_object_get(facts_get(pprof->snap->facts, "build_ids"), path));
	// The flags keep pprof from looking for the file to name the frames again.
	Pprof__Mapping mapping = { PROTOBUF_C_MESSAGE_INIT(&pprof__mapping__descriptor),
				   id,
				   id << MODULE_BITS,
				   (id + 1) << MODULE_BITS,
				   string_id(pprof, path),
				   string_id(pprof, build_id),
				   true,
				   true,
				   true,
				   true };
	put(pprof, &(Pprof__Profile){ .n_mapping = 1, .mapping = (Pprof__Mapping *[]){ &mapping } });
	return id;
}

/** Each frame is a function of its own here; pprof joins those that are alike. */
static void put_location(struct pprof *pprof, uint64_t id, const struct snapshot_frame *frames, size_t count)
{
	g_autofree Pprof__Line *lines = g_new(Pprof__Line, count);
	g_autofree Pprof__Line **pointers = g_new(Pprof__Line *, count);
	for (size_t i = 0; i < count; i++) {
		g_autofree char *made_up = export_frame_name(NULL, &frames[i]);
		Pprof__Function function = {
			PROTOBUF_C_MESSAGE_INIT(&pprof__function__descriptor), ++pprof->function_count,
			string_id(pprof, frames[i].function ? frames[i].function : made_up), 0,
			string_id(pprof, frames[i].file)
		};
		put(pprof,
		    &(Pprof__Profile){ .n_function = 1, .function = (Pprof__Function *[]){ &function } });
		lines[i] = (Pprof__Line){ PROTOBUF_C_MESSAGE_INIT(&pprof__line__descriptor), function.id,
					  frames[i].line };
		pointers[i] = &lines[i];
	}
	uint64_t mapping = mapping_id(pprof, frames->module);
	Pprof__Location location = { PROTOBUF_C_MESSAGE_INIT(&pprof__location__descriptor),
				     id,
				     mapping,
				     (mapping << MODULE_BITS) + frames->offset,
				     count,
				     pointers };
	put(pprof, &(Pprof__Profile){ .n_location = 1, .location = (Pprof__Location *[]){ &location } });
}

static void list_locations(struct pprof *pprof, const struct export_row *row, GArray *ids)
{
	const struct snapshot *snap = pprof->snap;
	guint count = 0;
	for (uint32_t at = row->node; at != STACK_ROOT && !(row->is_sum && count);
	     at = SNAPSHOT_ROW(snap, nodes, snapshot_node, at)->parent) {
		uint64_t id = SNAPSHOT_ROW(snap, nodes, snapshot_node, at)->location;
		const struct snapshot_location *location = SNAPSHOT_ROW(snap, locations, snapshot_location, id);
		if (!location->frame_count)
			continue;
		if (!pprof->has_location[id])
			put_location(pprof, id,
				     SNAPSHOT_ROW(snap, frames, snapshot_frame, location->first_frame),
				     location->frame_count);
		pprof->has_location[id] = true;
		if (count == ids->len)
			g_array_set_size(ids, 2 * count + 1);
		g_array_index(ids, uint64_t, count++) = id;
	}
	g_array_set_size(ids, count);
	if (row->is_sum || count == 0)
		g_array_append_vals(ids, &(uint64_t){ snap->locations->len }, 1);
}

/** Whether the ranking needs a sample type of its own, after a heap profile's usual four. */
static bool has_own_type(const struct ranking *ranking)
{
	return ranking != rankings && ranking->counter != SITE_CALLS && ranking->counter != SITE_BYTES;
}

static void put_samples(struct pprof *pprof, const struct report_options *options)
{
	const json_t *facts = pprof->snap->facts;
	g_autoptr(GArray) rows = export_rows(pprof->snap, options),
			  ids = g_array_new(FALSE, FALSE, sizeof(uint64_t));

	const char *const texts[][2] = { { "host", facts_text(facts, "process.host") },
					 { "process", facts_text(facts, "process.name") },
					 { "pid", NULL },
					 { "bytes", NULL } };
	Pprof__Label labels[G_N_ELEMENTS(texts)], *pointers[G_N_ELEMENTS(texts)],
		*size = &labels[G_N_ELEMENTS(texts) - 1];
	for (size_t i = 0; i < G_N_ELEMENTS(texts); i++) {
		labels[i] =
			(Pprof__Label){ PROTOBUF_C_MESSAGE_INIT(&pprof__label__descriptor),
					string_id(pprof, texts[i][0]), string_id(pprof, texts[i][1]), 0, 0 };
		pointers[i] = &labels[i];
	}
	size->num_unit = size->key;
	size[-1].num = (int64_t)facts_number(facts, "process.pid");
	for (guint i = 0; i < rows->len; i++) {
		const struct export_row *row = &g_array_index(rows, struct export_row, i);
		const uint64_t *counters = row->counters;
		int64_t values[] = { (int64_t)counters[SITE_CALLS], (int64_t)counters[SITE_BYTES],
				     (int64_t)counters[SITE_LIVE_BLOCKS], (int64_t)counters[SITE_LIVE_BYTES],
				     row->weight };
		size->num = (int64_t)(counters[SITE_BYTES] / MAX(counters[SITE_CALLS], 1));
		list_locations(pprof, row, ids);
		Pprof__Sample sample = { PROTOBUF_C_MESSAGE_INIT(&pprof__sample__descriptor),
					 ids->len,
					 (uint64_t *)ids->data,
					 G_N_ELEMENTS(values) - !has_own_type(options->ranking),
					 values,
					 G_N_ELEMENTS(pointers),
					 pointers };
		put(pprof, &(Pprof__Profile){ .n_sample = 1, .sample = (Pprof__Sample *[]){ &sample } });
	}
}

static void put_heading(struct pprof *pprof, const struct report_options *options)
{
	const struct ranking *ranking = options->ranking;
	const char *const names[][2] = {
		{ "alloc_objects", "count" },
		{ "alloc_space", "bytes" },
		{ "inuse_objects", "count" },
		{ "inuse_space", "bytes" },
		{ ranking->key, ranking->is_count ? "count" : "bytes" },
		{ "space", "bytes" },
	};
	const json_t *facts = pprof->snap->facts;
	Pprof__ValueType types[G_N_ELEMENTS(names)], *pointers[G_N_ELEMENTS(names)];
	for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
		types[i] = (Pprof__ValueType){ PROTOBUF_C_MESSAGE_INIT(&pprof__value_type__descriptor),
					       string_id(pprof, names[i][0]), string_id(pprof, names[i][1]) };
		pointers[i] = &types[i];
	}
	enum site_counter counter = options->ranking->counter;
	uint64_t sample_bytes = facts_number(facts, "capture.sample_bytes");
	int64_t comment = string_id(pprof, sample_bytes ? "Estimated from samples." : report_doubt(facts));
	g_autoptr(GDateTime) time =
		g_date_time_new_from_iso8601(facts_text(facts, "time") ? facts_text(facts, "time") : "", NULL);
	put(pprof, &(Pprof__Profile){
			   .n_sample_type = G_N_ELEMENTS(names) - 1 - !has_own_type(ranking),
			   .sample_type = pointers,
			   .period_type = &types[G_N_ELEMENTS(names) - 1],
			   .period = (int64_t)MAX(sample_bytes, 1),
			   .time_nanos = time ? (int64_t)((uint64_t)g_date_time_to_unix(time) * 1000000000) : 0,
			   .n_comment = comment != 0,
			   .comment = &comment,
			   .default_sample_type = types[counter == SITE_CALLS   ? 0
							: counter == SITE_BYTES ? 1
										: 3 + has_own_type(ranking)]
							  .type });
}

void report_pprof(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GHashTable) strings = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
			      mappings = g_hash_table_new(g_str_hash, g_str_equal);
	g_autofree bool *has_location = g_new0(bool, snap->locations->len);
	g_autoptr(GString) bytes = g_string_new(NULL);
	struct pprof pprof = { .bytes = bytes,
			       .snap = snap,
			       .strings = strings,
			       .mappings = mappings,
			       .has_location = has_location };
	// The first string must be empty, and the first mapping the program's.
	string_id(&pprof, "");
	mapping_id(&pprof, facts_text(snap->facts, "process.program"));
	put_heading(&pprof, options);
	put_location(&pprof, snap->locations->len, &(struct snapshot_frame){ .function = SMALLER_SITES }, 1);
	put_samples(&pprof, options);
	write_gzip(out, bytes);
}
