#include "modules/perf_map.h"

#include <string.h>

enum { MAX_LINE_BYTES = 4096, CHUNK_BYTES = 1 << 20, MAX_FILE_BYTES = 1 << 30 };

struct entry {
	struct remote_range range;
	char name[];
};

struct perf_map {
	GTree *entries; /* none overlaps another */
	off_t read_bytes;
	uint8_t last_read[64];
};

static int compare_ranges(const void *left, const void *right, void *)
{
	const struct remote_range *a = left, *b = right;
	return a->end <= b->start ? -1 : a->start >= b->end;
}

struct perf_map *perf_map_new(void)
{
	struct perf_map *map = g_new0(struct perf_map, 1);
	map->entries = g_tree_new_full(compare_ranges, NULL, NULL, g_free);
	return map;
}

void perf_map_free(struct perf_map *map)
{
	if (!map)
		return;
	g_tree_unref(map->entries);
	g_free(map);
}

static void parse_line(struct perf_map *map, char *line)
{
	char *after_start = NULL, *after_size = NULL;
	remote_addr start = g_ascii_strtoull(line, &after_start, 16);
	uint64_t size_bytes = g_ascii_strtoull(after_start, &after_size, 16);
	if (after_start == line || after_size == after_start || !g_ascii_isspace(*after_size) ||
	    start + size_bytes <= start)
		return;
	const char *name = g_strstrip(after_size);
	if (!*name)
		return;
	size_t name_bytes = strlen(name) + 1;
	struct entry *entry = g_malloc(sizeof *entry + name_bytes);
	entry->range = (struct remote_range){ start, start + size_bytes };
	memcpy(entry->name, name, name_bytes);
	while (g_tree_remove(map->entries, &entry->range))
		continue;
	g_tree_insert(map->entries, &entry->range, entry);
}

size_t perf_map_parse(struct perf_map *map, const char *text, size_t size_bytes)
{
	size_t done = 0;
	for (const char *end; done < size_bytes && (end = memchr(text + done, '\n', size_bytes - done));) {
		size_t length = (size_t)(end - text) - done;
		g_autofree char *line = g_strndup(text + done, MIN(length, MAX_LINE_BYTES));
		parse_line(map, line);
		done += length + 1;
	}
	return done;
}

/** The bytes just before where reading goes on. */
static void read_mark(const struct perf_map *map, int fd, uint8_t *mark)
{
	size_t size_bytes = MIN((size_t)map->read_bytes, sizeof map->last_read);
	memset(mark, 0, sizeof map->last_read);
	if (pread(fd, mark, size_bytes, map->read_bytes - (off_t)size_bytes) < 0)
		mark[0] = 0;
}

void perf_map_update(struct perf_map *map, const struct module *module)
{
	g_autofree char *path = g_strdup_printf("/tmp/perf-%d.map", module->inner_pid);
	g_auto(descriptor) fd = proc_open_in_root(module->root_fd, path);
	struct stat status;
	// Anyone can write to /tmp.
	if (fd < 0 || fstat(fd, &status) != 0 || (status.st_uid != module->owner && status.st_uid != 0))
		return;
	// node appends to its file; the JVM writes it anew.
	uint8_t mark[sizeof map->last_read];
	read_mark(map, fd, mark);
	if (memcmp(mark, map->last_read, sizeof mark) != 0)
		map->read_bytes = 0;
	g_autofree char *chunk = g_malloc(CHUNK_BYTES);
	for (ssize_t got;
	     map->read_bytes < MAX_FILE_BYTES && (got = pread(fd, chunk, CHUNK_BYTES, map->read_bytes)) > 0;) {
		size_t used = perf_map_parse(map, chunk, (size_t)got);
		if (used == 0)
			break;
		map->read_bytes += (off_t)used;
	}
	read_mark(map, fd, map->last_read);
}

const char *perf_map_find(const struct perf_map *map, remote_addr address)
{
	const struct entry *entry = g_tree_lookup(map->entries, &(struct remote_range){ address, address + 1 });
	return entry ? entry->name : NULL;
}
