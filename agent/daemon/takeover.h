/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_TAKEOVER_H
#define GUESTD_TAKEOVER_H

#include <memlego/ioctl.h>
#include <memlego/wire.h>

#define CONTROL_PATH "/dev/" MEMLEGO_CONTROL_NAME

struct outcome {
	enum memlego_swap_status status;
	int error;
};

/*
 * Bring the guest's swap in line with the offer: let go of a disk whose swap
 * was turned off, and take over one whose swap is on. This can take minutes.
 */
struct outcome takeover_run(const struct memlego_offer *offer);

#endif
