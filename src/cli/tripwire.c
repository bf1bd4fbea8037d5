/* --stop-when: which call is the one, and what to say once the process stands still in it. */
#include "cli/session.h"

#include "report/words.h"

struct tripwire tripwire_of(const struct options *options)
{
	return (struct tripwire){ options->stop.is_set, options->stop.operations != 0,
				  options->stop.size_bytes };
}

void tripwire_arm(struct session *session)
{
	uint64_t limit_bytes = session->workshop->options->stop.heap_bytes;
	probes_allow(session->probes,
		     limit_bytes - MIN(limit_bytes, heap_totals(session->heap, HEAP_MALLOC)->live_bytes));
}

bool tripwire_watches(void *data, const struct location *location)
{
	const struct workshop *workshop = ((const struct session *)data)->workshop;
	const GPtrArray *functions = workshop->options->stop.functions;
	g_autoptr(GArray) frames = g_array_new(FALSE, FALSE, sizeof(struct source_frame));
	symbolizer_lookup(workshop->symbolizer, location, frames);
	for (guint i = 0; i < frames->len; i++)
		for (guint j = 0; j < functions->len; j++)
			if (function_is_called(g_array_index(frames, struct source_frame, i).function,
					       functions->pdata[j]))
				return true;
	return false;
}

static char *match_operation(struct session *session, const struct waiting_call *call)
{
	const struct extent_event *event = lookout_last_event(session->lookout, (uint32_t)call->tid);
	if (!event || !(session->workshop->options->stop.operations >> event->operation & 1))
		return NULL;
	session->stop_node = event->node;
	return g_strdup_printf("%s of %s by %s", operation_names[event->operation],
			       word_bytes(event->size_bytes).text, event->allocator);
}

static char *match_allocation(struct session *session, const struct waiting_call *call)
{
	const struct stop_conditions *stop = &session->workshop->options->stop;
	const struct signature *signature = signature_of(call->spec);
	session->stop_node = heap_last_stack(session->heap, (uint32_t)call->tid);
	if (!call->spec->size ||
	    (signature->operation >= OP_MAP && !heap_stack_is_applications(session->heap, session->stop_node)))
		return NULL;
	uint64_t size_bytes = heap_size_of_call(session->heap, call->spec, call->args, call->result),
		 live_bytes = heap_totals(session->heap, HEAP_MALLOC)->live_bytes;
	if (!call->spec->inner && live_bytes >= stop->heap_bytes)
		return g_strdup_printf("an allocation of %s, which has brought the heap to %s",
				       word_bytes(size_bytes).text, word_bytes(live_bytes).text);
	if (size_bytes >= stop->size_bytes || call->on_watched_stack)
		return g_strdup_printf("%s of %s",
				       signature->operation >= OP_MAP ? "a mapping" : "an allocation",
				       word_bytes(size_bytes).text);
	return NULL;
}

bool tripwire_trips(void *data, const struct waiting_call *call)
{
	struct session *session = data;
	session_drain(session, false);
	tripwire_arm(session);
	if (session->workshop->stopped_pid || session->over)
		return false;
	g_free(session->stop_reason);
	session->stop_reason = call->spec->inner ? match_operation(session, call) : NULL;
	if (!session->stop_reason)
		session->stop_reason = match_allocation(session, call);
	return session->stop_reason;
}

void tripwire_report(struct session *session)
{
	struct workshop *workshop = session->workshop;
	GString *out = workshop->verdicts;
	workshop->stopped_pid = target_pid(session->target);
	workshop->stopped_tid = session->stop_tid;
	g_autoptr(snapshot) excerpt =
		writer_name_draft(workshop->writer, draft_of_stack(workshop->catalog, session->heap,
								   session->last_facts, session->stop_node));
	append_escaped(g_string_append(out, "STOPPED "), session_name(session));
	g_string_append_printf(out, " (%d), with thread %d in %s:\n", workshop->stopped_pid, session->stop_tid,
			       session->stop_reason);
	report_stack(out, excerpt, SNAPSHOT_ROW(excerpt, sites, snapshot_site, 0)->node, true);
	g_autofree char *gdb = tripwire_gdb_command(workshop->stopped_pid, session->stop_tid);
	g_string_append_printf(out, "To debug it: %s\nTo let it go on: kill -CONT %d\n", gdb,
			       workshop->stopped_pid);
}

char *tripwire_gdb_command(pid_t pid, pid_t tid)
{
	// Once gdb holds the process the stop can be lifted; `continue` would meet it again otherwise.
	// It cannot attach to a first thread that has ended.
	GString *command = g_string_new(NULL);
	g_string_printf(
		command,
		"gdb -p %d -ex 'handle SIGCONT SIGSTOP nostop noprint nopass' -ex 'shell kill -CONT %d'",
		proc_has_ended(pid) ? tid : pid, pid);
	if (tid != pid)
		g_string_append_printf(command,
				       " -ex 'python [t.switch() for t in gdb.selected_inferior().threads() if "
				       "t.ptid[1] == %d]'",
				       tid);
	return g_string_free(command, FALSE);
}
