#include "cli/values.h"

#include "modules/spelling.h"
#include "target/proc.h"

#include <math.h>
#include <string.h>

enum { MAX_TIME_DAYS = 3650, DAY_MS = 86400000, LISTED_PROCESSES = 5 };

static const struct {
	const char *names; /* each with a blank on both sides */
	double ms;
} time_units[] = {
	{ " ms msec msecs millisecond milliseconds ", 1 },
	{ "  s sec secs second seconds ", 1000 },
	{ " m min mins minute minutes ", 60000 },
	{ " h hr hrs hour hours ", 3600000 },
	{ " d day days ", DAY_MS },
};

/** Takes one number and its unit off the front of @text. */
static bool take_time(const char **text, bool first, double *total_ms)
{
	const char *at = *text;
	size_t digits = strspn(at, "0123456789.");
	g_autofree char *number = g_strndup(at, digits);
	char *end = NULL;
	double value = g_ascii_strtod(number, &end);
	at += digits + strspn(at + digits, " \t");
	size_t letters = strspn(at, "abcdefghijklmnopqrstuvwxyz");
	g_autofree char *unit = g_strdup_printf(" %.*s ", (int)letters, at);
	*text = at + letters + strspn(at + letters, " \t");
	if (digits == 0 || *end || (letters == 0 && (!first || **text)))
		return false;
	for (size_t i = 0; i < G_N_ELEMENTS(time_units); i++) {
		if (strstr(time_units[i].names, unit)) {
			*total_ms += value * time_units[i].ms;
			return true;
		}
	}
	return false;
}

bool parse_time(const char *text, int64_t *duration_ms, GError **error)
{
	g_autofree char *clean = g_strstrip(g_ascii_strdown(text, -1));
	double total_ms = 0;
	const char *at = clean;
	do
		if (!take_time(&at, at == clean, &total_ms))
			return fail(error, ERROR_USAGE, "'%s' is not a time, such as 500ms, 30, 2s, 5m or 1h",
				    text);
	while (*at);
	if (total_ms < 1 || total_ms > (double)MAX_TIME_DAYS * DAY_MS)
		return fail(error, ERROR_USAGE, "'%s' is not between 1 ms and %d days", text, MAX_TIME_DAYS);
	*duration_ms = llround(total_ms);
	return true;
}

bool parse_number(const char *text, const char *what, int64_t least, int64_t *value, GError **error)
{
	g_autofree char *clean = g_strstrip(g_strdup(text));
	return g_ascii_string_to_signed(clean, 10, least, INT32_MAX, value, NULL) ||
	       fail(error, ERROR_USAGE, "'%s' is not %s: a whole number from %d up", text, what, (int)least);
}

static const void *next_row(const void *row, size_t row_bytes)
{
	return (const uint8_t *)row + row_bytes;
}

const void *parse_choice(const char *text, const void *table, size_t row_bytes, GError **error)
{
	g_autofree char *clean = g_strstrip(g_strdup(text));
	g_autoptr(GString) names = g_string_new(NULL);
	for (const char *const *name = table; *name; name = next_row(name, row_bytes)) {
		if (g_ascii_strcasecmp(clean, *name) == 0)
			return name;
		g_string_append_printf(names, "%s%s", names->len ? ", " : "", *name);
	}
	g_set_error(error, MEMSPY_ERROR, ERROR_USAGE, "'%s' is not one of %s", text, names->str);
	return NULL;
}

const char *nearest_choice(const char *text, const void *table, size_t row_bytes)
{
	const char *nearest = NULL;
	size_t least = SIZE_MAX;
	for (const char *const *name = table; *name; name = next_row(name, row_bytes)) {
		size_t distance = spelling_distance(text, *name);
		nearest = distance < least ? *name : nearest;
		least = MIN(least, distance);
	}
	return nearest;
}

bool parse_size(const char *text, uint64_t *size_bytes, GError **error)
{
	static const char prefixes[] = "kmgt";
	g_autoptr(GRegex) form = g_regex_new(
		"^\\s*(\\d{1,3}(?:[,_]\\d{3})+|\\d+\\.?\\d*|\\.\\d+)\\s*(?:([kmgt])i?)?(?:b|bytes?)?\\s*$",
		G_REGEX_CASELESS | G_REGEX_RAW, 0, NULL);
	g_autoptr(GMatchInfo) match = NULL;
	if (!g_regex_match(form, text, 0, &match))
		return fail(error, ERROR_USAGE, "'%s' is not a size, such as 4096, 512k, 64M or 1.5 GB", text);
	g_autofree char *number = g_match_info_fetch(match, 1), *prefix = g_match_info_fetch(match, 2);
	g_autoptr(GString) digits = g_string_new(number);
	g_string_replace(digits, ",", "", 0);
	g_string_replace(digits, "_", "", 0);
	int power =
		prefix && *prefix ? 10 * (int)(strchr(prefixes, g_ascii_tolower(*prefix)) - prefixes + 1) : 0;
	double value = ldexp(g_ascii_strtod(digits->str, NULL), power);
	if (value > 0x1p47)
		return fail(error, ERROR_USAGE, "'%s' is more than a process can address", text);
	*size_bytes = (uint64_t)llround(value);
	return true;
}

static bool is_called(pid_t pid, const char *wanted)
{
	char name[THREAD_NAME_BYTES] = "";
	proc_thread_name(pid, name);
	g_auto(GStrv) words = proc_command(pid);
	g_autofree char *program = words[0] ? g_path_get_basename(words[0]) : NULL;
	return program && (strcmp(name, wanted) == 0 || strcmp(program, wanted) == 0);
}

bool parse_process(const char *text, pid_t *pid, GError **error)
{
	g_autofree char *name = g_strstrip(g_strdup(text));
	int64_t id = 0;
	if (strspn(name, "+-0123456789") == strlen(name)) {
		bool ok = parse_number(text, "a process id", 1, &id, error);
		*pid = (pid_t)id;
		return ok;
	}
	g_autoptr(GString) ids = g_string_new(NULL);
	g_autoptr(GDir) processes = g_dir_open("/proc", 0, NULL);
	int count = 0;
	for (const char *entry; processes && (entry = g_dir_read_name(processes));) {
		if (!g_ascii_string_to_signed(entry, 10, 1, INT32_MAX, &id, NULL) || id == getpid() ||
		    !is_called((pid_t)id, name))
			continue;
		*pid = (pid_t)id;
		if (++count <= LISTED_PROCESSES)
			g_string_append_printf(ids, "%s%d", count > 1 ? ", " : "", *pid);
	}
	if (count == 0)
		return fail(error, ERROR_USAGE, "'%s' is not a process id, and no process has that name", text);
	return count == 1 || fail(error, ERROR_USAGE, "%d processes are named %s (%s%s); give an id", count,
				  name, ids->str, count > LISTED_PROCESSES ? ", ..." : "");
}
