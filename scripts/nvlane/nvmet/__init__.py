"""rpc.py import_nvmet: taking over a kernel target from nvmetcli's JSON.

`saved` reads the file, `machine` looks at the disks and the kernel, `plan` turns both into calls, `live`
checks those against the running target and makes them, and `command` is the command line.
"""
