/* What the dashboard's views show, and the keys that move in them. A recording keeps the figures still. */
#include "support/terminal.h"

/** Opens the dashboard on a recording of @commands, which are one to a line. */
static void view_puppet(const char *path, const char *option, const char *commands)
{
	struct process *puppet = puppet_start(path), *spy = memspy_attach(puppet->pid, option);
	for (const char *at = commands; *at; at = strchr(at, '\n') + 1)
		puppet_do(puppet, "%.*s", (int)strcspn(at, "\n"), at);
	memspy_detach(spy);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("TOP SITES");
}

/** The first has 60 KiB, and each of the others 2 KiB less. */
static void view_thirty_sites(void)
{
	const char *commands = "";
	for (int depth = 1; depth <= 30; depth++)
		commands = text_of("%sdescend %d %d\n", commands, depth, depth * 1024);
	view_puppet(puppet_path(), NULL, commands);
	press("2", " 1/30");
}

static void await_choice(int place)
{
	await_screen(text_of(" %d/30", place));
	await_match(text_of("^ +%d\\.0 KiB +\\S+ KiB +2  leak_blocks(?s:.*)^%d\\.0 KiB live", 62 - 2 * place,
			    62 - 2 * place));
}

TEST(keys_and_the_mouse_move_the_choice)
{
	static const struct {
		const char *keys;
		int place;
	} steps[] = {
		{ "j", 2 },         { "Down", 3 },      { "k", 2 },      { "Up", 1 },
		{ "k Up j", 2 },    { "PageDown", 13 }, { "Space", 24 }, { "C-f", 30 },
		{ "PageUp", 19 },   { "b", 8 },         { "C-b", 1 },    { "End", 30 },
		{ "j Down k", 29 }, { "Home", 1 },      { "G", 30 },     { "g", 1 },
	};
	view_thirty_sites();
	for (size_t i = 0; i < G_N_ELEMENTS(steps); i++) {
		press(steps[i].keys, "");
		await_choice(steps[i].place);
	}
	use_mouse(MOUSE_WHEEL_DOWN, 9, 9);
	await_choice(4);
	use_mouse(MOUSE_WHEEL_UP, 9, 9);
	await_choice(1);
	use_mouse(MOUSE_CLICK, 9, 9);
	await_choice(5);
	use_mouse(MOUSE_CLICK, 9, 9);
	await_screen("STACK");
	await_screen("52.0 KiB live");
	press("End", "LARGEST LIVE BLOCKS");
	press("'?'", "go to a view");
	press("Escape", "LARGEST LIVE BLOCKS");
	press("Home", "52.0 KiB live");
	use_mouse(MOUSE_CLICK, 2, 24);
	await_choice(5);
	press("Tab Tab", "COMMITTED");
	press("BTab BTab BTab", "TOP SITES");
}

TEST(long_lines_move_sideways_and_a_larger_screen_shows_more)
{
	static const char *const pairs[][2] = { { "l", "h" }, { "Right", "Left" } };
	view_thirty_sites();
	for (size_t i = 0; i < G_N_ELEMENTS(pairs); i++) {
		press(pairs[i][0], "\nTOTAL      CALLS  SITE");
		press(pairs[i][1], "\n      LIVE      TOTAL");
	}
	press("-N 100 l", "");
	press("j", " 2/30");
	await_match("^.{78}[^…]{2}$(?s:.*)^─");
	press("-N 100 h", "LIVE      TOTAL");
	FINISH(SHELL(TMUX "resize-window -x 160 -y 60"), 0);
	await_match("LARGEST +PEAK +TEMPORARY(?s:.*)^ +2\\.0 KiB");
}

TEST(sites_sort_by_every_counter)
{
	static const struct {
		const char *key, *title,
			*leader; /* NULL where it is up to the allocator, or to when the first snapshot fell */
	} orders[] = {
		{ "live", "by live bytes", "leak_blocks" },
		{ "total", "by bytes allocated in all", "regrow_block" },
		{ "calls", "by number of allocations", "leak_others" },
		{ "largest", "by largest block", "grow_block" },
		{ "peak", "by peak bytes", "leak_blocks" },
		{ "temporary", "by number of temporaries", "churn_blocks" },
		{ "growth", "by growth since", NULL },
		{ "resident", "by resident bytes", NULL },
		{ "pinned", "by pinned bytes", NULL },
		{ "lost", "by unreachable bytes", NULL },
	};
	view_puppet(puppet_of(state), "--leaks",
		    "leak 600 10000\nrelease 500\nregrow 1000 50000\nleak-others 3000 16\ngrow 2 "
		    "1000000\nchurn 2000 8\n");
	press("2", "5 sites by");
	for (size_t i = 0; i < G_N_ELEMENTS(orders); i++) {
		await_screen(orders[i].title);
		g_autofree char *column = g_ascii_strup(orders[i].key, -1);
		if (orders[i].leader)
			await_match(text_of("SITE\n.*  %s ", orders[i].leader));
		const json_t *report = REPORT("--by", orders[i].key, RECORDING);
		const char *rows = text_of("%s .*SITE", column);
		for (size_t site = 0; site < json_array_size(value_at(report, "sites")); site++)
			rows = text_of(
				"%s\n.* %s .*", rows,
				string_at(frame_of(report, value_at(report, text_of("sites.%zu", site)), 0),
					  "function"));
		await_match(rows);
		press("'>'", "");
	}
	await_screen(orders[0].title);
	press("'<'", orders[G_N_ELEMENTS(orders) - 1].title);
}

