/* What a snapshot says of its process and of the capture itself. */
#include "cli/session.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_MAPPINGS = 100, MAX_COMMAND_BYTES = 1 << 14 };

void facts_note_program(struct session *session)
{
	pid_t tid = target_tid(session->target);
	g_auto(GStrv) words = proc_command(tid);
	json_decref(session->command);
	session->command = json_array();
	// Every snapshot repeats this.
	size_t room_bytes = MAX_COMMAND_BYTES;
	for (char **word = words; *word && room_bytes; word++) {
		size_t size_bytes = strlen(*word) + 1;
		json_array_append_new(session->command, json_text(size_bytes < room_bytes ? *word : "..."));
		room_bytes -= MIN(size_bytes, room_bytes);
	}
	char name[THREAD_NAME_BYTES] = "";
	proc_thread_name(target_pid(session->target), name);
	g_free(session->name);
	session->name = g_strdup(name);
}

static json_t *find_module(const json_t *probed, const json_t *path)
{
	for (size_t i = 0; i < json_array_size(probed); i++)
		if (json_equal(facts_get(json_array_get(probed, i), "module"), path))
			return json_array_get(probed, i);
	return NULL;
}

static void add_probed(json_t *probed, const struct probes *probes)
{
	const GPtrArray *modules = probes ? probes_allocators(probes) : NULL;
	for (guint i = 0; modules && i < modules->len; i++) {
		const struct probed_module *module = modules->pdata[i];
		json_t *functions = json_array(), *path = json_text(module->path);
		json_t *earlier = find_module(probed, path);
		uint64_t calls = facts_number(earlier, "calls");
		for (guint j = 0; j < module->ids->len; j++) {
			json_array_append_new(
				functions,
				json_text(probes_symbol(probes, g_array_index(module->ids, uint16_t, j))));
			calls += probes_returns(probes, g_array_index(module->ids, uint16_t, j));
		}
		json_t *entry = json_pack("{ss so sb so so}", "allocator", module->survey->allocator, "module",
					  path, "libc", module->survey->allocator_is_libc, "calls",
					  json_count(calls), "functions", functions);
		if (earlier)
			json_object_update_new(earlier, entry);
		else
			json_array_insert_new(
				probed, module->survey->allocator_is_libc ? json_array_size(probed) : 0, entry);
	}
}

void facts_note_probes(struct session *session)
{
	add_probed(session->probed, session->probes);
	session->lost_events += probes_lost_events(session->probes);
}

/** libc's allocator is there in every process, so beside another it is named only if it has been used. */
static json_t *allocators_in_use(const json_t *probed)
{
	json_t *names = json_array();
	for (size_t i = 0; i < json_array_size(probed); i++) {
		const json_t *module = json_array_get(probed, i);
		json_t *name = facts_get(module, "allocator");
		bool listed =
			i > 0 && json_is_true(facts_get(module, "libc")) && !facts_number(module, "calls");
		for (size_t j = 0; j < json_array_size(names); j++)
			listed |= json_equal(json_array_get(names, j), name);
		if (!listed)
			json_array_append(names, name);
	}
	return names;
}

struct resident_mapping {
	const struct mapping *mapping;
	uint64_t resident_bytes;
};

static int most_resident_first(const void *left, const void *right)
{
	uint64_t a = ((const struct resident_mapping *)left)->resident_bytes,
		 b = ((const struct resident_mapping *)right)->resident_bytes;
	return (a < b) - (a > b);
}

void facts_note_mappings(struct session *session)
{
	// smaps is maps with more lines behind each mapping, in the same order.
	char *text = proc_read(target_tid(session->target), "smaps", NULL);
	g_autofree char *fields = g_strdup(text);
	g_autoptr(maps) list = maps_parse(text ? text : g_strdup(""));
	g_autoptr(GArray) rows = g_array_new(FALSE, FALSE, sizeof(struct resident_mapping));
	const char *at = fields;
	for (size_t i = 0; i < list->count && *(at = proc_field(at, "Rss")); i++) {
		struct resident_mapping row = { &list->rows[i], g_ascii_strtoull(at, NULL, 10) * 1024 };
		g_array_append_val(rows, row);
	}
	if (rows->len == 0)
		return;
	g_array_sort(rows, most_resident_first);
	json_decref(session->mappings);
	session->mappings = json_array();
	for (guint i = 0; i < MIN(rows->len, MAX_MAPPINGS); i++) {
		const struct resident_mapping *row = &g_array_index(rows, struct resident_mapping, i);
		const struct mapping *mapping = row->mapping;
		json_array_append_new(session->mappings,
				      json_pack("{so so so so}", "address",
						json_sprintf("0x%" PRIx64, mapping->range.start), "bytes",
						json_count(mapping->range.end - mapping->range.start),
						"resident_bytes", json_count(row->resident_bytes), "name",
						json_text(*mapping->path ? mapping->path : NULL)));
	}
}

static json_t *process_facts(const struct session *session)
{
	int status = target_exit_status(session->target);
	return json_pack("{si so sO so so si}", "pid", target_pid(session->target), "name",
			 json_text(session->name), "command", session->command, "exit_status",
			 status >= 0 ? json_integer(status) : json_null(), "forked_from",
			 session->forked_from ? json_integer(session->forked_from) : json_null(), "execs",
			 session->execs);
}

static json_t *capture_facts(const struct session *session)
{
	json_t *probed = json_deep_copy(session->probed);
	add_probed(probed, session->probes);
	uint64_t lost = session->lost_events + heap_damaged_events(session->heap) +
			(session->probes ? probes_lost_events(session->probes) : 0);
	const struct heap_totals *totals = heap_totals(session->heap, HEAP_MALLOC);
	json_t *allocators = allocators_in_use(probed);
	return json_pack("{ss so sb si so so so so si si sf so}", "probes",
			 session->workshop->options->probes == PROBES_JUMP ? "jump" : "break", "allocators",
			 allocators, "attached", session->attached, "sample_bytes", 0, "lost_events",
			 json_count(lost), "truncated_stacks",
			 json_count(totals->calls_by_ending[STACK_TOO_DEEP]), "incomplete_stacks",
			 json_count(totals->calls_by_ending[STACK_UNWINDING_FAILED]), "unseen_frees",
			 json_count(totals->unseen_frees), "untraced_children", session->untraced_children,
			 "unmeasured_programs", session->unmeasured_programs, "longest_stop_ms",
			 (double)target_longest_stop_ns(session->target) / 1e6, "probed", probed);
}

json_t *facts_of(const struct session *session, const char *reason)
{
	g_autoptr(GDateTime) now = g_date_time_new_now_utc();
	g_autofree char *time = g_date_time_format(now, "%FT%TZ");
	const uint64_t *sample = session->last_sample.fields;
	json_t *rss = NULL;
	if (sample[SAMPLE_RSS_BYTES])
		rss = json_pack("{so so so so}", "total_bytes", json_count(sample[SAMPLE_RSS_BYTES]),
				"memspy_bytes", json_count(sample[SAMPLE_MEMSPY_BYTES]), "first_bytes",
				json_count(session->first_rss_bytes), "elapsed_ms",
				json_count(sample[SAMPLE_MS]));
	return json_pack("{so ss ss so so so* so* sO*}", "elapsed_ms", json_count(session_elapsed_ms(session)),
			 "time", time, "reason", reason, "process", process_facts(session), "capture",
			 capture_facts(session), "heaps",
			 session->measured ? draft_heap_facts(session->heap) : NULL, "rss", rss, "mappings",
			 session->measured ? NULL : session->mappings);
}
