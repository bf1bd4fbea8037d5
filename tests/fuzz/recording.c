/* Takes its input as a recording, and as the contents of two snapshots, which a checksum would hide from a fuzzer. */
#include "fuzz/fuzz.h"

#include "report/report.h"
#include "snapshot/recording.h"

static void report_all(const struct snapshot *snap)
{
	static FILE *sink;
	sink = sink ? sink : fopen("/dev/null", "we");
	json_auto_t *list = json_pack("[o]", report_list_entry(snap));
	for (const struct report_format *format = report_formats; format->name; format++) {
		format->write(sink, snap, &(struct report_options){ rankings, 0, NULL });
		format->write(sink, snap, &(struct report_options){ rankings + 6, 2, "a" });
		format->write_list(sink, list);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	g_autoptr(snapshot) whole = recording_parse(data, size, SNAPSHOT_LAST, NULL, NULL, NULL);
	if (whole)
		report_all(whole);
	g_autoptr(snapshot) inner = snapshot_new();
	bool valid = true;
	for (size_t i = 0; valid && i <= size % 2; i++)
		valid = snapshot_apply(inner, data, size, NULL);
	if (valid) {
		snapshot_settle(inner);
		report_all(inner);
	}
	return 0;
}
