// SPDX-License-Identifier: Apache-2.0
/* memlego-guestd: tells the host what the guest needs, and passes its offers to memlego.ko. */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "cache.h"
#include "channel.h"
#include "demand.h"
#include "pipe.h"
#include "recall.h"
#include "status.h"
#include "swap.h"
#include "system.h"

/* The host takes a long silence for a dead daemon, and a flood for an attack. */
#define HEARTBEAT_MS	2000
#define QUIET_MS	8000
#define REPORT_GAP_MS	20
#define PRESSURE_GAP_MS	30
#define PIPES_GAP_MS	100
#define CACHE_GAP_MS	200
#define TRAFFIC_GAP_MS	1000
#define NICENESS	(-15)

/* When one kind of message is sent: soon after news, and ever more rarely without. */
struct pace {
	int64_t gap_ms, sent_at_ms, heartbeat_ms;
	bool news;
};

static struct channel channel = { .fd = -1 };
static struct swap_brick swap = { .control = -1, .takeover.fd = -1 };
static struct pipe_brick pipes = { .loading.fd = -1 };
static struct cache_brick cache = { .syncing.fd = -1 };
static struct demand_brick demand;
static struct pace report_pace = { .gap_ms = REPORT_GAP_MS };
static struct pace pressure_pace = { .gap_ms = PRESSURE_GAP_MS };
static struct pace pipes_pace = { .gap_ms = PIPES_GAP_MS };
static struct pace cache_pace = { .gap_ms = CACHE_GAP_MS };
static struct status_server status;
static uint8_t frame[FRAME_MAX];

static int64_t due_ms(const struct pace *pace)
{
	return pace->sent_at_ms + (pace->news ? pace->gap_ms : pace->heartbeat_ms);
}

static bool take_turn(struct pace *pace)
{
	int64_t now = now_ms();

	if (now < due_ms(pace))
		return false;
	/* A host that has sent no terms is an older one, and less patient. */
	if (pace->news || !demand.terms.ram_mb)
		pace->heartbeat_ms = HEARTBEAT_MS;
	else
		pace->heartbeat_ms = MIN(pace->heartbeat_ms * 2, QUIET_MS);
	pace->sent_at_ms = now;
	pace->news = false;
	return true;
}

/* It is needed just when the guest is out of memory and busy. */
static void stay_runnable(void)
{
	if (!write_setting("/proc/self/oom_score_adj", "-1000"))
		err(EXIT_FAILURE, "opting out of the OOM killer (run as root)");
	/* Each further arena would be locked as well. */
	mallopt(M_ARENA_MAX, 1);
	if (mlockall(MCL_CURRENT | MCL_FUTURE))
		err(EXIT_FAILURE, "locking memory");
	set_thread_niceness(NICENESS);
}

/*
 * A port with no agent behind it polls as hung up, again and again. Through an
 * edge-triggered epoll it wakes us once when the agent leaves or comes back.
 */
static void watch_port(int edges, int port)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };

	if (epoll_ctl(edges, EPOLL_CTL_ADD, port, &event))
		err(EXIT_FAILURE, "watching the channel");
}

/* Returns whether there was any message. */
static bool listen_to_host(void)
{
	static struct message message;
	bool heard = false;

	while (channel_receive(&channel, &message)) {
		heard = true;
		if (message.type == MEMLEGO_TERMS) {
			demand_apply(&demand, &message.terms);
		} else if (message.type == MEMLEGO_GROUP) {
			pipe_apply(&pipes, &message.group);
			pipes_pace.news = true;
		} else if (message.type == MEMLEGO_CACHE) {
			cache_apply(&cache, &message.cache);
			cache_pace.news = true;
		} else {
			swap_apply(&swap, &message.offer);
			report_pace.news = true;
		}
	}
	return heard;
}

static void tell_pressure(bool stalled)
{
	static struct memlego_pressure sent;
	static struct recall recall;

	if (stalled || now_ms() >= demand.poll_at_ms) {
		demand_poll(&demand, stalled);
		recall_maintain(&recall, &demand, &swap);
		pressure_pace.news |= demand_is_news(&demand, &sent);
	}
	if (take_turn(&pressure_pace)) {
		sent = demand.pressure;
		channel_send(&channel, frame, frame_put_pressure(frame, &sent));
	}
}

static void tell_swap(void)
{
	static struct memlego_report sent;
	struct memlego_report report;

	swap_maintain(&swap);
	report = swap_report(&swap);
	report_pace.news |= memcmp(&report, &sent, sizeof(report)) != 0;
	if (take_turn(&report_pace)) {
		sent = report;
		channel_send(&channel, frame, frame_put_report(frame, &sent, swap.state.held));
	}
}

