#include "probes/changes.h"

#include "target/stack_scan.h"

#include <string.h>
#include <sys/syscall.h>

enum { FIRST_NAP_US = 200, LONGEST_NAP_US = 20000 };

/** As the journal has it too. Its first entry is the magic instead. */
struct change {
	remote_addr address;
	uint64_t size_bytes : 56;
	uint64_t kind : 8;
	uint8_t before[ARCH_PATCH_MAX_BYTES];
	uint8_t after[ARCH_PATCH_MAX_BYTES];
};

static const char journal_magic[sizeof(struct change)] = "memspy journal 1";
enum { JOURNAL_CAPACITY = JOURNAL_BYTES / sizeof(struct change) - 2 };

struct changes {
	GArray *list;
	remote_addr journal;
};

#define CHANGE(changes, index) (&g_array_index((changes)->list, struct change, index))

static struct remote_range range_of(const struct change *change)
{
	return (struct remote_range){ change->address, change->address + change->size_bytes };
}

static bool is_mapping(const struct change *change)
{
	return change->kind == CHANGE_CODE || change->kind == CHANGE_DATA;
}

struct changes *changes_new(void)
{
	struct changes *made = g_new0(struct changes, 1);
	made->list = g_array_new(FALSE, FALSE, sizeof(struct change));
	return made;
}

struct changes *changes_copy(const struct changes *original)
{
	struct changes *copy = changes_new();
	g_array_append_vals(copy->list, original->list->data, original->list->len);
	return copy;
}

void changes_free(struct changes *self)
{
	if (!self)
		return;
	g_array_unref(self->list);
	g_free(self);
}

bool changes_are_empty(const struct changes *self)
{
	for (guint i = 0; i < self->list->len; i++)
		if (CHANGE(self, i)->kind != CHANGE_FORGOTTEN)
			return false;
	return true;
}

static bool write_entry(const struct changes *self, const struct target *target, guint index, GError **error)
{
	return !self->journal || target_write(target, self->journal + (index + 1) * sizeof(struct change),
					      CHANGE(self, index), sizeof(struct change), error);
}

static bool note(struct changes *self, const struct target *target, const struct change *change, GError **error)
{
	guint index = 0;
	while (index < self->list->len && CHANGE(self, index)->kind != CHANGE_FORGOTTEN)
		index++;
	if (self->journal && index == JOURNAL_CAPACITY)
		return fail(error, ERROR_FAILED, "more than %d places would have to be patched",
			    JOURNAL_CAPACITY);
	g_array_set_size(self->list, MAX(self->list->len, index + 1));
	*CHANGE(self, index) = *change;
	return write_entry(self, target, index, error);
}

bool changes_start_journal(struct changes *self, const struct target *target, remote_addr address,
			   GError **error)
{
	self->journal = address;
	for (guint i = 0; i < self->list->len; i++)
		if (!write_entry(self, target, i, error))
			return false;
	return target_write(target, address, journal_magic, sizeof journal_magic, error);
}

bool changes_note_mapping(struct changes *self, const struct target *target, enum change_kind kind,
			  struct remote_range range, GError **error)
{
	const struct change change = { .address = range.start,
				       .size_bytes = range.end - range.start,
				       .kind = kind };
	return note(self, target, &change, error);
}

bool changes_patch(struct changes *self, const struct target *target, enum change_kind kind,
		   const struct arch_patch *patch, GError **error)
{
	struct change change = { .address = patch->address, .size_bytes = patch->size_bytes, .kind = kind };
	memcpy(change.after, patch->bytes, patch->size_bytes);
	return target_read(target, patch->address, change.before, patch->size_bytes, error) &&
	       note(self, target, &change, error) &&
	       target_write(target, patch->address, patch->bytes, patch->size_bytes, error);
}

void changes_note_word(struct changes *self, remote_addr address, uint64_t before, uint64_t after)
{
	struct change change = { .address = address, .size_bytes = sizeof before, .kind = CHANGE_ENTRY };
	memcpy(change.before, &before, sizeof before);
	memcpy(change.after, &after, sizeof after);
	g_array_append_val(self->list, change);
}

