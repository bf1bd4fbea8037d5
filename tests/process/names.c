/* Functions, files and lines, for binaries as they are deployed. */
#include "support/support.h"

#include <libunwind-ptrace.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define NOBODY "setpriv --reuid=65534 --regid=65534 --clear-groups "

static int64_t line_of_mark(const char *name)
{
	const char *source = file_text(source_path("fixtures/names.cpp"));
	const char *mark = strstr(source, text_of("// mark: %s", name));
	return (int64_t)(count_lines(source) - count_lines(mark) + 1);
}

TEST(inlined_calls_have_their_own_lines)
{
	static const char *const builds[] = { "c++ -O2 -g", "clang++-22 -O2 -g", "c++ -O2 -g -flto",
					      "c++ -O2 -gdwarf-4 -gz",
					      "c++ -O2 -g -ffunction-sections -Wl,--gc-sections -no-pie" };
	static const char *const frames[][2] = { { "shop::innermost(unsigned long)", "innermost" },
						 { "shop::Cart::middle(unsigned long)", "middle" },
						 { "shop::outer(unsigned long)", "outer" } };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		FINISH(MEMSPY_RUN(build("fixtures/names.cpp", text_of("%s {src} -o {out}", builds[i]))), 0);
		json_t *report = REPORT(RECORDING), *site = only_site_in(report, "shop::innermost");
		for (size_t depth = 0; depth < G_N_ELEMENTS(frames); depth++) {
			const json_t *frame = frame_of(report, site, depth);
			assert_string_equal(string_at(frame, "function"), frames[depth][0]);
			assert_string_equal(string_at(frame, "file"), source_path("fixtures/names.cpp"));
			assert_int_equal(number_at(frame, "line"), line_of_mark(frames[depth][1]));
			assert_int_equal(json_is_true(value_at(frame, "inlined")), depth < 2);
		}
	}
}

TEST(long_templates_are_shortened_in_text_alone)
{
	FINISH(MEMSPY_RUN(build("fixtures/names.cpp", "c++ -O2 -g {src} -o {out}")), 0);
	assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str,
			"void shop::stock<...>(std::map<...> const&)  ");
	assert_contains(FINISH(MEMSPY("report", "--format=json", RECORDING), 0)->out->str,
			"void shop::stock<std::map<std::__cxx11::basic_string<char");
}

TEST(constraints_and_modules_leave_a_name_readable)
{
	static const char *const builds[] = { "c++ -O2", "clang++-22 -O2", "c++ -O2 -g -flto" };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++) {
		FINISH(MEMSPY_RUN(build("fixtures/concepts.cpp",
					text_of("%s -std=c++23 {src} -o {out}", builds[i]))),
		       0);
		json_t *report = REPORT(RECORDING);
		assert_int_equal(total_in(report, "app::Box<int>::fill", "bytes"), 1000);
		assert_int_equal(total_in(report, "app::load", "bytes"), 3000);
		assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str, " app::count<");
	}
}

TEST(a_label_starts_outside_the_standard_library)
{
	static const char *const builds[] = { "c++ -O2 -g", "c++ -O0" };
	for (size_t i = 0; i < G_N_ELEMENTS(builds); i++)
		assert_contains(FINISH(MEMSPY_RUN(build("fixtures/concepts.cpp",
							text_of("%s -std=c++23 {src} -o {out}", builds[i]))),
				       0)
					->err->str,
				"1  app::gather(");
}

/** The innermost frame of the puppet's leak. @spy has started it, or is attached to @puppet. */
static json_t *leaking_frame(struct process *spy, struct process *puppet)
{
	puppet_do(puppet, "leak 1 999999");
	if (spy == puppet)
		FINISH(spy, 0);
	else
		memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(number_at(report, "sites.0.live_bytes"), 999999);
	assert_null(value_at(report, "sites.0.stack_cut"));
	return frame_of(report, value_at(report, "sites.0"), 0);
}

