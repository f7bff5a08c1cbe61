# shellcheck shell=sh
# Gives an image what E2B's users count on. It runs as root, in a step of the build.
set -eu

has() {
    command -v "$1" >/dev/null
}

install_packages() {
    if has apt-get; then
        apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@"
    elif has apk; then
        apk add --quiet --no-cache "$@"
    elif has dnf; then
        dnf --quiet --assumeyes install "$@"
    else
        return 1
    fi
}

add_user() { # NAME HAS_SUDO
    # Not every image has a program that adds users.
    if ! grep -qs "^$1:" /etc/passwd; then
        id=1000
        while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
        echo "$1:x:$id:$id::/home/$1:/bin/bash" >>/etc/passwd
        echo "$1:x:$id:" >>/etc/group
        [ ! -e /etc/shadow ] || echo "$1:*:::::::" >>/etc/shadow
        mkdir -p "/home/$1"
        chown "$id:$id" "/home/$1"
    fi
    if [ "$2" = true ]; then
        mkdir -p /etc/sudoers.d
        echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >>/etc/sudoers.d/e2b
        chmod 440 /etc/sudoers.d/e2b
    fi
}

case $1 in
base)
    set --
    for tool in bash curl git sudo; do has "$tool" || set -- "$@" "$tool"; done
    # The SDKs wait for a port with `ss`.
    has ss || if has dnf; then set -- "$@" iproute; else set -- "$@" iproute2; fi
    [ $# = 0 ] || install_packages ca-certificates "$@" || echo "cannot install $*; going on without"
    has bash || { echo "E2B's SDKs run every command in bash; use an image that has it" && exit 1; }
    add_user user true
    ;;
user)
    add_user "$2" "$3"
    ;;
finalize)
    mkdir -p /code /usr/local
    find /code /usr/local -type d -exec chmod 777 {} +
    ;;
esac
