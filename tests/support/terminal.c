#include "support/terminal.h"

#include <stdio.h>

enum { LOOK_AGAIN_US = 5000 };

void open_terminal(const char *command)
{
	// The command waits until its bytes are being logged.
	file_write("script",
		   text_of("export LANG=C.UTF-8; unset LC_ALL NO_COLOR; read line <logged; before=$(stty "
			   "-g)\n%s\nstatus=$?\n"
			   "[ \"$(stty -g)\" = \"$before\" ] && echo \"restored, status $status\"\nexec cat\n",
			   command));
	FINISH(START("mkfifo", "logged"), 0);
	START("tmux", "-D", "-f", "/dev/null", "-u", "-S", "tmux.sock");
	await(process_finish(SHELL(TMUX "-N new-session -d -x 80 -y 24 sh script")) == 0);
	FINISH(SHELL(TMUX "pipe-pane 'exec cat >terminal.log' && echo >logged"), 0);
}

const char *terminal_bytes(void)
{
	return file_text("terminal.log");
}

const char *screen_text(void)
{
	return SHELL_OUTPUT(TMUX "capture-pane -p");
}

const char *await_match(const char *pattern)
{
	for (int64_t until = deadline();; g_usleep(LOOK_AGAIN_US)) {
		const char *shown = screen_text();
		if (g_regex_match_simple(pattern, shown, G_REGEX_MULTILINE, 0))
			return shown;
		if (g_get_monotonic_time() > until) {
			// cmocka cuts a message shorter than a screen.
			fputs(shown, stderr);
			fail_msg("the screen does not match '%s'", pattern);
		}
	}
}

const char *await_screen(const char *text)
{
	return await_match(text_of("\\Q%s\\E", text));
}

const char *press(const char *keys, const char *expected)
{
	FINISH(SHELL(TMUX "send-keys %s", keys), 0);
	return await_screen(expected);
}

void use_mouse(enum mouse_button button, int column, int row)
{
	// In a form that the program has not asked for, a report would arrive as keys, and digits choose views.
	bool wants_sgr = SHELL_OUTPUT(TMUX "display -p '#{mouse_sgr_flag}'")[0] == '1';
	for (int is_release = 0; is_release <= (button == MOUSE_CLICK); is_release++) {
		file_write("report",
			   wants_sgr ? text_of("\033[<%d;%d;%d%c", button, column, row, is_release ? 'm' : 'M')
				     : text_of("\033[M%c%c%c", ' ' + (is_release ? 3 : (int)button),
					       ' ' + column, ' ' + row));
		FINISH(SHELL(TMUX "send-keys -H $(od -An -tx1 report)"), 0);
	}
}

struct process *attach_to_puppet(const char *path, const char *environment)
{
	struct process *puppet = puppet_start(path);
	open_terminal(text_of("%s \"$MEMSPY\" attach -o " RECORDING " %s %d", environment, probes_option(),
			      puppet->pid));
	await_screen("live blocks");
	return puppet;
}

const char *allocator_of(void **state)
{
	return *state;
}

const char *puppet_of(void **state)
{
	return strcmp(allocator_of(state), "jemalloc") == 0 ? jemalloc_puppet_path() : puppet_path();
}
