/* Massif's output: the heap over time, and a tree of callers for the snapshot itself. */
#include "report/export.h"

#include "report/words.h"

#include <inttypes.h>

enum { MAX_POINTS = 200, MAX_DEPTH = 90, SHOWN_SHARE = 1000 };

static char *label_of(void *unused, const struct snapshot_frame *frame)
{
	g_autofree char *name = export_frame_name(unused, frame),
			*file = g_path_get_basename(frame->file ? frame->file : "");
	g_autofree char *place = escaped(frame->file ? file : frame->module ? frame->module : "generated code");
	// ms_print takes a # for the start of a comment.
	return g_strdelimit(
		frame->file
			? g_strdup_printf("0x%" PRIX64 ": %s (%s:%u)", frame->offset, name, place, frame->line)
			: g_strdup_printf("0x%" PRIX64 ": %s (in %s)", frame->offset, name, place),
		"#", '_');
}

static void put_tree(FILE *out, const struct name_tree *tree, const GArray *paths, const char *label,
		     int64_t weight, int64_t least, int depth)
{
	g_autoptr(GArray) groups = name_tree_group(tree, paths);
	struct path_group *group = (struct path_group *)groups->data;
	guint shown = 0;
	int64_t rest = 0;
	while (depth < MAX_DEPTH && shown < groups->len && group[shown].weight >= least)
		shown++;
	for (guint i = shown; i < groups->len; i++)
		rest += group[i].weight;
	if (groups->len == 1 && (!group->name || !shown)) {
		shown = 0;
		rest = 0;
	}
	fprintf(out, "%*sn%u: %" PRId64 " %s\n", depth, "", shown + (rest > 0), weight, label);
	name_tree_find_callers(tree, paths, group, shown);
	for (guint i = 0; i < shown; i++)
		put_tree(out, tree, group[i].callers,
			 group[i].name ? tree->names->pdata[group[i].name] : "0x0: (end of the stack)",
			 group[i].weight, least, depth + 1);
	if (rest)
		fprintf(out, "%*sn0: %" PRId64 " in %u place%s, all below massif's threshold (0.10%%)\n",
			depth + 1, "", rest, groups->len - shown, plural(groups->len - shown));
}

static void put_point(FILE *out, unsigned number, uint64_t time_ms, uint64_t size_bytes, const char *kind)
{
	fprintf(out,
		"#-----------\nsnapshot=%u\n#-----------\ntime=%" PRIu64 "\nmem_heap_B=%" PRIu64
		"\nmem_heap_extra_B=0\nmem_stacks_B=0\nheap_tree=%s\n",
		number, time_ms, size_bytes, kind);
}

void report_massif(FILE *out, const struct snapshot *snap, const struct report_options *options)
{
	g_autoptr(GString) command = g_string_new(NULL);
	const json_t *words = facts_get(snap->facts, "process.command");
	for (size_t i = 0; i < json_array_size(words); i++)
		append_escaped(g_string_append_c(command, ' '), json_string_value(json_array_get(words, i)));
	fprintf(out, "desc: memspy, %s%s\ncmd:%s\ntime_unit: ms\n", options->ranking->description,
		facts_number(snap->facts, "capture.sample_bytes") ? " (estimated from samples)" : "",
		command->str);
	unsigned number = 0;
	put_point(out, number++, 0, 0, "empty");
	// The timeline is of the whole malloc heap's live bytes, and would not fit any other tree.
	guint step = snap->timeline->len / MAX_POINTS + 1;
	for (guint i = 0;
	     options->ranking == rankings && !options->filter && !options->heap && i < snap->timeline->len;
	     i += step) {
		uint64_t most_bytes = 0;
		for (guint j = i; j < MIN(i + step, snap->timeline->len); j++)
			most_bytes = MAX(most_bytes,
					 SNAPSHOT_ROW(snap, timeline, sample, j)->fields[SAMPLE_PEAK_BYTES]);
		put_point(out, number++, SNAPSHOT_ROW(snap, timeline, sample, i)->fields[SAMPLE_MS], most_bytes,
			  "empty");
	}
	struct name_tree tree;
	name_tree_init(&tree, label_of, NULL);
	g_autoptr(GArray) paths = g_array_new(FALSE, FALSE, sizeof(struct weighted_path));
	int64_t total = export_paths(snap, options, &tree, paths);
	put_point(out, number, MAX(facts_number(snap->facts, "elapsed_ms"), 1), (uint64_t)total, "detailed");
	put_tree(out, &tree, paths, "(heap allocation functions) malloc/new/new[], --alloc-fns, etc.", total,
		 total / SHOWN_SHARE + 1, 0);
	name_tree_clear(&tree);
}
