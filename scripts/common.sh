# shellcheck shell=bash
# What quickstart and test share: Debian's packages, the build and the set-up.

cd -P "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:/usr/sbin:/sbin
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
hotcell=$target/release/hotcell

say() {
    printf '\n== %s\n' "$*" >&2
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --preserve-env=HOTCELL_HOME,HOTCELL_ASSETS "$@"; fi
}

# Sudo forgets a password after some minutes, and nobody watches a long run to type it again.
keep_sudo_open() {
    [ "$(id -u)" = 0 ] && return
    sudo true
    while sleep 60 && kill -0 $$ && sudo --non-interactive true; do :; done &>/dev/null &
}

has_virtualisation() {
    grep -qwE 'vmx|svm' /proc/cpuinfo && [ -e /dev/kvm ]
}

# Runs a command as root where Firecracker works: here, or in an emulated host.
on_a_kvm_host() {
    if has_virtualisation; then
        as_root "$@"
    else
        as_root "$hotcell" emulate --share "$(dirname "$hotcell")/.." -- "$@" </dev/null
    fi
}

is_installed() {
    [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null)" = installed ]
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@"
}

apt_update() {
    # One unreachable source of somebody else's must not stop us.
    as_root apt-get update --quiet || true
}

install_packages() {
    local package missing=()
    for package; do is_installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} = 0 ] && return
    say "Installing ${missing[*]}"
    apt_update
    apt_install "${missing[@]}"
}

# Takes only the named packages from the backports. With a backported library, apt would refuse
# Debian 12's own packages that need its exact version, such as perf and Ceph.
install_backport() { # PACKAGE [WHAT_IT_NEEDS_FROM_THE_BACKPORTS]
    say "Installing $1 from bookworm-backports"
    apt_update
    local mirror list=/etc/apt/sources.list.d/hotcell-backports.list
    # shellcheck disable=SC2016 # The variable is apt's.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | sed -n 1p)
    if [ -n "$mirror" ] && [ -z "$(apt-get indextargets 'Codename: bookworm-backports')" ]; then
        echo "deb $mirror bookworm-backports main" | as_root tee "$list"
        apt_update
    fi
    apt_install "${@/%//bookworm-backports}" && return
    as_root rm -f "$list"
    apt_install "$1"
}

# QEMU 10 starts processes in a guest more than twice as fast as Debian 12's own.
install_qemu() {
    command -v qemu-system-x86_64 >/dev/null ||
        install_backport qemu-system-x86 qemu-system-common qemu-system-data seabios
}

# Debian 12's own runsc is too old for Hotcell.
install_container_runtimes() {
    install_packages runc
    [[ $(runsc --version 2>/dev/null) =~ 20(2[4-9]|[3-9][0-9])[0-9]{4} ]] || install_backport runsc
}

install_from_conda_forge() { # PREFIX PACKAGES
    local installer=${XDG_CACHE_HOME:-$HOME/.cache}/hotcell/rattler-1
    install_packages python3-venv
    python3 -m venv "$installer"
    "$installer/bin/pip" install --quiet py-rattler==0.30.0
    # Rattler can crash while Python exits.
    "$installer/bin/python" - "$@" <<'END'
import asyncio, os, sys, rattler
async def install():
    packages = await rattler.solve(["conda-forge"], sys.argv[2:],
                                   virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, sys.argv[1], show_progress=False)
asyncio.run(install())
os._exit(0)
END
}

