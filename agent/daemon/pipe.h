/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_PIPE_H
#define GUESTD_PIPE_H

#include "errand.h"
#include "frame.h"

struct pipe_brick {
	bool has_message;			/* until then, the module keeps the peer table that it has */
	struct group group;
	struct child_job loading;
	struct pipe_report report;
	int64_t poll_at_ms;		/* when pipe_maintain() is due */
	int64_t joining_until_ms;
};

void pipe_apply(struct pipe_brick *pipe, const struct group *group);
/* Give the module the peer table, loading it if need be, and bring pipe->report up to date. */
void pipe_maintain(struct pipe_brick *pipe);
/* Whether more than its counters has changed since the host was @sent. */
bool pipe_is_news(const struct pipe_brick *pipe, const struct pipe_report *sent);

#endif
