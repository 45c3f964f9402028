// SPDX-License-Identifier: GPL-2.0-only
/*
 * The vault: takes bytes out of a process, and keeps them in kernel memory, which is never
 * swapped. It gives them back only to the thread, instruction and stack pointer that hid
 * them, last in first out.
 */

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/ptrace.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/sched/user.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/xarray.h>
#include <memlego/vault.h>

static_assert(MEMLEGO_VAULT_HIDE == _IOW('M', 0x60, struct memlego_vault_hide));

#define MOST_QUOTA_KB (1U << 20)

static unsigned int quota_kb = 1024;
module_param(quota_kb, uint, 0644);
MODULE_PARM_DESC(quota_kb, "Most KiB that one thread may have hidden (default 1024, up to 1 GiB)");

/* What one call has hidden. */
struct hold {
	struct hold *below;
	struct pid *thread;
	struct mm_struct *mm;
	unsigned long ip, sp;
	size_t size;		/* of this allocation */
	size_t total;		/* with all below */
	u32 level, count;
	struct memlego_vault_span spans[];
	/* Their bytes follow. */
};

struct vault {
	/* Each thread's last hold, by its id. While the file is open, only that thread uses it. */
	struct xarray tops;
	/* Charged as for other pinned memory. NULL with CAP_IPC_LOCK. */
	struct user_struct *user;
};

#define for_each_span(span, hold) \
	for (span = (hold)->spans; span < (hold)->spans + (hold)->count; span++)

static u8 *hold_bytes(struct hold *hold)
{
	return (u8 *)(hold->spans + hold->count);
}

static void uncharge(struct vault *vault, size_t size)
{
	if (vault->user)
		atomic_long_sub(PFN_UP(size), &vault->user->locked_vm);
}

static bool charge(struct vault *vault, size_t size)
{
	if (!vault->user ||
	    atomic_long_add_return(PFN_UP(size), &vault->user->locked_vm) <=
	    PFN_DOWN(rlimit(RLIMIT_MEMLOCK)))
		return true;
	uncharge(vault, size);
	return false;
}

/* Returns the one below. */
static struct hold *hold_free(struct vault *vault, struct hold *hold)
{
	struct hold *below = hold->below;

	uncharge(vault, hold->size);
	put_pid(hold->thread);
	mmdrop(hold->mm);
	kvfree_sensitive(hold, hold->size);
	cond_resched();
	return below;
}

static struct hold *pop(struct vault *vault, struct hold *top)
{
	/* The slot exists, so this allocates nothing. */
	xa_store(&vault->tops, current->pid, top->below, GFP_KERNEL);
	return hold_free(vault, top);
}

static struct hold *own_top(struct vault *vault)
{
	struct hold *top = xa_load(&vault->tops, current->pid);

	/* Those of a dead thread that had this id, or of this thread before an exec. */
	while (top && (top->thread != task_pid(current) || top->mm != current->mm))
		top = pop(vault, top);
	return top;
}

static struct hold *hold_new(struct vault *vault, const struct memlego_vault_hide *request,
			     struct hold *below)
{
	size_t quota = (size_t)min(READ_ONCE(quota_kb), MOST_QUOTA_KB) << 10;
	size_t used = below ? below->total : 0, size;
	struct memlego_vault_span *spans;
	struct hold *hold;
	u32 i;

	size = struct_size(hold, spans, request->count);
	if (size_add(used, size) > quota)
		return ERR_PTR(-EDQUOT);
	spans = vmemdup_user(u64_to_user_ptr(request->spans), request->count * sizeof(*spans));
	if (IS_ERR(spans))
		return ERR_CAST(spans);
	for (i = 0; i < request->count; i++)
		size = size_add(size, spans[i].size);

	hold = ERR_PTR(-EDQUOT);
	if (size_add(used, size) > quota || !charge(vault, size))
		goto out;
	hold = kvmalloc(size, GFP_KERNEL_ACCOUNT);
	if (!hold) {
		uncharge(vault, size);
		hold = ERR_PTR(-ENOMEM);
		goto out;
	}
	*hold = (struct hold) {
		.below = below,
		.thread = get_pid(task_pid(current)),
		.mm = current->mm,
		.ip = instruction_pointer(current_pt_regs()),
		.sp = user_stack_pointer(current_pt_regs()),
		.size = size,
		.total = used + size,
		.level = request->level,
		.count = request->count,
	};
	mmgrab(hold->mm);
	memcpy(hold->spans, spans, request->count * sizeof(*spans));
out:
	kvfree(spans);
	return hold;
}

