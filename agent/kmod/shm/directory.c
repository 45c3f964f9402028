// SPDX-License-Identifier: GPL-2.0-only
/*
 * Agreeing with the other members on which chunks a name stands for. A segment
 * exists while any header lists it. Names are raced for as chunks are: see region/bitmap.c.
 */

#include <linux/random.h>
#include <linux/sched.h>
#include <linux/string.h>

#include "directory.h"

void memlego_directory_publish(struct memlego_region *region, const struct memlego_local_entry *local)
{
	struct memlego_dirent *shared = &region->own->directory[local->index];
	const struct memlego_dirent *own = &local->dirent;

	memcpy(shared->name, own->name, sizeof(shared->name));
	WRITE_ONCE(shared->first, own->first);
	WRITE_ONCE(shared->size, own->size);
	WRITE_ONCE(shared->owners, own->owners);
	virt_store_release(&shared->ready, own->ready);
	virt_store_release(&shared->id, own->id);
}

static void withdraw(struct memlego_region *region, const struct memlego_local_entry *local)
{
	WRITE_ONCE(region->own->directory[local->index].id, 0);
	virt_mb();
}

/* Another member's entry of @name, copied to @found. Returns where it is. */
static const struct memlego_dirent *find(const struct memlego_region *region, const char *name,
					 struct memlego_dirent *found)
{
	unsigned int slot, i;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++) {
		const struct memlego_member_header *header = &region->headers[slot];

		if (slot == region->slot || !memlego_member_is_compatible(header))
			continue;
		for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
			const struct memlego_dirent *shared = &header->directory[i];

			found->id = virt_load_acquire(&shared->id);
			if (!found->id || memcmp(shared->name, name, sizeof(shared->name)))
				continue;
			found->ready = virt_load_acquire(&shared->ready);
			found->first = READ_ONCE(shared->first);
			found->size = READ_ONCE(shared->size);
			return shared;
		}
	}
	return NULL;
}

static int join(struct memlego_region *region, struct memlego_local_entry *local,
		const struct memlego_dirent *found, const struct memlego_dirent *shared)
{
	struct memlego_dirent *own = &local->dirent;

	if (!found->ready || !found->size)
		return -EAGAIN;
	if (own->size && own->size != found->size)
		return READ_ONCE(shared->id) == found->id ? -EEXIST : -EAGAIN;

	own->id = found->id;
	own->first = found->first;
	own->size = found->size;
	memlego_directory_publish(region, local);
	if (!memlego_chunks_join(region, own->first, memlego_entry_chunks(own))) {
		withdraw(region, local);
		return -EAGAIN;
	}
	if (READ_ONCE(shared->id) != own->id) {
		memlego_directory_release(region, local);
		return -EAGAIN;
	}
	return 0;
}

static int make(struct memlego_region *region, struct memlego_local_entry *local)
{
	struct memlego_dirent *own = &local->dirent, rival;
	unsigned int i, count = memlego_entry_chunks(own);
	int first;
	u32 joins;

	own->id = get_random_u32() | 1;
	memlego_directory_publish(region, local);
	joins = memlego_chunks_joins(region);
	if (find(region, own->name, &rival) || memlego_chunks_joins(region) != joins)
		first = -EAGAIN;
	else	/* The lowest quarter is kept for rings. */
		first = memlego_chunks_alloc(region, count, region->chunks / 4);
	if (first < 0) {
		withdraw(region, local);
		return first;
	}

	for (i = 0; i < count; i++) {
		memset(memlego_region_chunk(region, first + i), 0, 1 << MEMLEGO_REGION_SHIFT);
		cond_resched();
	}
	own->first = first;
	local->made_here = true;
	return 0;
}

int memlego_directory_acquire(struct memlego_region *region, struct memlego_local_entry *local,
			      unsigned int quota)
{
	struct memlego_dirent *own = &local->dirent, found;
	u32 joins = memlego_chunks_joins(region);
	const struct memlego_dirent *shared = find(region, own->name, &found);
	int err;

	if (shared)
		err = join(region, local, &found, shared);
	else if (memlego_chunks_joins(region) != joins)
		err = -EAGAIN;
	else if (!own->size)
		err = -ENOENT;
	else if (memlego_entry_chunks(own) > quota)
		err = -EDQUOT;
	else
		err = make(region, local);
	if (err)
		return err;
	own->ready = true;
	memlego_directory_publish(region, local);
	return 0;
}

void memlego_directory_release(struct memlego_region *region, struct memlego_local_entry *local)
{
	withdraw(region, local);
	memlego_chunks_free(region, local->dirent.first, memlego_entry_chunks(&local->dirent));
}

unsigned int memlego_directory_owners(const struct memlego_region *region,
				      const struct memlego_local_entry *local)
{
	unsigned long holders = memlego_chunks_holders(region, local->dirent.first);
	unsigned int slot, i, owners = 0;

	for_each_set_bit(slot, &holders, MEMLEGO_SLOTS) {
		const struct memlego_dirent *directory = region->headers[slot].directory;

		for (i = 0; i < MEMLEGO_SEGMENTS; i++)
			if (READ_ONCE(directory[i].id) == local->dirent.id)
				owners += (u16)READ_ONCE(directory[i].owners);
	}
	return owners;
}
