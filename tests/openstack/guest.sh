#!/bin/sh
# SPDX-License-Identifier: Apache-2.0
# What a test's script can use. Tests cannot reach guests by network: they speak on the
# console, and hear nova's "trigger crash dump", which is an NMI.
said=0 heard=0

say() {
	said=$((said + 1))
	echo "TEST $(cat /proc/sys/kernel/random/boot_id) $said $*" >/dev/ttyS0
}

nudged() {
	[ "$(awk '$1 == "NMI:" { print $2 }' /proc/interrupts)" -gt "$heard" ] && heard=$((heard + 1))
}

wait_for_nudge() {
	until nudged; do sleep 0.3; done
}

# One memlego-load, which checks every byte that it reads, takes all the commands.
load() {
	if [ ! -p /run/commands ]; then
		mkfifo /run/commands /run/answers
		memlego-load </run/commands >/run/answers 2>&1 &
		exec 3>/run/commands 4</run/answers
	fi
	echo "$*" >&3
	answer=
	while read -r answer <&4 && [ "${answer#progress}" != "$answer" ]; do :; done
	[ "${answer#done}" != "$answer" ] || { say "FAILED $*: $answer" && exit 1; }
}
