// SPDX-License-Identifier: Apache-2.0
/* Telling the guest's own users how it stands. A socket, as writing a file could wait for memory. */

#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "core.h"

#define JSON_VERSION		1
#define REST_MS			50
#define BACKLOG			8
#define TIMEOUT_S		10
#define EXIT_UNAVAILABLE	4

static const struct sockaddr_un address = { AF_UNIX, "/run/memlego-guestd.sock" };
static int server = -1;
static bool has_client;
static int64_t rest_until_ms;	/* any user may ask, and the daemon has other work */

void status_listen(void)
{
	server = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (server < 0) {
		warn("socket");
		return;
	}
	unlink(address.sun_path);
	if (bind(server, (const struct sockaddr *)&address, sizeof(address)) ||
	    chmod(address.sun_path, 0666) || listen(server, BACKLOG)) {
		warn("%s", address.sun_path);
		close(server);
		server = -1;
	}
}

void status_watch(void)
{
	if (now_ms() < rest_until_ms)
		wake_at(rest_until_ms);
	else
		wake_on(server, POLLIN, &has_client);
}

void status_add(char to[STATUS_BYTES], const char *format, ...)
{
	size_t length = strlen(to);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(to + length, STATUS_BYTES - length, format, arguments);
	va_end(arguments);
}

void status_add_ceiling(struct status *status, const char *brick, uint32_t most_mb)
{
	if (!most_mb)
		return;
	status_add(status->text, ", of %u at most", most_mb);
	status_add(status->json, "\"max_%s_mb\": %u, ", brick, most_mb);
}

static void describe(struct status *status, const struct brick *const *bricks)
{
	struct status working = { 0 }, missing = { 0 };

	status_add(status->json, "{\"version\": %d, ", JSON_VERSION);
	for (int i = 0; bricks[i]; i++) {
		struct brick_status state = bricks[i]->status(status);
		const char *name = bricks[i]->name, *reason = state.inactive_reason;

		if (state.is_offered && reason) {
			status_add(missing.text, "no %s, as %s\n", name, reason);
			status_add(missing.json, "%s\"%s\": \"%s\"", *missing.json ? ", " : "", name, reason);
		} else if (state.is_offered) {
			status_add(working.text, "%s%s", *working.text ? ", " : "", name);
			status_add(working.json, "%s\"%s\"", *working.json ? ", " : "", name);
		}
	}
	status_add(status->text, "bricks  %s\n%s", working.text, missing.text);
	status_add(status->json, "\"bricks\": [%s], \"missing_bricks\": {%s}}\n", working.json, missing.json);
}

void status_answer(const struct brick *const *bricks)
{
	int client;

	if (!has_client)
		return;
	has_client = false;
	rest_until_ms = now_ms() + REST_MS;
	client = accept4(server, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	if (client >= 0) {
		struct status status = { .has_terms = guest.pressure.flags & MEMLEGO_PRESSURE_HAS_TERMS };

		describe(&status, bricks);
		send(client, &status, sizeof(status), MSG_NOSIGNAL);
		close(client);
	}
}

void status_show(bool as_json)
{
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct timeval timeout = { .tv_sec = TIMEOUT_S };
	struct status status;

	if (fd < 0)
		err(1, "socket");
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	if (connect(fd, (const struct sockaddr *)&address, sizeof(address)))
		errx(EXIT_UNAVAILABLE, "the daemon is not running: run 'memlego-guest start'");
	if (recv(fd, &status, sizeof(status), 0) != sizeof(status))
		errx(EXIT_UNAVAILABLE, "the daemon does not answer: run 'memlego-guest start'");
	close(fd);
	if (!status.has_terms)
		errx(EXIT_UNAVAILABLE, "no word from the host: if that lasts, ask its operator");
	fputs(as_json ? status.json : status.text, stdout);
}
