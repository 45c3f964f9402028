// SPDX-License-Identifier: Apache-2.0
/* memlego-dirty, which 'memlego-guest dirty' runs. */

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"
#include "message.h"
#include "page.h"

#define FAIL(status, ...) (memlego_warn(__VA_ARGS__), exit(status))
#define MISUSE 2
#define STAMP_VERSION 1

static const char usage[] =
	"usage: memlego-guest dirty PID [--interval SECONDS [--count N]] [--ranges] [--json]\n\n"
	"Shows how many pages a process has written since this was last asked, or since it began.\n"
	"The process is held still for the moment of each reading.\n\n"
	"  --interval SECONDS  start afresh, and report at that interval\n"
	"  --count N           end after that many reports\n"
	"  --ranges            list the pages' addresses\n"
	"  --json              print a line of JSON for each report\n";

struct options {
	pid_t pid;
	double interval, count;
	bool ranges, json;
};

static double number(const char *what, const char *text, double least, double most)
{
	char *end;
	double value = strtod(text, &end);
	bool is_whole = least >= 1;

	if (end[strspn(end, " \t\r\n")] || !(value >= least && value <= most) ||
	    (is_whole && value != (long)value))
		FAIL(MISUSE, "%s is '%.80s': give a%s number from %g to %.0f", what, text,
		     is_whole ? " whole" : "", least, most);
	return value;
}

static struct options parse(int argc, char **argv)
{
	static const struct option known[] = {
		{ "interval", required_argument, NULL, 'i' },
		{ "count", required_argument, NULL, 'c' },
		{ "ranges", no_argument, NULL, 'r' },
		{ "json", no_argument, NULL, 'j' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct options options = { 0 };
	int letter;

	opterr = 0;
	while ((letter = getopt_long(argc, argv, ":h", known, NULL)) != -1) {
		if (letter == 'i')
			options.interval = number("--interval", optarg, 0.01, 86400);
		else if (letter == 'c')
			options.count = number("--count", optarg, 1, INT_MAX);
		else if (letter == 'h')
			exit(fputs(usage, stdout) < 0);
		else if (letter == ':' || letter == '?')
			FAIL(MISUSE, "'%.80s' %s: see --help", argv[optind - 1],
			     letter == ':' ? "needs a value" : "is no option");
		options.ranges |= letter == 'r';
		options.json |= letter == 'j';
	}
	if (optind != argc - 1)
		FAIL(MISUSE, "give the id of one process, as 'pidof' prints it, or see --help");
	if (options.count && !options.interval)
		FAIL(MISUSE, "--count needs --interval");
	options.pid = number("the process id", argv[optind], 1, INT_MAX);
	return options;
}

__attribute__((noreturn)) static void fail_for(pid_t pid)
{
	const char *why = errno == ESRCH     ? "there is none, or it has no memory: see 'ps'" :
			  errno == EPERM     ? "that needs root, and no debugger on it" :
			  errno == EBUSY     ? "something else is tracking it: end that first" :
			  errno == ETIMEDOUT ? "one of its threads does not stop: try again" :
			  errno == ENOTSUP   ? "this kernel lacks CONFIG_MEM_SOFT_DIRTY" :
					       strerror(errno);

	FAIL(EXIT_FAILURE, "cannot track process %d: %s", pid, why);
}

/*
 * The kernel keeps the bits from one run to the next, but not the time. That is in a file for
 * each process: a version, and the reading's seconds since the boot. Returns the last, or zero.
 */
static double swap_stamp(pid_t pid, double now)
{
	const char *home = geteuid() ? secure_getenv("XDG_RUNTIME_DIR") : "/run";
	char path[PATH_MAX];
	double last = 0;
	int version = 0;
	FILE *file;

	if (!home || snprintf(path, sizeof(path) - 16, "%s/memlego-dirty", home) >= PATH_MAX - 16)
		return -1;
	mkdir(path, 0700);
	sprintf(path + strlen(path), "/%d", pid);
	file = fopen(path, "a+");
	if (!file)
		return -1;
	if (fscanf(file, "%d %lf", &version, &last) != 2 || version != STAMP_VERSION)
		last = 0;
	if (ftruncate(fileno(file), 0) || fseek(file, 0, SEEK_SET) ||
	    fprintf(file, "%d %f\n", STAMP_VERSION, now) < 0)
		last = -1;
	return fclose(file) ? -1 : last;
}

static void show_json(const struct options *options, const struct memlego_dirty_pages *pages)
{
	printf("{\"version\": 1, \"pid\": %d, \"seconds\": %.3f, \"written_pages\": %zu, "
	       "\"pages_per_second\": %.1f, \"assumed_pages\": %zu", options->pid, pages->seconds,
	       pages->written, pages->per_second, pages->assumed);
	if (options->ranges) {
		printf(", \"ranges\": [");
		for (size_t i = 0; i < pages->count; i++)
			printf("%s{\"start\": %" PRIuPTR ", \"end\": %" PRIuPTR
			       ", \"assumed\": %s}",
			       i ? ", " : "", pages->ranges[i].start, pages->ranges[i].end,
			       pages->ranges[i].is_assumed ? "true" : "false");
		printf("]");
	}
	puts("}");
}

static void show_text(const struct options *options, const struct memlego_dirty_pages *pages)
{
	printf("%zu page%s written in %.2f s: %.0f a second, or %.2f MiB/s", pages->written,
	       pages->written == 1 ? "" : "s", pages->seconds, pages->per_second,
	       pages->per_second * PAGE / (1 << 20));
	if (pages->assumed)
		printf("; %zu more cannot be tracked", pages->assumed);
	puts("");
	for (size_t i = 0; options->ranges && i < pages->count; i++)
		printf("%012" PRIxPTR "-%012" PRIxPTR "%s\n", pages->ranges[i].start,
		       pages->ranges[i].end, pages->ranges[i].is_assumed ? " assumed" : "");
}

static void report(const struct options *options, struct memlego_dirty *dirty)
{
	double began = dirty_now(), last = swap_stamp(options->pid, began);
	struct memlego_dirty_pages pages;

	if (last < 0 && !options->interval)
		FAIL(EXIT_FAILURE,
		     "cannot note the time in $XDG_RUNTIME_DIR or /run: use --interval");
	if (memlego_dirty_collect(dirty, &pages)) {
		int error = errno;

		/* The bits are as they were. */
		swap_stamp(options->pid, last);
		errno = error;
		fail_for(options->pid);
	}
	/* A stamp from before the process began is that of another with its id. */
	if (!options->interval && began - last < pages.seconds) {
		pages.seconds = began - last;
		pages.per_second = pages.written / pages.seconds;
	}
	(options->json ? show_json : show_text)(options, &pages);
	if (fflush(stdout))
		FAIL(EXIT_FAILURE, "cannot write the report: %m");
}

int main(int argc, char **argv)
{
	struct options options = parse(argc, argv);
	struct timespec pause = { options.interval,
				  (options.interval - (long)options.interval) * 1e9 };
	unsigned int flags = MEMLEGO_DIRTY_SOFT | (options.interval ? 0 : MEMLEGO_DIRTY_BACKLOG);
	struct memlego_dirty *dirty = memlego_dirty_open(options.pid, flags);

	if (!dirty)
		fail_for(options.pid);
	if (options.interval)
		swap_stamp(options.pid, dirty_now());
	do {
		nanosleep(&pause, NULL);
		report(&options, dirty);
	} while (options.interval && --options.count);
	memlego_dirty_close(dirty);
	return 0;
}
