// SPDX-License-Identifier: GPL-2.0-only

#include <linux/sched.h>
#include <linux/sort.h>

#include "buffer.h"

#define NO_SLOT		U32_MAX
#define STALLED_AFTER	HZ

static void hold(struct memlego_buffer_page *page)
{
	if (!page->users++)
		list_del(&page->lru);
}

static void release(struct memlego_buffer *buffer, struct memlego_buffer_page *page)
{
	if (--page->users)
		return;
	if (page->slot == NO_SLOT)
		list_add(&page->lru, &buffer->clean);
	else
		list_add_tail(&page->lru, page->is_dirty ? &buffer->dirty : &buffer->clean);
}

static void release_after_copy(struct memlego_buffer *buffer, struct memlego_buffer_page *page)
{
	unsigned long flags;

	spin_lock_irqsave(&buffer->lock, flags);
	release(buffer, page);
	spin_unlock_irqrestore(&buffer->lock, flags);
}

static void set_dirty(struct memlego_buffer *buffer, struct memlego_buffer_page *page,
		      bool is_dirty)
{
	WRITE_ONCE(buffer->nr_dirty, buffer->nr_dirty + is_dirty - page->is_dirty);
	page->is_dirty = is_dirty;
}

/* Gives the first clean page to @slot, and holds it. */
static struct memlego_buffer_page *reuse(struct memlego_buffer *buffer, u32 slot)
{
	struct memlego_buffer_page *page;

	page = list_first_entry_or_null(&buffer->clean, struct memlego_buffer_page, lru);
	if (page) {
		hold(page);
		page->slot = slot;
	}
	return page;
}

int memlego_buffer_write(struct memlego_buffer *buffer, u32 slot, const void *from)
{
	struct memlego_buffer_page *page;
	unsigned long flags;

	spin_lock_irqsave(&buffer->lock, flags);
	page = reuse(buffer, slot);
	if (page)
		set_dirty(buffer, page, true);
	spin_unlock_irqrestore(&buffer->lock, flags);
	if (!page)
		return -ENOSPC;
	memcpy(page_address(page->page), from, PAGE_SIZE);
	release_after_copy(buffer, page);
	return page - buffer->pages;
}

bool memlego_buffer_read(struct memlego_buffer *buffer, u32 slot, unsigned int index, void *to)
{
	struct memlego_buffer_page *page = &buffer->pages[index];
	unsigned long flags;
	bool is_hit;

	spin_lock_irqsave(&buffer->lock, flags);
	is_hit = page->slot == slot && !page->is_being_read;
	if (is_hit)
		hold(page);
	spin_unlock_irqrestore(&buffer->lock, flags);
	if (!is_hit)
		return false;
	memcpy(to, page_address(page->page), PAGE_SIZE);
	release_after_copy(buffer, page);
	return true;
}

void memlego_buffer_forget(struct memlego_buffer *buffer, u32 slot, unsigned int index)
{
	struct memlego_buffer_page *page = &buffer->pages[index];
	unsigned long flags;

	spin_lock_irqsave(&buffer->lock, flags);
	if (page->slot == slot) {
		hold(page);
		page->slot = NO_SLOT;
		set_dirty(buffer, page, false);
		release(buffer, page);
	}
	spin_unlock_irqrestore(&buffer->lock, flags);
}

int memlego_buffer_begin_read(struct memlego_buffer *buffer, u32 slot, unsigned int index)
{
	struct memlego_buffer_page *page;
	unsigned long flags;

	spin_lock_irqsave(&buffer->lock, flags);
	page = buffer->pages[index].slot == slot ? NULL : reuse(buffer, slot);
	if (page)
		page->is_being_read = true;
	spin_unlock_irqrestore(&buffer->lock, flags);
	return page ? page - buffer->pages : -EAGAIN;
}

void memlego_buffer_end_read(struct memlego_buffer *buffer, unsigned int index, bool has_failed)
{
	struct memlego_buffer_page *page = &buffer->pages[index];
	unsigned long flags;

	spin_lock_irqsave(&buffer->lock, flags);
	page->is_being_read = false;
	if (has_failed)
		page->slot = NO_SLOT;
	release(buffer, page);
	spin_unlock_irqrestore(&buffer->lock, flags);
}

static int compare_writes(const void *one, const void *other)
{
	const struct memlego_buffer_write *a = one, *b = other;

	return (a->slot > b->slot) - (a->slot < b->slot);
}

unsigned int memlego_buffer_begin_batch(struct memlego_buffer *buffer)
{
	struct memlego_buffer_page *page, *next;
	unsigned int count = 0;

	spin_lock_irq(&buffer->lock);
	list_for_each_entry_safe(page, next, &buffer->dirty, lru) {
		hold(page);
		buffer->writes[count].slot = page->slot;
		buffer->writes[count].from = page;
		if (++count == MEMLEGO_BATCH_MOST)
			break;
	}
	sort(buffer->writes, count, sizeof(*buffer->writes), compare_writes, NULL);
	buffer->nr_writes = count;
	spin_unlock_irq(&buffer->lock);
	return count;
}

void memlego_buffer_end_batch(struct memlego_buffer *buffer, bool has_failed)
{
	unsigned int i;

	spin_lock_irq(&buffer->lock);
	for (i = 0; i < buffer->nr_writes; i++) {
		if (!has_failed)
			set_dirty(buffer, buffer->writes[i].from, false);
		release(buffer, buffer->writes[i].from);
	}
	buffer->nr_writes = 0;
	spin_unlock_irq(&buffer->lock);
	WRITE_ONCE(buffer->is_stalled, has_failed);
	wake_up_all(&buffer->batch_ended);
}

bool memlego_buffer_wait_for_room(struct memlego_buffer *buffer)
{
	if (READ_ONCE(buffer->is_stalled))
		return false;
	if (wait_event_timeout(buffer->batch_ended, memlego_buffer_has_room(buffer), STALLED_AFTER))
		return true;
	WRITE_ONCE(buffer->is_stalled, true);
	return false;
}

static bool is_in_batch(struct memlego_buffer *buffer, u32 slot)
{
	bool is_found = false;
	unsigned int i;

	spin_lock_irq(&buffer->lock);
	for (i = 0; i < buffer->nr_writes; i++)
		is_found |= buffer->writes[i].slot == slot;
	spin_unlock_irq(&buffer->lock);
	return is_found;
}

void memlego_buffer_wait_for_write(struct memlego_buffer *buffer, u32 slot)
{
	io_wait_event(buffer->batch_ended, !is_in_batch(buffer, slot));
}

void memlego_buffer_exit(struct memlego_buffer *buffer)
{
	unsigned int i;

	for (i = 0; i < MEMLEGO_BUFFER_PAGES && buffer->pages[i].page; i++)
		__free_page(buffer->pages[i].page);
}

int memlego_buffer_init(struct memlego_buffer *buffer)
{
	unsigned int i;

	init_waitqueue_head(&buffer->batch_ended);
	spin_lock_init(&buffer->lock);
	INIT_LIST_HEAD(&buffer->clean);
	INIT_LIST_HEAD(&buffer->dirty);
	for (i = 0; i < MEMLEGO_BUFFER_PAGES; i++) {
		struct memlego_buffer_page *page = &buffer->pages[i];

		page->page = alloc_page(GFP_KERNEL);
		if (!page->page) {
			memlego_buffer_exit(buffer);
			return -ENOMEM;
		}
		page->slot = NO_SLOT;
		list_add_tail(&page->lru, &buffer->clean);
	}
	return 0;
}
