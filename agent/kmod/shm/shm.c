// SPDX-License-Identifier: GPL-2.0-only
/*
 * /dev/memlego-shm: named segments of the region, for programs to map.
 *
 * A program cannot keep the host from taking the region away, and must not die
 * of it. Its segments then become private copies, at the same addresses, and
 * each one's status page says so, which libmemlego can read with no system call.
 */

#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/suspend.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "compat/kernel.h"
#include "core/core.h"
#include "directory.h"
#include "shm.h"

#define CONFLICT_MS	3000
/* Beyond the largest segment. */
#define STATUS_PAGE	(1 << (32 - PAGE_SHIFT))

struct segment {
	struct memlego_local_entry local;
	bool disconnected;
	u32 *status;		/* a page, for programs to see the same */
	void *copy;		/* in a hibernation; and once cut off, if there was memory for it */
};

struct owner {
	struct list_head list;
	struct file *file;
	struct segment *segment;
};

/* Faults take it under mmap_lock, so user memory is never touched while it is held. */
static DECLARE_RWSEM(segments_lock);
static struct memlego_region *region;
static struct segment *segments[MEMLEGO_SEGMENTS];
static LIST_HEAD(owners);
static bool is_hibernating;

static DECLARE_WAIT_QUEUE_HEAD(wake_queue);
static atomic_t wakes;

static void wake_here(void)
{
	atomic_inc(&wakes);
	wake_up_all(&wake_queue);
}

static irqreturn_t shm_interrupt(int irq, void *unused)
{
	wake_here();
	return IRQ_HANDLED;
}

static void wake_holders(unsigned long holders)
{
	unsigned int slot;

	for_each_set_bit(slot, &holders, MEMLEGO_SLOTS)
		memlego_region_ring(region, slot, MEMLEGO_VECTOR_SEGMENTS);
	wake_here();
}

static unsigned int held_chunks(bool only_made_here)
{
	unsigned int i, chunks = 0;

	for (i = 0; i < MEMLEGO_SEGMENTS; i++)
		if (segments[i] && (segments[i]->local.made_here || !only_made_here))
			chunks += memlego_entry_chunks(&segments[i]->local.dirent);
	return chunks;
}

static void set_segment(unsigned int index, struct segment *segment)
{
	segments[index] = segment;
	WRITE_ONCE(region->segment_chunks, held_chunks(false));
}

static size_t segment_bytes(const struct segment *segment)
{
	return PAGE_ALIGN((size_t)segment->local.dirent.size);
}

static bool segment_reserve_copy(struct segment *segment)
{
	if (!segment->copy)
		segment->copy = vzalloc(segment_bytes(segment));
	return segment->copy;
}

static void segment_fill_copy(struct segment *segment)
{
	if (segment->copy)
		memcpy(segment->copy, memlego_region_chunk(region, segment->local.dirent.first),
		       segment_bytes(segment));
}

static void segment_free(struct segment *segment)
{
	vfree(segment->copy);
	free_page((unsigned long)segment->status);
	kfree(segment);
}

static struct segment *segment_get(const struct memlego_shm_open *request)
{
	struct segment *segment;
	int i, err, index = -1;

	if (!region)
		return ERR_PTR(-ENOTCONN);
	for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
		struct memlego_dirent *dirent;

		if (!segments[i]) {
			index = i;
			continue;
		}
		dirent = &segments[i]->local.dirent;
		if (strcmp(dirent->name, request->name))
			continue;
		if (request->size && request->size != dirent->size)
			return ERR_PTR(-EEXIST);
		if (dirent->owners == U16_MAX)
			return ERR_PTR(-EMFILE);
		dirent->owners++;
		memlego_directory_publish(region, &segments[i]->local);
		return segments[i];
	}
	if (index < 0)
		return ERR_PTR(-EMFILE);

	segment = kzalloc(sizeof(*segment), GFP_KERNEL_ACCOUNT);
	if (!segment)
		return ERR_PTR(-ENOMEM);
	segment->local.index = index;
	segment->local.dirent.size = request->size;
	segment->local.dirent.owners = 1;
	strscpy(segment->local.dirent.name, request->name, MEMLEGO_NAME_BYTES);
	err = -ENOMEM;
	segment->status = (u32 *)get_zeroed_page(GFP_KERNEL_ACCOUNT);
	if (!segment->status)
		goto free;
	err = memlego_directory_acquire(region, &segment->local,
					region->chunks / 4 - held_chunks(true));
	if (err)
		goto free;
	if (!is_hibernating || segment_reserve_copy(segment)) {
		set_segment(index, segment);
		return segment;
	}

	err = -ENOMEM;
	memlego_directory_release(region, &segment->local);
