// SPDX-License-Identifier: GPL-2.0-only
/*
 * Waiting a moment for an answer. Most of a round trip is the two doorbells, and
 * waking each halted vCPU. So after a frame that is part of a conversation, a CPU
 * with nothing else to do watches the rings, as cpuidle-haltpoll would for an
 * interrupt. Where answers take longer than that, it soon gives up trying.
 */

#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/sched/stat.h>
#include <uapi/linux/sched/types.h>

#include "peers.h"

#define MAX_POLL_US	2000U
#define MAX_SKIPS	256U

static unsigned int linger_us = 200;
module_param(linger_us, uint, 0644);
MODULE_PARM_DESC(linger_us, "how long an idle CPU watches for a peer's answer, up to 2000");

void memlego_busy_poll_kick(struct memlego_busy_poll *busy_poll)
{
	unsigned int skips = READ_ONCE(busy_poll->skips);

	/* Senders may race here, which costs only a try more or less. */
	if (skips)
		WRITE_ONCE(busy_poll->skips, skips - 1);
	else if (READ_ONCE(linger_us))
		wake_up_process(busy_poll->thread);
}

static bool has_data(struct memlego_pipes *pipes, unsigned long slots)
{
	unsigned int slot;

	for_each_set_bit(slot, &slots, MEMLEGO_SLOTS)
		if (memlego_receiver_has_data(&pipes->peers[slot].rx))
			return true;
	return false;
}

static void set_watching(struct memlego_pipes *pipes, unsigned long slots, bool on)
{
	unsigned int slot;

	for_each_set_bit(slot, &slots, MEMLEGO_SLOTS)
		memlego_receiver_watch(&pipes->peers[slot].rx, on);
}

static void watch(struct memlego_pipes *pipes)
{
	ktime_t until = ktime_add_us(ktime_get(), min(READ_ONCE(linger_us), MAX_POLL_US));
	unsigned long slots = READ_ONCE(pipes->polled_slots);
	struct memlego_busy_poll *busy_poll = &pipes->busy_poll;
	bool late = false;

	/* Peers ring no doorbell meanwhile, so this must not lose its CPU. */
	preempt_disable();
	set_watching(pipes, slots, true);
	while (!late && single_task_running() && !has_data(pipes, slots)) {
		cpu_relax();
		late = ktime_after(ktime_get(), until);
	}
	set_watching(pipes, slots, false);
	busy_poll->backoff = late ? min(2 * busy_poll->backoff + 1, MAX_SKIPS) : busy_poll->backoff / 4;
	WRITE_ONCE(busy_poll->skips, late ? busy_poll->backoff : 0);
	local_bh_disable();
	if (has_data(pipes, slots))
		napi_schedule(&pipes->napi);
	local_bh_enable();
	preempt_enable();
}

static int busy_poll_thread(void *pipes)
{
	for (;;) {
		set_current_state(TASK_IDLE);
		if (kthread_should_stop())
			break;
		schedule();
		watch(pipes);
	}
	__set_current_state(TASK_RUNNING);
	return 0;
}

int memlego_busy_poll_start(struct memlego_pipes *pipes)
{
	static const struct sched_attr when_idle = { .sched_policy = SCHED_IDLE };
	struct task_struct *thread = kthread_run(busy_poll_thread, pipes, "memlego-linger");

	if (IS_ERR(thread))
		return PTR_ERR(thread);
	sched_setattr_nocheck(thread, &when_idle);
	pipes->busy_poll.thread = thread;
	return 0;
}

void memlego_busy_poll_stop(struct memlego_busy_poll *busy_poll)
{
	/* Or a busy guest would keep the region waiting. */
	sched_set_normal(busy_poll->thread, 0);
	kthread_stop(busy_poll->thread);
}
