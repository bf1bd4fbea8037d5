/* What a snapshot says of its process and of the capture itself. */
#include "cli/session.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_COMMAND_BYTES = 1 << 14 };

json_t *facts_of_program(const struct target *target)
{
	g_auto(GStrv) words = proc_command(target_tid(target));
	json_t *command = json_array();
	// Every snapshot repeats this.
	size_t room_bytes = MAX_COMMAND_BYTES;
	for (char **word = words; *word && room_bytes; word++) {
		size_t size_bytes = strlen(*word) + 1;
		json_array_append_new(command, json_text(size_bytes < room_bytes ? *word : "..."));
		room_bytes -= MIN(size_bytes, room_bytes);
	}
	char name[THREAD_NAME_BYTES] = "";
	proc_thread_name(target_pid(target), name);
	g_autofree char *link = g_strdup_printf("/proc/%d/exe", target_tid(target)),
			*program = g_file_read_link(link, NULL);
	return json_pack("{si so so so so}", "pid", target_pid(target), "name", json_text(name), "command",
			 command, "program", json_text(program), "host", json_text(g_get_host_name()));
}

json_t *facts_of_moment(const char *reason, uint64_t elapsed_ms)
{
	g_autoptr(GDateTime) now = g_date_time_new_now_utc();
	g_autofree char *time = g_date_time_format(now, "%FT%TZ");
	return json_pack("{so ss ss}", "elapsed_ms", json_count(elapsed_ms), "time", time, "reason", reason);
}

