/* Each mistake gets one clear line and the documented status, and leaves the target and existing files alone. */
#include "support/support.h"

static void assert_only_the_old_file_is_there(void)
{
	assert_string_equal(FINISH(START("ls"), 0)->out->str, RECORDING "\n");
	assert_string_equal(file_text(RECORDING), "older");
}

TEST(misuse_is_explained)
{
	static const struct {
		const char *arguments, *cause;
	} mistakes[] = {
		{ "", "a command is needed" },
		{ "rnu true", "unknown command 'rnu'" },
		{ "run", "usage: memspy run" },
		{ "run --frob true", "unknown option --frob" },
		{ "run -x true", "unknown option -x" },
		{ "run --batch=1 true", "--batch takes no value" },
		{ "run --interval", "--interval needs a value" },
		{ "run --interval 5x true", "'5x' is not a time" },
		{ "run --duration 0 true", "not between 1 ms and" },
		{ "run --probes hop true", "not one of jump, break" },
		{ "run -o '' true", "the file name is empty" },
		{ "run --debug-file absent true", "cannot read absent" },
		{ "run --debug-file /dev/null true", "not an ELF file" },
		{ "attach", "usage: memspy attach" },
		{ "attach 1 2", "usage: memspy attach" },
		{ "attach no-such-name", "no-such-name" },
		{ "attach 0", "not a process id" },
		{ "attach 99999999999", "not a process id" },
		{ "report --top 0 x", "not a number of sites" },
		{ "report --by size x", "not one of live, total" },
		{ "run --intervl 1s true", "did you mean --interval" },
		{ "run --sample 0 true", "--sample" },
		{ "run --sample 1M --leaks true", "every block" },
		{ "run --sample 1M --probes break true", "jump probes" },
		{ "run --max-peak 1Q true", "'1Q' is not a size" },
		{ "run --stop-when 'size<1' true", "size<1" },
		{ "run --stop-when op=prge true", "prge" },
		{ "run --gdb true", "--gdb needs --stop-when" },
		{ "run --suppressions absent true", "absent" },
		{ "run --pool 'free=f(ptr)' true", "has no alloc function" },
		{ "run --pool 'alloc=f(bytes)' true", "bytes" },
		{ "diff", "usage: memspy diff" },
		{ "report --format xml x", "not one of text, json" },
		{ "report --snapshot -1 x", "not a snapshot's number" },
		{ "report \"$(printf 'a\\033[2J\\nb')\"", "cannot read a\\x1b[2J\\x0ab" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(mistakes); i++)
		assert_refusal(SHELL("\"$MEMSPY\" %s", mistakes[i].arguments), 125, mistakes[i].cause);
	assert_string_equal(FINISH(START("ls"), 0)->out->str, "");
}

TEST(every_option_is_in_the_man_page)
{
	g_autoptr(GString) page = g_string_new(file_text(source_path("../man/memspy.1")));
	g_string_replace(page, "\\-", "-", 0);
	const char *help = FINISH(SHELL("for c in $(\"$MEMSPY\" --help | awk '/^  memspy/ {print $2}'); do "
					"\"$MEMSPY\" $c --help; done |"
					"grep -oE '^  (-., |    )--[a-z-]+' | grep -oE -- '--.*'"),
				  0)
				   ->out->str;
	assert_true(count_lines(help) > 20);
	g_auto(GStrv) options = g_strsplit(help, "\n", -1);
	for (char **option = options; *option; option++)
		assert_contains(page->str, *option);
	assert_contains(FINISH(MEMSPY("--version"), 0)->out->str, "memspy 0.");
}

TEST(a_program_that_cannot_run_gives_126_or_127)
{
	file_write(RECORDING, "older");
	assert_refusal(MEMSPY_RUN("no-such-program"), 127, "cannot run no-such-program: No such file");
	assert_refusal(MEMSPY("run", "./absent"), 127, "No such file");
	assert_refusal(MEMSPY_RUN(text_of("./%s", RECORDING)), 126, "Permission denied");
	assert_refusal(MEMSPY_RUN("/"), 126, "cannot run /");
	assert_only_the_old_file_is_there();
}

TEST(a_foreign_program_is_not_fed_to_a_shell)
{
	FINISH(SHELL("cp '%s' foreign && printf '\\267' | dd of=foreign bs=1 seek=18 conv=notrunc",
		     puppet_path()),
	       0);
	require("! ./foreign </dev/null 2>&1 | grep -q qemu", "no emulator for other processors");
	assert_refusal(MEMSPY_RUN("./foreign"), 126, "for another processor");
	FINISH(SHELL("echo 'exit 3' >script && chmod +x script"), 0);
	FINISH(MEMSPY_RUN("./script"), 3);
}

TEST(a_pid_that_is_no_living_process_is_refused)
{
	const char *program = puppet_path();
	file_write(RECORDING, "older");
	struct process *puppet = puppet_start(program);
	process_send(puppet, "wait -1");
	assert_refusal(MEMSPY("attach", "-o", RECORDING, process_expect(puppet, "waiting ")), 125,
		       text_of("thread of process %d", puppet->pid));
	process_send(puppet, "exit 0");
	await(process_state(puppet->pid) == 'Z' &&
	      strcmp(process_status_field(puppet->pid, "Threads"), "1") == 0);
	assert_refusal(MEMSPY("attach", "-o", RECORDING, text_of("%d", puppet->pid)), 125, "has ended");
	assert_refusal(MEMSPY("attach", "-o", RECORDING, "2147483647"), 125, "there is no process 2147483647");
	assert_only_the_old_file_is_there();
}

TEST(a_32_bit_program_is_refused)
{
	const char *program = build("fixtures/bare.c", BARE_BUILD " -m32 -fno-pie");
	require(text_of("'%s' </dev/null", program), "a kernel that runs 32-bit programs");
	file_write(RECORDING, "older");
	struct process *target = puppet_start(program), *spy = MEMSPY_RUN(program);
	assert_refusal(spy, 125, "32-bit");
	assert_refusal(MEMSPY("attach", "-o", RECORDING, text_of("%d", target->pid)), 125, "32-bit");
	assert_string_equal(spy->out->str, "");
	FINISH(target, 0);
	assert_only_the_old_file_is_there();
	// Once a program has begun, it is left to finish.
	spy = FINISH(MEMSPY_RUN("sh", "-c", text_of("exec '%s'", program)), 125);
	assert_string_equal(spy->out->str, "ready\n");
	assert_contains(spy->err->str, "32-bit");
}

TEST(no_allocator_is_no_all_clear)
{
	const char *programs[] = { build("fixtures/bare.c", BARE_BUILD),
				   build("fixtures/puppet.c", PUPPET_BUILD " -static -s") };
	for (size_t i = 0; i < G_N_ELEMENTS(programs); i++) {
		file_write(RECORDING, "older");
		struct process *target = puppet_start(programs[i]);
		assert_refusal(MEMSPY("attach", "-o", RECORDING, text_of("%d", target->pid)), 125,
			       "no allocator found");
		struct process *spy = MEMSPY_RUN(programs[i]);
		assert_refusal(spy, 125, "its heap was not measured");
		assert_string_equal(spy->out->str, "ready\n");
		assert_only_the_old_file_is_there();

		unlink(RECORDING);
		assert_refusal(i ? MEMSPY_RUN(programs[i])
				 : MEMSPY("attach", "-o", RECORDING, text_of("%d", target->pid)),
			       125, "its mappings are in " RECORDING);
		FINISH(target, 0);
		assert_null(value_at(REPORT(RECORDING), "totals"));
		const char *text = FINISH(MEMSPY("report", RECORDING), 0)->out->str;
		assert_contains(text, "NOT MEASURED");
		assert_contains(text, "[stack]");
	}
}

TEST(an_entry_that_cannot_take_a_jump_is_named)
{
	struct process *spy = MEMSPY_RUN(build("corpus/awkward_entries.c", "cc -O2 -g {src} -o {out}"));
	assert_refusal(spy, 125, "cannot put a jump probe on free in ");
	assert_contains(spy->err->str, "--probes=break");
	assert_string_equal(spy->out->str, "");
}

TEST(an_unwritable_output_is_found_first)
{
	struct process *puppet = puppet_start(puppet_path());
	FINISH(START("mkfifo", "fifo"), 0);
	await(process_state(puppet->pid) == 'S');
	const char *switches = process_status_field(puppet->pid, "voluntary_ctxt_switches");
	const char *outputs[] = { "absent/out", ".", "/dev/full", "fifo" };
	for (size_t i = 0; i < G_N_ELEMENTS(outputs); i++) {
		const char *cause = text_of("cannot write %s: ", outputs[i]);
		assert_refusal(MEMSPY("attach", "-o", outputs[i], text_of("%d", puppet->pid)), 125, cause);
		assert_refusal(MEMSPY("run", "-o", outputs[i], "touch", "ran"), 125, cause);
	}
	assert_string_equal(process_status_field(puppet->pid, "voluntary_ctxt_switches"), switches);
	assert_int_not_equal(access("ran", F_OK), 0);

	struct process *spy = memspy_attach(puppet->pid, NULL);
	assert_refusal(MEMSPY_RUN("true"), 125, "another memspy is writing it");
	memspy_detach(spy);
	assert_int_equal(number_at(REPORT(RECORDING), "process.pid"), puppet->pid);
}

TEST(a_damaged_recording_is_explained)
{
	struct process *spy = RUN_PUPPET(puppet_path());
	puppet_do(spy, "leak 1 10");
	memspy_snapshot(spy, 1);
	puppet_do(spy, "leak 1 10");
	FINISH(spy, 0);
	FINISH(SHELL("poke() { cp " RECORDING
		     " $1; printf \"$3\" | dd of=$1 bs=1 seek=$2 conv=notrunc; }; : >empty;"
		     "head -c 10 " RECORDING " >header; head -c 20 " RECORDING " >bare; head -c 60 " RECORDING
		     " >first;"
		     "head -c -9 " RECORDING " >last; poke newer 16 '\\11'; poke early 90 XXXX;"
		     "poke late $(($(stat -c%%s " RECORDING ") - 30)) XXXX; cat " RECORDING
		     " /etc/passwd >tail"),
	       0);
	static const char *const causes[][2] = {
		{ "absent", "No such file" },
		{ ".", "Is a directory" },
		{ "empty", "it is empty" },
		{ "/etc/passwd", "not a memspy recording" },
		{ "/dev/zero", "not a memspy recording" },
		{ "header", "cut short" },
		{ "bare", "no snapshot" },
		{ "first", "cut short" },
		{ "newer", "version 9, from a newer memspy" },
		{ "early", "snapshot 0 is corrupt" },
		{ "late", "--snapshot 0 reads" },
		{ "tail", "--snapshot 1 reads" },
	};
	file_write("report.txt", "older");
	for (size_t i = 0; i < G_N_ELEMENTS(causes); i++)
		assert_refusal(MEMSPY("report", "-o", "report.txt", causes[i][0]), 125, causes[i][1]);
	assert_refusal(MEMSPY("report", "--snapshot", "2", RECORDING), 125, "the last is 1");
	assert_refusal(MEMSPY("report", "-o", RECORDING, RECORDING), 125, "is a recording");
	assert_string_equal(file_text("report.txt"), "older");

	assert_int_equal(number_at(REPORT("--snapshot", "0", "late"), "totals.live_bytes"), 10);
	assert_refusal(MEMSPY("report", "last"), 0, "last is cut short; snapshot 0 is its last whole one");
	assert_true(json_is_true(value_at(REPORT("last"), "snapshot.recording_cut_short")));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(misuse_is_explained),
		CASE(every_option_is_in_the_man_page),
		CASE(a_program_that_cannot_run_gives_126_or_127),
		CASE(a_foreign_program_is_not_fed_to_a_shell),
		CASE(a_pid_that_is_no_living_process_is_refused),
		CASE(a_32_bit_program_is_refused),
		CASE(no_allocator_is_no_all_clear),
		CASE(an_entry_that_cannot_take_a_jump_is_named),
		CASE(an_unwritable_output_is_found_first),
		CASE(a_damaged_recording_is_explained),
	};
	return RUN_CASES(cases);
}
