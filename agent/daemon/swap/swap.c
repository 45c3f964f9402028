// SPDX-License-Identifier: Apache-2.0
/*
 * The swap brick's side of the daemon. All that matters is kept in the kernel,
 * so a new daemon goes on where a killed one stopped.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "messages.h"
#include "swap.h"

#define RESUME_DEVICE_MS	1000
#define REPORT_GAP_MS		20
#define COUNTS_GAP_MS		1000

static struct {
	int control;			/* /dev/memlego, or -1 */
	struct child_job takeover;
	struct memlego_offer offer;	/* the last one applied */
	struct memlego_state state;
	int swaps_fd;			/* polls urgent when the list of swap areas changes */
	bool are_swaps_stale;
	struct swaps swaps;
	int64_t resume_device_at_ms;	/* when that is next checked */
	bool draining;			/* ask for no chunks, until all are empty */
	uint64_t readings;		/* that prefetch has seen */
	struct report_timer timer;
} swap = { .control = -1, .takeover.fd = -1, .are_swaps_stale = true, .timer.gap_ms = REPORT_GAP_MS };

static void swap_start(void)
{
	swap.swaps_fd = open(SWAPS_PATH, O_RDONLY | O_CLOEXEC);
	if (swap.swaps_fd < 0)
		err(EXIT_FAILURE, SWAPS_PATH);
}

static bool open_control(void)
{
	if (swap.control < 0)
		swap.control = open(CONTROL_PATH, O_RDWR | O_CLOEXEC);
	return swap.control >= 0;
}

/* False if the module may hold chunks but cannot be asked which. */
static bool read_state(void)
{
	memset(&swap.state, 0, sizeof(swap.state));
	if (open_control())
		return !ioctl(swap.control, MEMLEGO_GET_STATE, &swap.state);
	return access("/sys/module/memlego", F_OK) && errno == ENOENT;
}

static bool swap_receive(const struct message *message)
{
	static struct memlego_swap_offer request;
	static struct offer offer;

	if (!parse_offer(message, &offer))
		return false;
	swap.offer = offer.fields;
	swap.timer.has_changed = true;
	request.limit = offer.fields.limit;
	memcpy(request.grant, offer.grant, sizeof(request.grant));
	/* A grant that is not applied is missing from the report, and so returned. */
	if (read_state() && swap.state.swap_chunks &&
	    ioctl(swap.control, MEMLEGO_SWAP_OFFER, &request) && errno != ENXIO)
		warn("passing an offer to the module");
	return true;
}

/*
 * If the guest has hibernated, or tried to, the module takes grants again from now on, so all
 * that has been read from the host is discarded. What was still in the port's queue, its
 * driver has dropped with the old QEMU.
 */
static void resume_grants(void)
{
	if (!open_control() || ioctl(swap.control, MEMLEGO_RESUME) != 1)
		return;
	/* To a report without a token, the host answers with its terms. */
	swap.offer.token = 0;
	channel_reset();
}

static void refresh_swaps(void)
{
	if (swap.are_swaps_stale && !swaps_read(&swap.swaps))
		warn(SWAPS_PATH);
	swap.are_swaps_stale = false;
}

/* Collect a takeover that has ended, and start one if one is due. */
static void maintain_takeover(void)
{
	struct child_job *takeover = &swap.takeover;

	if (child_job_collect(takeover, MEMLEGO_SWAP_DISK_IN_USE)) {
		int status = takeover->outcome.status;

		swap.are_swaps_stale = true;
		/* A takeover that fails has turned swap off and on, so do not keep at it. */
		child_job_back_off(takeover, status != MEMLEGO_SWAP_OFF && status != MEMLEGO_SWAP_ON &&
					       status != MEMLEGO_SWAP_NO_DISK);
	}
	refresh_swaps();
	/* The tenant may name the disk at any time, and sysfs does not tell of that. */
	if (swap.swaps.ours_on && now_ms() >= swap.resume_device_at_ms) {
		resume_device_take();
		swap.resume_device_at_ms = now_ms() + RESUME_DEVICE_MS;
	}
	if (swap.swaps.ours_on || !child_job_may_start(takeover) || !read_state())
		return;
	if (swap.state.swap_chunks || (swap.offer.swap_chunks && swap.swaps.has_disk))
		child_job_start(takeover, takeover_run, &swap.offer);
}

