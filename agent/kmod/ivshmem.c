// SPDX-License-Identifier: GPL-2.0-only
/* What the window and a trust group's region have in common as PCI devices. */

#include <linux/io.h>
#include <linux/sizes.h>

#include "ivshmem.h"

/* No MODULE_DEVICE_TABLE: an ivshmem device alone does not mean MemLego. */
const struct pci_device_id memlego_ivshmem_ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_REDHAT_QUMRANET, 0x1110) },
	{ }
};

/*
 * Firmware marks the PCI hole below 4 GiB uncachable, and PAT then demotes a
 * write-back mapping of it. Intel's EPT overrides the guest's choice; AMD's
 * NPT obeys it, and every copy would crawl. The PCI core assigns a 64-bit BAR
 * above 4 GiB where the bridge has room, so ask it to place the BAR again.
 */
int memlego_ivshmem_move_high(struct pci_dev *pdev)
{
	u16 command;
	int err;

	if (pci_resource_start(pdev, IVSHMEM_MEMORY_BAR) >= SZ_4G)
		return 0;

	pci_read_config_word(pdev, PCI_COMMAND, &command);
	pci_write_config_word(pdev, PCI_COMMAND, command & ~PCI_COMMAND_MEMORY);
	pci_release_resource(pdev, IVSHMEM_MEMORY_BAR);
	err = pci_assign_resource(pdev, IVSHMEM_MEMORY_BAR);
	if (err)
		return err;

	if (pci_resource_start(pdev, IVSHMEM_MEMORY_BAR) < SZ_4G)
		pci_notice(pdev, "its memory stays below 4 GiB: slow on AMD hosts\n");
	return 0;
}

void *memlego_ivshmem_map(struct pci_dev *pdev)
{
	int err;

	err = pcim_enable_device(pdev);
	if (err)
		return ERR_PTR(err);
	if (!devm_request_mem_region(&pdev->dev, pci_resource_start(pdev, IVSHMEM_MEMORY_BAR),
				     pci_resource_len(pdev, IVSHMEM_MEMORY_BAR), KBUILD_MODNAME))
		return ERR_PTR(-EBUSY);
	return devm_memremap(&pdev->dev, pci_resource_start(pdev, IVSHMEM_MEMORY_BAR),
			     pci_resource_len(pdev, IVSHMEM_MEMORY_BAR), MEMREMAP_WB);
}
