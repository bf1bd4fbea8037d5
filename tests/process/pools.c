/* Custom allocators that --pool names. */
#include "support/terminal.h"

static const char *store_path(void)
{
	return build("fixtures/store.c", PUPPET_BUILD);
}

TEST(a_two_ended_store_is_counted_by_its_callers)
{
	FINISH(MEMSPY_RUN("--pool=alloc=store_lasting(size)",
			  "--pool= Alloc = store_passing( SIZE ), reset=store_reclaim() scope=thread",
			  store_path()),
	       0);
	json_t *report = REPORT(RECORDING);
	assert_int_equal(total_in(report, "make_lasting", "live_bytes"), 2 * 100 * 64);
	assert_int_equal(total_in(report, "make_passing", "calls"), 2 * 50);
	assert_int_equal(total_in(report, "make_passing", "live_blocks"), 50);
	assert_int_equal(number_at(report, "heaps.store_lasting.live_bytes"), 2 * 100 * 64 + (1 << 20));
	assert_int_equal(number_at(report, "pools.0.segments"), 3);
	assert_int_equal(number_at(report, "pools.0.mapped_bytes"), 9 << 20);
	assert_int_equal(number_at(report, "pools.0.failed_calls"), 1);
	assert_int_equal(number_at(report, "pools.1.resets"), 1);
	assert_int_equal(number_at(report, "pools.1.shared_bytes"), 8 << 20);
	assert_true(number_at(report, "totals.bytes") < 4096);
	assert_contains(FINISH(MEMSPY("report", RECORDING), 0)->out->str, "store_passing");
}

TEST(budgets_hold_for_pools)
{
	assert_contains(
		FINISH(MEMSPY_RUN("--pool=alloc=store_lasting(size)", "--max-peak=1M", store_path()), 23)
			->err->str,
		"pool store_lasting");
	const char *carver = build("fixtures/carver.c", PUPPET_BUILD);
	FINISH(MEMSPY("run", "-o", "old", "--pool=alloc=carve(size)", carver), 0);
	FINISH(MEMSPY_RUN("--pool=alloc=carve(size)", carver, "twice"), 0);
	assert_contains(FINISH(MEMSPY("diff", "--max-growth=63", "old", RECORDING), 23)->err->str,
			"in carve: +64");
}

TEST(a_function_may_be_given_by_its_place)
{
	const char *offset = g_strchomp(
		FINISH(SHELL("nm '%s' | awk '/store_passing/ {print $1}'", store_path()), 0)->out->str);
	FINISH(MEMSPY_RUN(text_of("--pool=alloc=store+0x%s(size)", offset), store_path()), 0);
	assert_int_equal(total_in(REPORT(RECORDING), "make_passing", "live_blocks"), 2 * 50);
}

TEST(an_unknown_function_is_refused_with_near_matches)
{
	assert_refusal(MEMSPY_RUN("--pool=alloc=store_lastin(size)", store_path()), 125, "store_lasting");
	struct process *puppet = puppet_start(puppet_path());
	assert_refusal(MEMSPY("attach", "--pool=alloc=leak_blokcs(_,size)", text_of("%d", puppet->pid)), 125,
		       "leak_blocks");
	puppet_assert_unharmed(puppet);
	// Which programs a script runs is known only afterwards.
	file_write("script", text_of("#!/bin/sh\n'%s'; true\n", store_path()));
	FINISH(START("chmod", "+x", "script"), 0);
	assert_contains(FINISH(MEMSPY_RUN("--pool=alloc=store_lastin(size)", "--max-peak=1G", "./script"), 125)
				->err->str,
			"was not measured");
}

TEST(a_signal_handlers_calls_are_no_part_of_those_that_it_interrupts)
{
	FINISH(MEMSPY_RUN("--pool=alloc=carve(size) realloc=fail_to_resize(ptr,size)",
			  build("fixtures/meddler.c", PUPPET_BUILD)),
	       0);
	json_t *report = REPORT("--heap=carve", RECORDING);
	assert_int_equal(total_in(report, "meddle", "live_bytes"), 2 * 16);
	assert_int_equal(total_in(report, "main", "live_bytes"), 100);
}

