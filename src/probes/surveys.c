/* What is to be probed in each module: what the allocators ask for, and what the probes need for themselves. */
#include "probes/engine.h"

#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define GUARD(args) .arg_count = (args), .waits = WAIT_ALWAYS, .optional = true, .guards_recorder = true

const struct probe_spec loader_spec = { .arg_count = 1, .waits = WAIT_ALWAYS };
const struct probe_spec seccomp_prctl_spec = { GUARD(3), .only_arg0 = PR_SET_SECCOMP };
const struct probe_spec seccomp_syscall_spec = { GUARD(4), .only_arg0 = SYS_seccomp };
const struct probe_spec mlockall_spec = { GUARD(1) };

#define EXEC(args) .arg_count = (args), .waits = WAIT_ALWAYS, .optional = true, .execs = true

static const struct probe_spec execv_spec = { EXEC(2) }, execve_spec = { EXEC(3) }, execveat_spec = { EXEC(4) },
			       execl_spec = { EXEC(ARCH_REGISTER_ARGS) },
			       execle_spec = { EXEC(ARCH_REGISTER_ARGS) };

void exec_clear_unused_args(struct waiting_call *call)
{
	size_t count = call->spec->arg_count;
	for (size_t i = 1; (call->spec == &execl_spec || call->spec == &execle_spec) && i < count; i++)
		if (!call->args[i])
			count = MIN(count, i + 1 + (call->spec == &execle_spec));
	memset(call->args + count, 0, sizeof call->args - count * sizeof *call->args);
}

static const struct own_probe {
	const char *symbol;
	const struct probe_spec *spec;
	bool in_loader;
} own_probes[] = {
	{ "_dl_debug_state", &loader_spec, true },
	{ "prctl", &seccomp_prctl_spec, false },
	{ "syscall", &seccomp_syscall_spec, false },
	{ "mlockall", &mlockall_spec, false },
	{ "execve", &execve_spec, false },
	{ "execveat", &execveat_spec, false },
	{ "fexecve", &execve_spec, false },
	{ "execv", &execv_spec, false },
	{ "execvp", &execv_spec, false },
	{ "execvpe", &execve_spec, false },
	{ "execl", &execl_spec, false },
	{ "execlp", &execl_spec, false },
	{ "execle", &execle_spec, false },
};

struct surveys {
	struct catalog *catalog;
	survey_function *survey;
	GHashTable *by_module;
};

static void survey_free(void *data)
{
	struct survey *survey = data;
	g_array_unref(survey->requests);
	g_array_unref(survey->plumbing);
	g_free(survey);
}

struct surveys *surveys_new(struct catalog *catalog, survey_function *survey)
{
	struct surveys *surveys = g_new(struct surveys, 1);
	*surveys = (struct surveys){ catalog, survey, g_hash_table_new_full(NULL, NULL, NULL, survey_free) };
	return surveys;
}

void surveys_free(struct surveys *surveys)
{
	if (!surveys)
		return;
	g_hash_table_destroy(surveys->by_module);
	g_free(surveys);
}

struct catalog *surveys_catalog(const struct surveys *surveys)
{
	return surveys->catalog;
}

static void add_own_probes(const struct loaded_module *module, struct survey *survey)
{
	// The loader is the program when it is run by name, and a static program has its own.
	bool may_load =
		module->is_interpreter || (module->is_program && !image_names_interpreter(module->image));
	size_t count = 0;
	const struct symbol *functions = image_functions(module->image, &count);
	for (const struct own_probe *own = own_probes; own < own_probes + G_N_ELEMENTS(own_probes); own++) {
		for (size_t i = 0; (own->in_loader ? may_load : survey->is_libc) && i < count; i++) {
			if (symbol_is(&functions[i], own->symbol)) {
				struct probe_request request = { own->spec, own->symbol, functions[i].range };
				g_array_append_val(survey->requests, request);
				break;
			}
		}
	}
}

/** One file can be a library in one process, and the loader or the program in the next. */
static void *key_of(const struct module *module, bool is_interpreter, bool is_program)
{
	return GSIZE_TO_POINTER((uintptr_t)module | 2U * is_interpreter | is_program);
}

const struct survey *surveys_get_of_file(struct surveys *surveys, const struct loaded_module *module)
{
	const struct survey *survey =
		g_hash_table_lookup(surveys->by_module, key_of(module->module, false, true));
	return survey ? survey : surveys_get(surveys, module);
}

const struct survey *surveys_get(struct surveys *surveys, const struct loaded_module *module)
{
	void *key = key_of(module->module, module->is_interpreter, module->is_program);
	struct survey *survey = g_hash_table_lookup(surveys->by_module, key);
	if (survey)
		return survey;
	survey = g_new0(struct survey, 1);
	survey->requests = g_array_new(FALSE, FALSE, sizeof(struct probe_request));
	survey->plumbing = g_array_new(FALSE, FALSE, sizeof(struct remote_range));
	surveys->survey(module, survey);
	add_own_probes(module, survey);
	g_hash_table_insert(surveys->by_module, key, survey);
	return survey;
}