TEST(trees_add_up_and_fold)
{
	view_puppet(puppet_of(state), NULL,
		    "leak 3 1024\ndescend 1 2048\ndescend 2 1024\nleak-others 1 1024\n");
	press("2 t", "WHAT CALLS IT\n"
		     "   9.0 KiB  90.0%  ▾ leak_blocks\n"
		     "   6.0 KiB  60.0%    ▾ descend\n"
		     "   6.0 KiB  60.0%      ▾ descend\n"
		     "   4.0 KiB  40.0%        ▾ obey\n");
	press("Enter", "   9.0 KiB  90.0%  ▸ leak_blocks\n"
		       "   1.0 KiB  10.0%  ▸ leak_others\n\n");
	press("j Enter", "   1.0 KiB  10.0%  ▾ leak_others\n"
			 "   1.0 KiB  10.0%    ▾ obey\n");
	press("t", "WHAT IT CALLS");
	await_screen("  10.0 KiB 100.0%  ▾ obey\n"
		     "   6.0 KiB  60.0%    ▾ descend\n");
	await_screen("   3.0 KiB  30.0%      leak_blocks\n"
		     "   1.0 KiB  10.0%      leak_others\n");
	press("Enter", "  10.0 KiB 100.0%  ▸ _start\n\n");
	press("t", "CALLS  SITE");
}

TEST(a_live_site_has_its_stack_sizes_ages_threads_and_blocks)
{
	struct process *puppet = attach_to_puppet(puppet_of(state), "");
	puppet_do(puppet, "leak 2 3072");
	puppet_do(puppet, "leak 1 100");
	await_screen("3  leak_blocks");
	FINISH(SHELL(TMUX "resize-window -x 200 -y 40"), 0);
	press("Enter", "newest live block");
	await_match("STACK\n +leak_blocks .*puppet\\.c:\\d+\n +obey .*puppet\\.c:\\d+");
	await_match("SIZE UP TO +CALLS\n +128 B +1 .*\n +4\\.0 KiB +2 ");
	await_match(text_of("MADE BY THREAD\n +6\\.1 KiB +3  %d$", puppet->pid));
	await_match(text_of(
		"AGE  LARGEST LIVE BLOCKS(\n +(3\\.0 KiB|100 B) +[0-9.]+ m?s  0x[0-9a-f]+  thread %d){3}",
		puppet->pid));
}

/** Waits until the log has some rows, and none but those of @arena and @operation, which are patterns. */
static void await_log(const char *arena, const char *operation)
{
	await_match(text_of("CALLED BY\n( +[0-9.]+s %s +%s +\\S+ ok +\\w+ .*\n)+\n*─", arena, operation));
}

TEST(activity_filters_by_arena_operation_and_text)
{
	bool is_glibc = strcmp(allocator_of(state), "glibc") == 0;
	const char *release = is_glibc ? "dalloc" : "purge_forced";
	// With one processor, jemalloc would have one arena.
	g_setenv("MALLOC_CONF", "narenas:2,oversize_threshold:0,dirty_decay_ms:0", true);
	view_puppet(puppet_of(state), NULL, "threads 1 100000 worker\nchurn 1 100000000\n");
	g_unsetenv("MALLOC_CONF");
	const char *second = text_of("%s 1", allocator_of(state)),
		   *large = is_glibc ? "glibc mmap" : "jemalloc 0";
	press("5", "all arenas, all operations");
	await_match(text_of("CALLED BY\n.* %s +%s ", large, release));
	press("a a", text_of("%s, all operations", second));
	await_log(second, "\\w+");
	press("o", text_of("%s, alloc\n", second));
	await_log(second, "alloc");
	press("o o", "Nothing in the log matches");
	await_match("^Listed below +0  ▁+$");
	press("Escape", "all arenas, all operations");
	press(is_glibc ? "o o" : "-N 7 o", text_of("all arenas, %s\n", release));
	await_log("\\w+ \\w+", release);
	press("Escape", "all arenas, all operations");
	press("/ leak_oth Enter", "matching leak_oth");
	await_match("CALLED BY\n(.* calloc < leak_oth.*\n)+\n*─");
	await_match("^Listed below +[1-9]\\d*  .*▇");
	press("Enter", "Esc back");
	await_match("CALLED BY\n.*\n\nSystem call(?s:.*)leak_others .*\n +named ");
	press("Escape", "matching leak_oth");
	press("4 j a", text_of("Newest first: %s,", second));
}

