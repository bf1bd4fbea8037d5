/* What tests of the real binary have in common. Every wait has a deadline, and teardown kills what is left. */
#pragma once

#include <glib.h>
#include <jansson.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

/* Tests. Each runs in an empty folder of its own, and what these functions return is freed after it. */

int test_setup(void **state);
int test_teardown(void **state);
#define TEST(name) static void name(void **state [[maybe_unused]])
#define CASE(name) cmocka_unit_test_setup_teardown(name, test_setup, test_teardown)
/** A test that is run with each kind of probe, which probes_option() then gives. */
#define CASES_FOR_BOTH_PROBES(name)                                                                            \
	{ #name " (jump)", name, test_setup, test_teardown, (void *)"--probes=jump" },                         \
		{ #name " (break)", name, test_setup, test_teardown, (void *)"--probes=break" }
const char *probes_option(void);
/** Runs those whose names match the pattern in $ONLY, or all. */
int run_cases(const char *group, const struct CMUnitTest *cases, size_t count);
#define RUN_CASES(cases) run_cases(__FILE__, cases, G_N_ELEMENTS(cases))

[[gnu::format(printf, 1, 2)]] const char *text_of(const char *format, ...);
const char *file_text(const char *path);
void file_write(const char *path, const char *text);
const char *memspy_path(void);
/** @name is relative to tests/. */
const char *source_path(const char *name);
/** Runs @command, in which {src} and {out} stand for the files, unless its result is there already. */
const char *build(const char *source, const char *command);
/** A whole number from the environment. */
int setting(const char *name, int otherwise);
/** Skips the test, saying why, unless the shell command succeeds. */
void require(const char *command, const char *what);

#define assert_contains(text, part) assert_contains_at(text, part, true, __FILE__, __LINE__)
#define assert_lacks(text, part) assert_contains_at(text, part, false, __FILE__, __LINE__)
void assert_contains_at(const char *text, const char *part, bool wanted, const char *file, int line);
size_t count_lines(const char *text);

/** Looks again and again until @condition holds, for what no pipe can announce. */
#define await(condition)                                                                                       \
	for (int64_t until_ = deadline(); !(condition); g_usleep(1000))                                        \
		if (g_get_monotonic_time() > until_)                                                           \
	fail_msg("still not true: %s", #condition)
int64_t deadline(void);

/* Processes */

struct process {
	pid_t pid;
	int status; /* as a shell gives it; -1 while it runs */
	int input;
	int outputs[2];
	GString *out, *err;
	size_t out_seen, err_seen;
};

/** In a process group of its own, with pipes for its standard streams. */
struct process *process_start(const char *const *argv);
#define START(...) process_start((const char *const[]){ __VA_ARGS__, NULL })
/** `sh -c`, with $MEMSPY set. */
#define SHELL(...) START("sh", "-c", text_of(__VA_ARGS__))
/** Waits for the next line of standard output that has @text, and returns what follows that on the line. */
const char *process_expect(struct process *process, const char *text);
/** The same for standard error. False if the process closes that first. */
bool process_await_error(struct process *process, const char *text);
void process_send(struct process *process, const char *line);
/** Closes its input and waits for its end. */
int process_finish(struct process *process);
/** Fails, showing its output, unless it ends with @status. Returns @process. */
#define FINISH(process, status) process_finish_with(process, status, __FILE__, __LINE__)
struct process *process_finish_with(struct process *process, int status, const char *file, int line);
/** The first letter of its state, as /proc has it. */
char process_state(pid_t pid);
const char *process_status_field(pid_t pid, const char *field);
/** 0 if it is not traced. */
pid_t process_tracer(pid_t pid);
/** Has teardown kill a process that has left its parent's group. */
void kill_afterwards(pid_t pid);

/* fixtures/puppet.c */

#define PUPPET_BUILD "cc -O2 -g -pthread {src} -o {out}"
const char *puppet_path(void);
const char *jemalloc_puppet_path(void);
/** Returns once it is ready for commands. */
struct process *puppet_start(const char *path);
/** Returns the command's answer. */
[[gnu::format(printf, 2, 3)]] const char *puppet_do(struct process *puppet, const char *format, ...);
long puppet_ask(struct process *puppet, const char *command);
/** Fails unless its code and its mappings are as before, it still allocates, and it exits with 0. */
void puppet_assert_unharmed(struct process *puppet);

/** For fixtures/bare.c. */
#define BARE_BUILD "cc -O1 -nostdlib -static -fno-stack-protector {src} -o {out}"

/* redis-server, on a socket in the test's folder */

struct process *redis_start(void);
/** @command is as a shell would have it. Returns the answer. */
const char *redis_do(const char *command);

/* memspy */

#define RECORDING "out.memspy"
#define MEMSPY(...) START(memspy_path(), __VA_ARGS__)
/** Records to RECORDING. */
#define MEMSPY_RUN(...) MEMSPY("run", "--batch", "-o", RECORDING, probes_option(), __VA_ARGS__)
/** `memspy run` on the puppet, once that is ready. */
#define RUN_PUPPET(...) puppet_ready(MEMSPY_RUN(__VA_ARGS__))
struct process *puppet_ready(struct process *process);
/** Records to RECORDING, and returns once the probes are live. @option may be NULL. */
struct process *memspy_attach(pid_t pid, const char *option);
/** Detaches as Ctrl-C would. */
void memspy_detach(struct process *spy);
#define AS_NOBODY "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
/** Copies memspy and @program to where that user can run them, or skips the test. */
void open_up_for_nobody(const char *program);
/** A library to preload into memspy: see fixtures/saboteur.c. */
const char *saboteur_path(void);
/** Its variables come first, and then the command. */
#define START_SABOTAGED(...) START("env", text_of("LD_PRELOAD=%s", saboteur_path()), __VA_ARGS__)
void require_plain_build(void);
/** Fails unless @process ends with @status and one line from memspy that has @cause. */
#define assert_refusal(process, status, cause) assert_refusal_at(process, status, cause, __FILE__, __LINE__)
void assert_refusal_at(struct process *process, int status, const char *cause, const char *file, int line);
int count_snapshots(void);
/** Has memspy append a snapshot, and waits until there are @count. */
void memspy_snapshot(const struct process *spy, int count);

/* Reports */

json_t *json_of(const char *text);
/** For the teardown. */
void reports_release(void);
json_t *report_with(const char *const *arguments);
/** The JSON report of a recording, which comes last. */
#define REPORT(...) report_with((const char *const[]){ __VA_ARGS__, NULL })
/** @path is such as "totals.calls" or "sites.0.bytes". NULL if there is no such value. */
json_t *value_at(const json_t *json, const char *path);
int64_t number_at(const json_t *json, const char *path);
const char *string_at(const json_t *json, const char *path);
json_t *frame_of(const json_t *report, const json_t *site, size_t depth);
/** Its functions without their parameters, innermost first, each between blanks. */
const char *stack_of(const json_t *report, const json_t *site);
/** The sites whose allocator call is in @function. */
json_t *sites_in(const json_t *report, const char *function);
json_t *only_site_in(const json_t *report, const char *function);
int64_t total_in(const json_t *report, const char *function, const char *counter);
/** The JSON of `memspy snapshot`. */
#define SNAPSHOT(pid) json_of(FINISH(MEMSPY("snapshot", "--format=json", pid), 0)->out->str)
/** The text of the finding of @kind, or NULL. */
const char *finding_in(const json_t *report, const char *kind);
int64_t ledger_sum(const json_t *report);
/** Fails unless the rows add up to the kernel's RSS, with under 1% unexplained. */
void assert_ledger_adds_up(const json_t *report);
/** Holds @report against the EXPECT, STACK and ALIKE lines of a program written with corpus.h. */
void judge(const json_t *report, const char *output);
