// SPDX-License-Identifier: GPL-2.0-only

#include <linux/vmalloc.h>

#include "chunks.h"
#include "core/core.h"

/* Refilling smaller holes would blur the chunks' ages for little gain. */
#define PARTIAL_COUNT	(MEMLEGO_CHUNK_PAGES * 7 / 8)
#define SPARSE_COUNT	(MEMLEGO_CHUNK_PAGES * 3 / 4)
#define COMPACTION_HEAD	MEMLEGO_HEADS

/* Credit covers the round trip to the host, so it follows the rate of use. */
#define CREDIT_MIN	4U
#define CREDIT_MAX	32U

/* Demotion starts a quarter below the limit, or one full credit if that is less. */
static bool is_above_watermark(const struct memlego_chunks *chunks)
{
	unsigned int headroom = min(DIV_ROUND_UP(chunks->limit, 4), CREDIT_MAX);

	return chunks->nr_in_use > chunks->limit - headroom;
}

/* Give up credit beyond @keep chunks, and beyond the limit. */
static void trim_credit(struct memlego_chunks *chunks, unsigned int keep)
{
	while (chunks->nr_credit > keep ||
	       (chunks->nr_credit && chunks->nr_credit + chunks->nr_in_use > chunks->limit)) {
		struct memlego_chunk *chunk =
			list_last_entry(&chunks->credit, struct memlego_chunk, age);
		unsigned int index = chunk - chunks->all;

		list_del_init(&chunk->age);
		chunks->nr_credit--;
		chunks->held[index / 8] &= ~BIT(index % 8);
		memlego_window_notify();
	}
}

/* Returns its count, which from now on can only fall unless it is open. */
static unsigned int set_open(struct memlego_chunk *chunk, bool is_open)
{
	unsigned int count;

	spin_lock(&chunk->lock);
	chunk->is_open = is_open;
	count = chunk->count;
	spin_unlock(&chunk->lock);
	return count;
}

/* Close a chunk that is in use, and put it on the lists that its count calls for. */
static void close_chunk(struct memlego_chunks *chunks, struct memlego_chunk *chunk)
{
	unsigned int head, count = set_open(chunk, false);

	for (head = 0; head <= COMPACTION_HEAD; head++)
		if (chunks->heads[head] == chunk)
			WRITE_ONCE(chunks->heads[head], NULL);
	if (!count || count > PARTIAL_COUNT || chunk == chunks->victim)
		list_del_init(&chunk->partial);
	else if (list_empty(&chunk->partial))
		list_add_tail(&chunk->partial, &chunks->partial);
	if (count)
		return;

	if (chunks->victim == chunk)
		chunks->victim = NULL;
	chunk->is_in_use = false;
	list_move(&chunk->age, &chunks->credit);
	chunks->nr_in_use--;
	chunks->nr_credit++;
	trim_credit(chunks, CREDIT_MAX);
}

static void close_heads(struct memlego_chunks *chunks)
{
	unsigned int head;

	for (head = 0; head <= COMPACTION_HEAD; head++)
		if (chunks->heads[head])
			close_chunk(chunks, chunks->heads[head]);
}

static void set_victim(struct memlego_chunks *chunks, struct memlego_chunk *chunk)
{
	struct memlego_chunk *old = chunks->victim;

	chunks->victim = chunk;
	if (old)
		close_chunk(chunks, old);
	if (chunk)
		close_chunk(chunks, chunk);
}

static struct memlego_chunk *open_chunk(struct memlego_chunks *chunks, bool use_credit)
{
	struct memlego_chunk *chunk;

	if (!list_empty(&chunks->partial)) {
		chunk = list_first_entry(&chunks->partial, struct memlego_chunk, partial);
		list_del_init(&chunk->partial);
	} else if (use_credit && chunks->nr_credit) {
		chunk = list_first_entry(&chunks->credit, struct memlego_chunk, age);
		chunk->is_in_use = true;
		chunks->nr_credit--;
		chunks->nr_in_use++;
		chunks->credit_goal = min(chunks->credit_goal + 2, CREDIT_MAX);
		memlego_window_notify();
		if (is_above_watermark(chunks))
			chunks->wake_evictor(chunks);
	} else {
		return NULL;
	}
	list_move_tail(&chunk->age, &chunks->in_use);
	set_open(chunk, true);
	return chunk;
}

