// SPDX-License-Identifier: Apache-2.0
#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "net.h"

#define READ_BYTES	(128 << 10)
#define PIECE_BYTES	512
#define CHECK_PAUSE_US	20000

static void without_delay(int fd)
{
	int on = 1;

	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

void stream_send(const struct job *job)
{
	for (uint64_t sent = 0; !is_over(job, sent); sent++)
		put(job->fd, buffer, job->size);
}

void nodelay_send(const struct job *job)
{
	without_delay(job->fd);
	stream_send(job);
}

uint64_t stream_serve(const struct job *job)
{
	uint64_t bytes = 0;
	ssize_t length;

	while ((length = read(job->fd, buffer, READ_BYTES)) > 0)
		bytes += length;
	return bytes / job->size;
}

void echo_send(const struct job *job)
{
	without_delay(job->fd);
	for (uint64_t sent = 0; !is_over(job, sent); sent++) {
		put(job->fd, buffer, job->size);
		if (!get(job->fd, buffer, job->size))
			errx(EXIT_FAILURE, "the server has gone");
	}
}

uint64_t echo_serve(const struct job *job)
{
	uint64_t count = 0;

	without_delay(job->fd);
	for (; get(job->fd, buffer, job->size); count++)
		put(job->fd, buffer, job->size);
	return count;
}

void request_send(const struct job *job)
{
	without_delay(job->fd);
	while (now() < job->until) {
		for (uint32_t at = 0; at < job->size; at += PIECE_BYTES)
			put(job->fd, buffer, job->size - at < PIECE_BYTES ? job->size - at : PIECE_BYTES);
		if (!get(job->fd, buffer, 1))
			errx(EXIT_FAILURE, "the server has gone");
	}
}

uint64_t request_serve(const struct job *job)
{
	uint64_t count = 0;

	without_delay(job->fd);
	for (; get(job->fd, buffer, job->size); count++)
		put(job->fd, buffer, 1);
	return count;
}

/* No two words of the stream are alike. */
static uint64_t word_at(uint64_t message, size_t index)
{
	return (message << 20 | index) * 0x9E3779B97F4A7C15;
}

/* Says "progress COUNT" each second. A wrong byte ends the server, and so this. */
void check_send(const struct job *job)
{
	double tell_at = 0;
	uint64_t checked;

	for (uint64_t sent = 0; now() < job->until; sent++) {
		for (size_t i = 0; i < job->size / sizeof(*buffer); i++)
			buffer[i] = word_at(sent, i);
		put(job->fd, buffer, job->size);
		if (!get(job->fd, &checked, sizeof(checked)) || checked != sent)
			errx(EXIT_FAILURE, "the stream has broken at message %" PRIu64, sent);
		if (now() >= tell_at) {
			printf("progress %" PRIu64 "\n", sent);
			tell_at = now() + 1;
		}
		usleep(CHECK_PAUSE_US);
	}
}

uint64_t check_serve(const struct job *job)
{
	uint64_t count = 0;

	for (; get(job->fd, buffer, job->size); count++) {
		for (size_t i = 0; i < job->size / sizeof(*buffer); i++)
			if (buffer[i] != word_at(count, i))
				exit(EXIT_FAILURE);
		put(job->fd, &count, sizeof(count));
	}
	return count;
}
