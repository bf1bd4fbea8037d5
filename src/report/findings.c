/* What the figures mean, in plain words and with a remedy. Each finding is made only on its evidence. */
#include "report/report.h"
#include "report/words.h"

#include <string.h>

/** A share of RSS is worth a finding if it is at least this large, and this part of the whole. */
enum { NOTABLE_BYTES = 4 << 20, NOTABLE_SHARE = 8, MANY_CALLS = 16, LISTED_MAPPINGS = 3, COSTLY_PERCENT = 10 };

struct finder {
	const struct snapshot *snap;
	const json_t *facts;
	json_t *findings;
};

[[gnu::format(printf, 3, 4)]] static void add(struct finder *finder, const char *kind, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	g_autofree char *text = g_strdup_vprintf(format, args);
	va_end(args);
	json_array_append_new(finder->findings, json_pack("{ss so}", "kind", kind, "text", json_text(text)));
}

static bool is_notable(const struct finder *finder, uint64_t size_bytes)
{
	return size_bytes >= NOTABLE_BYTES &&
	       size_bytes >= facts_number(finder->facts, "rss.total_bytes") / NOTABLE_SHARE;
}

static bool is_of(const json_t *arena, const char *allocator)
{
	return g_strcmp0(facts_text(arena, "allocator"), allocator) == 0;
}

static uint64_t sum_of(const struct finder *finder, const char *allocator, const char *key)
{
	uint64_t total = 0;
	const json_t *arenas = facts_get(finder->facts, "arenas");
	for (size_t i = 0; i < json_array_size(arenas); i++)
		if (is_of(json_array_get(arenas, i), allocator))
			total += key ? facts_number(json_array_get(arenas, i), key)
				     : facts_get(json_array_get(arenas, i), "index") != NULL;
	return total;
}

static bool has_background_thread(const struct finder *finder)
{
	return json_is_true(
		facts_get(json_array_get(facts_get(finder->facts, "allocators"), 0), "background_thread"));
}

static void find_leaks(struct finder *finder)
{
	uint64_t blocks = facts_number(finder->facts, "leaks.lost_blocks");
	if (blocks)
		add(finder, "leak",
		    "%s in %s block%s %s leaked: nothing points to %s%s. `report --by lost` ranks the sites.",
		    word_bytes(facts_number(finder->facts, "leaks.lost_bytes")).text, word_count(blocks).text,
		    plural(blocks), blocks == 1 ? "is" : "are", blocks == 1 ? "it" : "them",
		    facts_number(finder->facts, "leaks.unread_bytes")
			    ? ", unless from shared memory that was not read"
			    : "");
}

static void find_hook_faults(struct finder *finder, const json_t *arena)
{
	uint64_t index = facts_number(arena, "index"), abandoned_bytes = facts_number(arena, "abandoned_bytes");
	uint64_t growths = facts_number(arena, "uncommitted_growths"),
		 misaligned = facts_number(arena, "misaligned_allocs");
	bool lacks_split = facts_get(arena, "hooks") && !facts_get(arena, "hooks.split");
	if (abandoned_bytes || (lacks_split && growths && !facts_get(arena, "abandoned_bytes")))
		add(finder, "abandoned-extents",
		    "Arena %lu has abandoned %s that its alloc hook gave it: %s, so jemalloc drops each large "
		    "extent and asks again for the "
		    "exact size. Add split and merge hooks that return false, and set *commit to true in "
		    "alloc; or run with retain:false.",
		    index, abandoned_bytes ? word_bytes(abandoned_bytes).text : "memory",
		    lacks_split ? "there is no split hook" : "the split hook has failed");
	else if (facts_get(arena, "hooks") &&
		 facts_number(arena, "reserved_bytes") >
			 facts_number(arena, "committed_bytes") + abandoned_bytes &&
		 (!facts_get(arena, "hooks.commit") || (facts_number(arena, "operations.commit.calls") &&
							!facts_number(arena, "operations.commit.ok"))))
		add(finder, "uncommitted-extents",
		    "Arena %lu cannot use the %s that it has retained: its alloc hook leaves *commit false and "
		    "nothing commits the pieces, so "
		    "jemalloc asks again for the exact size. Set *commit to true in alloc, or add a commit "
		    "hook that returns false.",
		    index, word_bytes(facts_number(arena, "retained_bytes")).text);
	if (misaligned)
		add(finder, "ignored-alignment",
		    "The alloc hook of arena %lu has ignored its alignment argument %s time%s. jemalloc does "
		    "not check, so aligned "
		    "allocations can come back misaligned. Round the address up to that argument.",
		    index, word_count(misaligned).text, plural(misaligned));
	uint64_t decommits = facts_number(arena, "operations.decommit.calls");
	if (decommits >= MANY_CALLS && facts_get(arena, "hooks") &&
	    !facts_number(arena, "operations.decommit.ok"))
		add(finder, "decommit-fails",
		    "Decommit has failed all %s times in arena %lu, as the default hook does whenever the "
		    "kernel overcommits. %s Count RAM "
		    "from the kernel's pages, as memspy's resident figure does, not from hook calls.",
		    word_count(decommits).text, index,
		    facts_number(arena, "operations.purge_forced.ok") &&
				    facts_number(arena, "purged_bytes") >
					    facts_number(arena, "operations.purge_forced.bytes") / 2
			    ? "The purge that follows does free the pages, but they stay committed, and come "
			      "back by page faults that no hook sees."
		    : facts_get(arena, "hooks.purge_forced")
			    ? "Its purge_forced hook has freed nothing either, so freed pages stay resident."
			    : "There is no forced purge either, so freed pages stay resident; add a "
			      "purge_forced hook.");
}

