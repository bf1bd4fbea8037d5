/* What memspy itself says, on standard error. */
#pragma once

#include <glib.h>

/** One line after "memspy: ", escaped. It may be written a little later: a stuck terminal must not stall a
 * target. */
void say(const char *format, ...) G_GNUC_PRINTF(1, 2);
/** Waits until all has been said. */
void say_flush(void);
