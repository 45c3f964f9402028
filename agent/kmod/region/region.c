// SPDX-License-Identifier: GPL-2.0-only
/*
 * A trust group's region: an ivshmem-doorbell device, which the host plugs in
 * once this module is loaded, and takes out before it saves or moves the guest.
 * A guest that hibernates loses it without being asked.
 */

#include <linux/io.h>
#include <linux/random.h>
#include <linux/sizes.h>

#include "core/core.h"
#include "region.h"

#define IVSHMEM_POSITION	8
#define IVSHMEM_DOORBELL	12

#define BUSY_PERIOD	(HZ / 4)
#define IDLE_PERIOD	HZ

#define call_users(op) do {						\
	unsigned int vector;						\
									\
	for (vector = 0; vector < MEMLEGO_VECTORS; vector++)		\
		if (users[vector]->op)					\
			users[vector]->op();				\
} while (0)

static const struct memlego_region_user *users[MEMLEGO_VECTORS];
static atomic_t has_region;
static struct pci_dev *lost_device;
static struct pci_driver region_driver;

void memlego_region_set_user(enum memlego_vector vector, const struct memlego_region_user *user)
{
	users[vector] = user;
}

void memlego_region_ring(const struct memlego_region *region, unsigned int slot,
			 enum memlego_vector vector)
{
	writel((MEMLEGO_FIRST_PEER + slot) << 16 | vector, region->registers + IVSHMEM_DOORBELL);
}

static void region_maintain(struct work_struct *work)
{
	struct memlego_region *region = container_of(work, struct memlego_region, maintain.work);
	unsigned int i;
	bool busy = false;

	if (!memlego_member_is_compatible(region->own)) {
		pr_warn_ratelimited(KBUILD_MODNAME ": a member has written over the region\n");
		call_users(repair);
		memlego_chunks_publish(region);
	}
	for (i = 0; i < MEMLEGO_VECTORS; i++)
		busy |= users[i]->maintain && users[i]->maintain();
	queue_delayed_work(system_freezable_wq, &region->maintain, busy ? BUSY_PERIOD : IDLE_PERIOD);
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
	region->headers = memlego_ivshmem_map(pdev);
	if (IS_ERR(region->headers))
		return PTR_ERR(region->headers);
	region->registers = pcim_iomap(pdev, IVSHMEM_REGISTER_BAR, 0);
	if (!region->registers)
		return -ENOMEM;
	region->own = &region->headers[region->slot];
	region->start = pci_resource_start(pdev, IVSHMEM_MEMORY_BAR);
	region->chunks = chunks;

	pci_set_master(pdev);
	err = pci_alloc_irq_vectors(pdev, MEMLEGO_VECTORS, MEMLEGO_VECTORS, PCI_IRQ_MSIX);
	return min(err, 0);
}

/* An earlier kernel may have left something. The order is that of the host's wipe. */
static void region_wipe_header(struct memlego_region *region)
{
	size_t last_page = offsetof(struct memlego_member_header, magic);

	memset(region->own, 0, last_page);
	virt_mb();
	memset((void *)region->own + last_page, 0, sizeof(*region->own) - last_page);
}

static void region_unpause(struct memlego_region *region)
{
	if (!region->is_paused)
		return;
	call_users(resume);
	queue_delayed_work(system_freezable_wq, &region->maintain, BUSY_PERIOD);
	region->is_paused = false;
}

/* All traffic takes the NIC, and only programs touch the region. */
static void region_pause(struct memlego_region *region)
{
	if (region->is_paused)
		return;
	region->is_paused = true;
	cancel_delayed_work_sync(&region->maintain);
	call_users(pause);
}

static int region_start_user(struct memlego_region *region, struct pci_dev *pdev, unsigned int vector)
{
	const struct memlego_region_user *user = users[vector];
	int err = user->start(region);

	if (err)
		return err;
	err = pci_request_irq(pdev, vector, user->interrupt, NULL, region, "%s", user->irq_name);
	if (err)
		user->stop();
	return err;
}

