/* SPDX-License-Identifier: GPL-2.0-only */
/* What the other parts share: the window, hibernation, and ivshmem devices. */
#ifndef MEMLEGO_CORE_H
#define MEMLEGO_CORE_H

#include <linux/notifier.h>
#include <linux/pci.h>
#include <linux/poll.h>
#include <memlego/ioctl.h>

int memlego_core_init(void);
void memlego_core_exit(void);
int memlego_core_ioctl(unsigned int cmd, void __user *user);

/* window.c */
struct memlego_window {
	struct mutex lock;		/* for the rest, and for the users' dealings with the host */
	void *base;			/* NULL if there is no window */
	size_t bytes;
	u32 chunks;
	u32 reserved_chunks;		/* the first ones, which one user has to itself */
	enum { MEMLEGO_GRANTS_TAKEN, MEMLEGO_GRANTS_STOPPED, MEMLEGO_GRANTS_AWAIT_DAEMON } grants;
	struct list_head users;
};

struct memlego_drain {
	unsigned int pages;		/* that are still in the window */
	unsigned int failed_writes;	/* only ever rises */
};

/* A brick that holds chunks. These are called under the window's lock. */
struct memlego_window_user {
	struct list_head link;
	/* Add its figures, and the chunks that it holds. */
	void (*get_state)(struct memlego_state *state);
	/* Give up every chunk, at once or else in the background. */
	void (*release)(void);
	/* Optional: add what a release in the background has left to do. */
	void (*get_drain)(struct memlego_drain *drain);
	/* Optional: reserved_chunks has changed. */
	void (*make_room)(void);
};

extern struct memlego_window memlego_window;
extern struct pci_driver memlego_window_driver;

void memlego_window_add_user(struct memlego_window_user *user);
/* Calls its release, which must then leave nothing for the background. */
void memlego_window_remove_user(struct memlego_window_user *user);
/* These four need the window's lock. */
void memlego_window_reserve(u32 chunks);
void memlego_window_release(void);
struct memlego_drain memlego_window_get_drain(void);
void memlego_window_get_state(struct memlego_state *state);
/* That state has changed: wake the daemon. Does not sleep. */
void memlego_window_notify(void);
__poll_t memlego_window_poll(struct file *file, poll_table *wait);

/* hibernation.c. After virtio-mem's notifier, which refuses; and allocating may swap. */
#define MEMLEGO_PM_ALLOCATE	(-1)
#define MEMLEGO_PM_DRAIN	(-2)

extern struct notifier_block memlego_hibernation_notifier;

int memlego_register_pm_notifier(struct notifier_block *notifier);

/* ivshmem.c */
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
