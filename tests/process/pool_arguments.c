/* Pool functions whose arguments are not all in the usual registers. */
#include "support/support.h"

TEST(a_function_whose_arguments_have_moved_is_refused)
{
	static const char *const builds[] = { "clang-22 -std=c23 -O2 -g",
					      "cc -O2 -g '-DCONVENTION=[[gnu::preserve_none, gnu::noipa]]'" };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++)
		assert_refusal(MEMSPY_RUN("--pool=alloc=take(pool,size)",
					  build("fixtures/unusual.c", text_of("%s {src} -o {out}", builds[i]))),
			       125, "in other places");
	FINISH(MEMSPY_RUN("--pool=alloc=take(pool,size)", "--max-peak=13001",
			  build("fixtures/unusual.c", "cc -O2 -g -DCONVENTION=[[gnu::noipa]] {src} -o {out}")),
	       23);
}

static const char *relay_path(const char *compiler)
{
	return build("fixtures/relay.c", text_of("%s -O2 -Wno-psabi -D_GNU_SOURCE {src} -o {out}", compiler));
}

static int64_t live_bytes_in(const char *pool, const char *caller)
{
	return total_in(REPORT(text_of("--heap=%s", pool), RECORDING), caller, "live_bytes");
}

TEST(arguments_on_the_stack_reach_their_function)
{
	static const char *const builds[] = { "cc -g",
					      "cc -g1 -fno-omit-frame-pointer",
					      "cc -static",
					      "cc -fno-asynchronous-unwind-tables -fno-omit-frame-pointer",
					      "cc -maccumulate-outgoing-args",
					      "cc -mindirect-branch=thunk",
					      "cc -mcmodel=large -fPIE -pie",
					      "musl-gcc",
					      "clang-22 -std=gnu23 -g" };
	static const char *const functions[][2] = {
		{ "wide_direct", "size" },   { "wide_indirect", "size,_,_,_,_,_,_,_" },
		{ "wide_value", "size" },    { "wide_indexed", "size" },
		{ "wide_cold", "size" },     { "wide_variadic", "size,_" },
		{ "wide_realigned", "size" }
	};
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		for (size_t k = 0; k < G_N_ELEMENTS(functions); k++) {
			FINISH(MEMSPY_RUN(text_of("--pool=alloc=%s(%s)", functions[k][0], functions[k][1]),
					  relay_path(builds[i])),
			       0);
			assert_int_equal(live_bytes_in(functions[k][0], "call_wide"), 3 * 48);
		}
		FINISH(MEMSPY_RUN("--pool=alloc=wide_variadic(size) alloc=wide_copied(size) alloc=wide(size)",
				  relay_path(builds[i])),
		       0);
		assert_int_equal(live_bytes_in("wide_variadic", "call_with_path"), 2 * 48);
		assert_int_equal(live_bytes_in("wide_variadic", "call_with_ledger"), 48);
	}
	// Its third argument is in the register that is usually the fifth.
	FINISH(MEMSPY_RUN("--pool=alloc=wide_foreign(_,_,_,_,size)", relay_path("cc -g")), 0);
	assert_int_equal(live_bytes_in("wide_foreign", "call_wide"), 3 * 48);
}

TEST(of_a_large_frame_only_a_part_is_copied_if_that_is_enough)
{
	const char *relay = relay_path("cc");
	static const char *const functions[] = { "wide_direct", "wide_indirect", "narrow_indirect",
						 "narrow_with_local", "wide_variadic" };
	for (size_t i = 0; i < G_N_ELEMENTS(functions); i++) {
		FINISH(MEMSPY_RUN(text_of("--pool=alloc=%s(size)", functions[i]), relay, "large"), 0);
		assert_int_equal(live_bytes_in(functions[i], "call_from_large_frame"), 48);
	}
}

TEST(a_call_with_more_arguments_than_a_stub_copies_is_left_alone)
{
	static const char *const builds[] = { "cc",
					      "cc -DARCHIVE_WORDS=2000",
					      "cc -DARCHIVE_WORDS=2000 -static",
					      "cc -DARCHIVE_WORDS=2000 -fno-plt",
					      "cc -maccumulate-outgoing-args",
					      "cc -mstringop-strategy=rep_byte",
					      "cc -mstringop-strategy=unrolled_loop",
					      "cc -mstringop-strategy=vector_loop",
					      "clang-22 -std=gnu23" };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		struct process *spy =
			FINISH(MEMSPY_RUN("--pool=alloc=wide_archive(size)", "--follow", "sh", "-c",
					  text_of("'%s' archive; echo $?", relay_path(builds[i]))),
			       125);
		assert_contains(spy->err->str, "wide_archive may have over 2 KiB of arguments");
		assert_string_equal(spy->out->str, "0\n");
	}
	assert_refusal(MEMSPY_RUN("--pool=alloc=wide(_,_,_,_,_,_,size)", relay_path("cc")), 125,
		       "among its first 6");
}

