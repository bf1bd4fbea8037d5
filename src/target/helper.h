/* Threads beside the tracing one, which must get every signal. */
#pragma once

#include <glib.h>

enum { MAX_SHARES = 8 };

/** A thread that does the jobs pushed to it, in order, and leaves all signals to the tracing thread. */
GThreadPool *helper_thread_new(GFunc do_job, void *data);
/** The same, with one job to begin with. */
GThreadPool *helper_start(GFunc do_job, void *job);
/** Waits for its jobs, and frees it. */
void helper_finish(GThreadPool *thread);

struct work_share {
	unsigned index, count;
};

/** The number of shares: @worthwhile, or as many as there are processors, from 1 to MAX_SHARES. */
unsigned helpers_for(size_t worthwhile);
/** Splits some work into those, and does them side by side. Returns their number. */
unsigned helpers_share(size_t worthwhile, void (*do_share)(void *work, struct work_share share), void *work);

/** Where the part of @share starts among @size things; with a @step of 1, where it ends. */
static inline size_t share_edge(struct work_share share, size_t size, unsigned step)
{
	return size * (share.index + step) / share.count;
}
