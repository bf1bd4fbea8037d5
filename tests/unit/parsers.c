#include "allocators/pools.h"
#include "cli/values.h"
#include "modules/perf_map.h"
#include "report/words.h"
#include "support/support.h"
#include "target/seccomp.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

TEST(times_read_as_people_type_them)
{
	static const struct {
		const char *text;
		int64_t ms;
	} times[] = {
		{ "500ms", 500 },
		{ "30", 30000 },
		{ "2s", 2000 },
		{ "5m", 300000 },
		{ "1h", 3600000 },
		{ " 1.5 Min\r\n", 90000 },
		{ "1h30m", 5400000 },
		{ ".25", 250 },
		{ "2 days", 172800000 },
		{ "", 0 },
		{ "s", 0 },
		{ "-1s", 0 },
		{ "0", 0 },
		{ "1h30", 0 },
		{ "1.2.3s", 0 },
		{ "1e9", 0 },
		{ "5 5", 0 },
		{ "1,5s", 0 },
		{ "99999999999999999999h", 0 },
		{ "0.1ms", 0 },
		{ "nan", 0 },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(times); i++) {
		int64_t ms = 0;
		if (parse_time(times[i].text, &ms, NULL) != (times[i].ms != 0) || ms != times[i].ms)
			fail_msg("'%s' gives %ld", times[i].text, ms);
	}
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	for (int i = 0; i < 1000; i++) {
		int64_t expected = g_rand_int_range(random, 1, 100000000), ms = 0;
		assert_true(parse_time(text_of("%ldh %ldM%ld.%03ld sec", expected / 3600000,
					       expected / 60000 % 60, expected / 1000 % 60, expected % 1000),
				       &ms, NULL));
		assert_int_equal(ms, expected);
	}
}

TEST(maps_are_read_back_as_written)
{
	static const char *const paths[] = { "", "[heap]", "/a b/c (1).so", "/memfd:x" };
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	struct mapping rows[200];
	GString *text = g_string_new("rubbish\n1-0 r-xp 0 0:0 0\n");
	remote_addr at = 0x10000;
	for (size_t i = 0; i < G_N_ELEMENTS(rows); i++) {
		struct mapping *row = &rows[i];
		*row = (struct mapping){ .range.start = at + 4096 * (uint64_t)g_rand_int_range(random, 0, 2),
					 .offset = g_rand_int(random),
					 .inode = g_rand_int(random),
					 .executable = g_rand_boolean(random),
					 .path = paths[i % 4],
					 .deleted = i % 8 == 6 };
		at = row->range.end = row->range.start + 4096ULL * (g_rand_int(random) / 16 + 1);
		g_string_append_printf(text, "%lx-%lx r-%cp %08lx fe:01 %lu %s%s%s\nRss: 4 kB\n",
				       row->range.start, row->range.end, row->executable ? 'x' : '-',
				       row->offset, row->inode, *row->path ? "     " : "", row->path,
				       row->deleted ? " (deleted)" : "");
	}
	g_autoptr(maps) list = maps_parse(g_string_free(text, FALSE));
	assert_int_equal(list->count, G_N_ELEMENTS(rows));
	assert_null(maps_find(list, at));
	for (size_t i = 0; i < G_N_ELEMENTS(rows); i++) {
		const struct mapping *row = maps_find(list, rows[i].range.end - 1);
		assert_true(row->range.start == rows[i].range.start && row->offset == rows[i].offset &&
			    row->inode == rows[i].inode);
		assert_true(row->executable == rows[i].executable && row->deleted == rows[i].deleted);
		assert_string_equal(row->path, rows[i].path);
	}
}

TEST(a_later_line_of_a_perf_map_wins)
{
	enum { SPACE = 2000, LINES = 500 };
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	int owners[SPACE] = {};
	struct perf_map *map = perf_map_new();
	for (int line = 1; line <= LINES; line++) {
		int start = g_rand_int_range(random, 0, SPACE - 20), size = g_rand_int_range(random, 1, 20);
		for (int at = start; at < start + size; at++)
			for (int other = 0, loser = owners[at]; loser && other < SPACE; other++)
				owners[other] = owners[other] == loser ? 0 : owners[other];
		for (int at = start; at < start + size; at++)
			owners[at] = line;
		const char *text = line % 2 ? text_of("%x %x f %d\n\nno line\n", start, size, line)
					    : text_of(" 0x%016X  0x%X\tf %d \r\n", start, size, line);
		assert_int_equal(perf_map_parse(map, text_of("%s1 1 half a li", text), strlen(text) + 13),
				 strlen(text));
	}
	for (int at = 0; at < SPACE; at++)
		assert_int_equal(g_strcmp0(perf_map_find(map, (remote_addr)at),
					   owners[at] ? text_of("f %d", owners[at]) : NULL),
				 0);
	perf_map_free(map);
}

