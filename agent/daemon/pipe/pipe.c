// SPDX-License-Identifier: Apache-2.0
/*
 * The pipe brick's side of the daemon: it passes the host's peer table to the module,
 * and the module's counters to the host. Pipes go on working without it.
 */

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/core.h"
#include "messages.h"

#define JOINING_POLL_MS	100
#define MEMBER_POLL_MS	1000
#define OUTSIDE_POLL_MS	60000
#define JOINING_MS	5000
#define REPORT_GAP_MS	100

/* The region comes only to a guest that has the module, so no device tells install/module. */
#define PROVIDE_MODULE \
	"touch /run/memlego-pipe; [ -e /run/memlego-module ] || [ ! -d /run/systemd/system ] || " \
	"systemctl start --no-block memlego-module.service"

#define NO_EGRESS_HOOK "this kernel lacks CONFIG_NETFILTER_EGRESS, which came with Linux 5.16"

static struct {
	bool has_message;		/* until then, the module keeps the peer table that it has */
	struct group group;
	struct child_job loading;
	struct pipe_report report;
	int64_t poll_at_ms, joining_until_ms;
	struct report_timer timer;
} pipes = { .loading.fd = -1, .timer.gap_ms = REPORT_GAP_MS };

static bool pipe_receive(const struct message *message)
{
	if (!parse_group(message, &pipes.group))
		return false;
	pipes.has_message = pipes.timer.has_changed = true;
	pipes.poll_at_ms = 0;
	pipes.joining_until_ms = now_ms() + JOINING_MS;
	return true;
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

static struct outcome without_module(void)
{
	if (!pipes.group.peer_table.token)
		return (struct outcome){ MEMLEGO_PIPE_OFF, 0 };
	if (child_job_may_start(&pipes.loading))
		child_job_start(&pipes.loading, load, &pipes.group);
	if (pipes.loading.retry_gap_ms)
		return pipes.loading.outcome;
	return (struct outcome){ MEMLEGO_PIPE_STARTING, 0 };
}

/* Give the module the peer table, loading it if need be, and read its counters. */
static struct outcome sync_module(void)
{
	struct memlego_traffic *traffic = &pipes.report.traffic;
	struct memlego_peer_table *peer_table = &pipes.group.peer_table;
	int error = module_ioctl(MEMLEGO_GET_TRAFFIC, traffic) ? errno : 0;

	if (error == EOPNOTSUPP)
		return (struct outcome){ MEMLEGO_PIPE_NO_MODULE, error };
	if (error && error != ENOTTY)
		return without_module();
	/* Whoever removes the module can stop us before it is back. */
	pipes.loading.retry_at_ms = now_ms() + 2 * MEMBER_POLL_MS;
	pipes.loading.retry_gap_ms = 0;
	if (error)
		return (struct outcome){ MEMLEGO_PIPE_OLD_MODULE, 0 };
	if (pipes.has_message && traffic->token != peer_table->token &&
	    (module_ioctl(MEMLEGO_SET_PEER_TABLE, peer_table) || module_ioctl(MEMLEGO_GET_TRAFFIC, traffic)))
		return (struct outcome){ MEMLEGO_PIPE_NO_MODULE, errno };
	return (struct outcome){ MEMLEGO_PIPE_READY, 0 };
}

static void update_report(void)
{
	struct outcome outcome;

	if (child_job_collect(&pipes.loading, MEMLEGO_PIPE_NO_MODULE))
		child_job_back_off(&pipes.loading, pipes.loading.outcome.status != MEMLEGO_PIPE_READY);
	else if (now_ms() < pipes.poll_at_ms)
		return;

	pipes.report.traffic = (struct memlego_traffic){ 0 };
	outcome = sync_module();
	pipes.report.fields = (struct memlego_pipe_report){ outcome.status, outcome.error };
	/* The host sends its peer table until it sees that token, and a new daemon needs it too. */
	if (pipes.has_message)
		pipes.report.traffic.token = pipes.group.peer_table.token;
	else if (pipes.report.traffic.token)
		pipes.report.traffic.token = MEMLEGO_NO_TOKEN;

	pipes.poll_at_ms = now_ms() + (!pipes.group.peer_table.token ? OUTSIDE_POLL_MS :
				       now_ms() < pipes.joining_until_ms ? JOINING_POLL_MS :
				       MEMBER_POLL_MS);
}

static bool has_changed(const struct pipe_report *now, const struct pipe_report *sent)
{
	if (now_ms() >= pipes.timer.sent_at_ms + COUNTERS_GAP_MS)
		return memcmp(now, sent, sizeof(*sent));
	return memcmp(&now->fields, &sent->fields, sizeof(sent->fields)) ||
	       now->traffic.token != sent->traffic.token ||
	       now->traffic.region_mb != sent->traffic.region_mb ||
	       now->traffic.peers != sent->traffic.peers;
}

static void pipe_run(void)
{
	static struct pipe_report sent;

	update_report();
	if (report_is_due(&pipes.timer, has_changed(&pipes.report, &sent))) {
		sent = pipes.report;
		channel_send(MEMLEGO_PIPES, &sent, sizeof(sent));
	}
	wake_at(pipes.poll_at_ms);
	wake_on(pipes.loading.fd, POLLIN, NULL);
}

static struct brick_status pipe_status(struct status *status)
{
	(void)status;
	return (struct brick_status){
		pipes.group.peer_table.token,
		pipes.report.fields.error == EOPNOTSUPP ? NO_EGRESS_HOOK :
		pipes.report.fields.status != MEMLEGO_PIPE_READY ? MODULE_MISSING :
		pipes.report.traffic.region_mb ? NULL : "the host has not given it a region yet",
	};
}

const struct brick pipe_brick = {
	.name = "pipe",
	.receive = pipe_receive,
	.run = pipe_run,
	.status = pipe_status,
};
