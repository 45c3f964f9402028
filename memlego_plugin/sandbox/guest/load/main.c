// SPDX-License-Identifier: Apache-2.0
/*
 * memlego-load: work for sandbox guests that checks every byte that it reads.
 *
 * It reads lines of "COMMAND NUMBER", and answers each with "done COUNT SECONDS".
 * Lines of "progress COUNT" and "note NAME VALUE" may come before that.
 * On a wrong byte it says where, and exits.
 */

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "load.h"

static const struct {
	const char *name;
	uint64_t (*run)(uint64_t number);
} commands[] = {
	{ "resize", pages_resize },		/* hold MB of incompressible pages */
	{ "focus", pages_focus },		/* touch only the first MB; 0 for all */
	{ "thin", pages_thin },			/* free PERCENT of them, at random */
	{ "touch", pages_touch },		/* update random ones for SECONDS */
	{ "sweep", pages_sweep },		/* the same, but one after another */
	{ "verify", pages_verify },		/* check all of each */
	{ "redis-resize", redis_resize },	/* work on MB of values from now on */
	{ "redis-serve", redis_serve },		/* set them, then get, for SECONDS */
	{ "redis-get", redis_get },		/* the same, but SECONDS after the sets */
	{ "redis-trace", redis_trace },		/* count gets by the tenth of a second */
	{ "redis-latency", redis_latency },	/* time a get now and then, for SECONDS */
	{ "redis-flush", redis_flush },
	{ "memcached-resize", memcached_resize },	/* set MB of values */
	{ "memcached-get", memcached_get },	/* get them for SECONDS */
	{ "file-resize", file_resize },		/* write a file of MB */
	{ "file-rewrite", file_rewrite },	/* give it new contents, in place */
	{ "file-focus", file_focus },		/* use only its first MB */
	{ "file-read", file_read },		/* read() random pages for SECONDS */
	{ "file-direct", file_direct },		/* read COUNT of them past the page cache */
	{ "file-map", file_map },		/* the same through a mapping */
	{ "file-cached", file_cached },		/* count those that are in RAM */
	{ "replay-fill", replay_fill },		/* keep MB, half of it in a file */
	{ "replay-sweep", replay_sweep },	/* touch all of that once */
	{ "replay-row", replay_row },		/* add a working set of PAGES */
	{ "replay-run", replay_run },		/* play those, for MILLISECONDS each */
	{ "replay-rewind", replay_rewind },	/* go back to where the last run began */
	{ "available", spike_available },	/* MiB, by the kernel's estimate */
	{ "grab", spike_grab },			/* hold MB of zeros, as fast as can be */
	{ "pipes", spike_pipes },		/* hold MB of the kernel's memory, in pipes */
	{ "lock", spike_lock },			/* mlockall(), for what is grabbed next too */
	{ "watch", spike_watch },		/* time the balloon's release of MB */
};

#define COMMANDS (sizeof(commands) / sizeof(*commands))

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void note(const char *name, int64_t value)
{
	printf("note %s %" PRId64 "\n", name, value);
}

int open_counters(const char *path)
{
	int fd = open(path, O_RDONLY);

	if (fd < 0)
		err(EXIT_FAILURE, "%s", path);
	return fd;
}

int64_t counter(int fd, const char *name)
{
	static char text[8192];
	ssize_t length = 0, more;
	const char *at;

	while ((more = pread(fd, text + length, sizeof(text) - 1 - length, length)) > 0)
		length += more;
	text[length] = 0;
	at = strstr(text, name);
	if (!at)
		errx(EXIT_FAILURE, "the kernel has no counter '%s'", name);
	return atoll(at + strlen(name));
}

int connect_to(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)))
		err(EXIT_FAILURE, "%s", path);
	return fd;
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
