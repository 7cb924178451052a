#!/bin/bash
# hosts.sh COMMAND...: runs the command beside two hosts, node1 and node2, which a veth pair joins.
#
# There, `on HOST COMMAND...` runs something on a host, `rsh` does so as ssh would, and /run/shared is the
# folder that both see. All of it lives in namespaces of this script's own. The kernel ends their processes,
# and drops their files and links, when the script ends in any way.
set -eu

if [ "$(id -u)" != 0 ]; then
    echo "Making hosts from network namespaces needs root." >&2
    exit 1
fi
if [ $$ != 1 ]; then
    exec unshare --pid --fork --kill-child --mount-proc --net --uts --ipc "$0" "$@"
fi

mount -t tmpfs tmpfs /run
mkdir /run/{shared,local,bin,hosts}
export PATH=/run/bin:$PATH:/usr/sbin:/sbin TMPDIR=/run/local HEADRACE_TEST_HOSTS=1

cat > /run/bin/on <<'END'
#!/bin/sh
first=$(cat "/run/hosts/$1") && shift && exec nsenter --target "$first" --net --uts --ipc --mount --wdns="$PWD" "$@"
END
cat > /run/bin/rsh <<'END'
#!/bin/sh
host=$1 && shift && exec setsid --wait on "$host" sh -c "$*"
END
chmod +x /run/bin/*

mkfifo /run/hosts/made
for host in node1 node2; do
    unshare --net --uts --ipc --mount sh -c 'echo > /run/hosts/made; exec sleep infinity' &
    read -r < /run/hosts/made
    echo $! > /run/hosts/$host
    printf '127.0.0.1 localhost\n198.51.100.1 node1\n198.51.100.2 node2\n' > /run/hosts/$host.names
    on $host sh -ec "hostname $host; ip link set lo up; mount --bind /run/hosts/$host.names /etc/hosts
        mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run/local"
done
ip link add name eth0 netns "$(cat /run/hosts/node1)" type veth peer name eth0 netns "$(cat /run/hosts/node2)"
for number in 1 2; do
    on node$number sh -ec "ip address add 198.51.100.$number/24 dev eth0; ip link set eth0 up"
done

# This shell stays, to reap orphans.
"$@"
exit
