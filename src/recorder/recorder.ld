/* The recorder's flat image: struct recorder_entries, code, the gate's page at RECORDER_CODE_BYTES, and the shared memory. */
ENTRY(recorder_enter)
SECTIONS
{
	. = 0;
	.text : {
		LONG(recorder_enter)
		LONG(recorder_leave)
		LONG(recorder_measure)
		*(.text .text.* .rodata .rodata.*)
	}
	.state : { *(.data .data.* .bss .bss.* .got .got.*) }
	ASSERT(SIZEOF(.state) == 0, "the recorder's image is mapped read-only")
	ASSERT(. <= 0x4000, "the recorder has outgrown RECORDER_CODE_BYTES")
	.gate 0x4000 (NOLOAD) : { recorder_gate = .; . += 0x1000; recorder_memory = .; }
	/DISCARD/ : { *(.eh_frame .note.* .comment) }
}