static json_t *leaking_frame_of_run(struct process *spy)
{
	return leaking_frame(spy, puppet_ready(spy));
}

static void assert_has_line(const json_t *frame)
{
	assert_string_equal(string_at(frame, "function"), "leak_blocks");
	assert_true(g_str_has_suffix(string_at(frame, "file"), "/puppet.c") && number_at(frame, "line") > 0);
}

static void split_off_symbols(const char *program)
{
	FINISH(SHELL("objcopy --only-keep-debug '%s' symbols && strip '%s' -o app", program, program), 0);
}

static const char *puppet_with_build_id(void)
{
	return build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--build-id");
}

static const char *build_id(void)
{
	return process_expect(START("readelf", "-n", "app"), "Build ID: ");
}

TEST(an_uncovered_address_is_module_and_offset)
{
	// The nearest symbols are there, and the right one is not.
	FINISH(START("objcopy", "--strip-debug", "--strip-symbol=leak_blocks", puppet_path(), "app"), 0);
	const json_t *frame = leaking_frame_of_run(MEMSPY_RUN("./app"));
	assert_null(value_at(frame, "function"));
	const char *offset = string_at(frame, "offset");
	assert_contains(FINISH(START("addr2line", "-f", "-e", puppet_path(), offset), 0)->out->str,
			"leak_blocks\n");
	assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str, text_of("      app+%s\n", offset));
}

TEST(a_debug_link_is_followed_unless_it_is_stale)
{
	const char *programs[] = { puppet_with_build_id(),
				   build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--build-id=none") };
	for (size_t i = 0; i < G_N_ELEMENTS(programs); i++) {
		split_off_symbols(programs[i]);
		FINISH(SHELL("objcopy --add-gnu-debuglink=symbols app && mkdir -p .debug && mv symbols .debug"),
		       0);
		assert_has_line(leaking_frame_of_run(MEMSPY_RUN("./app")));
		FINISH(START("objcopy", "--only-keep-debug", programs[!i], ".debug/symbols"), 0);
		assert_null(value_at(leaking_frame_of_run(MEMSPY_RUN("./app")), "function"));
	}
}

TEST(a_debug_file_names_and_finds_the_allocator)
{
	split_off_symbols(build("fixtures/puppet.c", PUPPET_BUILD " -static -Wl,--build-id"));
	assert_has_line(leaking_frame_of_run(MEMSPY_RUN("--debug-file", "symbols", "./app")));
	assert_contains(FINISH(MEMSPY_RUN("--debug-file", "symbols", "true"), 0)->err->str,
			"symbols was not used");
}

TEST(with_no_build_id_a_debug_file_needs_the_same_code_or_a_link)
{
	const char *whole = build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--build-id=none");
	split_off_symbols(whole);
	assert_has_line(leaking_frame_of_run(MEMSPY_RUN("--debug-file", whole, "./app")));
	// The twin has sections of the same sizes, in the same places.
	file_write("twin.sh", text_of("LC_ALL=C sed 's/ready/READY/' '%s' >twin", whole));
	FINISH(START("sh", "twin.sh"), 0);
	static const char *const doubtful[] = { "symbols", "twin" };
	for (size_t i = 0; i < G_N_ELEMENTS(doubtful); i++)
		assert_contains(FINISH(MEMSPY_RUN("--debug-file", doubtful[i], "./app"), 0)->err->str,
				"was not used");
	FINISH(SHELL("objcopy --add-gnu-debuglink=symbols app && mv symbols renamed"), 0);
	assert_has_line(leaking_frame_of_run(MEMSPY_RUN("--debug-file", "renamed", "./app")));
}

TEST(mini_debug_info_gives_names)
{
	FINISH(SHELL("objcopy --only-keep-debug '%s' mini && strip --strip-debug mini && xz mini && strip '%s' "
		     "-o app &&"
		     "objcopy --add-section .gnu_debugdata=mini.xz app",
		     puppet_path(), puppet_path()),
	       0);
	assert_string_equal(string_at(leaking_frame_of_run(MEMSPY_RUN("./app")), "function"), "leak_blocks");
}

TEST(debuginfod_is_asked_only_if_the_environment_says_so)
{
	split_off_symbols(puppet_with_build_id());
	FINISH(SHELL("mkdir -p server/buildid/%s && mv symbols server/buildid/%s/debuginfo", build_id(),
		     build_id()),
	       0);
	assert_null(value_at(leaking_frame_of_run(MEMSPY_RUN("./app")), "function"));
	assert_has_line(leaking_frame_of_run(
		SHELL("DEBUGINFOD_URLS=file://$PWD/server DEBUGINFOD_CACHE_PATH=$PWD/cache exec \"$MEMSPY\" "
		      "run -o " RECORDING " ./app")));
}

TEST(a_recording_opens_where_the_binaries_are_gone)
{
	FINISH(START("cp", puppet_path(), "app"), 0);
	leaking_frame_of_run(MEMSPY_RUN("./app"));
	FINISH(START("rm", "app"), 0);
	assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str, "leak_blocks  ");
}

