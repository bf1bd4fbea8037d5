/* The sites of a JSON report. They hold little but numbers and can be millions, so they are streamed. */
#pragma once

#include "report/report.h"

enum { DUMP_FLAGS = JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6) };

/** Each listed frame's index, ready to be copied into a stack. */
struct frame_number {
	char text[11];
	uint8_t length;
};

void json_append_stack(GString *line, const GArray *stack, const struct frame_number *numbers);
void json_write_sites(FILE *out, const struct snapshot *snapshot, const GPtrArray *sites,
		      const struct frame_number *numbers);
