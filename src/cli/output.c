#include "cli/output.h"

#include "snapshot/recording.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void free_paths(struct output *output)
{
	g_clear_pointer(&output->final_path, g_free);
	g_clear_pointer(&output->draft_path, g_free);
}

bool output_open(struct output *output, const char *path, mode_t mode, GError **error)
{
	*output = (struct output){ .name = "standard output", .stream = stdout };
	if (!path || strcmp(path, "-") == 0)
		return true;
	output->name = path;
	struct stat status;
	bool exists = stat(path, &status) == 0;
	if (exists && S_ISREG(status.st_mode) && recording_is_at(path))
		return fail(error, ERROR_USAGE, "%s is a recording, and is left as it is", path);
	if (exists && (!S_ISREG(status.st_mode) || g_str_has_prefix(path, "/dev/fd/") ||
		       g_str_has_prefix(path, "/dev/std"))) {
		output->stream = fopen(path, "ae");
	} else if (exists && access(path, W_OK) != 0) {
		output->stream = NULL;
	} else {
		output->final_path = exists ? realpath(path, NULL) : g_strdup(path);
		output->draft_path =
			g_strconcat(output->final_path ? output->final_path : path, ".XXXXXX", NULL);
		int fd = g_mkstemp_full(output->draft_path, O_WRONLY | O_CLOEXEC, OUTPUT_PRIVATE);
		if (fd >= 0)
			fchmod(fd, exists ? status.st_mode & ACCESSPERMS : mode);
		output->stream = fd < 0 ? NULL : fdopen(fd, "w");
	}
	if (output->stream)
		return true;
	fail_with_errno(error, "cannot write %s", path);
	free_paths(output);
	return false;
}

bool output_close(struct output *output, GError **error)
{
	bool ok = !ferror(output->stream);
	ok &= (output->stream == stdout ? fflush(stdout) : fclose(output->stream)) == 0;
	// `| head` has what it wants.
	ok |= errno == EPIPE;
	ok = (ok && (!output->draft_path || rename(output->draft_path, output->final_path) == 0)) ||
	     fail_with_errno(error, "cannot write %s", output->name);
	if (!ok && output->draft_path)
		unlink(output->draft_path);
	free_paths(output);
	return ok;
}

void output_discard(struct output *output)
{
	if (output->stream != stdout)
		fclose(output->stream);
	if (output->draft_path)
		unlink(output->draft_path);
	free_paths(output);
}