free:
	segment_free(segment);
	return ERR_PTR(err);
}

static void segment_put(struct segment *segment)
{
	struct memlego_local_entry *local = &segment->local;
	bool last = !--local->dirent.owners;

	if (!segment->disconnected) {
		unsigned long holders = memlego_chunks_holders(region, local->dirent.first);

		if (last) {
			memlego_directory_release(region, local);
			set_segment(local->index, NULL);
		} else {
			memlego_directory_publish(region, local);
		}
		wake_holders(holders);
	}
	if (last)
		segment_free(segment);
}

static int shm_own(struct owner *owner, struct memlego_shm_open *request)
{
	struct segment *segment;

	if (down_write_killable(&segments_lock))
		return -EINTR;
	segment = owner->segment ? ERR_PTR(-EBUSY) : segment_get(request);
	if (!IS_ERR(segment)) {
		request->size = segment->local.dirent.size;
		list_add(&owner->list, &owners);
		/* For shm_mmap(), which takes no lock. */
		smp_store_release(&owner->segment, segment);
	}
	up_write(&segments_lock);
	return PTR_ERR_OR_ZERO(segment);
}

static int shm_open_segment(struct owner *owner, void __user *user)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(CONFLICT_MS);
	struct memlego_shm_open request;
	int err;

	if (copy_from_user(&request, user, sizeof(request)))
		return -EFAULT;
	if (request.reserved || !request.name[0] || !memchr(request.name, 0, sizeof(request.name)))
		return -EINVAL;
	if (request.size > U32_MAX)
		return -EDQUOT;
	while ((err = shm_own(owner, &request)) == -EAGAIN && time_before(jiffies, deadline)) {
		unsigned int pause_us = 100 + get_random_u32() % 2000;

		usleep_range(pause_us, pause_us + 100);
	}
	if (err)
		return err;
	return copy_to_user(user, &request, sizeof(request)) ? -EFAULT : 0;
}

/* Returns an errno, or else with the lock held for reading. */
static int shm_lock_shared(const struct owner *owner)
{
	int err;

	if (down_read_killable(&segments_lock))
		return -EINTR;
	err = !owner->segment ? -ENXIO : owner->segment->disconnected ? -ENOTCONN : 0;
	if (err)
		up_read(&segments_lock);
	return err;
}

/* Ends at any wake, so the caller looks again. */
static int shm_wait(const struct owner *owner, const void __user *user)
{
	const struct memlego_dirent *dirent;
	int err, seen = atomic_read(&wakes);
	struct memlego_shm_wait request;
	bool unchanged = false;
	long left;

	if (copy_from_user(&request, user, sizeof(request)))
		return -EFAULT;
	err = shm_lock_shared(owner);
	if (err)
		return err;
	dirent = &owner->segment->local.dirent;
	if (request.reserved || request.offset % sizeof(u32) || request.offset >= dirent->size)
		err = -EINVAL;
	else
		unchanged = READ_ONCE(*(u32 *)(memlego_region_chunk(region, dirent->first) +
					       request.offset)) == request.value;
	up_read(&segments_lock);
	if (!unchanged)
		return err;

	left = wait_event_interruptible_timeout(wake_queue, atomic_read(&wakes) != seen,
						msecs_to_jiffies(request.timeout_ms));
	return left < 0 ? -EINTR : left ? 0 : -ETIMEDOUT;
}

