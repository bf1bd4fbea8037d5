/* Which modules a target has loaded, and where. */
#pragma once

#include "modules/catalog.h"

struct loaded_module {
	const struct module *module;
	struct image *image;
	remote_addr bias; /* its address in the target, less its address in the file */
	struct remote_range range;
	struct remote_range slack; /* executable bytes behind its code that nothing uses */
	bool is_program;
	bool is_interpreter;
};

struct space;

/** Told of each module that comes or goes. A module that has gone is freed when this returns. May be NULL. */
typedef void space_listener(void *data, const struct loaded_module *module, bool loaded);

struct space *space_new(struct target *target, struct catalog *catalog, space_listener *listener, void *data);
void space_free(struct space *space);

/** Reads the target's mappings again. */
bool space_refresh(struct space *space, GError **error);
/** As of the last refresh. */
const struct maps *space_maps(const struct space *space);
const struct loaded_module *space_module_at(const struct space *space, remote_addr address);
/** NULL past the last. */
const struct loaded_module *space_module(const struct space *space, size_t index);
/** The stand-in module for executable memory that is in no module. */
const struct module *space_generated_code(struct space *space);

/** An injector, a breakpoint, and a continuation. */
enum {
	SPACE_CONTINUATION_AT = ARCH_INJECTOR_BYTES + 16,
	SPACE_SCRATCH_BYTES = SPACE_CONTINUATION_AT + ARCH_CONTINUATION_BYTES
};

/** SPACE_SCRATCH_BYTES at the start of some module's slack, the same while that is loaded; 0 if there is no
 * room. */
remote_addr space_scratch(struct space *space);
/** Whether the first thread's stack may grow to the unmapped @address. */
bool space_is_in_way_of_stack(const struct space *space, remote_addr address);
/** The start of @size_bytes of unmapped memory within a jump of @module, clear of where heap and stack grow; or
 * 0. */
remote_addr space_gap_near(const struct space *space, const struct loaded_module *module, size_t size_bytes);
/** An arch_code_reader for a space. A module's code comes from its file, and so has no patches. */
size_t space_read_code(void *space, remote_addr address, void *buffer, size_t size_bytes);