TEST(nginx_frees_a_requests_pieces_with_its_pool)
{
	const char *nginx = text_of("%s/usr/sbin/nginx", getenv("TEST_TOOLS"));
	require(text_of("[ -x '%s' ]", nginx), "nginx, which tests/tools.sh unpacks");
	g_autofree char *here = g_get_current_dir();
	file_write("nginx.conf", text_of("daemon off; master_process off; pid pid; error_log stderr; events {} "
					 "http { access_log off;"
					 "client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; "
					 "uwsgi_temp_path t; scgi_temp_path t;"
					 "server { listen unix:%s/socket; return 200 hello; } }",
					 here));
	struct process *server = START(nginx, "-e", "stderr", "-p", here, "-c", "nginx.conf");
	await(process_finish(START("curl", "-s", "--unix-socket", "socket", "http://localhost/")) == 0);
	struct process *spy =
		memspy_attach(server->pid, "--pool=alloc=ngx_palloc(pool,size) alloc=ngx_pnalloc(pool,size) "
					   "alloc=ngx_pcalloc(pool,size) reset=ngx_destroy_pool(pool)");
	for (int i = 0; i < 20; i++)
		assert_string_equal(FINISH(START("curl", "-s", "-HConnection: close", "--unix-socket", "socket",
						 "http://localhost/"),
					   0)
					    ->out->str,
				    "hello");
	await(process_state(server->pid) == 'S');
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_in_range(number_at(report, "pools.0.resets"), 38, 42);
	assert_true(number_at(report, "heaps.ngx_palloc.calls") > 200);
	assert_true(number_at(report, "heaps.ngx_palloc.live_bytes") <
		    number_at(report, "heaps.ngx_palloc.bytes") / 10);
}

#define REGION_BUILD "c++ -O0 -g {src} -o {out}"

/** @names are those of take(size), take(count, size), resize(), give_back() and clear(). */
static void assert_region_is_counted(const char *program, const char *const names[5])
{
	FINISH(MEMSPY_RUN(text_of("--pool=alloc=%s(pool,size) alloc=%s(pool,count,size) "
				  "realloc=%s(pool,_,ptr,size) "
				  "free=%s(pool,ptr) reset=%s(pool)",
				  names[0], names[1], names[2], names[3], names[4]),
			  program),
	       0);
	static const struct {
		const char *function;
		int64_t calls, bytes, live_bytes;
	} sites[] = {
		{ "take_arrays", 10, 10 * 24, 6 * 24 }, { "take_for_a_while", 5, 500, 0 },
		{ "move_one", 1, 1000, 1000 },          { "shrink_one", 1, 7, 7 },
		{ "fail_to_move_one", 0, 0, 0 },        { "resize_nothing", 2, 100, 50 },
	};
	json_t *report = REPORT(RECORDING);
	for (size_t i = 0; i < G_N_ELEMENTS(sites); i++) {
		assert_int_equal(total_in(report, sites[i].function, "calls"), sites[i].calls);
		assert_int_equal(total_in(report, sites[i].function, "bytes"), sites[i].bytes);
		assert_int_equal(total_in(report, sites[i].function, "live_bytes"), sites[i].live_bytes);
	}
	const json_t *heap = json_object_get(value_at(report, "heaps"), names[0]);
	assert_non_null(heap);
	assert_int_equal(number_at(heap, "calls"), 19);
	assert_int_equal(number_at(heap, "live_bytes"), 1201);
	assert_int_equal(number_at(heap, "peak_bytes"), 1751);
	assert_int_equal(number_at(report, "pools.0.resets"), 1);
	assert_int_equal(number_at(report, "pools.0.failed_calls"), 1);
}

static const char *const region_symbols[] = { "_ZN4shop6Region4takeEm", "_ZN4shop6Region4takeEmm",
					      "_ZN4shop6Region6resizeEiPvm", "_ZN4shop6Region9give_backEPv",
					      "_ZN4shop6Region5clearEv" };

TEST(every_role_and_argument_is_followed_by_symbol)
{
	assert_region_is_counted(build("fixtures/region.cpp", REGION_BUILD), region_symbols);
}

