/* The dashboard on all sorts of terminals: small, plain, light, dark, slow and stuck. */
#include "support/terminal.h"

#include <fcntl.h>
#include <math.h>
#include <pty.h>
#include <termios.h>

TEST(it_survives_any_size_and_any_name_in_ascii)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "LANG=C NO_COLOR=1");
	puppet_do(puppet, "threads 1 100 \033[2J\xe6\xbc\xa2");
	press("6", "\\x1b[2J");
	static const int sizes[][2] = { { 1, 1 }, { 7, 3 }, { 40, 10 }, { 250, 70 } };
	for (size_t i = 0; i < G_N_ELEMENTS(sizes); i++)
		FINISH(SHELL(TMUX "resize-window -x %d -y %d \\; send-keys 1 2 3 4 5 6", sizes[i][0],
			     sizes[i][1]),
		       0);
	assert_true(g_str_is_ascii(press("1", "other anonymous memory")));
	assert_false(
		g_regex_match_simple("\\[3[0-8]", FINISH(SHELL(TMUX "capture-pane -e -p"), 0)->out->str, 0, 0));
	press("q", "restored, status 0");
}

/** The relative luminance, as WCAG 2 defines it, of a colour in xterm's cube. */
static double luminance(long colour)
{
	static const double levels[] = { 0, 95, 135, 175, 215, 255 }, weights[] = { 0.0722, 0.7152, 0.2126 };
	assert_in_range(colour, 16, 231);
	double sum = 0;
	colour -= 16;
	for (size_t i = 0; i < G_N_ELEMENTS(weights); i++, colour /= 6)
		if (colour % 6)
			sum += weights[i] * pow((levels[colour % 6] / 255 + 0.055) / 1.055, 2.4);
	return sum;
}

/** Returns how many colours the screen sets. */
static int assert_readable_on_light_and_dark(void)
{
	const double least_contrast = 3.5;
	int colours = 0;
	for (char *at = SHELL_OUTPUT(TMUX "capture-pane -e -p"); (at = strstr(at, "\033["));) {
		for (at++; *at != 'm';) {
			long code = strtol(at + 1, &at, 10);
			if (code == 38) {
				double light = luminance(strtol(at + strlen(";5;"), &at, 10)) + 0.05;
				assert_true(light / 0.05 >= least_contrast && 1.05 / light >= least_contrast);
			} else if (!strstr(" 0 1 2 7 22 27 39 49 31 32 35 36 ", text_of(" %ld ", code))) {
				fail_msg("SGR %ld sets a background, or black, white, yellow or blue", code);
			}
			colours += code > 30 && code < 39;
		}
	}
	return colours;
}

static void tour_colours(const char *environment)
{
	static const char *const stops[][2] = { { "1", "leak_blocks" }, { "2", "sites by" },
						{ "3", "GROWTH/MIN" },  { "4", "# live" },
						{ "5", "CALLED BY" },   { "6", "MOSTLY" },
						{ "p", "PAUSED" } };
	struct process *puppet = attach_to_puppet(puppet_path(), environment);
	puppet_do(puppet, "leak 1000 3072");
	puppet_do(puppet, "churn 1 100000000");
	int colours = 0;
	for (size_t i = 0; i < G_N_ELEMENTS(stops); i++) {
		press(stops[i][0], stops[i][1]);
		colours += assert_readable_on_light_and_dark();
	}
	assert_true(colours > 0);
}

TEST(its_256_colours_suit_light_and_dark)
{
	tour_colours("TERM=screen-256color");
}

TEST(its_8_colours_suit_light_and_dark)
{
	tour_colours("TERM=screen");
}

TEST(the_programs_output_cannot_damage_the_screen)
{
	file_write("program", "printf 'one\\033[2J\\033[H\\033]2;title\\a\\016\\302\\233two\\n'; printf "
			      "'\\346\\274\\242%.0s' $(seq 50)\n");
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh program");
	await_screen("EXITED 0");
	press("7", "");
	await_match("\\Ash \\d+ .*\n1 Overview .*\none\\\\x0e\\S*two\n\xe6\xbc\xa2{39} ?…\n\n");
	assert_lacks(SHELL_OUTPUT(TMUX "display -p '#{pane_title}'"), "title");
}

