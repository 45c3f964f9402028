/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_ERRAND_H
#define GUESTD_ERRAND_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct outcome {
	int status;		/* as the brick reports it */
	int error;
};

struct child_job {
	int fd;			/* polls readable when the child ends; -1 if there is none */
	pid_t pid;
	struct outcome outcome;	/* of the last one */
	int64_t retry_at_ms;
	int64_t retry_gap_ms;	/* zero unless the last one failed */
};

bool child_job_may_start(const struct child_job *job);
void child_job_start(struct child_job *job, struct outcome (*run)(const void *), const void *argument);
/* Returns whether a child has ended. One that was killed has the status @if_killed. */
bool child_job_collect(struct child_job *job, int if_killed);
/* After each failure in a row, the next try waits longer. */
void child_job_back_off(struct child_job *job, bool failed);

#endif
