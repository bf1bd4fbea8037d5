/* What the two kinds of probe have in common, for this folder alone. */
#pragma once

#include "probes/changes.h"
#include "probes/probes.h"
#include "probes/unwind.h"

struct probe {
	const struct probe_spec *spec;
	const char *symbol;
	uint64_t returns; /* reported so far */
};

struct planned_probe {
	uint16_t id;
	struct arch_entry_plan plan; /* with the file's addresses */
};

/** The probes of one loaded module. */
struct placement {
	const struct loaded_module *module;
	const struct survey *survey;
	GArray *probes;          /* struct planned_probe; NULL until planned */
	GArray *borrowed_frames; /* struct arch_borrowed_frame, for the jump probes on functions that may throw
				  */
	struct arch_borrowed_frame borrowed; /* the one of those that is in use */
	struct remote_range stubs;
	bool placed;
};

struct engine {
	const char *name;
	const char *remedy; /* for a function that cannot take this kind of probe */
	/** Returns NULL, or why @function cannot be probed. */
	const char *(*plan)(const struct arch_code *code, struct remote_range function, GArray *taken,
			    struct arch_entry_plan *plan);
	/** The slow work for a planned module, done while the target runs. May be NULL. */
	void (*prepare)(struct placement *placement, GArray *taken);
	/** The target is stopped. */
	bool (*place)(struct probes *probes, GPtrArray *placements, GError **error);
	/** Answers waiting threads. */
	bool (*serve)(struct probes *probes, GError **error);
	size_t (*read)(struct probes *probes, bool final, struct raw_event *events);
	void (*thread_ends)(struct probes *probes, pid_t tid, remote_addr thread_pointer);
	void (*code_changed)(struct probes *probes, struct remote_range range);
	/** Stops reporting, so that changes_undo() can do the rest. The target is stopped. May be NULL. */
	bool (*withdraw)(struct probes *probes, GError **error);
	void (*free)(struct probes *probes);
};

extern const struct engine jump_engine, break_engine;

struct probes {
	struct target *target;
	struct surveys *surveys;
	const struct engine *engine;
	struct space *space;
	struct unwinder *unwinder;
	struct changes *changes;
	GPtrArray *placements;
	GArray *table;     /* struct probe, by id */
	GHashTable *ids;   /* request to id */
	GPtrArray *probed; /* struct probed_module */
	GArray *orphans;   /* struct remote_range: the stubs of modules that have gone */
	bool placed_once;
	struct channel *channel; /* jump probes, once placed */
	struct stream *stream;
	struct breaks *breaks; /* break probes, once placed */
};

static inline struct probe *probe_by_id(const struct probes *probes, uint32_t id)
{
	return &g_array_index(probes->table, struct probe, id);
}

/* surveys.c */

extern const struct probe_spec loader_spec, seccomp_prctl_spec, seccomp_syscall_spec;

const struct survey *surveys_get(struct surveys *surveys, const struct loaded_module *module);
struct catalog *surveys_catalog(const struct surveys *surveys);

/* probes.c */

/** Takes in what the loader has done. If that needs new probes, the target is left stopped. */
bool probes_follow_loader(struct probes *probes, GError **error);
/** Appends the displaced code of @planned, to run at @to, once sure that the target's code is as the file's. */
bool probes_relocate(const struct probes *probes, const struct placement *placement,
		     const struct planned_probe *planned, remote_addr to, GByteArray *out, GArray *moves,
		     GError **error);
/** Maps @size_bytes for the code of @placement, within a jump of its module, and sets its @stubs. */
bool probes_map_stubs(struct probes *probes, struct injection *injection, struct placement *placement,
		      size_t size_bytes, GError **error);

/* breaks.c */

enum trap_verdict breaks_trap(struct probes *probes, pid_t tid, struct arch_regs *regs, bool watched);
/** Notes in @changes the return addresses that are replaced in the stack of @tid, or of all threads if it is 0.
 */
void breaks_note_returns(const struct probes *probes, pid_t tid, struct changes *changes);
