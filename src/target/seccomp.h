/* Whether a thread's seccomp filters allow a system call, found out without making it. */
#pragma once

#include "target/target.h"

#include <linux/filter.h>
#include <linux/seccomp.h>

struct seccomp_policy;

/** With no filter yet. */
struct seccomp_policy *seccomp_policy_new(pid_t tid);
/** The policy of the stopped thread @tid. */
struct seccomp_policy *seccomp_policy_read(pid_t tid);
void seccomp_policy_free(struct seccomp_policy *policy);
typedef struct seccomp_policy seccomp_policy;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(seccomp_policy, seccomp_policy_free)

/** Adds a filter that the thread is about to install. */
void seccomp_policy_add(struct seccomp_policy *policy, const struct sock_filter *program, size_t length);

/** Fails, naming the call by @name, unless @call made from @pc is sure to go through. */
bool seccomp_policy_check(const struct seccomp_policy *policy, const struct arch_syscall *call,
			  const char *name, remote_addr pc, GError **error);

/** Runs a classic BPF program as the kernel would. One that it would have refused gives a kill. */
uint32_t seccomp_filter_run(const struct sock_filter *program, size_t length, const struct seccomp_data *data);
