// SPDX-License-Identifier: GPL-2.0-only
/* mount -t memlegofs -o size=BYTES: that much is reserved, and a remount changes it. */

#include <linux/fs_context.h>
#include <linux/fs_parser.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/statfs.h>
#include <linux/xattr.h>

#include "memlegofs.h"

#define MEMLEGOFS_MAGIC	0x4d4c4653
#define ROOT_MODE	0711

struct options {
	bool has_size;
	unsigned long chunks;
};

static int super_statfs(struct dentry *dentry, struct kstatfs *stats)
{
	struct memlegofs_reserve *reserve = dentry->d_sb->s_fs_info;

	simple_statfs(dentry, stats);
	mutex_lock(&reserve->lock);
	stats->f_blocks = reserve->total * CHUNK_PAGES;
	stats->f_bfree = reserve->free * CHUNK_PAGES;
	mutex_unlock(&reserve->lock);
	stats->f_bavail = stats->f_bfree;
	return 0;
}

static int super_show_options(struct seq_file *out, struct dentry *root)
{
	struct memlegofs_reserve *reserve = root->d_sb->s_fs_info;

	seq_printf(out, ",size=%lum", READ_ONCE(reserve->total) << (CHUNK_SHIFT - 20));
	return 0;
}

static void super_evict_inode(struct inode *inode)
{
	if (inode->i_private)
		memlegofs_window_destroy(inode);
	truncate_inode_pages_final(inode->i_mapping);
	clear_inode(inode);
}

static const struct super_operations super_ops = {
	.statfs = super_statfs,
	.show_options = super_show_options,
	.drop_inode = inode_just_drop,
	.evict_inode = super_evict_inode,
};

static const struct xattr_handler *xattr_handlers[] = { &memlegofs_counters, NULL };

static int resize(struct super_block *sb, struct fs_context *fc)
{
	const struct options *options = fc->fs_private;
	int err;

	if (!options->has_size)
		return 0;
	err = memlegofs_reserve_resize(sb->s_fs_info, options->chunks);
	if (err)
		errorfc(fc, "cannot reserve %lu chunks: %s", options->chunks,
			err == -EBUSY ? "more are granted" : "the host lacks the memory");
	return err;
}

static int super_fill(struct super_block *sb, struct fs_context *fc)
{
	sb->s_fs_info = memlegofs_reserve_create();
	if (!sb->s_fs_info)
		return -ENOMEM;
	sb->s_magic = MEMLEGOFS_MAGIC;
	sb->s_op = &super_ops;
	sb->s_xattr = xattr_handlers;
	sb->s_maxbytes = MAX_LFS_FILESIZE;
	sb->s_blocksize = PAGE_SIZE;
	sb->s_blocksize_bits = PAGE_SHIFT;
	sb->s_time_gran = 1;
	sb->s_root = d_make_root(memlegofs_new_inode(sb, NULL, NULL, S_IFDIR | ROOT_MODE));
	return sb->s_root ? resize(sb, fc) : -ENOMEM;
}

static void super_kill(struct super_block *sb)
{
	struct memlegofs_reserve *reserve = sb->s_fs_info;

	memlegofs_kill_super(sb);
	if (reserve)
		memlegofs_reserve_destroy(reserve);
}

static const struct fs_parameter_spec parameters[] = {
	fsparam_string("size", 0),
	{ }
};

static int context_parse(struct fs_context *fc, struct fs_parameter *parameter)
{
	struct options *options = fc->fs_private;
	struct fs_parse_result result;
	unsigned long long bytes;
	char *rest;
	int err;

	err = fs_parse(fc, parameters, parameter, &result);
	if (err < 0)
		return err;
	bytes = memparse(parameter->string, &rest);
	if (*rest || rest == parameter->string || !IS_ALIGNED(bytes, CHUNK_BYTES))
		return invalfc(fc, "size=%s is not a multiple of 2m", parameter->string);
	options->has_size = true;
	options->chunks = bytes >> CHUNK_SHIFT;
	return 0;
}

static int context_get_tree(struct fs_context *fc)
{
	const struct options *options = fc->fs_private;

	if (!options->has_size)
		return invalfc(fc, "say how much to reserve, as in size=512m");
	return get_tree_nodev(fc, super_fill);
}

static int context_reconfigure(struct fs_context *fc)
{
	return resize(fc->root->d_sb, fc);
}

static void context_free(struct fs_context *fc)
{
	kfree(fc->fs_private);
}

static const struct fs_context_operations context_ops = {
	.parse_param = context_parse,
	.get_tree = context_get_tree,
	.reconfigure = context_reconfigure,
	.free = context_free,
};

static int context_init(struct fs_context *fc)
{
	fc->ops = &context_ops;
	fc->fs_private = kzalloc(sizeof(struct options), GFP_KERNEL);
	return fc->fs_private ? 0 : -ENOMEM;
}

static struct file_system_type memlegofs_type = {
	.owner = THIS_MODULE,
	.name = "memlegofs",
	.init_fs_context = context_init,
	.parameters = parameters,
	.kill_sb = super_kill,
};

static int __init memlegofs_init(void)
{
	return register_filesystem(&memlegofs_type);
}
module_init(memlegofs_init);

static void __exit memlegofs_exit(void)
{
	unregister_filesystem(&memlegofs_type);
}
module_exit(memlegofs_exit);

MODULE_ALIAS_FS("memlegofs");
MODULE_DESCRIPTION("MemLego's pool: guests' windows, on memory that is reserved");
MODULE_LICENSE("GPL");
/* The agent puts no new window on a release without this, which loses ungranted writes. */
MODULE_VERSION("2");
