/* Arenas, the ledger and verdicts, as the facts of a snapshot. */
#pragma once

#include "heap/assess.h"
#include "heap/leaks.h"

#include <jansson.h>

extern const char *const ledger_row_names[LEDGER_ROWS];

/** What is known of an application's hook. */
struct hook_namer {
	char *(*name)(void *data, remote_addr address);
	bool (*sees)(void *data, remote_addr function); /* NULL if nothing is probed */
	void *data;
};

/** Adds "rss", "arenas", "size_classes" and "mappings" to a new object. With @brief, long lists are cut short.
 */
json_t *census_facts(const struct census *census, const struct hook_namer *namer, bool brief);
/** A copy of @arenas, which may be NULL, with what each has done; and rows for those that are only in @extents.
 */
json_t *arenas_with_history(const json_t *arenas, const struct extents *extents);
json_t *site_details_facts(const GArray *details);
