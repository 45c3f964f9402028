// SPDX-License-Identifier: Apache-2.0
/*
 * memlego-load: work for sandbox guests that checks every byte that it reads.
 *
 * It reads lines of "COMMAND NUMBER", and answers each with "done COUNT SECONDS".
 * On a wrong byte it says where, and exits.
 */

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "load.h"

static const struct {
	const char *name;
	uint64_t (*run)(uint64_t number);
} commands[] = {
	{ "resize", pages_resize },		/* hold MB of incompressible pages */
	{ "thin", pages_thin },			/* free PERCENT of them, at random */
	{ "touch", pages_touch },		/* update random ones for SECONDS */
	{ "verify", pages_verify },		/* check all of each */
	{ "redis-resize", redis_resize },	/* work on MB of values from now on */
	{ "redis-serve", redis_serve },		/* set them, then get, for SECONDS */
	{ "redis-get", redis_get },		/* the same, but SECONDS after the sets */
	{ "redis-flush", redis_flush },
};

#define COMMANDS (sizeof(commands) / sizeof(*commands))

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void)
{
	char line[128];

	setlinebuf(stdout);
	while (fgets(line, sizeof(line), stdin)) {
		uint64_t number = 0, count;
		char name[32] = "";
		double began = now();
		size_t i = 0;

		sscanf(line, "%31s %" SCNu64, name, &number);
		while (i < COMMANDS && strcmp(name, commands[i].name))
			i++;
		if (i == COMMANDS)
			errx(2, "unknown command '%s'", name);
		count = commands[i].run(number);
		printf("done %" PRIu64 " %.3f\n", count, now() - began);
	}
	return EXIT_SUCCESS;
}
