// SPDX-License-Identifier: Apache-2.0
/*
 * The remote cache: a child carries the module's commands to a port of their own, and
 * the answers back. The module waits only briefly for it, and forgets all when it ends.
 */

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "cache.h"

/* The most that the port's driver takes at once. */
#define BUFFER_BYTES	32768
/* The host has only just plugged the port in. */
#define PORT_TRIES	50
#define PORT_RETRY_US	100000

static struct memlego_remote_offer offer;
static struct child_job carrier = { .fd = -1 };
static int module, port;

static bool write_all(int fd, const void *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		ssize_t taken = write(fd, (const char *)data + done, bytes - done);

		if (taken < 0)
			return false;
		done += taken;
	}
	return true;
}

/* Returns the errno that ended it, or zero if the host has hung up. */
static int carry(int from, int to, void *buffer)
{
	for (;;) {
		ssize_t bytes = read(from, buffer, BUFFER_BYTES);

		if (!bytes)
			return 0;
		if (bytes < 0 || !write_all(to, buffer, bytes))
			return errno;
	}
}

static void *carry_commands(void *unused)
{
	static char commands[BUFFER_BYTES];

	(void)unused;
	carry(module, port, commands);
	_exit(EXIT_FAILURE);
}

static struct outcome run_session(const void *unused)
{
	static char answers[BUFFER_BYTES];

	(void)unused;
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || prctl(PR_SET_NAME, "memlego-remote") ||
	    mlockall(MCL_CURRENT | MCL_FUTURE))
		return (struct outcome){ .error = errno };
	for (int tries = 1; (port = port_open(MEMLEGO_REMOTE_PORT_NAME, 0)) < 0; tries++) {
		if (tries == PORT_TRIES)
			return (struct outcome){ .error = errno };
		usleep(PORT_RETRY_US);
	}
	if (!write_all(port, &offer.session, sizeof(offer.session)))
		return (struct outcome){ .error = errno };
	module = module_ioctl(MEMLEGO_REMOTE_OPEN, &offer.slots);
	if (module < 0)
		return (struct outcome){ .error = errno };
	if (!start_thread(carry_commands, NULL))
		return (struct outcome){ .error = EAGAIN };
	return (struct outcome){ .error = carry(port, module, answers) };
}

bool remote_receive(const struct message *message)
{
	uint64_t session = offer.session;

	if (!parse_remote(message, &offer))
		return false;
	if (offer.session != session && carrier.fd >= 0)
		kill(carrier.pid, SIGKILL);
	return true;
}

void remote_run(struct memlego_remote_report *report)
{
	child_job_collect(&carrier, 0);
	if (carrier.fd < 0 && report->session != offer.session) {
		report->session = offer.session;
		carrier.outcome.error = 0;
		if (offer.session)
			child_job_start(&carrier, run_session, NULL);
	}
	report->has_ended = carrier.fd < 0;
	report->error = carrier.outcome.error;
	wake_on(carrier.fd, POLLIN, NULL);
}
