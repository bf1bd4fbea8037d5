#include "modules/space.h"

#include <string.h>
#include <sys/resource.h>

enum { LOWEST_MAPPABLE = 1 << 16 };

struct entry {
	struct loaded_module loaded;
	uint64_t inode;
	dev_t device;
	bool seen;
};

struct space {
	struct target *target;
	struct catalog *catalog;
	space_listener *listener;
	void *data;
	int root_fd;
	char *root_path;
	remote_addr program_entry, interpreter_base, scratch;
	struct maps *maps;
	GPtrArray *entries;
	GHashTable *not_modules; /* inodes of executable mappings that have been found to be no ELF files */
	const struct module *generated_code;
};

struct space *space_new(struct target *target, struct catalog *catalog, space_listener *listener, void *data)
{
	g_autofree char *root_link = g_strdup_printf("/proc/%d/root", target_tid(target));
	struct space *space = g_new(struct space, 1);
	*space = (struct space){
		.target = target,
		.catalog = catalog,
		.listener = listener,
		.data = data,
		.root_fd = catalog_root(catalog, target),
		.root_path = g_file_read_link(root_link, NULL),
		.program_entry = proc_auxiliary(target_tid(target), AT_ENTRY),
		.interpreter_base = proc_auxiliary(target_tid(target), AT_BASE),
		.maps = maps_parse(g_strdup("")),
		.entries = g_ptr_array_new_with_free_func(g_free),
		.not_modules = g_hash_table_new(NULL, NULL),
	};
	return space;
}

void space_free(struct space *space)
{
	if (!space)
		return;
	maps_free(space->maps);
	g_ptr_array_unref(space->entries);
	g_hash_table_destroy(space->not_modules);
	g_free(space->root_path);
	g_free(space);
}

static struct entry *entry_at(const struct space *space, remote_addr address)
{
	for (guint i = 0; i < space->entries->len; i++) {
		struct entry *entry = space->entries->pdata[i];
		if (range_contains(entry->loaded.range, address))
			return entry;
	}
	return NULL;
}

/** The executable segment that @mapping shows part of. */
static const GElf_Phdr *segment_of(const struct image *image, const struct mapping *mapping)
{
	size_t count = 0;
	const GElf_Phdr *segments = image_segments(image, &count);
	for (size_t i = 0; i < count; i++)
		if ((segments[i].p_flags & PF_X) &&
		    mapping->offset >= align_down(segments[i].p_offset, ARCH_PAGE_BYTES) &&
		    mapping->offset < segments[i].p_offset + segments[i].p_filesz)
			return &segments[i];
	return NULL;
}

static remote_addr bias_of(const GElf_Phdr *segment, const struct mapping *mapping)
{
	return mapping->range.start - mapping->offset + segment->p_offset - segment->p_vaddr;
}

static bool holds_code(const struct mapping *mapping)
{
	return mapping->executable && (mapping->inode || strcmp(mapping->path, "[vdso]") == 0);
}

static bool is_mapping_of(const struct entry *entry, const struct mapping *mapping)
{
	if (!entry || entry->inode != mapping->inode || entry->device != mapping->device)
		return false;
	const GElf_Phdr *segment = segment_of(entry->loaded.image, mapping);
	return segment && bias_of(segment, mapping) == entry->loaded.bias;
}

static void measure(struct loaded_module *loaded, const GElf_Phdr *code, const struct mapping *mapping)
{
	size_t count = 0;
	const GElf_Phdr *segments = image_segments(loaded->image, &count);
	loaded->bias = bias_of(code, mapping);
	loaded->range.start = loaded->bias + align_down(segments[0].p_vaddr, ARCH_PAGE_BYTES);
	loaded->range.end = align_up(loaded->bias + segments[count - 1].p_vaddr + segments[count - 1].p_memsz,
				     ARCH_PAGE_BYTES);
	remote_addr used = align_up(loaded->bias + code->p_vaddr + code->p_memsz, 16);
	remote_addr page_end = align_up(used, ARCH_PAGE_BYTES);
	bool page_is_shared = code + 1 < segments + count && loaded->bias + code[1].p_vaddr < page_end;
	if (page_end == mapping->range.end && !page_is_shared)
		loaded->slack = (struct remote_range){ used, page_end };
}

static void add_module(struct space *space, const struct mapping *mapping)
{
	if (g_hash_table_contains(space->not_modules, GSIZE_TO_POINTER(mapping->inode)))
		return;
	const struct module *module =
		catalog_module(space->catalog, space->target, space->root_fd, space->maps, mapping);
	if (!module) {
		// Only a JIT's memory file is sure to stay what it is: a library may be halfway through
		// loading.
		if (g_str_has_prefix(mapping->path, "/memfd:") && mapping->offset == 0)
			g_hash_table_add(space->not_modules, GSIZE_TO_POINTER(mapping->inode));
		return;
	}
	struct entry entry = { .loaded = { .module = module, .image = catalog_image(space->catalog, module) },
			       .inode = mapping->inode,
			       .device = mapping->device };
	struct loaded_module *loaded = &entry.loaded;
	const GElf_Phdr *segment = segment_of(loaded->image, mapping);
	if (!segment)
		return;
	measure(loaded, segment, mapping);
	loaded->is_program = range_contains(loaded->range, space->program_entry);
	loaded->is_interpreter =
		space->interpreter_base && range_contains(loaded->range, space->interpreter_base);
	struct entry *kept = g_memdup2(&entry, sizeof entry);
	g_ptr_array_add(space->entries, kept);
	if (space->listener)
		space->listener(space->data, &kept->loaded, true);
}