static long shm_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct owner *owner = file->private_data;
	const struct memlego_local_entry *local;
	int result;

	if (cmd == MEMLEGO_SHM_OPEN)
		return shm_open_segment(owner, (void __user *)arg);
	if (cmd == MEMLEGO_SHM_WAIT)
		return shm_wait(owner, (void __user *)arg);
	if (cmd == MEMLEGO_SHM_STATUS_PAGE)
		return STATUS_PAGE;
	if (cmd != MEMLEGO_SHM_OWNERS && cmd != MEMLEGO_SHM_WAKE)
		return -ENOTTY;

	result = shm_lock_shared(owner);
	if (result)
		return result;
	local = &owner->segment->local;
	if (cmd == MEMLEGO_SHM_OWNERS)
		result = local->dirent.owners + memlego_directory_owners(region, local);
	else
		wake_holders(memlego_chunks_holders(region, local->dirent.first));
	up_read(&segments_lock);
	return result;
}

static vm_fault_t shm_fault(struct vm_fault *vmf)
{
	const struct segment *segment = vmf->vma->vm_private_data;
	const struct memlego_dirent *dirent = &segment->local.dirent;
	vm_fault_t result = VM_FAULT_SIGBUS;
	size_t offset = vmf->pgoff << PAGE_SHIFT;

	if (vmf->pgoff >= PFN_UP((size_t)dirent->size))
		return result;
	down_read(&segments_lock);
	if (!segment->disconnected) {
		offset += (size_t)dirent->first << MEMLEGO_REGION_SHIFT;
		result = vmf_insert_pfn(vmf->vma, vmf->address, PHYS_PFN(region->start + offset));
	} else if (segment->copy) {
		result = vmf_insert_pfn(vmf->vma, vmf->address,
					vmalloc_to_pfn(segment->copy + offset));
	}
	up_read(&segments_lock);
	return result;
}

static vm_fault_t status_fault(struct vm_fault *vmf)
{
	const struct segment *segment = vmf->vma->vm_private_data;

	return vmf_insert_pfn(vmf->vma, vmf->address, PHYS_PFN(virt_to_phys(segment->status)));
}

static const struct vm_operations_struct shm_vm_ops = { .fault = shm_fault };
static const struct vm_operations_struct status_vm_ops = { .fault = status_fault };

static int shm_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct owner *owner = file->private_data;

	/* Pairs with shm_own(). */
	vma->vm_private_data = smp_load_acquire(&owner->segment);
	if (!vma->vm_private_data)
		return -ENXIO;
	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;
	if (vma->vm_pgoff == STATUS_PAGE) {
		if (vma_pages(vma) != 1 || (vma->vm_flags & VM_WRITE))
			return -EINVAL;
		vm_flags_clear(vma, VM_MAYWRITE);
		vma->vm_ops = &status_vm_ops;
	} else {
		vma->vm_ops = &shm_vm_ops;
	}
	vm_flags_set(vma, VM_PFNMAP | VM_IO | VM_DONTEXPAND | VM_DONTDUMP);
	return 0;
}

static int shm_open(struct inode *inode, struct file *file)
{
	struct owner *owner = kzalloc(sizeof(*owner), GFP_KERNEL_ACCOUNT);

	if (!owner)
		return -ENOMEM;
	owner->file = file;
	file->private_data = owner;
	return nonseekable_open(inode, file);
}

/* A mapping keeps its file open, so none is left. */
static int shm_release(struct inode *inode, struct file *file)
{
	struct owner *owner = file->private_data;

	if (owner->segment) {
		down_write(&segments_lock);
		list_del(&owner->list);
		segment_put(owner->segment);
		up_write(&segments_lock);
	}
	kfree(owner);
	return 0;
}

static const struct file_operations shm_fops = {
	.owner = THIS_MODULE,
	.open = shm_open,
	.release = shm_release,
	.mmap = shm_mmap,
	.unlocked_ioctl = shm_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice shm_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = MEMLEGO_SHM_NAME,
	.fops = &shm_fops,
	.mode = 0660,
};

