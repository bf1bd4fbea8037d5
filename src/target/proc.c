#include "target/proc.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

int proc_open(pid_t tid, const char *name, int flags)
{
	g_autofree char *path = g_strdup_printf("/proc/%d/%s", tid, name);
	return open(path, flags | O_CLOEXEC);
}

int proc_copy_descriptor(pid_t pid, int fd)
{
	g_auto(descriptor) process = pidfd_open(pid, 0);
	return pidfd_getfd(process, fd, 0);
}

char *proc_read(pid_t tid, const char *name, size_t *size_bytes)
{
	g_autofree char *path = g_strdup_printf("/proc/%d/%s", tid, name);
	char *text = NULL;
	g_file_get_contents(path, &text, size_bytes, NULL);
	return text;
}

const char *proc_field(const char *status, const char *field)
{
	g_autofree char *label = g_strconcat("\n", field, ":", NULL);
	const char *found = status ? strstr(status, label) : NULL;
	if (!found)
		return "";
	found += strlen(label);
	return found + strspn(found, " \t");
}

long proc_status_number(pid_t tid, const char *field)
{
	g_autofree char *status = proc_read(tid, "status", NULL);
	const char *value = proc_field(status, field);
	return *value ? strtol(value, NULL, 10) : -1;
}

uint64_t proc_signals(const char *status, const char *field)
{
	return g_ascii_strtoull(proc_field(status, field), NULL, 16);
}

bool proc_is_our_tracee(pid_t tid)
{
	return proc_status_number(tid, "TracerPid") == gettid();
}

pid_t proc_inner_id(pid_t tid)
{
	g_autofree char *status = proc_read(tid, "status", NULL);
	pid_t id = -1;
	char *end = NULL;
	for (const char *at = proc_field(status, "NSpid"); g_ascii_isdigit(*at); at = end + (*end == '\t'))
		id = (pid_t)strtol(at, &end, 10);
	return id;
}

void proc_thread_name(pid_t tid, char name[THREAD_NAME_BYTES])
{
	size_t size_bytes = 0;
	g_autofree char *text = proc_read(tid, "comm", &size_bytes);
	if (text && size_bytes)
		g_strlcpy(name, text, MIN(size_bytes, THREAD_NAME_BYTES));
}

GArray *proc_threads(pid_t pid)
{
	GArray *tids = g_array_new(FALSE, FALSE, sizeof(pid_t));
	g_autofree char *path = g_strdup_printf("/proc/%d/task", pid);
	g_autoptr(GDir) dir = g_dir_open(path, 0, NULL);
	for (const char *name; dir && (name = g_dir_read_name(dir));) {
		pid_t tid = (pid_t)strtol(name, NULL, 10);
		g_array_append_val(tids, tid);
	}
	return tids;
}

bool proc_has_ended(pid_t tid)
{
	g_autofree char *status = proc_read(tid, "status", NULL);
	char state = *proc_field(status, "State");
	return !state || state == 'Z' || state == 'X';
}

pid_t proc_living_thread(pid_t pid)
{
	if (!proc_has_ended(pid))
		return pid;
	g_autoptr(GArray) tids = proc_threads(pid);
	for (guint i = 0; i < tids->len; i++)
		if (!proc_has_ended(g_array_index(tids, pid_t, i)))
			return g_array_index(tids, pid_t, i);
	return pid;
}

bool proc_blocked_at(pid_t tid, long *syscall_number, remote_addr *sp, remote_addr *pc)
{
	g_autofree char *text = proc_read(tid, "syscall", NULL);
	g_auto(GStrv) words = g_strsplit(text ? text : "", " ", -1);
	guint count = g_strv_length(words);
	if (count < 3)
		return false;
	*syscall_number = strtol(words[0], NULL, 10);
	*sp = g_ascii_strtoull(words[count - 2], NULL, 16);
	*pc = g_ascii_strtoull(words[count - 1], NULL, 16);
	return true;
}

char **proc_command(pid_t tid)
{
	size_t size_bytes = 0;
	g_autofree char *text = proc_read(tid, "cmdline", &size_bytes);
	// A program that sets its title pads it with NULs.
	while (size_bytes && !text[size_bytes - 1])
		size_bytes--;
	g_autoptr(GStrvBuilder) words = g_strv_builder_new();
	for (size_t at = 0; at < size_bytes; at += strlen(text + at) + 1)
		g_strv_builder_add(words, text + at);
	return g_strv_builder_end(words);
}

bool proc_is_launcher(pid_t tid)
{
	static const char *const launchers[] = { "sh",    "bash",  "dash",   "zsh",    "env",     "timeout",
						 "nice",  "nohup", "setsid", "stdbuf", "taskset", "time",
						 "xargs", "make",  "ctest",  NULL };
	// The kernel names the process after the script, and gives the interpreter its path.
	char name[THREAD_NAME_BYTES] = "";
	proc_thread_name(tid, name);
	g_auto(GStrv) words = proc_command(tid);
	g_autofree char *program = g_path_get_basename(words[0] ? words[0] : "");
	return !g_str_has_prefix(program, name) || g_strv_contains(launchers, name);
}

