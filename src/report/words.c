#include "report/words.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct word word_bytes(uint64_t size_bytes)
{
	static const char *const units[] = { "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	struct word word;
	double value = (double)size_bytes / 1024;
	size_t unit = 0;
	for (; value >= 1023.95; unit++)
		value /= 1024;
	if (size_bytes < 1024)
		snprintf(word.text, sizeof word.text, "%" PRIu64 " B", size_bytes);
	else
		snprintf(word.text, sizeof word.text, "%.1f %s", value, units[unit]);
	return word;
}

struct word word_signed_bytes(int64_t size_bytes)
{
	struct word word;
	uint64_t magnitude = size_bytes < 0 ? -(uint64_t)size_bytes : (uint64_t)size_bytes;
	snprintf(word.text, sizeof word.text, "%c%.30s", size_bytes < 0 ? '-' : '+',
		 word_bytes(magnitude).text);
	return word;
}

struct word word_count(uint64_t count)
{
	char digits[24];
	int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
	struct word word = { "" };
	for (int i = 0, at = 0; i < length; i++) {
		if (i > 0 && (length - i) % 3 == 0)
			word.text[at++] = ',';
		word.text[at++] = digits[i];
	}
	return word;
}

struct word word_duration(uint64_t duration_ms)
{
	struct word word;
	uint64_t seconds = duration_ms / 1000;
	if (seconds == 0)
		snprintf(word.text, sizeof word.text, "%" PRIu64 " ms", duration_ms);
	else if (seconds < 120)
		snprintf(word.text, sizeof word.text, "%.1f s", (double)duration_ms / 1000);
	else if (seconds < 7200)
		snprintf(word.text, sizeof word.text, "%" PRIu64 " min %u s", seconds / 60,
			 (unsigned)(seconds % 60));
	else
		snprintf(word.text, sizeof word.text, "%" PRIu64 " h %u min", seconds / 3600,
			 (unsigned)(seconds / 60 % 60));
	return word;
}

void append_escaped(GString *out, const char *text)
{
	while (text && *text) {
		gunichar character = g_utf8_get_char_validated(text, -1);
		bool valid = character < (gunichar)-2;
		const char *next = valid ? g_utf8_next_char(text) : text + 1;
		GUnicodeType type = valid ? g_unichar_type(character) : G_UNICODE_CONTROL;
		if (g_unichar_isprint(character) && type != G_UNICODE_LINE_SEPARATOR &&
		    type != G_UNICODE_PARAGRAPH_SEPARATOR)
			g_string_append_len(out, text, next - text);
		else
			for (const char *byte = text; byte < next; byte++)
				g_string_append_printf(out, "\\x%02x", (unsigned char)*byte);
		text = next;
	}
}

/** How much of @at is the name of an operator that has brackets in it, or an arrow. */
static size_t operator_length(const char *at)
{
	if (g_str_has_prefix(at, "->"))
		return 2;
	if (!g_str_has_prefix(at, "operator"))
		return 0;
	size_t length = strlen("operator");
	return length + (g_str_has_prefix(at + length, "()") ? 2 : MIN(strspn(at + length, "<>=-*"), 3));
}

/** Replaces what stands between each @open that follows a name and its @close. */
static char *fold(const char *name, char open, char close)
{
	GString *out = g_string_new(NULL);
	size_t depth = 0;
	for (const char *at = name; *at;) {
		size_t length = operator_length(at);
		bool follows_name = at > name && !strchr(" <(&*,:[", at[-1]);
		if (!length && *at == open && (depth > 0 || (follows_name && at[1] != close))) {
			if (depth++ == 0)
				g_string_append_printf(out, "%c...%c", open, close);
		} else if (!length && *at == close && depth > 0) {
			depth--;
		} else if (depth == 0) {
			g_string_append_len(out, at, (gssize)MAX(length, 1));
		}
		at += MAX(length, 1);
	}
	// Brackets that do not pair up are not what they seem.
	if (depth > 0)
		g_string_assign(out, name);
	return g_string_free(out, FALSE);
}

char *shorten_function(const char *name, size_t width)
{
	if (strlen(name) <= width)
		return g_strdup(name);
	g_autofree char *without_templates = fold(name, '<', '>');
	return strlen(without_templates) <= width ? g_steal_pointer(&without_templates)
						  : fold(without_templates, '(', ')');
}

void append_frame_name(GString *out, const struct snapshot_frame *frame, size_t width)
{
	if (frame->function) {
		g_autofree char *name = shorten_function(frame->function, width);
		append_escaped(out, name);
		return;
	}
	if (frame->module) {
		g_autofree char *file = g_path_get_basename(frame->module);
		append_escaped(out, file);
		g_string_append_c(out, '+');
	}
	g_string_append_printf(out, "%#" PRIx64, frame->offset);
}

struct word word_short_bytes(uint64_t size_bytes)
{
	struct word word = word_bytes(size_bytes);
	char *blank = strchr(word.text, ' '), unit = blank[1];
	if (blank - word.text > 2 && blank[-2] == '.' && (blank[-1] == '0' || blank - word.text > 4))
		blank -= 2;
	blank[0] = unit;
	blank[1] = '\0';
	return word;
}

struct word word_id(uint64_t id)
{
	struct word word;
	snprintf(word.text, sizeof word.text, "%" PRIu64, id);
	return word;
}

struct word word_signed_count(int64_t count)
{
	struct word word;
	snprintf(word.text, sizeof word.text, "%c%.30s", count < 0 ? '-' : '+',
		 word_count(count < 0 ? -(uint64_t)count : (uint64_t)count).text);
	return word;
}

char *escaped(const char *text)
{
	GString *out = g_string_new(NULL);
	append_escaped(out, text);
	return g_string_free(out, FALSE);
}

void append_wrapped(GString *out, const char *first, const char *rest, const char *text, size_t width)
{
	g_autofree char *printable = escaped(text);
	for (const char *at = printable, *start = first; *at; start = rest) {
		size_t room = width - MIN(strlen(start), width - 1), length = strlen(at);
		// A number stays with its unit.
		if (length > room) {
			for (length = room;
			     length > 0 && (at[length] != ' ' || g_ascii_isdigit(at[length - 1]));)
				length--;
			length = length ? length : strcspn(at, " ");
		}
		g_string_append_printf(out, "%s%.*s\n", start, (int)length, at);
		at += length + strspn(at + length, " ");
	}
}
