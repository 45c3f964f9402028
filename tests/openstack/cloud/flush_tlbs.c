// SPDX-License-Identifier: Apache-2.0
/*
 * Preloaded into QEMU 7.2, so that it migrates an emulated guest without losing writes.
 *
 * TCG notes only the first write through a TLB entry. So when a migration collects the dirty
 * pages, the entries have to go. QEMU sees to that from 9.0 on.
 *
 * QEMU exports these for its modules. In any other program they are null.
 */

#include <stdbool.h>
#include <stddef.h>

#define WEAK __attribute__((weak))
#define PRECOPY_NOTIFY_AFTER_BITMAP_SYNC 2

struct cpu;

struct notifier {
	int (*notify)(struct notifier *notifier, const int *reason);
	void *links[2];
};

extern WEAK bool tcg_allowed;
WEAK void qemu_add_machine_init_done_notifier(struct notifier *notifier);
WEAK void precopy_add_notifier(struct notifier *notifier);
WEAK struct cpu *qemu_get_cpu(int index);
WEAK void run_on_cpu(struct cpu *cpu, void (*work)(struct cpu *), void *data);
WEAK void tlb_flush(struct cpu *cpu);

static int flush(struct notifier *, const int *reason)
{
	if (*reason == PRECOPY_NOTIFY_AFTER_BITMAP_SYNC)
		for (int index = 0; qemu_get_cpu(index); index++)
			run_on_cpu(qemu_get_cpu(index), tlb_flush, NULL);
	return 0;
}

static int watch_migrations(struct notifier *, const int *)
{
	static struct notifier notifier = { .notify = flush };

	if (tcg_allowed)
		precopy_add_notifier(&notifier);
	return 0;
}

/* QEMU empties the list of a migration's notifiers as it starts. */
static __attribute__((constructor)) void watch_start(void)
{
	static struct notifier notifier = { .notify = watch_migrations };

	if (precopy_add_notifier)
		qemu_add_machine_init_done_notifier(&notifier);
}
