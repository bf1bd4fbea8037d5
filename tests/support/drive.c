/* Driving memspy and the puppet. */
#include "support/support.h"

const char *puppet_path(void)
{
	return build("fixtures/puppet.c", PUPPET_BUILD);
}

const char *jemalloc_puppet_path(void)
{
	return build("fixtures/puppet.c", PUPPET_BUILD " -Wl,--no-as-needed -ljemalloc");
}

const char *saboteur_path(void)
{
	return build("fixtures/saboteur.c", "cc -O2 -shared -fPIC {src} -o {out}");
}

struct process *puppet_ready(struct process *process)
{
	process_expect(process, "ready");
	return process;
}

struct process *puppet_start(const char *path)
{
	return puppet_ready(START(path));
}

const char *puppet_do(struct process *puppet, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	g_autofree char *command = g_strdup_vprintf(format, args);
	va_end(args);
	process_send(puppet, command);
	return process_expect(puppet, "done ");
}

long puppet_ask(struct process *puppet, const char *command)
{
	return strtol(puppet_do(puppet, "%s", command), NULL, 10);
}

void puppet_assert_unharmed(struct process *puppet)
{
	assert_int_equal(puppet_ask(puppet, "patched"), 0);
	assert_int_equal(puppet_ask(puppet, "leftovers"), 0);
	puppet_do(puppet, "leak 1 48");
	FINISH(puppet, 0);
}

struct process *memspy_attach(pid_t pid, const char *option)
{
	struct process *spy =
		MEMSPY("attach", "--batch", "-o", RECORDING, probes_option(), text_of("%d", pid), option);
	if (!process_await_error(spy, "memspy: attached"))
		fail_msg("memspy did not attach, and ended with %d: %s", process_finish(spy), spy->err->str);
	return spy;
}

void memspy_detach(struct process *spy)
{
	kill(spy->pid, SIGINT);
	FINISH(spy, 0);
}

void assert_refusal_at(struct process *process, int status, const char *cause, const char *file, int line)
{
	const char *errors = process_finish_with(process, status, file, line)->err->str;
	assert_contains_at(errors, cause, true, file, line);
	if (!g_str_has_prefix(errors, "memspy: ") || count_lines(errors) != 1) {
		print_error("not one line from memspy:\n%s", errors);
		_fail(file, line);
	}
}

int count_snapshots(void)
{
	struct process *list = MEMSPY("report", "--list", RECORDING);
	return process_finish(list) == 0 ? (int)count_lines(list->out->str) - 1 : 0;
}

void memspy_snapshot(const struct process *spy, int count)
{
	kill(spy->pid, SIGUSR1);
	await(count_snapshots() >= count);
}

const char *redis_do(const char *command)
{
	struct process *client = SHELL("redis-cli -s redis.sock %s", command);
	process_finish(client);
	return client->out->str;
}

struct process *redis_start(void)
{
	struct process *redis =
		START("redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", "");
	await(strcmp(redis_do("ping"), "PONG\n") == 0);
	return redis;
}

void require_plain_build(void)
{
	require("! grep -q __asan_init \"$MEMSPY\"",
		"a build without a sanitizer, whose own memory would count");
}

void open_up_for_nobody(const char *program)
{
	require("setpriv --reuid=65534 true", "root");
	FINISH(SHELL("cp \"$MEMSPY\" '%s' . && chmod 777 .", program), 0);
}
