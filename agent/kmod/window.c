// SPDX-License-Identifier: GPL-2.0-only
/*
 * The window: an ivshmem-plain device whose BAR is a sparse file on the host.
 * Only granted chunks have memory behind them. Touching any other, even to
 * read it, may stop the guest.
 */

#include <linux/io.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/sizes.h>

#include "control.h"
#include "window.h"

#define IVSHMEM_DEVICE_ID	0x1110
#define IVSHMEM_MSIX_BAR	1
#define IVSHMEM_MEMORY_BAR	2

static unsigned int window_mb;
module_param(window_mb, uint, 0444);
MODULE_PARM_DESC(window_mb, "size of the ivshmem device to take (default: any)");

/*
 * Firmware marks the PCI hole below 4 GiB uncachable, and PAT then demotes a
 * write-back mapping of it. Intel's EPT overrides the guest's choice; AMD's
 * NPT obeys it, and every copy would crawl. The PCI core assigns a 64-bit BAR
 * above 4 GiB where the bridge has room, so ask it to place the BAR again.
 */
static int window_move_high(struct pci_dev *pdev)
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
		pci_notice(pdev, "the window stays below 4 GiB: slow on AMD hosts\n");
	return 0;
}

static int window_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	resource_size_t bytes = pci_resource_len(pdev, IVSHMEM_MEMORY_BAR);
	void *base;
	int err;

	/* Doorbell devices, and plain ones of another size, are not ours. */
	if (pci_resource_len(pdev, IVSHMEM_MSIX_BAR) || !bytes ||
	    (window_mb && bytes != (resource_size_t)window_mb * SZ_1M))
		return -ENODEV;

	err = window_move_high(pdev);
	if (err)
		return err;
	err = pci_enable_device_mem(pdev);
	if (err)
		return err;
	err = pci_request_region(pdev, IVSHMEM_MEMORY_BAR, KBUILD_MODNAME);
	if (err)
		goto disable;
	base = memremap(pci_resource_start(pdev, IVSHMEM_MEMORY_BAR), bytes,
			MEMREMAP_WB);
	if (!base) {
		err = -ENOMEM;
		goto release;
	}
	err = memlego_control_add_window(base, bytes);
	if (err)
		goto unmap;
	pci_set_drvdata(pdev, base);
	return 0;

unmap:
	memunmap(base);
release:
	pci_release_region(pdev, IVSHMEM_MEMORY_BAR);
disable:
	pci_disable_device(pdev);
	return err;
}

static void window_remove(struct pci_dev *pdev)
{
	memlego_control_remove_window();
	memunmap(pci_get_drvdata(pdev));
	pci_release_region(pdev, IVSHMEM_MEMORY_BAR);
	pci_disable_device(pdev);
}

/* No MODULE_DEVICE_TABLE: an ivshmem device alone does not mean MemLego. */
static const struct pci_device_id window_ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_REDHAT_QUMRANET, IVSHMEM_DEVICE_ID) },
	{ }
};

static struct pci_driver window_driver = {
	.name = KBUILD_MODNAME,
	.id_table = window_ids,
	.probe = window_probe,
	.remove = window_remove,
};

int memlego_window_register(void)
{
	return pci_register_driver(&window_driver);
}

void memlego_window_unregister(void)
{
	pci_unregister_driver(&window_driver);
}
