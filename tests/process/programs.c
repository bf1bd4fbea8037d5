/* Real programs. `make soak` runs this with more $VISITS. */
#include "support/support.h"

#define RUST_BUILD "rustc -O -g --edition 2021 {src} -o {out}"

static void visit_often(pid_t pid)
{
	int64_t calls = 0;
	for (int visit = 0; visit < setting("VISITS", 3) || calls == 0; visit++) {
		struct process *spy = memspy_attach(pid, "--duration=30ms");
		assert_contains(FINISH(spy, 0)->err->str, "Detached: code restored");
		json_t *report = REPORT("--top=1", RECORDING);
		assert_int_equal(number_at(report, "capture.lost_events"), 0);
		calls += number_at(report, "totals.calls");
		assert_true(visit < 1000);
	}
}

static void assert_works_through_visits(struct process *service)
{
	visit_often(puppet_ready(service)->pid);
	assert_contains(FINISH(service, 0)->out->str, "all correct");
}

TEST(redis_shows_who_holds_new_values)
{
	struct process *spy = memspy_attach(redis_start()->pid, NULL);
	FINISH(SHELL("redis-benchmark -s redis.sock -q -t set -n 2000 -r 1000000000 -d 1000 -c 2"), 0);
	memspy_detach(spy);
	json_t *report = REPORT(RECORDING);
	assert_in_range(number_at(report, "sites.0.live_blocks"), 1990, 2000);
	assert_contains(stack_of(report, value_at(report, "sites.0")), " processMultibulkBuffer ");
	assert_contains(stack_of(report, value_at(report, "sites.0")), " aeMain main ");
	assert_string_equal(string_at(report, "capture.allocators.0"), "jemalloc");
	assert_string_equal(redis_do("set after detach"), "OK\n");
}

TEST(redis_serves_through_visits)
{
	struct process *redis = redis_start();
	struct process *load = SHELL("n=0; until [ -e stop ]; do redis-benchmark -s redis.sock -q -n 2000 -c 8 "
				     "incr counter >/dev/null &&"
				     "redis-benchmark -s redis.sock -q -n 2000 -c 8 -r 9999 -t set,lpush,lpop "
				     ">/dev/null || exit; n=$((n+2000)); done; echo $n");
	visit_often(redis->pid);
	file_write("stop", "");
	const char *sent = FINISH(load, 0)->out->str;
	assert_string_equal(redis_do("get counter"), sent);
}

TEST(python_works_through_visits)
{
	assert_works_through_visits(
		START("env", "PYTHONMALLOC=malloc", "/usr/bin/python3", source_path("fixtures/service.py")));
}

TEST(rust_works_through_visits)
{
	assert_works_through_visits(START(build("fixtures/service.rs", RUST_BUILD)));
}

TEST(node_works_through_visits)
{
	assert_works_through_visits(START("node", source_path("fixtures/service.js")));
}

static const char *java_classes(void)
{
	return build("fixtures/Service.java", "javac -d {out} {src}");
}

TEST(java_works_through_visits)
{
	assert_works_through_visits(START("java", "-XX:-UsePerfData", "-cp", java_classes(), "Service"));
}

TEST(rust_names_are_demangled)
{
	FINISH(MEMSPY_RUN(build("fixtures/service.rs", RUST_BUILD)), 0);
	json_t *report = REPORT("--top=1", RECORDING);
	assert_int_equal(number_at(report, "sites.0.live_bytes"), 800000);
	assert_contains(stack_of(report, value_at(report, "sites.0")), " service::store::hoard");
	assert_contains(stack_of(report, value_at(report, "sites.0")), " service::main ");
}

static void assert_generated_code_is_named(struct process *spy, const char *name)
{
	FINISH(spy, 0);
	json_t *report = REPORT("--filter", name, RECORDING), *frame = NULL;
	unlink(text_of("/tmp/perf-%ld.map", number_at(report, "process.pid")));
	size_t i = 0, named = 0;
	json_array_foreach (value_at(report, "frames"), i, frame)
		named += !value_at(frame, "module") && strstr(string_at(frame, "function"), name);
	assert_true(named > 0);
}

TEST(node_frames_are_named_from_its_perf_map)
{
	assert_generated_code_is_named(MEMSPY_RUN("node", "--perf-basic-prof",
						  "--interpreted-frames-native-stack",
						  source_path("fixtures/service.js")),
				       "growBuffer");
}

TEST(java_frames_are_named_from_a_map_that_comes_late)
{
	assert_generated_code_is_named(MEMSPY_RUN("--interval=50ms", "java", "-XX:-UsePerfData",
						  "-XX:+PreserveFramePointer", "-Xbatch",
						  "-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit",
						  "-cp", java_classes(), "Service"),
				       "Service.growBuffer");
}

static int64_t number_before(const char *text, const char *words)
{
	const char *end = strstr(text, words);
	assert_non_null(end);
	int64_t value = 0, scale = 1;
	for (const char *at = end - 1; *at != ' '; at--) {
		value += *at == ',' ? 0 : (*at - '0') * scale;
		scale *= *at == ',' ? 1 : 10;
	}
	return value;
}

TEST(totals_agree_with_valgrind)
{
	static const char *const commands[] = {
		"sqlite3 :memory: 'create table t(a); with recursive g(x) as (select 1 union all select x+1 "
		"from g where x<5000) "
		"insert into t select printf(\"%x\", x*7919) from g; create index i on t(a)'",
		"lua5.4 -e 'local t = {} for i = 1, 30000 do t[i] = {i, tostring(i)} end'",
		"/usr/bin/python3 -S -c 'import json; json.loads(json.dumps([str(i) for i in range(20000)]))'",
	};
	for (size_t i = 0; i < G_N_ELEMENTS(commands); i++) {
		const char *environment = "PYTHONMALLOC=malloc PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1";
		const char *peer =
			FINISH(SHELL("%s valgrind --undef-value-errors=no %s", environment, commands[i]), 0)
				->err->str;
		FINISH(SHELL("%s \"$MEMSPY\" run -o " RECORDING " %s", environment, commands[i]), 0);
		json_t *report = REPORT("--top=1", RECORDING);
		int64_t calls = number_before(peer, " allocs,"),
			bytes = number_before(peer, " bytes allocated");
		assert_in_range(number_at(report, "totals.calls"), calls - calls / 1000, calls + calls / 1000);
		assert_in_range(number_at(report, "totals.bytes"), bytes - bytes / 1000, bytes + bytes / 1000);
		assert_int_equal(number_at(report, "capture.incomplete_stacks"), 0);
	}
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASES_FOR_BOTH_PROBES(redis_shows_who_holds_new_values),
		CASES_FOR_BOTH_PROBES(redis_serves_through_visits),
		CASES_FOR_BOTH_PROBES(python_works_through_visits),
		CASES_FOR_BOTH_PROBES(rust_works_through_visits),
		CASES_FOR_BOTH_PROBES(node_works_through_visits),
		CASES_FOR_BOTH_PROBES(java_works_through_visits),
		CASE(rust_names_are_demangled),
		CASE(node_frames_are_named_from_its_perf_map),
		CASE(java_frames_are_named_from_a_map_that_comes_late),
		CASE(totals_agree_with_valgrind),
	};
	return RUN_CASES(cases);
}
