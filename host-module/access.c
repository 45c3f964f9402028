// SPDX-License-Identifier: GPL-2.0-only
/*
 * Mapping, reading and writing a window. A fault never fails for want of a grant, as QEMU
 * reads all of a window to save it, and writes what it loads before the agent can know of it.
 */

#include <linux/module.h>
#include <linux/pagemap.h>
#include <linux/uio.h>

#include "memlegofs.h"

/* All that the VMA has of the chunk, to spare the next 511 faults. */
static int map_chunk(struct vm_fault *vmf, struct memlegofs_chunk *chunk)
{
	struct vm_area_struct *vma = vmf->vma;
	pgoff_t first = max(round_down(vmf->pgoff, CHUNK_PAGES), vma->vm_pgoff);
	pgoff_t end = min(round_up(vmf->pgoff + 1, CHUNK_PAGES), vma->vm_pgoff + vma_pages(vma));
	unsigned long count = end - first;

	if (!vm_insert_pages(vma, vma->vm_start + ((first - vma->vm_pgoff) << PAGE_SHIFT),
			     &chunk->pages[first % CHUNK_PAGES], &count))
		return 0;
	/* It stops at a page that is mapped already. */
	return vm_insert_page(vma, vmf->address, chunk->pages[vmf->pgoff % CHUNK_PAGES]);
}

/* The entries are made under the lock, so that a revoke finds every one. */
static vm_fault_t window_fault(struct vm_fault *vmf)
{
	struct inode *inode = file_inode(vmf->vma->vm_file);
	struct memlegofs_window *window = inode->i_private;
	struct memlegofs_chunk *chunk;
	int err;

	WRITE_ONCE(window->node, numa_mem_id());
	filemap_invalidate_lock_shared(inode->i_mapping);
	chunk = xa_load(&window->chunks, vmf->pgoff >> CHUNK_ORDER);
	if (vmf->pgoff >= i_size_read(inode) >> PAGE_SHIFT) {
		err = -EFAULT;
	} else if (chunk) {
		err = map_chunk(vmf, chunk);
	} else {
		err = vm_insert_page(vmf->vma, vmf->address, window->zeros);
		atomic_long_add(!err, &window->stray_pages);
	}
	filemap_invalidate_unlock_shared(inode->i_mapping);
	return err && err != -EBUSY ? vmf_error(err) : VM_FAULT_NOPAGE;
}

/* Having this makes every entry read-only at first, so nothing can write the page of zeros. */
static vm_fault_t window_page_mkwrite(struct vm_fault *vmf)
{
	struct inode *inode = file_inode(vmf->vma->vm_file);
	struct memlegofs_window *window = inode->i_private;
	int err;

	if (vmf->page != window->zeros) {
		/* If it has been revoked meanwhile, the caller finds its entry gone. */
		lock_page(vmf->page);
		return VM_FAULT_LOCKED;
	}
	err = memlegofs_window_overdraw(inode, vmf->pgoff >> CHUNK_ORDER);
	return err ? vmf_error(err) : VM_FAULT_NOPAGE;
}

static const struct vm_operations_struct window_vm_ops = {
	.fault = window_fault,
	.page_mkwrite = window_page_mkwrite,
};

static int window_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct memlegofs_window *window = file_inode(file)->i_private;

	/* Private copies would be memory that nobody has granted. */
	if (!(vma->vm_flags & VM_MAYSHARE))
		return -EINVAL;
	WRITE_ONCE(file->private_data, file);
	WRITE_ONCE(window->node, numa_mem_id());
	vm_flags_set(vma, VM_MIXEDMAP | VM_DONTEXPAND | VM_DONTDUMP);
	vma->vm_ops = &window_vm_ops;
	return 0;
}

bool memlegofs_was_mapped(const struct file *file)
{
	return READ_ONCE(file->private_data);
}

/* With a reference, as the copy may fault on this very file. */
static struct page *get_granted(struct inode *inode, pgoff_t index)
{
	struct memlegofs_window *window = inode->i_private;
	struct memlegofs_chunk *chunk;
	struct page *page = NULL;

	filemap_invalidate_lock_shared(inode->i_mapping);
	chunk = xa_load(&window->chunks, index >> CHUNK_ORDER);
	if (chunk) {
		page = chunk->pages[index % CHUNK_PAGES];
		get_page(page);
	}
	filemap_invalidate_unlock_shared(inode->i_mapping);
	return page;
}

static ssize_t window_copy(struct kiocb *iocb, struct iov_iter *iter)
{
	struct inode *inode = file_inode(iocb->ki_filp);
	bool is_write = iov_iter_rw(iter) == WRITE;
	ssize_t done = 0, err = is_write ? -ENOSPC : 0;

	if (!iov_iter_count(iter))
		return 0;
	while (iov_iter_count(iter) && iocb->ki_pos < i_size_read(inode)) {
		struct page *page = get_granted(inode, iocb->ki_pos >> PAGE_SHIFT);
		size_t offset = offset_in_page(iocb->ki_pos), bytes = PAGE_SIZE - offset;

		if (page) {
			bytes = is_write ? copy_page_from_iter(page, offset, bytes, iter) :
					   copy_page_to_iter(page, offset, bytes, iter);
			put_page(page);
		} else if (is_write) {
			break;
		} else {
			bytes = iov_iter_zero(bytes, iter);
		}
		if (!bytes)
			return done ?: -EFAULT;
		iocb->ki_pos += bytes;
		done += bytes;
		cond_resched();
	}
	return done ?: err;
}

static loff_t window_llseek(struct file *file, loff_t offset, int whence)
{
	struct inode *inode = file_inode(file);
	struct memlegofs_window *window = inode->i_private;
	unsigned long index = offset >> CHUNK_SHIFT;
	bool found;

	if (whence != SEEK_DATA && whence != SEEK_HOLE)
		return generic_file_llseek(file, offset, whence);

	inode_lock_shared(inode);
	found = offset >= 0 && offset < inode->i_size;
	if (found && whence == SEEK_DATA)
		found = xa_find(&window->chunks, &index, ULONG_MAX, XA_PRESENT);
	while (found && whence == SEEK_HOLE && xa_load(&window->chunks, index))
		index++;
	inode_unlock_shared(inode);
	if (!found)
		return -ENXIO;
	return vfs_setpos(file, max(offset, (loff_t)index << CHUNK_SHIFT), MAX_LFS_FILESIZE);
}

const struct file_operations memlegofs_window_fops = {
	.owner = THIS_MODULE,
	.llseek = window_llseek,
	.read_iter = window_copy,
	.write_iter = window_copy,
	.mmap = window_mmap,
	.fsync = noop_fsync,
	.fallocate = memlegofs_window_fallocate,
};
