/* Carries the verdict on a program's leaks over its exec, if that is the exec at which it was scanned. */
#include "cli/session.h"

/** A thread that has used the heap since its exec has come back from that. */
static bool is_exec_under_way(const struct session *session)
{
	return session->exec.leaks &&
	       session->exec.thread_events ==
		       heap_thread_events(session->heap, (uint32_t)session->exec.call.tid);
}

/** execvp() and its kin call or jump to execve(), from frames that have stale words in them. */
static bool is_part_of_exec(const struct session *session, const struct waiting_call *call)
{
	const struct waiting_call *outer = &session->exec.call;
	remote_addr word = 0;
	return is_exec_under_way(session) && call->tid == outer->tid && call->caller_sp <= outer->caller_sp &&
	       call->spec != outer->spec &&
	       target_read(session->target, outer->caller_sp - sizeof word, &word, sizeof word, NULL) &&
	       word == outer->return_address;
}

static char *read_path(const struct target *target, remote_addr address)
{
	char path[PATH_MAX];
	return g_strndup(path, target_read_some(target, address, path, sizeof path));
}

/** If not, the exec that was seen has failed, and another has gone past libc. */
static bool was_path_seen(const struct session *session)
{
	g_autofree char *path =
		read_path(session->target, proc_auxiliary(target_tid(session->target), AT_EXECFN));
	return g_hash_table_contains(session->exec_paths, path) || g_str_has_prefix(path, "/dev/fd/");
}

void scan_before_exec(void *data, const struct waiting_call *call)
{
	struct session *session = data;
	session_drain(session, false);
	// The path is the first argument, or the second of execveat().
	for (size_t i = 0; i < 2; i++)
		g_hash_table_add(session->exec_paths, read_path(session->target, call->args[i]));
	if (is_part_of_exec(session, call))
		return;
	json_auto_t *verdict =
		heap_own_blocks(session->heap) ? scan_judge(scan_read(session, SCAN_BEFORE_EXEC, call)) : NULL;
	// Another thread's exec may be what has made this scan fail.
	if (verdict && !facts_get(verdict, "lost_bytes"))
		return;
	json_decref(session->exec.leaks);
	session->exec = (struct exec_scan){ json_incref(verdict), *call,
					    heap_thread_events(session->heap, (uint32_t)call->tid) };
}

bool scan_follow_exec(struct session *session)
{
	bool is_whole = is_exec_under_way(session) && was_path_seen(session);
	g_hash_table_remove_all(session->exec_paths);
	json_auto_t *verdict = g_steal_pointer(&session->exec.leaks);
	if (is_whole) {
		json_decref(session->past_leaks);
		session->past_leaks = json_incref(verdict);
	} else if (session->workshop->options->leaks && heap_own_blocks(session->heap)) {
		session->past_leaks = session->past_leaks ? session->past_leaks : json_object();
		json_object_set_new(session->past_leaks, "unscanned_programs",
				    json_count(facts_number(session->past_leaks, "unscanned_programs") + 1));
	}
	return is_whole;
}
