/* The dashboard. It draws snapshots on a thread of its own, so that a stuck terminal holds up nothing else. */
#pragma once

#include "ui/console.h"

#include <stdint.h>

/** What the user wants of the tracing thread. */
enum dashboard_order {
	ORDER_SNAPSHOT = 1,
	ORDER_SCAN = 2,
	ORDER_FOCUS = 4, /* details of one site's blocks */
	ORDER_LEAVE = 8,
	ORDER_TERMINATE = 16,
	ORDER_KILL = 32,
};

struct dashboard_setup {
	struct console *console; /* NULL unless memspy has started the program */
	const char *recording;
	void (*wake)(void); /* called when there is a new order */
};

struct dashboard;

/** Whether memspy is in the foreground of a terminal that can show it, with no pipeline that may write there
 * too. */
bool dashboard_is_possible(void);
/** Borrows what @setup points to. */
struct dashboard *dashboard_open(const struct dashboard_setup *setup);
/** For any thread: a payload_taker, and a message_taker. */
void dashboard_feed(void *dashboard, GString *payload);
void dashboard_say(void *dashboard, const char *text, bool is_progress);
/** False while it is paused or behind. Changes should then add up at their source. */
bool dashboard_is_ready(const struct dashboard *dashboard);
/** The orders since the last call. For ORDER_FOCUS it sets the site's number in the heap, or 0. */
unsigned dashboard_take_orders(struct dashboard *dashboard, uint32_t *site);
/** Gives the terminal back as it was. */
void dashboard_close(struct dashboard *dashboard);
void dashboard_free(struct dashboard *dashboard);

/** Shows a recording, from the snapshot @index, until the user leaves. */
bool dashboard_view(const char *path, long index, GError **error);
/** Keeps @verdict, which is never freed, at the top of the Overview. */
void dashboard_conclude(struct dashboard *dashboard, const char *verdict);
