/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between kernels from 6.1 on. Older ones get the newer names. See probes.c. */
#ifndef MEMLEGOFS_COMPAT_H
#define MEMLEGOFS_COMPAT_H

#include <linux/fs.h>
#include <linux/mm.h>

#include "features.h"

#ifdef HAVE_BROKEN_PROBES
#error "the compiler gave up on probes.c"
#endif

#ifndef HAVE_MNT_IDMAP
#define mnt_idmap user_namespace
#endif

#ifndef HAVE_VM_FLAGS_SET
#define vm_flags_set(vma, flags) ((vma)->vm_flags |= (flags))
#endif

#ifndef HAVE_INIT_TS
static inline void simple_inode_init_ts(struct inode *inode)
{
#ifdef HAVE_INODE_SET_CTIME
	inode->i_atime = inode->i_mtime = inode_set_ctime_current(inode);
#else
	inode->i_atime = inode->i_mtime = inode->i_ctime = current_time(inode);
#endif
}
#endif

#ifndef HAVE_JUST_DROP
#define inode_just_drop generic_delete_inode
#endif

#ifdef HAVE_PERSISTENT_DENTRIES
#define memlegofs_kill_super kill_anon_super
#else
#define memlegofs_kill_super kill_litter_super

static inline void d_make_persistent(struct dentry *dentry, struct inode *inode)
{
	d_instantiate(dentry, inode);
	dget(dentry);
}
#endif

#endif