static int copy_in(struct hold *hold)
{
	struct memlego_vault_span *span;
	u8 *bytes = hold_bytes(hold);

	for_each_span(span, hold) {
		if (copy_from_user(bytes, u64_to_user_ptr(span->address), span->size))
			return -EFAULT;
		bytes += span->size;
	}
	return 0;
}

/* All that can be written is, even if a span fails. */
static int copy_out(struct hold *hold)
{
	struct memlego_vault_span *span;
	u8 *bytes = hold_bytes(hold);
	int err = 0;

	for_each_span(span, hold) {
		if (copy_to_user(u64_to_user_ptr(span->address), bytes, span->size))
			err = -EFAULT;
		bytes += span->size;
	}
	return err;
}

static int blank(struct hold *hold)
{
	struct memlego_vault_span *span;

	for_each_span(span, hold)
		if (clear_user(u64_to_user_ptr(span->address), span->size))
			return -EFAULT;
	return 0;
}

static bool is_blank(struct hold *hold)
{
	struct memlego_vault_span *span;

	for_each_span(span, hold)
		if (check_zeroed_user(u64_to_user_ptr(span->address), span->size) != 1)
			return false;
	return true;
}

/* If it fails, the process is as it was. */
static long hide(struct vault *vault, const void __user *user)
{
	struct memlego_vault_hide request;
	struct hold *hold;
	int err;

	if (copy_from_user(&request, user, sizeof(request)))
		return -EFAULT;
	hold = hold_new(vault, &request, own_top(vault));
	if (IS_ERR(hold))
		return PTR_ERR(hold);
	err = copy_in(hold) ?: xa_err(xa_store(&vault->tops, current->pid, hold,
					       GFP_KERNEL_ACCOUNT));
	if (err) {
		hold_free(vault, hold);
		return err;
	}
	err = blank(hold);
	if (err) {
		copy_out(hold);
		pop(vault, hold);
	}
	return err;
}

static long restore(struct vault *vault)
{
	struct pt_regs *regs = current_pt_regs();
	struct hold *top = own_top(vault);
	long result;

	if (!top)
		return -ENOENT;
	if (top->ip != instruction_pointer(regs) || top->sp != user_stack_pointer(regs))
		return -EPERM;
	result = is_blank(top) ? MEMLEGO_VAULT_RESTORED : MEMLEGO_VAULT_OVERWRITTEN;
	result = copy_out(top) ?: result;
	pop(vault, top);
	return result;
}

/* For calls that will never return. It reveals nothing, so any code of the thread may ask. */
static long drop(struct vault *vault, unsigned long level)
{
	struct hold *top = own_top(vault);
	long dropped;

	for (dropped = 0; top && top->level > level; dropped++)
		top = pop(vault, top);
	return dropped;
}

static long vault_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	switch (cmd) {
	case MEMLEGO_VAULT_HIDE:
		return hide(file->private_data, (void __user *)arg);
	case MEMLEGO_VAULT_RESTORE:
		return restore(file->private_data);
	case MEMLEGO_VAULT_DROP:
		return drop(file->private_data, arg);
	default:
		return -ENOTTY;
	}
}

static int vault_open(struct inode *inode, struct file *file)
{
	struct vault *vault = kzalloc(sizeof(*vault), GFP_KERNEL_ACCOUNT);

	if (!vault)
		return -ENOMEM;
	xa_init_flags(&vault->tops, XA_FLAGS_ACCOUNT);
	/* The file's credentials keep the user alive. */
	if (!ns_capable_noaudit(&init_user_ns, CAP_IPC_LOCK))
		vault->user = file->f_cred->user;
	file->private_data = vault;
	return nonseekable_open(inode, file);
}

static int vault_release(struct inode *inode, struct file *file)
{
	struct vault *vault = file->private_data;
	struct hold *hold;
	unsigned long id;

	xa_for_each(&vault->tops, id, hold)
		while (hold)
			hold = hold_free(vault, hold);
	xa_destroy(&vault->tops);
	kfree(vault);
	return 0;
}

static const struct file_operations vault_fops = {
	.owner = THIS_MODULE,
	.open = vault_open,
	.release = vault_release,
	.unlocked_ioctl = vault_ioctl,
};

static struct miscdevice vault_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = MEMLEGO_VAULT_NAME,
	.fops = &vault_fops,
	.mode = 0666,
};
module_misc_device(vault_device);

MODULE_DESCRIPTION("Keeps a thread's secrets while it runs untrusted code");
MODULE_LICENSE("GPL");
