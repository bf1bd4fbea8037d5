#define NCURSES_WIDECHAR 1
#include "ui/screen.h"

#include <curses.h>
#include <errno.h>
#include <fcntl.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <term.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

enum { ESCAPE_DELAY_MS = 25, FIRST_MARK = 020, MARKS = 8 };

static struct {
	FILE *file;
	SCREEN *curses;
	int wake;
	bool has_unicode, has_colour;
	struct termios modes;
	char farewell[128]; /* what a handler can write to give the terminal back */
	volatile sig_atomic_t is_open;
} screen = { .wake = -1 };

bool screen_is_possible(void)
{
	int fd = open("/dev/tty", O_RDWR | O_CLOEXEC), status = 0;
	bool possible = fd >= 0 && tcgetpgrp(fd) == getpgrp() && setupterm(NULL, fd, &status) == OK;
	if (possible) {
		possible = tigetstr("cup");
		del_curterm(cur_term);
		setlocale(LC_CTYPE, "");
	}
	close(fd);
	return possible;
}

void screen_wake(void)
{
	eventfd_write(screen.wake, 1);
}

static void on_resize(int)
{
	screen_wake();
}

static void on_fatal_signal(int signal)
{
	if (screen.is_open && tcsetattr(fileno(screen.file), TCSANOW, &screen.modes) == 0 &&
	    write(fileno(screen.file), screen.farewell, strlen(screen.farewell)) < 0)
		screen.is_open = false;
	raise(signal);
}

static void guard_terminal(void)
{
	static const char harmless[] = { SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGTSTP, SIGTTIN, SIGTTOU, 0 };
	const struct sigaction action = { .sa_handler = on_fatal_signal, .sa_flags = (int)SA_RESETHAND };
	for (int signal = 1; signal < NSIG; signal++) {
		struct sigaction before;
		if (!strchr(harmless, signal) && sigaction(signal, NULL, &before) == 0 &&
		    before.sa_handler == SIG_DFL)
			sigaction(signal, &action, NULL);
	}
	sigaction(SIGWINCH, &(struct sigaction){ .sa_handler = on_resize, .sa_flags = SA_RESTART }, NULL);
}

void screen_open(void)
{
	screen.file = fopen("/dev/tty", "r+e");
	if (!screen.file)
		g_error("the terminal has gone: %s", g_strerror(errno));
	screen.wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	tcgetattr(fileno(screen.file), &screen.modes);
	guard_terminal();
	screen.curses = newterm(NULL, screen.file, screen.file);
	static const char *const undoing[] = { "sgr0", "cnorm", "rmkx", "rmcup" };
	g_strlcpy(screen.farewell, "\033[?1006;1000l", sizeof screen.farewell);
	for (size_t i = 0; i < G_N_ELEMENTS(undoing); i++)
		g_strlcat(screen.farewell, tigetstr(undoing[i]) ? tigetstr(undoing[i]) : "",
			  sizeof screen.farewell);
	screen.is_open = true;
	screen.has_unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0;
	// On the terminal's own background, whether that is light or dark.
	screen.has_colour = (!getenv("NO_COLOR") || !*getenv("NO_COLOR")) && has_colors() &&
			    start_color() == OK && use_default_colors() == OK;
	// Mid tones stand out from white and from black. The eight basic colours are the theme's to choose.
	static const short colours[][2] = {
		{ COLOR_GREEN, 28 }, { COLOR_MAGENTA, 130 }, { COLOR_CYAN, 32 }, { COLOR_RED, 196 }
	};
	for (size_t i = 0; screen.has_colour && i < G_N_ELEMENTS(colours); i++)
		init_pair((short)(i + 1), colours[i][COLORS >= 256], -1);
	raw();
	noecho();
	nonl();
	curs_set(0);
	keypad(stdscr, TRUE);
	nodelay(stdscr, TRUE);
	set_escdelay(ESCAPE_DELAY_MS);
	mouseinterval(0);
	mousemask(BUTTON1_PRESSED | BUTTON4_PRESSED | BUTTON5_PRESSED, NULL);
}

void screen_close(void)
{
	endwin();
	screen.is_open = false;
	delscreen(screen.curses);
	fclose(screen.file);
}

static struct key read_key(void)
{
	wint_t character = 0;
	MEVENT mouse;
	int kind = get_wch(&character);
	if (kind == ERR)
		return (struct key){ .code = KEY_NONE };
	if (kind != KEY_CODE_YES)
		return (struct key){ .code = (int)character };
	if (character != KEY_MOUSE)
		return (struct key){ .code = SPECIAL_KEY + (int)character };
	if (getmouse(&mouse) != OK || !(mouse.bstate & (BUTTON1_PRESSED | BUTTON4_PRESSED | BUTTON5_PRESSED)))
		return read_key();
	return (struct key){ SPECIAL_KEY + (mouse.bstate & BUTTON4_PRESSED   ? KEY_SR
					    : mouse.bstate & BUTTON5_PRESSED ? KEY_SF
									     : KEY_MOUSE),
			     mouse.y, mouse.x };
}

