/* SPDX-License-Identifier: Apache-2.0 */
/* What C cannot do: clear registers and dead stack, and run with its own frame hidden. */

#include <cet.h>
#include <sys/syscall.h>
#include <memlego/vault.h>

#include "internal.h"

#define FUNCTION(name)	.globl name; .type name, @function; name: .cfi_startproc; _CET_ENDBR
#define END(name)	.cfi_endproc; .size name, . - name
#define PUSH(reg)	push reg; .cfi_adjust_cfa_offset 8; .cfi_rel_offset reg, 0
#define POP(reg)	pop reg; .cfi_adjust_cfa_offset -8; .cfi_restore reg

	.text
	.hidden vault_gate, vault_wipe

/* Zeroes the stack from %rdi up to the return address, and each register that a call may change. */
FUNCTION(vault_wipe)
	and	$-8, %rdi
	mov	%rsp, %rcx
	sub	%rdi, %rcx
	jb	1f
	shr	$3, %rcx
	xor	%eax, %eax
	rep stosq
1:	cmpl	$VAULT_AVX, vault_vectors(%rip)
	jb	2f
	vzeroall
	je	3f
	.irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
	vpxord	%xmm\n, %xmm\n, %xmm\n
	.endr
	jmp	3f
2:	.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
	pxor	%xmm\n, %xmm\n
	.endr
3:	.irp r, eax, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
	xor	%\r, %\r
	.endr
	ret
END(vault_wipe)

FUNCTION(memlego_vault_wipe)
	neg	%rdi
	add	%rsp, %rdi
	jmp	vault_wipe
END(memlego_vault_wipe)

FUNCTION(__memlego_vault_leave)
	PUSH(%rbp)
	call	vault_leave
	POP(%rbp)
	mov	%rax, %rdi
	jmp	vault_wipe
END(__memlego_vault_leave)

FUNCTION(__memlego_vault_landed)
	mov	%rsp, %rsi
	PUSH(%rbp)
	call	vault_landed
	POP(%rbp)
	mov	%rax, %rdi
	jmp	vault_wipe
END(__memlego_vault_landed)

/*
 * The kernel restores only for the instruction and the stack pointer that hid, so both
 * requests go through one syscall. All that follows a restore comes from the restored stack:
 * whoever jumps here has done no more than return.
 */
FUNCTION(vault_gate)
	PUSH(%rbp)
	PUSH(%rbx)
	PUSH(%r12)
	PUSH(%r13)
	PUSH(%r14)
	PUSH(%r15)
	PUSH(%rax)
	mov	%edi, %r12d
	mov	%rdx, %r13
	mov	%rcx, %r14
	mov	(%rsi), %rax
	mov	%rsp, (%rax)
	sub	%rsp, 8(%rax)
	mov	%rsi, %rdx
	mov	$MEMLEGO_VAULT_HIDE, %esi
	/* An unwinder must stop here, as the return address is blank. */
	.cfi_remember_state
	.cfi_undefined %rip
1:	mov	%r12d, %edi
	mov	$SYS_ioctl, %eax
	syscall
	test	%rax, %rax
	jg	3f
	jl	2f

	xor	%ebp, %ebp
	xor	%ebx, %ebx
	xor	%r15d, %r15d
	lea	-VAULT_MARGIN(%rsp), %rdi
	call	vault_wipe
	mov	%r13, %rdi
	mov	%r14, %rsi
	call	vault_run
	mov	$MEMLEGO_VAULT_RESTORE, %esi
	jmp	1b

2:	cmp	$MEMLEGO_VAULT_HIDE, %esi
	je	3f
	mov	%rax, %rdi
	call	vault_fatal_restore
	.cfi_restore_state
3:	POP(%rcx)
	POP(%r15)
	POP(%r14)
	POP(%r13)
	POP(%r12)
	POP(%rbx)
	POP(%rbp)
	ret
END(vault_gate)

	.section .note.GNU-stack, "", @progbits
