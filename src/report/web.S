/* The files of web/, as strings. */
.macro embed name, file
	.globl \name
	.hidden \name
\name:
	.incbin "\file"
	.byte 0
.endm

	.section .rodata
	embed flame_script, "src/report/web/flame.js"
	embed page_script, "src/report/web/page.js"
	embed page_style, "src/report/web/page.css"

	.section .note.GNU-stack, "", @progbits
