#include "snapshot/format.h"
#include "snapshot/recording.h"

#include <fcntl.h>
#include <stdio.h>
#include <zstd.h>
#include <zstd_errors.h>

/** No zstd block gives more than 128 KiB for its four bytes. */
enum { MAX_EXPANSION = 1 << 15, READ_BYTES = 1 << 20 };

G_DEFINE_AUTOPTR_CLEANUP_FUNC(ZSTD_DCtx, ZSTD_freeDCtx)
G_DEFINE_AUTOPTR_CLEANUP_FUNC(FILE, fclose)

static bool check_header(const uint8_t *bytes, size_t size_bytes, GError **error)
{
	struct recording_header header;
	if (size_bytes == 0)
		return fail(error, ERROR_FAILED, "it is empty");
	if (memcmp(bytes, &current_header, MIN(size_bytes, offsetof(struct recording_header, version))) != 0)
		return fail(error, ERROR_FAILED, "it is not a memspy recording");
	if (size_bytes < sizeof header)
		return fail(error, ERROR_FAILED, "it is cut short within its header");
	memcpy(&header, bytes, sizeof header);
	if (header.version > RECORDING_VERSION)
		return fail(error, ERROR_FAILED,
			    "it has format version %u, from a newer memspy; this one reads up to %d",
			    header.version, RECORDING_VERSION);
	return header.version > 0 || fail(error, ERROR_FAILED, "its header is corrupt");
}

struct frame_list {
	GArray *sizes;
	bool cut_short;
	bool corrupt; /* what follows the last is no frame */
};

static struct frame_list list_frames(const uint8_t *bytes, size_t size_bytes)
{
	struct frame_list list = { .sizes = g_array_new(FALSE, FALSE, sizeof(size_t)) };
	for (size_t at = sizeof current_header; at < size_bytes;) {
		size_t frame_bytes = ZSTD_findFrameCompressedSize(bytes + at, size_bytes - at);
		if (ZSTD_isError(frame_bytes)) {
			list.cut_short = ZSTD_getErrorCode(frame_bytes) == ZSTD_error_srcSize_wrong;
			list.corrupt = !list.cut_short;
			break;
		}
		g_array_append_val(list.sizes, frame_bytes);
		at += frame_bytes;
	}
	return list;
}

static bool apply_frame(struct snapshot *result, ZSTD_DCtx *zstd, const uint8_t *frame, size_t frame_bytes,
			GError **error)
{
	// The fifth byte says whether the frame has a checksum.
	enum { DESCRIPTOR_AT = 4, CHECKSUM_FLAG = 4 };
	unsigned long long size_bytes = ZSTD_getFrameContentSize(frame, frame_bytes);
	if (size_bytes == 0 || size_bytes > MAX_PAYLOAD_BYTES || size_bytes / MAX_EXPANSION > frame_bytes ||
	    !(frame[DESCRIPTOR_AT] & CHECKSUM_FLAG))
		return fail(error, ERROR_FAILED, "its frame header is wrong");
	g_autofree uint8_t *payload = g_try_malloc(size_bytes);
	if (!payload)
		return fail(error, ERROR_FAILED, "it claims %llu bytes, for which there is no memory",
			    size_bytes);
	bulk_prefer_huge_block(payload);
	size_t got = ZSTD_decompressDCtx(zstd, payload, size_bytes, frame, frame_bytes);
	if (ZSTD_isError(got))
		return fail(error, ERROR_FAILED, "%s", ZSTD_getErrorName(got));
	return snapshot_apply(result, payload, got, error);
}

static void explain_corruption(size_t index, const char *cause, GError **error)
{
	g_autofree char *remedy =
		index ? g_strdup_printf("; --snapshot %zu reads the last one before it", index - 1)
		      : g_strdup("");
	g_set_error(error, MEMSPY_ERROR, ERROR_FAILED, "snapshot %zu is corrupt (%s)%s", index, cause, remedy);
}

struct snapshot *recording_parse(const uint8_t *bytes, size_t size_bytes, long index, snapshot_visitor *visit,
				 void *data, GError **error)
{
	if (!check_header(bytes, size_bytes, error))
		return NULL;
	struct frame_list list = list_frames(bytes, size_bytes);
	g_autoptr(GArray) sizes = list.sizes;
	g_autoptr(snapshot) result = snapshot_new();
	g_autoptr(ZSTD_DCtx) zstd = ZSTD_createDCtx();
	result->count = sizes->len;
	result->cut_short = list.cut_short;
	size_t wanted = index == SNAPSHOT_LAST ? SIZE_MAX : (size_t)index;
	const uint8_t *frame = bytes + sizeof current_header;
	for (size_t i = 0; i < sizes->len && i <= wanted; frame += g_array_index(sizes, size_t, i++)) {
		g_autoptr(GError) failure = NULL;
		if (!apply_frame(result, zstd, frame, g_array_index(sizes, size_t, i), &failure)) {
			explain_corruption(i, failure->message, error);
			return NULL;
		}
		if (visit)
			visit(data, result);
	}
	if (wanted >= sizes->len && list.corrupt) {
		explain_corruption(sizes->len, "it does not start as one", error);
	} else if (sizes->len == 0) {
		g_set_error(error, MEMSPY_ERROR, ERROR_FAILED, "%s",
			    list.cut_short ? "it is cut short within its first snapshot"
					   : "it has no snapshot: memspy has not written one yet, or was "
					     "killed before it could");
	} else if (index != SNAPSHOT_LAST && wanted >= sizes->len) {
		g_set_error(error, MEMSPY_ERROR, ERROR_USAGE, "it has no snapshot %ld; the last is %u", index,
			    sizes->len - 1);
	} else {
		snapshot_settle(result);
		return g_steal_pointer(&result);
	}
	return NULL;
}

struct snapshot *recording_read(const char *path, long index, snapshot_visitor *visit, void *data,
				GError **error)
{
	// Read, not mapped: it may be a pipe, or be replaced meanwhile. What is no recording is not read to its
	// end.
	g_autoptr(FILE) file = fopen(path, "re");
	g_autoptr(GString) bytes = g_string_new(NULL);
	for (size_t got = READ_BYTES; file && got == READ_BYTES &&
				      (!bytes->len || check_header((uint8_t *)bytes->str, bytes->len, NULL));) {
		size_t length = bytes->len;
		got = fread(g_string_set_size(bytes, length + READ_BYTES)->str + length, 1, READ_BYTES, file);
		g_string_truncate(bytes, length + got);
	}
	if (!file || ferror(file)) {
		fail_with_errno(error, "cannot read %s", path);
		return NULL;
	}
	struct snapshot *result =
		recording_parse((const uint8_t *)bytes->str, bytes->len, index, visit, data, error);
	if (!result)
		g_prefix_error(error, "cannot read %s: ", path);
	return result;
}

bool recording_is_at(const char *path)
{
	uint8_t start[offsetof(struct recording_header, version)];
	g_auto(descriptor) fd = open(path, O_RDONLY | O_CLOEXEC);
	return fd >= 0 && read(fd, start, sizeof start) == sizeof start &&
	       memcmp(start, &current_header, sizeof start) == 0;
}
