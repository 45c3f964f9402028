// SPDX-License-Identifier: Apache-2.0
/* The virtio-serial port to the host's agent. */

#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "channel.h"

#define PORTS "/sys/class/virtio-ports"

static bool is_our_port(const char *port)
{
	char path[PATH_MAX], name[sizeof(MEMLEGO_PORT_NAME) + 2] = "";
	ssize_t length;
	int fd;

	snprintf(path, sizeof(path), PORTS "/%s/name", port);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	length = read(fd, name, sizeof(name) - 1);
	close(fd);
	return length > 0 && !strcmp(name, MEMLEGO_PORT_NAME "\n");
}

/* Found through sysfs, as /dev/virtio-ports needs udev. */
bool channel_open(struct channel *channel)
{
	DIR *ports = opendir(PORTS);
	struct dirent *port;

	if (!ports)
		return false;
	while (channel->fd < 0 && (port = readdir(ports))) {
		char path[PATH_MAX];

		if (!is_our_port(port->d_name))
			continue;
		snprintf(path, sizeof(path), "/dev/%s", port->d_name);
		channel->fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
		if (channel->fd < 0)
			warn("%s", path);
	}
	closedir(ports);
	channel->reader.length = 0;
	return channel->fd >= 0;
}

bool channel_receive(struct channel *channel, struct message *message)
{
	struct frame_reader *reader = &channel->reader;

	while (channel->fd >= 0) {
		ssize_t length;

		if (frame_take(reader, message))
			return true;
		length = read(channel->fd, reader->bytes + reader->length,
			      sizeof(reader->bytes) - reader->length);
		if (length > 0) {
			reader->length += length;
			continue;
		}
		if (!length) {
			/* The agent has gone, and a part of a message with it. */
			reader->length = 0;
		} else if (errno != EAGAIN) {
			warn("the channel to the host");
			close(channel->fd);
			channel->fd = -1;
		}
		break;
	}
	return false;
}

void channel_discard(struct channel *channel)
{
	channel->reader.length = 0;
}

void channel_send(struct channel *channel, const uint8_t *frame, size_t length)
{
	if (channel->fd < 0)
		return;
	/*
	 * The driver takes a frame whole or not at all. One that it does
	 * not take is no loss: the next one says everything again.
	 */
	if (write(channel->fd, frame, length) < 0 && errno != EAGAIN)
		warn("reporting to the host");
}
