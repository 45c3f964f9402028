// SPDX-License-Identifier: Apache-2.0
/* The virtio-serial port to the host's agent, and how often to report on it. */

#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "core.h"

#define PORTS		"/sys/class/virtio-ports"
/* The host takes a long silence for a dead daemon, and a flood for an attack. */
#define HEARTBEAT_MS	2000
#define QUIET_MS	8000

struct guest guest;

static int port = -1, edges = -1;
static bool has_edge;
static struct frame_reader reader;
static unsigned int epoch = 1;		/* rises when the host may know none of our reports */

/* Found through sysfs, as /dev/virtio-ports needs udev. */
int port_open(const char *name, int flags)
{
	DIR *ports = opendir(PORTS);
	char path[PATH_MAX] = "";
	struct dirent *entry;

	while (ports && !*path && (entry = readdir(ports))) {
		char found[64];

		read_setting(found, sizeof(found), PORTS "/%s/name", entry->d_name);
		found[strcspn(found, "\n")] = 0;
		if (!strcmp(found, name))
			snprintf(path, sizeof(path), "/dev/%s", entry->d_name);
	}
	if (ports)
		closedir(ports);
	return open(path, O_RDWR | O_CLOEXEC | flags);
}

static bool open_port(void)
{
	port = port_open(MEMLEGO_PORT_NAME, O_NONBLOCK);
	if (port < 0 && errno != ENOENT)
		warn(MEMLEGO_PORT_NAME);
	reader.length = 0;
	return port >= 0;
}

/*
 * A port with no agent behind it polls as hung up, again and again. Through an
 * edge-triggered epoll it wakes us once when the agent leaves or comes back.
 */
void channel_watch(void)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };

	if (edges < 0)
		edges = epoll_create1(EPOLL_CLOEXEC);
	if (edges < 0 || (port < 0 && open_port() && epoll_ctl(edges, EPOLL_CTL_ADD, port, &event)))
		err(EXIT_FAILURE, "watching the channel");
	wake_on(edges, POLLIN, &has_edge);
}

static bool next_message(struct message *message)
{
	while (port >= 0) {
		ssize_t length;

		if (frame_take(&reader, message))
			return true;
		length = read(port, reader.bytes + reader.length, sizeof(reader.bytes) - reader.length);
		if (length > 0) {
			reader.length += length;
			continue;
		}
		if (!length) {
			/* The agent has gone, and a part of a message with it. */
			reader.length = 0;
		} else if (errno != EAGAIN) {
			warn("the channel to the host");
			close(port);
			port = -1;
		}
		break;
	}
	return false;
}

void channel_receive(const struct brick *const *bricks)
{
	static struct message message;
	struct epoll_event edge;
	bool heard = false;

	if (!has_edge)
		return;
	has_edge = false;
	epoll_wait(edges, &edge, 1, 0);
	while (next_message(&message)) {
		if (message.type == MEMLEGO_TERMS && !parse_terms(&message, &guest.terms))
			continue;
		for (int i = 0; bricks[i]; i++)
			heard |= bricks[i]->receive && bricks[i]->receive(&message);
	}
	/* With nothing to read, it is an agent that has come or gone. */
	if (!heard)
		epoch++;
}

void channel_reset(void)
{
	reader.length = 0;
	epoch++;
	wake_at(0);
}

void channel_send(enum memlego_type type, const void *payload, size_t length)
{
	static uint8_t frame[FRAME_MAX];

	/*
	 * The driver takes a frame whole or not at all. One that it does
	 * not take is no loss: the next one says everything again.
	 */
	if (port >= 0 && write(port, frame, frame_put(frame, type, payload, length)) < 0 &&
	    errno != EAGAIN)
		warn("reporting to the host");
}

static int64_t due_ms(const struct report_timer *timer)
{
	return timer->sent_at_ms + (timer->has_changed ? timer->gap_ms : timer->heartbeat_ms);
}

bool report_is_due(struct report_timer *timer, bool has_changed)
{
	int64_t now = now_ms();
	bool is_due;

	timer->has_changed |= has_changed || timer->epoch != epoch;
	timer->epoch = epoch;
	is_due = now >= due_ms(timer);
	if (is_due) {
		/* A host that has sent no terms is an older one, and less patient. */
		timer->heartbeat_ms = timer->has_changed || !guest.terms.ram_mb ?
				      HEARTBEAT_MS : MIN(timer->heartbeat_ms * 2, QUIET_MS);
		timer->sent_at_ms = now;
		timer->has_changed = false;
	}
	wake_at(due_ms(timer));
	return is_due;
}
