// SPDX-License-Identifier: Apache-2.0
/* Sleeping until the first of the times and descriptors that have been asked for. */

#include <err.h>
#include <errno.h>
#include <stdlib.h>

#include "core.h"

#define MAX_FDS 32

static struct pollfd fds[MAX_FDS];
static bool *flags[MAX_FDS];
static int count;
static int64_t first_ms = INT64_MAX;

void wake_at(int64_t at_ms)
{
	first_ms = MIN(first_ms, at_ms);
}

void wake_on(int fd, short events, bool *flag)
{
	if (count == MAX_FDS)
		errx(EXIT_FAILURE, "more than %d descriptors to poll: raise MAX_FDS", MAX_FDS);
	fds[count] = (struct pollfd){ .fd = fd, .events = events };
	flags[count++] = flag;
}

void wait_for_events(void)
{
	int64_t timeout_ms = first_ms - now_ms();

	if (poll(fds, count, MIN(MAX(timeout_ms, 0), INT_MAX)) < 0 && errno != EINTR)
		err(EXIT_FAILURE, "poll");
	for (int i = 0; i < count; i++)
		if (fds[i].revents && flags[i])
			*flags[i] = true;
	count = 0;
	first_ms = INT64_MAX;
}
