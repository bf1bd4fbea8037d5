#include "target/shared_pages.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

/** What is in RAM is only copied. The rest comes from a disk, or takes fresh pages. */
enum { MAX_QUICK_BYTES = 1 << 30, MAX_SLOW_BYTES = 16 << 20, MAX_SOURCES = 256 };

struct search {
	struct residency *residency;
	uint64_t quick_bytes, slow_bytes; /* that are left */
	bool is_ending;
	char *locks; /* the text of /proc/locks, once it is needed */
	pid_t parent;
	struct maps *parents_maps;
	GArray *found; /* struct page_run: of the mapping at hand */
};

/** Adds the untouched parts of @range while @left_bytes lasts. Returns the size of the others. */
static uint64_t add_absent(struct search *search, struct remote_range range, uint64_t *left_bytes)
{
	uint64_t unread_bytes = 0;
	while (range.start < range.end) {
		const struct page_run *run = residency_touched_from(search->residency, range.start);
		uint64_t absent_bytes = CLAMP(run ? run->range.start : range.end, range.start, range.end) -
					range.start,
			 size_bytes = MIN(absent_bytes, *left_bytes);
		if (size_bytes)
			g_array_append_vals(
				search->found,
				&(struct page_run){ .range = { range.start, range.start + size_bytes },
						    .state = PAGES_SWAPPED },
				1);
		*left_bytes -= size_bytes;
		unread_bytes += absent_bytes - size_bytes;
		range.start = run ? run->range.end : range.end;
	}
	return unread_bytes;
}

/** To ask another file system could be to wait for a server, which may be the stopped process. */
static bool is_in_ram(const struct mapping *row)
{
	return g_regex_match_simple("^(/dev/zero|/dev/shm/|/SYSV|/memfd:|\\[anon_shmem:)", row->path,
				    G_REGEX_RAW, 0);
}

/** To open a leased file signals its holder, and waits for that to answer. */
static bool may_be_leased(struct search *search, const struct mapping *row)
{
	if (!search->locks && !g_file_get_contents("/proc/locks", &search->locks, NULL, NULL))
		return true;
	g_autofree char *pattern = g_strdup_printf("(LEASE|DELEG).*:%lu ", row->inode);
	return g_regex_match_simple(pattern, search->locks, G_REGEX_RAW, 0);
}

static int open_file(struct search *search, const struct mapping *row)
{
	if (!(search->is_ending || is_in_ram(row)) || may_be_leased(search, row))
		return -1;
	pid_t tid = search->residency->tid;
	g_auto(descriptor) fd = proc_open_mapped(tid, row);
	g_auto(descriptor) root = fd >= 0 || row->deleted ? -1 : proc_open(tid, "root", O_PATH);
	if (root >= 0)
		fd = proc_open_in_root(root, row->path);
	struct stat status;
	return fd >= 0 && fstat(fd, &status) == 0 && status.st_ino == row->inode ? g_steal_fd(&fd) : -1;
}

static uint64_t add_from_file(struct search *search, const struct mapping *row, struct page_source file)
{
	bool is_quick = is_in_ram(row);
	uint64_t unread_bytes = 0;
	for (remote_addr at = row->range.start; at < row->range.end;) {
		off_t data = lseek(file.fd, (off_t)(at + file.bias), SEEK_DATA),
		      hole = lseek(file.fd, data, SEEK_HOLE);
		if (hole <= data)
			break;
		struct remote_range range = { align_down((uint64_t)data - file.bias, ARCH_PAGE_BYTES),
					      MIN(align_up((uint64_t)hole - file.bias, ARCH_PAGE_BYTES),
						  row->range.end) };
		unread_bytes +=
			add_absent(search, range, is_quick ? &search->quick_bytes : &search->slow_bytes);
		at = range.end;
	}
	return unread_bytes;
}

/** What was written before a fork, the parent has mapped in. */
static void add_from_parent(struct search *search, const struct mapping *row)
{
	if (!search->parents_maps) {
		char *text = proc_read(search->parent, "maps", NULL);
		search->parents_maps = maps_parse(text ? text : g_strdup(""));
	}
	const struct mapping *same = maps_find(search->parents_maps, row->range.start);
	if (!same || same->inode != row->inode || same->device != row->device ||
	    same->offset - same->range.start != row->offset - row->range.start)
		return;
	g_auto(descriptor) pagemap = proc_open(search->parent, "pagemap", O_RDONLY);
	g_autoptr(GArray) runs = g_array_new(FALSE, FALSE, sizeof(struct page_run));
	pages_list(pagemap, (struct remote_range){ row->range.start, MIN(row->range.end, same->range.end) },
		   UINT64_MAX, 0, runs);
	for (guint i = 0; i < runs->len; i++)
		add_absent(search, g_array_index(runs, struct page_run, i).range, &search->quick_bytes);
}

static uint64_t add_mapping(struct search *search, const struct mapping *row)
{
	struct residency *residency = search->residency;
	uint64_t unread_bytes = add_absent(search, row->range, &(uint64_t){ 0 });
	if (!unread_bytes || residency->sources->len == MAX_SOURCES)
		return unread_bytes;
	g_array_set_size(search->found, 0);
	struct page_source source = { open_file(search, row), row->offset - row->range.start };
	if (source.fd >= 0) {
		unread_bytes = add_from_file(search, row, source);
	} else if (search->is_ending && unread_bytes <= search->slow_bytes) {
		source = (struct page_source){ fcntl(residency->memory_fd, F_DUPFD_CLOEXEC, 0), 0 };
		unread_bytes = add_absent(search, row->range, &search->slow_bytes);
	} else if ((source = (struct page_source){ proc_open(search->parent, "mem", O_RDONLY), 0 }).fd >= 0) {
		uint64_t before_bytes = search->quick_bytes;
		add_from_parent(search, row);
		unread_bytes -= before_bytes - search->quick_bytes;
	}
	residency_add_source(residency, source, search->found);
	return unread_bytes;
}

static int smallest_first(const void *left, const void *right)
{
	const struct remote_range a = (*(const struct mapping *const *)left)->range,
				  b = (*(const struct mapping *const *)right)->range;
	return (a.end - a.start > b.end - b.start) - (a.end - a.start < b.end - b.start);
}

uint64_t shared_pages_add(struct residency *residency, bool is_ending)
{
	const struct maps *list = residency->maps;
	g_autoptr(GPtrArray) rows = g_ptr_array_new();
	for (struct mapping *row = list->rows; row < list->rows + list->count; row++)
		if (row->shared && row->writable && !mapping_is_device(row) &&
		    !g_str_has_prefix(row->path, "anon_inode:") && !g_str_has_prefix(row->path, "socket:") &&
		    strcmp(row->path, OWN_MEMORY_PATH) != 0)
			g_ptr_array_add(rows, row);
	g_ptr_array_sort(rows, smallest_first);
	g_autoptr(GArray) found = g_array_new(FALSE, FALSE, sizeof(struct page_run));
	struct search search = { .residency = residency,
				 .quick_bytes = MAX_QUICK_BYTES,
				 .slow_bytes = MAX_SLOW_BYTES,
				 .is_ending = is_ending,
				 .parent = (pid_t)proc_status_number(residency->tid, "PPid"),
				 .found = found };
	uint64_t unread_bytes = 0;
	for (guint i = 0; i < rows->len; i++)
		unread_bytes += add_mapping(&search, rows->pdata[i]);
	maps_free(search.parents_maps);
	g_free(search.locks);
	return unread_bytes;
}
