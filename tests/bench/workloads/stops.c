/* Takes signals, or starts threads or children, one after another: as many as its second argument says. */
#include "corpus.h"

#include <sys/wait.h>

static void *allocate(void *)
{
	free(HIDE(malloc(100)));
	return NULL;
}

static void on_signal(int, siginfo_t *, void *)
{
}

int main(int, char **argv)
{
	handle(SIGUSR1, on_signal, 0);
	for (long count = strtol(argv[2], NULL, 10); count > 0; count--) {
		allocate(NULL);
		if (strcmp(argv[1], "signals") == 0)
			raise(SIGUSR1);
		else if (strcmp(argv[1], "threads") == 0)
			pthread_join(spawn(allocate, 0), NULL);
		else if (fork() == 0)
			_exit(0);
		else
			wait(NULL);
	}
	return 0;
}
