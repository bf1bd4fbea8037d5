#include "target/residency.h"

#include "target/bulk.h"
#include "target/thread.h"

#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>

enum { BLOCK_BYTES = 32 << 10, CACHED_BLOCKS = 1024 };

struct cached_block {
	remote_addr address, last_missed;
	uint8_t *bytes; /* NULL until it is first used */
	bool whole;
};

static const struct {
	const char *label;
	enum area_figure figure;
} area_fields[] = {
	{ "Rss:", AREA_RESIDENT },           { "Pss:", AREA_PROPORTIONAL },
	{ "Shared_Dirty:", AREA_SHARED },    { "AnonHugePages:", AREA_HUGE },
	{ "Shared_Hugetlb:", AREA_HUGETLB }, { "Private_Hugetlb:", AREA_HUGETLB },
	{ "LazyFree:", AREA_LAZY },          { "Swap:", AREA_SWAPPED },
	{ "Locked:", AREA_LOCKED },
};

struct residency *residency_new(const struct target *target)
{
	struct residency *residency = g_new(struct residency, 1);
	*residency = (struct residency){
		.pid = target->pid,
		.tid = target->state == TARGET_DETACHED ? proc_living_thread(target->pid) : target->living_tid,
		.runs = g_array_new(FALSE, FALSE, sizeof(struct page_run)),
		.swapped = g_array_new(FALSE, FALSE, sizeof(struct page_run)),
		.sources = g_array_new(FALSE, FALSE, sizeof(struct page_source)),
		.memory_fd = fcntl(target->memory_fd, F_DUPFD_CLOEXEC, 0),
		.pagemap_fd = fcntl(target->pagemap_fd, F_DUPFD_CLOEXEC, 0),
	};
	return residency;
}

void residency_free(struct residency *residency)
{
	if (!residency)
		return;
	maps_free(residency->maps);
	g_free(residency->areas);
	g_array_unref(residency->runs);
	g_array_unref(residency->swapped);
	for (guint i = 0; i < residency->sources->len; i++)
		close(g_array_index(residency->sources, struct page_source, i).fd);
	g_array_unref(residency->sources);
	close(residency->memory_fd);
	close(residency->pagemap_fd);
	for (size_t i = 0; residency->cache && i < CACHED_BLOCKS; i++)
		g_free(residency->cache[i].bytes);
	g_free(residency->cache);
	g_free(residency);
}

static uint64_t count_turns(pid_t pid)
{
	g_autoptr(GArray) tids = proc_threads(pid);
	uint64_t turns = 1;
	for (guint i = 0; i < tids->len; i++) {
		g_autofree char *status = proc_read(g_array_index(tids, pid_t, i), "status", NULL);
		if (*proc_field(status, "State") == 'R')
			return 0;
		turns += strtoull(proc_field(status, "voluntary_ctxt_switches"), NULL, 10) +
			 strtoull(proc_field(status, "nonvoluntary_ctxt_switches"), NULL, 10);
	}
	return turns;
}

bool residency_has_memory(const struct residency *residency)
{
	return pread(residency->pagemap_fd, &(uint64_t){ 0 }, sizeof(uint64_t), 0) > 0;
}

bool residency_is_current(const struct residency *residency)
{
	return residency->turns && residency->turns == count_turns(residency->pid);
}

/** smaps is maps with lines of figures behind each mapping. Those start with a capital letter. */
static struct area *parse_areas(const char *text, const struct maps *list)
{
	struct area *areas = g_new0(struct area, list->count + 1), *area = areas + list->count;
	for (const char *line = text; *line; line = strchrnul(line, '\n'), line += *line != '\0') {
		if (!g_ascii_isupper(*line)) {
			const struct mapping *row = maps_find(list, strtoull(line, NULL, 16));
			area = areas + (row ? (size_t)(row - list->rows) : list->count);
			continue;
		}
		for (size_t i = 0; i < G_N_ELEMENTS(area_fields); i++)
			if (*line == *area_fields[i].label && g_str_has_prefix(line, area_fields[i].label))
				area->figures[area_fields[i].figure] +=
					strtoull(line + strlen(area_fields[i].label), NULL, 10) * 1024;
	}
	return areas;
}

