/* Permissions, seccomp and write-xor-execute: memspy works, or refuses with the cause. */
#include "support/support.h"

#include <errno.h>
#include <sys/syscall.h>

#define NOBODY "setpriv --reuid=65534 --regid=65534 --clear-groups "

static struct process *try_attach(const struct process *puppet, const char *probes)
{
	return MEMSPY("attach", "--duration=1ms", "-o", RECORDING, probes, text_of("%d", puppet->pid));
}

static void assert_measures(struct process *puppet, struct process *spy)
{
	if (!process_await_error(spy, "memspy: attached"))
		fail_msg("%s", spy->err->str);
	puppet_do(puppet, "leak 4 25");
	memspy_detach(spy);
	assert_int_equal(total_in(REPORT(RECORDING), "leak_blocks", "live_bytes"), 100);
}

static struct process *start_attach(const struct process *puppet, const char *probes)
{
	return MEMSPY("attach", "-o", RECORDING, probes, text_of("%d", puppet->pid));
}

static void require_reading_filters(void)
{
	require("grep -q 'Seccomp:.0' /proc/self/status && unshare -m true",
		"CAP_SYS_ADMIN and no seccomp filter");
}

TEST(a_filter_that_forbids_what_is_needed_is_named)
{
	require_reading_filters();
	static const struct {
		int number, error;
		const char *name;
	} filters[] = {
		{ SYS_memfd_create, 0, "forbids memfd_create()" },
		{ SYS_mmap, 0, "forbids mmap()" },
		{ SYS_mmap, EPERM, "forbids mmap()" },
		{ SYS_madvise, 0, "forbids madvise()" },
		{ SYS_futex, 0, "forbids futex()" },
		{ SYS_gettid, 0, "forbids gettid()" },
		{ SYS_munmap, 0, "forbids munmap()" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(filters); i++) {
		struct process *puppet = puppet_start(puppet_path());
		assert_int_equal(
			puppet_ask(puppet, text_of("filter %d %d", filters[i].number, filters[i].error)), 0);
		assert_refusal(try_attach(puppet, "--probes=jump"), 125, filters[i].name);
		assert_measures(puppet, start_attach(puppet, "--probes=break"));
		puppet_assert_unharmed(puppet);
	}
}

TEST(a_filter_that_forbids_other_calls_works)
{
	require_reading_filters();
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "filter %d 0", SYS_reboot);
	puppet_do(puppet, "filter %d 0", SYS_prctl);
	assert_measures(puppet, start_attach(puppet, "--probes=jump"));
	puppet_assert_unharmed(puppet);
}

TEST(a_filter_that_comes_later_is_met_by_leaving)
{
	for (int error = 0; error <= EPERM; error++) {
		struct process *spy = RUN_PUPPET(puppet_path());
		puppet_do(spy, "leak 1 10");
		assert_int_equal(puppet_ask(spy, text_of("filter %d %d", SYS_futex, error)), 0);
		puppet_do(spy, "churn 1000000 10");
		process_send(spy, "exit 0");
		assert_contains(FINISH(spy, 125)->err->str, "forbids futex()");
		assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 1);
	}
}

/** As in a container: memspy has the target's filter too, and so cannot read it. */
static struct process *attach_from_inside(struct process *puppet)
{
	process_send(puppet,
		     text_of("system \"$MEMSPY\" attach --duration 1ms -o " RECORDING " %d", puppet->pid));
	return puppet;
}

TEST(a_containers_filter_works_from_inside)
{
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "filter %d %d", SYS_reboot, EPERM);
	assert_string_equal(process_expect(attach_from_inside(puppet), "done "), "0");
	assert_string_equal(string_at(REPORT(RECORDING), "snapshot.reason"), "detach");
	puppet_do(puppet, "filter %d 0", SYS_gettid);
	assert_string_not_equal(process_expect(attach_from_inside(puppet), "done "), "0");
	puppet_assert_unharmed(puppet);
}

