/*
 * A blocking write, or a read with MSG_WAITALL, returns what it has moved so far when a tracer stops its thread
 * or an ignored signal wakes it. Many programs take that for the whole. So the thread is sent to a few
 * instructions that move the rest and return the sum, and that need no memspy.
 */
#include "target/thread.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { MAX_PIECES = 16 };

struct piece {
	remote_addr start;
	uint64_t size_bytes;
};

/** What is left to move, laid out as it goes onto the target's stack. */
struct rest {
	struct piece pieces[MAX_PIECES];
	struct msghdr message;
};
static_assert(sizeof(struct rest) <= ARCH_CONTINUATION_SPARE_BYTES, "it goes into the spare bytes");

static bool waits_for_all(const struct arch_syscall *call)
{
	bool has_message = call->number == SYS_sendmsg || call->number == SYS_recvmsg;
	uint32_t flags = (uint32_t)call->args[has_message ? 2 : 3] & ~(uint32_t)MSG_NOSIGNAL;
	if (call->number == SYS_sendto || call->number == SYS_sendmsg)
		return !(flags & ~(uint32_t)MSG_MORE);
	if (call->number == SYS_recvfrom || call->number == SYS_recvmsg)
		return flags == MSG_WAITALL;
	return call->number == SYS_write || call->number == SYS_writev;
}

/** Lists all that @call was to move in @pieces, which has room for IOV_MAX, and returns how many they are. */
static size_t list_pieces(const struct target *target, const struct arch_syscall *call, struct piece *pieces)
{
	struct piece list = pieces[0] = (struct piece){ call->args[1], call->args[2] };
	if (call->number == SYS_sendmsg || call->number == SYS_recvmsg) {
		struct msghdr message;
		// Control data ends a read early by right; a write has sent its own with the first byte.
		if (!target_read(target, call->args[1], &message, sizeof message, NULL) ||
		    (call->number == SYS_recvmsg && (message.msg_control || (message.msg_flags & MSG_CTRUNC))))
			return 0;
		list = (struct piece){ (uintptr_t)message.msg_iov, message.msg_iovlen };
	} else if (call->number != SYS_writev) {
		return 1;
	}
	return list.size_bytes <= IOV_MAX &&
			       target_read(target, list.start, pieces, list.size_bytes * sizeof *pieces, NULL)
		       ? list.size_bytes
		       : 0;
}

static bool find_rest(const struct target *target, const struct arch_regs *regs, struct rest *rest)
{
	struct arch_syscall call = arch_syscall_of(regs);
	struct piece pieces[IOV_MAX];
	size_t count =
		arch_syscall_result(regs) > 0 && waits_for_all(&call) ? list_pieces(target, &call, pieces) : 0;
	uint64_t done_bytes = (uint64_t)arch_syscall_result(regs);
	for (size_t i = 0; i < count; done_bytes -= pieces[i++].size_bytes) {
		if (done_bytes < pieces[i].size_bytes) {
			pieces[i].start += done_bytes;
			pieces[i].size_bytes -= done_bytes;
			*rest = (struct rest){ .message.msg_iovlen = count - i };
			memcpy(rest->pieces, pieces + i, MIN(count - i, MAX_PIECES) * sizeof *pieces);
			return count - i <= MAX_PIECES;
		}
	}
	return false;
}

bool transfer_is_short(const struct target *target, const struct arch_regs *regs)
{
	return find_rest(target, regs, &(struct rest){ .message = {} });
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
	remote_addr rest_at = frame_at + offsetof(struct arch_continuation, spare);
	rest.message.msg_iov = GSIZE_TO_POINTER(rest_at);
	memcpy(frame.spare, &rest, sizeof rest);
	if (call.number == SYS_writev)
		args = (struct piece){ rest_at, rest.message.msg_iovlen };
	else if (call.number == SYS_sendmsg || call.number == SYS_recvmsg)
		args = (struct piece){ rest_at + offsetof(struct rest, message), call.args[2] };
	arch_continuation_aim(regs, target->continuation, args.start, args.size_bytes, &frame);
	if (target_write(target, target->continuation, arch_continuation_code, ARCH_CONTINUATION_BYTES, NULL) &&
	    target_write(target, frame_at, &frame, sizeof frame, NULL))
		thread_set_regs(thread->tid, regs, NULL);
}
