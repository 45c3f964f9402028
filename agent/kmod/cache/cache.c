// SPDX-License-Identifier: GPL-2.0-only
/* The cache brick's dealings with the daemon and with the window. */

#include <linux/uaccess.h>

#include "cache.h"
#include "core/core.h"
#include "disk.h"
#include "index.h"
#include "remote.h"

/* The host takes cache chunks unasked, so swap must never come to have one. */
static u32 room_chunks(void)
{
	return memlego_window.chunks - min(memlego_window.reserved_chunks, memlego_window.chunks);
}

static int cache_resize(const void __user *user)
{
	void *end = memlego_window.base + ((size_t)memlego_window.chunks << MEMLEGO_CHUNK_SHIFT);
	struct memlego_cache_size size;
	u32 most;

	if (copy_from_user(&size, user, sizeof(size)))
		return -EFAULT;
	most = min(size.most_chunks, room_chunks());
	if (memlego_window.grants == MEMLEGO_GRANTS_TAKEN)
		memlego_index_resize(end, min(size.chunks, most), most);
	return 0;
}

static int cache_set_disks(const void __user *user)
{
	struct memlego_cache_disks disks;

	if (copy_from_user(&disks, user, sizeof(disks)))
		return -EFAULT;
	return memlego_cache_set_disks(&disks);
}

static int cache_get(void __user *user)
{
	struct memlego_cache_answer answer = { .state.room_chunks = room_chunks() };

	memlego_index_get_state(&answer.state);
	memlego_cache_get_counts(&answer.state);
	memlego_cache_get_disks(&answer.state, &answer.disks);
	return copy_to_user(user, &answer, sizeof(answer)) ? -EFAULT : 0;
}

static int cache_open_remote(const u32 __user *user)
{
	u32 blocks;

	return get_user(blocks, user) ?: memlego_remote_open(blocks);
}

static int cache_get_remote(void __user *user)
{
	struct memlego_remote_state state;

	memlego_remote_get_state(&state);
	state.bypassed = memlego_cache_count_remote_bypassed();
	return copy_to_user(user, &state, sizeof(state)) ? -EFAULT : 0;
}

int memlego_cache_ioctl(unsigned int cmd, void __user *user)
{
	int err;

	/* A slow disk must not hold up swap's grants. */
	if (cmd == MEMLEGO_CACHE_SET_DISKS)
		return cache_set_disks(user);
	if (cmd == MEMLEGO_REMOTE_OPEN)
		return cache_open_remote(user);
	if (cmd == MEMLEGO_GET_REMOTE)
		return cache_get_remote(user);
	if (mutex_lock_killable(&memlego_window.lock))
		return -EINTR;
	err = cmd == MEMLEGO_CACHE_RESIZE ? cache_resize(user) : cache_get(user);
	mutex_unlock(&memlego_window.lock);
	return err;
}

static void cache_get_state(struct memlego_state *state)
{
	u32 chunk, end = memlego_window.chunks;

	for (chunk = end - memlego_index_chunks(); chunk < end; chunk++)
		state->held[chunk / 8] |= BIT(chunk % 8);
}

static void cache_release(void)
{
	memlego_index_resize(NULL, 0, 0);
}

static void cache_make_room(void)
{
	if (memlego_index_chunks() > room_chunks())
		cache_release();
}

static struct memlego_window_user cache_user = {
	.get_state = cache_get_state,
	.release = cache_release,
	.make_room = cache_make_room,
};

int memlego_cache_init(void)
{
	memlego_window_add_user(&cache_user);
	return 0;
}

void memlego_cache_exit(void)
{
	static const struct memlego_cache_disks none;

	memlego_cache_set_disks(&none);
	memlego_window_remove_user(&cache_user);
}
