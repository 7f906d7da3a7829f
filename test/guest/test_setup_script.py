"""scripts/setup.sh, run as root in the guest."""

from vm import Guest


def test_setup_never_takes_a_drive_in_use(tmp_path):
    guest = Guest(tmp_path)
    for _ in range(7):
        guest.add_drive(mib=128)
    guest.add_drive(multipath=True)
    guest.run("setup_guards", needs_target=False)


def test_setup_binds_reserves_and_resets(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive()
    guest.add_drive()
    guest.add_drive("addr=0.0,multifunction=on")
    neighbour_of_drive_3 = ["-device", "virtio-rng-pci,bus=port2,addr=0.1"]
    two_numa_nodes = []
    for node in range(2):
        two_numa_nodes += ["-object", f"memory-backend-ram,id=ram{node},size=1G"]
        two_numa_nodes += ["-numa", f"node,memdev=ram{node},cpus={node}"]
    guest.run("setup_binding", qemu=neighbour_of_drive_3 + two_numa_nodes, needs_target=False)
