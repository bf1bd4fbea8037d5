/* One traced process: its probes, its model and its recording. */
#pragma once

#include "cli/options.h"
#include "modules/names.h"
#include "snapshot/memory_facts.h"
#include "snapshot/writer.h"

#include <signal.h>

/** What all sessions share. */
struct workshop {
	const struct options *options;
	const char *id; /* tells its recordings from those of other runs */
	struct catalog *catalog;
	struct surveys *surveys;
	struct writer *writer;
	GThreadPool *census_taker;     /* NULL until it is needed */
	struct symbolizer *symbolizer; /* for the names that the tracing thread cannot do without */
	GHashTable *found_pool_functions;
	GQueue newborns;        /* struct newborn */
	unsigned long turnover; /* rises whenever probes, and so their doorbell, come or go */
	uint64_t memory_limit_bytes;
	unsigned reclaims;
	unsigned stillborn_children; /* followed, but gone before there was anything to record */
	/* What the closing summary has to say of budgets and of --stop-when. */
	GString *verdicts;
	unsigned judged, over_budget, unjudged;
	uint64_t worst[BUDGETS];
	pid_t stopped_pid, stopped_tid;
};

/** A stopped child that is yet to be traced or let go. */
struct newborn {
	struct target *target;
	struct inheritance inheritance; /* with no changes after a vfork */
	struct heap *heap;              /* a copy of its parent's, or NULL */
	pid_t parent_pid;
	int64_t started_us; /* as in its parent's session */
	bool attached;
};

/** A census on its way: taken on another thread, then assessed on this one. */
struct inspection {
	struct census *census;
	_Atomic bool is_taken;
	struct assessor *assessor;
	uint64_t next_ms; /* none is started before this */
	uint64_t events_before;
	uint32_t focus; /* the site whose blocks the dashboard shows */
	json_t *facts;  /* of the last one that was finished */
};

/** A stream of snapshots: the recording, or what the dashboard shows. */
struct outlet {
	struct drafter *drafter; /* NULL if there is none */
	struct writer_file *file;
	uint64_t next_ms;
};

struct session {
	struct workshop *workshop;
	struct target *target;
	struct probes *probes;
	struct lookout *lookout;
	struct heap *heap;
	struct recording *recording; /* until the writer has it */
	char *path;
	struct outlet record, screen;
	struct writer_file *metrics;
	struct inspection inspection;
	GArray *ended_threads; /* struct thread_roots, of those that the process's end has taken along */

	int64_t started_us;
	uint64_t next_sample_ms, snapshot_due_ms;
	bool attached; /* blocks may be older than the session */
	bool measured; /* some program has had an allocator */
	bool has_run;  /* the target has run an instruction of its program under our eyes, or before them */
	bool was_probed;
	bool was_unborn; /* its last program was left before it could have had an allocator */
	bool snapshot_wanted, scan_wanted, screen_is_ready;
	GError *trouble; /* from serving the threads during a scan */
	pid_t forked_from;
	bool is_first;
	bool is_ours;               /* memspy has started it */
	int64_t signalled_us[NSIG]; /* when it last got each signal, other than from memspy */

	/* Facts that outlast a program. */
	json_t *program, *probed;
	json_t *leaks; /* of the last scan */
	unsigned scans;
	struct exec_scan {
		json_t *leaks;            /* NULL if there is no verdict */
		struct waiting_call call; /* which may yet fail */
		uint64_t thread_events;
	} exec;
	GHashTable *exec_paths; /* that the current program has tried */
	json_t *past_leaks;     /* of all earlier programs */
	struct sample last_sample;
	uint64_t first_rss_bytes, peak_rss_bytes, kernel_peak_bytes, peak_before_exec_bytes;
	uint64_t events, lost_events, cpu_ms, first_cpu_ms;
	unsigned execs, untraced_children, followed_children, unmeasured_programs;
	bool lacks_allocator; /* its current program does */
	bool hooks_were_late;

	/* The outcome. */
	bool over;
	bool left_probes, left_mappings;
	bool saw_its_end; /* or the detach, while it still had its memory */
	size_t threads_at_detach;
	json_t *last_facts;
	char *stop_reason; /* of --stop-when */
	uint32_t stop_node;
	pid_t stop_tid;
	int64_t halted_us; /* since when its clock has stood still, or 0 */
	pid_t late_tid;    /* the last that memspy has said it waits for */
	GError *failure;
};

