// SPDX-License-Identifier: Apache-2.0
/*
 * Preloaded into QEMU, so that it migrates an emulated guest without losing writes or aborting.
 *
 * TCG notes only the first write through a TLB entry. So when a migration collects the dirty
 * pages, the entries have to go. QEMU 7.2 leaves them. QEMU 10.0 resets them, but for each RAM
 * block it does so in the first one, and aborts if that is smaller. So it loses writes to a window,
 * and cannot migrate one that is larger than the guest's RAM. KVM uses none of this.
 *
 * QEMU exports these for its modules. In any other program they are null.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#define WEAK __attribute__((weak))
#define PRECOPY_NOTIFY_AFTER_BITMAP_SYNC 2
#define FIRST_BLOCK "memory-backend-ram,id=unused,size=4G,reserve=off"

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
WEAK void tlb_reset_dirty_range_all(size_t start, size_t length);

typedef int main_fn(int argc, char **argv, char **envp);
static main_fn *qemu_main_fn;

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

/* A block that is larger than any other, and that is never touched or migrated. */
static int main_with_first_block(int argc, char **argv, char **envp)
{
	char *words[argc + 3];

	words[0] = argv[0];
	words[1] = "-object";
	words[2] = FIRST_BLOCK;
	memcpy(words + 3, argv + 1, argc * sizeof(*argv));
	return qemu_main_fn(argc + 2, words, envp);
}

int __libc_start_main(main_fn *start, int argc, char **argv, void *init, void *fini,
		      void *rtld_fini, void *stack_end)
{
	typeof(__libc_start_main) *next = dlsym(RTLD_NEXT, "__libc_start_main");

	qemu_main_fn = start;
	if (tlb_reset_dirty_range_all)
		start = main_with_first_block;
	return next(start, argc, argv, init, fini, rtld_fini, stack_end);
}
