#include "ui/console.h"

#include "target/target.h"
#include "ui/teletype.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>

enum { CHUNK_BYTES = 1 << 16, SHOWN_BYTES = 256 << 10 };

struct console {
	int master, slave, real;
	int spool;    /* all the output that the real terminal has yet to get */
	int lifeline; /* the helper process waits for this to close */
	int wake;
	GThreadPool *reader;
	GMutex lock;
	off_t spooled_bytes;
	struct termios real_modes;
	bool has_changed_modes;
	_Atomic unsigned version;
	_Atomic bool is_handed_over, takes_input, is_closing;
};

static bool write_all(int fd, const char *bytes, size_t size_bytes)
{
	for (ssize_t wrote = 0; size_bytes > 0; bytes += wrote, size_bytes -= (size_t)wrote) {
		wrote = write(fd, bytes, size_bytes);
		if (wrote < 0 && errno != EINTR)
			return false;
		wrote = MAX(wrote, 0);
	}
	return true;
}

static void replay(const struct console *console)
{
	char bytes[CHUNK_BYTES];
	off_t at = 0;
	for (ssize_t got; (got = pread(console->spool, bytes, sizeof bytes, at)) > 0 &&
			  write_all(console->real, bytes, (size_t)got);)
		at += got;
	if (ftruncate(console->spool, 0) != 0)
		g_debug("the program's output may be shown again");
}

/** Without this, a program whose memspy has gone would block on its output, or fail to write it. */
G_NORETURN static void keep_relaying(const struct console *console, int lifeline)
{
	sigset_t all;
	sigfillset(&all);
	sigdelset(&all, SIGTERM);
	sigprocmask(SIG_SETMASK, &all, NULL);
	for (int fd = 0; fd < MAX(console->lifeline, lifeline) + 1; fd++)
		if (fd != console->master && fd != console->real && fd != console->spool && fd != lifeline)
			close(fd);
	char bytes[CHUNK_BYTES];
	if (read(lifeline, bytes, 1) == 0)
		replay(console);
	for (ssize_t got = 0; got >= 0 || errno == EAGAIN;)
		if (poll(&(struct pollfd){ console->master, POLLIN, 0 }, 1, -1) &&
		    (got = read(console->master, bytes, sizeof bytes)) > 0)
			write_all(console->real, bytes, (size_t)got);
	_exit(0);
}

struct console *console_new(GError **error)
{
	struct console *console = g_new0(struct console, 1);
	struct termios modes;
	struct winsize size;
	int ends[2] = { -1, -1 };
	console->master = console->slave = console->lifeline = -1;
	console->real = open("/dev/tty", O_RDWR | O_CLOEXEC);
	console->wake = eventfd(0, EFD_CLOEXEC);
	g_autofree char *spool_path = NULL;
	console->spool = g_file_open_tmp("memspy-output-XXXXXX", &spool_path, error);
	g_prefix_error(error, "cannot keep the program's output (--batch needs no file): ");
	pid_t helper = -1;
	if (console->spool >= 0 && unlink(spool_path) == 0 && tcgetattr(console->real, &modes) == 0 &&
	    ioctl(console->real, TIOCGWINSZ, &size) == 0 &&
	    openpty(&console->master, &console->slave, NULL, &modes, &size) == 0 &&
	    pipe2(ends, O_CLOEXEC) == 0) {
		const int own[] = { console->master, console->slave, console->spool };
		for (size_t i = 0; i < G_N_ELEMENTS(own); i++)
			fcntl(own[i], F_SETFD, FD_CLOEXEC);
		fcntl(console->master, F_SETFL, O_NONBLOCK);
		console->lifeline = ends[1];
		helper = fork();
	}
	if (helper == 0)
		keep_relaying(console, ends[0]);
	if (helper < 0 && console->spool >= 0)
		fail_with_errno(error, "cannot make a terminal for the program (--batch needs none)");
	close(ends[0]);
	if (helper < 0)
		g_clear_pointer(&console, console_free);
	return console;
}

int console_terminal(const struct console *console, int *master)
{
	*master = console->master;
	return console->slave;
}

