// SPDX-License-Identifier: Apache-2.0
/*
 * One guest's standard input to another's standard output, through a channel.
 *
 *     cc relay.c $(pkg-config --cflags --libs memlego) -o relay
 *     one$ ./relay send backup <archive.tar
 *     two$ ./relay receive backup >archive.tar
 */

#include <err.h>
#include <memlego.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LONGEST	16000
#define FOREVER	(-1)

/* An empty message is the end, which tells that from a sender that has died. */
static void send_all(struct memlego_channel *channel)
{
	ssize_t length;

	do {
		void *room = memlego_channel_reserve(channel, LONGEST, FOREVER);

		length = room ? read(STDIN_FILENO, room, LONGEST) : -1;
		if (length < 0 || memlego_channel_send(channel, length))
			err(1, "sending");
	} while (length);
}

static void receive_all(struct memlego_channel *channel)
{
	size_t size;

	do {
		const void *message = memlego_channel_receive(channel, &size, FOREVER);

		if (!message || fwrite(message, 1, size, stdout) != size || fflush(stdout))
			err(1, "receiving");
	} while (size);
}

int main(int argc, char **argv)
{
	struct memlego_channel *channel;
	int sends = argc == 3 && !strcmp(argv[1], "send");

	if (argc != 3 || (!sends && strcmp(argv[1], "receive")))
		errx(2, "usage: relay send|receive NAME");
	channel = memlego_channel_open(argv[2], sends ? MEMLEGO_SENDER : MEMLEGO_RECEIVER, LONGEST,
				       FOREVER);
	if (!channel)
		err(1, "%s", argv[2]);
	if (sends)
		send_all(channel);
	else
		receive_all(channel);
	memlego_channel_close(channel);
	return 0;
}