void changes_forget(struct changes *self, const struct target *target, struct remote_range range)
{
	for (guint i = 0; i < self->list->len; i++) {
		if (range_contains(range, CHANGE(self, i)->address)) {
			CHANGE(self, i)->kind = CHANGE_FORGOTTEN;
			write_entry(self, target, i, NULL);
		}
	}
}

static bool is_inside_another(const struct changes *self, guint index)
{
	for (guint i = 0; i < self->list->len; i++)
		if (CHANGE(self, i)->kind == CHANGE_DATA &&
		    CHANGE(self, i)->address < CHANGE(self, index)->address &&
		    range_contains(range_of(CHANGE(self, i)), CHANGE(self, index)->address))
			return true;
	return false;
}

GArray *changes_mappings(const struct changes *self)
{
	GArray *ranges = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	for (guint i = 0; i < self->list->len; i++) {
		struct remote_range range = range_of(CHANGE(self, i));
		if (is_mapping(CHANGE(self, i)) && !is_inside_another(self, i))
			g_array_append_val(ranges, range);
	}
	return ranges;
}

/** A memspy that was killed while undoing has unmapped some of its list, and the program may be using the room.
 */
static bool is_still_ours(const struct maps *list, const struct change *change)
{
	const struct mapping *row = maps_find(list, change->address);
	if (!row)
		return false;
	if (change->kind == CHANGE_DATA)
		return strcmp(row->path, OWN_MEMORY_PATH) == 0;
	if (change->kind == CHANGE_CODE)
		return row->executable && !row->writable && !row->inode &&
		       range_of(change).end <= row->range.end;
	return (change->kind == CHANGE_ENTRY || change->kind == CHANGE_PASSAGE) &&
	       change->size_bytes <= ARCH_PATCH_MAX_BYTES;
}

static void read_journal(struct changes *self, const struct target *target, const struct maps *list,
			 remote_addr address)
{
	g_autofree struct change *entries = g_malloc(JOURNAL_BYTES);
	// Reading past the end of the list would only bring in empty pages.
	for (size_t i = 0, per_page = ARCH_PAGE_BYTES / sizeof *entries; i <= JOURNAL_CAPACITY; i++) {
		if (i % per_page == 0 &&
		    !target_read(target, address + i * sizeof *entries, &entries[i], ARCH_PAGE_BYTES, NULL))
			return;
		if (i == 0 ? memcmp(entries, journal_magic, sizeof journal_magic) != 0
			   : entries[i].kind == CHANGE_END)
			return;
		if (i > 0 && is_still_ours(list, &entries[i]))
			g_array_append_val(self->list, entries[i]);
	}
}

static bool covers(const struct changes *self, remote_addr address)
{
	for (guint i = 0; i < self->list->len; i++)
		if (is_mapping(CHANGE(self, i)) && range_contains(range_of(CHANGE(self, i)), address))
			return true;
	return false;
}

struct changes *changes_find_leftovers(const struct target *target, const struct maps *list)
{
	struct changes *found = changes_new();
	const struct mapping *end = list->rows + list->count;
	for (const struct mapping *row = list->rows; row < end; row++)
		if (strcmp(row->path, OWN_MEMORY_PATH) == 0 && row->offset == 0)
			read_journal(found, target, list, row->range.start);
	// These were mapped just before memspy was killed.
	for (const struct mapping *row = list->rows; row < end; row++)
		if (strcmp(row->path, OWN_MEMORY_PATH) == 0 && !covers(found, row->range.start))
			changes_note_mapping(found, target, CHANGE_DATA, row->range, NULL);
	return found;
}

/** Bytes that are not ours any more are left alone: their module has gone, or someone else has patched them. */
static bool unpatch(struct changes *self, const struct target *target, enum change_kind kind, GError **error)
{
	for (guint i = self->list->len; i-- > 0;) {
		struct change *change = CHANGE(self, i);
		uint8_t now[ARCH_PATCH_MAX_BYTES];
		if (change->kind != kind)
			continue;
		size_t size_bytes = change->size_bytes;
		if (target_read(target, change->address, now, size_bytes, NULL) &&
		    memcmp(now, change->after, size_bytes) == 0 &&
		    !target_write(target, change->address, change->before, size_bytes, error))
			return false;
		change->kind = CHANGE_FORGOTTEN;
	}
	return true;
}

