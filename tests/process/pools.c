/* Custom allocators that --pool names. */
#include "support/support.h"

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
	FINISH(MEMSPY_RUN("--pool=alloc=store_passing(size)", store_path()), 0);
	FINISH(START("mv", RECORDING, "old"), 0);
	assert_contains(
		FINISH(MEMSPY_RUN("--pool=alloc=store_lasting(size)", "--max-peak=1M", store_path()), 23)
			->err->str,
		"pool store_lasting");
	FINISH(MEMSPY("diff", "--max-growth=1M", "old", RECORDING), 23);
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

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(a_two_ended_store_is_counted_by_its_callers),
		CASE(budgets_hold_for_pools),
		CASE(a_function_may_be_given_by_its_place),
		CASE(an_unknown_function_is_refused_with_near_matches),
		CASES_FOR_BOTH_PROBES(nginx_frees_a_requests_pieces_with_its_pool),
	};
	return RUN_CASES(cases);
}
