#include "cli/messages.h"

#include "report/words.h"

#include <stdio.h>

static GMutex lock;
static GThreadPool *speaker;
static message_taker *taker;
static void *taker_data;
static GString *held;

static void speak(void *line, void *)
{
	fputs(line, stderr);
	g_free(line);
}

static void post(char *text)
{
	if (!speaker)
		speaker = helper_thread_new(speak, NULL);
	g_thread_pool_push(speaker, text, NULL);
}

[[gnu::format(printf, 2, 0)]] static void tell(bool is_progress, const char *format, va_list args)
{
	[[maybe_unused]] g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
	if (is_progress && !taker)
		return;
	g_autofree char *text = g_strdup_vprintf(format, args);
	g_autoptr(GString) line = g_string_new("memspy: ");
	append_escaped(line, text);
	g_string_append_c(line, '\n');
	if (!taker) {
		post(g_strdup(line->str));
		return;
	}
	taker(taker_data, text, is_progress);
	if (!is_progress)
		g_string_append(held, line->str);
}

void say(const char *format, ...)
{
	va_list args;
	va_start(args, format);
	tell(false, format, args);
	va_end(args);
}

void say_progress(const char *format, ...)
{
	va_list args;
	va_start(args, format);
	tell(true, format, args);
	va_end(args);
}

void say_to(message_taker *new_taker, void *data)
{
	[[maybe_unused]] g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
	if (held)
		post(g_string_free(held, FALSE));
	held = new_taker ? g_string_new(NULL) : NULL;
	taker = new_taker;
	taker_data = data;
}

void say_flush(void)
{
	[[maybe_unused]] g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
	if (speaker)
		g_thread_pool_free(g_steal_pointer(&speaker), FALSE, TRUE);
}
