/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_BURST_H
#define GUESTD_BURST_H

#include <stdbool.h>

/* Have RAM that is plugged come online as movable. False if none could be plugged. */
bool burst_prepare(void);

#endif
