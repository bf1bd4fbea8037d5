#include "fuzz/fuzz.h"

#include "modules/perf_map.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct perf_map *map = perf_map_new();
	g_assert(perf_map_parse(map, (const char *)data, size) <= size);
	for (remote_addr address = 1; address; address <<= 1) {
		const char *name = perf_map_find(map, address - 1);
		g_assert(!name || (*name && !strchr(name, '\n')));
	}
	perf_map_free(map);
	return 0;
}
