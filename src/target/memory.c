#include "target/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/uio.h>

enum { PAGEMAP_BATCH = 1024, PAGEMAP_PRESENT_BIT = 63 };

void target_close_memory(struct target *target)
{
	int *fds[] = { &target->memory_fd, &target->pagemap_fd };
	for (size_t i = 0; i < G_N_ELEMENTS(fds); i++) {
		if (*fds[i] >= 0)
			close(*fds[i]);
		*fds[i] = -1;
	}
}

bool target_open_memory(struct target *target, GError **error)
{
	target_close_memory(target);
	target->other_pid_namespace =
		proc_inner_id(target->living_tid) != target->living_tid || proc_inner_id(getpid()) != getpid();
	// These stay with the address space: after an exec they reach nothing, rather than the new program.
	target->pagemap_fd = proc_open(target->living_tid, "pagemap", O_RDONLY);
	target->memory_fd = proc_open(target->living_tid, "mem", O_RDWR);
	return target->memory_fd >= 0 ||
	       fail_with_errno(error, "cannot open the memory of process %d", target->pid);
}

size_t target_read_some(const struct target *target, remote_addr address, void *buffer, size_t size_bytes)
{
	const struct iovec local = { buffer, size_bytes };
	const struct iovec remote = { GSIZE_TO_POINTER(address), size_bytes };
	ssize_t got = process_vm_readv(target->living_tid, &local, 1, &remote, 1, 0);
	return got > 0 ? (size_t)got : 0;
}

static bool fail_on_memory(const struct target *target, const char *doing, remote_addr address, ssize_t done,
			   GError **error)
{
	if (done == 0 || (done < 0 && errno == ESRCH))
		return fail(error, ERROR_TARGET_CHANGED, "the memory of process %d is gone", target->pid);
	if (done > 0)
		errno = EFAULT;
	return fail_with_errno(error, "cannot %s process %d at %#lx", doing, target->pid, address);
}

bool target_read(const struct target *target, remote_addr address, void *buffer, size_t size_bytes,
		 GError **error)
{
	ssize_t done = pread(target->memory_fd, buffer, size_bytes, (off_t)address);
	return done == (ssize_t)size_bytes || fail_on_memory(target, "read", address, done, error);
}

bool target_write(const struct target *target, remote_addr address, const void *bytes, size_t size_bytes,
		  GError **error)
{
	ssize_t done = pwrite(target->memory_fd, bytes, size_bytes, (off_t)address);
	return done == (ssize_t)size_bytes || fail_on_memory(target, "write to", address, done, error);
}

bool target_can_read(const struct target *target, struct remote_range range)
{
	uint8_t bytes[IOV_MAX];
	struct iovec pages[IOV_MAX];
	for (remote_addr at = align_down(range.start, ARCH_PAGE_BYTES); at < range.end;) {
		size_t count = 0;
		for (; count < IOV_MAX && at < range.end; at += ARCH_PAGE_BYTES)
			pages[count++] = (struct iovec){ GSIZE_TO_POINTER(at), 1 };
		const struct iovec local = { bytes, count };
		if (process_vm_readv(target->living_tid, &local, 1, pages, count, 0) != (ssize_t)count)
			return false;
	}
	return true;
}

uint64_t target_resident_bytes(const struct target *target)
{
	g_autofree char *text = proc_read(target->living_tid, "statm", NULL);
	const char *second = text ? strchr(text, ' ') : NULL;
	return second ? strtoull(second, NULL, 10) * ARCH_PAGE_BYTES : 0;
}

uint64_t target_resident_bytes_in(const struct target *target, struct remote_range range)
{
	uint64_t entries[PAGEMAP_BATCH];
	uint64_t present = 0;
	uint64_t end = range.end / ARCH_PAGE_BYTES;
	for (uint64_t page = range.start / ARCH_PAGE_BYTES; page < end; page += PAGEMAP_BATCH) {
		ssize_t got =
			pread(target->pagemap_fd, entries, MIN(end - page, PAGEMAP_BATCH) * sizeof *entries,
			      (off_t)(page * sizeof *entries));
		for (ssize_t i = 0; i < got / (ssize_t)sizeof *entries; i++)
			present += entries[i] >> PAGEMAP_PRESENT_BIT;
	}
	return present * ARCH_PAGE_BYTES;
}
