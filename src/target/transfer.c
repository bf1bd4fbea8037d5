/*
 * A blocking write, or a read with MSG_WAITALL, returns what it has moved so far when a tracer stops its thread
 * or an ignored signal wakes it. Many programs take that for the whole. So the thread is sent to a few
 * instructions that move the rest and return the sum, and that need no memspy.
 */
#include "target/thread.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

struct piece {
	remote_addr start;
	uint64_t size_bytes;
};

struct rest {
	size_t count;
	struct piece pieces[ARCH_CONTINUATION_SPARE_BYTES / sizeof(struct piece)];
};

static bool find_rest(const struct target *target, const struct arch_regs *regs, struct rest *rest)
{
	struct arch_syscall call = arch_syscall_of(regs);
	uint64_t flags = call.args[3];
	*rest = (struct rest){ 1, { { call.args[1], call.args[2] } } };
	if (arch_syscall_result(regs) <= 0)
		return false;
	if (call.number == SYS_writev) {
		rest->count = call.args[2];
		if (rest->count > G_N_ELEMENTS(rest->pieces) ||
		    !target_read(target, call.args[1], rest->pieces, rest->count * sizeof *rest->pieces, NULL))
			return false;
	} else if (call.number != SYS_write &&
		   (call.number != SYS_sendto || (flags & ~(uint64_t)(MSG_NOSIGNAL | MSG_MORE))) &&
		   (call.number != SYS_recvfrom || (flags & ~(uint64_t)MSG_NOSIGNAL) != MSG_WAITALL)) {
		return false;
	}
	uint64_t done_bytes = (uint64_t)arch_syscall_result(regs);
	for (size_t i = 0; i < rest->count; done_bytes -= rest->pieces[i++].size_bytes) {
		if (done_bytes < rest->pieces[i].size_bytes) {
			rest->pieces[i].start += done_bytes;
			rest->pieces[i].size_bytes -= done_bytes;
			rest->count -= i;
			memmove(rest->pieces, rest->pieces + i, rest->count * sizeof *rest->pieces);
			return true;
		}
	}
	return false;
}

bool transfer_is_short(const struct target *target, const struct arch_regs *regs)
{
	return find_rest(target, regs, &(struct rest){ 0 });
}

static bool is_blocking_stream(pid_t pid, int fd)
{
	g_auto(descriptor) copy = proc_copy_descriptor(pid, fd);
	struct stat status;
	int type = 0;
	if (copy < 0 || fstat(copy, &status) != 0 || (fcntl(copy, F_GETFL) & O_NONBLOCK))
		return false;
	return S_ISFIFO(status.st_mode) || isatty(copy) ||
	       (getsockopt(copy, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof type }) == 0 &&
		type == SOCK_STREAM);
}

void target_offer_room(struct target *target, remote_addr room)
{
	target->continuation = room;
}

void transfer_continue(const struct thread *thread, struct arch_regs *regs)
{
	const struct target *target = thread->target;
	struct arch_syscall call = arch_syscall_of(regs);
	struct rest rest;
	if (!target->continuation || thread->guest || !arch_regs_are_native(regs) ||
	    !find_rest(target, regs, &rest) || !is_blocking_stream(target->pid, (int)call.args[0]))
		return;
	struct arch_continuation frame;
	remote_addr frame_at = arch_continuation_frame_at(regs, target->continuation);
	if (!target_read(target, frame_at, &frame, sizeof frame, NULL))
		return;
	struct piece args = rest.pieces[0];
	if (call.number == SYS_writev) {
		memcpy(frame.spare, rest.pieces, sizeof frame.spare);
		args = (struct piece){ frame_at + offsetof(struct arch_continuation, spare), rest.count };
	}
	arch_continuation_aim(regs, target->continuation, args.start, args.size_bytes, &frame);
	if (target_write(target, target->continuation, arch_continuation_code, ARCH_CONTINUATION_BYTES, NULL) &&
	    target_write(target, frame_at, &frame, sizeof frame, NULL))
		thread_set_regs(thread->tid, regs, NULL);
}
