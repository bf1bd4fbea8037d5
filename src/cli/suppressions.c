#include "cli/suppressions.h"

#include <stdio.h>
#include <string.h>

enum { MAX_FILE_BYTES = 1 << 20 };

/** GLib would take one for any character, and LeakSanitizer does not. */
static char *hide_question_marks(char *text)
{
	return g_strdelimit(text, "?", '\1');
}

/** @text has a byte order mark. iconv would need modules that a bare container lacks. */
static char *from_utf16(char *text, size_t size_bytes)
{
	gunichar2 *units = (gunichar2 *)text;
	for (size_t i = size_bytes / 2; i-- > 0;)
		units[i] = *text == '\xfe' ? GUINT16_FROM_BE(units[i]) : GUINT16_FROM_LE(units[i]);
	return g_utf16_to_utf8(units, (glong)size_bytes / 2, NULL, NULL, NULL);
}

bool suppressions_parse(GPtrArray *patterns, const char *text, GError **error)
{
	g_auto(GStrv) lines = g_regex_split_simple("\\r\\n?|\\n", text, G_REGEX_RAW, 0);
	for (int number = 0; lines[number]; number++) {
		char *line = lines[number];
		// Files that are joined with cat have a byte order mark at each seam.
		line += g_str_has_prefix(line, "\xef\xbb\xbf") ? 3 : 0;
		for (char *comment = line; (comment = strchr(comment, '#')); comment++)
			if (comment == line || g_ascii_isspace(comment[-1]))
				comment[0] = comment[comment[1] != '\0'] = '\0';
		if (!*g_strstrip(line))
			continue;
		g_auto(GStrv) parts = g_strsplit(line, ":", 2);
		if (!parts[1] || g_ascii_strcasecmp(g_strstrip(parts[0]), "leak") != 0 ||
		    !*g_strstrip(parts[1]))
			return fail(error, ERROR_USAGE, "line %d is not such as leak:FUNCTION: '%.60s'",
				    number + 1, line);
		const char *pattern = parts[1];
		bool at_start = *pattern == '^', at_end = g_str_has_suffix(pattern, "$");
		g_autofree char *glob = g_strdup_printf("%s%.*s%s", at_start ? "" : "*",
							(int)strlen(pattern) - at_start - at_end,
							pattern + at_start, at_end ? "" : "*");
		g_ptr_array_add(patterns, g_pattern_spec_new(hide_question_marks(glob)));
	}
	return true;
}

bool suppressions_load(GPtrArray *patterns, const char *path, GError **error)
{
	g_autofree char *text = g_malloc0(MAX_FILE_BYTES + 2);
	FILE *file = fopen(path, "re");
	size_t size_bytes = file ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
	bool ok = (file && !ferror(file)) || fail_with_errno(error, "cannot read %s", path);
	if (file)
		fclose(file);
	if (!ok)
		return false;
	if (size_bytes > MAX_FILE_BYTES)
		return fail(error, ERROR_USAGE, "%s is larger than 1 MiB", path);
	bool is_wide = g_str_has_prefix(text, "\xff\xfe") || g_str_has_prefix(text, "\xfe\xff");
	g_autofree char *narrow = is_wide ? from_utf16(text, size_bytes) : NULL;
	if (!narrow && strlen(text) != size_bytes)
		return fail(error, ERROR_USAGE, "%s is not text", path);
	if (suppressions_parse(patterns, narrow ? narrow : text, error))
		return true;
	g_prefix_error(error, "%s: ", path);
	return false;
}

static bool any_matches(const GPtrArray *patterns, const char *text)
{
	g_autofree char *valid = text ? hide_question_marks(g_utf8_make_valid(text, -1)) : NULL;
	for (guint i = 0; valid && i < patterns->len; i++)
		if (g_pattern_spec_match_string(patterns->pdata[i], valid))
			return true;
	return false;
}

bool suppressions_match(const GPtrArray *patterns, struct symbolizer *symbolizer,
			const struct location *location)
{
	if (!location->module || location->marks)
		return false;
	g_autoptr(GArray) frames = g_array_new(FALSE, FALSE, sizeof(struct source_frame));
	symbolizer_lookup(symbolizer, location, frames);
	for (guint i = 0; i < frames->len; i++)
		if (any_matches(patterns, g_array_index(frames, struct source_frame, i).function) ||
		    any_matches(patterns, g_array_index(frames, struct source_frame, i).file))
			return true;
	return any_matches(patterns, location->module->path);
}
