/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GUESTD_RESUME_DEVICE_H
#define GUESTD_RESUME_DEVICE_H

/* If the guest hibernates to the swap disk, name our device in its place. Only while that is on. */
void resume_device_take(void);
/* The reverse. Only while the module still holds the disk. */
void resume_device_give_back(void);

#endif
