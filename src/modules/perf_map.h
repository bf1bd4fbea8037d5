/* The names that a JIT publishes in /tmp/perf-PID.map: lines of "START SIZE name", in hex. */
#pragma once

#include "modules/module.h"

struct perf_map;

struct perf_map *perf_map_new(void);
void perf_map_free(struct perf_map *map);

/** Reads what is new in the file of the process that @module stands for. */
void perf_map_update(struct perf_map *map, const struct module *module);
/** Takes in the whole lines of @text and returns their length. A later line wins over what it overlaps. */
size_t perf_map_parse(struct perf_map *map, const char *text, size_t size_bytes);
/** Valid until the map next changes. */
const char *perf_map_find(const struct perf_map *map, remote_addr address);
