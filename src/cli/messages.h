/* What memspy itself says, on standard error. */
#pragma once

#include <glib.h>

/** One line after "memspy: ", escaped. It may be written a little later: a stuck terminal must not stall a
 * target. */
[[gnu::format(printf, 1, 2)]] void say(const char *format, ...);
/** What memspy is busy with. Only a dashboard shows it. */
[[gnu::format(printf, 1, 2)]] void say_progress(const char *format, ...);

typedef void message_taker(void *data, const char *text, bool is_progress);
/** While there is a @taker, it is told instead; the lines are written once it is NULL again. */
void say_to(message_taker *taker, void *data);
/** Waits until all has been said. */
void say_flush(void);
