#include "target/error.h"

#include <errno.h>

bool fail_with_errno(GError **error, const char *format, ...)
{
	const char *cause = g_strerror(errno);
	va_list args;
	va_start(args, format);
	g_autofree char *doing = g_strdup_vprintf(format, args);
	va_end(args);
	return fail(error, ERROR_FAILED, "%s: %s", doing, cause);
}