static struct process *start_and_replace(const char *prefix)
{
	FINISH(SHELL("cp \"$MEMSPY\" . && cp '%s' app && cp $(cc -print-file-name=libc.so.6) . && chmod 777 .",
		     puppet_path()),
	       0);
	struct process *puppet = puppet_ready(SHELL("exec %s env LD_LIBRARY_PATH=. ./app", prefix));
	FINISH(SHELL("rm app libc.so.6 && cp /bin/sh app && cp $(cc -print-file-name=libm.so.6) libc.so.6"), 0);
	return puppet;
}

TEST(files_that_were_replaced_on_disk_are_not_mistaken)
{
	struct process *puppet = start_and_replace("");
	assert_has_line(leaking_frame(memspy_attach(puppet->pid, NULL), puppet));
	puppet_assert_unharmed(puppet);
}

TEST(without_root_a_deleted_library_is_read_from_memory)
{
	require(NOBODY "true && ! grep -qs '[123]' /proc/sys/kernel/yama/ptrace_scope",
		"root, and Yama to be off");
	struct process *puppet = start_and_replace(NOBODY);
	struct process *spy = SHELL("exec " NOBODY "./memspy attach -o " RECORDING " %d", puppet->pid);
	assert_true(process_await_error(spy, "memspy: attached"));
	assert_has_line(leaking_frame(spy, puppet));
	puppet_assert_unharmed(puppet);
}

TEST(a_container_has_its_own_files_and_ids)
{
	require("unshare -mpf --mount-proc true", "CAP_SYS_ADMIN");
	split_off_symbols(puppet_with_build_id());
	const char *id = build_id();
	file_write("inside.sh",
		   text_of("set -e; mkdir -p root/usr/lib/debug/.build-id/%.2s root/proc; mount -t proc none "
			   "root/proc\n"
			   "mv symbols root/usr/lib/debug/.build-id/%.2s/%s.debug; mv app root\n"
			   "cp --parents -L $(ldd root/app | grep -o '/[^ ]*') root; exec chroot root /app",
			   id, id, id + 2));
	struct process *box = puppet_ready(START("unshare", "-mpf", "sh", "inside.sh"));
	assert_int_equal(puppet_ask(box, "pid"), 1);
	pid_t pid =
		(pid_t)strtol(file_text(text_of("/proc/%d/task/%d/children", box->pid, box->pid)), NULL, 10);
	struct process *spy = memspy_attach(pid, NULL);
	puppet_do(box, "threads 2 1 inner");
	const json_t *frame = leaking_frame(spy, box);
	assert_has_line(frame);
	assert_string_equal(string_at(frame, "module"), "/app");
	assert_int_equal(number_at(REPORT(RECORDING), "threads.0.tid"), pid);
	assert_string_equal(string_at(REPORT(RECORDING), "threads.1.name"), "inner");
	puppet_assert_unharmed(box);
}

