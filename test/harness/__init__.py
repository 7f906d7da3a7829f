"""Test support for nvlane, on the standard library alone.

| Module   | Job                                                           |
|----------|---------------------------------------------------------------|
| target   | starts, configures, observes and stops the daemon             |
| rpc      | JSON-RPC over the daemon's Unix socket                        |
| host     | a strict NVMe/TCP host: Connection, Queue, Controller         |
| pdu      | NVMe/TCP PDU builders and CRC32C                              |
| nvme     | command builders, status codes and data structures            |
| workload | seeded I/O that is checked against a model of the disk        |
| fleet    | thousands of subsystems at once                               |
| trap     | holds or fails the daemon's own system calls                  |
| scripted | a strict NVMe/TCP target that can also send nonsense          |
| remote   | attaches a target to the daemon                               |
| monitoring | reads the statistics and the metrics                        |
| util     | prerequisites, polling and free ports                         |

Environment: NVL_BUILD (build directory), NVL_TGT_ARGS (extra daemon flags), NVL_SOCK_IMPL (socket
implementation), NVL_SANITIZED (1 for a sanitizer build), NVL_SPDK_RPC (path of SPDK's client) and CI
(a missing prerequisite fails the test instead of skipping it).
"""
