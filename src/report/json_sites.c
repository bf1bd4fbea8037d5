#include "report/json_sites.h"

#include <string.h>

enum { MAX_FIELD_BYTES = 64, MAX_FIELDS = SITE_COUNTERS + 8 + 2 * SIZE_CLASSES };
enum { SITES_IN_SHARE = 4096, SITES_AHEAD = 8 };

static const char *const site_keys[] = {
	[SITE_CALLS] = "calls",
	[SITE_BYTES] = "bytes",
	[SITE_LARGEST] = "largest",
	[SITE_LIVE_BLOCKS] = "live_blocks",
	[SITE_LIVE_BYTES] = "live_bytes",
	[SITE_PEAK_BYTES] = "peak_bytes",
	[SITE_BYTES_AT_PEAK] = "bytes_at_peak",
	[SITE_TEMPORARY] = "temporary",
	[SITE_RESIDENT_BYTES] = "resident_bytes",
	[SITE_PINNED_BYTES] = "pinned_bytes",
	[SITE_LOST_BLOCKS] = "lost_blocks",
	[SITE_LOST_BYTES] = "lost_bytes",
	[SITE_INDIRECT_BYTES] = "indirectly_lost_bytes",
};
static const char *const endings[STACK_ENDINGS] = { "null", "\"too deep\"", "\"unwinding failed\"",
						    "\"reclaimed\"" };

void json_append_stack(GString *line, const GArray *stack, const struct frame_number *numbers)
{
	size_t start = line->len;
	char *at = g_string_set_size(line, start + stack->len * sizeof *numbers)->str + start;
	for (guint i = 0; i < stack->len; i++) {
		const struct frame_number *number = &numbers[g_array_index(stack, uint32_t, i)];
		memcpy(at, number, sizeof *number);
		at += number->length;
	}
	g_string_truncate(line, (size_t)(at - line->str) - (stack->len > 0));
}

static inline char *put_text(char *at, const char *text)
{
	return mempcpy(at, text, strlen(text));
}

/** printf() would take most of the time of a large report. */
static char *put_value(char *at, uint64_t value, bool measured)
{
	if (!measured)
		return put_text(at, "null");
	*at = '-';
	at += (int64_t)value < 0;
	uint64_t magnitude = (int64_t)value < 0 ? -value : value;
	for (uint64_t rest = magnitude; rest /= 10;)
		at++;
	char *digit = at;
	do
		*digit-- = (char)('0' + magnitude % 10);
	while (magnitude /= 10);
	return at + 1;
}

[[gnu::always_inline]] static inline char *put_field(char *at, const char *key, uint64_t value, bool measured)
{
	return put_value(put_text(put_text(put_text(at, ", \""), key), "\": "), value, measured);
}

static char *put_classes(char *at, const struct snapshot *snap, const struct snapshot_site *site)
{
	uint64_t calls[SIZE_CLASSES];
	snapshot_class_calls(snap, site, calls);
	const char *first = at = put_text(at, ", \"size_classes\": [");
	for (size_t class = 0; class < SIZE_CLASSES; class++) {
		if (!calls[class])
			continue;
		at = put_text(at == first ? at : put_text(at, ", "), "{\"up_to\": ");
		at = put_value(at, 16ULL << class, class + 1 < SIZE_CLASSES);
		at = put_text(put_field(at, "calls", calls[class], true), "}");
	}
	return put_text(at, "]");
}

static char *put_history(char *at, const struct snapshot *snap, const struct snapshot_site *site,
			 uint64_t now_ms)
{
	const uint64_t *counters = site->counters;
	uint64_t freed = counters[SITE_CALLS] - MIN(counters[SITE_CALLS], counters[SITE_LIVE_BLOCKS]);
	at = put_field(at, "oldest_age_ms", now_ms - counters[SITE_OLDEST_MS], counters[SITE_LIVE_BLOCKS]);
	at = put_field(at, "newest_age_ms", now_ms - counters[SITE_NEWEST_MS], counters[SITE_LIVE_BLOCKS]);
	at = put_field(at, "mean_lifetime_ms", counters[SITE_LIFETIME_MS] / MAX(freed, 1), freed);
	at = put_field(at, "first_live_bytes", site->first_live_bytes, snap->index > 0);
	return put_classes(at, snap, site);
}

/** What few sites have, as the members of an object. */
static void append_extras(GString *line, const struct snapshot *snap, const struct snapshot_site *site)
{
	json_auto_t *extras = json_object();
	const json_t *path = snapshot_site_facts(snap, "leaks.paths", site);
	json_object_update(extras, snapshot_site_facts(snap, "site_details", site));
	if (path) {
		g_autoptr(GString) words = g_string_new(NULL);
		report_path(words, snap, path);
		json_object_update_new(extras, json_pack("{so so}", "reachable_from",
							 json_text(facts_text(path, "root")), "path",
							 json_text(words->str)));
	}
	if (site->counters[SITE_SEGMENT_OF])
		json_object_set_new(extras, "segments_of", json_array());
	for (int kind = -1; (kind = g_bit_nth_lsf(site->counters[SITE_SEGMENT_OF], kind)) >= 0;)
		json_array_append_new(json_object_get(extras, "segments_of"),
				      json_text(snap->heap_names[kind]));
	g_autofree char *text = json_dumps(extras, DUMP_FLAGS | JSON_EMBED);
	if (json_object_size(extras))
		g_string_append(g_string_append(line, ", "), text);
}

