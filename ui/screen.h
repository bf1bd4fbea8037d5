/* The terminal, through ncurses. There is one, and one thread uses it at a time. */
#pragma once

#include <glib.h>
#include <stdint.h>

/* Marks that set the style of the text behind them. The target's text is escaped, and so has none. */
#define PLAIN "\020"
#define BOLD "\021"
#define DIM "\022"
#define REVERSE "\023"
#define GREEN "\024"
#define YELLOW "\025"
#define BLUE "\026"
#define RED "\027"

/** Beside characters, and ncurses' own KEY_ codes shifted by this. */
enum { SPECIAL_KEY = 0x200000, KEY_NONE = -1, KEY_HANGUP = -2, KEY_ESCAPE = 27 };

struct key {
	int code;
	int row, column; /* of a click */
};

bool screen_is_possible(void);
void screen_open(void);
void screen_close(void);
/** For any thread or signal handler: has screen_wait() return. */
void screen_wake(void);
/** Gives KEY_NONE if it is woken first, or @timeout_ms pass. */
struct key screen_wait(int timeout_ms);

int screen_rows(void);
int screen_columns(void);
/** Fills @row with @text, less its first @skipped columns. A row that is @lit is shown in reverse. */
void screen_draw(int row, const char *text, int skipped, bool lit);
void screen_show(bool afresh);

/** How many columns @text takes. */
int text_width(const char *text);
/** A bar of @width columns, of which @share is filled. */
void append_bar(GString *out, double share, int width);
/** One column whose height is @share. */
void append_spark(GString *out, double share);
/** @unicode where the locale has it. */
const char *glyph(const char *unicode, const char *ascii);
