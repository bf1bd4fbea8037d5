/* Reading JSON reports. */
#include "support/support.h"

#include <stdio.h>

static json_t *kept;

void reports_release(void)
{
	json_decref(kept);
	kept = NULL;
}

static json_t *keep(json_t *json)
{
	kept = kept ? kept : json_array();
	json_array_append_new(kept, json);
	return json;
}

json_t *json_of(const char *text)
{
	json_error_t error;
	json_t *json = json_loads(text, JSON_REJECT_DUPLICATES | JSON_DISABLE_EOF_CHECK, &error);
	if (!json)
		fail_msg("not JSON, at line %d: %s", error.line, error.text);
	return keep(json);
}

json_t *report_with(const char *const *arguments)
{
	const char *argv[16] = { memspy_path(), "report", "--format", "json" };
	for (size_t i = 0; arguments[i]; i++)
		argv[4 + i] = arguments[i];
	return json_of(FINISH(process_start(argv), 0)->out->str);
}

json_t *value_at(const json_t *json, const char *path)
{
	g_auto(GStrv) steps = g_strsplit(path, ".", -1);
	for (char **step = steps; *step; step++)
		json = json_is_array(json) ? json_array_get(json, strtoul(*step, NULL, 10))
					   : json_object_get(json, *step);
	return json_is_null(json) ? NULL : (json_t *)json;
}

int64_t number_at(const json_t *json, const char *path)
{
	const json_t *value = value_at(json, path);
	if (!json_is_integer(value))
		fail_msg("%s is not a whole number", path);
	return json_integer_value(value);
}

const char *string_at(const json_t *json, const char *path)
{
	const char *text = json_string_value(value_at(json, path));
	return text ? text : "";
}

json_t *frame_of(const json_t *report, const json_t *site, size_t depth)
{
	const json_t *index = json_array_get(json_object_get(site, "stack"), depth);
	return index ? json_array_get(json_object_get(report, "frames"), (size_t)json_integer_value(index))
		     : NULL;
}

static const char *function_of(const json_t *frame, int *length)
{
	const char *name = json_string_value(json_object_get(frame, "function"));
	name = name ? name : "?";
	*length = (int)strcspn(name, "(");
	return name;
}

const char *stack_of(const json_t *report, const json_t *site)
{
	g_autoptr(GString) names = g_string_new(" ");
	const json_t *frame = NULL;
	for (size_t depth = 0; (frame = frame_of(report, site, depth)); depth++) {
		int length = 0;
		const char *name = function_of(frame, &length);
		g_string_append_printf(names, "%.*s ", length, name);
	}
	return text_of("%s", names->str);
}

static bool is_in(const json_t *report, const json_t *site, const char *function)
{
	// These are libc's and no allocator's, and stand in front of their caller.
	static const char *const wrappers[] = { "strdup", "__strdup", "reallocarray", NULL };
	for (size_t depth = 0;; depth++) {
		int length = 0;
		const char *name = function_of(frame_of(report, site, depth), &length);
		if (!g_strv_contains(wrappers, name))
			return (size_t)length == strlen(function) &&
			       strncmp(name, function, (size_t)length) == 0;
	}
}

json_t *sites_in(const json_t *report, const char *function)
{
	json_t *found = keep(json_array()), *site = NULL;
	size_t i = 0;
	json_array_foreach (json_object_get(report, "sites"), i, site)
		if (is_in(report, site, function))
			json_array_append(found, site);
	return found;
}

json_t *only_site_in(const json_t *report, const char *function)
{
	const json_t *sites = sites_in(report, function);
	if (json_array_size(sites) != 1)
		fail_msg("%zu sites in %s", json_array_size(sites), function);
	return json_array_get(sites, 0);
}

int64_t total_in(const json_t *report, const char *function, const char *counter)
{
	int64_t total = 0;
	const json_t *sites = sites_in(report, function);
	for (size_t i = 0; i < json_array_size(sites); i++)
		total += number_at(json_array_get(sites, i), counter);
	return total;
}

