#include "target/seccomp.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

struct seccomp_policy {
	pid_t tid;
	enum { KNOWN, STRICT, AS_OURS, HIDDEN } kind;
	GPtrArray *filters; /* GBytes */
};

static bool calculate(uint16_t operation, uint32_t *a, uint32_t operand)
{
	switch (operation) {
	case BPF_ADD:
		*a += operand;
		return true;
	case BPF_SUB:
		*a -= operand;
		return true;
	case BPF_MUL:
		*a *= operand;
		return true;
	case BPF_DIV:
		*a = operand ? *a / operand : 0;
		return operand != 0;
	case BPF_AND:
		*a &= operand;
		return true;
	case BPF_OR:
		*a |= operand;
		return true;
	case BPF_XOR:
		*a ^= operand;
		return true;
	case BPF_LSH:
		*a <<= operand & 31;
		return true;
	case BPF_RSH:
		*a >>= operand & 31;
		return true;
	case BPF_NEG:
		*a = -*a;
		return true;
	default:
		return false;
	}
}

static size_t jump_length(const struct sock_filter *step, uint32_t a, uint32_t operand)
{
	switch (BPF_OP(step->code)) {
	case BPF_JA:
		return step->k;
	case BPF_JEQ:
		return a == operand ? step->jt : step->jf;
	case BPF_JGT:
		return a > operand ? step->jt : step->jf;
	case BPF_JGE:
		return a >= operand ? step->jt : step->jf;
	default:
		return a & operand ? step->jt : step->jf;
	}
}

static bool load(const struct sock_filter *step, const struct seccomp_data *data, const uint32_t *memory,
		 uint32_t *value)
{
	switch (BPF_MODE(step->code)) {
	case BPF_ABS:
		if (step->k > sizeof *data - sizeof *value)
			return false;
		memcpy(value, (const uint8_t *)data + step->k, sizeof *value);
		return true;
	case BPF_MEM:
		*value = memory[step->k % BPF_MEMWORDS];
		return true;
	case BPF_LEN:
		*value = sizeof *data;
		return true;
	default:
		*value = step->k;
		return true;
	}
}

uint32_t seccomp_filter_run(const struct sock_filter *program, size_t length, const struct seccomp_data *data)
{
	uint32_t a = 0, x = 0, memory[BPF_MEMWORDS] = {};
	bool valid = true;
	for (size_t at = 0; valid && at < length; at++) {
		const struct sock_filter *step = &program[at];
		uint32_t operand = BPF_SRC(step->code) == BPF_X ? x : step->k;
		switch (BPF_CLASS(step->code)) {
		case BPF_LD:
			valid = load(step, data, memory, &a);
			break;
		case BPF_LDX:
			valid = load(step, data, memory, &x);
			break;
		case BPF_ST:
			memory[step->k % BPF_MEMWORDS] = a;
			break;
		case BPF_STX:
			memory[step->k % BPF_MEMWORDS] = x;
			break;
		case BPF_ALU:
			valid = calculate(BPF_OP(step->code), &a, operand);
			break;
		case BPF_JMP:
			at += jump_length(step, a, operand);
			break;
		case BPF_RET:
			return BPF_RVAL(step->code) == BPF_A ? a : step->k;
		default:
			if (BPF_MISCOP(step->code) == BPF_TAX)
				x = a;
			else
				a = x;
		}
	}
	return SECCOMP_RET_KILL_PROCESS;
}

void seccomp_policy_add(struct seccomp_policy *policy, const struct sock_filter *program, size_t length)
{
	g_ptr_array_add(policy->filters, g_bytes_new(program, length * sizeof *program));
}

/** The kernel shows filters only to a tracer that has CAP_SYS_ADMIN and no filter of its own. */
static bool read_filters(struct seccomp_policy *policy)
{
	g_autofree struct sock_filter *program = g_new(struct sock_filter, BPF_MAXINSNS);
	for (long index = 0;; index++) {
		long length = ptrace(PTRACE_SECCOMP_GET_FILTER, policy->tid, index, program);
		if (length < 0)
			return errno == ENOENT && index > 0;
		seccomp_policy_add(policy, program, (size_t)length);
	}
}

struct seccomp_policy *seccomp_policy_new(pid_t tid)
{
	struct seccomp_policy *policy = g_new(struct seccomp_policy, 1);
	*policy = (struct seccomp_policy){ tid, KNOWN,
					   g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref) };
	return policy;
}

struct seccomp_policy *seccomp_policy_read(pid_t tid)
{
	struct seccomp_policy *policy = seccomp_policy_new(tid);
	long mode = proc_status_number(tid, "Seccomp");
	if (mode == SECCOMP_MODE_STRICT) {
		policy->kind = STRICT;
	} else if (mode == SECCOMP_MODE_FILTER && !read_filters(policy)) {
		long ours = proc_status_number(getpid(), "Seccomp_filters");
		policy->kind =
			ours > 0 && ours == proc_status_number(tid, "Seccomp_filters") ? AS_OURS : HIDDEN;
	}
	return policy;
}

void seccomp_policy_free(struct seccomp_policy *policy)
{
	if (!policy)
		return;
	g_ptr_array_unref(policy->filters);
	g_free(policy);
}

/** In one container, memspy and its target have the same filter. A child of ours finds out what that does. */
static bool own_filter_kills(const struct arch_syscall *call)
{
	// The third argument is the one that filters look at: mmap's protection.
	static GHashTable *survived;
	if (!survived)
		survived = g_hash_table_new(NULL, NULL);
	void *key = GSIZE_TO_POINTER((uint64_t)call->number << 8 | (call->args[2] & 0xff));
	if (g_hash_table_contains(survived, key))
		return false;
	pid_t child = _Fork();
	if (child == 0) {
		prctl(PR_SET_DUMPABLE, 0);
		const uint64_t *args = call->args;
		syscall(call->number, args[0], args[1], args[2], args[3], args[4], args[5]);
		_exit(0);
	}
	int status = 0;
	if (child < 0 || waitpid(child, &status, 0) != child ||
	    (WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS))
		return true;
	g_hash_table_add(survived, key);
	return false;
}

bool seccomp_policy_check(const struct seccomp_policy *policy, const struct arch_syscall *call,
			  const char *name, remote_addr pc, GError **error)
{
	if (policy->kind == HIDDEN)
		return fail(error, ERROR_FAILED,
			    "thread %d has a seccomp filter that could kill it for %s(), and memspy can read "
			    "that filter "
			    "only with CAP_SYS_ADMIN and no filter of its own",
			    policy->tid, name);
	bool allowed = policy->kind == KNOWN || (policy->kind == AS_OURS && !own_filter_kills(call));
	struct seccomp_data data = { .nr = (int)call->number, .arch = ARCH_AUDIT, .instruction_pointer = pc };
	memcpy(data.args, call->args, sizeof data.args);
	for (guint i = 0; allowed && i < policy->filters->len; i++) {
		size_t size_bytes = 0;
		const struct sock_filter *program = g_bytes_get_data(policy->filters->pdata[i], &size_bytes);
		uint32_t action = seccomp_filter_run(program, size_bytes / sizeof *program, &data) &
				  SECCOMP_RET_ACTION_FULL;
		allowed = action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG;
	}
	return allowed ||
	       fail(error, ERROR_FAILED, "the seccomp filter of thread %d forbids %s()", policy->tid, name);
}
