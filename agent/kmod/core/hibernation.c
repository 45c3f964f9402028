// SPDX-License-Identifier: GPL-2.0-only
/*
 * A hibernation image holds neither the window nor the region, and the QEMU that resumes
 * it has an empty window and no region. Making room for the image swaps and uses up free
 * memory, so what needs the disk or an allocation is done in a notifier, before that.
 *
 * Suspend to RAM needs none of this, as QEMU and the window's contents stay.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/delay.h>
#include <linux/sched/signal.h>

#include "compat/kernel.h"
#include "core.h"

#define DRAIN_POLL_MS	20
#define DRAIN_STALL	(30 * HZ)

static struct memlego_drain get_drain(void)
{
	struct memlego_drain drain;

	mutex_lock(&memlego_window.lock);
	drain = memlego_window_get_drain();
	mutex_unlock(&memlego_window.lock);
	return drain;
}

/* It lasts for as long as the disk makes progress. */
static int drain_window(void)
{
	struct memlego_drain first = get_drain(), last = first;
	unsigned long deadline = jiffies + DRAIN_STALL;

	mutex_lock(&memlego_window.lock);
	memlego_window.grants = MEMLEGO_GRANTS_STOPPED;
	memlego_window_release();
	mutex_unlock(&memlego_window.lock);
	for (;;) {
		struct memlego_drain now = get_drain();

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

/* Chunks are taken again once the daemon has called MEMLEGO_RESUME. */
static void allow_resume(void)
{
	mutex_lock(&memlego_window.lock);
	if (memlego_window.grants == MEMLEGO_GRANTS_STOPPED)
		memlego_window.grants = MEMLEGO_GRANTS_AWAIT_DAEMON;
	mutex_unlock(&memlego_window.lock);
	memlego_window_notify();
}

static int hibernation_event(struct notifier_block *block, unsigned long event, void *unused)
{
	int err = event == PM_HIBERNATION_PREPARE ? drain_window() : 0;

	if (err)
		pr_err("cannot hibernate: the swap disk does not take the pages that are in the pool (error %d)\n",
		       err);
	/* The notifier that refuses is not called again. */
	if (err || event == PM_POST_HIBERNATION)
		allow_resume();
	return notifier_from_errno(err);
}

struct notifier_block memlego_hibernation_notifier = {
	.notifier_call = hibernation_event,
	.priority = MEMLEGO_PM_DRAIN,
};

int memlego_register_pm_notifier(struct notifier_block *notifier)
{
	/* Wait out a hibernation that has begun, which we would not hear of. */
	unsigned int flags = lock_system_sleep();
	int err = register_pm_notifier(notifier);

	unlock_system_sleep(flags);
	return err;
}
