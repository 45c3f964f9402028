/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef MEMLEGO_IVSHMEM_H
#define MEMLEGO_IVSHMEM_H

#include <linux/pci.h>

#define IVSHMEM_REGISTER_BAR	0
#define IVSHMEM_MSIX_BAR	1
#define IVSHMEM_MEMORY_BAR	2

extern const struct pci_device_id memlego_ivshmem_ids[];

/* Only while the device is disabled. */
int memlego_ivshmem_move_high(struct pci_dev *pdev);
/* Enable the device and map its memory, until the driver is unbound. */
void *memlego_ivshmem_map(struct pci_dev *pdev);
/* Whether its slot still has an ivshmem device of that size. Nothing may be using it. */
bool memlego_ivshmem_is_unchanged(struct pci_dev *pdev);
/* Remove the device, and add whatever its slot has now. Not from a driver's callback. */
void memlego_ivshmem_rescan(struct pci_dev *pdev);

#endif
