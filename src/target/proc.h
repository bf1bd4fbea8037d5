/* What /proc says about a process or a thread. None of it needs ptrace. */
#pragma once

#include "arch/address.h"
#include "target/error.h"

#include <sys/types.h>
#include <unistd.h>

/** A descriptor that closes with its scope: `g_auto(descriptor) fd = open(...)`. */
typedef int descriptor;
G_DEFINE_AUTO_CLEANUP_FREE_FUNC(descriptor, close, -1)

enum { THREAD_NAME_BYTES = 16 };

int proc_open(pid_t tid, const char *name, int flags);
/** Our own descriptor for the open file @fd of process @pid, or -1. */
int proc_copy_descriptor(pid_t pid, int fd);
/** The whole of /proc/@tid/@name, or NULL. @size_bytes may be NULL. */
char *proc_read(pid_t tid, const char *name, size_t *size_bytes);
/** The text after "@field:" and its blanks in the text of a status file, or "". */
const char *proc_field(const char *status, const char *field);
/** One decimal field of a thread's status, or -1. */
long proc_status_number(pid_t tid, const char *field);
/** A set of signals in the text of a status file. */
uint64_t proc_signals(const char *status, const char *field);
/** Whether the calling thread traces @tid. */
bool proc_is_our_tracee(pid_t tid);
/** A thread's id as it sees it itself, in the innermost PID namespace; -1 if it is gone. */
pid_t proc_inner_id(pid_t tid);
/** Leaves @name as it is if the thread is gone. */
void proc_thread_name(pid_t tid, char name[THREAD_NAME_BYTES]);
/** The ids of a process's threads, as `pid_t`s. Empty if it is gone. */
GArray *proc_threads(pid_t pid);
/** Whether the thread has ended, reaped or not. */
bool proc_has_ended(pid_t tid);
/** A thread of @pid that still has its memory; @pid itself if there is none. */
pid_t proc_living_thread(pid_t pid);
/** Where a thread that is blocked in the kernel will go on. False if it is running, or gone. */
bool proc_blocked_at(pid_t tid, long *syscall_number, remote_addr *sp, remote_addr *pc);
char **proc_command(pid_t tid);
/** Whether its program was started as the interpreter of a script, or is one that runs others. */
bool proc_is_launcher(pid_t tid);
/** A value from the auxiliary vector, or 0. */
uint64_t proc_auxiliary(pid_t tid, uint64_t type);
/** Opens @path as the process with the root directory @root_fd would find it. Only a regular file is opened. */
int proc_open_in_root(int root_fd, const char *path);

struct mapping {
	struct remote_range range;
	uint64_t offset;
	uint64_t inode;
	dev_t device;
	bool readable, writable, executable, shared;
	const char *path; /* "" for anonymous memory; without " (deleted)" */
	bool deleted;
};

bool mapping_is_device(const struct mapping *row);
/** The regular file that thread @tid has mapped as @row, or -1. It takes CAP_SYS_ADMIN or
 * CAP_CHECKPOINT_RESTORE. */
int proc_open_mapped(pid_t tid, const struct mapping *row);

struct maps {
	struct mapping *rows; /* by address */
	size_t count;
	char *text;
};

/** Takes @text, which is in the form of /proc/PID/maps. Lines that are not are left out. */
struct maps *maps_parse(char *text);
const struct mapping *maps_find(const struct maps *maps, remote_addr address);
void maps_free(struct maps *maps);
typedef struct maps maps;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(maps, maps_free)

/** The minor page faults of a process, or of the children that it has waited for. */
uint64_t proc_faults(pid_t pid, bool of_children);
/** The stack pointer with which its program began. */
remote_addr proc_first_sp(pid_t tid);
