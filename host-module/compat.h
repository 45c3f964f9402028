/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between Linux 6.1 and 6.12. */
#ifndef MEMLEGOFS_COMPAT_H
#define MEMLEGOFS_COMPAT_H

#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/version.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
#define mnt_idmap user_namespace

static inline void vm_flags_set(struct vm_area_struct *vma, vm_flags_t flags)
{
	vma->vm_flags |= flags;
}
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 7, 0)
static inline void memlegofs_init_times(struct inode *inode)
{
	inode->i_atime = inode->i_mtime = inode->i_ctime = current_time(inode);
}
#else
#define memlegofs_init_times simple_inode_init_ts
#endif

#endif
