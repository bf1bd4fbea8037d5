#include "cli/signals.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>

/** How long a bell may go unheard when it cannot be waited on. */
enum { POLL_US = 500 };

static const int caught[] = { SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP };
static const int ignored[] = { SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU };

static _Atomic bool pending[NSIG];
static siginfo_t details[NSIG];
static _Atomic uint32_t signal_count;
/** The futex that is about to be slept on. Changing it is what keeps a signal from being slept through. */
static _Atomic uint32_t *_Atomic sleeping_on;

static void on_signal(int signal, siginfo_t *info, void *)
{
	details[signal] = *info;
	pending[signal] = true;
	signal_count++;
	_Atomic uint32_t *word = sleeping_on;
	if (word)
		(*word)++;
}

void signals_install(void)
{
	const struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART };
	for (size_t i = 0; i < G_N_ELEMENTS(caught); i++) {
		struct sigaction before;
		sigaction(caught[i], &action, &before);
		// As under nohup. A shell ignores SIGINT in any background job, where `kill -INT` should still
		// work.
		if (caught[i] == SIGHUP && before.sa_handler == SIG_IGN)
			sigaction(SIGHUP, &before, NULL);
	}
	for (size_t i = 0; i < G_N_ELEMENTS(ignored); i++)
		signal(ignored[i], SIG_IGN);
	sigset_t none;
	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, NULL);
}

bool signals_take(int signal, siginfo_t *info)
{
	if (!pending[signal])
		return false;
	pending[signal] = false;
	if (info)
		*info = details[signal];
	return true;
}

void signals_suspend(void)
{
	struct sigaction before;
	sigaction(SIGTSTP, &(struct sigaction){ .sa_handler = SIG_DFL }, &before);
	raise(SIGTSTP);
	sigaction(SIGTSTP, &before, NULL);
}

void vigil_begin(struct vigil *vigil)
{
	vigil->count = 0;
	vigil->incomplete = false;
	vigil->signals_seen = signal_count;
}

void vigil_add(struct vigil *vigil, struct doorbell bell)
{
	if (!bell.rings)
		return;
	vigil->incomplete |= vigil->count == MAX_DOORBELLS;
	if (vigil->incomplete)
		return;
	vigil->seen[vigil->count] = *bell.rings;
	vigil->bells[vigil->count++] = bell;
}

bool vigil_is_over(const struct vigil *vigil)
{
	for (size_t i = 0; i < vigil->count; i++)
		if (*vigil->bells[i].rings != vigil->seen[i])
			return true;
	return signal_count != vigil->signals_seen;
}

void vigil_spin(const struct vigil *vigil, int64_t until_us)
{
	uint32_t here = arch_processor();
	for (size_t i = 0; i < vigil->count; i++) {
		*vigil->bells[i].memspy_processor = here;
		until_us = *vigil->bells[i].ringer_processor == here ? 0 : until_us;
	}
	while (!vigil_is_over(vigil) && g_get_monotonic_time() < until_us)
		arch_spin_hint();
}

static struct timespec timespec_of(int64_t time_us)
{
	return (struct timespec){ time_us / G_USEC_PER_SEC, time_us % G_USEC_PER_SEC * 1000 };
}

/** False if the kernel is older than 5.16, or a container's filter is. */
static bool wait_for_any(const struct vigil *vigil, int64_t limit_us)
{
	struct futex_waitv waits[MAX_DOORBELLS];
	for (size_t i = 0; i < vigil->count; i++)
		waits[i] = (struct futex_waitv){ .val = vigil->seen[i],
						 .uaddr = (uintptr_t)vigil->bells[i].rings,
						 .flags = FUTEX_32 };
	struct timespec deadline = timespec_of(g_get_monotonic_time() + limit_us);
	return syscall(SYS_futex_waitv, waits, vigil->count, 0, &deadline, CLOCK_MONOTONIC) >= 0 ||
	       (errno != ENOSYS && errno != EPERM);
}

void vigil_sleep(const struct vigil *vigil, int64_t limit_us)
{
	sleeping_on = vigil->count ? vigil->bells[0].rings : NULL;
	for (size_t i = 0; i < vigil->count; i++)
		*vigil->bells[i].sleeping = true;
	if (vigil->incomplete)
		limit_us = MIN(limit_us, POLL_US);
	if (!vigil_is_over(vigil) && (vigil->count <= 1 || !wait_for_any(vigil, limit_us))) {
		struct timespec timeout = timespec_of(vigil->count <= 1 ? limit_us : MIN(limit_us, POLL_US));
		syscall(SYS_futex, vigil->count ? vigil->bells[0].rings : &signal_count, FUTEX_WAIT,
			vigil->count ? vigil->seen[0] : vigil->signals_seen, &timeout);
	}
	for (size_t i = 0; i < vigil->count; i++)
		*vigil->bells[i].sleeping = false;
	sleeping_on = NULL;
}