static void region_stop_users(struct memlego_region *region, struct pci_dev *pdev, unsigned int count)
{
	while (count--) {
		pci_free_irq(pdev, count, region);
		users[count]->stop();
	}
}

static int region_start(struct memlego_region *region, struct pci_dev *pdev)
{
	unsigned int vector;
	int err;

	region_wipe_header(region);
	spin_lock_init(&region->alloc_lock);
	memlego_chunks_publish(region);
	for (vector = 0; vector < MEMLEGO_VECTORS; vector++) {
		err = region_start_user(region, pdev, vector);
		if (err) {
			region_stop_users(region, pdev, vector);
			return err;
		}
	}
	INIT_DELAYED_WORK(&region->maintain, region_maintain);
	region->is_paused = true;
	region_unpause(region);
	return 0;
}

static int region_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct memlego_region *region;
	int slot, err;

	BUILD_BUG_ON(sizeof(struct memlego_member_header) != SZ_16K);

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

	region_pause(region);
	region_stop_users(region, pdev, MEMLEGO_VECTORS);
	if (!region->is_lost)
		region_wipe_header(region);
	atomic_set(&has_region, 0);
}

/* Timers would send frames while the BARs are not yet restored. Programs are frozen by now. */
static int region_suspend(struct device *dev)
{
	struct memlego_region *region = dev_get_drvdata(dev);

	if (region->is_lost)
		return 0;
	region_pause(region);
	region->sleep_mark = get_random_u32() | 1;
	WRITE_ONCE(region->own->sleep_mark, region->sleep_mark);
	return 0;
}

/* Also after a hibernation that has failed: the region is still there, and segments stay shared. */
static int region_resume(struct device *dev)
{
	struct memlego_region *region = dev_get_drvdata(dev);

	if (region->is_lost)
		return 0;
	WRITE_ONCE(region->own->sleep_mark, 0);
	region_unpause(region);
	return 0;
}

static int region_freeze(struct device *dev)
{
	call_users(freeze);
	return region_suspend(dev);
}

/* No hot-plug event tells that the device has gone, and its slot takes no other until it has. */
static void region_rescan(struct work_struct *work)
{
	struct pci_dev *pdev = xchg(&lost_device, NULL);

	if (!pdev)
		return;
	memlego_ivshmem_rescan(pdev);
	pci_dev_put(pdev);
	/* One that came to another slot meanwhile was turned away. */
	if (driver_attach(&region_driver.driver))
		pr_warn(KBUILD_MODNAME ": cannot look for a new region\n");
}
static DECLARE_WORK(rescan_work, region_rescan);

/*
 * The kernel also calls this when a hibernation fails before there is an image. Only then is the
 * mark still there, as the device is thawed before an image is written. Otherwise our view of
 * the region is out of date, even if the device is the same one.
 */
static int region_restore(struct device *dev)
{
	struct memlego_region *region = dev_get_drvdata(dev);

	if (!region->is_lost && memlego_ivshmem_is_unchanged(to_pci_dev(dev)) &&
	    READ_ONCE(region->own->sleep_mark) == region->sleep_mark)
		return region_resume(dev);
	region->is_lost = true;
	call_users(lose);
	pci_dev_put(xchg(&lost_device, pci_dev_get(to_pci_dev(dev))));
	queue_work(system_freezable_wq, &rescan_work);
	return 0;
}

static const struct dev_pm_ops region_pm_ops = {
	.suspend = region_suspend,
	.resume = region_resume,
	.freeze = region_freeze,
	.thaw = region_resume,
	.poweroff = region_suspend,
	.restore = region_restore,
};

static struct pci_driver region_driver = {
	.name = KBUILD_MODNAME "-region",
	.id_table = memlego_ivshmem_ids,
	.probe = region_probe,
	.remove = region_remove,
	.driver.pm = &region_pm_ops,
};

int memlego_region_init(void)
{
	return pci_register_driver(&region_driver);
}

void memlego_region_exit(void)
{
	flush_work(&rescan_work);
	pci_unregister_driver(&region_driver);
}
