// SPDX-License-Identifier: GPL-2.0-only
/*
 * Agreeing with the other members on which chunks a name stands for. A segment
 * exists while any desk lists it. Names are raced for as chunks are: see claims.c.
 */

#include <linux/random.h>
#include <linux/sched.h>
#include <linux/string.h>

#include "claims.h"
#include "listings.h"

void memlego_listings_publish(struct memlego_region *region, const struct memlego_holding *holding)
{
	struct memlego_listing *shared = &region->own->listings[holding->index];
	const struct memlego_listing *own = &holding->listing;

	memcpy(shared->name, own->name, sizeof(shared->name));
	WRITE_ONCE(shared->first, own->first);
	WRITE_ONCE(shared->size, own->size);
	WRITE_ONCE(shared->owners, own->owners);
	virt_store_release(&shared->ready, own->ready);
	virt_store_release(&shared->id, own->id);
}

static void withdraw(struct memlego_region *region, const struct memlego_holding *holding)
{
	WRITE_ONCE(region->own->listings[holding->index].id, 0);
	virt_mb();
}

/* Another member's listing of @name, copied to @found. Returns where it is. */
static const struct memlego_listing *find(const struct memlego_region *region, const char *name,
					  struct memlego_listing *found)
{
	unsigned int slot, i;

	for (slot = 0; slot < MEMLEGO_SLOTS; slot++) {
		const struct memlego_desk *desk = &region->desks[slot];

		if (slot == region->slot || !memlego_desk_is_legible(desk))
			continue;
		for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
			const struct memlego_listing *shared = &desk->listings[i];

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

static int join(struct memlego_region *region, struct memlego_holding *holding,
		const struct memlego_listing *found, const struct memlego_listing *shared)
{
	struct memlego_listing *own = &holding->listing;

	if (!found->ready || !found->size)
		return -EAGAIN;
	if (own->size && own->size != found->size)
		return READ_ONCE(shared->id) == found->id ? -EEXIST : -EAGAIN;

	own->id = found->id;
	own->first = found->first;
	own->size = found->size;
	memlego_listings_publish(region, holding);
	if (!memlego_claims_join(region, own->first, memlego_listing_chunks(own))) {
		withdraw(region, holding);
		return -EAGAIN;
	}
	if (READ_ONCE(shared->id) != own->id) {
		memlego_listings_release(region, holding);
		return -EAGAIN;
	}
	return 0;
}

static int make(struct memlego_region *region, struct memlego_holding *holding)
{
	struct memlego_listing *own = &holding->listing, rival;
	unsigned int i, count = memlego_listing_chunks(own);
	int first;
	u32 joins;

	own->id = get_random_u32() | 1;
	memlego_listings_publish(region, holding);
	joins = memlego_claims_joins(region);
	if (find(region, own->name, &rival) || memlego_claims_joins(region) != joins)
		first = -EAGAIN;
	else	/* The lowest quarter is kept for rings. */
		first = memlego_claims_take(region, count, region->chunks / 4);
	if (first < 0) {
		withdraw(region, holding);
		return first;
	}

	for (i = 0; i < count; i++) {
		memset(memlego_region_chunk(region, first + i), 0, 1 << MEMLEGO_REGION_SHIFT);
		cond_resched();
	}
	own->first = first;
	holding->made_here = true;
	return 0;
}

int memlego_listings_acquire(struct memlego_region *region, struct memlego_holding *holding,
			     unsigned int quota)
{
	struct memlego_listing *own = &holding->listing, found;
	u32 joins = memlego_claims_joins(region);
	const struct memlego_listing *shared = find(region, own->name, &found);
	int err;

	if (shared)
		err = join(region, holding, &found, shared);
	else if (memlego_claims_joins(region) != joins)
		err = -EAGAIN;
	else if (!own->size)
		err = -ENOENT;
	else if (memlego_listing_chunks(own) > quota)
		err = -EDQUOT;
	else
		err = make(region, holding);
	if (err)
		return err;
	own->ready = true;
	memlego_listings_publish(region, holding);
	return 0;
}

void memlego_listings_release(struct memlego_region *region, struct memlego_holding *holding)
{
	withdraw(region, holding);
	memlego_claims_drop(region, holding->listing.first, memlego_listing_chunks(&holding->listing));
}

unsigned int memlego_listings_owners(const struct memlego_region *region,
				     const struct memlego_holding *holding)
{
	unsigned long holders = memlego_claims_holders(region, holding->listing.first);
	unsigned int slot, i, owners = 0;

	for_each_set_bit(slot, &holders, MEMLEGO_SLOTS) {
		const struct memlego_listing *listings = region->desks[slot].listings;

		for (i = 0; i < MEMLEGO_SEGMENTS; i++)
			if (READ_ONCE(listings[i].id) == holding->listing.id)
				owners += (u16)READ_ONCE(listings[i].owners);
	}
	return owners;
}