static void find_resident_retained(struct finder *finder, const json_t *arena)
{
	uint64_t size_bytes = facts_number(arena, "resident_retained_bytes");
	const char *reason = facts_get(arena, "hooks")
				     ? "Its hooks have not given the pages back; have purge_forced call "
				       "madvise(MADV_DONTNEED) and return false."
			     : facts_number(finder->facts, "rss.locked_bytes") >= size_bytes
				     ? "The process has locked its memory, and the kernel does not purge that."
			     : facts_number(finder->facts, "rss.huge_bytes") >= size_bytes
				     ? "Transparent huge pages fill in what lies beside live blocks; thp:never "
				       "in MALLOC_CONF prevents that."
				     : NULL;
	if (reason && is_notable(finder, size_bytes))
		add(finder, "resident-retained",
		    "Arena %lu counts %s as given back that is still in RAM, and no purge will look at it "
		    "again. %s",
		    facts_number(arena, "index"), word_bytes(size_bytes).text, reason);
}

static void find_thrashing(struct finder *finder, const json_t *arena)
{
	uint64_t refaulted_bytes = facts_number(arena, "refaulted_bytes"),
		 purged_bytes = facts_number(arena, "purged_bytes");
	uint64_t seconds = facts_number(finder->facts, "elapsed_ms") / 1000 + 1;
	if (refaulted_bytes < 16ULL * NOTABLE_BYTES || refaulted_bytes < purged_bytes / 2 ||
	    refaulted_bytes / seconds < NOTABLE_BYTES ||
	    refaulted_bytes / 4 < facts_number(arena, "resident_bytes"))
		return;
	g_autoptr(GString) name = g_string_new(NULL);
	append_arena_name(name, arena);
	g_autofree char *remedy =
		facts_number(arena, "explicitly_purged_bytes") > purged_bytes / 2
			? g_strdup("The program asks for most of these purges itself; have it ask less often.")
		: is_of(arena, "glibc") ? g_strdup(facts_get(arena, "index")
							   ? "Raise MALLOC_TRIM_THRESHOLD_ or MALLOC_TOP_PAD_."
							   : "Reuse the large blocks, or for those under 32 "
							     "MiB, raise MALLOC_MMAP_THRESHOLD_.")
		: is_of(arena, "jemalloc")
			? g_strdup_printf("Raise dirty_decay_ms, which is %ld for this arena, or "
					  "oversize_threshold for blocks of 8 MiB and more.",
					  (long)facts_number(arena, "dirty_decay_ms"))
			: g_strdup("Have the allocator wait longer before it gives pages back.");
	add(finder, "purge-refault",
	    "Arena %s has given back %s and touched about %s of that again, so it pays for page faults and RSS "
	    "does not fall. %s",
	    name->str, word_bytes(purged_bytes).text, word_bytes(refaulted_bytes).text, remedy);
}

static void find_idle_dirt(struct finder *finder)
{
	bool has_hooks = false;
	uint64_t overdue_bytes = 0, kept_bytes = 0,
		 returnable_bytes = sum_of(finder, "jemalloc", "returnable_bytes");
	const json_t *arenas = facts_get(finder->facts, "arenas");
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		const json_t *arena = json_array_get(arenas, i);
		int64_t decay_ms = json_integer_value(facts_get(arena, "dirty_decay_ms"));
		uint64_t dirty_bytes =
			MIN(facts_number(arena, "dirty_bytes"), facts_number(arena, "returnable_bytes"));
		has_hooks |= dirty_bytes && facts_get(arena, "hooks");
		kept_bytes += decay_ms < 0 ? dirty_bytes : 0;
		overdue_bytes += decay_ms > 0 && facts_number(arena, "decay_idle_ms") > (uint64_t)decay_ms
					 ? dirty_bytes
					 : 0;
	}
	if (overdue_bytes >= NOTABLE_BYTES / 4 && !has_background_thread(finder))
		add(finder, "idle-dirty",
		    "%s of dirty pages are overdue for purging: jemalloc purges only when it is called, and "
		    "their arenas are idle. "
		    "Set background_thread:true in MALLOC_CONF.",
		    word_bytes(overdue_bytes).text);
	else if (is_notable(finder, kept_bytes))
		add(finder, "idle-dirty",
		    "%s of dirty pages will never be purged, because dirty_decay_ms is -1. Give it a time, "
		    "such as 10000.",
		    word_bytes(kept_bytes).text);
	else if (is_notable(finder, returnable_bytes))
		add(finder, "purgeable",
		    "A purge would return %s%s, which is free and waiting for decay. A lower dirty_decay_ms or "
		    "muzzy_decay_ms%s gives it back sooner.",
		    word_bytes(returnable_bytes).text, has_hooks ? " if the program's hooks allow it" : "",
		    has_background_thread(finder) ? "" : ", with background_thread:true,");
}

