	.section .rodata
	.balign 16
	.globl recorder_image, recorder_image_end
recorder_image:
	.incbin "recorder.bin"
recorder_image_end:

	.section .note.GNU-stack, "", @progbits