TEST(an_arena_has_pages_and_size_classes)
{
	view_puppet(puppet_of(state), NULL, "leak-others 2000 1024\nleak 1 1024\n");
	press("4", "# live");
	await_match(text_of("^%s 0 +([0-9.]+ MiB +){3}2\\.\\d MiB", allocator_of(state)));
	await_match("^    .*#{20}");
	await_match(strcmp(allocator_of(state), "glibc") == 0
			    ? "^ +1\\.\\d KiB +2,001 "
			    : "^ +1\\.0 KiB +2,0\\d\\d +2\\.0 MiB +5\\d\\d +(99|100)%");
}

TEST(what_an_arenas_panel_cuts_off_is_a_key_away)
{
	FINISH(MEMSPY_RUN(build("fixtures/counting_hooks.c", "cc -O2 -g {src} -o {out} -ljemalloc"), "--rounds",
			  "100"),
	       0);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("TOP SITES");
	await_match("^(  \\.\\.\\. The last line of Arenas.*|[* ] .*\\.)\n\n.*TOP SITES");
	assert_lacks(press("4", "Enter shows the rest"), "SLABS FULL");
	press("Enter End", "SLABS FULL");
	press("Escape", "All arenas");
}

TEST(maps_has_threads_and_mappings_and_a_filter)
{
	view_puppet(puppet_of(state), NULL, "threads 1 1024 wide\xe6\xbc\xa2\nleak 1 10\n");
	press("6", "MOSTLY");
	await_match("^ +3\\.0 KiB +3 +3\\.0 KiB +\\d+ wide\xe6\xbc\xa2$");
	press("/ libc.so Enter", "");
	await_match("THREAD\n\n.*NAME\n(.* libc\\.so.*\n)+\n");
}

TEST(a_large_tree_shows_its_progress)
{
	FINISH(MEMSPY_RUN(build("fixtures/brancher.c", PUPPET_BUILD), "200000", "keep"), 0);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("TOP SITES");
	press("2 t", "WHAT CALLS IT\n   3.1 MiB 100.0%");
	await(strstr(terminal_bytes(), "Building the tree: "));
	press("t", "WHAT IT CALLS\n   3.1 MiB 100.0%");
}

TEST(growth_has_a_rate_and_a_trend)
{
	struct process *spy = RUN_PUPPET("--interval=100ms", puppet_path());
	puppet_do(spy, "leak-others 1 1024");
	for (int step = 0; step < 3; step++) {
		puppet_do(spy, "leak 1 1024");
		// That is longer than the history's step, since no snapshot comes early.
		int count = count_snapshots() + 7;
		await(count_snapshots() >= count);
	}
	FINISH(spy, 0);
	open_terminal("\"$MEMSPY\" view " RECORDING);
	await_screen("TOP SITES");
	press("3", "GROWTH/MIN");
	await_match("^ +\\+[0-9.]+ KiB +3\\.0 KiB +0% ((▁)+(▄)+|(▁)*(▃)+(▅)+)(▇)+ leak_blocks");
	await_match("^ +0 +1\\.0 KiB +0% ((▁){12}|(▁)+(▇)+) leak_others");
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(keys_and_the_mouse_move_the_choice),
		CASE(long_lines_move_sideways_and_a_larger_screen_shows_more),
		CASES_FOR_BOTH_ALLOCATORS(sites_sort_by_every_counter),
		CASES_FOR_BOTH_ALLOCATORS(trees_add_up_and_fold),
		CASES_FOR_BOTH_ALLOCATORS(a_live_site_has_its_stack_sizes_ages_threads_and_blocks),
		CASES_FOR_BOTH_ALLOCATORS(activity_filters_by_arena_operation_and_text),
		CASES_FOR_BOTH_ALLOCATORS(an_arena_has_pages_and_size_classes),
		CASE(what_an_arenas_panel_cuts_off_is_a_key_away),
		CASES_FOR_BOTH_ALLOCATORS(maps_has_threads_and_mappings_and_a_filter),
		CASE(a_large_tree_shows_its_progress),
		CASE(growth_has_a_rate_and_a_trend),
	};
	return RUN_CASES(cases);
}