/** With the lock held. Returns what read() does. */
static ssize_t take_output(struct console *console)
{
	char bytes[CHUNK_BYTES];
	ssize_t got = read(console->master, bytes, sizeof bytes);
	// With a full disk, it is better on top of the dashboard than lost.
	if (got > 0 && !console->is_handed_over &&
	    pwrite(console->spool, bytes, (size_t)got, console->spooled_bytes) == got)
		console->spooled_bytes += got;
	else if (got > 0)
		write_all(console->real, bytes, (size_t)got);
	console->version += got > 0;
	return got;
}

static void read_output(void *job, void *)
{
	struct console *console = job;
	for (bool is_open = true, has_input = true; is_open && !console->is_closing;) {
		struct pollfd waits[] = { { console->master, POLLIN, 0 },
					  { console->wake, POLLIN, 0 },
					  { console->takes_input && has_input ? console->real : -1, POLLIN,
					    0 } };
		char bytes[ARCH_PAGE_BYTES];
		poll(waits, G_N_ELEMENTS(waits), -1);
		if (waits[1].revents)
			eventfd_read(console->wake, &(eventfd_t){});
		if (waits[2].revents) {
			ssize_t got = read(console->real, bytes, sizeof bytes);
			has_input = got > 0;
			write_all(console->master, has_input ? bytes : "\004", has_input ? (size_t)got : 1);
		}
		[[maybe_unused]] g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&console->lock);
		is_open = take_output(console) >= 0 || errno == EAGAIN;
	}
}

void console_start(struct console *console)
{
	close(g_steal_fd(&console->slave));

	console->reader = helper_thread_new(read_output, NULL);
	g_thread_pool_push(console->reader, console, NULL);
}

void console_lines(struct console *console, GString *text)
{
	g_autofree char *bytes = g_malloc(SHOWN_BYTES + 1);
	off_t end = lseek(console->spool, 0, SEEK_END), start = MAX(end - SHOWN_BYTES, 0);
	ssize_t got = MAX(pread(console->spool, bytes, (size_t)(end - start), start), 0);
	for (ssize_t i = 0; i < got; i++)
		if (!bytes[i])
			bytes[i] = '\a';
	bytes[got] = '\0';
	const char *first_break = start ? strchr(bytes, '\n') : NULL;
	teletype_lines(first_break ? first_break + 1 : bytes, text);
}

unsigned console_version(const struct console *console)
{
	return console->version;
}

void console_type(struct console *console, const char *bytes, size_t size_bytes)
{

	write_all(console->master, bytes, size_bytes);
}

void console_resize(const struct console *console, int rows, int columns)
{
	ioctl(console->master, TIOCSWINSZ,
	      &(struct winsize){ (unsigned short)MAX(rows, 1), (unsigned short)columns, 0, 0 });
}

void console_hand_over(struct console *console, bool with_input)
{
	if (!console)
		return;
	[[maybe_unused]] g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&console->lock);
	replay(console);
	console->is_handed_over = true;
	// Only what is waiting: a program that goes on writing must not keep us here.
	for (int reads = 0; reads < CHUNK_BYTES / ARCH_PAGE_BYTES && take_output(console) > 0; reads++)
		continue;
	// The program's own terminal edits and echoes what is typed, or does not, as the program has set it.
	if (with_input && tcgetattr(console->real, &console->real_modes) == 0) {
		struct termios modes = console->real_modes;
		modes.c_lflag &= ~(tcflag_t)(ECHO | ICANON | IEXTEN);
		modes.c_cc[VMIN] = 1;
		modes.c_cc[VTIME] = 0;
		console->has_changed_modes = tcsetattr(console->real, TCSANOW, &modes) == 0;
	} else if (console->has_changed_modes) {
		tcsetattr(console->real, TCSANOW, &console->real_modes);
	}
	console->takes_input = with_input;
	eventfd_write(console->wake, 1);
}

void console_free(struct console *console)
{
	if (!console)
		return;
	console->is_closing = true;
	eventfd_write(console->wake, 1);
	if (console->reader) {
		g_thread_pool_free(console->reader, FALSE, TRUE);
		console_hand_over(console, false);
	}
	const int own[] = { console->master, console->slave, console->real,
			    console->spool,  console->wake,  console->lifeline };
	for (size_t i = 0; i < G_N_ELEMENTS(own); i++)
		close(own[i]);
	g_free(console);
}
