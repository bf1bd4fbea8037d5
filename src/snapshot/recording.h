/* The recording file: a header, then one checksummed zstd frame for each snapshot, holding what has changed. */
#pragma once

#include "snapshot/snapshot.h"

/* Writing */

struct recording;

enum recording_name {
	NAME_AS_GIVEN, /* replaces a file of that name, though not before recording_begin() */
	NAME_UNUSED,   /* gets a number if the name is taken */
};

/** Makes sure that @path can be written. */
struct recording *recording_create(const char *path, enum recording_name naming, GError **error);
const char *recording_path(const struct recording *recording);
/** Whether recording_begin() would destroy an older file. */
bool recording_would_replace(const struct recording *recording);
bool recording_begin(struct recording *recording, GError **error);
/** Compresses and appends one snapshot. If that fails, the file keeps the whole ones before it. */
bool recording_append(struct recording *recording, const GString *payload, GError **error);
/** Removes a file that was created and has no snapshot. */
void recording_free(struct recording *recording);

/** @path with "." and @number before its extension. */
char *recording_numbered_path(const char *path, long number);
/** Whether that could have made @path of @first. */
bool recording_is_numbered(const char *path, const char *first);

/* Reading */

enum { SNAPSHOT_LAST = -1 };

typedef void snapshot_visitor(void *data, const struct snapshot *snapshot);

/** Reads the snapshot @index. @visit, which may be NULL, sees the facts of each one up to that. */
struct snapshot *recording_read(const char *path, long index, snapshot_visitor *visit, void *data,
				GError **error);
/** The same for a recording in memory. */
struct snapshot *recording_parse(const uint8_t *bytes, size_t size_bytes, long index, snapshot_visitor *visit,
				 void *data, GError **error);

/** Whether the file at @path starts as a recording of any version does. */
bool recording_is_at(const char *path);