static char *name_pinner(const struct finder *finder, uint64_t pinned_bytes)
{
	const struct snapshot_site *most = NULL;
	for (guint i = 0; i < finder->snap->sites->len; i++) {
		const struct snapshot_site *site = SNAPSHOT_ROW(finder->snap, sites, snapshot_site, i);
		most = !most || site->counters[SITE_PINNED_BYTES] > most->counters[SITE_PINNED_BYTES] ? site
												      : most;
	}
	if (!most || most->counters[SITE_PINNED_BYTES] < pinned_bytes / 4 ||
	    !report_measures(finder->facts, SITE_PINNED_BYTES))
		return g_strdup(facts_get(finder->facts, "heaps")
					? "`report --by pinned` ranks the sites that memspy has seen."
					: "`memspy run` would name the sites that pin it.");
	GString *text = g_string_new(NULL);
	g_string_printf(text, "%s is pinned by ", word_bytes(most->counters[SITE_PINNED_BYTES]).text);
	report_short_stack(text, finder->snap, most->node, 1);
	return g_string_free(g_string_append_c(text, '.'), FALSE);
}

static void find_sparse_slabs(struct finder *finder)
{
	uint64_t pinned_bytes = 0, live_bytes = 0,
		 returnable_bytes = sum_of(finder, "jemalloc", "returnable_bytes");
	const json_t *classes = facts_get(finder->facts, "size_classes"), *worst = NULL;
	for (size_t i = 0; i < json_array_size(classes); i++) {
		const json_t *class = json_array_get(classes, i);
		if (!facts_number(class, "slabs") ||
		    facts_number(class, "blocks") > facts_number(class, "slots") / 4 * 3)
			continue;
		pinned_bytes += facts_number(class, "pinned_bytes");
		live_bytes += facts_number(class, "live_bytes");
		worst = facts_number(class, "pinned_bytes") > facts_number(worst, "pinned_bytes") ? class
												  : worst;
	}
	if (!is_notable(finder, pinned_bytes))
		return;
	g_autofree char *pinner = name_pinner(finder, pinned_bytes);
	add(finder, "sparse-slabs",
	    "%s is free inside slabs that are %.0f%% full, most of it in the %s class; a purge would return "
	    "%s. Only freeing or moving the "
	    "remaining blocks gives it back; new blocks of the same sizes will reuse it. %s",
	    word_bytes(pinned_bytes).text,
	    100.0 * (double)live_bytes / ((double)live_bytes + (double)pinned_bytes),
	    word_bytes(facts_number(worst, "size")).text,
	    returnable_bytes < pinned_bytes / 100 ? "next to nothing" : word_bytes(returnable_bytes).text,
	    pinner);
}

static void find_padding(struct finder *finder)
{
	uint64_t padding_bytes = 0;
	const json_t *classes = facts_get(finder->facts, "size_classes");
	for (size_t i = 0; i < json_array_size(classes); i++)
		if (!facts_number(json_array_get(classes, i), "slabs"))
			padding_bytes += facts_number(json_array_get(classes, i), "pinned_bytes");
	if (is_notable(finder, padding_bytes))
		add(finder, "large-padding",
		    "%s is padding: jemalloc adds a page to each block of 16 KiB and more. From 5.3, "
		    "cache_oblivious:false in MALLOC_CONF saves it.",
		    word_bytes(padding_bytes).text);
}