static u32 take_from(struct memlego_chunks *chunks, struct memlego_chunk *chunk)
{
	u32 bit = MEMLEGO_CHUNK_PAGES;
	unsigned long flags;

	if (!chunk)
		return MEMLEGO_NO_WSLOT;
	spin_lock_irqsave(&chunk->lock, flags);
	if (chunk->is_open)
		bit = find_first_zero_bit(chunk->taken, MEMLEGO_CHUNK_PAGES);
	if (bit < MEMLEGO_CHUNK_PAGES) {
		__set_bit(bit, chunk->taken);
		WRITE_ONCE(chunk->count, chunk->count + 1);
	}
	spin_unlock_irqrestore(&chunk->lock, flags);
	if (bit == MEMLEGO_CHUNK_PAGES)
		return MEMLEGO_NO_WSLOT;
	percpu_counter_inc(&chunks->pages);
	return memlego_first_wslot(chunks, chunk) + bit;
}

static u32 take_at(struct memlego_chunks *chunks, unsigned int head)
{
	u32 wslot = take_from(chunks, READ_ONCE(chunks->heads[head]));
	bool is_new_page = head != COMPACTION_HEAD;
	unsigned int other;
	unsigned long flags;

	if (wslot != MEMLEGO_NO_WSLOT)
		return wslot;
	spin_lock_irqsave(&chunks->lock, flags);
	/* Above its limit the window only shrinks. */
	if (is_new_page && chunks->nr_in_use > chunks->limit)
		goto unlock;
	if (chunks->heads[head])
		close_chunk(chunks, chunks->heads[head]);
	WRITE_ONCE(chunks->heads[head], open_chunk(chunks, is_new_page));
	for (other = 0; other <= COMPACTION_HEAD && wslot == MEMLEGO_NO_WSLOT; other++)
		wslot = take_from(chunks, chunks->heads[(head + other) % (COMPACTION_HEAD + 1)]);
unlock:
	spin_unlock_irqrestore(&chunks->lock, flags);
	return wslot;
}

u32 memlego_wslot_take(struct memlego_chunks *chunks)
{
	return take_at(chunks, raw_smp_processor_id() % MEMLEGO_HEADS);
}

u32 memlego_wslot_take_hole(struct memlego_chunks *chunks)
{
	return take_at(chunks, COMPACTION_HEAD);
}

void memlego_wslot_put(struct memlego_chunks *chunks, u32 wslot)
{
	struct memlego_chunk *chunk = &chunks->all[wslot / MEMLEGO_CHUNK_PAGES];
	unsigned long flags;
	bool is_to_move;

	spin_lock_irqsave(&chunk->lock, flags);
	__clear_bit(wslot % MEMLEGO_CHUNK_PAGES, chunk->taken);
	WRITE_ONCE(chunk->count, chunk->count - 1);
	is_to_move = !chunk->count || (chunk->count == PARTIAL_COUNT && !chunk->is_open);
	spin_unlock_irqrestore(&chunk->lock, flags);
	percpu_counter_dec(&chunks->pages);
	if (!is_to_move)
		return;
	spin_lock_irqsave(&chunks->lock, flags);
	if (chunk->is_in_use)
		close_chunk(chunks, chunk);
	spin_unlock_irqrestore(&chunks->lock, flags);
}

void memlego_chunks_offer(struct memlego_chunks *chunks, unsigned int limit, const u8 *grant)
{
	unsigned int i;

	spin_lock_irq(&chunks->lock);
	chunks->limit = min(limit, chunks->count);
	for (i = 0; grant && i < chunks->count; i++) {
		if (!(grant[i / 8] & ~chunks->held[i / 8] & BIT(i % 8)))
			continue;
		chunks->held[i / 8] |= BIT(i % 8);
		list_add_tail(&chunks->all[i].age, &chunks->credit);
		chunks->nr_credit++;
	}
	if (chunks->nr_in_use > chunks->limit)
		close_heads(chunks);
	trim_credit(chunks, CREDIT_MAX);
	if (is_above_watermark(chunks))
		chunks->wake_evictor(chunks);
	spin_unlock_irq(&chunks->lock);
}

/* The counter is not changed under the lock, so it may lag behind the chunks. */
static unsigned int count_pages(struct memlego_chunks *chunks)
{
	s64 pages = max_t(s64, percpu_counter_sum(&chunks->pages), 1);

	return min_t(s64, pages, chunks->nr_in_use * MEMLEGO_CHUNK_PAGES);
}

unsigned int memlego_chunks_count_pages(struct memlego_chunks *chunks)
{
	unsigned int pages;

	spin_lock_irq(&chunks->lock);
	pages = count_pages(chunks);
	spin_unlock_irq(&chunks->lock);
	return pages;
}