# Puts the linters and judges on the PATH. Debian's are only unpacked: to install them would start
# servers, or replace the system's own busybox.
install_test_tools() {
    local tools=${XDG_CACHE_HOME:-$HOME/.cache}/hotcell/test-tools-6 package
    if [ ! -e "$tools/complete" ]; then
        install_packages python3-venv
        say "Installing the tests' tools in $tools"
        python3 -m venv --clear "$tools"
        "$tools/bin/pip" install --quiet mypy==1.18.2 ruff==0.14.0 schemathesis==4.32.5 \
            'securesystemslib[crypto]==1.3.1' e2b==2.68.0 mcp==2.4.1 playwright==1.66.1 \
            blake3==1.0.12 httpx==0.29.0 hatchling==1.33.0 datamodel-code-generator==0.118.0 \
            standardwebhooks==1.4.2 cmarkgfm==2025.10.22 jsonschema==4.25.1 pyyaml==6.0.3
        command -v npm >/dev/null || install_packages npm
        npm install --silent --prefix "$tools" --ignore-scripts e2b@2.52.0 openapi-fetch@0.17.0 \
            openapi-typescript@7.13.0 typescript@5.9.3 @types/node@20.19.0 @microsoft/jest-sarif@1.0.0-beta.0
        # Debian 12 has neither.
        install_from_conda_forge "$tools/conda" actionlint=1.7.12 cosign=3.0.4
        ln -s "$tools"/conda/bin/{actionlint,cosign} "$tools/bin/"
        # E2B's SDK needs a newer Node.js than Debian 12's, and Playwright has brought one.
        [[ $(node --version) =~ ^v(2[0-9]|[3-9][0-9]) ]] ||
            ln -s "$tools"/lib/python3*/site-packages/playwright/driver/node "$tools/bin/"
        apt_update
        (cd "$tools" && apt-get download busybox-static docker-registry prometheus)
        for package in "$tools"/*.deb; do dpkg-deb --extract "$package" "$tools/unpacked"; done
        find "$tools/unpacked" -path '*/bin/*' \( -name busybox -o -name docker-registry -o -name promtool \) \
            -exec mv {} "$tools/bin/" \;
        rm -r "$tools/unpacked" "$tools"/*.deb
        touch "$tools/complete"
    fi
    PATH=$tools/bin:$PATH
    export NODE_PATH=$tools/node_modules
}

# Puts Debian's packages on the PATH, unpacked with the libraries that this machine lacks. To install
# them would start their servers.
unpack_packages() { # NAME PACKAGES
    local root=${XDG_CACHE_HOME:-$HOME/.cache}/hotcell/$1 package plan lacking
    shift
    if [ ! -e "$root/complete" ]; then
        say "Unpacking $* in $root"
        rm -rf "$root" && mkdir -p "$root"
        apt_update
        plan=$(apt-get install --simulate --no-install-recommends "$@") || { say "$plan" && return 1; }
        mapfile -t lacking < <(awk '$1 == "Inst" && $2 ~ /^(lib|python3-)/ && $3 !~ /^\[/ { print $2 }' <<<"$plan")
        (cd "$root" && apt-get download "$@" "${lacking[@]}")
        for package in "$root"/*.deb; do dpkg-deb --extract "$package" "$root"; done
        rm "$root"/*.deb
        touch "$root/complete"
    fi
    PATH=$root/usr/bin:$root/usr/sbin:$PATH
}

install_fleet_services() {
    install_packages iproute2 jq nftables python3 runc
    unpack_packages fleet-services-3 ceph-base ceph-common ceph-mon ceph-osd nats-server radosgw
}

# Debian 12 has NATS 2.9, the oldest that Hotcell supports. This puts the newest that Debian has on the
# PATH, with its own C library.
use_current_nats() {
    local root=${XDG_CACHE_HOME:-$HOME/.cache}/hotcell/current-nats-1
    if [ ! -e "$root/complete" ]; then
        rm -rf "$root"
        # The index of testing expires after a week, and a mirror's copy may be older.
        mmdebstrap --quiet --mode=chrootless --skip=check/chrootless --variant=extract \
            --aptopt='Acquire::Check-Valid-Until "false"' --include=nats-server testing "$root"
        mkdir -p "$root/wrapper"
        printf '#!/bin/sh\nexec %q --library-path %q %q "$@"\n' "$root"/usr/lib/x86_64-linux-gnu{/ld-linux-x86-64.so.2,} \
            "$root/usr/sbin/nats-server" >"$root/wrapper/nats-server"
        chmod +x "$root/wrapper/nats-server"
        touch "$root/complete"
    fi
    PATH=$root/wrapper:$PATH
    say "$(nats-server --version)"
}

# For a subshell, whose end removes it. It is not in the cache, which the daemon's user may not reach.
use_current_runc() {
    runc_prefix=$(mktemp -d)
    trap 'rm -rf "$runc_prefix"' EXIT
    install_from_conda_forge "$runc_prefix" runc
    chmod a+rx "$runc_prefix"
    PATH=$runc_prefix/bin:$PATH
    say "$(runc --version)"
}

# Puts `harbor` and `harness-python` on the PATH. Harbor and Inspect need a newer Python than Debian
# 12's, so Debian 13's is unpacked with its own C library.
install_harnesses() {
    local top=${XDG_CACHE_HOME:-$HOME/.cache}/hotcell/harnesses-1
    local libraries=$top/root/usr/lib/x86_64-linux-gnu
    if [ ! -e "$top/complete" ]; then
        say "Installing Harbor and Inspect in $top"
        rm -rf "$top" && mkdir -p "$top/bin"
        mmdebstrap --quiet --mode=chrootless --skip=check/chrootless --variant=extract \
            --include=python3.13,libstdc++6,tzdata trixie "$top/root"
        pip install --quiet --target "$top/uv" uv==0.9.5
        "$top/uv/bin/uv" pip install --quiet --native-tls --no-cache --python python3 --python-version 3.13 \
            --target "$top/root/usr/lib/python3/dist-packages" 'harbor[e2b]==0.26.0' e2b==2.68.0 \
            inspect-ai==0.3.299 inspect-sandboxes==0.6.1 e2b-code-interpreter==2.11.15
        cat >"$top/bin/harness-python" <<END
#!/bin/sh
export PYTHONHOME='$top/root/usr' PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$top/root/usr/lib/python3/dist-packages"
exec '$libraries/ld-linux-x86-64.so.2' --library-path '$libraries' '$top/root/usr/bin/python3.13' "\$@"
END
        printf '#!/bin/sh\nexec harness-python %q "$@"\n' "$top/root/usr/lib/python3/dist-packages/bin/harbor" >"$top/bin/harbor"
        chmod +x "$top"/bin/*
        touch "$top/complete"
    fi
    PATH=$top/bin:$PATH
}

# Switches to a copy of the assets that also has this optional template. Other tests expect a host
# without it. Each template has its own copy, since two groups may run at once.
use_optional_template() { # NAME
    local usual name
    usual=$(as_root "$hotcell" setup --json 2>/dev/null | jq -r .assets)
    export HOTCELL_ASSETS=$usual/with-$1
    as_root mkdir -p "$HOTCELL_ASSETS/templates"
    for name in firecracker guest-kernel emulator-kernel templates/base templates/e2b; do
        [ -e "$usual/$name" ] || continue
        as_root rm -rf "${HOTCELL_ASSETS:?}/$name"
        as_root cp --archive --link "$usual/$name" "$HOTCELL_ASSETS/$name"
    done
    as_root "$hotcell" setup --template "$1"
}

install_host_packages() {
    install_packages build-essential ca-certificates curl e2fsprogs fakeroot git kmod mmdebstrap \
        uidmap xz-utils zstd
}

build() {
    say "Building"
    cargo build --release --locked --package hotcell
}

# Each user has assets of their own. Tests and benchmarks need root's, since they run containers too.
set_up() { # as_root|command
    local as_owner=$1
    if ! has_virtualisation; then
        say "This machine has no hardware virtualisation, so Hotcell runs in an emulated host: slowly"
        install_qemu
    fi
    say "Setting up"
    "$as_owner" "$hotcell" setup && return
    if has_virtualisation || [[ $("$as_owner" "$hotcell" doctor) != *"firecracker is not set up"* ]]; then
        return 1
    fi
    python3 -m pip --version >/dev/null 2>&1 || install_packages python3-pip
    "$as_owner" env PATH="$PATH" scripts/fallback-firecracker "$hotcell"
}

build_and_set_up() { # as_root|command
    keep_sudo_open
    install_host_packages
    build
    set_up "$1"
}
