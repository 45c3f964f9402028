// SPDX-License-Identifier: Apache-2.0
/*
 * The swap brick's side of the daemon. All that matters is kept in the kernel,
 * so a new daemon goes on where a killed one stopped.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "swap.h"

/* A takeover that fails has turned swap off and on, so do not keep at it. */
#define RETRY_FIRST_MS	2000
#define RETRY_MOST_MS	300000

/* False if the module may hold chunks but cannot be asked which. */
static bool read_state(struct swap_brick *swap)
{
	memset(&swap->state, 0, sizeof(swap->state));
	if (swap->control < 0)
		swap->control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	if (swap->control >= 0)
		return !ioctl(swap->control, MEMLEGO_GET_STATE, &swap->state);
	return access("/sys/module/memlego", F_OK) && errno == ENOENT;
}

void swap_apply(struct swap_brick *swap, const struct offer *offer)
{
	static struct memlego_swap_offer request;

	swap->offer = offer->fields;
	/* A grant that is not applied is missing from the report, and so returned. */
	if (!read_state(swap) || !swap->state.swap_chunks)
		return;
	request.limit = offer->fields.limit;
	memcpy(request.grant, offer->grant, sizeof(request.grant));
	if (ioctl(swap->control, MEMLEGO_SWAP_OFFER, &request) && errno != ENXIO)
		warn("passing an offer to the module");
}

void swap_refresh(struct swap_brick *swap)
{
	if (!swaps_read(&swap->swaps))
		warn(SWAPS_PATH);
}

static void start_takeover(struct swap_brick *swap)
{
	int ends[2];
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK)) {
		warn("pipe");
		return;
	}
	pid = fork();
	if (!pid) {
		struct outcome outcome;

		/* Above all the port, which a daemon after us must be able to open. */
		if (dup2(ends[1], STDOUT_FILENO) < 0)
			_exit(EXIT_FAILURE);
		closefrom(STDERR_FILENO + 1);
		fcntl(STDOUT_FILENO, F_SETFD, FD_CLOEXEC);
		outcome = takeover_run(&swap->offer);
		_exit(write(STDOUT_FILENO, &outcome, sizeof(outcome)) < 0);
	}
	close(ends[1]);
	if (pid < 0) {
		warn("fork");
		close(ends[0]);
		return;
	}
	swap->child = ends[0];
}

static void collect_takeover(struct swap_brick *swap, int64_t now_ms)
{
	ssize_t length = read(swap->child, &swap->outcome, sizeof(swap->outcome));

	if (length < 0 && errno == EAGAIN)
		return;
	if (length != sizeof(swap->outcome))
		swap->outcome = (struct outcome){ MEMLEGO_SWAP_DISK_IN_USE, EINTR };
	close(swap->child);
	swap->child = -1;
	wait(NULL);
	swap_refresh(swap);

	switch (swap->outcome.status) {
	case MEMLEGO_SWAP_OFF:
	case MEMLEGO_SWAP_ON:
	case MEMLEGO_SWAP_NO_DISK:
		swap->retry_gap_ms = 0;
		break;
	default:
		swap->retry_gap_ms = swap->retry_gap_ms ? swap->retry_gap_ms * 2 : RETRY_FIRST_MS;
		if (swap->retry_gap_ms > RETRY_MOST_MS)
			swap->retry_gap_ms = RETRY_MOST_MS;
	}
	swap->retry_at_ms = now_ms + swap->retry_gap_ms;
}

void swap_maintain(struct swap_brick *swap, int64_t now_ms)
{
	if (swap->child >= 0)
		collect_takeover(swap, now_ms);
	if (swap->child >= 0 || swap->swaps.ours_on || now_ms < swap->retry_at_ms ||
	    !read_state(swap))
		return;
	if (swap->state.swap_chunks || (swap->offer.swap_chunks && swap->swaps.has_disk))
		start_takeover(swap);
}

static struct outcome current_outcome(const struct swap_brick *swap)
{
	if (swap->swaps.ours_on)
		return (struct outcome){
			swap->state.window_mb ? MEMLEGO_SWAP_ON : MEMLEGO_SWAP_NO_WINDOW, 0 };
	if (!swap->offer.swap_chunks)
		return (struct outcome){ MEMLEGO_SWAP_OFF, 0 };
	if (swap->retry_gap_ms)
		return swap->outcome;
	if (swap->child < 0 && !swap->swaps.has_disk)
		return (struct outcome){ MEMLEGO_SWAP_NO_DISK, 0 };
	return (struct outcome){ MEMLEGO_SWAP_STARTING, 0 };
}

struct memlego_report swap_report(struct swap_brick *swap)
{
	struct outcome outcome = { MEMLEGO_SWAP_UNKNOWN, 0 };

	if (read_state(swap))
		outcome = current_outcome(swap);
	/* With nothing attached, do not stand in the way of rmmod. */
	if (swap->control >= 0 && !swap->state.swap_chunks) {
		close(swap->control);
		swap->control = -1;
	}
	if (!swap->state.stored_pages)
		swap->draining = false;
	return (struct memlego_report){
		.token = swap->offer.token,
		.status = outcome.status,
		.error = outcome.error,
		.want = swap->draining ? 0 : swap->state.want,
		.stored_pages = swap->state.stored_pages,
		.written_through_pages = swap->state.written_through_pages,
		.demoted_pages = swap->state.demoted_pages,
	};
}
