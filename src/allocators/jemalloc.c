#include "allocators/jemalloc.h"

#include "allocators/entry_points.h"

#include <string.h>

static const struct signature sig_xallocx = {
	{ .arg_count = 2, .at_return = true, .size = ARG1, .needs_every_block = true },
	.operation = OP_RESIZE_IN_PLACE,
	.block = ARG0
};

/** A call that writes may install hooks, and @block points to what it writes. One that does not even read may
 * free an arena. */
#define CONTROL(args, written)                                                                                 \
	{ { .arg_count = (args),                                                                               \
	    .at_return = true,                                                                                 \
	    .inner = true,                                                                                     \
	    .nesting = NESTING_SHOWS,                                                                          \
	    .optional = true,                                                                                  \
	    .waits = WAIT_ALWAYS,                                                                              \
	    .waits_at_return = true,                                                                           \
	    .needed_arg = (written),                                                                           \
	    .unless_arg = (written) - 2 },                                                                     \
	  .operation = OP_CONTROL,                                                                             \
	  .block = (written) }

static const struct signature sig_mallctl = CONTROL(5, ARG3), sig_mallctlbymib = CONTROL(6, ARG4);

static const struct entry_point extras[] = {
	{ "mallctl", &sig_mallctl }, { "mallctlbymib", &sig_mallctlbymib },
	{ "mallocx", &sig_malloc },  { "rallocx", &sig_realloc },
	{ "xallocx", &sig_xallocx }, { "dallocx", &sig_free },
	{ "sdallocx", &sig_free },   {},
};

const struct allocator jemalloc_allocator = { "jemalloc",
					      (const char *const[]){ "mallctl", "mallocx", "sdallocx", NULL },
					      extras, false };

int32_t jemalloc_discarded_arena(const struct target *target, const struct probe_spec *spec,
				 const uint64_t *args)
{
	// These numbers stand for the names in every version from 5.2.1 to 5.3.1.
	enum { MIB_ARENA = 8, MIB_RESET = 3, MIB_DESTROY = 4 };
	uint64_t mib[3] = {};
	char name[32] = "", *rest = name;
	if (spec == &sig_mallctlbymib.spec && args[1] == G_N_ELEMENTS(mib))
		target_read_some(target, args[0], mib, sizeof mib);
	else if (spec == &sig_mallctl.spec)
		target_read_some(target, args[0], name, sizeof name - 1);
	if (g_str_has_prefix(name, "arena."))
		mib[1] = strtoul(name + strlen("arena."), &rest, 10);
	bool discards = (mib[0] == MIB_ARENA && (mib[2] == MIB_RESET || mib[2] == MIB_DESTROY)) ||
			strcmp(rest, ".reset") == 0 || strcmp(rest, ".destroy") == 0;
	return discards && mib[1] < JEMALLOC_MAX_ARENAS ? (int32_t)mib[1] : ARENA_UNKNOWN;
}

const char *jemalloc_find_version(const struct image *image)
{
	enum { MAX_NUMBERS_BYTES = 16, MAX_VERSION_BYTES = 128 };
	static const char sign[] = "<jemalloc>: ";
	if (!image_search(image, false, 0, sign, strlen(sign)))
		return NULL;
	g_autoptr(GRegex) form =
		g_regex_new("[0-9]+\\.[0-9]+\\.[0-9]+-[0-9]+-g[0-9a-z_]+$", G_REGEX_RAW, 0, NULL);
	for (remote_addr at = 0; (at = image_search(image, false, at + 1, "-g", 2));) {
		size_t size_bytes = 0;
		char text[MAX_VERSION_BYTES] = "";
		remote_addr start = at;
		while (at - start < MAX_NUMBERS_BYTES && *image_bytes(image, start - 1, &size_bytes) &&
		       size_bytes)
			start--;
		const uint8_t *bytes = image_bytes(image, start, &size_bytes);
		memcpy(text, bytes, MIN(size_bytes, sizeof text - 1));
		g_autoptr(GMatchInfo) match = NULL;
		if (g_regex_match(form, text, 0, &match)) {
			g_autofree char *version = g_match_info_fetch(match, 0);
			return g_intern_string(version);
		}
	}
	return "of unknown version";
}