static void find_glibc_waste(struct finder *finder)
{
	uint64_t returnable_bytes = sum_of(finder, "glibc", "returnable_bytes"),
		 arenas = sum_of(finder, "glibc", NULL);
	uint64_t top_bytes = sum_of(finder, "glibc", "untrimmable_top_bytes");
	g_autofree char *fewer = arenas > 2 ? g_strdup_printf(" It is spread over %lu arenas, which cannot "
							      "share it; MALLOC_ARENA_MAX=2 would keep fewer.",
							      arenas)
					    : g_strdup("");
	if (is_notable(finder, returnable_bytes))
		add(finder, "trimmable",
		    "malloc_trim(0) would return %s. It is free, but free() shrinks an arena only from its "
		    "top.%s",
		    word_bytes(returnable_bytes).text, fewer);
	if (is_notable(finder, top_bytes))
		add(finder, "untrimmed-tops",
		    "%s is free at the tops of threads' arenas, which malloc_trim leaves alone. Setting "
		    "MALLOC_TRIM_THRESHOLD_=131072 "
		    "keeps free() shrinking them.",
		    word_bytes(top_bytes).text);
}

/** jemalloc's are in slabs and padding, which have findings of their own. */
static void find_pinned_pages(struct finder *finder)
{
	uint64_t all_bytes = facts_number(finder->facts, "rss.parts.free_pinned");
	uint64_t pinned_bytes = all_bytes - MIN(all_bytes, sum_of(finder, "jemalloc", "pinned_bytes"));
	if (is_notable(finder, pinned_bytes) ||
	    (pinned_bytes >= NOTABLE_BYTES && pinned_bytes > facts_number(finder->facts, "rss.parts.live"))) {
		g_autofree char *pinner = name_pinner(finder, pinned_bytes);
		add(finder, "pinned-pages",
		    "%s is free but shares its pages with live blocks, so no trim can return it. Make "
		    "long-lived blocks apart from short-lived ones. %s",
		    word_bytes(pinned_bytes).text, pinner);
	}
}

static void find_outsiders(struct finder *finder, const char *row, const char *kind, const char *what)
{
	uint64_t size_bytes = facts_number(facts_get(finder->facts, "rss.parts"), row);
	if (!is_notable(finder, size_bytes) || size_bytes < facts_number(finder->facts, "rss.total_bytes") / 4)
		return;
	g_autoptr(GString) list = g_string_new(NULL);
	const json_t *mappings = facts_get(finder->facts, "mappings");
	for (size_t i = 0, listed = 0; i < json_array_size(mappings) && listed < LISTED_MAPPINGS; i++) {
		const json_t *mapping = json_array_get(mappings, i);
		uint64_t part_bytes = facts_number(facts_get(mapping, "parts"), row);
		if (part_bytes < size_bytes / 20)
			continue;
		g_string_append_printf(list, "%s%s in ", listed++ ? ", " : " Most is ",
				       word_bytes(part_bytes).text);
		append_escaped(list, facts_text(mapping, "name") ? facts_text(mapping, "name") : "the mapping");
		append_escaped(g_string_append(list, " at "), facts_text(mapping, "address"));
	}
	add(finder, kind, "%s %s.%s%s", word_bytes(size_bytes).text, what, list->str, list->len ? "." : "");
}

static void find_cost(struct finder *finder)
{
	uint64_t added_ms = facts_number(finder->facts, "capture.estimated_overhead_ms");
	double percent = report_overhead_percent(added_ms, facts_number(finder->facts, "capture.cpu_ms"),
						 facts_number(finder->facts, "elapsed_ms"));
	if (added_ms >= 50 && percent >= COSTLY_PERCENT && !facts_number(finder->facts, "capture.sample_bytes"))
		add(finder, "overhead", "Recording every allocation slows the process by roughly %.0f%%. %s",
		    percent,
		    g_strcmp0(facts_text(finder->facts, "capture.probes"), "break") == 0
			    ? "Jump probes cost far less, and --sample less still."
			    : "--sample 512k costs a few percent at most.");
}

json_t *report_findings(const struct snapshot *snap)
{
	struct finder finder = { snap, snap->facts, json_array() };
	const json_t *arenas = facts_get(snap->facts, "arenas");
	find_leaks(&finder);
	find_sparse_slabs(&finder);
	find_padding(&finder);
	find_glibc_waste(&finder);
	find_pinned_pages(&finder);
	find_idle_dirt(&finder);
	for (size_t i = 0; i < json_array_size(arenas); i++) {
		find_hook_faults(&finder, json_array_get(arenas, i));
		find_resident_retained(&finder, json_array_get(arenas, i));
		find_thrashing(&finder, json_array_get(arenas, i));
	}
	find_outsiders(&finder, "other_anonymous", "outside-allocators",
		       snap->heap_names[HEAP_FIRST_POOL]
			       ? "is anonymous memory outside malloc, which includes the segments that the "
				 "named pools have mapped"
			       : "is anonymous memory outside every allocator that memspy knows: a runtime's "
				 "own heap, "
				 "or a pool. The mmap heap has the sites that memspy has seen map it");
	find_outsiders(&finder, "unexplained", "unexplained", "could not be explained");
	find_cost(&finder);
	return finder.findings;
}