/** For each site, whether the facts say anything of it. */
static bool *find_mentions(const struct snapshot *snap)
{
	bool *mentioned = g_new0(bool, snap->sites->len + 1);
	json_t *tables[] = { facts_get(snap->facts, "leaks.paths"), facts_get(snap->facts, "site_details") },
	       *value = NULL;
	const char *key = NULL;
	for (size_t i = 0; i < G_N_ELEMENTS(tables); i++)
		json_object_foreach (tables[i], key, value)
			mentioned[MIN(strtoull(key, NULL, 10), snap->sites->len)] = true;
	return mentioned;
}

struct site_writer {
	const struct snapshot *snap;
	const struct frame_number *numbers;
	const bool *mentioned;
	char *heaps[HEAP_KINDS];
	bool measured[G_N_ELEMENTS(site_keys)];
	uint64_t now_ms;
	/* Of one round. */
	void *const *sites;
	size_t count;
	GString *texts[MAX_SHARES];
};

static void append_site(GString *text, const struct site_writer *writer, const struct snapshot_site *site,
			GArray *stack)
{
	const struct snapshot *snap = writer->snap;
	g_string_append(g_string_append(text, ",\n{\"heap\": "), writer->heaps[site->heap]);
	snapshot_stack(snap, site->node, stack);
	json_append_stack(g_string_append(text, ", \"stack\": ["), stack, writer->numbers);
	char fields[MAX_FIELDS * MAX_FIELD_BYTES];
	char *at = put_text(put_text(fields, "], \"stack_cut\": "),
			    endings[SNAPSHOT_ROW(snap, nodes, snapshot_node, site->node)->ending]);
#pragma GCC unroll 32
	for (size_t key = 0; key < G_N_ELEMENTS(site_keys); key++)
		if (site_keys[key])
			at = put_field(at, site_keys[key], site->counters[key],
				       writer->measured[key] &&
					       (key < SITE_PINNED_BYTES || site->heap == HEAP_MALLOC));
	at = snap->older ? put_field(at, "old_live_bytes", site->first_live_bytes, true)
			 : put_history(at, snap, site, writer->now_ms);
	g_string_append_len(text, fields, at - fields);
	if (!snap->older && (site->counters[SITE_SEGMENT_OF] ||
			     (site->counters[SITE_LIVE_BLOCKS] &&
			      writer->mentioned[site - SNAPSHOT_ROW(snap, sites, snapshot_site, 0)])))
		append_extras(text, snap, site);
	g_string_append_c(text, '}');
}

static void append_share(void *work, struct work_share share)
{
	struct site_writer *writer = work;
	g_autoptr(GArray) stack = g_array_new(FALSE, FALSE, sizeof(uint32_t));
	// Strings that another thread has made could share a cache line.
	GString *text = writer->texts[share.index] ? writer->texts[share.index] : g_string_new(NULL);
	writer->texts[share.index] = g_string_truncate(text, 0);
	for (size_t i = share_edge(share, writer->count, 0), end = share_edge(share, writer->count, 1); i < end;
	     i++) {
		__builtin_prefetch(writer->sites[MIN(i + SITES_AHEAD, end - 1)]);
		append_site(text, writer, writer->sites[i], stack);
	}
}

void json_write_sites(FILE *out, const struct snapshot *snap, const GPtrArray *sites,
		      const struct frame_number *numbers)
{
	g_autofree bool *mentioned = find_mentions(snap);
	struct site_writer writer = { .snap = snap,
				      .numbers = numbers,
				      .mentioned = mentioned,
				      .now_ms = facts_number(snap->facts, "elapsed_ms") };
	for (size_t key = 0; key < G_N_ELEMENTS(site_keys); key++)
		writer.measured[key] = report_measures(snap->facts, key);
	for (size_t kind = 0; kind < HEAP_KINDS; kind++) {
		json_auto_t *name = json_text(snap->heap_names[kind]);
		writer.heaps[kind] = json_dumps(name, DUMP_FLAGS);
	}
	fputs(",\n\"sites\": [", out);
	size_t round_sites = (size_t)SITES_IN_SHARE * MIN(g_get_num_processors(), MAX_SHARES);
	for (size_t done = 0; done < sites->len && !ferror(out); done += writer.count) {
		writer.sites = sites->pdata + done;
		writer.count = MIN(sites->len - done, round_sites);
		unsigned shares = helpers_share(writer.count / SITES_IN_SHARE, append_share, &writer);
		for (unsigned i = 0; i < shares; i++) {
			size_t comma = !done && !i;
			fwrite(writer.texts[i]->str + comma, 1, writer.texts[i]->len - comma, out);
		}
	}
	fputs("]", out);
	for (size_t i = 0; i < MAX_SHARES && writer.texts[i]; i++)
		g_string_free(writer.texts[i], TRUE);
	for (size_t kind = 0; kind < HEAP_KINDS; kind++)
		free(writer.heaps[kind]);
}
