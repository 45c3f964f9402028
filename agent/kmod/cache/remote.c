// SPDX-License-Identifier: GPL-2.0-only
/*
 * A session with the remote cache. The daemon reads commands from a file, and writes a
 * page back for each get, in order. Nothing beyond this file is trusted to be right or
 * quick: a page counts only if it has the keyed checksum that was kept here, and a
 * reader whose pages are late goes to the disk.
 */

#include <linux/anon_inodes.h>
#include <linux/blkdev.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/siphash.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "remote.h"
#include "remote_index.h"

#define MAX_BLOCKS	(MEMLEGO_MAX_READ >> PAGE_SHIFT)
#define MAX_PUTS	128
#define TIMEOUT_NS	(250 * NSEC_PER_MSEC)
#define PROBE_GAP_NS	(50 * NSEC_PER_MSEC)
/* A lone round trip finds every process on its way asleep, and takes several times as long. */
#define PROBE_WARM_UPS	3
#define GFP_TRANSFER	(GFP_NOWAIT | __GFP_NOWARN)

/* A put of one block, or gets of several. */
struct transfer {
	struct list_head unsent, unanswered;
	void *page;				/* only a put has one */
	struct memlego_remote_reader *reader;	/* NULL in a probe, and once it has given up */
	struct memlego_block first;
	u32 count, slots[MAX_BLOCKS];
	u64 checksums[MAX_BLOCKS];
	u64 began_ns;
	u32 warm_ups;				/* round trips before the one that is timed */
};

struct session {
	struct memlego_remote_index index;
	struct list_head unsent, unanswered;
	unsigned int nr_puts;
	bool is_stalled;			/* by gets that are overdue */
	u64 timed_at_ns;
	wait_queue_head_t readable;
	struct delayed_work watchdog;

	struct mutex answer_lock;		/* for these two, in place of the spinlock */
	size_t answer_bytes;
	void *answer;				/* to the oldest gets, so far */
};

static siphash_key_t key;

/* Covers all below, and the session. */
static DEFINE_SPINLOCK(lock);
static struct session *session;
static u64 latency_ns;
static struct memlego_remote_state counts;

static u64 checksum_of(const void *page)
{
	return siphash(page, PAGE_SIZE, &key);
}

bool memlego_remote_is_open(void)
{
	return READ_ONCE(session);
}

bool memlego_remote_is_slower(u64 disk_ns)
{
	return disk_ns && READ_ONCE(latency_ns) > disk_ns;
}

/* A sample is clamped, as one in which the host took the CPU away would tip the average. */
static void add_latency(u64 ns)
{
	WRITE_ONCE(latency_ns, latency_ns ? (7 * latency_ns + min(ns, 4 * latency_ns)) / 8 : ns);
}

static void drop_blocks(struct session *own, struct memlego_block block, u64 count)
{
	for (; count && own->index.nr_stored; count--, block.number++)
		memlego_remote_index_drop(&own->index, block);
}

static void send(struct transfer *transfer)
{
	list_add_tail(&transfer->unsent, &session->unsent);
	wake_up(&session->readable);
}

static void arm_watchdog(struct session *own, u64 ns)
{
	/* This queue makes progress however short memory is. */
	kblockd_mod_delayed_work_on(WORK_CPU_UNBOUND, &own->watchdog, nsecs_to_jiffies(ns) + 1);
}

static void ask(struct transfer *gets)
{
	session->timed_at_ns = gets->began_ns = ktime_get_ns();
	list_add_tail(&gets->unanswered, &session->unanswered);
	if (!delayed_work_pending(&session->watchdog))
		arm_watchdog(session, TIMEOUT_NS);
	send(gets);
}

static bool look_up(struct transfer *gets)
{
	struct memlego_block block = gets->first;
	u32 i;

	for (i = 0; i < gets->count; i++, block.number++) {
		struct memlego_remote_slot *slot = memlego_remote_index_find(&session->index, block);

		if (!slot)
			return false;
		memlego_remote_index_use(slot);
		gets->slots[i] = slot - session->index.slots;
		gets->checksums[i] = slot->checksum;
	}
	return true;
}

bool memlego_remote_read(struct memlego_block first, u32 count,
			 struct memlego_remote_reader *reader)
{
	struct transfer *gets = kmalloc(sizeof(*gets), GFP_TRANSFER);
	unsigned long flags;
	bool is_asked;

	if (!gets)
		return false;
	*gets = (struct transfer){ .reader = reader, .first = first, .count = count };
	spin_lock_irqsave(&lock, flags);
	is_asked = session && !session->is_stalled && look_up(gets);
	if (is_asked)
		ask(gets);
	spin_unlock_irqrestore(&lock, flags);
	if (!is_asked)
		kfree(gets);
	return is_asked;
}

