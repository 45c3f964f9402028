// SPDX-License-Identifier: Apache-2.0
/* memlego-guestd: carries offers from the host to memlego.ko, and reports back. */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "channel.h"
#include "swap.h"

/* The host takes a long silence for a dead daemon, and a flood for an attack. */
#define HEARTBEAT_MS	2000
#define REPORT_GAP_US	20000
#define NICENESS	(-15)

static int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Credit is needed just when the guest is out of memory and busy. */
static void stay_runnable(void)
{
	int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

	if (fd < 0 || dprintf(fd, "-1000\n") < 0)
		err(EXIT_FAILURE, "opting out of the OOM killer (run as root)");
	close(fd);
	if (mlockall(MCL_CURRENT | MCL_FUTURE))
		err(EXIT_FAILURE, "locking memory");
	if (setpriority(PRIO_PROCESS, 0, NICENESS))
		warn("raising priority");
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

static void wait_for_news(int edges, int swaps, struct swap_brick *swap)
{
	struct pollfd fds[] = {
		{ .fd = swaps, .events = POLLPRI },
		{ .fd = edges, .events = POLLIN },
		{ .fd = swap->control, .events = POLLIN },
		{ .fd = swap->child, .events = POLLIN },
	};
	struct epoll_event edge;

	if (poll(fds, sizeof(fds) / sizeof(*fds), HEARTBEAT_MS) < 0 && errno != EINTR)
		err(EXIT_FAILURE, "poll");
	if (fds[0].revents)
		swap_refresh(swap);
	if (fds[1].revents)
		epoll_wait(edges, &edge, 1, 0);
}

int main(int argc, char **argv)
{
	static struct swap_brick swap = { .control = -1, .child = -1 };
	static struct channel channel = { .fd = -1 };
	static struct offer offer;
	int edges, swaps;

	if (argc > 1)
		errx(2, "unexpected argument '%s': the host sends all settings", argv[1]);
	stay_runnable();
	edges = epoll_create1(EPOLL_CLOEXEC);
	if (edges < 0)
		err(EXIT_FAILURE, "epoll");
	swaps = open(SWAPS_PATH, O_RDONLY | O_CLOEXEC);
	if (swaps < 0)
		err(EXIT_FAILURE, SWAPS_PATH);
	swap_refresh(&swap);

	for (;;) {
		struct memlego_report report;

		if (channel.fd < 0 && channel_open(&channel))
			watch_port(edges, channel.fd);
		while (channel_receive(&channel, &offer))
			swap_apply(&swap, &offer);
		swap_maintain(&swap, now_ms());
		report = swap_report(&swap);
		channel_send(&channel, &report, swap.state.held);

		usleep(REPORT_GAP_US);
		wait_for_news(edges, swaps, &swap);
	}
}
