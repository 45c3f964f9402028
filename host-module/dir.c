// SPDX-License-Identifier: GPL-2.0-only
/* Directories, which live in the dentry cache. */

#include "memlegofs.h"

static int dir_add(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry, umode_t mode)
{
	struct inode *inode;

	/* Each costs memory that is not in the reserve. */
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	inode = memlegofs_new_inode(dir->i_sb, idmap, dir, mode);
	if (!inode)
		return -ENOMEM;
	if (S_ISDIR(mode))
		inc_nlink(dir);
	d_make_persistent(dentry, inode);
	return 0;
}

#ifdef HAVE_CREATE_WITHOUT_EXCL
static int dir_create(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
		      umode_t mode)
#else
static int dir_create(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
		      umode_t mode, bool exclusive)
#endif
{
	return dir_add(idmap, dir, dentry, mode | S_IFREG);
}

#ifdef HAVE_MKDIR_DENTRY
static struct dentry *dir_mkdir(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
				umode_t mode)
{
	return ERR_PTR(dir_add(idmap, dir, dentry, mode | S_IFDIR));
}
#else
static int dir_mkdir(struct mnt_idmap *idmap, struct inode *dir, struct dentry *dentry,
		     umode_t mode)
{
	return dir_add(idmap, dir, dentry, mode | S_IFDIR);
}
#endif

static const struct inode_operations dir_iops = {
	.lookup = simple_lookup,
	.create = dir_create,
	.mkdir = dir_mkdir,
	.unlink = simple_unlink,
	.rmdir = simple_rmdir,
};

struct inode *memlegofs_new_inode(struct super_block *sb, struct mnt_idmap *idmap,
				  const struct inode *dir, umode_t mode)
{
	struct inode *inode = new_inode(sb);

	if (!inode)
		return NULL;
	inode->i_ino = get_next_ino();
	inode->i_mode = mode;
	if (dir)
		inode_init_owner(idmap, inode, dir, mode);
	simple_inode_init_ts(inode);
	if (S_ISDIR(mode)) {
		inode->i_op = &dir_iops;
		inode->i_fop = &simple_dir_operations;
		inc_nlink(inode);
		return inode;
	}
	inode->i_op = &memlegofs_window_iops;
	inode->i_fop = &memlegofs_window_fops;
	inode->i_private = memlegofs_window_create();
	if (inode->i_private)
		return inode;
	iput(inode);
	return NULL;
}
