// SPDX-License-Identifier: Apache-2.0
/*
 * The pipe brick's side of the daemon: it passes the host's peer table to the module,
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

#define JOINING_POLL_MS	100
#define MEMBER_POLL_MS	1000
#define OUTSIDE_POLL_MS	60000
#define JOINING_MS	5000

/* The region comes only to a guest that has the module, so no device tells install/module. */
#define PROVIDE_MODULE \
	"touch /run/memlego-pipe; [ -e /run/memlego-module ] || [ ! -d /run/systemd/system ] || " \
	"systemctl start --no-block memlego-module.service"

void pipe_apply(struct pipe_brick *pipe, const struct group *group)
{
	pipe->has_message = true;
	pipe->group = *group;
	pipe->poll_at_ms = 0;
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
	if (!pipe->group.peer_table.token)
		return (struct outcome){ MEMLEGO_PIPE_OFF, 0 };
	if (child_job_may_start(&pipe->loading))
		child_job_start(&pipe->loading, load, &pipe->group);
	if (pipe->loading.retry_gap_ms)
		return pipe->loading.outcome;
	return (struct outcome){ MEMLEGO_PIPE_STARTING, 0 };
}

static struct outcome with_module(struct pipe_brick *pipe, int control)
{
	struct memlego_traffic *traffic = &pipe->report.traffic;
	const struct memlego_peer_table *peer_table = &pipe->group.peer_table;

	pipe->loading.retry_gap_ms = 0;
	if (ioctl(control, MEMLEGO_GET_TRAFFIC, traffic))
		return (struct outcome){ MEMLEGO_PIPE_OLD_MODULE, 0 };
	if (pipe->has_message && traffic->token != peer_table->token &&
	    (ioctl(control, MEMLEGO_SET_PEER_TABLE, peer_table) || ioctl(control, MEMLEGO_GET_TRAFFIC, traffic)))
		return (struct outcome){ MEMLEGO_PIPE_NO_MODULE, errno };
	return (struct outcome){ MEMLEGO_PIPE_READY, 0 };
}

void pipe_maintain(struct pipe_brick *pipe)
{
	struct outcome outcome;
	int control;

	if (child_job_collect(&pipe->loading, MEMLEGO_PIPE_NO_MODULE))
		child_job_back_off(&pipe->loading, pipe->loading.outcome.status != MEMLEGO_PIPE_READY);
	else if (now_ms() < pipe->poll_at_ms)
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
		pipe->loading.retry_at_ms = now_ms() + 2 * MEMBER_POLL_MS;
	}
	pipe->report.fields = (struct memlego_pipe_report){ outcome.status, outcome.error };
	/* The host sends its peer table until it sees that token, and a new daemon needs it too. */
	if (pipe->has_message)
		pipe->report.traffic.token = pipe->group.peer_table.token;
	else if (pipe->report.traffic.token)
		pipe->report.traffic.token = MEMLEGO_NO_TOKEN;

	pipe->poll_at_ms = now_ms() + (!pipe->group.peer_table.token ? OUTSIDE_POLL_MS :
				       now_ms() < pipe->joining_until_ms ? JOINING_POLL_MS :
				       MEMBER_POLL_MS);
}

bool pipe_is_news(const struct pipe_brick *pipe, const struct pipe_report *sent)
{
	const struct pipe_report *now = &pipe->report;

	return now->fields.status != sent->fields.status || now->fields.error != sent->fields.error ||
	       now->traffic.token != sent->traffic.token ||
	       now->traffic.region_mb != sent->traffic.region_mb ||
	       now->traffic.peers != sent->traffic.peers;
}
