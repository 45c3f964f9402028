// SPDX-License-Identifier: Apache-2.0
/*
 * memlego-net: traffic between sandbox guests.
 *
 *     memlego-net serve
 *     memlego-net KIND HOST SIZE SECONDS
 *
 * The second sends messages of SIZE bytes, and prints "done COUNT SECONDS" with
 * the number that the server has had.
 */

#include <err.h>
#include <arpa/inet.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "net.h"

#define PORT 7001

static const struct {
	const char *name;
	void (*send)(const struct job *job);
	uint64_t (*serve)(const struct job *job);
} kinds[] = {
	{ "stream", stream_send, stream_serve },	/* TCP, one write a message */
	{ "nodelay", nodelay_send, stream_serve },	/* the same without Nagle's algorithm */
	{ "echo", echo_send, echo_serve },		/* TCP round trips */
	{ "request", request_send, request_serve },	/* written in pieces, and answered */
	{ "check", check_send, check_serve },		/* a slow stream, with every byte checked */
	{ "udp", udp_send, udp_serve },
	{ "channel", channel_send, channel_serve },	/* libmemlego's */
};

#define KINDS (sizeof(kinds) / sizeof(*kinds))

uint64_t buffer[MOST_BYTES / sizeof(uint64_t)];

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void put(int fd, const void *data, size_t bytes)
{
	if (send(fd, data, bytes, MSG_NOSIGNAL) != (ssize_t)bytes)
		err(EXIT_FAILURE, "sending");
}

bool get(int fd, void *data, size_t bytes)
{
	return recv(fd, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static void serve_one(int fd)
{
	uint32_t request[2];
	uint64_t count;

	if (!get(fd, request, sizeof(request)) || request[0] >= KINDS || !request[1] ||
	    request[1] > MOST_BYTES)
		return;
	put(fd, "", 1);
	count = kinds[request[0]].serve(&(struct job){ .fd = fd, .size = request[1] });
	put(fd, &count, sizeof(count));
}

static void serve(void)
{
	struct sockaddr_in6 any = { .sin6_family = AF_INET6, .sin6_port = htons(PORT) };
	int listener = socket(AF_INET6, SOCK_STREAM, 0), on = 1;

	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(listener, (struct sockaddr *)&any, sizeof(any)) || listen(listener, 16) || daemon(0, 0))
		err(EXIT_FAILURE, "port %d", PORT);
	signal(SIGCHLD, SIG_IGN);
	for (;;) {
		int fd = accept(listener, NULL, NULL);

		if (fd >= 0 && !fork()) {
			serve_one(fd);
			exit(EXIT_SUCCESS);
		}
		close(fd);
	}
}

static int call(const char *host)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_port = htons(PORT) };
	int fd = socket(AF_INET6, SOCK_STREAM, 0);
	char mapped[64];

	snprintf(mapped, sizeof(mapped), "%s%s", strchr(host, ':') ? "" : "::ffff:", host);
	if (inet_pton(AF_INET6, mapped, &address.sin6_addr) != 1)
		errx(2, "'%s' is no IP address", host);
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		err(EXIT_FAILURE, "%s", host);
	return fd;
}

int main(int argc, char **argv)
{
	uint32_t request[2] = { 0, argc == 5 ? atoi(argv[3]) : 0 };
	struct job job = { .size = request[1] };
	uint64_t count;
	double began;

	if (argc == 2 && !strcmp(argv[1], "serve"))
		serve();
	while (argc == 5 && request[0] < KINDS && strcmp(argv[1], kinds[request[0]].name))
		request[0]++;
	if (request[0] == KINDS || !job.size || job.size > MOST_BYTES)
		errx(2, "usage: memlego-net serve | KIND ADDRESS SIZE SECONDS");
	setlinebuf(stdout);
	job.fd = call(argv[2]);
	put(job.fd, request, sizeof(request));
	if (!get(job.fd, buffer, 1))
		errx(EXIT_FAILURE, "the server refuses");

	began = now();
	job.until = began + atof(argv[4]);
	kinds[request[0]].send(&job);
	if (shutdown(job.fd, SHUT_WR) || !get(job.fd, &count, sizeof(count)))
		errx(EXIT_FAILURE, "the server has gone");
	printf("done %" PRIu64 " %.3f\n", count, now() - began);
	return EXIT_SUCCESS;
}