void memlego_remote_probe(void)
{
	struct transfer *probe;
	unsigned long flags;

	spin_lock_irqsave(&lock, flags);
	if (session && list_empty(&session->unanswered) &&
	    ktime_get_ns() > session->timed_at_ns + PROBE_GAP_NS) {
		probe = kzalloc(sizeof(*probe), GFP_TRANSFER);
		if (probe) {
			probe->count = 1;
			probe->warm_ups = PROBE_WARM_UPS;
			ask(probe);
		}
	}
	spin_unlock_irqrestore(&lock, flags);
}

static void free_put(struct transfer *put)
{
	free_page((unsigned long)put->page);
	kfree(put);
}

void memlego_remote_store(struct memlego_block block, const void *page, const bool *is_stale)
{
	struct transfer *put = kzalloc(sizeof(*put), GFP_TRANSFER);
	struct memlego_remote_slot *slot = NULL;
	unsigned long flags;
	u64 checksum;

	if (!put)
		return;
	put->page = (void *)__get_free_page(GFP_TRANSFER);
	if (!put->page)
		goto out;
	memcpy(put->page, page, PAGE_SIZE);
	checksum = checksum_of(page);

	spin_lock_irqsave(&lock, flags);
	if (session && !session->is_stalled && session->nr_puts < MAX_PUTS && !READ_ONCE(*is_stale))
		slot = memlego_remote_index_add(&session->index, block);
	if (slot) {
		slot->checksum = checksum;
		put->slots[put->count++] = slot - session->index.slots;
		session->nr_puts++;
		send(put);
	}
	spin_unlock_irqrestore(&lock, flags);
out:
	if (!slot)
		free_put(put);
}

void memlego_remote_invalidate(struct memlego_block first, u64 count)
{
	unsigned long flags;

	spin_lock_irqsave(&lock, flags);
	if (session)
		drop_blocks(session, first, count);
	spin_unlock_irqrestore(&lock, flags);
}

/* Its blocks are forgotten, so that it does not come back for them and wait again. */
static struct memlego_remote_reader *take_first_reader(struct session *own)
{
	struct memlego_remote_reader *reader = NULL;
	struct transfer *gets;

	spin_lock_irq(&lock);
	list_for_each_entry(gets, &own->unanswered, unanswered) {
		if (gets->reader) {
			swap(reader, gets->reader);
			drop_blocks(own, gets->first, gets->count);
			break;
		}
	}
	spin_unlock_irq(&lock);
	return reader;
}

static void send_readers_to_disk(struct session *own)
{
	struct memlego_remote_reader *reader;

	while ((reader = take_first_reader(own)))
		reader->end(reader, NULL);
}

static void watchdog(struct work_struct *work)
{
	struct session *own = container_of(work, struct session, watchdog.work);
	struct transfer *oldest;
	u64 waited_ns = 0;

	spin_lock_irq(&lock);
	oldest = list_first_entry_or_null(&own->unanswered, struct transfer, unanswered);
	if (oldest)
		waited_ns = ktime_get_ns() - oldest->began_ns;
	if (waited_ns >= TIMEOUT_NS) {
		own->is_stalled = true;
		counts.timeouts++;
	} else if (oldest) {
		arm_watchdog(own, TIMEOUT_NS - waited_ns);
	}
	spin_unlock_irq(&lock);
	if (waited_ns >= TIMEOUT_NS)
		send_readers_to_disk(own);
}

/* Moves the oldest unsent transfer to @to, if it fits. Returns its length there. */
static ssize_t read_transfer(struct session *own, char __user *to, size_t room)
{
	struct memlego_remote_command commands[MAX_BLOCKS];
	struct transfer *transfer, *put = NULL;
	size_t bytes = 0;
	u32 i;

	spin_lock_irq(&lock);
	transfer = list_first_entry_or_null(&own->unsent, struct transfer, unsent);
	if (transfer && room >= sizeof(*commands) + PAGE_SIZE) {
		list_del_init(&transfer->unsent);
		put = transfer->page ? transfer : NULL;
		own->nr_puts -= !!put;
		for (i = 0; i < transfer->count; i++)
			commands[i] = (struct memlego_remote_command){
				put ? MEMLEGO_REMOTE_PUT : MEMLEGO_REMOTE_GET, transfer->slots[i]
			};
		bytes = transfer->count * sizeof(*commands);
	}
	spin_unlock_irq(&lock);

	i = copy_to_user(to, commands, bytes);
	if (put) {
		i += copy_to_user(to + bytes, put->page, PAGE_SIZE);
		bytes += PAGE_SIZE;
		free_put(put);
	}
	return i ? -EFAULT : bytes;
}

static ssize_t session_read(struct file *file, char __user *to, size_t room, loff_t *position)
{
	struct session *own = file->private_data;
	size_t done = 0;
	ssize_t bytes;

	if (wait_event_interruptible(own->readable, !list_empty(&own->unsent)))
		return -ERESTARTSYS;
	while ((bytes = read_transfer(own, to + done, room - done)) > 0)
		done += bytes;
	return bytes ?: done ?: -EINVAL;
}