bool changes_undo_entries(struct changes *self, const struct target *target, GError **error)
{
	return unpatch(self, target, CHANGE_ENTRY, error);
}

bool changes_have_code_at(const struct changes *self, remote_addr pc)
{
	for (guint i = 0; i < self->list->len; i++) {
		const struct change *change = CHANGE(self, i);
		if ((change->kind == CHANGE_CODE || change->kind == CHANGE_PASSAGE) &&
		    range_contains(range_of(change), pc))
			return true;
	}
	return false;
}

static bool still_inside(GError **error)
{
	return fail(error, ERROR_TARGET_BUSY, "a thread is still inside a probed call");
}

static bool check_word(void *self, remote_addr, const uint64_t *word, GError **error)
{
	const struct arch_call_frame *frame = (const void *)(word + 1);
	bool live = frame->cookie == ARCH_FRAME_COOKIE || arch_is_signal_pc(word);
	return !live || !changes_have_code_at(self, *word) || still_inside(error);
}

static bool check_threads(struct changes *self, const struct target *target, GError **error)
{
	struct remote_range code = { UINT64_MAX, 0 };
	for (guint i = 0; i < self->list->len; i++) {
		if (CHANGE(self, i)->kind == CHANGE_CODE || CHANGE(self, i)->kind == CHANGE_PASSAGE) {
			code.start = MIN(code.start, CHANGE(self, i)->address);
			code.end = MAX(code.end, range_of(CHANGE(self, i)).end);
		}
	}
	g_autoptr(GArray) places = target_thread_places(target, error);
	for (guint i = 0; places && code.end && i < places->len; i++) {
		const struct arch_regs *regs = &g_array_index(places, struct thread_place, i).regs;
		if (g_array_index(places, struct thread_place, i).awaits_child ||
		    changes_have_code_at(self, arch_pc(regs)))
			return still_inside(error);
		if (!stack_scan(target, regs, code, check_word, self, error))
			return false;
	}
	return places;
}

static bool unmap_all(struct changes *self, struct target *target, remote_addr scratch, GError **error)
{
	if (changes_are_empty(self))
		return true;
	struct injection *injection = injection_begin(target, scratch, error);
	if (!injection)
		return false;
	// Backwards, so that the journal goes last.
	bool ok = true;
	for (guint i = self->list->len; ok && i-- > 0;) {
		struct change *change = CHANGE(self, i);
		const struct arch_syscall call = { SYS_munmap, { change->address, change->size_bytes } };
		if (is_mapping(change) && !is_inside_another(self, i))
			ok = injection_call(injection, "munmap", call, NULL, error);
		if (ok)
			change->kind = CHANGE_FORGOTTEN;
	}
	return injection_end(injection, ok ? error : NULL) && ok;
}

static void let_run(struct target *target, gulong nap_us)
{
	target_resume(target);
	for (int64_t until = g_get_monotonic_time() + (int64_t)nap_us; g_get_monotonic_time() < until;) {
		g_usleep(FIRST_NAP_US);
		targets_poll();
	}
}

bool changes_undo(struct changes *self, struct target *target, remote_addr scratch, int tries, GError **error)
{
	if (!changes_undo_entries(self, target, error))
		return false;
	for (gulong nap_us = FIRST_NAP_US;; nap_us = MIN(2 * nap_us, LONGEST_NAP_US)) {
		g_autoptr(GError) failure = NULL;
		if (check_threads(self, target, &failure) && unpatch(self, target, CHANGE_PASSAGE, &failure) &&
		    unmap_all(self, target, scratch, &failure))
			return true;
		if (--tries <= 0 || !error_is(failure, ERROR_TARGET_BUSY)) {
			g_propagate_error(error, g_steal_pointer(&failure));
			return false;
		}
		let_run(target, nap_us);
		if (!target_stop(target, error))
			return false;
	}
}
