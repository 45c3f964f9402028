// SPDX-License-Identifier: GPL-2.0-only
/* The core's start and end, and the ioctls that concern the whole window. */

#include <linux/suspend.h>
#include <linux/uaccess.h>

#include "core.h"

static int core_get_state(void __user *user)
{
	/* Not allocated per call: the daemon calls most when memory is shortest. */
	static struct memlego_state state;

	memlego_window_get_state(&state);
	return copy_to_user(user, &state, sizeof(state)) ? -EFAULT : 0;
}

static int core_resume(void)
{
	if (memlego_window.grants != MEMLEGO_GRANTS_AWAIT_DAEMON)
		return 0;
	memlego_window.grants = MEMLEGO_GRANTS_TAKEN;
	return 1;
}

int memlego_core_ioctl(unsigned int cmd, void __user *user)
{
	int result;

	if (mutex_lock_killable(&memlego_window.lock))
		return -EINTR;
	result = cmd == MEMLEGO_RESUME ? core_resume() : core_get_state(user);
	mutex_unlock(&memlego_window.lock);
	return result;
}

int memlego_core_init(void)
{
	int err = memlego_register_pm_notifier(&memlego_hibernation_notifier);

	if (err)
		return err;
	err = pci_register_driver(&memlego_window_driver);
	if (err)
		unregister_pm_notifier(&memlego_hibernation_notifier);
	return err;
}

void memlego_core_exit(void)
{
	pci_unregister_driver(&memlego_window_driver);
	unregister_pm_notifier(&memlego_hibernation_notifier);
}
