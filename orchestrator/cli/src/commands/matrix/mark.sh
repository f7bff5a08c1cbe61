# shellcheck shell=sh
# Leaves files and a process, which the next task must not find.
for place in "$HOME" /tmp /var/tmp /dev/shm; do : >"$place/$MARK"; done
setsid sh -c 'sleep 3600; :' "$MARK" </dev/null >/dev/null 2>&1 &