static void tell_pipes(void)
{
	static struct pipe_report sent;

	pipe_maintain(&pipes);
	pipes_pace.news |= pipe_is_news(&pipes, &sent) ||
			   (memcmp(&pipes.report, &sent, sizeof(sent)) &&
			    now_ms() >= pipes_pace.sent_at_ms + TRAFFIC_GAP_MS);
	if (take_turn(&pipes_pace)) {
		sent = pipes.report;
		channel_send(&channel, frame, frame_put_pipes(frame, &sent));
	}
}

static void tell_cache(void)
{
	static struct cache_report sent;

	cache_maintain(&cache);
	cache_pace.news |= cache_is_news(&cache, &sent) ||
			   (memcmp(&cache.report, &sent, sizeof(sent)) &&
			    now_ms() >= cache_pace.sent_at_ms + TRAFFIC_GAP_MS);
	if (!take_turn(&cache_pace))
		return;
	sent = cache.report;
	/* Most guests have no cache, and say nothing of it. */
	if (cache.offer.fields.most_chunks || sent.state.chunks || sent.state.disks)
		channel_send(&channel, frame, frame_put_cache(frame, &sent));
}

static void tell_everything(void)
{
	report_pace.news = pressure_pace.news = pipes_pace.news = cache_pace.news = true;
}

/* Returns whether the guest has stalled. */
static bool wait_for_news(int edges, int swaps)
{
	bool resting = now_ms() < status.rest_until_ms;
	struct pollfd fds[] = {
		{ .fd = swaps, .events = POLLPRI },
		{ .fd = edges, .events = POLLIN },
		{ .fd = report_pace.news ? -1 : swap.control, .events = POLLIN },
		{ .fd = demand.stalls, .events = POLLPRI },
		{ .fd = swap.takeover.fd, .events = POLLIN },
		{ .fd = pipes.loading.fd, .events = POLLIN },
		{ .fd = resting ? -1 : status.fd, .events = POLLIN },
		{ .fd = cache.syncing.fd, .events = POLLIN },
	};
	int64_t tell_at_ms = MIN(due_ms(&report_pace), MIN(due_ms(&pressure_pace), due_ms(&pipes_pace)));
	int64_t timeout_ms = MIN(tell_at_ms, MIN(demand.poll_at_ms, pipes.poll_at_ms)) - now_ms();
	struct epoll_event edge;

	timeout_ms = MIN(timeout_ms, MIN(due_ms(&cache_pace), cache.poll_at_ms) - now_ms());
	if (resting)
		timeout_ms = MIN(timeout_ms, status.rest_until_ms - now_ms());
	if (poll(fds, sizeof(fds) / sizeof(*fds), MAX(timeout_ms, 0)) < 0 && errno != EINTR)
		err(EXIT_FAILURE, "poll");
	if (fds[0].revents)
		swap_refresh(&swap);
	if (fds[1].revents) {
		epoll_wait(edges, &edge, 1, 0);
		/* With nothing to read, it is an agent that has come or gone. */
		if (!listen_to_host())
			tell_everything();
	}
	if (fds[2].revents)
		report_pace.news = true;
	if (fds[6].revents) {
		cache_refresh(&cache);
		status_answer(&status, &demand, &swap, &pipes, &cache);
	}
	return fds[3].revents;
}

static int run_command(int argc, char **argv)
{
	bool as_json = argc == 3 && !strcmp(argv[2], "--json");

	if (strcmp(argv[1], "status") || argc > 2 + as_json)
		errx(2, "unexpected argument '%s': the only command is 'status [--json]'",
		     argv[strcmp(argv[1], "status") ? 1 : argc - 1]);
	return status_show(as_json);
}

int main(int argc, char **argv)
{
	bool stalled = false;
	int edges, swaps;

	if (argc > 1)
		return run_command(argc, argv);
	stay_runnable();
	edges = epoll_create1(EPOLL_CLOEXEC);
	if (edges < 0)
		err(EXIT_FAILURE, "epoll");
	swaps = open(SWAPS_PATH, O_RDONLY | O_CLOEXEC);
	if (swaps < 0)
		err(EXIT_FAILURE, SWAPS_PATH);
	swap_refresh(&swap);
	demand_start(&demand);
	status_listen(&status);
	tell_everything();

	for (;;) {
		if (channel.fd < 0 && channel_open(&channel))
			watch_port(edges, channel.fd);
		/* What was still in the port's queue, its driver has dropped with the old QEMU. */
		if (swap_resume(&swap)) {
			channel_discard(&channel);
			tell_everything();
		}
		tell_pressure(stalled);
		tell_swap();
		tell_pipes();
		tell_cache();
		stalled = wait_for_news(edges, swaps);
	}
}
