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

TEST(a_process_is_found_by_a_name_that_only_it_has)
{
	const char *name = text_of("only-%d", getpid());
	struct process *puppet = puppet_start(puppet_path());
	puppet_do(puppet, "rename %s", name);
	assert_int_equal(number_at(SNAPSHOT(name), "process.pid"), puppet->pid);
	puppet_do(puppet_start(puppet_path()), "rename %s", name);
	assert_refusal(MEMSPY("attach", name), 125, text_of("%d", puppet->pid));
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(uninstall_removes_what_install_has_put_in),
		CASE(the_package_names_its_libraries),
		CASE(the_tarball_needs_no_library_and_changes_no_variable),
		CASE(each_shell_completes_every_option),
		CASE(a_process_is_found_by_a_name_that_only_it_has),
	};
	return RUN_CASES(cases);
}