struct key screen_wait(int timeout_ms)
{
	struct key key = read_key();
	struct pollfd waits[] = { { fileno(screen.file), POLLIN, 0 }, { screen.wake, POLLIN, 0 } };
	if (key.code != KEY_NONE)
		return key;
	poll(waits, G_N_ELEMENTS(waits), timeout_ms);
	if (waits[0].revents & (POLLHUP | POLLERR))
		return (struct key){ .code = KEY_HANGUP };
	eventfd_read(screen.wake, &(eventfd_t){});
	struct winsize size;
	if (ioctl(waits[0].fd, TIOCGWINSZ, &size) == 0 && size.ws_row && size.ws_col &&
	    is_term_resized(size.ws_row, size.ws_col)) {
		resize_term(size.ws_row, size.ws_col);
		clearok(curscr, TRUE);
		return (struct key){ .code = SPECIAL_KEY + KEY_RESIZE };
	}
	return read_key();
}

int screen_rows(void)
{
	return LINES;
}

int screen_columns(void)
{
	return COLS;
}

static attr_t style_of(unsigned mark)
{
	const attr_t plain[MARKS] = {
		A_NORMAL, A_BOLD, A_DIM, A_REVERSE, A_NORMAL, A_NORMAL, A_NORMAL, A_BOLD
	};
	return plain[mark] |
	       (screen.has_colour && mark >= MARKS / 2 ? COLOR_PAIR((int)(mark - MARKS / 2 + 1)) : 0);
}

/** What can be shown of the character at @at. A width of 0 is a mark. */
static wchar_t character_at(const char *at, int *width)
{
	wchar_t character = (wchar_t)g_utf8_get_char(at);
	*width = (unsigned)character - FIRST_MARK < MARKS ? 0 : wcwidth(character);
	// Terminals disagree on how wide these are, or cannot show them.
	if ((unsigned)character - FIRST_MARK >= MARKS &&
	    (*width <= 0 || (character > 0x7f && !screen.has_unicode))) {
		*width = 1;
		return L'?';
	}
	return character;
}

int text_width(const char *text)
{
	int total = 0;
	for (int width = 0; *text; text = g_utf8_next_char(text), total += width)
		character_at(text, &width);
	return total;
}

void screen_draw(int row, const char *text, int skipped, bool lit)
{
	if (row < 0 || row >= LINES)
		return;
	attrset(lit ? A_REVERSE : A_NORMAL);
	move(row, 0);
	for (int column = 0; column < COLS; column++)
		addch(' ');
	attr_t style = A_NORMAL;
	int last_width = 0;
	for (int column = -skipped, width = 0; *text; text = g_utf8_next_char(text), column += width) {
		wchar_t character = character_at(text, &width);
		if (width == 0)
			style = style_of((unsigned)character - FIRST_MARK);
		// In reverse, a sparkline would read upside down.
		attrset((int)(lit && (character < L'▁' || character > L'▇') ? A_REVERSE : style));
		if (column + width > COLS) {
			// Writing on half of a wide character leaves all of it there.
			if (column == COLS && last_width > 1)
				mvaddstr(row, COLS - last_width, "  ");
			mvaddstr(row, COLS - 1, glyph("…", "~"));
			return;
		}
		if (width > 0 && column >= 0)
			mvaddnwstr(row, column, &character, 1);
		last_width = width ? width : last_width;
	}
}

void screen_show(bool afresh)
{
	if (afresh)
		clearok(curscr, TRUE);
	refresh();
}

const char *glyph(const char *unicode, const char *ascii)
{
	return screen.has_unicode ? unicode : ascii;
}

void append_bar(GString *out, double share, int width)
{
	static const char *const eighths[] = { " ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█" };
	double filled = CLAMP(share, 0, 1) * width * 8;
	for (int column = 0; column < width; column++) {
		int part = CLAMP((int)(filled + 0.5) - column * 8, 0, 8);
		g_string_append(out, glyph(eighths[part], part >= 4 ? "#" : " "));
	}
}

void append_spark(GString *out, double share)
{
	// No full block, which would run into the line above.
	static const char *const heights[][2] = { { "▁", "_" }, { "▂", "_" }, { "▃", "." }, { "▄", "." },
						  { "▅", "-" }, { "▆", "~" }, { "▇", "^" } };
	size_t height = share > 0 ? (size_t)(MIN(share, 1) * 6 + 0.5) : 0;
	g_string_append(out, glyph(heights[height][0], heights[height][1]));
}