TEST(a_function_may_end_in_one_that_has_only_register_arguments)
{
	static const char *const cases[][2] = {
		{ "cc", "narrow_direct" },
		{ "cc -fno-plt", "narrow_direct" },
		{ "cc -fcf-protection -Wl,-z,ibtplt", "narrow_direct" },
		{ "cc -static", "narrow_direct" },
		{ "musl-gcc", "narrow_direct" },
		{ "cc", "narrow_indirect" },
		{ "cc -fPIE -pie", "narrow_switch" },
		{ "cc -fno-PIE -no-pie", "narrow_switch" },
		{ "clang-22 -std=gnu23 -fPIE -pie", "narrow_switch" },
		{ "cc -g", "narrow_uncalled" },
		{ "cc", "narrow_uncalled" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
		FINISH(MEMSPY_RUN(text_of("--pool=alloc=%s(size)", cases[i][1]), relay_path(cases[i][0])), 0);
		assert_int_equal(live_bytes_in(cases[i][1], "main"), 48);
	}
}

#define PORTER_POOL "--pool=alloc=take(size)"

static struct process *porter_start(void)
{
	return puppet_start(build("fixtures/porter.cpp", "c++ -O2 -g {src} -o {out}"));
}

static void porter_do(struct process *porter, const char *command, const char *answer)
{
	process_send(porter, command);
	process_expect(porter, answer);
}

TEST(stack_arguments_go_with_exceptions_and_coroutines)
{
	struct process *porter = porter_start(), *spy = memspy_attach(porter->pid, PORTER_POOL);
	for (int i = 0; i < 3; i++) {
		porter_do(porter, "throw", "done");
		porter_do(porter, "coroutine", "done");
		porter_do(porter, "malloc", "done");
	}
	memspy_detach(spy);
	FINISH(porter, 0);
	assert_int_equal(live_bytes_in("take", "take_one"), 9 * 48);
	json_t *report = REPORT("--heap=malloc", RECORDING);
	const json_t *site = json_array_get(sites_in(report, "carve"), 0);
	assert_contains(stack_of(report, site), " main ");
}

TEST(a_call_with_copied_arguments_outlives_memspy)
{
	static const int signals[] = { SIGINT, SIGKILL };
	for (size_t i = 0; i < G_N_ELEMENTS(signals); i++) {
		struct process *porter = porter_start(), *spy = memspy_attach(porter->pid, PORTER_POOL);
		porter_do(porter, "wait", "inside");
		kill(spy->pid, signals[i]);
		process_finish(spy);
		porter_do(porter, "go on", "done");
		porter_do(porter, "throw", "done");
		FINISH(porter, 0);
	}
}

TEST(a_stop_inside_a_call_with_copied_arguments_can_go_on)
{
	struct process *porter = porter_start();
	struct process *spy = MEMSPY("attach", "--batch", "-o", RECORDING, PORTER_POOL, "--stop-when=size>=64M",
				     text_of("%d", porter->pid));
	assert_true(process_await_error(spy, "memspy: attached"));
	process_send(porter, "malloc");
	FINISH(spy, 0);
	struct process *gdb =
		SHELL("gdb -p %d -batch -ex backtrace -ex 'handle SIGSTOP nostop nopass' -ex continue 2>&1",
		      porter->pid);
	process_expect(porter, "done");
	FINISH(porter, 0);
	assert_contains(FINISH(gdb, 0)->out->str, " in take_one ");
}

TEST(sqlites_functions_are_followed_as_debian_has_built_them)
{
	const char *pool =
		"--pool=alloc=sqlite3_malloc(size) alloc=sqlite3_malloc64(size) "
		"realloc=sqlite3_realloc(ptr,size) realloc=sqlite3_realloc64(ptr,size) free=sqlite3_free(ptr)";
	FINISH(MEMSPY_RUN(pool, "sqlite3", ":memory:", "select 1"), 0);
	assert_true(number_at(REPORT(RECORDING), "heaps.sqlite3_malloc.calls") > 10);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(a_function_whose_arguments_have_moved_is_refused),
		CASES_FOR_BOTH_PROBES(arguments_on_the_stack_reach_their_function),
		CASE(of_a_large_frame_only_a_part_is_copied_if_that_is_enough),
		CASE(a_call_with_more_arguments_than_a_stub_copies_is_left_alone),
		CASE(a_function_may_end_in_one_that_has_only_register_arguments),
		CASES_FOR_BOTH_PROBES(stack_arguments_go_with_exceptions_and_coroutines),
		CASE(a_call_with_copied_arguments_outlives_memspy),
		CASE(a_stop_inside_a_call_with_copied_arguments_can_go_on),
		CASES_FOR_BOTH_PROBES(sqlites_functions_are_followed_as_debian_has_built_them),
	};
	return RUN_CASES(cases);
}