static void judge_counts(const json_t *report, char **words)
{
	for (char **word = words + 1; *word; word++) {
		g_auto(GStrv) pair = g_strsplit(*word, "=", 2);
		int64_t got = total_in(report, words[0], pair[0]);
		int64_t wanted = g_ascii_strtoll(pair[1], NULL, 10);
		// With --sample=1, only the smallest blocks are left to chance; but a failed realloc() counts as a free.
		bool is_rough = number_at(report, "capture.sample_bytes") &&
				(strcmp(pair[0], "calls") != 0 || llabs(got - wanted) <= 4 + wanted / 3);
		if (got != wanted && !is_rough)
			fail_msg("%s has %s=%ld, not %s", words[0], pair[0], got, pair[1]);
	}
}

static void judge_stack(const json_t *report, char **words)
{
	const json_t *sites = sites_in(report, words[0]);
	assert_true(json_array_size(sites) > 0);
	for (size_t i = 0; i < json_array_size(sites); i++) {
		const char *stack = stack_of(report, json_array_get(sites, i)), *rest = stack;
		for (char **word = words; *word && rest; word++)
			rest = (rest = strstr(rest, text_of(" %s ", *word))) ? rest + strlen(*word) : NULL;
		if (!rest)
			fail_msg("a stack of %s is%.500s", words[0], stack);
	}
}

static void judge_alike(const json_t *report, const char *function)
{
	const json_t *sites = sites_in(report, function);
	for (size_t i = 0; i < json_array_size(sites); i++) {
		const json_t *site = json_array_get(sites, i);
		if (number_at(site, "bytes") != number_at(site, "calls") * number_at(site, "largest"))
			fail_msg("blocks of several sizes have the stack%s", stack_of(report, site));
	}
}

void judge(const json_t *report, const char *output)
{
	assert_contains(output, "EXPECT ");
	assert_lacks(output, "FAIL");
	assert_int_equal(number_at(report, "capture.lost_events"), 0);
	assert_int_equal(number_at(report, "capture.unseen_frees"), 0);
	g_auto(GStrv) lines = g_strsplit(output, "\n", -1);
	for (char **line = lines; *line; line++) {
		g_auto(GStrv) words = g_strsplit(*line, " ", -1);
		if (g_strcmp0(words[0], "EXPECT") == 0)
			judge_counts(report, words + 1);
		else if (g_strcmp0(words[0], "STACK") == 0)
			judge_stack(report, words + 1);
		else if (g_strcmp0(words[0], "ALIKE") == 0)
			judge_alike(report, words[1]);
	}
}

const char *finding_in(const json_t *report, const char *kind)
{
	for (size_t i = 0; i < json_array_size(value_at(report, "findings")); i++)
		if (strcmp(string_at(report, text_of("findings.%zu.kind", i)), kind) == 0)
			return string_at(report, text_of("findings.%zu.text", i));
	return NULL;
}

int64_t ledger_sum(const json_t *report)
{
	int64_t sum = 0;
	json_t *parts = value_at(report, "rss.parts");
	for (void *at = json_object_iter(parts); at; at = json_object_iter_next(parts, at)) {
		assert_true(json_integer_value(json_object_iter_value(at)) >= 0);
		sum += json_integer_value(json_object_iter_value(at));
	}
	return sum;
}

void assert_ledger_adds_up(const json_t *report)
{
	int64_t kernel_bytes = number_at(report, "rss.kernel_bytes");
	assert_int_equal(ledger_sum(report), number_at(report, "rss.total_bytes"));
	assert_in_range(ledger_sum(report), kernel_bytes * 99 / 100, kernel_bytes * 101 / 100);
	assert_true(number_at(report, "rss.parts.unexplained") < kernel_bytes / 100);
}
