#!/bin/bash
# adq.py with software classes: the target's side on a veth that Linux connects through, and the host's
# side on an emulated NIC with IRQs.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly STATE=/run/nvlane/adq.json
address=198.18.0.1
# The repository is read-only here, and Python would spend seconds of each run compiling the modules.
cp -a "$REPO/scripts" .

adq() { timeout "$PATIENCE_SECONDS" python3 -S scripts/adq.py "$@"; }

settings() {
    local nic
    for nic in nic0 eth0; do
        tc qdisc show dev "$nic" | sed 's/ refcnt [0-9]*//'
        tc filter show dev "$nic" ingress
    done
    grep . /sys/class/net/{nic0,eth0}/queues/tx-*/xps_* /proc/irq/*/smp_affinity_list \
        /proc/sys/net/core/{busy_*,somaxconn,netdev_max_backlog,?mem_max} \
        /proc/sys/net/ipv4/tcp_{*mem,max_syn_backlog} /sys/module/nvme_tcp/parameters/so_priority
}

irq_affinity() { # QUEUE of eth0
    cat "/proc/irq/$(awk -v name="eth0-rxtx-$1" '$NF == name { print $1 + 0 }' /proc/interrupts)/smp_affinity_list"
}

step "make the network, with settings that a new qdisc would wipe"
modprobe -a vmxnet3 nvme-tcp
ip link add nic0 numtxqueues 4 numrxqueues 4 type veth peer name peer0 numtxqueues 4 numrxqueues 4
unshare --net sleep 600 &
host_pid=$!
wait_until "the host has its namespace" not test /proc/self/ns/net -ef "/proc/$host_pid/ns/net"
on_host() { nsenter --net="/proc/$host_pid/ns/net" "$@"; }
ip -batch - <<END
link set peer0 netns $host_pid
address add $address/24 dev nic0
address add 2001:db8::1/64 dev nic0 nodad
address add 198.19.0.1/24 dev eth0
link set nic0 up
link set eth0 up
END
on_host ip -batch - <<<$'address add 198.18.0.2/24 dev peer0\nlink set peer0 up'
ethtool -K nic0 gro on
on_host ethtool -K peer0 tso off
echo 3 >/sys/class/net/nic0/queues/tx-1/xps_cpus
echo 9 >/sys/class/net/eth0/queues/tx-3/xps_rxqs
settings >before

step "start the target"
start_target --wait-for-rpc '-m[1,2]'
rpc >/dev/null <<END
sock_impl_set_options -i posix -p 1
framework_start_init
nvmf_create_transport -t tcp -y 1
nvmf_create_subsystem $NQN -a
nvmf_subsystem_add_listener $NQN -t tcp -a $address -s $port
nvmf_subsystem_add_listener $NQN -t tcp -f ipv6 -a 2001:db8::1 -s 4421
END

step "a step that fails is rolled back"
mkdir broken
cat >broken/tc <<'END'
#!/bin/sh
case $* in "filter add"*ipv6*) echo "out of order" >&2; exit 1 ;; esac
exec /usr/sbin/tc "$@"
END
chmod +x broken/tc
PATH=$PWD/broken:$PATH expect_refusal 'Everything is rolled back' adq apply --classes software
expect_match "$refusal" 'failed: out of order' '^tc qdisc del dev nic0 root'
settings | diff before -

step "apply on the target's side, from what the target says"
adq apply --classes software
expect_match "$(settings)" 'qdisc mqprio .* root tc 2 map 0 1 0' 'queues:\(0:1\) \(2:3\)' "dst_ip $address" \
    'dst_port 4420' 'dst_ip 2001:db8::1' 'dst_port 4421' 'nic0/queues/tx-3/xps_rxqs:a' 'somaxconn:4096' \
    'rmem_max:268435456' 'busy_read:0'
expect_equal "the limit of tcp_mem, in pages" "$(cut -f3 /proc/sys/net/ipv4/tcp_mem)" \
    "$(awk '$1 == "MemTotal:" { print int($2 / 16) }' /proc/meminfo)"

step "check, with a host connected"
# Enough connections that the hash leaves no reactor without a queue.
on_host timeout "$PATIENCE_SECONDS" nvme connect -t tcp -a "$address" -s "$port" -n "$NQN" \
    --hostnqn "$HOST_NQN" --hostid "$HOST_ID" --nr-io-queues=4 --nr-write-queues=4 --nr-poll-queues=4
wait_until "check is content" adq check
expect_match "$(adq check)" '^# mismatches: 0; left out: .*steering of received packets'
expect_json "$(rpc sock_get_placement)" 'all(.reactors[]; .queues != [])'
replies=$(tc -s -j qdisc show dev nic0)
expect_json "$replies" '[.[] | select(.parent // "" | test(":[34]$")).packets] | add >= 13'

step "check names a lost filter, and apply adds only that"
tc filter del dev nic0 ingress prio 1
expect_refusal '^port 4420 has no filter' adq check
expect_match "$(adq apply --classes software)" '^tc filter add .* dst_port 4420' 'settings changed: 1$'
disconnect

step "apply on the host's side"
adq apply --side host -a 198.19.0.2 -c 1,3 --classes software
expect_match "$(settings)" 'src_ip 198.19.0.2' 'src_port 4420' 'so_priority:1' 'busy_read:1'
expect_equal "the IRQ affinities" "$(irq_affinity 0) $(irq_affinity 2) $(irq_affinity 3)" "0,2 1 3"

step "revert"
adq revert
settings | diff before -
[[ ! -e $STATE ]] || fail "$STATE is still there"
stop_target
kill "$host_pid"
