/*
 * The thread that names locations and writes recordings, so that the tracing thread never waits for either.
 * All of these are for the tracing thread to call.
 */
#pragma once

#include "snapshot/draft.h"
#include "snapshot/recording.h"

struct writer;
/** One recording in the writer's hands. */
struct writer_file;

struct writer *writer_new(void);
/** Waits until everything has been written. */
void writer_flush(struct writer *writer);
/** Frees its files too. */
void writer_free(struct writer *writer);

/** Starts on the names of the locations that are new in @catalog. False if none is. */
bool writer_prepare_names(struct writer *writer, const struct catalog *catalog);

/** Takes @recording. */
struct writer_file *writer_open(struct writer *writer, struct recording *recording);
/** Called on the writer's thread. It owns @payload, which is for snapshot_apply(). */
typedef void payload_taker(void *data, GString *payload);
struct writer_file *writer_open_feed(struct writer *writer, payload_taker *take, void *data);
/** Takes @draft. After a failure, drafts are dropped. */
void writer_write(struct writer *writer, struct writer_file *file, struct draft *draft);
/** Closes the recording after its drafts. @file can still be asked about. */
void writer_close(struct writer *writer, struct writer_file *file);
bool writer_file_is_busy(const struct writer_file *file);
/** NULL while all is well. */
const GError *writer_file_failure(const struct writer_file *file);
unsigned writer_file_snapshots(const struct writer_file *file);

/** Takes @draft, which stands alone, and gives it names. Waits for the writer. */
struct snapshot *writer_name_draft(struct writer *writer, struct draft *draft);
