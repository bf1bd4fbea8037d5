#pragma once

#include <glib.h>

#define MEMSPY_ERROR g_quark_from_static_string("memspy-error")

enum memspy_error {
	ERROR_FAILED,
	ERROR_USAGE,
	ERROR_NOT_FOUND,       /* the program to run does not exist */
	ERROR_NOT_EXECUTABLE,  /* it exists and cannot be run */
	ERROR_TARGET_CHANGED,  /* the target ended or called exec meanwhile */
	ERROR_TARGET_REPLACED, /* it called exec before all its threads were seized, and is seized anew */
	ERROR_TARGET_BUSY,     /* the same may work a little later */
};

/** Sets @error and is false, so that a function can return it. */
#define fail(error, code, ...) (g_set_error(error, MEMSPY_ERROR, code, __VA_ARGS__), false)

/** Sets @error to the message, followed by what errno says, and returns false. */
[[gnu::format(printf, 2, 3)]] bool fail_with_errno(GError **error, const char *format, ...);

static inline bool error_is(const GError *error, enum memspy_error code)
{
	return g_error_matches(error, MEMSPY_ERROR, (int)code);
}
