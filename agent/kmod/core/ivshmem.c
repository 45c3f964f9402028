// SPDX-License-Identifier: GPL-2.0-only
/* What the window and a trust group's region have in common as PCI devices. */

#include <linux/io.h>
#include <linux/sizes.h>

#include "core.h"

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

/* The bits of one half of a BAR that can be set. */
static u32 bar_mask(struct pci_dev *pdev, int bar)
{
	int where = PCI_BASE_ADDRESS_0 + bar * sizeof(u32);
	u32 address, mask;

	pci_read_config_dword(pdev, where, &address);
	pci_write_config_dword(pdev, where, U32_MAX);
	pci_read_config_dword(pdev, where, &mask);
	pci_write_config_dword(pdev, where, address);
	return mask;
}

bool memlego_ivshmem_is_unchanged(struct pci_dev *pdev)
{
	u16 command;
	u64 mask;
	u32 id;

	pci_read_config_dword(pdev, PCI_VENDOR_ID, &id);
	if (id != (pdev->device << 16 | pdev->vendor))
		return false;
	pci_read_config_word(pdev, PCI_COMMAND, &command);
	pci_write_config_word(pdev, PCI_COMMAND, command & ~PCI_COMMAND_MEMORY);
	mask = (u64)bar_mask(pdev, IVSHMEM_MEMORY_BAR + 1) << 32;
	mask |= bar_mask(pdev, IVSHMEM_MEMORY_BAR) & PCI_BASE_ADDRESS_MEM_MASK;
	if (-mask != pci_resource_len(pdev, IVSHMEM_MEMORY_BAR))
		return false;
	/* One of another size stays off, as it could cover other devices' addresses. */
	pci_write_config_word(pdev, PCI_COMMAND, command);
	return true;
}

void memlego_ivshmem_rescan(struct pci_dev *pdev)
{
	struct pci_bus *bus = pdev->bus;
	struct pci_dev *listed = NULL;

	pci_lock_rescan_remove();
	/* It may have been ejected already, and its bus with it. */
	for_each_pci_dev(listed)
		if (listed == pdev)
			break;
	if (listed) {
		pci_stop_and_remove_bus_device(pdev);
		if (pci_scan_slot(bus, pdev->devfn)) {
			pci_assign_unassigned_bus_resources(bus);
			pci_bus_add_devices(bus);
		}
		pci_dev_put(listed);
	}
	pci_unlock_rescan_remove();
}
