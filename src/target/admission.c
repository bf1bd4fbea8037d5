/* Whether a process is one for memspy, and if it is not, why. */
#include "target/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

enum { RACE_NAP_US = 1000 };

bool explain_refusal(pid_t pid, pid_t tid, bool tracing, GError **error)
{
	int cause = errno;
	long tracer = proc_status_number(tid, "TracerPid");
	if (tracing && tracer > 0) {
		char name[THREAD_NAME_BYTES] = "?";
		proc_thread_name((pid_t)tracer, name);
		return fail(error, ERROR_FAILED, "process %d is already traced by %s (%ld); detach that first",
			    pid, name, tracer);
	}
	long owner = proc_status_number(tid, "Uid");
	if (geteuid() != 0 && owner >= 0 && (uid_t)owner != getuid())
		return fail(error, ERROR_FAILED,
			    "process %d belongs to another user (uid %ld); run memspy as that user or as root",
			    pid, owner);
	g_autofree char *path = g_strdup_printf("/proc/%d/mem", tid);
	struct stat status;
	if (stat(path, &status) == 0 && status.st_uid != geteuid() && geteuid() != 0)
		return fail(error, ERROR_FAILED,
			    "process %d is not dumpable (it changed its credentials, or said so); run memspy "
			    "as root",
			    pid);
	g_autofree char *scope = NULL;
	if (g_file_get_contents("/proc/sys/kernel/yama/ptrace_scope", &scope, NULL, NULL) && scope[0] != '0' &&
	    (geteuid() != 0 || scope[0] == '3'))
		return fail(error, ERROR_FAILED,
			    "Yama forbids attaching to process %d (kernel.yama.ptrace_scope is %c)%s", pid,
			    scope[0], scope[0] == '3' ? "" : "; run memspy as root");
	return fail(error, ERROR_FAILED,
		    "cannot attach to process %d: %s (CAP_SYS_PTRACE is missing, or a security policy forbids "
		    "ptrace)",
		    pid, g_strerror(cause));
}

bool check_program(pid_t pid, pid_t tid, GError **error)
{
	g_auto(descriptor) fd = proc_open(tid, "exe", O_RDONLY);
	if (fd < 0 && errno == ENOENT)
		return fail(error, ERROR_TARGET_CHANGED,
			    "process %d runs no program: it is a kernel thread, or is ending", pid);
	// A program may be executable and not readable; ptrace then has the last word.
	Elf64_Ehdr header;
	if (fd < 0 || read(fd, &header, sizeof header) != sizeof header)
		return true;
	if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != ARCH_ELF_MACHINE)
		return fail(error, ERROR_FAILED,
			    "process %d is a %s program; memspy reads only 64-bit " ARCH_NAME " ones", pid,
			    header.e_ident[EI_CLASS] == ELFCLASS64 ? "foreign" : "32-bit");
	return true;
}

bool target_check(pid_t pid, GError **error)
{
	long process = proc_status_number(pid, "Tgid");
	if (process < 0)
		return fail(error, ERROR_FAILED, "there is no process %d", pid);
	if (process != pid)
		return fail(error, ERROR_FAILED, "%d is a thread of process %ld; name the process", pid,
			    process);
	if (pid == getpid())
		return fail(error, ERROR_FAILED, "process %d is memspy itself", pid);
	// During an exec, threads end and change ids faster than /proc can be read.
	for (int try = 1;; try++) {
		pid_t tid = proc_living_thread(pid);
		bool alive = !proc_has_ended(tid), last = try == RACE_TRIES;
		if (alive && check_program(pid, tid, last ? error : NULL))
			return true;
		if (last)
			return !alive &&
			       fail(error, ERROR_FAILED,
				    "process %d has ended, and only waits for its parent to reap it", pid);
		g_usleep(RACE_NAP_US);
	}
}

bool target_lost_privileges(const struct target *target)
{
	g_autofree char *program = g_strdup_printf("/proc/%d/exe", target->living_tid);
	g_autofree char *status = proc_read(target->living_tid, "status", NULL);
	struct stat file;
	if (stat(program, &file) != 0 || *proc_field(status, "NoNewPrivs") == '1')
		return false;
	// The second id on each line is the effective one.
	const char *uid = strchr(proc_field(status, "Uid"), '\t'),
		   *gid = strchr(proc_field(status, "Gid"), '\t');
	return uid && gid &&
	       (((file.st_mode & S_ISUID) && file.st_uid != strtoul(uid, NULL, 10)) ||
		((file.st_mode & S_ISGID) && file.st_gid != strtoul(gid, NULL, 10)) ||
		(getxattr(program, "security.capability", NULL, 0) > 0 &&
		 strtoull(proc_field(status, "CapPrm"), NULL, 16) == 0));
}
