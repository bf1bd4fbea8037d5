/* Censuses of a running process, which must hold up neither it nor its events. */
#include "cli/session.h"

/** The gap between two is so many times what one takes, while events come and while none do. */
enum { BUSY_THRIFT = 20, IDLE_THRIFT = 200, NAP_US = 200 };
/** The least gap for the dashboard. An idle server's timers still make a few events. */
enum { LIVELY_GAP_MS = 900, QUIET_GAP_MS = 2400, LIVELY_EVENTS = 1000 };

struct census *inspection_new_census(struct session *session)
{
	lookout_refresh(session->lookout, session->over ? NULL : session->probes, true);
	struct census *census =
		census_new(session->target, session->lookout, session->probes, heap_extents(session->heap),
			   own_memory_room(session->workshop->memory_limit_bytes));
	bool is_exact = !session->workshop->options->sample_bytes && !session->lacks_allocator &&
			!facts_lost_events(session);
	census->knows_all_blocks = is_exact && !session->attached;
	census->counts_older_blocks = is_exact && session->attached;
	census->taken_ms = session_elapsed_ms(session);
	return census;
}

static void take(void *job, void *)
{
	struct inspection *inspection = job;
	census_take(inspection->census);
	inspection->is_taken = true;
	// This wakes the tracing thread.
	kill(getpid(), SIGCHLD);
}

void inspection_start(struct session *session, uint64_t now_ms)
{
	struct inspection *inspection = &session->inspection;
	struct workshop *workshop = session->workshop;
	if (inspection->census || now_ms < inspection->next_ms)
		return;
	inspection->census = inspection_new_census(session);
	inspection->is_taken = false;
	if (!workshop->census_taker)
		workshop->census_taker = helper_thread_new(take, NULL);
	g_thread_pool_push(workshop->census_taker, inspection, NULL);
}

static bool sees_hook(void *data, remote_addr function)
{
	const struct session *session = data;
	return lookout_sees_hook(session->lookout, session->probes, function);
}

static char *name_at(void *data, remote_addr address)
{
	return facts_name_at(probes_space(((const struct session *)data)->probes), address);
}

static void conclude(struct session *session)
{
	struct inspection *inspection = &session->inspection;
	census_close(inspection->census);
	json_decref(inspection->facts);
	inspection->facts =
		census_facts(inspection->census, &(struct hook_namer){ name_at, sees_hook, session }, true);
	g_autoptr(GArray) details = assessor_details(inspection->assessor);
	json_object_set_new(inspection->facts, "site_details", site_details_facts(details));
	uint64_t now_ms = session_elapsed_ms(session), cost_ms = now_ms - inspection->census->taken_ms;
	bool is_busy = session->events != inspection->events_before;
	bool is_quiet = now_ms > QUIET_GAP_MS && session->events - inspection->events_before < LIVELY_EVENTS;
	uint64_t least_ms = is_quiet ? QUIET_GAP_MS : LIVELY_GAP_MS;
	inspection->next_ms = now_ms + MAX(cost_ms * (is_busy ? BUSY_THRIFT : IDLE_THRIFT),
					   session->screen.drafter ? least_ms : 0);
	inspection->events_before = session->events;
	session->screen.next_ms = 0;
}

bool inspection_step(struct session *session)
{
	struct inspection *inspection = &session->inspection;
	if (!inspection->census || !inspection->is_taken)
		return false;
	if (inspection->census->succeeded) {
		if (!inspection->assessor)
			inspection->assessor =
				assessor_new(session->heap, inspection->census, inspection->focus);
		if (!assessor_step(inspection->assessor))
			return true;
		conclude(session);
	}
	inspection_cancel(session);
	return false;
}

void inspection_do_now(struct session *session)
{
	struct census *census = inspection_new_census(session);
	inspection_cancel(session);
	census_take(census);
	session->inspection.census = census;
	session->inspection.is_taken = true;
	while (inspection_step(session))
		continue;
}

void inspection_cancel(struct session *session)
{
	struct inspection *inspection = &session->inspection;
	if (inspection->census && !inspection->is_taken)
		census_abandon(inspection->census);
	while (inspection->census && !inspection->is_taken)
		g_usleep(NAP_US);
	g_clear_pointer(&inspection->assessor, assessor_free);
	g_clear_pointer(&inspection->census, census_free);
}
