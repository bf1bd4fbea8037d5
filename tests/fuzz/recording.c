/* Takes its input as a recording, and as the contents of two snapshots, which a checksum would hide from a fuzzer. */
#include "fuzz/fuzz.h"

#include "report/report.h"
#include "snapshot/diff.h"
#include "snapshot/recording.h"

static struct snapshot *parse(const uint8_t *data, size_t size)
{
	struct snapshot *whole = recording_parse(data, size, SNAPSHOT_LAST, NULL, NULL, NULL);
	if (whole)
		return whole;
	g_autoptr(snapshot) inner = snapshot_new();
	for (size_t i = 0; i <= size % 2; i++)
		if (!snapshot_apply(inner, data, size, NULL))
			return NULL;
	snapshot_settle(inner);
	return g_steal_pointer(&inner);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static FILE *sink;
	sink = sink ? sink : fopen("/dev/null", "we");
	g_autoptr(snapshot) snap = parse(data, size);
	if (!snap)
		return 0;
	json_auto_t *list = json_pack("[o]", report_list_entry(snap));
	g_autoptr(snapshot) diff = snapshot_diff(parse(data, size), parse(data, size));
	const struct report_options plain = { rankings, 100, NULL, NULL },
				    choosy = { rankings + 6, 2, "a", "mmap" };
	for (const struct report_format *format = report_formats; format->name; format++) {
		format->write(sink, snap, size % 4 < 2 ? &plain : &choosy);
		if (format->write_list)
			format->write_list(sink, list);
		if (format->write_diff)
			format->write_diff(sink, diff, &plain);
	}
	return 0;
}
