#include "snapshot/format.h"
#include "snapshot/recording.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <zstd.h>

enum { FILE_MODE = 0600, COMPRESSION_LEVEL = 1, MAX_NAME_TRIES = 10000 };

G_DEFINE_AUTOPTR_CLEANUP_FUNC(ZSTD_CCtx, ZSTD_freeCCtx)

struct recording {
	char *path;
	int fd;
	bool created;
	bool regular;
	off_t whole_bytes; /* 0 until the header is written */
};

/** Where the suffix of its file's name starts, or else its end. */
static size_t stem_bytes(const char *path)
{
	const char *slash = strrchr(path, '/');
	const char *name = slash ? slash + 1 : path;
	const char *dot = strrchr(name, '.');
	return !dot || dot == name ? strlen(path) : (size_t)(dot - path);
}

char *recording_numbered_path(const char *path, long number)
{
	return g_strdup_printf("%.*s.%ld%s", (int)stem_bytes(path), path, number, path + stem_bytes(path));
}

bool recording_is_numbered(const char *path, const char *first)
{
	size_t stem = stem_bytes(first);
	return strncmp(path, first, stem) == 0 && path[stem] == '.' && g_ascii_isdigit(path[stem + 1]) &&
	       strcmp(path, first) != 0 && g_str_has_suffix(path, first + stem);
}

static bool cannot_write(const struct recording *recording, GError **error)
{
	return fail_with_errno(error, "cannot write %s", recording->path);
}

static bool write_whole(struct recording *recording, const void *bytes, size_t size_bytes, GError **error)
{
	for (size_t done = 0; done < size_bytes;) {
		ssize_t wrote = write(recording->fd, (const uint8_t *)bytes + done, size_bytes - done);
		if (wrote < 0 && errno != EINTR) {
			cannot_write(recording, error);
			if (recording->regular && ftruncate(recording->fd, recording->whole_bytes) != 0)
				g_prefix_error(error, "the last snapshot is cut short: ");
			return false;
		}
		done += (size_t)MAX(wrote, 0);
	}
	recording->whole_bytes += (off_t)size_bytes;
	return true;
}

static bool open_file(struct recording *recording, const char *path, enum recording_name naming, GError **error)
{
	const int flags = O_WRONLY | O_APPEND | O_CLOEXEC | O_NOCTTY;
	for (long number = 2; number < MAX_NAME_TRIES; number++) {
		recording->fd = open(recording->path, flags | O_CREAT | O_EXCL, FILE_MODE);
		recording->created = recording->fd >= 0;
		if (recording->created || errno != EEXIST || naming == NAME_AS_GIVEN)
			break;
		g_free(recording->path);
		recording->path = recording_numbered_path(path, number);
	}
	// Without O_NONBLOCK, a FIFO that nobody reads would hang us.
	if (recording->fd < 0 && errno == EEXIST && naming == NAME_AS_GIVEN)
		recording->fd = open(path, flags | O_CREAT | O_NONBLOCK, FILE_MODE);
	struct stat status;
	if (recording->fd < 0 || fcntl(recording->fd, F_SETFL, O_APPEND) != 0 ||
	    fstat(recording->fd, &status) != 0)
		return cannot_write(recording, error);
	recording->regular = S_ISREG(status.st_mode);
	if (recording->regular && flock(recording->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
		return fail(error, ERROR_FAILED, "cannot write %s: another memspy is writing it", path);
	if (isatty(recording->fd))
		return fail(error, ERROR_USAGE, "cannot write %s: it is a terminal, and a recording is binary",
			    path);
	return status.st_size > 0 || recording_begin(recording, error);
}

struct recording *recording_create(const char *path, enum recording_name naming, GError **error)
{
	struct recording *recording = g_new0(struct recording, 1);
	recording->path = g_strdup(path);
	if (open_file(recording, path, naming, error))
		return recording;
	recording_free(recording);
	return NULL;
}

const char *recording_path(const struct recording *recording)
{
	return recording->path;
}

bool recording_would_replace(const struct recording *recording)
{
	return recording->whole_bytes == 0;
}

bool recording_begin(struct recording *recording, GError **error)
{
	if (recording->whole_bytes)
		return true;
	if (recording->regular) {
		if (ftruncate(recording->fd, 0) != 0)
			return cannot_write(recording, error);
		// This fails for a file of another user's, who has then chosen its mode.
		fchmod(recording->fd, FILE_MODE);
	}
	return write_whole(recording, &current_header, sizeof current_header, error);
}

bool recording_append(struct recording *recording, const GString *payload, GError **error)
{
	if (payload->len > MAX_PAYLOAD_BYTES)
		return fail(error, ERROR_FAILED, "a snapshot may hold at most %lu GiB",
			    MAX_PAYLOAD_BYTES >> 30);
	g_autoptr(ZSTD_CCtx) zstd = ZSTD_createCCtx();
	ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, COMPRESSION_LEVEL);
	ZSTD_CCtx_setParameter(zstd, ZSTD_c_checksumFlag, true);
	size_t capacity = ZSTD_compressBound(payload->len);
	g_autofree void *frame = g_malloc(capacity);
	size_t size_bytes = ZSTD_compress2(zstd, frame, capacity, payload->str, payload->len);
	if (ZSTD_isError(size_bytes))
		return fail(error, ERROR_FAILED, "cannot compress a snapshot: %s",
			    ZSTD_getErrorName(size_bytes));
	return write_whole(recording, frame, size_bytes, error);
}

void recording_free(struct recording *recording)
{
	if (!recording)
		return;
	bool no_snapshot = recording->whole_bytes <= (off_t)sizeof current_header;
	if (recording->created && no_snapshot)
		unlink(recording->path);
	else if (recording->regular && recording->whole_bytes && no_snapshot &&
		 ftruncate(recording->fd, 0) != 0)
		g_debug("%s keeps a header with no snapshot", recording->path);
	if (recording->fd >= 0)
		close(recording->fd);
	g_free(recording->path);
	g_free(recording);
}
