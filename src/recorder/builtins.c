/* What a compiler may call even in freestanding code. */
#include "recorder/recorder.h"

void *memset(void *start, int value, size_t size_bytes)
{
	for (size_t i = 0; i < size_bytes; i++)
		((volatile uint8_t *)start)[i] = (uint8_t)value;
	return start;
}
