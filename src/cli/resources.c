/* What memspy itself uses, and may use. */
#include "cli/session.h"

#include <string.h>
#include <sys/resource.h>

enum { LEAST_LIMIT_BYTES = 64 << 20 };

/** Each module takes a few descriptors. */
void raise_file_limit(void)
{
	struct rlimit limit;
	if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
}

/** The number after @label in a file, or @otherwise. */
static uint64_t number_in(const char *folder, const char *name, const char *label, uint64_t otherwise)
{
	g_autofree char *path = g_build_filename(folder, name, NULL), *text = NULL;
	const char *found = g_file_get_contents(path, &text, NULL, NULL) ? strstr(text, label) : NULL;
	char *end = NULL;
	uint64_t value = found ? g_ascii_strtoull(found += strlen(label), &end, 10) : 0;
	return end != found ? value : otherwise;
}

/** Each group up to the root may have a limit. The page cache gives way, so only anonymous memory counts as
 * used. */
static uint64_t room_in_group(const char *root, const char *group, const char *limit_file,
			      const char *used_label)
{
	uint64_t room_bytes = UINT64_MAX;
	g_autofree char *folder = g_strconcat(root, group, NULL);
	for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
	     end = strrchr(folder, '/')) {
		*end = '\0';
		uint64_t limit_bytes = number_in(folder, limit_file, "", UINT64_MAX);
		room_bytes =
			MIN(room_bytes,
			    limit_bytes - MIN(limit_bytes, number_in(folder, "memory.stat", used_label, 0)));
	}
	return room_bytes;
}

uint64_t default_memory_limit(void)
{
	uint64_t room_bytes = number_in("/proc", "meminfo", "MemAvailable:", UINT64_MAX / 1024) * 1024;
	g_autofree char *text = proc_read(getpid(), "cgroup", NULL);
	g_auto(GStrv) lines = g_strsplit(text ? text : "", "\n", -1);
	for (char **line = lines; *line; line++) {
		if (g_str_has_prefix(*line, "0::"))
			room_bytes = MIN(room_bytes, room_in_group("/sys/fs/cgroup", *line + strlen("0::"),
								   "memory.max", "anon "));
		else if (strstr(*line, ":memory:"))
			room_bytes =
				MIN(room_bytes, room_in_group("/sys/fs/cgroup/memory",
							      strchr(strstr(*line, ":memory:") + 1, ':') + 1,
							      "memory.limit_in_bytes", "total_rss "));
	}
	return MAX(room_bytes / 2, LEAST_LIMIT_BYTES);
}

uint64_t own_memory_bytes(void)
{
	return number_in("/proc/self", "status", "RssAnon:", 0) * 1024;
}

int64_t own_memory_room(uint64_t limit_bytes)
{
	// They count only their large tables.
	return (int64_t)(MIN(limit_bytes, INT64_MAX) / 10 * 9) - (int64_t)own_memory_bytes();
}

/** The kernel keeps only the peak of all RSS. The parts that are not anonymous seldom shrink. */
uint64_t own_peak_memory_bytes(void)
{
	static uint64_t peak_bytes, last_mark;
	g_autofree char *status = proc_read(getpid(), "status", NULL);
	uint64_t mark = strtoull(proc_field(status, "VmHWM"), NULL, 10),
		 now = strtoull(proc_field(status, "VmRSS"), NULL, 10);
	uint64_t anonymous = strtoull(proc_field(status, "RssAnon"), NULL, 10);
	peak_bytes = MAX(peak_bytes, 1024 * (anonymous + (mark > MAX(last_mark, now) ? mark - now : 0)));
	last_mark = mark;
	return peak_bytes;
}
