#!/bin/sh
# Makes a new mount namespace into a machine that has never had Hotcell, and keeps it until stdin
# closes. What is written to the system's directories goes to SCRATCH.
# Usage: unshare --mount isolate.sh SCRATCH
set -eu
scratch=$1
cd /

for directory in /etc /usr /var/cache /var/lib /var/log; do
    layer=$scratch/layers$directory
    mkdir -p "$layer/upper" "$layer/work"
    mount -t overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" overlay "$directory"
done

# The machine's own service manager must be out of reach. Leases of uids are for all its daemons.
mkdir -p /run/hotcell "$scratch/run/hotcell" "$scratch/run/systemd/system"
mount --bind /run/hotcell "$scratch/run/hotcell"
[ ! -L /etc/resolv.conf ] || cp --remove-destination "$(realpath /etc/resolv.conf)" /etc/resolv.conf
mount --rbind "$scratch/run" /run

# In its place, a systemctl that only notes what it is asked, and no policy against asking.
printf '#!/bin/sh\necho "$*" >>/run/systemctl.log\n' >/usr/local/sbin/systemctl
chmod +x /usr/local/sbin/systemctl
rm -f /usr/sbin/policy-rc.d
# Container images tell dpkg to leave out manuals, and how to treat conffiles.
rm -f /etc/dpkg/dpkg.cfg.d/*

rm -rf /usr/local/bin/hotcell /var/lib/hotcell /var/lib/dpkg/info/hotcell.p*
dpkg --purge hotcell 2>/dev/null
! getent group hotcell >/dev/null || groupdel hotcell
if [ -n "${HOTCELL_ASSETS-}" ] && [ "$HOTCELL_ASSETS" != /var/cache/hotcell ]; then
    rm -rf /var/cache/hotcell
    cp -a "$HOTCELL_ASSETS" /var/cache/hotcell
fi

# Whatever has become of the test and of the program that it installed.
exec 3<"$(command -v hotcell)"
trap 'HOTCELL_HOME=$scratch/home /dev/fd/3 down --timeout 0s' EXIT
trap exit INT TERM
echo ready
cat