TEST(every_role_is_found_by_its_demangled_name)
{
	const char *program = build("fixtures/region.cpp", REGION_BUILD);
	assert_region_is_counted(program,
				 (const char *const[]){ "shop::Region::take(unsigned long)",
							"shop::Region::take( unsigned long,unsigned long )",
							"shop::Region::resize", "Region::give_back",
							"region:shop::Region::clear" });
	assert_refusal(MEMSPY_RUN("--pool=alloc=shop::Region::take(pool,size)", program), 125,
		       "give the whole name");
}

TEST(every_role_is_found_by_its_place_in_a_stripped_library)
{
	// main() is in the library too, and its callers keep their names.
	const char *program = build("fixtures/region.cpp",
				    "echo '{ global: main; take_*; *_one; resize_*; local: *; };' >names && "
				    "c++ -O0 -shared -fPIC -Wl,--version-script=names {src} -o whole.so && "
				    "strip whole.so -o libregion.so && "
				    "cc -L. -lregion -Wl,-rpath,\"$PWD\" -o {out}");
	g_autofree char *folder = g_path_get_dirname(program);
	const char *places[G_N_ELEMENTS(region_symbols)];
	for (size_t i = 0; i < G_N_ELEMENTS(places); i++)
		places[i] = FINISH(SHELL("nm '%s/whole.so' | awk '$3 == \"%s\" {printf \"libregion.so+0x%%s\", "
					 "$1}'",
					 folder, region_symbols[i]),
				   0)
				    ->out->str;
	assert_region_is_counted(program, places);
}

TEST(the_dashboard_shows_a_pool)
{
	FINISH(MEMSPY_RUN("--pool=alloc=store_lasting(size)", store_path()), 0);
	START("tmux", "-D", "-f", "/dev/null", "-u", "-S", "tmux.sock");
	await(process_finish(SHELL(TMUX "-N new-session -d -x 120 -y 50 \"$MEMSPY\" view " RECORDING)) == 0);
	await(process_finish(SHELL(TMUX "capture-pane -p | grep -q 'live blocks'")) == 0);
	FINISH(SHELL(TMUX "send-keys 6"), 0);
	await(process_finish(SHELL(TMUX "capture-pane -p | grep -q 'store_lasting.* 9.0 MiB'")) == 0);
}

TEST(an_int_is_read_as_one_and_a_launcher_may_come_first)
{
	const char *carver = build("fixtures/carver.c", PUPPET_BUILD);
	FINISH(MEMSPY_RUN("--pool=alloc=carve(size)", "env", carver), 0);
	assert_int_equal(total_in(REPORT("--heap=carve", RECORDING), "main", "live_bytes"), 64);
	assert_lacks(
		FINISH(MEMSPY_RUN("--pool=alloc=carve(size)", "--stop-when=size>=1G", carver), 0)->err->str,
		"gdb -p");
	FINISH(MEMSPY_RUN("--pool=alloc=carver:carve(size)", "--max-peak=1M", "find", carver, "-exec", "{}",
			  ";"),
	       0);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_two_ended_store_is_counted_by_its_callers),
		CASES_FOR_BOTH_PROBES(budgets_hold_for_pools),
		CASES_FOR_BOTH_PROBES(a_function_may_be_given_by_its_place),
		CASE(an_unknown_function_is_refused_with_near_matches),
		CASES_FOR_BOTH_PROBES(a_signal_handlers_calls_are_no_part_of_those_that_it_interrupts),
		CASES_FOR_BOTH_PROBES(nginx_frees_a_requests_pieces_with_its_pool),
		CASES_FOR_BOTH_PROBES(every_role_and_argument_is_followed_by_symbol),
		CASES_FOR_BOTH_PROBES(every_role_is_found_by_its_demangled_name),
		CASES_FOR_BOTH_PROBES(every_role_is_found_by_its_place_in_a_stripped_library),
		CASE(the_dashboard_shows_a_pool),
		CASES_FOR_BOTH_PROBES(an_int_is_read_as_one_and_a_launcher_may_come_first),
	};
	return RUN_CASES(cases);
}
