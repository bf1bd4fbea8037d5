/* Threads beside the tracing one, which must get every signal. */
#include "target/target.h"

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
