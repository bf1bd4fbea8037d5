#include "modules/catalog.h"

#include <fcntl.h>

struct catalog {
	const GArray *debug_files;
	GPtrArray *modules;
	GHashTable *by_identity; /* text to module */
	GHashTable *shelves;     /* module to struct shelf */
	GHashTable *roots;       /* text to descriptor */
	GArray *locations;
	uint32_t id_limit;
};

struct shelf {
	struct image *image;
	GHashTable *ids; /* address to id */
};

static void shelf_free(void *data)
{
	struct shelf *shelf = data;
	image_free(shelf->image);
	g_hash_table_destroy(shelf->ids);
	g_free(shelf);
}

static void close_root(void *fd)
{
	close(GPOINTER_TO_INT(fd));
}

struct catalog *catalog_new(uint32_t first_id, uint32_t id_limit, const GArray *debug_files)
{
	struct catalog *catalog = g_new(struct catalog, 1);
	*catalog = (struct catalog){
		.debug_files = debug_files,
		.modules = g_ptr_array_new_with_free_func((GDestroyNotify)module_free),
		.by_identity = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
		.shelves = g_hash_table_new_full(NULL, NULL, NULL, shelf_free),
		.roots = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, close_root),
		.locations = g_array_new(FALSE, TRUE, sizeof(struct location)),
		.id_limit = id_limit,
	};
	g_array_set_size(catalog->locations, first_id);
	return catalog;
}

void catalog_free(struct catalog *catalog)
{
	if (!catalog)
		return;
	g_hash_table_destroy(catalog->shelves);
	g_hash_table_destroy(catalog->by_identity);
	g_hash_table_destroy(catalog->roots);
	g_ptr_array_unref(catalog->modules);
	g_array_unref(catalog->locations);
	g_free(catalog);
}

int catalog_root(struct catalog *catalog, const struct target *target)
{
	g_auto(descriptor) fd = proc_open(target_tid(target), "root", O_PATH | O_DIRECTORY);
	struct statx status;
	if (fd < 0 || statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_MNT_ID, &status) != 0)
		return -1;
	g_autofree char *identity = g_strdup_printf("%llu %llu", status.stx_mnt_id, status.stx_ino);
	if (!g_hash_table_contains(catalog->roots, identity))
		g_hash_table_insert(catalog->roots, g_strdup(identity), GINT_TO_POINTER(g_steal_fd(&fd)));
	return GPOINTER_TO_INT(g_hash_table_lookup(catalog->roots, identity));
}

static const struct module *shelve(struct catalog *catalog, struct module *module, struct image *image)
{
	struct shelf *shelf = g_new(struct shelf, 1);
	*shelf = (struct shelf){ image, g_hash_table_new(NULL, NULL) };
	g_hash_table_insert(catalog->shelves, module, shelf);
	g_ptr_array_add(catalog->modules, module);
	return module;
}

const struct module *catalog_module(struct catalog *catalog, const struct target *target, int root_fd,
				    const struct maps *list, const struct mapping *mapping)
{
	g_auto(descriptor) fd = module_open_file(target, root_fd, list, mapping);
	struct stat status;
	if (fd < 0 || fstat(fd, &status) != 0)
		return NULL;
	// Every process has the same vDSO, which is no file.
	g_autofree char *build_id = module_read_build_id(fd);
	const struct timespec modified = mapping->inode ? status.st_mtim : (struct timespec){};
	g_autofree char *identity =
		g_strdup_printf("%lu %lu %ld.%ld %s %s", mapping->device, mapping->inode, modified.tv_sec,
				modified.tv_nsec, build_id ? build_id : "", mapping->path);
	struct module *module = g_hash_table_lookup(catalog->by_identity, identity);
	if (module && !image_is_stale(catalog_image(catalog, module)))
		return module;

	module = g_new0(struct module, 1);
	module->path = g_strdup(mapping->path);
	module->build_id = g_steal_pointer(&build_id);
	module->fd = g_steal_fd(&fd);
	module->root_fd = root_fd;
	module->modified = status.st_mtim;
	module->size_bytes = (uint64_t)status.st_size;
	module->debug_file = debug_file_for(catalog->debug_files, module);
	struct image *image = image_open(module, false);
	if (!image) {
		module_free(module);
		return NULL;
	}
	g_hash_table_insert(catalog->by_identity, g_steal_pointer(&identity), module);
	return shelve(catalog, module, image);
}

const struct module *catalog_generated_code(struct catalog *catalog, const struct target *target, int root_fd)
{
	struct module *module = g_new0(struct module, 1);
	module->fd = -1;
	module->root_fd = root_fd;
	module->inner_pid = proc_inner_id(target_pid(target));
	module->owner = (uid_t)proc_status_number(target_tid(target), "Uid");
	return shelve(catalog, module, NULL);
}

struct image *catalog_image(const struct catalog *catalog, const struct module *module)
{
	const struct shelf *shelf = g_hash_table_lookup(catalog->shelves, module);
	return shelf->image;
}

bool catalog_uses_debug_file(const struct catalog *catalog, const struct debug_file *file)
{
	for (guint i = 0; i < catalog->modules->len; i++)
		if (((const struct module *)catalog->modules->pdata[i])->debug_file == file)
			return true;
	return false;
}

uint32_t catalog_intern(struct catalog *catalog, struct location location)
{
	struct shelf *shelf = g_hash_table_lookup(catalog->shelves, location.module);
	uint32_t id = GPOINTER_TO_UINT(g_hash_table_lookup(shelf->ids, GSIZE_TO_POINTER(location.address)));
	if (id || catalog->locations->len == catalog->id_limit)
		return id;
	id = catalog->locations->len;
	g_array_append_val(catalog->locations, location);
	g_hash_table_insert(shelf->ids, GSIZE_TO_POINTER(location.address), GUINT_TO_POINTER(id));
	return id;
}

uint32_t catalog_location_count(const struct catalog *catalog)
{
	return catalog->locations->len;
}

const struct location *catalog_location(const struct catalog *catalog, uint32_t id)
{
	return &g_array_index(catalog->locations, struct location, id);
}

GList *catalog_modules(const struct catalog *catalog)
{
	return g_hash_table_get_values(catalog->by_identity);
}
