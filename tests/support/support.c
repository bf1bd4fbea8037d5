#include "support/support.h"

#include <errno.h>
#include <fcntl.h>
#include <glib/gstdio.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { LIMIT_SECONDS = 120 };

static GPtrArray *strings, *processes;
static GArray *strays;
static char *folder;
static const char *probes;

const char *text_of(const char *format, ...)
{
	va_list args;
	va_start(args, format);
	char *text = g_strdup_vprintf(format, args);
	va_end(args);
	g_ptr_array_add(strings, text);
	return text;
}

static void close_pipe(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static void process_free(void *data)
{
	struct process *process = data;
	kill(-process->pid, SIGKILL);
	close_pipe(&process->input);
	close_pipe(&process->outputs[0]);
	close_pipe(&process->outputs[1]);
	if (process->status < 0)
		waitpid(process->pid, NULL, 0);
	g_string_free(process->out, TRUE);
	g_string_free(process->err, TRUE);
	g_free(process);
}

int test_setup(void **state)
{
	probes = *state && g_str_has_prefix(*state, "--probes") ? *state : "--probes=jump";
	strings = g_ptr_array_new_with_free_func(g_free);
	processes = g_ptr_array_new_with_free_func(process_free);
	strays = g_array_new(FALSE, FALSE, sizeof(pid_t));
	folder = g_dir_make_tmp("memspy-test-XXXXXX", NULL);
	return !folder || chdir(folder) != 0;
}

int test_teardown(void **state [[maybe_unused]])
{
	for (guint i = 0; i < strays->len; i++)
		kill(g_array_index(strays, pid_t, i), SIGKILL);
	// A tracer must go before its target can be reaped, and it was started later.
	while (processes->len)
		g_ptr_array_remove_index(processes, processes->len - 1);
	const char *remove[] = { "rm", "-rf", folder, NULL };
	bool removed = chdir("/") == 0 && g_spawn_sync(NULL, (char **)remove, NULL, G_SPAWN_SEARCH_PATH, NULL,
						       NULL, NULL, NULL, NULL, NULL);
	reports_release();
	g_array_unref(strays);
	g_ptr_array_unref(processes);
	g_ptr_array_unref(strings);
	g_free(folder);
	return !removed;
}

int run_cases(const char *group, const struct CMUnitTest *cases, size_t count)
{
	signal(SIGPIPE, SIG_IGN);
	unsetenv("DEBUGINFOD_URLS");
	if (getenv("ONLY"))
		cmocka_set_test_filter(getenv("ONLY"));
	return _cmocka_run_group_tests(group, cases, count, NULL, NULL) != 0;
}

const char *probes_option(void)
{
	return probes;
}

const char *file_text(const char *path)
{
	char *text = NULL;
	if (!g_file_get_contents(path, &text, NULL, NULL))
		return "";
	g_ptr_array_add(strings, text);
	return text;
}

void file_write(const char *path, const char *text)
{
	assert_true(g_file_set_contents(path, text, -1, NULL));
}

static const char *from_make(const char *name)
{
	const char *value = getenv(name);
	if (!value)
		g_error("$%s is not set; `make test` does that", name);
	return value;
}

const char *memspy_path(void)
{
	return from_make("MEMSPY");
}

const char *source_path(const char *name)
{
	return text_of("%s/%s", from_make("TEST_SOURCES"), name);
}

int setting(const char *name, int otherwise)
{
	const char *value = getenv(name);
	return value ? (int)strtol(value, NULL, 10) : otherwise;
}

const char *build(const char *source, const char *command)
{
	const char *path = source_path(source);
	const char *headers = text_of("%s%s%s", file_text(source_path("corpus/corpus.h")),
				      file_text(source_path("corpus/wipe.h")),
				      file_text(source_path("corpus/clone_child.h")));
	g_autofree char *digest = g_compute_checksum_for_string(
		G_CHECKSUM_SHA1, text_of("%s%s%s", command, file_text(path), headers), -1);
	g_autofree char *name = g_path_get_basename(source);
	name[strcspn(name, ".")] = '\0';
	const char *place = text_of("%s/%.12s", from_make("TEST_PROGRAMS"), digest);
	const char *out = text_of("%s/%s", place, name);
	g_autoptr(GString) line = g_string_new(command);
	g_string_replace(line, "{src}", text_of("'%s'", path), 0);
	g_string_replace(line, "{out}", text_of("'%s'", out), 0);
	file_write("build.sh",
		   text_of("set -e\ncd '%s'\n[ ! -e done ] || exit 0\nexport CPATH='%s'\n%s\ntouch done\n",
			   place, source_path("corpus"), line->str));
	g_mkdir_with_parents(place, 0755);
	// Another group of tests may be after the same program.
	FINISH(START("flock", place, "sh", "build.sh"), 0);
	g_unlink("build.sh");
	return out;
}

void require(const char *command, const char *what)
{
	if (process_finish(SHELL("%s", command)) == 0)
		return;
	print_message("skipped: this needs %s\n", what);
	skip();
}

void assert_contains_at(const char *text, const char *part, bool wanted, const char *file, int line)
{
	if (text && (strstr(text, part) != NULL) == wanted)
		return;
	print_error("'%s' should %sbe in:\n%.3000s\n", part, wanted ? "" : "not ", text ? text : "(null)");
	_fail(file, line);
}

size_t count_lines(const char *text)
{
	size_t count = 0;
	for (; *text; text++)
		count += *text == '\n';
	return count;
}

int64_t deadline(void)
{
	return g_get_monotonic_time() + (int64_t)setting("DEADLINE", LIMIT_SECONDS) * G_USEC_PER_SEC;
}

static void prepare_child(void *data [[maybe_unused]])
{
	setpgid(0, 0);
	// Under Yama, a sibling may trace only those that say so. The setting survives exec.
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	for (int signal_number = 1; signal_number < SIGSYS; signal_number++)
		signal(signal_number, SIG_DFL);
}

struct process *process_start(const char *const *argv)
{
	struct process *process = g_new0(struct process, 1);
	g_autoptr(GError) error = NULL;
	if (!g_spawn_async_with_pipes(
		    NULL, (char **)argv, NULL, G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD, prepare_child,
		    NULL, &process->pid, &process->input, &process->outputs[0], &process->outputs[1], &error))
		g_error("%s", error->message);
	process->status = -1;
	process->out = g_string_new(NULL);
	process->err = g_string_new(NULL);
	g_ptr_array_add(processes, process);
	return process;
}

static bool read_some(struct process *process, int timeout_ms)
{
	struct pollfd polls[] = { { process->outputs[0], POLLIN, 0 }, { process->outputs[1], POLLIN, 0 } };
	if (poll(polls, 2, timeout_ms) <= 0)
		return false;
	for (size_t i = 0; i < 2; i++) {
		char bytes[1 << 16];
		ssize_t got = polls[i].revents ? read(polls[i].fd, bytes, sizeof bytes) : -1;
		if (got > 0)
			g_string_append_len(i ? process->err : process->out, bytes, got);
		else if (got == 0)
			close_pipe(&process->outputs[i]);
	}
	return true;
}

static void show(const struct process *process)
{
	enum { SHOWN_BYTES = 900 };
	print_error("its output ends: %s\n",
		    process->out->str + (process->out->len - MIN(process->out->len, SHOWN_BYTES)));
	print_error("its errors start: %.*s\n", SHOWN_BYTES, process->err->str);
	print_error("its errors end: %s\n",
		    process->err->str + (process->err->len - MIN(process->err->len, SHOWN_BYTES)));
}

static const char *await_line(struct process *process, size_t stream, const char *text)
{
	const GString *so_far = stream ? process->err : process->out;
	size_t *seen = stream ? &process->err_seen : &process->out_seen;
	for (int64_t until = deadline(); g_get_monotonic_time() < until; read_some(process, 100)) {
		const char *found = strstr(so_far->str + *seen, text);
		const char *end = found ? strchr(found, '\n') : NULL;
		if (end) {
			*seen = (size_t)(end + 1 - so_far->str);
			return text_of("%.*s", (int)(end - found - (ptrdiff_t)strlen(text)),
				       found + strlen(text));
		}
		if (process->outputs[stream] < 0)
			return NULL;
	}
	show(process);
	fail_msg("process %d has not said '%s' in time", process->pid, text);
	return NULL;
}

const char *process_expect(struct process *process, const char *text)
{
	const char *rest = await_line(process, 0, text);
	if (!rest) {
		int status = process_finish(process);
		show(process);
		fail_msg("process %d ended with %d before it said '%s'", process->pid, status, text);
	}
	return rest;
}

bool process_await_error(struct process *process, const char *text)
{
	return await_line(process, 1, text);
}

void process_send(struct process *process, const char *line)
{
	const char *whole = text_of("%s\n", line);
	assert_int_equal(write(process->input, whole, strlen(whole)), strlen(whole));
}

int process_finish(struct process *process)
{
	close_pipe(&process->input);
	for (int64_t until = deadline(); process->status < 0; read_some(process, 1)) {
		int status = 0;
		if (waitpid(process->pid, &status, WNOHANG) == process->pid) {
			process->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
		} else if (g_get_monotonic_time() > until) {
			show(process);
			fail_msg("process %d has not ended in time", process->pid);
		}
	}
	while (read_some(process, 0))
		continue;
	close_pipe(&process->outputs[0]);
	close_pipe(&process->outputs[1]);
	return process->status;
}

struct process *process_finish_with(struct process *process, int status, const char *file, int line)
{
	if (process_finish(process) != status) {
		show(process);
		print_error("process %d ended with %d, not %d\n", process->pid, process->status, status);
		_fail(file, line);
	}
	return process;
}

const char *process_status_field(pid_t pid, const char *field)
{
	const char *label = text_of("\n%s:\t", field);
	const char *found = strstr(file_text(text_of("/proc/%d/status", pid)), label);
	found = found ? found + strlen(label) : "";
	return text_of("%.*s", (int)strcspn(found, "\n"), found);
}

char process_state(pid_t pid)
{
	return process_status_field(pid, "State")[0];
}

void kill_afterwards(pid_t pid)
{
	assert_true(pid > 1);
	g_array_append_val(strays, pid);
}

pid_t process_tracer(pid_t pid)
{
	return (pid_t)strtol(process_status_field(pid, "TracerPid"), NULL, 10);
}