/** Takes @target and @recording. It has no probes until session_attach() or, at an exec, session_step(). */
struct session *session_new(struct workshop *workshop, struct target *target, struct recording *recording);
/** For a child, which is stopped. Takes what @newborn holds. */
struct session *session_follow(struct workshop *workshop, struct newborn *newborn, struct recording *recording);
void session_free(struct session *session);
void session_attach(struct session *session);
/** Does what is due. Returns the number of events that it has taken in, or EVENT_BATCH if other work is
 * waiting. */
size_t session_step(struct session *session);
/** Detaches if need be, and writes the last snapshot. Takes @failure, which may be NULL. */
void session_end(struct session *session, GError *failure);
uint64_t session_elapsed_ms(const struct session *session);
const char *session_name(const struct session *session);
/** Takes in every event up to now; with @final, as probes_read() has it. */
void session_drain(struct session *session, bool final);
/** The sites with @ids, named, under the last facts. Waits for the writer. */
struct snapshot *session_excerpt(const struct session *session, const GArray *ids);

/* outlets.c: samples and snapshots */
void outlets_take_sample(struct session *session);
/** Takes in a peak of RSS that came after the last sample of the program that has gone. */
void outlets_note_exec(struct session *session);
void outlets_step(struct session *session, uint64_t now_ms);
/** Appends a snapshot to the recording, and sends one to whatever else wants them. */
void outlets_write(struct session *session, const char *reason);
/** Writes a snapshot, and drops the stacks that have no live block. */
void outlets_reclaim(struct session *session);
/** Whether a snapshot is still on its way to the recording or the dashboard. */
bool outlets_are_busy(const struct session *session);
void outlets_open_screen(struct session *session, payload_taker *take, void *data);
bool outlets_check_metrics(const struct options *options, GError **error);
void outlets_open_metrics(struct session *session);

/* inspection.c */
struct census *inspection_new_census(struct session *session);
/** Starts a census unless one is under way or the last was too recent for what it cost. */
void inspection_start(struct session *session, uint64_t now_ms);
/** Returns whether it has work for this thread still. */
bool inspection_step(struct session *session);
/** A whole one, on this thread, in place of any that is under way. */
void inspection_do_now(struct session *session);
/** Waits for any that is under way, and drops it. */
void inspection_cancel(struct session *session);

/* scan.c */
/** Notes what a thread holds that has not finished by itself. */
void scan_note_ending(struct session *session, pid_t tid, const struct arch_regs *regs);
/** The part of a scan for leaks that needs the process stopped; before an @exec it is left so. At the end it is
 * an inspection too. */
struct scan *scan_read(struct session *session, enum scan_moment moment, const struct waiting_call *exec);
/** Frees @scan, and returns its verdict or failure; NULL if the scan at the exit has overtaken it. */
json_t *scan_judge(struct scan *scan);
/** The same, but the result becomes the session's. */
void scan_conclude(struct scan *scan);
GArray *scan_new_thread_list(void);

/* scan_exec.c */
/** For a probes_client. */
void scan_before_exec(void *session, const struct waiting_call *call);
/** Keeps the verdict on the program that has gone. Returns whether there was one. */
bool scan_follow_exec(struct session *session);

/* budgets.c */
void budgets_judge(struct session *session);
/** Appends the verdicts, and returns the exit status that they call for. */
int budgets_report(const struct workshop *workshop, GString *out);

/* tripwire.c */
/** A shell command that starts gdb on the stopped thread @tid, ready to continue. */
char *tripwire_gdb_command(pid_t pid, pid_t tid);
struct tripwire tripwire_of(const struct options *options);
void tripwire_arm(struct session *session);
bool tripwire_trips(void *session, const struct waiting_call *call);
bool tripwire_watches(void *session, const struct location *location);
/** Says where the process has been stopped. */
void tripwire_report(struct session *session);

/* facts.c */
json_t *facts_of_program(const struct target *target);
json_t *facts_of_moment(const char *reason, uint64_t elapsed_ms);
/** For a hook_namer, with a `struct space`. */
char *facts_name_at(void *space, remote_addr address);
/** Adds the current probes to those of earlier programs, before they go. */
void facts_note_probes(struct session *session);
uint64_t facts_lost_events(const struct session *session);
json_t *facts_of(const struct session *session, const char *reason);

/* resources.c: memspy's own */
void raise_file_limit(void);
/** Half of what the machine, or memspy's control group, has left. */
uint64_t default_memory_limit(void);
uint64_t own_memory_bytes(void);
/** What a reading or a scan may take of @limit_bytes. */
int64_t own_memory_room(uint64_t limit_bytes);
uint64_t own_peak_memory_bytes(void);
