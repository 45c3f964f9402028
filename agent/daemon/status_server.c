// SPDX-License-Identifier: Apache-2.0
/* Telling the guest's own users how it stands. A socket, as writing a file could wait for memory. */

#include <err.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "status.h"
#include "system.h"

#define REST_MS	50
#define BACKLOG	8

void status_listen(struct status_server *server)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX, .sun_path = STATUS_PATH };

	server->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (server->fd < 0) {
		warn("socket");
		return;
	}
	unlink(STATUS_PATH);
	if (bind(server->fd, (struct sockaddr *)&address, sizeof(address)) ||
	    chmod(STATUS_PATH, 0666) || listen(server->fd, BACKLOG)) {
		warn(STATUS_PATH);
		close(server->fd);
		server->fd = -1;
	}
}

void status_answer(struct status_server *server, const struct demand_brick *demand,
		   struct swap_brick *swap, const struct pipe_brick *pipe,
		   const struct cache_brick *cache)
{
	int client = accept4(server->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	struct status status = { .version = STATUS_VERSION };

	server->rest_until_ms = now_ms() + REST_MS;
	if (client < 0)
		return;
	status.terms = demand->terms;
	status.pressure = demand->pressure;
	status.swap = swap_report(swap);
	status.swap.token = 0;
	status.is_offered_swap = swap->offer.swap_chunks != 0;
	for (size_t i = 0; i < sizeof(swap->state.held); i++)
		status.held_chunks += __builtin_popcount(swap->state.held[i]);
	status.pipes = pipe->report;
	status.is_member = pipe->group.peer_table.token != 0;
	status.is_offered_cache = cache->offer.fields.most_chunks != 0;
	status.cache = cache->report;
	status.cached = cache->disks;
	send(client, &status, sizeof(status), MSG_NOSIGNAL);
	close(client);
}
