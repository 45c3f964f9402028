// SPDX-License-Identifier: Apache-2.0
/* memlego-guestd: tells the host what the guest needs, and passes its offers to memlego.ko. */

#include <err.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "core/core.h"

#define NICENESS (-15)

/* Each folder NAME defines NAME_brick. They run in this order, and status shows them in it. */
#define BRICKS(X) \
	X(balloon) \
	X(demand) \
	X(burst) \
	X(swap) \
	X(cache) \
	X(pipe)

#define DECLARE(name) extern const struct brick name##_brick;
#define ADDRESS(name) &name##_brick,
BRICKS(DECLARE)
static const struct brick *const bricks[] = { BRICKS(ADDRESS) NULL };

/* It is needed just when the guest is out of memory and busy. */
static void stay_runnable(void)
{
	if (!write_setting("/proc/self/oom_score_adj", "-1000"))
		err(EXIT_FAILURE, "opting out of the OOM killer (run as root)");
	/* Each further arena would be locked as well. */
	mallopt(M_ARENA_MAX, 1);
	if (mlockall(MCL_CURRENT | MCL_FUTURE))
		err(EXIT_FAILURE, "locking memory");
	set_thread_niceness(NICENESS);
}

static int run_command(int argc, char **argv)
{
	bool as_json = argc == 3 && !strcmp(argv[2], "--json");

	if (strcmp(argv[1], "status") || argc > 2 + as_json)
		errx(2, "unexpected argument '%s': the only command is 'status [--json]'",
		     argv[strcmp(argv[1], "status") ? 1 : argc - 1]);
	status_show(as_json);
	return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
	if (argc > 1)
		return run_command(argc, argv);
	stay_runnable();
	for (int i = 0; bricks[i]; i++)
		if (bricks[i]->start)
			bricks[i]->start();
	status_listen();

	for (;;) {
		channel_watch();
		status_watch();
		for (int i = 0; bricks[i]; i++)
			if (bricks[i]->run)
				bricks[i]->run();
		wait_for_events();
		channel_receive(bricks);
		status_answer(bricks);
	}
}
