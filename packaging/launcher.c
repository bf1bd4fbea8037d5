/* bin/memspy of the portable tarball. Static, so it needs no library; and it sets no variable that a target
 * could inherit. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OWN_ARGUMENTS = 4, EXIT_MEMSPY_FAILED = 125 };

int main(int argc, char **argv)
{
	char *self = realpath("/proc/self/exe", NULL);
	char **arguments = calloc((size_t)argc + OWN_ARGUMENTS, sizeof *arguments), option[] = "--library-path",
	     folder[] = "$ORIGIN/../lib";
	int length = self ? (int)(strrchr(self, '/') - self) : 0;
	// The loader is named memspy, because the process takes its name.
	if (self && arguments && asprintf(&arguments[0], "%.*s/../lib/memspy", length, self) > 0 &&

	    asprintf(&arguments[3], "%.*s/../libexec/memspy", length, self) > 0) {
		arguments[1] = option;
		arguments[2] = folder;
		memcpy(arguments + OWN_ARGUMENTS, argv + 1, (size_t)(argc - 1) * sizeof *argv);
		execv(arguments[0], arguments);
	}
	perror("memspy: cannot start from its folder, which needs /proc, lib/ and libexec/");
	free(self);
	free(arguments);
	return EXIT_MEMSPY_FAILED;
}
