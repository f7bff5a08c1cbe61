# shellcheck shell=sh
# Prints what an earlier task has left, and the places of its own mounts.
for place in "$HOME" /tmp /var/tmp /dev/shm /workspace /etc /usr/bin; do
    if [ -e "$place/$MARK" ]; then echo "left $place/$MARK"; fi
done
if pgrep --full -- "$MARK\$" >/dev/null; then echo "left a process"; fi
while read -r _ place _; do echo "mount $place"; done </proc/mounts
