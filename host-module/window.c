// SPDX-License-Identifier: GPL-2.0-only
/* Granting and revoking a window's chunks. */

#include <linux/pagemap.h>
#include <linux/falloc.h>
#include <linux/slab.h>
#include <linux/xattr.h>

#include "memlegofs.h"

#define COUNTERS XATTR_USER_PREFIX "memlego."

static void unmap_chunks(struct inode *inode, unsigned long first, unsigned long count)
{
	/* This reaches KVM too, through its MMU notifier. */
	unmap_mapping_range(inode->i_mapping, (loff_t)first << CHUNK_SHIFT,
			    (loff_t)count << CHUNK_SHIFT, 1);
}

/* A slot that is reserved reads as empty. Storing to it cannot fail. */
static long reserve_slots(struct xarray *chunks, unsigned long first, unsigned long end,
			  unsigned long most)
{
	unsigned long index;
	long count = 0;

	for (index = first; index < end; index++) {
		if (xa_load(chunks, index))
			continue;
		if (++count > most)
			return -ENOSPC;
		if (xa_reserve(chunks, index, GFP_KERNEL))
			return -ENOMEM;
	}
	return count;
}

/* Under invalidate_lock, into a slot that has been reserved. */
static void install(struct inode *inode, unsigned long index, struct memlegofs_chunk *chunk)
{
	struct memlegofs_window *window = inode->i_private;

	xa_store(&window->chunks, index, chunk, GFP_KERNEL);
	inode_add_bytes(inode, CHUNK_BYTES);
	/* The page of zeros may be there. */
	unmap_chunks(inode, index, 1);
}

/* For a write fault where there is no chunk. The caller faults again, and finds one. */
int memlegofs_window_overdraw(struct inode *inode, unsigned long index)
{
	struct memlegofs_window *window = inode->i_private;
	struct memlegofs_chunk *chunk = memlegofs_chunk_alloc_unreserved();
	int err = 0;

	if (!chunk)
		return -ENOMEM;
	filemap_invalidate_lock(inode->i_mapping);
	/* Another fault, a grant or a truncation may have come first. */
	if (index < i_size_read(inode) >> CHUNK_SHIFT && !xa_load(&window->chunks, index)) {
		err = xa_reserve(&window->chunks, index, GFP_KERNEL);
		if (!err) {
			install(inode, index, chunk);
			chunk = NULL;
		}
	}
	filemap_invalidate_unlock(inode->i_mapping);
	if (chunk)
		memlegofs_chunk_free(chunk);
	return err;
}

/* All or nothing. The caller is the agent, and its node says nothing of the guest's. */
static int grant(struct inode *inode, unsigned long first, unsigned long end)
{
	struct memlegofs_reserve *reserve = inode->i_sb->s_fs_info;
	struct memlegofs_window *window = inode->i_private;
	unsigned long index, most = READ_ONCE(reserve->total);
	struct memlegofs_chunk *chunk;
	LIST_HEAD(fresh);
	int node = READ_ONCE(window->node), err;
	long count;

	if (end - first > most)
		return -ENOSPC;
	count = reserve_slots(&window->chunks, first, end, most);
	err = count < 0 ? count : memlegofs_reserve_take(reserve, count, node, &fresh);

	filemap_invalidate_lock(inode->i_mapping);
	for (index = first; index < end; index++) {
		if (err) {
			xa_release(&window->chunks, index);
		} else if (!xa_load(&window->chunks, index)) {
			chunk = list_first_entry(&fresh, struct memlegofs_chunk, link);
			list_del(&chunk->link);
			install(inode, index, chunk);
		}
	}
	filemap_invalidate_unlock(inode->i_mapping);
	/* Write faults may have filled some of the slots. */
	memlegofs_reserve_return(reserve, &fresh);
	return err;
}

static void take_out(struct inode *inode, unsigned long first, unsigned long last,
		     struct list_head *chunks)
{
	struct memlegofs_window *window = inode->i_private;
	struct memlegofs_chunk *chunk;
	unsigned long index;

	xa_for_each_range(&window->chunks, index, chunk, first, last) {
		xa_erase(&window->chunks, index);
		inode_sub_bytes(inode, CHUNK_BYTES);
		list_add_tail(&chunk->link, chunks);
	}
}

