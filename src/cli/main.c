#include "cli/messages.h"
#include "cli/report_command.h"
#include "cli/watch.h"

#include <fcntl.h>

/** A recording must never become standard error. These close on exec, so a program finds the same ones missing.
 */
static void fill_standard_streams(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY | O_CLOEXEC) < 0)
			return;
}

static int dispatch(const struct options *options, GError **error)
{
	if (options->help)
		options_print_help(stdout, options->command);
	else if (options->version)
		puts("memspy " MEMSPY_VERSION);
	else if (options->command == COMMAND_REPORT)
		return report_command(options, error) ? 0 : EXIT_MEMSPY_FAILED;
	else
		return watch_command(options, error);
	return 0;
}

int main(int argc, char **argv)
{
	fill_standard_streams();
	g_autoptr(GError) error = NULL;
	struct options options;
	int status =
		options_parse(argc, argv, &options, &error) ? dispatch(&options, &error) : EXIT_MEMSPY_FAILED;
	if (error)
		say("%s", error->message);
	say_flush();
	options_clear(&options);
	if (error_is(error, ERROR_NOT_FOUND))
		return EXIT_NOT_FOUND;
	return error_is(error, ERROR_NOT_EXECUTABLE) ? EXIT_NOT_EXECUTABLE : status;
}
