#include "cli/commands.h"
#include "cli/messages.h"

#include <fcntl.h>

/** A recording must never become standard error. These close on exec, so a program finds the same ones missing.
 */
static void fill_standard_streams(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY | O_CLOEXEC) < 0)
			return;
}

static int completion_command(const struct options *options, GError **error)
{
	return completion_print(stdout, options->operands[0], error) ? 0 : EXIT_MEMSPY_FAILED;
}

static int dispatch(const struct options *options, GError **error)
{
	static int (*const commands[COMMANDS])(const struct options *, GError **) = {
		[COMMAND_RUN] = watch_command,
		[COMMAND_ATTACH] = watch_command,
		[COMMAND_SNAPSHOT] = snapshot_command,
		[COMMAND_REPORT] = report_command,
		[COMMAND_VIEW] = view_command,
		[COMMAND_DIFF] = diff_command,
		[COMMAND_COMPLETION] = completion_command,
	};
	if (options->help)
		help_print(stdout, options->command);
	else if (options->version)
		puts("memspy " MEMSPY_VERSION);
	else
		return commands[options->command](options, error);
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
