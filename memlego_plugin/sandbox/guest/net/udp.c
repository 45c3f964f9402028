// SPDX-License-Identifier: Apache-2.0
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "net.h"

#define BATCH		32
#define QUEUE_BYTES	(2 << 20)

static void lay_out(struct mmsghdr messages[BATCH], struct iovec *data)
{
	for (int i = 0; i < BATCH; i++)
		messages[i] = (struct mmsghdr){ .msg_hdr = { .msg_iov = data, .msg_iovlen = 1 } };
}

void udp_send(const struct job *job)
{
	struct iovec data = { buffer, job->size };
	int fd = socket(AF_INET6, SOCK_DGRAM, 0);
	struct mmsghdr messages[BATCH];
	struct sockaddr_in6 address;
	socklen_t length = sizeof(address);

	if (getpeername(job->fd, (struct sockaddr *)&address, &length) ||
	    !get(job->fd, &address.sin6_port, sizeof(address.sin6_port)) ||
	    connect(fd, (struct sockaddr *)&address, length))
		err(EXIT_FAILURE, "connecting");
	lay_out(messages, &data);
	while (now() < job->until)
		if (sendmmsg(fd, messages, BATCH, 0) < 0 && errno != ENOBUFS)
			err(EXIT_FAILURE, "sending");
}

uint64_t udp_serve(const struct job *job)
{
	int fd = socket(AF_INET6, SOCK_DGRAM, 0), queue_bytes = QUEUE_BYTES;
	struct pollfd fds[] = { { .fd = fd, .events = POLLIN }, { .fd = job->fd, .events = POLLIN } };
	struct sockaddr_in6 address = { .sin6_family = AF_INET6 };
	struct iovec data = { buffer, job->size };
	socklen_t length = sizeof(address);
	struct mmsghdr messages[BATCH];
	uint64_t count = 0;

	if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &queue_bytes, sizeof(queue_bytes)) ||
	    bind(fd, (struct sockaddr *)&address, length) ||
	    getsockname(fd, (struct sockaddr *)&address, &length))
		err(EXIT_FAILURE, "binding");
	put(job->fd, &address.sin6_port, sizeof(address.sin6_port));
	lay_out(messages, &data);
	for (;;) {
		int got = recvmmsg(fd, messages, BATCH, MSG_DONTWAIT, NULL);

		if (got > 0)
			count += got;
		else if (poll(fds, 2, -1) < 0 || !fds[0].revents)
			return count;
	}
}