bool space_refresh(struct space *space, GError **error)
{
	struct maps *now = target_maps(space->target, error);
	if (!now)
		return false;
	maps_free(space->maps);
	space->maps = now;
	g_autoptr(GPtrArray) unknown = g_ptr_array_new();
	size_t root_length = space->root_path ? strlen(space->root_path) : 0;
	for (struct mapping *row = now->rows; row < now->rows + now->count; row++) {
		// Under chroot, the kernel gives paths as we would find them.
		if (root_length > 1 && g_str_has_prefix(row->path, space->root_path) &&
		    row->path[root_length] == '/')
			row->path += root_length;
		if (!holds_code(row))
			continue;
		struct entry *entry = entry_at(space, row->range.start);
		if (is_mapping_of(entry, row))
			entry->seen = true;
		else
			g_ptr_array_add(unknown, row);
	}
	for (guint i = space->entries->len; i-- > 0;) {
		struct entry *entry = space->entries->pdata[i];
		// Some programs move their own code to anonymous huge pages.
		if (!entry->seen && !entry->loaded.is_program) {
			module_preserve(entry->loaded.module);
			if (space->listener)
				space->listener(space->data, &entry->loaded, false);
			g_ptr_array_remove_index(space->entries, i);
		} else {
			entry->seen = false;
		}
	}
	for (guint i = 0; i < unknown->len; i++) {
		const struct mapping *row = unknown->pdata[i];
		if (!entry_at(space, row->range.start))
			add_module(space, row);
	}
	return true;
}

const struct maps *space_maps(const struct space *space)
{
	return space->maps;
}

const struct loaded_module *space_module_at(const struct space *space, remote_addr address)
{
	const struct entry *entry = entry_at(space, address);
	return entry ? &entry->loaded : NULL;
}

const struct loaded_module *space_module(const struct space *space, size_t index)
{
	return index < space->entries->len ? &((const struct entry *)space->entries->pdata[index])->loaded
					   : NULL;
}

const struct module *space_generated_code(struct space *space)
{
	if (!space->generated_code)
		space->generated_code = catalog_generated_code(space->catalog, space->target, space->root_fd);
	return space->generated_code;
}

remote_addr space_scratch(struct space *space)
{
	if (space_module_at(space, space->scratch))
		return space->scratch;
	// A thread may be left in it, so what is never unloaded is best. The vDSO's slack holds its section
	// headers.
	remote_addr best = 0;
	int best_rank = -1;
	for (guint i = 0; i < space->entries->len; i++) {
		const struct entry *entry = space->entries->pdata[i];
		const struct loaded_module *loaded = &entry->loaded;
		int rank = loaded->is_interpreter ? 3 : loaded->is_program ? 2 : entry->inode ? 1 : 0;
		if (loaded->slack.end - loaded->slack.start >= SPACE_SCRATCH_BYTES && rank > best_rank) {
			best = loaded->slack.start;
			best_rank = rank;
		}
	}
	return space->scratch = best;
}

bool space_is_in_way_of_stack(const struct space *space, remote_addr address)
{
	enum { MOST_ROOM_BYTES = 256 << 20, GUARD_BYTES = 1 << 20 };
	const struct mapping *row = space->maps->rows, *end = row + space->maps->count;
	while (row < end && row->range.start <= address)
		row++;
	if (row == end || strcmp(row->path, "[stack]") != 0)
		return row == end;
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	prlimit(target_pid(space->target), RLIMIT_STACK, NULL, &limit);
	// The program may yet raise its limit.
	return row->range.start - address <
	       CLAMP(limit.rlim_cur, MOST_ROOM_BYTES / 4, MOST_ROOM_BYTES) + GUARD_BYTES;
}

remote_addr space_gap_near(const struct space *space, const struct loaded_module *module, size_t size_bytes)
{
	const struct mapping *rows = space->maps->rows;
	remote_addr below = 0, above = 0;
	for (size_t i = 0; i < space->maps->count && !above; i++) {
		remote_addr start = i ? rows[i - 1].range.end : LOWEST_MAPPABLE;
		remote_addr end = rows[i].range.start;
		if (end < start + size_bytes)
			continue;
		// The top of a gap is the last of it that a heap growing from below would reach, and the bottom
		// is the last for a stack.
		bool is_below_stack = strcmp(rows[i].path, "[stack]") == 0;
		remote_addr at = is_below_stack ? start : end - size_bytes;
		if (is_below_stack && space_is_in_way_of_stack(space, at + size_bytes - 1))
			continue;
		if (at < module->range.start && module->range.start - at < ARCH_JUMP_REACH_BYTES)
			below = at;
		else if (at >= module->range.end && at - module->range.end < ARCH_JUMP_REACH_BYTES)
			above = at;
	}
	return below ? below : above;
}

size_t space_read_code(void *data, remote_addr address, void *buffer, size_t size_bytes)
{
	const struct space *space = data;
	const struct loaded_module *loaded = space_module_at(space, address);
	if (loaded) {
		remote_addr start = address - loaded->bias;
		struct arch_code code =
			image_code(loaded->image, (struct remote_range){ start, start + size_bytes });
		memcpy(buffer, code.bytes, code.size_bytes);
		if (code.size_bytes)
			return code.size_bytes;
	}
	return target_read_some(space->target, address, buffer, size_bytes);
}
