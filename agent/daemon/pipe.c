// SPDX-License-Identifier: Apache-2.0
/*
 * The pipe brick's side of the daemon: it passes the host's roster to the module,
 * and the module's counters to the host. Pipes go on working without it.
 */

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "module.h"
#include "pipe.h"
#include "system.h"

#define JOINING_LOOK_MS	100
#define MEMBER_LOOK_MS	1000
#define OUTSIDE_LOOK_MS	60000
#define JOINING_MS	5000

/* The region comes only to a guest that has the module, so no device tells install/module. */
#define PROVIDE_MODULE \
	"touch /run/memlego-pipe; [ -e /run/memlego-module ] || [ ! -d /run/systemd/system ] || " \
	"systemctl start --no-block memlego-module.service"

void pipe_apply(struct pipe_brick *pipe, const struct group *group)
{
	pipe->heard = true;
	pipe->group = *group;
	pipe->look_at_ms = 0;
	pipe->joining_until_ms = now_ms() + JOINING_MS;
}

static struct outcome load(const void *argument)
{
	const struct group *group = argument;
	int error = module_load(group->window_mb);

	if (!access(CONTROL_PATH, F_OK))
		return (struct outcome){ MEMLEGO_PIPE_READY, 0 };
	if (system(PROVIDE_MODULE) && !error)
		error = ENOPKG;
	return (struct outcome){ MEMLEGO_PIPE_NO_MODULE, error };
}

static struct outcome without_module(struct pipe_brick *pipe)
{
	if (!pipe->group.roster.token)
		return (struct outcome){ MEMLEGO_PIPE_OFF, 0 };
	if (errand_may_start(&pipe->loading))
		errand_start(&pipe->loading, load, &pipe->group);
	if (pipe->loading.retry_gap_ms)
		return pipe->loading.outcome;
	return (struct outcome){ MEMLEGO_PIPE_STARTING, 0 };
}

static struct outcome with_module(struct pipe_brick *pipe, int control)
{
	struct memlego_traffic *traffic = &pipe->report.traffic;
	const struct memlego_roster *roster = &pipe->group.roster;

	pipe->loading.retry_gap_ms = 0;
	if (ioctl(control, MEMLEGO_GET_TRAFFIC, traffic))
		return (struct outcome){ MEMLEGO_PIPE_OLD_MODULE, 0 };
	if (pipe->heard && traffic->token != roster->token &&
	    (ioctl(control, MEMLEGO_SET_ROSTER, roster) || ioctl(control, MEMLEGO_GET_TRAFFIC, traffic)))
		return (struct outcome){ MEMLEGO_PIPE_NO_MODULE, errno };
	return (struct outcome){ MEMLEGO_PIPE_READY, 0 };
}

void pipe_maintain(struct pipe_brick *pipe)
{
	struct outcome outcome;
	int control;

	if (errand_collect(&pipe->loading, MEMLEGO_PIPE_NO_MODULE))
		errand_judge(&pipe->loading, pipe->loading.outcome.status != MEMLEGO_PIPE_READY);
	else if (now_ms() < pipe->look_at_ms)
		return;

	/* Not kept open, which would stand in the way of rmmod. */
	control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	pipe->report.traffic = (struct memlego_traffic){ 0 };
	if (control < 0) {
		outcome = without_module(pipe);
	} else {
		outcome = with_module(pipe, control);
		close(control);
		/* Whoever removes the module can stop us before it is back. */
		pipe->loading.retry_at_ms = now_ms() + 2 * MEMBER_LOOK_MS;
	}
	pipe->report.fields = (struct memlego_pipe_report){ outcome.status, outcome.error };
	/* The host sends its roster until it sees that token, and a new daemon needs it too. */
	if (pipe->heard)
		pipe->report.traffic.token = pipe->group.roster.token;
	else if (pipe->report.traffic.token)
		pipe->report.traffic.token = MEMLEGO_NO_TOKEN;

	pipe->look_at_ms = now_ms() + (!pipe->group.roster.token ? OUTSIDE_LOOK_MS :
				       now_ms() < pipe->joining_until_ms ? JOINING_LOOK_MS :
				       MEMBER_LOOK_MS);
}

bool pipe_is_news(const struct pipe_brick *pipe, const struct pipe_report *told)
{
	const struct pipe_report *now = &pipe->report;

	return now->fields.status != told->fields.status || now->fields.error != told->fields.error ||
	       now->traffic.token != told->traffic.token ||
	       now->traffic.region_mb != told->traffic.region_mb ||
	       now->traffic.peers != told->traffic.peers;
}