static void add_mapping(struct residency *residency, const struct mapping *row, struct area *area,
			GArray *found)
{
	if (!row->writable || row->shared)
		area->figures[AREA_SHARED] = 0;
	for (size_t i = 0; i < AREA_FIGURES; i++)
		residency->sum.figures[i] += area->figures[i];
	if (!area->figures[AREA_RESIDENT] && !area->figures[AREA_SWAPPED])
		return;
	g_array_set_size(found, 0);
	pages_list(residency->pagemap_fd, row->range, area->figures[AREA_RESIDENT], area->figures[AREA_SWAPPED],
		   found);
	for (guint i = 0; i < found->len; i++) {
		struct page_run run = g_array_index(found, struct page_run, i);
		run.first_page = run.state == PAGES_SWAPPED ? 0 : residency->page_count;
		if (run.state != PAGES_SWAPPED)
			residency->page_count += (run.range.end - run.range.start) / ARCH_PAGE_BYTES;
		g_array_append_val(run.state == PAGES_SWAPPED ? residency->swapped : residency->runs, run);
	}
}

bool residency_take(struct residency *residency)
{
	residency->turns = count_turns(residency->pid);
	g_autofree char *text = proc_read(residency->tid, "smaps", NULL);
	residency->maps = maps_parse(g_strdup(text ? text : ""));
	residency->areas = parse_areas(text ? text : "", residency->maps);
	g_autoptr(GArray) found = g_array_new(FALSE, FALSE, sizeof(struct page_run));
	remote_addr done_to = 0;
	for (size_t i = 0; i < residency->maps->count; i++) {
		// A mapping that changes while the list is read can be in it twice.
		if (residency->maps->rows[i].range.start < done_to)
			continue;
		add_mapping(residency, &residency->maps->rows[i], &residency->areas[i], found);
		done_to = residency->maps->rows[i].range.end;
	}
	return residency->page_count > 0;
}