char *facts_name_at(void *space, remote_addr address)
{
	const struct loaded_module *module = space_module_at(space, address);
	return module ? name_in_module(module, address) : g_strdup_printf("%#" PRIx64, address);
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

static json_t *process_facts(const struct session *session)
{
	int status = target_exit_status(session->target);
	json_t *facts = json_copy(session->program);
	json_object_update_new(
		facts, json_pack("{so so si}", "exit_status", status >= 0 ? json_integer(status) : json_null(),
				 "forked_from",
				 session->forked_from ? json_integer(session->forked_from) : json_null(),
				 "execs", session->execs));
	if (target_is_job_stopped(session->target))
		json_object_set_new(facts, "stopped", json_true());
	return facts;
}

uint64_t facts_lost_events(const struct session *session)
{
	return session->lost_events + heap_damaged_events(session->heap) +
	       (session->probes ? probes_lost_events(session->probes) : 0);
}

/** From what an event typically costs the target, in `make bench`. */
static uint64_t estimate_overhead_ms(const struct session *session)
{
	enum { JUMP_EVENT_NS = 30, BREAK_EVENT_NS = 35000, UNSAMPLED_PAIR_NS = 5 };
	const struct options *options = session->workshop->options;
	uint64_t cost_ns = session->events * (options->probes == PROBES_JUMP ? JUMP_EVENT_NS : BREAK_EVENT_NS);
	return (cost_ns + (options->sample_bytes
				   ? heap_totals(session->heap, HEAP_MALLOC)->calls * UNSAMPLED_PAIR_NS
				   : 0)) /
	       1000000;
}

static json_t *capture_facts(const struct session *session)
{
	const struct workshop *workshop = session->workshop;
	json_t *probed = json_deep_copy(session->probed);
	add_probed(probed, session->probes);
	const struct heap_totals *totals = heap_totals(session->heap, HEAP_MALLOC);
	json_t *allocators = allocators_in_use(probed);
	json_t *facts = json_pack(
		"{ss so sb so so so so so si si sf so}", "probes",
		workshop->options->probes == PROBES_JUMP ? "jump" : "break", "allocators", allocators,
		"attached", session->attached, "sample_bytes", json_count(workshop->options->sample_bytes),
		"lost_events", json_count(facts_lost_events(session)), "truncated_stacks",
		json_count(totals->calls_by_ending[STACK_TOO_DEEP]), "incomplete_stacks",
		json_count(totals->calls_by_ending[STACK_UNWINDING_FAILED]), "unseen_frees",
		json_count(totals->unseen_frees), "untraced_children", session->untraced_children,
		"unmeasured_programs", session->unmeasured_programs, "longest_stop_ms",
		(double)target_longest_stop_ns(session->target) / 1e6, "probed", probed);
	json_object_update_new(
		facts,
		json_pack("{sb sb so so so so so si si}", "lacks_allocator", session->lacks_allocator,
			  "hooks_probed_late",
			  session->hooks_were_late || (session->lookout && lookout_was_late(session->lookout)),
			  "events", json_count(session->events), "estimated_overhead_ms",
			  json_count(estimate_overhead_ms(session)), "cpu_ms",
			  json_count(session->cpu_ms - session->first_cpu_ms), "own_memory_bytes",
			  json_count(own_peak_memory_bytes()), "memory_limit_bytes",
			  json_count(workshop->memory_limit_bytes), "segments",
			  heap_segment_count(session->heap), "reclaims", workshop->reclaims));
	json_object_update_new(facts,
			       json_pack("{ss sb si si}", "id", workshop->id, "unborn", session->was_unborn,
					 "followed_children", session->followed_children, "stillborn_children",
					 workshop->stillborn_children));
	if (session->failure)
		json_object_set_new(facts, "failure", json_text(session->failure->message));
	return facts;
}

static json_t *rss_facts(const struct session *session)
{
	const uint64_t *sample = session->last_sample.fields;
	json_t *ledger = facts_get(session->inspection.facts, "rss");
	if (!sample[SAMPLE_RSS_BYTES])
		return json_incref(ledger);
	json_t *rss = ledger ? json_copy(ledger)
			     : json_pack("{so so}", "total_bytes", json_count(sample[SAMPLE_RSS_BYTES]),
					 "elapsed_ms", json_count(sample[SAMPLE_MS]));
	json_object_update_new(rss,
			       json_pack("{so so so so}", "program_bytes",
					 json_count(sample[SAMPLE_RSS_BYTES] - sample[SAMPLE_MEMSPY_BYTES]),
					 "memspy_bytes", json_count(sample[SAMPLE_MEMSPY_BYTES]), "first_bytes",
					 json_count(session->first_rss_bytes), "peak_bytes",
					 json_count(session->peak_rss_bytes)));
	return rss;
}

static json_t *heap_facts(const struct session *session)
{
	json_t *heaps = draft_heap_facts(session->heap), *totals = json_object_get(heaps, "malloc");
	static const char *const verdicts[] = { "lost_blocks", "lost_bytes" };
	for (size_t i = 0; i < G_N_ELEMENTS(verdicts); i++)
		json_object_set(totals, verdicts[i],
				facts_get(session->leaks, verdicts[i]) ? facts_get(session->leaks, verdicts[i])
								       : json_null());
	if (session->workshop->options->sample_bytes)
		json_object_set_new(totals, "temporary", json_null());
	if (session->lacks_allocator)
		json_object_update_new(totals, json_pack("{sn sn}", "live_blocks", "live_bytes"));
	return heaps;
}

/** By path: the build IDs, and the sizes and times of the files that have none. */
static json_t *build_facts(const struct catalog *catalog)
{
	json_t *ids = json_object(), *stamps = json_object();
	g_autoptr(GList) modules = catalog_modules(catalog);
	for (const GList *item = modules; item; item = item->next) {
		const struct module *module = item->data;
		g_autofree char *path = g_utf8_make_valid(module->path, -1);
		if (module->build_id)
			json_object_set_new(ids, path, json_string(module->build_id));
		else
			json_object_set_new(stamps, path,
					    json_sprintf("%lu %ld.%ld", module->size_bytes,
							 module->modified.tv_sec, module->modified.tv_nsec));
	}
	return json_pack("{so so}", "build_ids", ids, "file_stamps", stamps);
}

json_t *facts_of(const struct session *session, const char *reason)
{
	json_t *facts = facts_of_moment(reason, session_elapsed_ms(session)), *pools = json_array();
	json_object_update(facts, session->inspection.facts);
	for (size_t kind = HEAP_FIRST_POOL; kind < heap_kind_count(session->heap); kind++)
		json_array_append_new(pools, json_text(heap_name(session->heap, kind)));
	json_object_update_new(facts, json_pack("{so so so* so so* sO*}", "process", process_facts(session),
						"capture", capture_facts(session), "heaps",
						session->measured ? heap_facts(session) : NULL, "pools", pools,
						"rss", rss_facts(session), "leaks", session->leaks));
	json_object_update_new(facts, build_facts(session->workshop->catalog));
	if (session->measured)
		json_object_set_new(
			facts, "arenas",
			arenas_with_history(facts_get(facts, "arenas"), heap_extents(session->heap)));
	return facts;
}
