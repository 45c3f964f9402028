/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A file is a guest's window. fallocate() grants it chunks, and punching revokes them.
 * Elsewhere a mapping reads zeros, and a write to it takes a chunk from outside the reserve.
 *
 * Locks, outermost first: i_rwsem, which grants and revokes hold throughout;
 * mmap_lock; the mapping's invalidate_lock, which keeps faults from a changing
 * set of chunks; the reserve's.
 */
#ifndef MEMLEGOFS_H
#define MEMLEGOFS_H

#include <linux/fs.h>
#include <linux/xarray.h>

#include "compat.h"
#include "reserve.h"

/* A regular file's i_private. */
struct memlegofs_window {
	struct xarray chunks;		/* changed under invalidate_lock; erased under both */
	struct page *zeros;		/* read in place of every page that has no chunk */
	int node;			/* where it was last mapped or touched, if anywhere */
	atomic_long_t stray_pages;	/* how often zeros has been mapped */
	atomic_long_t pinned_pages;	/* revoked while another held them */
};

/* dir.c */
struct inode *memlegofs_new_inode(struct super_block *sb, struct mnt_idmap *idmap,
				  const struct inode *dir, umode_t mode);

/* window.c */
extern const struct inode_operations memlegofs_window_iops;
extern const struct xattr_handler memlegofs_counters;
struct memlegofs_window *memlegofs_window_create(void);
void memlegofs_window_destroy(struct inode *inode);
int memlegofs_window_overdraw(struct inode *inode, unsigned long index);
long memlegofs_window_fallocate(struct file *file, int mode, loff_t offset, loff_t length);

/* access.c */
extern const struct file_operations memlegofs_window_fops;
/* Whether it is QEMU's, which may be root's, and punches holes when its guest asks. */
bool memlegofs_was_mapped(const struct file *file);

#endif
