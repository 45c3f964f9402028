// SPDX-License-Identifier: GPL-2.0-only
/*
 * The window: an ivshmem-plain device whose BAR is a sparse file on the host.
 * Only granted chunks keep what is written to them. The host punches any other
 * out, at any time.
 */

#include <linux/module.h>
#include <linux/sizes.h>

#include "control.h"
#include "ivshmem.h"
#include "window.h"

static int window_mb;
module_param(window_mb, int, 0444);
MODULE_PARM_DESC(window_mb, "size of the ivshmem device to take (default: any; -1: none)");

static int window_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	resource_size_t bytes = pci_resource_len(pdev, IVSHMEM_MEMORY_BAR);
	void *base;
	int err;

	/* Doorbell devices, and plain ones of another size, are no window. */
	if (pci_resource_len(pdev, IVSHMEM_MSIX_BAR) || !bytes || window_mb < 0 ||
	    (window_mb && bytes != (resource_size_t)window_mb * SZ_1M))
		return -ENODEV;

	err = memlego_ivshmem_move_high(pdev);
	if (err)
		return err;
	base = memlego_ivshmem_map(pdev);
	return IS_ERR(base) ? PTR_ERR(base) : memlego_control_add_window(base, bytes);
}

static void window_remove(struct pci_dev *pdev)
{
	memlego_control_remove_window();
}

/* The store is empty after a hibernation, but the domain may have been redefined meanwhile. */
static int window_restore(struct device *dev)
{
	if (!memlego_ivshmem_is_unchanged(to_pci_dev(dev))) {
		dev_warn(dev, "the window has changed during hibernation: reboot to use the pool again\n");
		memlego_control_remove_window();
	}
	return 0;
}

/* The PCI core saves and restores the BAR, wherever it has been moved. */
static const struct dev_pm_ops window_pm_ops = { .restore = window_restore };

static struct pci_driver window_driver = {
	.name = KBUILD_MODNAME,
	.id_table = memlego_ivshmem_ids,
	.probe = window_probe,
	.remove = window_remove,
	.driver.pm = &window_pm_ops,
};

int memlego_window_register(void)
{
	return pci_register_driver(&window_driver);
}

void memlego_window_unregister(void)
{
	pci_unregister_driver(&window_driver);
}
