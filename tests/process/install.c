/* The installed forms of memspy, and its completions. */
#include "support/support.h"

static void make(const char *arguments)
{
	require("! grep -q __asan_init \"$MEMSPY\"", "a build without a sanitizer");
	// The binary under test stands in for a build.
	FINISH(SHELL("mkdir -p built && cp \"$MEMSPY\" built && MAKEFLAGS= make -C '%s' MAKE=\"make -o "
		     "$PWD/built/memspy\" -o \"$PWD/built/memspy\" BUILD=\"$PWD/built\" %s",
		     source_path(".."), arguments),
	       0);
}

static void assert_profiles(const char *memspy)
{
	FINISH(SHELL("echo 'leak 3 100' | %s run --batch -o " RECORDING " '%s'", memspy, puppet_path()), 0);
	assert_contains(FINISH(SHELL("%s report " RECORDING, memspy), 0)->out->str, "300 B live");
}

TEST(uninstall_removes_what_install_has_put_in)
{
	make("install DESTDIR=\"$PWD/a root\" PREFIX=/opt");
	assert_profiles("'a root/opt/bin/memspy'");
	assert_int_equal(count_lines(FINISH(START("find", "a root", "-type", "f"), 0)->out->str), 7);
	make("uninstall DESTDIR=\"$PWD/a root\" PREFIX=/opt");
	assert_string_equal(FINISH(START("find", "a root", "-type", "f"), 0)->out->str, "");
}

TEST(the_package_names_its_libraries)
{
	require("command -v dpkg-shlibdeps", "dpkg-dev");
	make("deb");
	assert_contains(
		FINISH(SHELL("dpkg-deb -x built/*.deb root && dpkg-deb -f built/*.deb Depends"), 0)->out->str,
		"libdw1");
	assert_profiles("root/usr/bin/memspy");
}

TEST(the_tarball_needs_no_library_and_changes_no_variable)
{
	make("portable");
	FINISH(SHELL("mkdir 'any: where' && tar -C 'any: where' --strip-components=1 -xf built/*.tar.gz && ln "
		     "-s "
		     "'any: where/bin/memspy' link"),
	       0);
	assert_profiles("./link");
	assert_string_equal(
		FINISH(START("env", "-i", "A=1", "./link", "run", "--batch", "/usr/bin/env"), 0)->out->str,
		"A=1\n");
	const char *code =
		FINISH(START("./link", "run", "--batch", "sh", "-c", "grep 'r-xp.*/' /proc/$PPID/maps"), 0)
			->out->str;
	assert_contains(code, "any: where/lib/libc.so");
	assert_lacks(code, " /usr/");
}

TEST(each_shell_completes_every_option)
{
	static const char *const shells[] = { "bash", "zsh", "fish" };
	g_auto(GStrv) options =
		g_strsplit(FINISH(SHELL("for c in run snapshot report diff; do \"$MEMSPY\" $c --help; done | "
					"sed -nE 's/^  (-., |    )--([a-z-]+).*/\\2/p'"),
				  0)
				   ->out->str,
			   "\n", -1);
	assert_true(g_strv_length(options) > 30);
	for (size_t i = 0; i < G_N_ELEMENTS(shells); i++) {
		FINISH(SHELL("\"$MEMSPY\" completion %s >script.%s && HOME=$PWD %s -n script.%s", shells[i],
			     shells[i], shells[i], shells[i]),
		       0);
		for (char **option = options; *option; option++)
			assert_contains(file_text(text_of("script.%s", shells[i])), *option);
	}
	const char *pid = text_of("%d", puppet_start(puppet_path())->pid);
	const char *bash = ". ./script.bash; COMP_WORDS=(memspy \"$@\"); COMP_CWORD=$#; _memspy memspy "
			   "\"${COMP_WORDS[-1]}\" \"${COMP_WORDS[-2]}\"; echo \"${COMPREPLY[@]}\"";
	assert_string_equal(FINISH(START("bash", "-c", bash, "bash", "report", "--format", "pp"), 0)->out->str,
			    "pprof\n");
	assert_contains(FINISH(START("bash", "-c", bash, "bash", "attach", ""), 0)->out->str, pid);
	assert_contains(
		FINISH(SHELL("HOME=$PWD fish -c 'source script.fish; complete -C \"memspy attach \"'"), 0)
			->out->str,
		pid);
}

TEST(zsh_completes_a_process_at_its_prompt)
{
	const char *pid = text_of("%d", puppet_start(puppet_path())->pid);
	FINISH(SHELL("\"$MEMSPY\" completion zsh >_memspy"), 0);
	file_write(".zshrc", "fpath=($PWD $fpath); autoload compinit; compinit -u -D; LISTMAX=100000\n"
			     "zle-line-init() { echo ready }; zle -N zle-line-init\n");
	struct process *shell = SHELL("ZDOTDIR=$PWD TERM=dumb exec script -qc 'zsh -i' /dev/null");
	process_expect(shell, "ready");
	process_send(shell, "memspy attach \t\025exit");
	assert_contains(FINISH(shell, 0)->out->str, pid);
}

