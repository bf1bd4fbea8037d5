/* One traced process: its probes, its model and its recording. */
#pragma once

#include "cli/options.h"
#include "snapshot/writer.h"

/** What all sessions share. */
struct workshop {
	const struct options *options;
	struct catalog *catalog;
	struct surveys *surveys;
	struct writer *writer;
	GQueue newborns;        /* struct newborn */
	unsigned long turnover; /* rises whenever probes, and so their doorbell, come or go */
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

struct session {
	struct workshop *workshop;
	struct target *target;
	struct probes *probes;
	struct heap *heap;
	struct drafter *drafter;
	struct recording *recording; /* until the writer has it */
	struct writer_file *file;
	char *path;

	int64_t started_us;
	uint64_t next_sample_ms, next_snapshot_ms;
	bool attached; /* blocks may be older than the session */
	bool measured; /* some program has had an allocator */
	bool has_run;  /* the target has run an instruction of its program under our eyes, or before them */
	bool snapshot_wanted;
	pid_t forked_from;
	bool is_ours;               /* memspy has started it */
	int64_t signalled_us[NSIG]; /* when it last got each signal, other than from memspy */

	/* Facts that outlast a program. */
	json_t *command, *probed, *mappings;
	char *name;
	struct sample last_sample;
	uint64_t first_rss_bytes;
	uint64_t lost_events;
	unsigned execs, untraced_children, unmeasured_programs;

	/* The outcome. */
	bool over;
	bool left_probes, left_mappings;
	size_t threads_at_detach;
	json_t *last_facts;
	GError *failure;
};

/** Takes @target and @recording. It has no probes until session_attach() or, at an exec, session_step(). */
struct session *session_new(struct workshop *workshop, struct target *target, struct recording *recording);
/** For a child, which is stopped. Takes what @newborn holds. */
struct session *session_follow(struct workshop *workshop, struct newborn *newborn, struct recording *recording);
void session_free(struct session *session);

void session_attach(struct session *session);
/** Does what is due. Returns the number of events that it has taken in. */
size_t session_step(struct session *session);
/** Detaches if need be, and writes the last snapshot. Takes @failure, which may be NULL. */
void session_end(struct session *session, GError *failure);
uint64_t session_elapsed_ms(const struct session *session);

/* facts.c */

void facts_note_program(struct session *session);
/** Adds the current probes to those of earlier programs, before they go. */
void facts_note_probes(struct session *session);
void facts_note_mappings(struct session *session);
json_t *facts_of(const struct session *session, const char *reason);
