// SPDX-License-Identifier: Apache-2.0
/* Slow work, done in a child so that the daemon stays responsive. */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core.h"

#define RETRY_FIRST_MS	2000
#define RETRY_MAX_MS	300000

bool child_job_may_start(const struct child_job *job)
{
	return job->fd < 0 && now_ms() >= job->retry_at_ms;
}

void child_job_start(struct child_job *job, struct outcome (*run)(const void *), const void *argument)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) {
		warn("pipe");
		return;
	}
	job->pid = fork();
	if (!job->pid) {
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
	if (job->pid < 0) {
		warn("fork");
		close(ends[0]);
		return;
	}
	job->fd = ends[0];
}

bool child_job_collect(struct child_job *job, int if_killed)
{
	ssize_t length;

	if (job->fd < 0)
		return false;
	length = read(job->fd, &job->outcome, sizeof(job->outcome));
	if (length < 0 && errno == EAGAIN)
		return false;
	if (length != sizeof(job->outcome))
		job->outcome = (struct outcome){ if_killed, EINTR };
	close(job->fd);
	job->fd = -1;
	waitpid(job->pid, NULL, 0);
	return true;
}

void child_job_back_off(struct child_job *job, bool failed)
{
	int64_t longer_ms = MIN(MAX(job->retry_gap_ms * 2, RETRY_FIRST_MS), RETRY_MAX_MS);

	job->retry_gap_ms = failed ? longer_ms : 0;
	job->retry_at_ms = now_ms() + job->retry_gap_ms;
}
