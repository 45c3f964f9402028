// SPDX-License-Identifier: Apache-2.0
/* The balloon and virtio-mem drivers work on the ordinary per-CPU workqueues. */

#include <ctype.h>
#include <stdio.h>
#include <sys/resource.h>

#include "demand.h"

/* A value that nothing else gives a worker, so that ours can be told from others'. */
#define BOOSTED		(-7)
#define KERNEL_THREADS	"/proc/2/task/2/children"

static bool is_cpu_worker(int pid)
{
	char name[16];

	return read_setting(name, sizeof(name), "/proc/%d/comm", pid) &&
	       !strncmp(name, "kworker/", strlen("kworker/")) && isdigit(name[strlen("kworker/")]);
}

void boost_workers(bool on)
{
	FILE *threads = fopen(KERNEL_THREADS, "re");
	int pid;

	if (!threads)
		return;
	while (fscanf(threads, "%d", &pid) == 1)
		if (getpriority(PRIO_PROCESS, pid) == (on ? 0 : BOOSTED) && is_cpu_worker(pid))
			setpriority(PRIO_PROCESS, pid, on ? BOOSTED : 0);
	fclose(threads);
}