static struct sock_filter random_step(GRand *random)
{
	static const uint16_t operations[] = { BPF_ADD, BPF_SUB, BPF_MUL, BPF_AND, BPF_OR, BPF_XOR };
	static const uint16_t tests[] = { BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET };
	uint32_t k = g_rand_int(random) >> g_rand_int_range(random, 0, 32);
	uint16_t source = g_rand_boolean(random) ? BPF_X : BPF_K;
	const struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16 + 4 * (k % 6)),
		BPF_STMT(BPF_LDX | BPF_IMM, k),
		BPF_STMT(BPF_ALU | operations[k % 6] | source, k),
		BPF_STMT(BPF_ALU | (k % 2 ? BPF_LSH : BPF_RSH) | BPF_K, k % 31),
		BPF_STMT(BPF_ALU | BPF_DIV | BPF_K, k | 1),
		BPF_STMT(BPF_ALU | BPF_NEG, 0),
		BPF_STMT(BPF_MISC | (k % 2 ? BPF_TAX : BPF_TXA), 0),
		BPF_STMT(k % 2 ? BPF_ST : BPF_LD | BPF_MEM, 3),
		BPF_JUMP(BPF_JMP | tests[k % 4] | source, k, 0, 1),
	};
	return steps[g_rand_int_range(random, 0, G_N_ELEMENTS(steps))];
}

TEST(filters_run_as_in_the_kernel)
{
	enum { HEAD = 4, BODY = 20 };
	for (guint32 seed = 0; seed < 200; seed++) {
		g_autoptr(GRand) random = g_rand_new_with_seed(seed);
		// It turns the call getppid(a, b, c) into an error number.
		struct sock_filter program[HEAD + BODY + 5] = {
			BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
			BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 1, 0),
			BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
			BPF_STMT(BPF_ST, 3),
			[HEAD + BODY] = BPF_STMT(BPF_MISC | BPF_TAX, 0),
			BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, 0x9e3779b9),
			BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 25),
			BPF_STMT(BPF_ALU | BPF_OR | BPF_K, SECCOMP_RET_ERRNO | 128),
			BPF_STMT(BPF_RET | BPF_A, 0),
		};
		for (size_t i = 0; i < BODY; i++)
			program[HEAD + i] = random_step(random);
		struct seccomp_data data = { .nr = SYS_getppid };
		for (size_t i = 0; i < 3; i++)
			data.args[i] = (uint64_t)g_rand_int(random) << 32 | g_rand_int(random);
		pid_t child = fork();
		if (child == 0) {
			prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
			prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
			      &(struct sock_fprog){ G_N_ELEMENTS(program), program });
			_exit((int)-arch_syscall(SYS_getppid, (long)data.args[0], (long)data.args[1],
						 (long)data.args[2], 0));
		}
		int status = 0;
		assert_int_equal(waitpid(child, &status, 0), child);
		assert_int_equal(seccomp_filter_run(program, G_N_ELEMENTS(program), &data),
				 SECCOMP_RET_ERRNO | (unsigned)WEXITSTATUS(status));
	}
}

