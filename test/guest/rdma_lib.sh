# shellcheck shell=bash
# For scenarios over RDMA, in place of lib.sh: a soft-RoCE device rxe0 on the dummy link roce0, at $address.
# shellcheck source=test/guest/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

rdma_address() { echo "198.18.$((100 + $1)).1"; } # NUMBER

add_rdma_device() { # NUMBER
    rdma link add "rxe$1" type rxe netdev "roce$1"
    wait_until "rxe$1 has its address" grep -qs "ffff:c612:$(printf %02x $((100 + $1)))01" \
        "/sys/class/infiniband/rxe$1/ports/1/gids/"{0..3}
}

add_rdma_link() { # NUMBER
    ip link add "roce$1" mtu 9000 type dummy
    ip address add "$(rdma_address "$1")/24" dev "roce$1"
    ip link set "roce$1" up
    add_rdma_device "$1"
}

modprobe -a crc32_generic dummy rdma_rxe rdma_ucm
add_rdma_link 0
transport=rdma address=$(rdma_address 0)