static bool is_right(const struct transfer *gets, const void *data)
{
	u32 i;

	for (i = 0; i < gets->count; i++)
		if (checksum_of(data + i * PAGE_SIZE) != gets->checksums[i])
			return false;
	return true;
}

static void end_gets(struct session *own, struct transfer *gets)
{
	bool is_hit = gets->first.owner && is_right(gets, own->answer);

	spin_lock_irq(&lock);
	list_del(&gets->unanswered);
	own->is_stalled &= !list_empty(&own->unanswered);
	if (gets->warm_ups) {
		gets->warm_ups--;
		ask(gets);
		spin_unlock_irq(&lock);
		return;
	}
	if (gets->count <= MEMLEGO_MAX_TIMED >> PAGE_SHIFT)
		add_latency(ktime_get_ns() - gets->began_ns);
	if (gets->reader && is_hit) {
		counts.hits++;
	} else if (gets->reader) {
		counts.lost++;
		drop_blocks(own, gets->first, gets->count);
	}
	spin_unlock_irq(&lock);
	if (gets->reader)
		gets->reader->end(gets->reader, is_hit ? own->answer : NULL);
	kfree(gets);
}

/* Takes no more than completes the oldest gets. */
static ssize_t write_answer(struct session *own, const char __user *from, size_t bytes)
{
	struct transfer *gets;
	bool is_sent;

	spin_lock_irq(&lock);
	gets = list_first_entry_or_null(&own->unanswered, struct transfer, unanswered);
	is_sent = gets && list_empty(&gets->unsent);
	spin_unlock_irq(&lock);
	if (!is_sent)
		return -EPROTO;

	bytes = min_t(size_t, bytes, gets->count * PAGE_SIZE - own->answer_bytes);
	if (copy_from_user(own->answer + own->answer_bytes, from, bytes))
		return -EFAULT;
	own->answer_bytes = (own->answer_bytes + bytes) % (gets->count * PAGE_SIZE);
	if (bytes && !own->answer_bytes)
		end_gets(own, gets);
	return bytes;
}

static ssize_t session_write(struct file *file, const char __user *from, size_t bytes,
			     loff_t *position)
{
	struct session *own = file->private_data;
	ssize_t taken;

	if (mutex_lock_killable(&own->answer_lock))
		return -EINTR;
	taken = write_answer(own, from, bytes);
	mutex_unlock(&own->answer_lock);
	return taken;
}

static void end_session(struct session *own)
{
	struct transfer *transfer, *next;

	spin_lock_irq(&lock);
	if (session == own)
		WRITE_ONCE(session, NULL);
	spin_unlock_irq(&lock);
	cancel_delayed_work_sync(&own->watchdog);
	send_readers_to_disk(own);

	list_for_each_entry_safe(transfer, next, &own->unsent, unsent)
		if (transfer->page)
			free_put(transfer);
	list_for_each_entry_safe(transfer, next, &own->unanswered, unanswered)
		kfree(transfer);
	memlego_remote_index_exit(&own->index);
	kvfree(own->answer);
	kfree(own);
}

static int session_release(struct inode *inode, struct file *file)
{
	end_session(file->private_data);
	return 0;
}

static const struct file_operations session_fops = {
	.owner = THIS_MODULE,
	.read = session_read,
	.write = session_write,
	.release = session_release,
};

static int begin_session(struct session *own, u32 blocks)
{
	int err = memlego_remote_index_init(&own->index, blocks);

	if (err)
		return err;
	own->answer = kvmalloc(MEMLEGO_MAX_READ, GFP_INDEX);
	if (!own->answer)
		return -ENOMEM;
	spin_lock_irq(&lock);
	if (session) {
		err = -EBUSY;
	} else {
		get_random_bytes(&key, sizeof(key));
		WRITE_ONCE(latency_ns, 0);
		WRITE_ONCE(session, own);
	}
	spin_unlock_irq(&lock);
	return err ?: anon_inode_getfd("[memlego-remote]", &session_fops, own, O_RDWR | O_CLOEXEC);
}

int memlego_remote_open(u32 blocks)
{
	struct session *own = kzalloc(sizeof(*own), GFP_KERNEL);
	int fd;

	if (!own)
		return -ENOMEM;
	INIT_LIST_HEAD(&own->unsent);
	INIT_LIST_HEAD(&own->unanswered);
	init_waitqueue_head(&own->readable);
	INIT_DELAYED_WORK(&own->watchdog, watchdog);
	mutex_init(&own->answer_lock);
	fd = begin_session(own, blocks);
	if (fd < 0)
		end_session(own);
	return fd;
}

void memlego_remote_get_state(struct memlego_remote_state *state)
{
	spin_lock_irq(&lock);
	*state = counts;
	if (session) {
		state->stored_blocks = session->index.nr_stored;
		state->latency_us = div_u64(latency_ns, NSEC_PER_USEC);
	}
	spin_unlock_irq(&lock);
}
