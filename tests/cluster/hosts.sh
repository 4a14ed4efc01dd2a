#!/bin/bash
# Builds test hosts as closed network namespaces with sshd and rsync, and removes them. Needs root.
#
#   hosts.sh up DIR VENV NAME...      the n-th host gets 192.0.2.(8 + n); DIR keeps the state
#   hosts.sh run DIR NAME COMMAND...  as that host's user, in the checkout
#   hosts.sh cut|heal DIR NAME        its link
#   hosts.sh throttle DIR NAME RATE   what reaches it, such as 4mbit; or off
#   hosts.sh kill DIR NAME            every process on it at once
#   hosts.sh down DIR
#
# The hosts share a bridge and have no other route. Each has its own processes, home, /tmp and /dev/shm.
# A host whose name starts with "worker" has VENV, but cannot import kvrig.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
script=$(realpath "$0")
checkout=${script%/tests/cluster/*}
verb=$1 dir=$(realpath "$2")
shift 2

pid_of() { cat "$dir/$1.pid"; }
in_network() { nsenter --target "$(pid_of "$1")" --net "${@:2}"; }

# Starts the first process of new namespaces, and notes its id as seen from here.
start() {
    mkfifo "$dir/$1.ready"
    setsid unshare --net --pid --mount --uts --ipc --fork "$script" init "$dir" "$@" \
        </dev/null 2>"$dir/$1.log" >"$dir/$1.ready" &
    read -r pid <"$dir/$1.ready" || { cat "$dir/$1.log" >&2; exit 1; }
    echo "$pid" >"$dir/$1.pid"
}

furnish() {
    local name=$1 venv=$2
    hostname "$name"
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs -o mode=755 tmpfs /run
    mkdir -p /run/sshd /run/home/.ssh /run/outer
    cp "$dir"/{hosts,key} /run
    cp "$dir/key" /run/home/.ssh/id_ed25519
    cp "$dir/key.pub" /run/home/.ssh/authorized_keys
    echo "export PATH=$venv/bin:/usr/bin:/bin RAY_USAGE_STATS_ENABLED=0" >/run/home/.bashrc
    # Without this file, Ray asks cloud metadata services where it is.
    echo "provider: {type: local}" >/run/home/ray_bootstrap_config.yaml
    { echo "kvrig:*:0:0::/run/home:/bin/bash"; grep ^sshd: /etc/passwd; } >/run/passwd
    mount --bind /run/passwd /etc/passwd
    mount --bind /run/hosts /etc/hosts

    mount --rbind /tmp /run/outer
    mount -t tmpfs tmpfs /tmp
    for kept in "$checkout" "$venv"; do
        if [[ $kept == /tmp/* ]]; then mkdir -p "$kept" && mount --rbind "/run/outer/${kept#/tmp/}" "$kept"; fi
    done
    umount --lazy /run/outer
    if [[ $name == worker* ]]; then
        for package in cluster prefill decode; do mount -t tmpfs tmpfs "$checkout/$package"; done
    fi
    "$(command -v sshd)" -f /dev/null -h /run/key -o PasswordAuthentication=no
}

stop() {
    local pid
    pid=$(pid_of "$1")
    rm "$dir/$1.pid"
    grep -qsF "$dir" "/proc/$pid/cmdline" || return 0 # it has ended, and the id may be another's
    kill -KILL "$pid"
    while [[ -e /proc/$pid/ns/net ]]; do sleep 0.05; done
}

case $verb in
up)
    venv=$1 number=9
    shift
    ssh-keygen -q -t ed25519 -N "" -f "$dir/key"
    { echo "127.0.0.1 localhost"; for name; do echo "192.0.2.$((number++)) $name"; done; } >"$dir/hosts"
    start switch
    in_network switch ip link add hub up type bridge
    for name; do
        start "$name" "$venv"
        in_network switch ip link add "$name" master hub up type veth peer eth0 netns "$(pid_of "$name")"
        in_network "$name" ip address add "$(grep " $name$" "$dir/hosts" | cut -d" " -f1)/24" dev eth0
        in_network "$name" ip link set eth0 up
    done
    ;;
init)
    read -r pid _ </proc/self/stat # this /proc is still the caller's
    mount -t proc proc /proc
    ip link set lo up
    if [[ $1 != switch ]]; then furnish "$@"; fi
    echo "$pid"
    sleep infinity &
    wait # and reap orphans meanwhile
    ;;
run)
    exec nsenter --target "$(pid_of "$1")" --net --pid --mount --uts --ipc env -i HOME=/run/home LANG=C.UTF-8 \
        bash -c 'source ~/.bashrc && cd "$0" && exec "$@"' "$checkout" "${@:2}"
    ;;
cut) in_network switch ip link set "$1" nomaster ;;
heal) in_network switch ip link set "$1" master hub ;;
throttle)
    if [[ $2 == off ]]; then
        in_network switch tc qdisc del dev "$1" root
    else
        in_network switch tc qdisc add dev "$1" root tbf rate "$2" burst 32kb latency 200ms
    fi
    ;;
kill) stop "$1" ;;
down)
    shopt -s nullglob
    for file in "$dir"/*.pid; do stop "$(basename "$file" .pid)"; done
    ;;
*)
    echo "unknown verb: $verb" >&2
    exit 2
    ;;
esac