static int shm_start(struct memlego_region *new)
{
	down_write(&segments_lock);
	region = new;
	up_write(&segments_lock);
	return 0;
}

static void segment_disconnect(struct segment *segment)
{
	unsigned long holders = 0;

	segment->disconnected = true;
	/* A program that touches the copy has waited for our lock, and so sees this. */
	WRITE_ONCE(*segment->status, 1);
	if (!region->is_lost) {
		holders = memlego_chunks_holders(region, segment->local.dirent.first);
		segment_reserve_copy(segment);
		segment_fill_copy(segment);
		memlego_directory_release(region, &segment->local);
	}
	wake_holders(holders);
}

/* On return no program touches the region any more. */
static void shm_stop(void)
{
	struct owner *owner;
	unsigned int i;

	down_write(&segments_lock);
	list_for_each_entry(owner, &owners, list)
		unmap_mapping_range(owner->file->f_mapping, 0, 0, true);
	for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
		if (segments[i])
			segment_disconnect(segments[i]);
		segments[i] = NULL;
	}
	region = NULL;
	up_write(&segments_lock);
}

/* For a hibernation: memory for each segment's copy, filled once programs are frozen. */
static int reserve_copies(void)
{
	unsigned int i;
	int err = 0;

	down_write(&segments_lock);
	is_hibernating = true;
	for (i = 0; i < MEMLEGO_SEGMENTS && !err; i++)
		if (segments[i] && !segment_reserve_copy(segments[i]))
			err = -ENOMEM;
	up_write(&segments_lock);
	return err;
}

static void fill_copies(void)
{
	unsigned int i;

	down_write(&segments_lock);
	for (i = 0; i < MEMLEGO_SEGMENTS; i++)
		if (segments[i])
			segment_fill_copy(segments[i]);
	up_write(&segments_lock);
}

/* Those that have been cut off are no longer listed, and keep theirs. */
static void release_copies(void)
{
	unsigned int i;

	down_write(&segments_lock);
	is_hibernating = false;
	for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
		if (segments[i]) {
			vfree(segments[i]->copy);
			segments[i]->copy = NULL;
		}
	}
	up_write(&segments_lock);
}

static void publish_directory(void)
{
	unsigned int i;

	down_write(&segments_lock);
	for (i = 0; i < MEMLEGO_SEGMENTS; i++) {
		if (segments[i])
			memlego_directory_publish(region, &segments[i]->local);
		else
			WRITE_ONCE(region->own->directory[i].id, 0);
	}
	up_write(&segments_lock);
}

static const struct memlego_region_user shm_user = {
	.irq_name = "memlego-segments",
	.interrupt = shm_interrupt,
	.start = shm_start,
	.stop = shm_stop,
	.repair = publish_directory,
	.freeze = fill_copies,
	.lose = shm_stop,
};

static int shm_pm_event(struct notifier_block *block, unsigned long event, void *unused)
{
	int err = event == PM_HIBERNATION_PREPARE ? reserve_copies() : 0;

	if (err)
		pr_err(KBUILD_MODNAME ": cannot hibernate: there is no memory for copies of the shared segments\n");
	/* The notifier that refuses is not called again. */
	if (err || event == PM_POST_HIBERNATION)
		release_copies();
	return notifier_from_errno(err);
}

static struct notifier_block shm_pm_notifier = {
	.notifier_call = shm_pm_event,
	.priority = MEMLEGO_PM_ALLOCATE,
};

int memlego_shm_init(void)
{
	int err = memlego_register_pm_notifier(&shm_pm_notifier);

	if (err)
		return err;
	memlego_region_set_user(MEMLEGO_VECTOR_SEGMENTS, &shm_user);
	err = misc_register(&shm_device);
	if (err)
		unregister_pm_notifier(&shm_pm_notifier);
	return err;
}

void memlego_shm_exit(void)
{
	misc_deregister(&shm_device);
	unregister_pm_notifier(&shm_pm_notifier);
}
