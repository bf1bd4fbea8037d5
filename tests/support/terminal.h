/* A real tmux for the dashboard: keys go in, and the screen comes out. */
#pragma once

#include "support/support.h"

#define TMUX "tmux -f /dev/null -u -S tmux.sock "
#define SHELL_OUTPUT(...) (FINISH(SHELL(__VA_ARGS__), 0)->out->str)

/** Runs @command on an 80x24 terminal, and then says how it ended and whether the terminal is as it was. */
void open_terminal(const char *command);
/** Every byte that the command has written to it, as far as tmux has passed that on. */
const char *terminal_bytes(void);
/** It may be half drawn, so a test waits for each thing that should be on it. */
const char *screen_text(void);
/** These return the screen. In @pattern, ^ and $ are the ends of a row. */
const char *await_screen(const char *text);
const char *await_match(const char *pattern);
/** @keys are as `tmux send-keys` takes them from a shell. */
const char *press(const char *keys, const char *expected);
enum mouse_button { MOUSE_CLICK = 0, MOUSE_WHEEL_UP = 64, MOUSE_WHEEL_DOWN = 65 };
/** The top left corner is 1, 1. */
void use_mouse(enum mouse_button button, int column, int row);

/** Returns the puppet once the Overview shows it. */
struct process *attach_to_puppet(const char *path, const char *environment);

/** A test that is run with each allocator, which the functions below then give. */
#define CASES_FOR_BOTH_ALLOCATORS(name) CASE_FOR_ALLOCATOR(name, "glibc"), CASE_FOR_ALLOCATOR(name, "jemalloc")
#define CASE_FOR_ALLOCATOR(name, allocator)                                                                    \
	{ (#name " (" allocator ")"), name, test_setup, test_teardown, (void *)(allocator) }
const char *allocator_of(void **state);
const char *puppet_of(void **state);
