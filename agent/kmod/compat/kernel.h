/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between kernels, outside the block layer and the network. See probes.c. */
#ifndef MEMLEGO_COMPAT_KERNEL_H
#define MEMLEGO_COMPAT_KERNEL_H

#include <linux/hrtimer.h>
#include <linux/mm.h>
#include <linux/suspend.h>

#include "features.h"

#ifdef HAVE_BROKEN_PROBES
#error "the compiler gave up on probes.c"
#endif

#ifndef HAVE_VM_FLAGS_SET
#define vm_flags_set(vma, flags)	((vma)->vm_flags |= (flags))
#define vm_flags_clear(vma, flags)	((vma)->vm_flags &= ~(flags))
#endif

#ifndef HAVE_SLEEP_FLAGS
#define lock_system_sleep()		(lock_system_sleep(), 0)
#define unlock_system_sleep(flags)	((void)(flags), unlock_system_sleep())
#endif

#ifndef HAVE_HRTIMER_SETUP
static inline void hrtimer_setup(struct hrtimer *timer,
				 enum hrtimer_restart (*function)(struct hrtimer *),
				 clockid_t clock, enum hrtimer_mode mode)
{
	hrtimer_init(timer, clock, mode);
	timer->function = function;
}
#endif

#endif