void memlego_chunks_get_state(struct memlego_chunks *chunks, struct memlego_state *state)
{
	unsigned int i;

	spin_lock_irq(&chunks->lock);
	state->swap_chunks = chunks->count;
	state->want = min(chunks->nr_in_use + chunks->credit_goal, chunks->count);
	state->stored_pages = count_pages(chunks);
	for (i = 0; i < BITS_TO_BYTES(chunks->count); i++)
		state->held[i] |= chunks->held[i];
	spin_unlock_irq(&chunks->lock);
}

void memlego_chunks_decay(struct memlego_chunks *chunks)
{
	spin_lock_irq(&chunks->lock);
	close_heads(chunks);
	chunks->credit_goal = max(chunks->credit_goal * 3 / 4, CREDIT_MIN);
	trim_credit(chunks, chunks->credit_goal);
	spin_unlock_irq(&chunks->lock);
}

/* One that is still being filled would be emptied and opened again every few pages. */
static struct memlego_chunk *oldest_closed(struct memlego_chunks *chunks)
{
	struct memlego_chunk *chunk;

	list_for_each_entry(chunk, &chunks->in_use, age)
		if (!chunk->is_open)
			return chunk;
	return NULL;
}

/* NULL unless the window is crowded. It is the same one until that is empty. */
struct memlego_chunk *memlego_chunks_choose_oldest(struct memlego_chunks *chunks)
{
	struct memlego_chunk *victim;

	spin_lock_irq(&chunks->lock);
	if (!is_above_watermark(chunks))
		set_victim(chunks, NULL);
	while (!chunks->victim && is_above_watermark(chunks) && (victim = oldest_closed(chunks)))
		set_victim(chunks, victim);
	victim = chunks->victim;
	spin_unlock_irq(&chunks->lock);
	return victim;
}

/* The highest sparse one under *@below, which it then names. NULL if the whole is dense. */
struct memlego_chunk *memlego_chunks_choose_sparse(struct memlego_chunks *chunks,
						   unsigned int *below)
{
	struct memlego_chunk *victim = NULL;

	while (!victim && *below) {
		struct memlego_chunk *chunk = &chunks->all[--*below];
		unsigned int count = READ_ONCE(chunk->count);

		if (!count || count > SPARSE_COUNT)
			continue;
		spin_lock_irq(&chunks->lock);
		/* One chunk is left out of the sum: the last is rightly part full. */
		if (count_pages(chunks) + SPARSE_COUNT >= chunks->nr_in_use * SPARSE_COUNT) {
			*below = 0;
		} else if (chunk->is_in_use && !chunk->is_open) {
			set_victim(chunks, chunk);
			victim = chunks->victim;
		}
		spin_unlock_irq(&chunks->lock);
	}
	return victim;
}

void memlego_chunks_spare_victim(struct memlego_chunks *chunks)
{
	spin_lock_irq(&chunks->lock);
	set_victim(chunks, NULL);
	if (chunks->heads[COMPACTION_HEAD])
		close_chunk(chunks, chunks->heads[COMPACTION_HEAD]);
	spin_unlock_irq(&chunks->lock);
}

int memlego_chunks_init(struct memlego_chunks *chunks, void *base, unsigned int count,
			void (*wake_evictor)(struct memlego_chunks *chunks))
{
	unsigned int i;

	chunks->all = vzalloc(array_size(count, sizeof(*chunks->all)));
	if (!chunks->all || percpu_counter_init(&chunks->pages, 0, GFP_KERNEL)) {
		vfree(chunks->all);
		return -ENOMEM;
	}

	chunks->base = base;
	chunks->count = count;
	chunks->wake_evictor = wake_evictor;
	chunks->credit_goal = CREDIT_MIN;
	spin_lock_init(&chunks->lock);
	INIT_LIST_HEAD(&chunks->credit);
	INIT_LIST_HEAD(&chunks->in_use);
	INIT_LIST_HEAD(&chunks->partial);
	for (i = 0; i < count; i++) {
		INIT_LIST_HEAD(&chunks->all[i].age);
		INIT_LIST_HEAD(&chunks->all[i].partial);
		spin_lock_init(&chunks->all[i].lock);
	}
	return 0;
}

void memlego_chunks_exit(struct memlego_chunks *chunks)
{
	percpu_counter_destroy(&chunks->pages);
	vfree(chunks->all);
}
