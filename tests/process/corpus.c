/* Runs each "// build:" line of each program in corpus/ under both kinds of probe, and with sampling. */
#include "support/support.h"

struct variant {
	char *source, *command;
	bool compares; /* it makes the same calls on every run */
};

static const char *directive(const char *source, const char *name)
{
	const char *label = text_of("\n// %s: ", name);
	const char *found = strstr(file_text(source_path(source)), label);
	return found ? text_of("%.*s", (int)strcspn(found + strlen(label), "\n"), found + strlen(label)) : "";
}

static json_t *record(const struct variant *variant, const char *probes, const char *environment)
{
	const char *program = build(variant->source, variant->command);
	struct process *spy = SHELL("exec env %s %s \"$MEMSPY\" run -o " RECORDING " --probes=%s '%s'",
				    environment, directive(variant->source, "command"), probes, program);
	FINISH(spy, (int)strtol(directive(variant->source, "status"), NULL, 10));
	json_t *report = REPORT(RECORDING);
	judge(report, spy->out->str);
	return report;
}

static int compare_texts(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/** Every site with its whole stack of addresses and its counters, in a fixed order. */
static const char *digest(const json_t *report)
{
	g_autoptr(GPtrArray) lines = g_ptr_array_new_with_free_func(g_free);
	const json_t *site = NULL, *frame = NULL;
	size_t i = 0;
	json_array_foreach (value_at(report, "sites"), i, site) {
		GString *line = g_string_new(string_at(site, "heap"));
		for (size_t depth = 0; (frame = frame_of(report, site, depth)); depth++)
			g_string_append_printf(line, " %s", string_at(frame, "offset"));
		static const char *const counters[] = { "calls",      "bytes",         "live_bytes",
							"peak_bytes", "bytes_at_peak", "temporary" };
		for (size_t j = 0; j < G_N_ELEMENTS(counters); j++)
			g_string_append_printf(line, " %ld", number_at(site, counters[j]));
		g_ptr_array_add(lines, g_string_free(line, FALSE));
	}
	g_ptr_array_sort(lines, compare_texts);
	g_ptr_array_add(lines, NULL);
	g_autofree char *joined = g_strjoinv("\n", (char **)lines->pdata);
	return text_of("%s", joined);
}

static void counts_and_stacks_are_exact(void **state)
{
	const struct variant *variant = *state;
	const json_t *by_break = record(variant, "break", "SHORT_RUN=1");
	if (*directive(variant->source, "options"))
		return;
	const json_t *by_jump = record(variant, "jump", variant->compares ? "SHORT_RUN=1" : "");
	record(variant, "jump --sample=1 --seed=1", "SHORT_RUN=1");
	if (!variant->compares)
		return;
	file_write("jump", digest(by_jump));
	file_write("break", digest(by_break));
	FINISH(START("diff", "jump", "break"), 0);
}

static int set_up(void **state [[maybe_unused]])
{
	return test_setup(&(void *){ NULL });
}

int main(void)
{
	static const char *const repeatable[] = {
		"libc_api.c",   "cxx_new.cpp",       "cxx_throw.cpp",   "deep.c",
		"frames.c",     "initializer.c",     "jemalloc_api.c",  "overrides.c",
		"coroutines.c", "signal_handlers.c", "short_entries.c", NULL
	};
	GArray *cases = g_array_new(FALSE, FALSE, sizeof(struct CMUnitTest));
	g_autofree char *folder = g_build_filename(getenv("TEST_SOURCES"), "corpus", NULL);
	g_autoptr(GDir) dir = g_dir_open(folder, 0, NULL);
	for (const char *name; (name = g_dir_read_name(dir));) {
		g_autofree char *path = g_build_filename(folder, name, NULL);
		g_autofree char *text = NULL;
		g_file_get_contents(path, &text, NULL, NULL);
		g_auto(GStrv) lines = g_strsplit(text, "\n", -1);
		for (size_t i = 0; g_str_has_prefix(lines[i], "// build: "); i++) {
			struct variant variant = { g_strconcat("corpus/", name, NULL),
						   g_strdup(lines[i] + strlen("// build: ")),
						   g_strv_contains(repeatable, name) };
			struct CMUnitTest test = { g_strdup_printf("%s.%zu", name, i),
						   counts_and_stacks_are_exact, set_up, test_teardown,
						   g_memdup2(&variant, sizeof variant) };
			g_array_append_val(cases, test);
		}
	}
	return cases->len == 0 || run_cases(__FILE__, (const struct CMUnitTest *)cases->data, cases->len);
}
