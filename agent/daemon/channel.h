/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_CHANNEL_H
#define GUESTD_CHANNEL_H

#include "frame.h"

struct channel {
	int fd;			/* -1 while there is no port */
	struct frame_reader reader;
};

/* None of these blocks. An unplugged port is closed, to be opened again. */
bool channel_open(struct channel *channel);
bool channel_receive(struct channel *channel, struct message *message);
/* Forget what has been read from the port, but not yet received. */
void channel_discard(struct channel *channel);
void channel_send(struct channel *channel, const uint8_t *frame, size_t length);

#endif
