#include "target/launch.h"

#include "target/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/** execvp() hands a file that the kernel cannot run to the shell, which would read a foreign program as a
 * script. */
static void execute(char *const *argv)
{
	g_autofree char *path = strchr(argv[0], '/') ? g_strdup(argv[0]) : g_find_program_in_path(argv[0]);
	g_auto(descriptor) fd = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
	char magic[SELFMAG];
	if (fd >= 0 && pread(fd, magic, sizeof magic, 0) == sizeof magic &&
	    memcmp(magic, ELFMAG, sizeof magic) == 0)
		execv(path, argv);
	else
		execvp(argv[0], argv);
}

static void take_foreground(int terminal)
{
	sigset_t all, before;
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, &before);
	setpgid(0, 0);
	tcsetpgrp(terminal, getpid());
	sigprocmask(SIG_SETMASK, &before, NULL);
}

/** Stays until nobody needs the terminal, and leaves without hanging up on anyone. */
G_NORETURN static void lead_session(int master, pid_t program)
{
	sigset_t all;
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	dup2(master, STDIN_FILENO);
	closefrom(STDOUT_FILENO);
	int ending = (int)syscall(SYS_pidfd_open, program, 0);
	if (ending >= 0)
		poll(&(struct pollfd){ ending, POLLIN, 0 }, 1, -1);
	poll(&(struct pollfd){ STDIN_FILENO, 0, 0 }, 1, -1);
	take_foreground(open("/dev/tty", O_RDWR | O_CLOEXEC));
	_exit(0);
}

/**
 * Returns in a second child of memspy, which is a foreground job on the terminal. The first child leads the
 * session, as a shell would: the end of a leader sends SIGHUP to whatever the program has left running.
 */
static void become_job(struct launch_setting setting)
{
	setsid();
	ioctl(setting.terminal, TIOCSCTTY, 0);
	pid_t program = (pid_t)syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);
	if (program != 0)
		lead_session(setting.master, program);
	take_foreground(setting.terminal);
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (isatty(fd))
			dup2(setting.terminal, fd);
}

bool launch_prepare(char *const *argv, struct launch_setting setting, struct launch *launch, GError **error)
{
	int ends[2];
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
		return fail_with_errno(error, "cannot start %s", argv[0]);
	g_auto(descriptor) ours = ends[0];
	g_auto(descriptor) theirs = ends[1];
	pid_t pid = fork();
	if (pid < 0)
		return fail_with_errno(error, "cannot start %s", argv[0]);
	if (pid == 0) {
		close(ours);
		if (setting.terminal >= 0)
			become_job(setting);
		else if (setting.own_session)
			setsid();
		pid = getpid();
		char go = 0;
		if (send(theirs, &pid, sizeof pid, MSG_NOSIGNAL) > 0 && read(theirs, &go, 1) == 1) {
			execute(argv);
			int cause = errno;
			send(theirs, &cause, sizeof cause, MSG_NOSIGNAL);
		}
		_exit(EXIT_FAILURE);
	}
	close(g_steal_fd(&theirs));
	if (recv(ours, &pid, sizeof pid, 0) != sizeof pid)
		return fail(error, ERROR_FAILED, "cannot start %s: no process could be made for it", argv[0]);
	*launch = (struct launch){ pid, g_steal_fd(&ours), argv[0] };
	return true;
}

void launch_cancel(struct launch *launch)
{
	close(launch->socket);
	waitpid(launch->pid, NULL, 0);
}

struct target *launch_start(struct launch *launch, GError **error)
{
	struct target *target = target_seize(launch->pid, error);
	if (!target) {
		launch_cancel(launch);
		return NULL;
	}
	g_auto(descriptor) socket = launch->socket;
	BLOCK_CHILD_SIGNAL();
	send(socket, "", 1, MSG_NOSIGNAL);
	struct report report;
	while (target->state == TARGET_ALIVE)
		if (report_peek(launch->pid, G_MAXINT64, &report))
			report_answer(&report);
	if (target->state == TARGET_EXECUTED)
		return target;

	int cause = 0;
	if (recv(socket, &cause, sizeof cause, MSG_DONTWAIT) == sizeof cause)
		g_set_error(error, MEMSPY_ERROR, cause == ENOENT ? ERROR_NOT_FOUND : ERROR_NOT_EXECUTABLE,
			    "cannot run %s: %s", launch->program,
			    cause == ENOEXEC ? "it is for another processor, or damaged" : g_strerror(cause));
	else
		g_set_error(error, MEMSPY_ERROR, ERROR_NOT_EXECUTABLE,
			    "%s was killed as it started (status %d)", launch->program, target->exit_status);
	target_free(target);
	return NULL;
}
