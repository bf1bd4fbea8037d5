/*
 * Every change made to a target, noted before it is made so that it can be undone: by us, or, through a copy of
 * the list inside the target, by the next memspy if this one is killed.
 */
#pragma once

#include "target/inject.h"

enum change_kind {
	CHANGE_END,
	CHANGE_FORGOTTEN,
	CHANGE_ENTRY,   /* a patch that leads into a probe */
	CHANGE_PASSAGE, /* a patch that a thread inside a probe may still need */
	CHANGE_CODE,    /* a mapping that threads run in */
	CHANGE_DATA,
};

enum { JOURNAL_BYTES = 16 * ARCH_PAGE_BYTES };

struct changes;

struct changes *changes_new(void);
/** The same list, for a child that has a copy of the target's memory. */
struct changes *changes_copy(const struct changes *changes);
void changes_free(struct changes *changes);
typedef struct changes changes;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(changes, changes_free)

/** What earlier memspys have left in @target. The list may be empty. */
struct changes *changes_find_leftovers(const struct target *target, const struct maps *maps);
bool changes_are_empty(const struct changes *changes);

/** From now on keeps a copy at @address, in JOURNAL_BYTES at the start of a mapping of memspy's memory file. */
bool changes_start_journal(struct changes *changes, const struct target *target, remote_addr address,
			   GError **error);
bool changes_note_mapping(struct changes *changes, const struct target *target, enum change_kind kind,
			  struct remote_range range, GError **error);
/** The target must be stopped. */
bool changes_patch(struct changes *changes, const struct target *target, enum change_kind kind,
		   const struct arch_patch *patch, GError **error);
/** Notes, as a CHANGE_ENTRY, that the word at @address has been changed from @before to @after. */
void changes_note_word(struct changes *changes, remote_addr address, uint64_t before, uint64_t after);
/** Drops what lies in @range, which is no longer mapped. */
void changes_forget(struct changes *changes, const struct target *target, struct remote_range range);
/** The `struct remote_range` of each mapping. */
GArray *changes_mappings(const struct changes *changes);
/** Whether @pc is in code that a probed call runs through. */
bool changes_have_code_at(const struct changes *changes, remote_addr pc);

/** Restores the entries in the stopped target, so that no new call reaches a probe. */
bool changes_undo_entries(struct changes *changes, const struct target *target, GError **error);
/**
 * Undoes everything in the stopped target, and leaves it stopped. While a thread is in a probe, or will return
 * to one, it lets the target run a little, up to @tries times; after that the error is ERROR_TARGET_BUSY and
 * what is left does no harm. @scratch is as for injection_begin().
 */
bool changes_undo(struct changes *changes, struct target *target, remote_addr scratch, int tries,
		  GError **error);
