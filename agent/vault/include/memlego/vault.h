/* SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0 */
/* What memlego_vault.ko is asked, through /dev/memlego-vault. */
#ifndef MEMLEGO_VAULT_H
#define MEMLEGO_VAULT_H

#define MEMLEGO_VAULT_NAME	"memlego-vault"

/* As numbers, because the gate is in assembly. A later version has other numbers. */
#define MEMLEGO_VAULT_HIDE	0x40104d60	/* _IOW('M', 0x60, struct memlego_vault_hide) */
#define MEMLEGO_VAULT_RESTORE	0x00004d61	/* _IO('M', 0x61) */
#define MEMLEGO_VAULT_DROP	0x00004d62	/* _IO('M', 0x62), with the last level to keep */

/* A hide returns zero, and a restore one of these. */
#define MEMLEGO_VAULT_RESTORED		1
#define MEMLEGO_VAULT_OVERWRITTEN	2	/* restored, over bytes that were no longer blank */

#ifndef __ASSEMBLER__
#include <linux/types.h>

struct memlego_vault_span {
	__u64 address;
	__u64 size;
};

struct memlego_vault_hide {
	__u64 spans;		/* their address; they may overlap, and may cover this request */
	__u32 count;
	__u32 level;		/* of the caller's choosing, for a drop */
};
#endif

#endif