/** The return addresses of the stopped @pid, from the caller of the function that stopped it outward. */
static const char *stack_by_libunwind(pid_t pid, size_t wanted)
{
	assert_int_equal(ptrace(PTRACE_SEIZE, pid, 0, 0), 0);
	assert_int_equal(waitpid(pid, NULL, __WALL), pid);
	unw_addr_space_t space = unw_create_addr_space(&_UPT_accessors, 0);
	void *context = _UPT_create(pid);
	unw_cursor_t cursor;
	assert_int_equal(unw_init_remote(&cursor, space, context), 0);
	g_autoptr(GPtrArray) pcs = g_ptr_array_new();
	for (unw_word_t pc = 0; unw_step(&cursor) > 0 && unw_get_reg(&cursor, UNW_REG_IP, &pc) == 0;)
		g_ptr_array_add(pcs, GSIZE_TO_POINTER(pc));
	_UPT_destroy(context);
	unw_destroy_addr_space(space);
	ptrace(PTRACE_DETACH, pid, 0, 0);
	assert_true(pcs->len > wanted);
	const char *text = "";
	for (size_t i = pcs->len - wanted; i < pcs->len; i++)
		text = text_of("%s %03zx", text, (GPOINTER_TO_SIZE(pcs->pdata[i]) - 1) % 4096);
	return text;
}

TEST(libunwind_finds_the_same_frames)
{
	// The shell stops itself from deep inside its own evaluator, where it has just allocated.
	struct process *shell =
		puppet_ready(SHELL("echo ready; read line; f() { if true; then g; fi; };"
				   "g() { for i in 1; do eval 'x=%0777d; kill -STOP $$'; done; }; f",
				   0));
	struct process *spy = memspy_attach(shell->pid, NULL);
	process_send(shell, "");
	int snapshots = 0;
	await((memspy_snapshot(spy, ++snapshots),
	       strstr(file_text(text_of("/proc/%d/syscall", shell->pid)), "62 ")));
	memspy_detach(spy);
	await(process_state(shell->pid) == 'T');
	json_t *report = REPORT("--by", "largest", RECORDING), *site = NULL, *frame = NULL;
	enum { SHARED_FRAMES = 12 };
	const char *theirs = stack_by_libunwind(shell->pid, SHARED_FRAMES);
	size_t i = 0, agreeing = 0;
	json_array_foreach (value_at(report, "sites"), i, site) {
		const char *ours = "";
		for (size_t depth = 0; (frame = frame_of(report, site, depth)); depth++)
			if (!json_is_true(value_at(frame, "inlined")))
				ours = text_of("%s %03lx", ours,
					       strtoul(string_at(frame, "offset"), NULL, 16) % 4096);
		agreeing += g_str_has_suffix(ours, theirs) != 0;
	}
	assert_true(agreeing > 0);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(inlined_calls_have_their_own_lines),
		CASE(long_templates_are_shortened_in_text_alone),
		CASE(an_uncovered_address_is_module_and_offset),
		CASE(a_debug_link_is_followed_unless_it_is_stale),
		CASE(constraints_and_modules_leave_a_name_readable),
		CASE(a_label_starts_outside_the_standard_library),
		CASE(with_no_build_id_a_debug_file_needs_the_same_code_or_a_link),
		CASE(a_debug_file_names_and_finds_the_allocator),
		CASE(mini_debug_info_gives_names),
		CASE(debuginfod_is_asked_only_if_the_environment_says_so),
		CASE(a_recording_opens_where_the_binaries_are_gone),
		CASE(files_that_were_replaced_on_disk_are_not_mistaken),
		CASE(without_root_a_deleted_library_is_read_from_memory),
		CASES_FOR_BOTH_PROBES(a_container_has_its_own_files_and_ids),
		CASES_FOR_BOTH_PROBES(libunwind_finds_the_same_frames),
	};
	return RUN_CASES(cases);
}
