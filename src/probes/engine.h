/* What the two kinds of probe have in common, for this folder alone. */
#pragma once

#include "modules/stack_args.h"
#include "probes/changes.h"
#include "probes/probes.h"
#include "probes/unwind.h"

struct probe {
	const struct probe_spec *spec;
	const char *symbol;
	uint64_t returns;             /* reported so far */
	struct remote_range function; /* in the target, where it was last planned */
	uint32_t marker;              /* the location that stands for a call of it */
};

struct planned_probe {
	uint16_t id;
	struct arch_entry_plan plan;  /* with the file's addresses */
	struct stack_args stack_args; /* of an added probe that a jump is to wrap */
};

/** The probes that the survey of a loaded module asks for, or some that were added to it. */
struct placement {
	const struct loaded_module *module;
	const struct survey *survey;
	const void *group;                  /* of added probes */
	GArray *added;                      /* struct probe_request; NULL for the survey's */
	GArray *probes;                     /* struct planned_probe; NULL until planned */
	const struct loaded_module *lender; /* of the borrowed frames */
	GArray *borrowed_frames; /* struct arch_borrowed_frame, for the jump probes on functions that may throw
				  */
	struct arch_borrowed_frame borrowed; /* the one of those that is in use */
	struct remote_range stubs;
	bool passes_arguments; /* its stubs do, since one of the functions may have some on the stack */
	bool placed;
};

struct engine {
	const char *name;
	const char *remedy; /* for a function that cannot take this kind of probe */
	/** Returns NULL, or why @function cannot be probed. */
	const char *(*plan)(const struct arch_code *code, struct remote_range function, GArray *taken,
			    struct arch_entry_plan *plan);
	/** The slow work for a planned module, done while the target runs. May be NULL. */
	void (*prepare)(struct probes *probes, struct placement *placement);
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
	struct probes_setup setup;
	struct space *space;
	struct unwinder *unwinder;
	struct changes *changes;
	GPtrArray *placements;
	GArray *table;      /* struct probe, by id */
	GHashTable *ids;    /* request to id */
	GPtrArray *probed;  /* struct probed_module */
	GArray *orphans;    /* struct remote_range: the stubs of modules that have gone */
	GHashTable *taken;  /* module to the `struct remote_range`s of its file that plans have claimed */
	GHashTable *missed; /* addresses */
	struct remote_range watched;
	remote_addr first_sp; /* 0 until it is needed */
	int64_t allowance_bytes;
	pid_t caught;
	unsigned loader_calls;
	bool has_additions, program_is_loaded;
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

extern const struct probe_spec loader_spec, seccomp_prctl_spec, seccomp_syscall_spec, mlockall_spec;
/** What is left in the other registers is stale, and would hide a leak. */
void exec_clear_unused_args(struct waiting_call *call);
struct catalog *surveys_catalog(const struct surveys *surveys);

/* plan.c */

/** Keeps the placements in step with the modules. A space_listener. */
void plan_module_change(void *probes, const struct loaded_module *module, bool loaded);
/** Lists in @waiting, unless that is NULL, the placements that have probes still to be placed. */
bool plan_modules(struct probes *probes, GPtrArray *waiting, GError **error);
GArray *plan_taken(const struct probes *probes, const struct loaded_module *module);
void placement_free(void *placement);

/* catch.c */

/** Leaves the stopped thread @tid, whose @regs are at the return from a call of @probe, inside that call. */
bool catch_at_return(struct probes *probes, pid_t tid, struct arch_regs *regs, const struct probe *probe,
		     GError **error);
/** Takes a thread out of the recorder, where it waits with @ask. Sets no error if it cannot be done just now.
 */
bool catch_in_recorder(struct probes *probes, pid_t tid, const struct recorder_ask *ask, GError **error);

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

/** Maps and fills a jump to @to, somewhere in @window. Gives 0 if there is no room there. */
remote_addr probes_map_trampoline(struct probes *probes, struct injection *injection,
				  struct remote_range window, remote_addr to);

static inline bool is_sampled(const struct probes *probes, const struct probe_spec *spec)
{
	return probes->setup.sample_bytes && !spec->inner && !spec->waits;
}

/* breaks.c */

enum trap_verdict breaks_trap(struct probes *probes, pid_t tid, struct arch_regs *regs, bool watched);
/** Notes in @changes the return addresses that are replaced in the stack of @tid, or of all threads if it is 0.
 */
void breaks_note_returns(const struct probes *probes, pid_t tid, struct changes *changes);
