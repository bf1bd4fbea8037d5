/* The recording's layout, which man/memspy-recording.5 describes. For this folder alone. */
#pragma once

#include <glib.h>
#include <stdint.h>
#include <string.h>

enum { RECORDING_VERSION = 1, MAX_VARINT_BYTES = 10 };

static constexpr uint64_t MAX_PAYLOAD_BYTES = 4ULL << 30;

/** A frame that zstd skips, so that `zstd -d` reads a recording. */
struct recording_header {
	uint32_t skippable_magic;
	uint32_t size_bytes;
	char name[8];
	uint32_t version;
};

static const struct recording_header current_header = { 0x184d2a5d, 12, "memspy", RECORDING_VERSION };

enum section {
	SECTION_FACTS = 1,
	SECTION_LOCATIONS,
	SECTION_NODES,
	SECTION_SITES,
	SECTION_THREADS,
	SECTION_TIMELINE,
	SECTION_EVENTS,
	SECTION_RECLAIM,
};

/** Writes @value at @at, which has room for MAX_VARINT_BYTES, and returns the end. */
static inline uint8_t *varint_put(uint8_t *at, uint64_t value)
{
	for (; value >= 0x80; value >>= 7)
		*at++ = (uint8_t)(value | 0x80);
	*at++ = (uint8_t)value;
	return at;
}

static inline void put_number(GString *out, uint64_t value)
{
	uint8_t bytes[MAX_VARINT_BYTES];
	g_string_append_len(out, (const char *)bytes, varint_put(bytes, value) - bytes);
}

static inline void put_bytes(GString *out, const char *bytes, size_t size_bytes)
{
	put_number(out, size_bytes);
	g_string_append_len(out, bytes, (gssize)size_bytes);
}

/** NULL and "" are the same. */
static inline void put_text(GString *out, const char *text)
{
	put_bytes(out, text ? text : "", text ? strlen(text) : 0);
}

static inline void put_section(GString *out, enum section section, const GString *body)
{
	put_number(out, section);
	put_bytes(out, body->str, body->len);
}
