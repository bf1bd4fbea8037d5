/* The table of options, as people and as shells read it. */
#include "cli/options.h"
#include "cli/values.h"

#include <string.h>

#define for_each_option(row, command)                                                                          \
	for (const struct option_row *(row) = option_rows; (row)->name; (row)++)                               \
		if (option_applies(row, command))

static const char shell_names[] = "bash zsh fish";

void help_print(FILE *out, enum command command)
{
	if (command == COMMAND_NONE) {
		fputs("memspy shows who holds the memory of a Linux process, and why its RSS is what it "
		      "is.\n\n",
		      out);
		for (const struct command_row *row = &command_rows[COMMAND_RUN]; row->name; row++)
			fprintf(out, "  memspy %s [options] %s\n      %s\n", row->name, row->operands,
				row->summary);
		fputs("\n'memspy COMMAND --help' lists a command's options; 'man memspy' has the rest.\n", out);
		return;
	}
	const struct command_row *chosen = &command_rows[command];
	fprintf(out, "Usage: memspy %s [options] %s\n%c%s.\n\n", chosen->name, chosen->operands,
		g_ascii_toupper(chosen->summary[0]), chosen->summary + 1);
	for_each_option (row, command) {
		g_autofree char *form = g_strjoin(" ", row->name, row->value, NULL);
		fprintf(out, "  %c%c%c --%-18s %s\n", row->letter ? '-' : ' ', row->letter ? row->letter : ' ',
			row->letter ? ',' : ' ', form, row->help);
	}
	for_each_option (row, command) {
		g_autofree char *choices = option_choices(row, command);
		if (*choices && !strstr(row->help, " or "))
			fprintf(out, "\n%s: %s\n", row->value, choices);
	}
	fputs("\nExamples:\n", out);
	for (const char *const *example = chosen->examples; *example; example++)
		fprintf(out, "  %s\n", *example);
}

static bool takes_file(const struct option_row *row)
{
	return g_strcmp0(row->value, "FILE") == 0;
}

static void print_bash(FILE *out)
{
	static const char *const operands[] = {
		[OPERAND_PROGRAM] = "-c -f",
		[OPERAND_PROCESS] = ("-W \"$(cd /proc && echo [0-9]*) $(cat /proc/[0-9]*/comm 2>/dev/null | "
				     "grep -x '[A-Za-z0-9._+-]*')\""),
		[OPERAND_FILE] = "-f",
		[OPERAND_SHELL] = "-W \"bash zsh fish\"",
	};
	fputs("_memspy() {\n"
	      "\tlocal word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD-1]} how\n"
	      "\t[[ $word == = ]] && word=\n"
	      "\t[[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD-2]}\n"
	      "\tcase $COMP_CWORD:${COMP_WORDS[1]}:$before:$word in\n\t1:*) how=(-W '",
	      out);
	for (const struct command_row *row = command_rows; row->name; row++)
		fprintf(out, "%s ", row->name);
	fputs("--help --version') ;;\n", out);
	for (enum command command = COMMAND_RUN; command < COMMANDS; command++) {
		const char *name = command_rows[command].name;
		for_each_option (row, command) {
			g_autofree char *choices = option_choices(row, command);
			if (row->value && row->letter)
				fprintf(out, "\t*:%s:-%c:* | ", name, row->letter);
			if (row->value)
				fprintf(out, "%s*:%s:--%s:*) how=(%s'%s') ;;\n", row->letter ? "" : "\t", name,
					row->name, takes_file(row) ? "-f -W " : "-W ", choices);
		}
		fprintf(out, "\t*:%s:*:-*) how=(-W '", name);
		for_each_option (row, command)
			fprintf(out, "--%s ", row->name);
		fprintf(out, "') ;;\n\t*:%s:*) how=(%s) ;;\n", name, operands[command_rows[command].operand]);
	}
	fputs("\t*) return ;;\n\tesac\n\tmapfile -t COMPREPLY < <(compgen \"${how[@]}\" -- "
	      "\"$word\")\n}\ncomplete -o filenames -F _memspy memspy\n",
	      out);
}

static void print_zsh(FILE *out)
{
	static const char *const operands[] = {
		[OPERAND_PROGRAM] = "'(-)1:program:_command_names -e' '*::argument:_normal'",
		[OPERAND_PROCESS] =
			"'1:process:{compadd -- /proc/<->(:t) ${(f)\"$(cat /proc/<->/comm 2>/dev/null)\"}}'",
		[OPERAND_FILE] = "'*:recording:_files'",
		[OPERAND_SHELL] = "'1:shell:(bash zsh fish)'",
	};
	fputs("#compdef memspy\nif ((CURRENT == 2)); then\n\tlocal -a names=(", out);
	for (const struct command_row *row = &command_rows[COMMAND_RUN]; row->name; row++)
		fprintf(out, "\n\t\t\"%s:%s\"", row->name, row->summary);
	fputs(")\n\t_describe command names\n\treturn\nfi\nshift words\n((CURRENT--))\ncase $words[1] in\n",
	      out);
	for (enum command command = COMMAND_RUN; command < COMMANDS; command++) {
		fprintf(out, "%s) _arguments -S", command_rows[command].name);
		for_each_option (row, command) {
			g_autofree char *choices = option_choices(row, command);
			if (row->letter)
				fprintf(out, " \\\n\t{-%c,--%s%s}", row->letter, row->name,
					row->value ? "=" : "");
			else
				fprintf(out, " \\\n\t'*'--%s%s", row->name, row->value ? "=" : "");
			fprintf(out, "'[%s]", row->help);
			if (row->value)
				fprintf(out, takes_file(row) ? ":%s:_files%s" : ":%s:(%s)", row->value,
					choices);
			fputc('\'', out);
		}
		fprintf(out, " \\\n\t%s ;;\n", operands[command_rows[command].operand]);
	}
	fputs("esac\n", out);
}

static void print_fish(FILE *out)
{
	for (enum command command = COMMAND_RUN; command < COMMANDS; command++) {
		const struct command_row *chosen = &command_rows[command];
		g_autofree char *start =
			g_strdup_printf("complete -c memspy -n '__fish_seen_subcommand_from %s'", chosen->name);
		fprintf(out, "complete -c memspy -n __fish_use_subcommand -f -a %s -d \"%s\"\n", chosen->name,
			chosen->summary);
		if (chosen->operand != OPERAND_FILE)
			fprintf(out, "%s %s-a '%s'\n", start, chosen->operand == OPERAND_PROGRAM ? "" : "-f ",
				chosen->operand == OPERAND_PROGRAM   ? "(__fish_complete_command)"
				: chosen->operand == OPERAND_PROCESS ? "(__fish_complete_pids)"
								     : shell_names);
		for_each_option (row, command) {
			g_autofree char *choices = option_choices(row, command);
			fprintf(out, "%s -l %s", start, row->name);
			if (row->letter)
				fprintf(out, " -s %c", row->letter);
			fprintf(out, "%s -a '%s' -d '%s'\n",
				!row->value       ? ""
				: takes_file(row) ? " -r -F"
						  : " -x",
				choices, row->help);
		}
	}
}

bool completion_print(FILE *out, const char *name, GError **error)
{
	static const struct shell {
		const char *name;
		void (*print)(FILE *out);
	} shells[] = { { "bash", print_bash }, { "zsh", print_zsh }, { "fish", print_fish }, {} };
	const struct shell *shell = parse_choice(name, shells, sizeof *shells, error);
	if (shell)
		shell->print(out);
	return shell;
}