static const struct page_run *run_from(const GArray *list, remote_addr address)
{
	const struct page_run *runs = (const struct page_run *)list->data;
	size_t low = 0;
	for (size_t high = list->len; low < high;) {
		size_t middle = low + (high - low) / 2;
		if (runs[middle].range.end <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return runs + low;
}

const struct page_run *residency_run_from(const struct residency *residency, remote_addr address)
{
	return run_from(residency->runs, address);
}

static const struct page_run *swapped_from(const struct residency *residency, remote_addr address)
{
	const struct page_run *run = run_from(residency->swapped, address);
	return run < (const struct page_run *)residency->swapped->data + residency->swapped->len ? run : NULL;
}

struct remote_range residency_guard_from(const struct residency *residency, const struct mapping *row,
					 remote_addr address)
{
	// The kernel lists guard pages as if they were in swap.
	const struct page_run *run = swapped_from(residency, address);
	return run && run->range.start < row->range.end &&
			       !residency->areas[row - residency->maps->rows].figures[AREA_SWAPPED]
		       ? run->range
		       : (struct remote_range){ row->range.end, row->range.end };
}

const struct page_run *residency_touched_from(const struct residency *residency, remote_addr address)
{
	const struct page_run *resident = residency_run_from(residency, address),
			      *swapped = swapped_from(residency, address);
	return resident == residency_end(residency) || (swapped && swapped->range.start < resident->range.start)
		       ? swapped
		       : resident;
}

void residency_add_source(struct residency *residency, struct page_source source, GArray *runs)
{
	g_auto(descriptor) unused = runs->len ? -1 : source.fd;
	if (!runs->len)
		return;
	g_array_append_val(residency->sources, source);
	for (guint i = 0; i < runs->len; i++)
		g_array_index(runs, struct page_run, i).source = residency->sources->len;
	g_array_append_vals(residency->swapped, runs->data, runs->len);
	bulk_sort(residency->swapped);
}

static bool is_untouched(const struct residency *residency, struct remote_range range)
{
	const struct page_run *swapped = swapped_from(residency, range.start);
	if (swapped && swapped->range.start < range.end)
		return false;
	for (const struct mapping *row; range.start < range.end; range.start = row->range.end)
		if (!(row = maps_find(residency->maps, range.start)) || row->inode)
			return false;
	return true;
}

/** process_vm_readv() is faster than pread(), but it pins pages, which makes a copy of each that a fork has
 * shared. */
static bool read_quickly(const struct residency *residency, const struct iovec *remote, size_t count,
			 struct iovec local)
{
	return !residency->is_abandoned && !residency->sum.figures[AREA_SHARED] &&
	       process_vm_readv(residency->tid, &local, 1, remote, count, 0) == (ssize_t)local.iov_len;
}

static bool read_resident(const struct residency *residency, remote_addr address, void *buffer,
			  size_t size_bytes)
{
	return read_quickly(residency, &(struct iovec){ GSIZE_TO_POINTER(address), size_bytes }, 1,
			    (struct iovec){ buffer, size_bytes }) ||
	       (!residency->is_abandoned &&
		pread(residency->memory_fd, buffer, size_bytes, (off_t)address) == (ssize_t)size_bytes);
}

void residency_gather(const struct residency *residency, const remote_addr *addresses, size_t count,
		      void *buffer, size_t size_bytes)
{
	struct iovec remote[MAX_GATHERED];
	for (size_t i = 0; i < count; i++)
		remote[i] = (struct iovec){ GSIZE_TO_POINTER(addresses[i]), size_bytes };
	if (count && !read_quickly(residency, remote, count, (struct iovec){ buffer, count * size_bytes }))
		for (size_t i = 0; i < count; i++)
			residency_read(residency, addresses[i], (uint8_t *)buffer + i * size_bytes, size_bytes);
}

bool residency_read(const struct residency *residency, remote_addr address, void *buffer, size_t size_bytes)
{
	remote_addr end = address + size_bytes;
	bool whole = end >= address;
	const struct page_run *run = residency_run_from(residency, address);
	if (!whole)
		memset(buffer, 0, size_bytes);
	for (remote_addr at = address, next = 0; at < end; at = next) {
		uint8_t *part = (uint8_t *)buffer + (at - address);
		bool resident = run < residency_end(residency) && run->range.start <= at;
		next = resident                         ? MIN(end, run->range.end)
		       : run < residency_end(residency) ? MIN(end, run->range.start)
							: end;
		if (!resident || !read_resident(residency, at, part, next - at)) {
			memset(part, 0, next - at);
			whole &= !resident && is_untouched(residency, (struct remote_range){ at, next });
		}
		run += resident;
	}
	return whole;
}

void residency_read_touched(const struct residency *residency, struct remote_range range, void *buffer)
{
	size_t size_bytes = range.end - range.start;
	if (residency_read(residency, range.start, buffer, size_bytes))
		return;
	const struct page_run *run = swapped_from(residency, range.start);
	struct page_source source =
		run && run->source && range_contains(run->range, range.start)
			? g_array_index(residency->sources, struct page_source, run->source - 1)
			: (struct page_source){ residency->memory_fd, 0 };
	[[maybe_unused]] ssize_t got = pread(source.fd, buffer, size_bytes, (off_t)(range.start + source.bias));
}

bool residency_read_cached(struct residency *residency, remote_addr address, void *buffer, size_t size_bytes)
{
	remote_addr start = align_down(address, BLOCK_BYTES);
	if (!residency->cache)
		residency->cache = g_new0(struct cached_block, CACHED_BLOCKS);
	struct cached_block *block = &residency->cache[address / BLOCK_BYTES % CACHED_BLOCKS];
	// Reads that are scattered over more than the cache holds would each fetch a block for nothing.
	if (block->bytes && block->address != start && block->last_missed != start) {
		block->last_missed = start;
		return residency_read(residency, address, buffer, size_bytes);
	}
	block->last_missed = 0;
	if (!block->bytes || block->address != start) {
		block->bytes = block->bytes ? block->bytes : g_malloc(BLOCK_BYTES);
		block->address = start;
		block->whole = residency_read(residency, start, block->bytes, BLOCK_BYTES);
	}
	if (!block->whole || address - start + size_bytes > BLOCK_BYTES)
		return residency_read(residency, address, buffer, size_bytes);
	memcpy(buffer, block->bytes + (address - start), size_bytes);
	return true;
}