static void revoke(struct inode *inode, unsigned long first, unsigned long end)
{
	struct memlegofs_window *window = inode->i_private;
	LIST_HEAD(chunks);

	filemap_invalidate_lock(inode->i_mapping);
	take_out(inode, first, end - 1, &chunks);
	unmap_chunks(inode, first, end - first);
	filemap_invalidate_unlock(inode->i_mapping);
	atomic_long_add(memlegofs_reserve_return(inode->i_sb->s_fs_info, &chunks),
			&window->pinned_pages);
}

long memlegofs_window_fallocate(struct file *file, int mode, loff_t offset, loff_t length)
{
	unsigned long first = offset >> CHUNK_SHIFT, end = (offset + length) >> CHUNK_SHIFT;
	struct inode *inode = file_inode(file);
	int err = 0;

	if (mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE))
		return -EOPNOTSUPP;
	if (memlegofs_was_mapped(file) || !capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!IS_ALIGNED(offset | length, CHUNK_BYTES))
		return -EINVAL;

	inode_lock(inode);
	if (mode & FALLOC_FL_PUNCH_HOLE)
		revoke(inode, first, end);
	else
		err = offset + length > inode->i_size ? -EFBIG : grant(inode, first, end);
	inode_unlock(inode);
	return err;
}

static int window_setattr(struct mnt_idmap *idmap, struct dentry *dentry, struct iattr *attr)
{
	struct inode *inode = d_inode(dentry);
	loff_t size = inode->i_size;
	int err;

	err = setattr_prepare(idmap, dentry, attr);
	if (err)
		return err;
	if (attr->ia_valid & ATTR_SIZE && attr->ia_size != size) {
		if (!capable(CAP_SYS_ADMIN))
			return -EPERM;
		if (!IS_ALIGNED(attr->ia_size, CHUNK_BYTES))
			return -EINVAL;
		i_size_write(inode, attr->ia_size);
		if (attr->ia_size < size)
			revoke(inode, attr->ia_size >> CHUNK_SHIFT, size >> CHUNK_SHIFT);
	}
	setattr_copy(idmap, inode, attr);
	return 0;
}

static ssize_t answer(void *buffer, size_t room, const char *text, size_t length)
{
	if (room && room < length)
		return -ERANGE;
	if (room)
		memcpy(buffer, text, length);
	return length;
}

static ssize_t window_listxattr(struct dentry *dentry, char *buffer, size_t room)
{
	static const char names[] = COUNTERS "stray_pages\0" COUNTERS "pinned_pages";

	return answer(buffer, room, names, sizeof(names));
}

static int counters_get(const struct xattr_handler *handler, struct dentry *dentry,
			struct inode *inode, const char *name, void *buffer, size_t room)
{
	struct memlegofs_window *window = inode->i_private;
	atomic_long_t *counter;
	char text[24];

	if (window && !strcmp(name, "stray_pages"))
		counter = &window->stray_pages;
	else if (window && !strcmp(name, "pinned_pages"))
		counter = &window->pinned_pages;
	else
		return -ENODATA;
	return answer(buffer, room, text,
		      scnprintf(text, sizeof(text), "%ld", atomic_long_read(counter)));
}

const struct xattr_handler memlegofs_counters = {
	.prefix = COUNTERS,
	.get = counters_get,
};

const struct inode_operations memlegofs_window_iops = {
	.setattr = window_setattr,
	.listxattr = window_listxattr,
};

struct memlegofs_window *memlegofs_window_create(void)
{
	struct memlegofs_window *window = kzalloc(sizeof(*window), GFP_KERNEL);

	if (!window)
		return NULL;
	xa_init(&window->chunks);
	window->node = NUMA_NO_NODE;
	window->zeros = alloc_page(GFP_HIGHUSER | __GFP_ZERO);
	if (window->zeros)
		return window;
	kfree(window);
	return NULL;
}

/* Nobody has it open or mapped. */
void memlegofs_window_destroy(struct inode *inode)
{
	struct memlegofs_window *window = inode->i_private;
	LIST_HEAD(chunks);

	take_out(inode, 0, ULONG_MAX, &chunks);
	memlegofs_reserve_return(inode->i_sb->s_fs_info, &chunks);
	put_page(window->zeros);
	kfree(window);
}
