// SPDX-License-Identifier: GPL-2.0-only
/*
 * A hibernation image holds neither the window nor the region, and the QEMU that resumes
 * it has an empty window and no region. Making room for the image swaps and uses up free
 * memory, so what needs the disk or an allocation is done here, before that begins.
 *
 * Suspend to RAM needs none of this, as QEMU and the window's contents stay.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/delay.h>
#include <linux/sched/signal.h>
#include <linux/suspend.h>

#include "control.h"
#include "hibernation.h"
#include "segment.h"
#include "swap.h"

#define DRAIN_POLL_MS	20
#define DRAIN_STALL	(30 * HZ)

/* It lasts for as long as the disk makes progress. */
static int drain_window(void)
{
	struct memlego_drain first = memlego_control_get_drain(), last = first;
	unsigned long deadline = jiffies + DRAIN_STALL;

	memlego_control_stop_grants();
	for (;;) {
		struct memlego_drain now = memlego_control_get_drain();

		if (!now.pages)
			return 0;
		if (now.failed_writes != first.failed_writes)
			return -EIO;
		if (fatal_signal_pending(current))
			return -EINTR;
		if (now.pages < last.pages)
			deadline = jiffies + DRAIN_STALL;
		else if (time_after(jiffies, deadline))
			return -ETIMEDOUT;
		last = now;
		msleep(DRAIN_POLL_MS);
	}
}

static int hibernation_begin(void)
{
	int err = memlego_segments_reserve_copies();

	if (err) {
		pr_err("cannot hibernate: there is no memory for copies of the shared segments\n");
		return err;
	}
	err = drain_window();
	if (err)
		pr_err("cannot hibernate: the swap disk does not take the pages that are in the pool (error %d)\n",
		       err);
	return err;
}

static void hibernation_end(void)
{
	memlego_control_allow_resume();
	memlego_segments_release_copies();
}

static int hibernation_event(struct notifier_block *block, unsigned long event, void *unused)
{
	int err = event == PM_HIBERNATION_PREPARE ? hibernation_begin() : 0;

	/* The notifier that refuses is not called again. */
	if (err || event == PM_POST_HIBERNATION)
		hibernation_end();
	return notifier_from_errno(err);
}

static struct notifier_block hibernation_notifier = {
	.notifier_call = hibernation_event,
	/* After virtio-mem's, which refuses. */
	.priority = -1,
};

int memlego_hibernation_register(void)
{
	/* Wait out a hibernation that has begun, which we would not hear of. */
	unsigned int flags = lock_system_sleep();
	int err = register_pm_notifier(&hibernation_notifier);

	unlock_system_sleep(flags);
	return err;
}

void memlego_hibernation_unregister(void)
{
	unregister_pm_notifier(&hibernation_notifier);
}
