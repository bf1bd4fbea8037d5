#include "target/helper.h"

#include <signal.h>

GThreadPool *helper_thread_new(GFunc do_job, void *data)
{
	// A new thread starts with its maker's mask.
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	GThreadPool *thread = g_thread_pool_new(do_job, data, 1, TRUE, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return thread;
}

void helper_finish(GThreadPool *thread)
{
	g_thread_pool_free(thread, FALSE, TRUE);
}

GThreadPool *helper_start(GFunc do_job, void *job)
{
	GThreadPool *thread = helper_thread_new(do_job, NULL);
	g_thread_pool_push(thread, job, NULL);
	return thread;
}

struct shared_job {
	void (*do_share)(void *work, struct work_share share);
	void *work;
	struct work_share share;
	GThreadPool *thread;
};

static void do_shared_job(void *data, void *)
{
	const struct shared_job *job = data;
	job->do_share(job->work, job->share);
}

unsigned helpers_for(size_t worthwhile)
{
	return worthwhile > 1 ? (unsigned)MIN(MIN(worthwhile, MAX_SHARES), g_get_num_processors()) : 1;
}

unsigned helpers_share(size_t worthwhile, void (*do_share)(void *work, struct work_share share), void *work)
{
	struct shared_job jobs[MAX_SHARES];
	unsigned count = helpers_for(worthwhile);
	for (unsigned i = 1; i < count; i++) {
		jobs[i] = (struct shared_job){ do_share, work, { i, count }, NULL };
		jobs[i].thread = helper_start(do_shared_job, &jobs[i]);
	}
	do_share(work, (struct work_share){ 0, count });
	for (unsigned i = 1; i < count; i++)
		helper_finish(jobs[i].thread);
	return count;
}