static struct outcome current_outcome(void)
{
	if (swap.swaps.ours_on)
		return (struct outcome){
			swap.state.window_mb ? MEMLEGO_SWAP_ON : MEMLEGO_SWAP_NO_WINDOW, 0 };
	if (!swap.offer.swap_chunks)
		return (struct outcome){ MEMLEGO_SWAP_OFF, 0 };
	if (swap.takeover.retry_gap_ms)
		return swap.takeover.outcome;
	if (swap.takeover.fd < 0 && !swap.swaps.has_disk)
		return (struct outcome){ MEMLEGO_SWAP_NO_DISK, 0 };
	return (struct outcome){ MEMLEGO_SWAP_STARTING, 0 };
}

/* The chunks that go with it are in swap.state.held. */
static struct memlego_report make_report(void)
{
	struct outcome outcome = { MEMLEGO_SWAP_UNKNOWN, 0 };

	if (read_state())
		outcome = current_outcome();
	/* With nothing attached, do not stand in the way of rmmod. */
	if (swap.control >= 0 && !swap.state.swap_chunks) {
		close(swap.control);
		swap.control = -1;
	}
	if (!swap.state.stored_pages)
		swap.draining = false;
	return (struct memlego_report){
		.token = swap.offer.token,
		.status = outcome.status,
		.error = outcome.error,
		.want = swap.draining ? 0 : swap.state.want,
		.stored_pages = swap.state.stored_pages,
		.written_through_pages = swap.state.written_through_pages,
		.demoted_pages = swap.state.demoted_pages,
	};
}

/* The counts of pages are only for the host's status, so they need not go out at each change. */
static bool is_news(const struct memlego_report *report, const struct memlego_report *sent)
{
	bool are_counts_due = now_ms() >= swap.timer.sent_at_ms + COUNTS_GAP_MS;

	return memcmp(report, sent,
		      are_counts_due ? sizeof(*report) : offsetof(struct memlego_report, stored_pages));
}

static void swap_run(void)
{
	static struct swap_report sent;
	struct memlego_report report;

	resume_grants();
	if (swap.readings != guest.readings)
		prefetch_maintain(swap.state.stored_pages, &swap.draining);
	swap.readings = guest.readings;
	maintain_takeover();
	report = make_report();
	if (report_is_due(&swap.timer, is_news(&report, &sent.fields))) {
		sent.fields = report;
		memcpy(sent.held, swap.state.held, sizeof(sent.held));
		channel_send(MEMLEGO_REPORT, &sent, swap_report_length(&sent));
	}
	if (!swap.timer.has_changed)
		wake_on(swap.control, POLLIN, &swap.timer.has_changed);
	wake_on(swap.swaps_fd, POLLPRI, &swap.are_swaps_stale);
	wake_on(swap.takeover.fd, POLLIN, NULL);
}

static const char *inactive_reason(uint32_t status)
{
	switch (status) {
	case MEMLEGO_SWAP_ON:
		return NULL;
	case MEMLEGO_SWAP_STARTING:
		return "it is starting";
	case MEMLEGO_SWAP_NO_MODULE:
		return "memlego.ko is not loaded: see 'journalctl -u memlego-module'";
	case MEMLEGO_SWAP_NO_DISK:
		return "no swap disk or partition is on: see 'swapon --show'";
	case MEMLEGO_SWAP_DISK_IN_USE:
		return "swap is too full to take over: free some memory";
	default:
		return "it could not start: see 'journalctl -u memlego-guestd'";
	}
}

static struct brick_status swap_status(struct status *status)
{
	uint32_t held_mb = 0;
	const char *reason;

	refresh_swaps();
	reason = inactive_reason(make_report().status);
	/* The map has other bricks' chunks too, beyond swap's range. */
	for (uint32_t chunk = 0; chunk < swap.state.swap_chunks; chunk++)
		held_mb += isset(swap.state.held, chunk) ? 1 << (MEMLEGO_CHUNK_SHIFT - 20) : 0;
	status_add(status->text, "swap    %u MiB of the host's pool", held_mb);
	status_add(status->json, "\"swap_mb\": %u, ", held_mb);
	status_add_ceiling(status, "swap", guest.terms.swap_mb);
	status_add(status->text, "\n");
	return (struct brick_status){ swap.offer.swap_chunks, reason };
}

const struct brick swap_brick = {
	.name = "swap",
	.start = swap_start,
	.receive = swap_receive,
	.run = swap_run,
	.status = swap_status,
};
