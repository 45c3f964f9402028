// SPDX-License-Identifier: GPL-2.0-only
/*
 * A trust group's region: an ivshmem-doorbell device, which the host plugs in
 * once this module is loaded, and takes out before it saves or moves the guest.
 */

#include <linux/interrupt.h>
#include <linux/io.h>
#include <linux/sizes.h>

#include "claims.h"
#include "ivshmem.h"
#include "links.h"
#include "pipes.h"
#include "region.h"
#include "segment.h"

#define IVSHMEM_POSITION	8
#define IVSHMEM_DOORBELL	12

#define BUSY_UPKEEP	(HZ / 4)
#define IDLE_UPKEEP	HZ

static atomic_t has_region;

void memlego_region_ring(const struct memlego_region *region, unsigned int slot,
			 enum memlego_vector vector)
{
	writel((MEMLEGO_FIRST_PEER + slot) << 16 | vector, region->registers + IVSHMEM_DOORBELL);
}

static void region_upkeep(struct work_struct *work)
{
	struct memlego_region *region = container_of(work, struct memlego_region, upkeep.work);

	if (!memlego_desk_is_legible(region->own)) {
		pr_warn_ratelimited(KBUILD_MODNAME ": a member has written over the region\n");
		memlego_segments_publish();
		memlego_claims_publish(region);
	}
	queue_delayed_work(system_freezable_wq, &region->upkeep,
			   memlego_pipes_upkeep(region->pipes) ? BUSY_UPKEEP : IDLE_UPKEEP);
}

/* Leaves the device as it was, as it may be another driver's. */
static int region_find_slot(struct pci_dev *pdev)
{
	void __iomem *registers;
	u32 slot;
	u16 command;

	if (!pci_resource_len(pdev, IVSHMEM_MSIX_BAR))
		return -ENODEV;
	registers = pci_iomap(pdev, IVSHMEM_REGISTER_BAR, 0);
	if (!registers)
		return -ENODEV;
	pci_read_config_word(pdev, PCI_COMMAND, &command);
	pci_write_config_word(pdev, PCI_COMMAND, command | PCI_COMMAND_MEMORY);
	slot = readl(registers + IVSHMEM_POSITION) - MEMLEGO_FIRST_PEER;
	pci_write_config_word(pdev, PCI_COMMAND, command);
	pci_iounmap(pdev, registers);
	return slot < MEMLEGO_SLOTS ? slot : -ENODEV;
}

static int region_map(struct memlego_region *region, struct pci_dev *pdev)
{
	resource_size_t chunks;
	int err;

	/* The bridge had no room for it. */
	if (!pci_resource_len(pdev, IVSHMEM_MEMORY_BAR))
		return -ENOSPC;
	err = memlego_ivshmem_move_high(pdev);
	if (err)
		return err;
	chunks = pci_resource_len(pdev, IVSHMEM_MEMORY_BAR) >> MEMLEGO_REGION_SHIFT;
	if (chunks < 64 || chunks > MEMLEGO_REGION_CHUNKS)
		return -ERANGE;
	region->desks = memlego_ivshmem_map(pdev);
	if (IS_ERR(region->desks))
		return PTR_ERR(region->desks);
	region->registers = pcim_iomap(pdev, IVSHMEM_REGISTER_BAR, 0);
	if (!region->registers)
		return -ENOMEM;
	region->own = &region->desks[region->slot];
	region->start = pci_resource_start(pdev, IVSHMEM_MEMORY_BAR);
	region->chunks = chunks;

	pci_set_master(pdev);
	err = pci_alloc_irq_vectors(pdev, MEMLEGO_VECTORS, MEMLEGO_VECTORS, PCI_IRQ_MSIX);
	return min(err, 0);
}

/* An earlier kernel may have left something. The order is that of the host's wipe. */
static void region_wipe_desk(struct memlego_region *region)
{
	size_t last_page = offsetof(struct memlego_desk, magic);

	memset(region->own, 0, last_page);
	virt_mb();
	memset((void *)region->own + last_page, 0, sizeof(*region->own) - last_page);
}

static int region_start(struct memlego_region *region, struct pci_dev *pdev)
{
	int err;

	region_wipe_desk(region);
	memlego_claims_init(region);
	region->pipes = memlego_pipes_create(region);
	if (!region->pipes)
		return -ENOMEM;
	err = pci_request_irq(pdev, MEMLEGO_VECTOR_PIPES, memlego_pipes_interrupt, NULL,
			      region->pipes, "memlego-pipes");
	if (err)
		goto destroy;
	err = pci_request_irq(pdev, MEMLEGO_VECTOR_SEGMENTS, memlego_segments_interrupt, NULL,
			      region, "memlego-segments");
	if (err)
		goto free_pipes_irq;
	err = memlego_links_start(region->pipes);
	if (err)
		goto free_segments_irq;

	memlego_segments_start(region);
	INIT_DELAYED_WORK(&region->upkeep, region_upkeep);
	queue_delayed_work(system_freezable_wq, &region->upkeep, BUSY_UPKEEP);
	return 0;

free_segments_irq:
	pci_free_irq(pdev, MEMLEGO_VECTOR_SEGMENTS, region);
free_pipes_irq:
	pci_free_irq(pdev, MEMLEGO_VECTOR_PIPES, region->pipes);
destroy:
	memlego_pipes_destroy(region->pipes);
	return err;
}

static int region_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct memlego_region *region;
	int slot, err;

	BUILD_BUG_ON(sizeof(struct memlego_desk) != SZ_16K);

	slot = region_find_slot(pdev);
	if (slot < 0)
		return slot;
	region = devm_kzalloc(&pdev->dev, sizeof(*region), GFP_KERNEL);
	if (!region)
		return -ENOMEM;
	if (atomic_xchg(&has_region, 1))
		return -EBUSY;

	region->slot = slot;
	pci_set_drvdata(pdev, region);
	err = region_map(region, pdev) ?: region_start(region, pdev);
	if (err)
		atomic_set(&has_region, 0);
	return err;
}

static void region_remove(struct pci_dev *pdev)
{
	struct memlego_region *region = pci_get_drvdata(pdev);

	cancel_delayed_work_sync(&region->upkeep);
	memlego_pipes_drain(region->pipes);
	memlego_links_stop();
	memlego_segments_stop();
	pci_free_irq(pdev, MEMLEGO_VECTOR_SEGMENTS, region);
	pci_free_irq(pdev, MEMLEGO_VECTOR_PIPES, region->pipes);
	memlego_pipes_destroy(region->pipes);
	region_wipe_desk(region);
	atomic_set(&has_region, 0);
}

static struct pci_driver region_driver = {
	.name = KBUILD_MODNAME "-region",
	.id_table = memlego_ivshmem_ids,
	.probe = region_probe,
	.remove = region_remove,
};

int memlego_region_register(void)
{
	return pci_register_driver(&region_driver);
}

void memlego_region_unregister(void)
{
	pci_unregister_driver(&region_driver);
}
