// SPDX-License-Identifier: Apache-2.0
/* Slow work, done in a child so that the daemon stays responsive. */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "errand.h"
#include "system.h"

#define RETRY_FIRST_MS	2000
#define RETRY_MOST_MS	300000

bool errand_may_start(const struct errand *errand)
{
	return errand->fd < 0 && now_ms() >= errand->retry_at_ms;
}

void errand_start(struct errand *errand, struct outcome (*run)(const void *), const void *argument)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) {
		warn("pipe");
		return;
	}
	errand->pid = fork();
	if (!errand->pid) {
		struct outcome outcome;

		/* Above all the port, which a daemon after us must be able to open. */
		if (dup2(ends[1], STDOUT_FILENO) < 0)
			_exit(EXIT_FAILURE);
		closefrom(STDERR_FILENO + 1);
		fcntl(STDOUT_FILENO, F_SETFD, FD_CLOEXEC);
		outcome = run(argument);
		_exit(write(STDOUT_FILENO, &outcome, sizeof(outcome)) < 0);
	}
	close(ends[1]);
	if (errand->pid < 0) {
		warn("fork");
		close(ends[0]);
		return;
	}
	errand->fd = ends[0];
}

bool errand_collect(struct errand *errand, int if_killed)
{
	ssize_t length;

	if (errand->fd < 0)
		return false;
	length = read(errand->fd, &errand->outcome, sizeof(errand->outcome));
	if (length < 0 && errno == EAGAIN)
		return false;
	if (length != sizeof(errand->outcome))
		errand->outcome = (struct outcome){ if_killed, EINTR };
	close(errand->fd);
	errand->fd = -1;
	waitpid(errand->pid, NULL, 0);
	return true;
}

void errand_judge(struct errand *errand, bool failed)
{
	int64_t longer_ms = MIN(MAX(errand->retry_gap_ms * 2, RETRY_FIRST_MS), RETRY_MOST_MS);

	errand->retry_gap_ms = failed ? longer_ms : 0;
	errand->retry_at_ms = now_ms() + errand->retry_gap_ms;
}
