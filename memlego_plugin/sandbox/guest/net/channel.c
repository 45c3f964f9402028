// SPDX-License-Identifier: Apache-2.0
#include <err.h>
#include <errno.h>
#include <memlego.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define PATIENCE_MS 10000

static struct memlego_channel *open_end(const struct job *job, enum memlego_end end)
{
	struct memlego_channel *channel =
		memlego_channel_open("memlego-net", end, job->size, PATIENCE_MS);

	if (!channel)
		err(EXIT_FAILURE, "opening the channel");
	return channel;
}

/* Each message is written whole and read whole, as it is with a socket. */
void channel_send(const struct job *job)
{
	struct memlego_channel *channel = open_end(job, MEMLEGO_SENDER);

	for (uint64_t sent = 0; !is_over(job, sent); sent++) {
		void *room = memlego_channel_reserve(channel, job->size, PATIENCE_MS);

		if (!room)
			err(EXIT_FAILURE, "reserving");
		buffer[0] = sent;
		memcpy(room, buffer, job->size);
		memlego_channel_send(channel, job->size);
	}
	memlego_channel_close(channel);
}

uint64_t channel_serve(const struct job *job)
{
	struct memlego_channel *channel = open_end(job, MEMLEGO_RECEIVER);
	const void *message;
	uint64_t count = 0;
	size_t size;

	for (; (message = memlego_channel_receive(channel, &size, PATIENCE_MS)); count++) {
		memcpy(buffer, message, size);
		if (size != job->size || (size >= sizeof(count) && buffer[0] != count))
			errx(EXIT_FAILURE, "a wrong message");
	}
	if (errno != EPIPE)
		err(EXIT_FAILURE, "receiving");
	memlego_channel_close(channel);
	return count;
}