static void assert_restored_after(const char *arguments, int signal, int status)
{
	static const char modes[] =
		TMUX "display -p '#{alternate_on} #{mouse_any_flag} #{keypad_flag} #{cursor_flag}'";
	open_terminal(text_of("ulimit -c 0; sh -c 'echo $$ >pid; exec \"$MEMSPY\" %s'", arguments));
	await_screen("TOP SITES");
	assert_string_equal(SHELL_OUTPUT("%s", modes), "1 1 1 0\n");
	kill((pid_t)strtol(file_text("pid"), NULL, 10), signal);
	await_screen(text_of("restored, status %d", status));
	assert_string_equal(SHELL_OUTPUT("%s", modes), "0 0 0 1\n");
}

TEST(sigterm_gives_the_terminal_back)
{
	struct process *puppet = puppet_start(puppet_path());
	assert_restored_after(text_of("attach -o " RECORDING " %d", puppet->pid), SIGTERM, 0);
	puppet_assert_unharmed(puppet);
}

TEST(a_crash_gives_the_terminal_back)
{
	FINISH(MEMSPY_RUN("true"), 0);
	assert_restored_after("view " RECORDING, SIGABRT, 128 + SIGABRT);
}

TEST(a_bad_recording_gives_the_terminal_back)
{
	file_write(RECORDING, "not a recording\n");
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_match("\\Amemspy: (?s:.*)^restored, status 125");
	await(strstr(terminal_bytes(), "Reading the recording"));
}

/** Returns how many bytes the terminal has had up to the first @text after @start. */
static size_t bytes_until(const char *text, size_t start)
{
	await(strstr(terminal_bytes() + start, text));
	const char *bytes = terminal_bytes();
	return (size_t)(strstr(bytes + start, text) - bytes);
}

TEST(a_slow_link_gets_only_what_has_changed)
{
	enum { ROW_BYTES = 80 };
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	puppet_do(puppet, "leak 2 1024");
	await_screen("leak_blocks");
	press("'?'", "go to a view");
	// The help stands still, while the clock in the header shows each update.
	size_t start = bytes_until("afresh", 0);
	for (int update = 0; update < 2; update++) {
		const char *shown = screen_text(), *header = text_of("%.*s", (int)strcspn(shown, "\n"), shown);
		await(!strstr(screen_text(), header));
	}
	press("p", "PAUSED");
	size_t paused = bytes_until("PAUSED", start);
	const char *updates = text_of("%.*s", (int)(paused - start), terminal_bytes() + start);
	assert_lacks(updates, "puppet");
	assert_lacks(updates, "Overview");
	assert_lacks(updates, "go to a view");
	press("1", "TOP SITES");
	size_t overview = bytes_until("leak_blocks", paused);
	assert_in_range(overview - paused, 1, 2 * 24 * ROW_BYTES);
	press("j k j k m", "Marked");
	assert_in_range(bytes_until("Marked", overview) - overview, 1, 6 * ROW_BYTES);
}

