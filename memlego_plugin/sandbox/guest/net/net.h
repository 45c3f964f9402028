/* SPDX-License-Identifier: Apache-2.0 */
#ifndef NET_H
#define NET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOST_BYTES (1 << 20)

/* One client's work. Both ends have the connection, whatever else they use. */
struct job {
	int fd;
	uint32_t size;
	double until;		/* the client's */
};

/* A server's end returns how much has arrived, and a client's when it has sent all. */
uint64_t stream_serve(const struct job *job);
void stream_send(const struct job *job);
void nodelay_send(const struct job *job);
uint64_t echo_serve(const struct job *job);
void echo_send(const struct job *job);
uint64_t request_serve(const struct job *job);
void request_send(const struct job *job);
uint64_t check_serve(const struct job *job);
void check_send(const struct job *job);
uint64_t udp_serve(const struct job *job);
void udp_send(const struct job *job);
uint64_t channel_serve(const struct job *job);
void channel_send(const struct job *job);

extern uint64_t buffer[MOST_BYTES / sizeof(uint64_t)];

double now(void);
void put(int fd, const void *data, size_t bytes);
/* False at the end of the stream. */
bool get(int fd, void *data, size_t bytes);

/* The clock is slow enough to matter, so it is read once for every so many small messages. */
static inline bool is_over(const struct job *job, uint64_t sent)
{
	return (job->size > 4096 || sent % 64 == 0) && now() >= job->until;
}

#endif
