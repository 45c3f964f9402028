// SPDX-License-Identifier: GPL-2.0-only
/*
 * Features of the kernel, for Kbuild to turn into features.h. Vendors backport them, so a
 * version number would not tell. The comments say which release of mainline brought each.
 */

#include <linux/fs.h>
#include <linux/mm.h>

#define PROBE(...) \
	static void __maybe_unused __UNIQUE_ID(probe)(struct inode *inode, struct dentry *dentry) \
	{ \
		__VA_ARGS__; \
	}

#line 1 "HAVE_MNT_IDMAP"	/* 6.3 */
PROBE(inode_init_owner((struct mnt_idmap *)NULL, inode, inode, 0))
#line 1 "HAVE_VM_FLAGS_SET"	/* 6.3 */
PROBE(vm_flags_set(NULL, 0))
#line 1 "HAVE_INODE_SET_CTIME"	/* 6.6 */
PROBE(inode_set_ctime_current(inode))
#line 1 "HAVE_INIT_TS"	/* 6.7 */
PROBE(simple_inode_init_ts(inode))
#line 1 "HAVE_MKDIR_DENTRY"	/* 6.15 */
PROBE(dentry = inode->i_op->mkdir(NULL, inode, dentry, 0))
#line 1 "HAVE_JUST_DROP"	/* 6.18 */
PROBE(inode_just_drop(inode))
#line 1 "HAVE_PERSISTENT_DENTRIES"	/* 6.19 */
PROBE(d_make_persistent(dentry, inode))
#line 1 "HAVE_CREATE_WITHOUT_EXCL"	/* after 7.0 */
PROBE(inode->i_op->create(NULL, inode, dentry, 0))

/* This one fails, unless the compiler has not come this far or has been silenced. */
#line 1 "HAVE_BROKEN_PROBES"
PROBE(no_such_function())