TEST(help_has_examples_and_a_slip_gets_a_suggestion)
{
	static const char *const commands[] = { "run", "attach", "snapshot", "report", "view", "diff" };
	for (size_t i = 0; i < G_N_ELEMENTS(commands); i++)
		assert_contains(strstr(FINISH(MEMSPY(commands[i], "--help"), 0)->out->str, "\nExamples:"),
				text_of("memspy %s ", commands[i]));
	assert_refusal(MEMSPY("atach", "name"), 125, "did you mean 'memspy attach'");
}

TEST(a_process_is_found_by_a_name_that_only_it_has)
{
	const char *name = text_of("only-%d", getpid());
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "rename %s", name);
	assert_int_equal(number_at(SNAPSHOT(name), "process.pid"), puppet->pid);
	puppet_do(puppet_start(puppet_path()), "rename %s", name);
	assert_refusal(MEMSPY("attach", name), 125, text_of("%d", puppet->pid));
}

TEST(every_compiler_line_has_the_users_compiler_and_flags)
{
	require_plain_build();
	static const char *const compilers[] = { "gcc", "clang-22" };
	for (size_t i = 0; i < 2 * G_N_ELEMENTS(compilers); i++) {
		// Packagers give them in the environment, and people as arguments.
		const char *compiler = compilers[i / 2],
			   *settings = text_of("CC=%s CFLAGS=-DUSER_C CPPFLAGS=-DUSER_CPP LDFLAGS=-Luser_ld",
					       compiler);
		// Under -n, make still runs itself, so that one is told to do nothing.
		g_auto(GStrv) lines = g_strsplit(
			FINISH(SHELL("MAKEFLAGS= %s make -n -C '%s' BUILD=\"$PWD/built\" MAKE=true VERSION=0 "
				     "%s all portable",
				     i % 2 ? settings : "", source_path(".."), i % 2 ? "" : settings),
			       0)
				->out->str,
			"\n", -1);
		int compiled = 0, linked = 0;
		for (char **line = lines; *line; line++) {
			if (!strstr(*line, " -o ") || g_str_has_prefix(*line, "strip ") ||
			    strstr(*line, "recorder.ld"))
				continue;
			assert_true(g_str_has_prefix(*line, text_of("%s ", compiler)));
			if (strstr(*line, " -c src/recorder/")) {
				assert_lacks(*line, "USER");
			} else if (!strstr(*line, ".S -o ")) {
				assert_contains(*line, " -DUSER_C ");
				if (strstr(*line, ".c "))
					assert_contains(*line, " -DUSER_CPP ");
				if (!strstr(*line, " -c "))
					assert_contains(*line, " -Luser_ld ");
				++*(strstr(*line, " -c ") ? &compiled : &linked);
			}
		}
		assert_true(compiled > 100);
		assert_int_equal(linked, 2);
	}
}

TEST(an_old_compiler_is_refused_by_name)
{
	require_plain_build();
	assert_contains(
		FINISH(SHELL("MAKEFLAGS= make -C '%s' BUILD=\"$PWD/built\" CC='gcc -U__GNUC__ -D__GNUC__=15'",
			     source_path("..")),
		       2)
			->err->str,
		"needs GCC 16");
}

/** Under a hook, variables point git to the repository that is being tested. */
#define GIT "unset $(git rev-parse --local-env-vars) && git "

/** It builds what has been committed, with clang, since the other tests have gcc's build. */
TEST(a_clone_builds_and_runs)
{
	require_plain_build();
	require(text_of("cd '%s' && [ -e .git ] && " GIT "rev-parse HEAD", source_path("..")),
		"a git checkout");
	FINISH(SHELL(GIT "clone -q --depth 1 \"file://$(realpath '%s')\" clone", source_path("..")), 0);
	// Each line renews the deadline, which a whole build could miss on a loaded machine.
	struct process *building = SHELL("MAKEFLAGS= make -C clone -j2 CC=clang-22 CFLAGS=-O0 SANITIZE= "
					 "BUILD=build; echo \"status $?\"");
	while (!g_str_has_prefix(process_expect(building, ""), "status "))
		continue;
	assert_contains(FINISH(building, 0)->out->str, "\nstatus 0\n");
	assert_profiles("clone/build/memspy");
	assert_string_equal(FINISH(SHELL(GIT "-C clone status --short"), 0)->out->str, "");
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(uninstall_removes_what_install_has_put_in),
		CASE(the_package_names_its_libraries),
		CASE(the_tarball_needs_no_library_and_changes_no_variable),
		CASE(each_shell_completes_every_option),
		CASE(zsh_completes_a_process_at_its_prompt),
		CASE(help_has_examples_and_a_slip_gets_a_suggestion),
		CASE(a_process_is_found_by_a_name_that_only_it_has),
		CASE(every_compiler_line_has_the_users_compiler_and_flags),
		CASE(an_old_compiler_is_refused_by_name),
		CASE(a_clone_builds_and_runs),
	};
	return RUN_CASES(cases);
}
