"""--wait-for-rpc, and which methods work before and after framework_start_init."""

import select

import pytest
from harness.rpc import METHOD_NOT_FOUND, WRONG_STATE, RpcError, request

STARTUP = {
    "framework_start_init", "nvmf_set_config", "nvmf_set_max_subsystems", "nvmf_set_crdt",
    "sock_impl_set_options", "sock_set_default_impl", "bdev_set_options", "iobuf_set_options",
    "accel_set_options",
}  # fmt: skip
BOTH = {
    "rpc_get_methods", "spdk_get_version", "framework_wait_init", "framework_set_scheduler",
    "sock_impl_get_options", "sock_get_default_impl", "bdev_nvme_set_options", "log_set_level",
    "log_get_level", "log_set_print_level", "log_get_print_level", "log_set_flag", "log_clear_flag",
    "log_get_flags", "framework_upgrade",
}  # fmt: skip
RUNTIME = {
    "framework_get_config", "framework_get_subsystems", "framework_get_reactors", "thread_get_stats",
    "spdk_kill_instance", "nvmf_create_transport", "nvmf_get_transports", "nvmf_create_subsystem",
    "nvmf_delete_subsystem", "nvmf_get_subsystems", "nvmf_get_stats", "nvmf_subsystem_add_ns",
    "nvmf_subsystem_remove_ns", "nvmf_subsystem_add_listener", "nvmf_subsystem_remove_listener",
    "nvmf_subsystem_add_host", "nvmf_subsystem_remove_host", "nvmf_subsystem_allow_any_host",
    "nvmf_subsystem_get_controllers", "nvmf_subsystem_get_qpairs", "nvmf_subsystem_get_listeners",
    "bdev_malloc_create", "bdev_malloc_delete", "bdev_null_create", "bdev_null_delete", "bdev_null_resize",
    "bdev_aio_create", "bdev_aio_delete", "bdev_aio_rescan", "bdev_get_bdevs", "bdev_get_iostat",
    "bdev_reset_iostat", "bdev_wait_for_examine", "bdev_nvme_attach_controller",
    "bdev_nvme_detach_controller", "bdev_nvme_get_controllers",
    "bdev_nvme_get_controller_health_info", "bdev_nvme_set_hotplug",
}  # fmt: skip


def test_each_state_lists_and_takes_its_own_methods(start_target):
    target = start_target("--wait-for-rpc")
    assert STARTUP | BOTH | RUNTIME <= set(target.rpc("rpc_get_methods"))
    assert set(target.rpc("rpc_get_methods", current=True)) & (STARTUP | BOTH | RUNTIME) == STARTUP | BOTH
    error = target.rpc_error("nvmf_create_transport", trtype="tcp")
    assert error.code == WRONG_STATE and "framework_start_init" in error.message

    assert target.rpc("framework_start_init") is True
    assert set(target.rpc("rpc_get_methods", current=True)) & (STARTUP | BOTH | RUNTIME) == BOTH | RUNTIME
    error = target.rpc_error("sock_impl_set_options", impl_name="posix")
    assert error.code == WRONG_STATE and "--wait-for-rpc" in error.message
    assert target.rpc_error("framework_start_init").code == WRONG_STATE


def test_wait_init_answers_once_another_client_has_started_the_target(start_target):
    target = start_target("--wait-for-rpc")
    with target.rpc_connection() as waiting:
        waiting.send(request("framework_wait_init"))
        assert not select.select([waiting.sock], [], [], 0.1)[0]
        target.rpc("framework_start_init")
        assert waiting.receive()["result"] is True


def test_a_target_that_was_never_started_exits_cleanly(start_target):
    target = start_target("--wait-for-rpc")
    target.stop()
    assert target.process.returncode == 0


def test_socket_options_take_old_and_new_forms_and_keep_the_rest(start_target):
    target = start_target("--wait-for-rpc")
    target.rpc("sock_impl_set_options", impl_name="posix", recv_buf_size=65536, enable_placement_id=2)
    assert target.rpc("sock_impl_get_options", impl_name="posix")["enable_placement_id"] == 2
    target.rpc(
        "sock_impl_set_options", impl_name="posix", enable_placement_id=True, enable_zerocopy_send=False
    )
    options = target.rpc("sock_impl_get_options", impl_name="posix")
    assert (options["recv_buf_size"], options["enable_placement_id"]) == (65536, 1)
    assert options["enable_zerocopy_send_server"] is False
    assert "carrier" in target.rpc_error("sock_set_default_impl", impl_name="carrier").message


def test_settings_for_things_that_nvlane_lacks_are_accepted_and_logged(start_target):
    calls = [
        ("accel_set_options", {"task_count": 4096}),
        ("iobuf_set_options", {"small_pool_count": 4096}),
    ]
    lines = start_target(startup=calls).log().splitlines()
    for method, (option,) in calls:
        assert any("no effect" in line and (method in line or option in line) for line in lines)


def test_the_subsystem_limit_holds(start_target):
    target = start_target(startup=[("nvmf_set_max_subsystems", {"max_subsystems": 3})])
    with pytest.raises(RpcError, match="max_subsystems"):
        for _ in range(4):
            target.export()
    assert len(target.rpc("nvmf_get_subsystems")) in (3, 4)  # discovery may or may not count


def test_rpcs_allowed_hides_all_other_methods(start_target):
    target = start_target("--rpcs-allowed", "rpc_get_methods,spdk_get_version")
    assert sorted(target.rpc("rpc_get_methods")) == ["rpc_get_methods", "spdk_get_version"]
    assert target.rpc_error("bdev_get_bdevs").code == METHOD_NOT_FOUND