TEST(names_are_shortened_without_losing_their_shape)
{
	static const char *const names[][2] = {
		{ "f<int>(int)", "f<int>(int)" },
		{ "std::vector<std::pair<int, long>, std::allocator<int> >::grow(int)",
		  "std::vector<...>::grow(int)" },
		{ "Stream<Buffer<char, Traits<char> > >::operator<<(Text<char>)",
		  "Stream<...>::operator<<(Text<...>)" },
		{ "Pointer<Thing<unsigned long long, bool> >::operator->()", "Pointer<...>::operator->()" },
		{ "<Vec<alloc::string::String, Global> as Clone>::clone", "<Vec<...> as Clone>::clone" },
		{ "(anonymous namespace)::parse(char const*, unsigned long)",
		  "(anonymous namespace)::parse(...)" },
		{ "a name from a JIT with one lonely<bracket in it",
		  "a name from a JIT with one lonely<bracket in it" },
	};
	for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
		g_autofree char *shortened = shorten_function(names[i][0], 40);
		assert_string_equal(shortened, names[i][1]);
	}
	assert_string_equal(word_bytes(1023).text, "1023 B");
	assert_string_equal(word_bytes(1048575).text, "1.0 MiB");
	assert_string_equal(word_bytes(UINT64_MAX).text, "16.0 EiB");
	assert_string_equal(word_count(UINT64_MAX).text, "18,446,744,073,709,551,615");
}

TEST(escaped_text_has_nothing_that_a_terminal_acts_on)
{
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	for (int round = 0; round < 20000; round++) {
		char bytes[6] = "";
		for (size_t i = 0; i < sizeof bytes - 1; i++)
			bytes[i] = (char)g_rand_int_range(random, 1, 256);
		g_autoptr(GString) text = g_string_new(NULL);
		append_escaped(text, bytes);
		assert_true(text->len >= strlen(bytes) && g_utf8_validate(text->str, -1, NULL));
		for (const char *at = text->str; *at; at = g_utf8_next_char(at))
			assert_true(g_unichar_isprint(g_utf8_get_char(at)));
	}
}

TEST(sizes_read_as_people_type_them)
{
	static const char *const units[][3] = {
		{ "", "B", " bytes" }, { "k", "KiB", " kb" }, { "m", "MiB", " MB\r\n" }, { "G", "gib", " GB " }
	};
	static const char *const mistakes[] = { "",       "k",    "-1",           "1e3", "1 2",
						"1.2.3k", "1,5M", "99999999999G", "nan" };
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	uint64_t size_bytes = 0;
	for (int i = 0; i < 1000; i++) {
		int count = g_rand_int_range(random, 0, 100000), power = g_rand_int_range(random, 0, 4);
		assert_true(parse_size(text_of(" %d%s", count, units[power][i % 3]), &size_bytes, NULL));
		assert_int_equal(size_bytes, (uint64_t)count << 10 * power);
	}
	for (size_t i = 0; i < G_N_ELEMENTS(mistakes); i++)
		if (parse_size(mistakes[i], &size_bytes, NULL))
			fail_msg("'%s' gives %lu", mistakes[i], size_bytes);
}

TEST(a_damaged_pool_spec_is_read_or_explained)
{
	static const char whole[] = "alloc=ns::get(pool,count,size) realloc=lib.so+0x10(ptr,size) "
				    "free=put(_,ptr) reset=clear() scope=thread",
			  noise[] = "(),= +x";
	g_autoptr(GRand) random = g_rand_new_with_seed(1);
	int refusals = 0;
	for (int i = 0; i < 5000; i++) {
		g_autoptr(GPtrArray) pools = g_ptr_array_new_with_free_func(pool_free);
		g_autoptr(GError) error = NULL;
		g_autofree char *spec = g_strdup(whole);
		for (int slips = i % 4; slips > 0; slips--)
			spec[g_rand_int_range(random, 0, sizeof whole - 1)] =
				noise[g_rand_int_range(random, 0, sizeof noise)];
		bool is_read = pools_parse(pools, spec, &error);
		assert_true(is_read ? pools->len == 1 && !error : i % 4 && error && *error->message);
		refusals += !is_read;
	}
	assert_true(refusals > 1000);
}

int main(void)
{
	const struct CMUnitTest cases[] = {
		CASE(times_read_as_people_type_them),
		CASE(sizes_read_as_people_type_them),
		CASE(a_damaged_pool_spec_is_read_or_explained),
		CASE(maps_are_read_back_as_written),
		CASE(a_later_line_of_a_perf_map_wins),
		CASE(filters_run_as_in_the_kernel),
		CASE(names_are_shortened_without_losing_their_shape),
		CASE(escaped_text_has_nothing_that_a_terminal_acts_on),
	};
	return RUN_CASES(cases);
}