TEST(write_xor_execute_works)
{
	struct process *puppet = puppet_start(puppet_path());
	if (puppet_ask(puppet, "mdwe") != 0)
		require("false", "Linux 6.3");
	assert_measures(puppet, start_attach(puppet, probes_option()));
	puppet_assert_unharmed(puppet);
}

TEST(another_tracer_is_named)
{
	struct process *puppet = puppet_start(puppet_path()), *first = memspy_attach(puppet->pid, NULL);
	assert_refusal(MEMSPY("attach", text_of("%d", puppet->pid)), 125,
		       text_of("already traced by memspy (%d)", first->pid));
	assert_string_equal(FINISH(START("ls"), 0)->out->str, RECORDING "\n");
	memspy_detach(first);
	puppet_assert_unharmed(puppet);
}

TEST(another_users_process_is_for_root_alone)
{
	open_up_for_nobody(puppet_path());
	struct process *ours = puppet_start(puppet_path()),
		       *theirs = puppet_ready(SHELL("exec " NOBODY "./puppet"));
	assert_refusal(SHELL(NOBODY "./memspy attach %d", ours->pid), 125, "belongs to another user (uid 0)");
	assert_measures(theirs, start_attach(theirs, probes_option()));
	puppet_assert_unharmed(theirs);
}

TEST(without_root)
{
	open_up_for_nobody(puppet_path());
	require("[ ! -e /proc/sys/kernel/yama/ptrace_scope ] || grep -q 0 /proc/sys/kernel/yama/ptrace_scope",
		"Yama to be off");
	struct process *puppet = puppet_ready(SHELL("exec " NOBODY "./puppet"));
	const char *attach =
		text_of("exec " NOBODY "./memspy attach -o " RECORDING " %s %d", probes_option(), puppet->pid);
	assert_measures(puppet, SHELL("%s", attach));
	puppet_do(puppet, "hide");
	assert_refusal(SHELL("%s", attach), 125, "not dumpable");
	assert_int_equal(number_at(REPORT(RECORDING), "totals.calls"), 4);
}

TEST(a_filter_that_cannot_be_read_is_not_risked)
{
	open_up_for_nobody(puppet_path());
	require("[ ! -e /proc/sys/kernel/yama/ptrace_scope ] || grep -q 0 /proc/sys/kernel/yama/ptrace_scope",
		"Yama to be off");
	struct process *puppet = puppet_ready(SHELL("exec " NOBODY "./puppet"));
	puppet_do(puppet, "filter %d 0", SYS_memfd_create);
	assert_refusal(SHELL(NOBODY "./memspy attach %d", puppet->pid), 125, "only with CAP_SYS_ADMIN");
	puppet_assert_unharmed(puppet);
}

TEST(yama_is_named)
{
	require("unshare -m true", "CAP_SYS_ADMIN");
	open_up_for_nobody(puppet_path());
	// A stand-in for the setting, in a mount namespace of its own; what refuses is a capability that only the target has.
	struct process *puppet =
		puppet_ready(SHELL("exec " NOBODY "--inh-caps=+kill --ambient-caps=+kill ./puppet"));
	file_write("inside.sh",
		   text_of("mount -t tmpfs none /proc/sys/kernel && mkdir /proc/sys/kernel/yama &&"
			   "echo 1 >/proc/sys/kernel/yama/ptrace_scope && exec " NOBODY "./memspy attach %d",
			   puppet->pid));
	assert_refusal(START("unshare", "-m", "sh", "inside.sh"), 125, "Yama forbids");
	puppet_assert_unharmed(puppet);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(a_filter_that_forbids_what_is_needed_is_named),
		CASE(a_filter_that_forbids_other_calls_works),
		CASE(a_filter_that_comes_later_is_met_by_leaving),
		CASE(a_containers_filter_works_from_inside),
		CASES_FOR_BOTH_PROBES(write_xor_execute_works),
		CASE(another_tracer_is_named),
		CASES_FOR_BOTH_PROBES(another_users_process_is_for_root_alone),
		CASES_FOR_BOTH_PROBES(without_root),
		CASE(a_filter_that_cannot_be_read_is_not_risked),
		CASE(yama_is_named),
	};
	return RUN_CASES(cases);
}