uint64_t proc_auxiliary(pid_t tid, uint64_t type)
{
	size_t size_bytes = 0;
	g_autofree Elf64_auxv_t *vector = (void *)proc_read(tid, "auxv", &size_bytes);
	for (size_t i = 0; i < size_bytes / sizeof *vector; i++)
		if (vector[i].a_type == type)
			return vector[i].a_un.a_val;
	return 0;
}

int proc_open_in_root(int root_fd, const char *path)
{
	// O_PATH, because to open a FIFO or a device that the target has put there could hang or do worse.
	struct open_how how = { .flags = O_PATH | O_CLOEXEC,
				.resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS };
	g_auto(descriptor) handle = (int)syscall(SYS_openat2, root_fd, path, &how, sizeof how);
	struct stat status;
	if (handle < 0 || fstat(handle, &status) != 0 || !S_ISREG(status.st_mode))
		return -1;
	g_autofree char *link = g_strdup_printf("/proc/self/fd/%d", handle);
	return open(link, O_RDONLY | O_CLOEXEC);
}

static bool parse_number(char **at, int base, char separator, uint64_t *value)
{
	char *start = *at;
	*value = strtoull(start, at, base);
	if (*at == start || (**at != separator && **at))
		return false;
	*at += **at != '\0';
	return true;
}

static bool parse_mapping(char *at, struct mapping *row)
{
	uint64_t major = 0, minor = 0;
	if (!parse_number(&at, 16, '-', &row->range.start) || !parse_number(&at, 16, ' ', &row->range.end) ||
	    strnlen(at, 5) < 5)
		return false;
	row->readable = at[0] == 'r';
	row->writable = at[1] == 'w';
	row->executable = at[2] == 'x';
	row->shared = at[3] == 's';
	at += 5;
	if (!parse_number(&at, 16, ' ', &row->offset) || !parse_number(&at, 16, ':', &major) ||
	    !parse_number(&at, 16, ' ', &minor) || !parse_number(&at, 10, ' ', &row->inode))
		return false;
	row->device = makedev((unsigned)major, (unsigned)minor);
	at += strspn(at, " ");
	static const char deleted[] = " (deleted)";
	row->deleted = g_str_has_suffix(at, deleted);
	if (row->deleted)
		at[strlen(at) - strlen(deleted)] = '\0';
	row->path = at;
	return row->range.start < row->range.end;
}

struct maps *maps_parse(char *text)
{
	GArray *rows = g_array_new(FALSE, FALSE, sizeof(struct mapping));
	char *rest = text;
	remote_addr reached = 0;
	for (char *line; (line = strsep(&rest, "\n"));) {
		struct mapping row = {};
		if (!parse_mapping(line, &row) || row.range.end <= reached)
			continue;
		// The kernel can list a range again if mappings merge between two reads.
		if (row.range.start < reached) {
			row.offset += reached - row.range.start;
			row.range.start = reached;
		}
		reached = row.range.end;
		g_array_append_val(rows, row);
	}
	struct maps *result = g_new(struct maps, 1);
	result->count = rows->len;
	result->rows = (void *)g_array_free(rows, FALSE);
	result->text = text;
	return result;
}

static int compare_address(const void *key, const void *element)
{
	remote_addr address = *(const remote_addr *)key;
	const struct mapping *row = element;
	return address < row->range.start ? -1 : address >= row->range.end;
}

const struct mapping *maps_find(const struct maps *list, remote_addr address)
{
	return list->count ? bsearch(&address, list->rows, list->count, sizeof *list->rows, compare_address)
			   : NULL;
}

void maps_free(struct maps *list)
{
	if (!list)
		return;
	g_free(list->rows);
	g_free(list->text);
	g_free(list);
}

static uint64_t stat_number(pid_t pid, int fields_after_name)
{
	g_autofree char *text = proc_read(pid, "stat", NULL);
	const char *at = text ? strrchr(text, ')') : NULL;
	for (int field = 0; at && field < fields_after_name; field++)
		at = strchr(at + 1, ' ');
	return at ? strtoull(at, NULL, 10) : 0;
}

uint64_t proc_faults(pid_t pid, bool of_children)
{
	enum { FAULTS_AFTER_NAME = 8 };
	return stat_number(pid, FAULTS_AFTER_NAME + of_children);
}

remote_addr proc_first_sp(pid_t tid)
{
	enum { START_STACK_AFTER_NAME = 26 };
	return stat_number(tid, START_STACK_AFTER_NAME);
}

bool mapping_is_device(const struct mapping *row)
{
	return g_str_has_prefix(row->path, "/dev/") && !g_str_has_prefix(row->path, "/dev/zero") &&
	       !g_str_has_prefix(row->path, "/dev/shm/");
}

int proc_open_mapped(pid_t tid, const struct mapping *row)
{
	// A mapped device must not be opened, so look first.
	g_autofree char *link =
		g_strdup_printf("/proc/%d/map_files/%lx-%lx", tid, row->range.start, row->range.end);
	struct stat status;
	return stat(link, &status) == 0 && S_ISREG(status.st_mode) ? open(link, O_RDONLY | O_CLOEXEC) : -1;
}
