#include "cli/messages.h"

#include "report/words.h"

#include <stdio.h>

static GThreadPool *speaker;

static void speak(void *line, void *data)
{
	(void)data;
	fputs(line, stderr);
	g_free(line);
}

void say(const char *format, ...)
{
	va_list args;
	va_start(args, format);
	g_autofree char *text = g_strdup_vprintf(format, args);
	va_end(args);
	GString *line = g_string_new("memspy: ");
	append_escaped(line, text);
	g_string_append_c(line, '\n');
	if (!speaker)
		speaker = helper_thread_new(speak, NULL);
	g_thread_pool_push(speaker, g_string_free(line, FALSE), NULL);
}

void say_flush(void)
{
	if (speaker)
		g_thread_pool_free(g_steal_pointer(&speaker), FALSE, TRUE);
}
