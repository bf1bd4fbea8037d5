#include "snapshot/writer.h"

#include "modules/names.h"
#include "snapshot/format.h"

#include <stdatomic.h>

struct writer_file {
	struct recording *recording;
	payload_taker *take; /* in place of a recording */
	void *data;
	GArray *unnamed; /* generated code that no perf map has named so far */
	GError *_Atomic failure;
	_Atomic unsigned waiting;
	_Atomic unsigned snapshots;
};

struct job {
	struct draft *draft;      /* NULL to close the file */
	struct writer_file *file; /* NULL if only the names are wanted */
};

struct writer {
	GThreadPool *thread;
	GPtrArray *files;
	uint32_t prepared_count;
	/* The thread's, or anyone's while it has no job. */
	struct symbolizer *symbolizer;
	GPtrArray *rows; /* by location: its encoding, as a GString */
};

static void free_row(void *row)
{
	if (row)
		g_string_free(row, TRUE);
}

/** Appends the row for a location to @out, unless that is NULL. False if it may get a name later. */
static bool put_location(struct writer *writer, GString *out, const struct numbered_location *numbered)
{
	g_ptr_array_set_size(writer->rows, (int)MAX(writer->rows->len, numbered->id + 1));
	GString *row = writer->rows->pdata[numbered->id];
	bool settled = true;
	if (!row) {
		const struct location *location = &numbered->location;
		g_autoptr(GArray) frames = g_array_new(FALSE, FALSE, sizeof(struct source_frame));
		symbolizer_lookup(writer->symbolizer, location, frames);
		row = g_string_new(NULL);
		put_number(row, numbered->id);
		put_text(row, location->module->path);
		put_number(row, location->address);
		put_number(row, frames->len);
		for (guint i = 0; i < frames->len; i++) {
			const struct source_frame *frame = &g_array_index(frames, struct source_frame, i);
			put_text(row, frame->function);
			put_text(row, frame->file);
			put_number(row, frame->line);
		}
		settled = location->module->path || g_array_index(frames, struct source_frame, 0).function;
	}
	if (out)
		g_string_append_len(out, row->str, (gssize)row->len);
	if (settled)
		writer->rows->pdata[numbered->id] = row;
	else
		free_row(row);
	return settled;
}

/** Turns the draft's sections into a whole payload. @unnamed may be NULL. */
static void add_names(struct writer *writer, struct draft *draft, GArray *unnamed)
{
	g_autoptr(GString) rows = g_string_new(NULL);
	for (guint i = unnamed ? unnamed->len : 0; i-- > 0;) {
		const struct numbered_location *numbered = &g_array_index(unnamed, struct numbered_location, i);
		if (put_location(writer, NULL, numbered) && put_location(writer, rows, numbered))
			g_array_remove_index_fast(unnamed, i);
	}
	for (guint i = 0; i < draft->locations->len; i++) {
		const struct numbered_location *numbered =
			&g_array_index(draft->locations, struct numbered_location, i);
		if (!put_location(writer, rows, numbered) && unnamed)
			g_array_append_val(unnamed, *numbered);
	}
	g_autoptr(GString) section = g_string_new(NULL);
	put_section(section, SECTION_LOCATIONS, rows);
	g_string_prepend_len(draft->sections, section->str, (gssize)section->len);
}

static void write_draft(struct writer *writer, struct writer_file *file, struct draft *draft)
{
	GError *failure = NULL;
	if (!file->failure) {
		add_names(writer, draft, file->unnamed);
		if (file->take)
			file->take(file->data, g_steal_pointer(&draft->sections));
		else
			file->snapshots += recording_append(file->recording, draft->sections, &failure);
		file->failure = failure;
	}
	file->waiting--;
}

static void do_job(void *item, void *data)
{
	g_autofree struct job *job = item;
	struct writer *writer = data;
	symbolizer_refresh(writer->symbolizer);
	if (!job->draft)
		g_clear_pointer(&job->file->recording, recording_free);
	else if (job->file)
		write_draft(writer, job->file, job->draft);
	else
		for (guint i = 0; i < job->draft->locations->len; i++)
			put_location(writer, NULL,
				     &g_array_index(job->draft->locations, struct numbered_location, i));
	draft_free(job->draft);
}

static void post(struct writer *writer, struct job job)
{
	if (!writer->thread)
		writer->thread = helper_thread_new(do_job, writer);
	g_thread_pool_push(writer->thread, g_memdup2(&job, sizeof job), NULL);
}

static void file_free(void *data)
{
	struct writer_file *file = data;
	recording_free(file->recording);
	g_array_unref(file->unnamed);
	if (file->failure)
		g_error_free(file->failure);
	g_free(file);
}

struct writer *writer_new(void)
{
	struct writer *writer = g_new(struct writer, 1);
	*writer = (struct writer){
		.files = g_ptr_array_new_with_free_func(file_free),
		.prepared_count = LOCATION_FIRST,
		.symbolizer = symbolizer_new(),
		.rows = g_ptr_array_new_with_free_func(free_row),
	};
	return writer;
}

void writer_flush(struct writer *writer)
{
	if (writer->thread)
		helper_finish(g_steal_pointer(&writer->thread));
}

void writer_free(struct writer *writer)
{
	if (!writer)
		return;
	writer_flush(writer);
	g_ptr_array_unref(writer->files);
	g_ptr_array_unref(writer->rows);
	symbolizer_free(writer->symbolizer);
	g_free(writer);
}

bool writer_prepare_names(struct writer *writer, const struct catalog *catalog)
{
	if (writer->prepared_count == catalog_location_count(catalog))
		return false;
	struct draft *draft = g_new(struct draft, 1);
	*draft = (struct draft){ g_array_new(FALSE, FALSE, sizeof(struct numbered_location)),
				 g_string_new(NULL) };
	for (; writer->prepared_count < catalog_location_count(catalog); writer->prepared_count++) {
		struct numbered_location numbered = { writer->prepared_count,
						      *catalog_location(catalog, writer->prepared_count) };
		g_array_append_val(draft->locations, numbered);
	}
	post(writer, (struct job){ draft, NULL });
	return true;
}

struct writer_file *writer_open(struct writer *writer, struct recording *recording)
{
	struct writer_file *file = g_new0(struct writer_file, 1);
	file->recording = recording;
	file->unnamed = g_array_new(FALSE, FALSE, sizeof(struct numbered_location));
	g_ptr_array_add(writer->files, file);
	return file;
}

struct writer_file *writer_open_feed(struct writer *writer, payload_taker *take, void *data)
{
	struct writer_file *file = writer_open(writer, NULL);
	file->take = take;
	file->data = data;
	return file;
}

void writer_write(struct writer *writer, struct writer_file *file, struct draft *draft)
{
	file->waiting++;
	post(writer, (struct job){ draft, file });
}

void writer_close(struct writer *writer, struct writer_file *file)
{
	post(writer, (struct job){ NULL, file });
}

bool writer_file_is_busy(const struct writer_file *file)
{
	return file->waiting > 0;
}

const GError *writer_file_failure(const struct writer_file *file)
{
	return file->failure;
}

unsigned writer_file_snapshots(const struct writer_file *file)
{
	return file->snapshots;
}

struct snapshot *writer_name_draft(struct writer *writer, struct draft *draft)
{
	writer_flush(writer);
	add_names(writer, draft, NULL);
	struct snapshot *named = snapshot_new();
	bool well_formed =
		snapshot_apply(named, (const uint8_t *)draft->sections->str, draft->sections->len, NULL);
	g_assert(well_formed);
	snapshot_settle(named);
	draft_free(draft);
	return named;
}
