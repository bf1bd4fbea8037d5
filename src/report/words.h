/* Numbers and names as people read them. */
#pragma once

#include "snapshot/snapshot.h"

/** Returned by value, so that several can stand in one printf(). */
struct word {
	char text[32];
};

struct word word_bytes(uint64_t size_bytes);
struct word word_signed_bytes(int64_t size_bytes);
/** Such as "4K" or "1.5M". */
struct word word_short_bytes(uint64_t size_bytes);
struct word word_count(uint64_t count);
struct word word_id(uint64_t id);
struct word word_signed_count(int64_t count);
struct word word_duration(uint64_t duration_ms);

static inline const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

/** Appends the target's @text with whatever a terminal would act on, or could not show, written as \xNN. */
void append_escaped(GString *out, const char *text);
char *escaped(const char *text);
/** Appends @text, escaped, as lines of @width at most that start with @first and then with @rest. */
void append_wrapped(GString *out, const char *first, const char *rest, const char *text, size_t width);
/** A function's name, with the template arguments and then the parameters folded if it is longer than @width.
 */
char *shorten_function(const char *name, size_t width);
/** Its function or else its module and offset, escaped. */
void append_frame_name(GString *out, const struct snapshot_frame *frame, size_t width);
