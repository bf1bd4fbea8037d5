#include "target/pages.h"
#include "target/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/uio.h>

void target_close_memory(struct target *target)
{
	int *fds[] = { &target->memory_fd, &target->pagemap_fd, &target->maps_fd };
	for (size_t i = 0; i < G_N_ELEMENTS(fds); i++) {
		if (*fds[i] >= 0)
			close(*fds[i]);
		*fds[i] = -1;
	}
}

bool target_open_memory(struct target *target, GError **error)
{
	target_close_memory(target);
	static pid_t own_inner_id;
	own_inner_id = own_inner_id ? own_inner_id : proc_inner_id(getpid());
	target->other_pid_namespace =
		proc_inner_id(target->living_tid) != target->living_tid || own_inner_id != getpid();
	target->first_stack = proc_auxiliary(target->living_tid, AT_RANDOM);
	// These stay with the address space: after an exec they reach nothing, rather than the new program.
	target->pagemap_fd = proc_open(target->living_tid, "pagemap", O_RDONLY);
	target->maps_fd = proc_open(target->living_tid, "maps", O_RDONLY);
	target->memory_fd =
		proc_open(target->living_tid, "mem", target->state == TARGET_DETACHED ? O_RDONLY : O_RDWR);
	return target->memory_fd >= 0 ||
	       fail_with_errno(error, "cannot open the memory of process %d", target->pid);
}

size_t target_read_some(const struct target *target, remote_addr address, void *buffer, size_t size_bytes)
{
	const struct iovec local = { buffer, size_bytes };
	const struct iovec remote = { GSIZE_TO_POINTER(address), size_bytes };
	ssize_t got = process_vm_readv(target->living_tid, &local, 1, &remote, 1, 0);
	// A process that drops its privileges or stops being dumpable can be reached only through what is open.
	if (got < 0 && errno == EPERM)
		got = pread(target->memory_fd, buffer, size_bytes, (off_t)address);
	return got > 0 ? (size_t)got : 0;
}

bool target_is_out_of_reach(const struct target *target)
{
	return process_vm_readv(target->living_tid, &(struct iovec){ &(char){ 0 }, 1 }, 1,
				&(struct iovec){ NULL, 1 }, 1, 0) < 0 &&
	       errno == EPERM;
}

struct maps *target_maps(const struct target *target, GError **error)
{
	g_autofree char *text = proc_read(target->living_tid, "maps", NULL);
	if (!text && lseek(target->maps_fd, 0, SEEK_SET) == 0) {
		g_autoptr(GIOChannel) file = g_io_channel_unix_new(target->maps_fd);
		g_io_channel_set_encoding(file, NULL, NULL);
		g_io_channel_read_to_end(file, &text, &(gsize){ 0 }, NULL);
	}
	if (text && *text)
		return maps_parse(g_steal_pointer(&text));
	g_set_error(error, MEMSPY_ERROR, ERROR_TARGET_CHANGED, "cannot read /proc/%d/maps", target->living_tid);
	return NULL;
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

/** The memory file reads through any protection, so that is looked up. */
static bool can_read_through_file(const struct target *target, struct remote_range range)
{
	g_autoptr(maps) list = target_maps(target, NULL);
	for (remote_addr at = align_down(range.start, ARCH_PAGE_BYTES); at < range.end; at += ARCH_PAGE_BYTES) {
		const struct mapping *row = list ? maps_find(list, at) : NULL;
		if (!row || !row->readable || !target_read(target, at, &(char){ 0 }, 1, NULL))
			return false;
	}
	return true;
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
		ssize_t got = process_vm_readv(target->living_tid, &local, 1, pages, count, 0);
		if (got != (ssize_t)count)
			return got < 0 && errno == EPERM && can_read_through_file(target, range);
	}
	return true;
}

GArray *target_pages(const struct target *target, struct remote_range range)
{
	GArray *runs = g_array_new(FALSE, FALSE, sizeof(struct page_run));
	pages_list(target->pagemap_fd, range, UINT64_MAX, 0, runs);
	return runs;
}

uint64_t target_resident_bytes_in(const struct target *target, struct remote_range range)
{
	g_autoptr(GArray) runs = target_pages(target, range);
	uint64_t total = 0;
	for (guint i = 0; i < runs->len; i++) {
		const struct page_run *run = &g_array_index(runs, struct page_run, i);
		total += run->state == PAGES_SWAPPED ? 0 : run->range.end - run->range.start;
	}
	return total;
}

bool target_peek(const struct target *target, remote_addr address, void *buffer, size_t size_bytes)
{
	bool whole = true;
	for (size_t done = 0, part = 0; done < size_bytes; done += part) {
		part = MIN(size_bytes - done, ARCH_PAGE_BYTES - (address + done) % ARCH_PAGE_BYTES);
		if (!pages_have(target->pagemap_fd, address + done) ||
		    !target_read(target, address + done, (uint8_t *)buffer + done, part, NULL)) {
			memset((uint8_t *)buffer + done, 0, part);
			whole = false;
		}
	}
	return whole;
}
