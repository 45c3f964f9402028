// SPDX-License-Identifier: Apache-2.0
/*
 * The swap brick's side of the daemon. All that matters is kept in the kernel,
 * so a new daemon goes on where a killed one stopped.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "module.h"
#include "resume_device.h"
#include "swap.h"
#include "system.h"

#define RESUME_DEVICE_MS 1000

static bool open_control(struct swap_brick *swap)
{
	if (swap->control < 0)
		swap->control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	return swap->control >= 0;
}

/* False if the module may hold chunks but cannot be asked which. */
static bool read_state(struct swap_brick *swap)
{
	memset(&swap->state, 0, sizeof(swap->state));
	if (open_control(swap))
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

bool swap_resume(struct swap_brick *swap)
{
	if (!open_control(swap) || ioctl(swap->control, MEMLEGO_RESUME) != 1)
		return false;
	/* To a report without a token, the host answers with its terms. */
	swap->offer.token = 0;
	return true;
}

void swap_refresh(struct swap_brick *swap)
{
	if (!swaps_read(&swap->swaps))
		warn(SWAPS_PATH);
}

void swap_maintain(struct swap_brick *swap)
{
	struct child_job *takeover = &swap->takeover;

	if (child_job_collect(takeover, MEMLEGO_SWAP_DISK_IN_USE)) {
		int status = takeover->outcome.status;

		swap_refresh(swap);
		/* A takeover that fails has turned swap off and on, so do not keep at it. */
		child_job_back_off(takeover, status != MEMLEGO_SWAP_OFF && status != MEMLEGO_SWAP_ON &&
					       status != MEMLEGO_SWAP_NO_DISK);
	}
	/* The tenant may name the disk at any time, and sysfs does not tell of that. */
	if (swap->swaps.ours_on && now_ms() >= swap->resume_device_at_ms) {
		resume_device_take();
		swap->resume_device_at_ms = now_ms() + RESUME_DEVICE_MS;
	}
	if (swap->swaps.ours_on || !child_job_may_start(takeover) || !read_state(swap))
		return;
	if (swap->state.swap_chunks || (swap->offer.swap_chunks && swap->swaps.has_disk))
		child_job_start(takeover, takeover_run, &swap->offer);
}

static struct outcome current_outcome(const struct swap_brick *swap)
{
	if (swap->swaps.ours_on)
		return (struct outcome){
			swap->state.window_mb ? MEMLEGO_SWAP_ON : MEMLEGO_SWAP_NO_WINDOW, 0 };
	if (!swap->offer.swap_chunks)
		return (struct outcome){ MEMLEGO_SWAP_OFF, 0 };
	if (swap->takeover.retry_gap_ms)
		return swap->takeover.outcome;
	if (swap->takeover.fd < 0 && !swap->swaps.has_disk)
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