TEST(a_terminal_that_drains_slowly_does_not_stall_the_target)
{
	enum { REDRAWS = 1000, ROUNDS = 10, CALLS = 100000 };
	struct process *puppet = puppet_start(puppet_path());
	int master = -1, slave = -1;
	char path[64], bytes[4096];
	assert_int_equal(openpty(&master, &slave, path, NULL, &(struct winsize){ 24, 80, 0, 0 }), 0);
	fcntl(master, F_SETFD, FD_CLOEXEC);
	fcntl(master, F_SETFL, O_NONBLOCK);
	struct process *spy =
		SHELL("TERM=xterm setsid -w -c sh -c 'echo $$ >pid; exec \"$MEMSPY\" attach -o " RECORDING
		      " %d' <>%s >&0 2>&0",
		      puppet->pid, path);
	g_autoptr(GString) seen = g_string_new(NULL);
	ssize_t got = 0;
	await((got = read(master, bytes, sizeof bytes),
	       strstr(g_string_append_len(seen, bytes, MAX(got, 0))->str, "live blocks")));
	kill_afterwards((pid_t)strtol(file_text("pid"), NULL, 10));
	// Far more screens than a terminal buffers, so that the drawing is behind throughout.
	assert_int_equal(write(master, memset(bytes, '\f', REDRAWS), REDRAWS), REDRAWS);
	for (int round = 0; round < ROUNDS; round++) {
		await(read(master, bytes, 16) > 0);
		puppet_do(puppet, "churn %d 10", CALLS);
	}
	assert_int_equal(write(master, "q", 1), 1);
	close(slave);
	for (int64_t until = deadline(); process_state(spy->pid) != 'Z' && g_get_monotonic_time() < until;)
		if (read(master, bytes, sizeof bytes) <= 0)
			g_usleep(1000);
	FINISH(spy, 0);
	close(master);
	assert_int_equal(total_in(REPORT(RECORDING), "churn_blocks", "calls"), ROUNDS * CALLS);
	puppet_assert_unharmed(puppet);
}

static void set_flow(int action)
{
	int terminal = open(g_strchomp(SHELL_OUTPUT(TMUX "display -p '#{pane_tty}'")), O_RDWR | O_NOCTTY);
	assert_int_equal(tcflow(terminal, action), 0);
	close(terminal);
}

TEST(a_stuck_terminal_does_not_stall_the_target)
{
	struct process *puppet = attach_to_puppet(puppet_path(), "");
	pid_t server = (pid_t)strtol(FINISH(SHELL(TMUX "display -p '#{pid}'"), 0)->out->str, NULL, 10);
	set_flow(TCOOFF);
	FINISH(SHELL(TMUX "send-keys 2 3 4"), 0);
	puppet_do(puppet, "churn 3000000 10");
	kill(server, SIGKILL);
	await(process_tracer(puppet->pid) == 0);
	await(process_finish(MEMSPY("report", RECORDING)) == 0);
	assert_int_equal(total_in(REPORT(RECORDING), "churn_blocks", "calls"), 3000000);
}

TEST(a_stuck_terminal_neither_stalls_nor_loses_output)
{
	FINISH(START("mkfifo", "go"), 0);
	open_terminal("\"$MEMSPY\" run -o " RECORDING " sh -c 'read line <go; seq 60000; echo >written'");
	await_screen("live blocks");
	press("7", "Nothing yet");
	set_flow(TCOOFF);
	FINISH(SHELL("echo >go"), 0);
	await(*file_text("written"));
	set_flow(TCOON);
	await_screen("EXITED 0");
	await_screen("\n60000\n");
	press("PageUp", "\n59960\n");
	press("q", "restored, status 0");
	bytes_until("restored", 0);
	assert_true(strstr(SHELL_OUTPUT("tr -d '\\r' <terminal.log"), SHELL_OUTPUT("seq 60000")));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(it_survives_any_size_and_any_name_in_ascii),
		CASE(its_256_colours_suit_light_and_dark),
		CASE(its_8_colours_suit_light_and_dark),
		CASE(the_programs_output_cannot_damage_the_screen),
		CASE(sigterm_gives_the_terminal_back),
		CASE(a_crash_gives_the_terminal_back),
		CASE(a_bad_recording_gives_the_terminal_back),
		CASE(a_slow_link_gets_only_what_has_changed),
		CASE(a_terminal_that_drains_slowly_does_not_stall_the_target),
		CASE(a_stuck_terminal_does_not_stall_the_target),
		CASE(a_stuck_terminal_neither_stalls_nor_loses_output),
	};
	return RUN_CASES(cases);
}
