/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_TAKEOVER_H
#define GUESTD_TAKEOVER_H

#include <memlego/wire.h>

#include "errand.h"

/*
 * Bring the guest's swap in line with a struct memlego_offer: let go of a disk whose swap
 * was turned off, and take over one whose swap is on. This can take minutes.
 */
struct outcome takeover_run(const void *offer);

#endif
