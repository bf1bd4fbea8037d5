#include "ui/teletype.h"

#include "report/words.h"

#include <string.h>

enum { MAX_LINE_BYTES = 1024, TAB_COLUMNS = 8, ESCAPE = 0x1b };

struct line {
	GString *text;
	size_t cursor;
};

/** How much of @at is a terminal's control sequence. */
static size_t sequence_length(const char *at)
{
	if (at[1] == ']')
		return 2 + strcspn(at + 2, "\a\033\n") + (at[2 + strcspn(at + 2, "\a\033\n")] == '\a');
	size_t length = at[1] == '[' ? 2 : 1;
	while (at[length] >= ' ' && at[length] < (at[1] == '[' ? '@' : '0'))
		length++;
	return length + (at[length] > ' ');
}

static bool continues_character(char byte)
{
	return (byte & 0xc0) == 0x80;
}

/** The place @count characters after the cursor, or the end. */
static size_t place_after(const struct line *line, size_t count)
{
	size_t at = line->cursor;
	for (; count > 0 && at < line->text->len; count--)
		while (continues_character(line->text->str[++at]))
			continue;
	return at;
}

static void erase(struct line *line, size_t count)
{
	g_string_erase(line->text, (gssize)line->cursor, (gssize)(place_after(line, count) - line->cursor));
}

static void put(struct line *line, char byte)
{
	erase(line, !continues_character(byte));
	g_string_insert_c(line->text, (gssize)line->cursor++, byte);
}

/** What line editors send: move right, delete, make room, and clear to the end. */
static void obey(struct line *line, const char *sequence, size_t length)
{
	size_t count = sequence[1] == '[' ? CLAMP(strtoul(sequence + 2, NULL, 10), 1, MAX_LINE_BYTES) : 0;
	char command = sequence[length - 1];
	if (command == 'C')
		line->cursor = place_after(line, count);
	else if (command == 'P' || (command == 'K' && count))
		erase(line, command == 'P' ? count : SIZE_MAX);
	while (command == '@' && count-- > 0)
		g_string_insert_c(line->text, (gssize)line->cursor, ' ');
}

void teletype_lines(const char *bytes, GString *text)
{
	g_autoptr(GString) current = g_string_new(NULL);
	struct line line = { current, 0 };
	for (const char *at = bytes;; at++) {
		if (!*at || *at == '\n' || current->len >= MAX_LINE_BYTES) {
			append_escaped(text, current->str);
			g_string_append_c(text, '\n');
			line = (struct line){ g_string_truncate(current, 0), 0 };
		}
		if (!*at)
			return;
		if (*at == ESCAPE) {
			obey(&line, at, sequence_length(at));
			at += sequence_length(at) - 1;
		} else if (*at == '\r') {
			line.cursor = 0;
		} else if (*at == '\b') {
			while (line.cursor > 0 && continues_character(current->str[--line.cursor]))
				continue;
		} else if (*at == '\t') {
			do
				put(&line, ' ');
			while (line.cursor % TAB_COLUMNS);
		} else if (*at != '\n' && *at != '\a') {
			put(&line, *at);
		}
	}
}
