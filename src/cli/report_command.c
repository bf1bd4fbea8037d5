#include "cli/report_command.h"

#include "cli/messages.h"
#include "snapshot/recording.h"

#include <errno.h>
#include <fcntl.h>

enum { BUFFER_BYTES = 1 << 16, PRIVATE_MODE = 0600 };

/** A regular file is written under another name and then renamed, so that a failure leaves the old one. */
struct output {
	const char *name;
	FILE *stream;
	char *final_path, *draft_path;
};

static bool output_open(struct output *output, const char *path, const char *input, GError **error)
{
	*output = (struct output){ .name = "standard output", .stream = stdout };
	if (!path || strcmp(path, "-") == 0)
		return true;
	output->name = path;
	struct stat status, input_status;
	bool exists = stat(path, &status) == 0;
	if (exists && stat(input, &input_status) == 0 && status.st_dev == input_status.st_dev &&
	    status.st_ino == input_status.st_ino)
		return fail(error, ERROR_USAGE, "%s is the recording itself, and is left as it is", path);
	if (exists && (!S_ISREG(status.st_mode) || g_str_has_prefix(path, "/dev/fd/") ||
		       g_str_has_prefix(path, "/dev/std"))) {
		output->stream = fopen(path, "ae");
	} else if (exists && access(path, W_OK) != 0) {
		output->stream = NULL;
	} else {
		output->final_path = exists ? realpath(path, NULL) : g_strdup(path);
		output->draft_path =
			g_strconcat(output->final_path ? output->final_path : path, ".XXXXXX", NULL);
		// A report tells as much as its recording does, so a new one is as private.
		int fd = g_mkstemp_full(output->draft_path, O_WRONLY | O_CLOEXEC, PRIVATE_MODE);
		if (fd >= 0 && exists)
			fchmod(fd, status.st_mode & ACCESSPERMS);
		output->stream = fd < 0 ? NULL : fdopen(fd, "w");
	}
	return output->stream || fail_with_errno(error, "cannot write %s", path);
}

static bool output_close(const struct output *output, GError **error)
{
	bool ok = !ferror(output->stream);
	ok &= (output->stream == stdout ? fflush(stdout) : fclose(output->stream)) == 0;
	// `| head` has what it wants.
	ok |= errno == EPIPE;
	if (ok && (!output->draft_path || rename(output->draft_path, output->final_path) == 0))
		return true;
	fail_with_errno(error, "cannot write %s", output->name);
	if (output->draft_path)
		unlink(output->draft_path);
	return false;
}

static void add_to_list(void *list, const struct snapshot *seen)
{
	json_array_append_new(list, report_list_entry(seen));
}

static void warn_if_unfinished(const char *path, const struct snapshot *chosen)
{
	const char *reason = json_string_value(facts_get(chosen->facts, "reason"));
	if (chosen->cut_short)
		say("%s is cut short; snapshot %zu is its last whole one", path, chosen->count - 1);
	else if (chosen->index + 1 == chosen->count && g_strcmp0(reason, "exit") != 0 &&
		 g_strcmp0(reason, "detach") != 0)
		say("%s has no closing snapshot: memspy is still writing it, was killed, or ran out of disk",
		    path);
}

bool report_command(const struct options *options, GError **error)
{
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	const char *path = options->operands[0];
	json_auto_t *list = json_array();
	g_autoptr(snapshot) chosen =
		recording_read(path, options->snapshot, options->list ? add_to_list : NULL, list, error);
	if (!chosen)
		return false;
	struct output output;
	bool ok = output_open(&output, options->output, path, error);
	if (ok) {
		static char buffer[BUFFER_BYTES];
		setvbuf(output.stream, buffer, _IOFBF, sizeof buffer);
		errno = 0;
		if (options->list)
			options->format->write_list(output.stream, list);
		else
			options->format->write(output.stream, chosen, &options->report);
		ok = output_close(&output, error);
	}
	if (ok)
		warn_if_unfinished(path, chosen);
	g_free(output.final_path);
	g_free(output.draft_path);
	return ok;
}
