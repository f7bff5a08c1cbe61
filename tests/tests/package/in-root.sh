#!/bin/sh
# Runs a script with another system's root directory. The kernel allows no user namespace in a chroot.
# Usage: unshare --mount in-root.sh ROOT SCRIPT
set -eu
mount --bind "$1" "$1"
cd "$1"
# Leases of uids are for all daemons of the machine.
mkdir -p /run/hotcell run/hotcell old
for shared in dev proc sys run/hotcell; do mount --rbind "/$shared" "$shared"; done
pivot_root . old
umount --lazy /old
exec sh -euc "$2"
