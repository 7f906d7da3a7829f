"""Three network namespaces, joined by veth pairs: the user's desk, and two machines that run a private sshd."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from harness.packages import unpacked
from harness.util import PATIENCE, require, wait_until

TARGET_ADDRESS = "198.18.3.1"
SSH_ADDRESSES = {"storage": "198.18.1.2", "client": "198.18.2.2"}
USER_ID = 1000
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")

SERVER_CONFIG = """
ListenAddress {address}:2222
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
PidFile none
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
"""
CLIENT_CONFIG = """
Host storage
    HostName {storage}
Host client
    HostName {client}
Host *
    User tester
    Port 2222
    IdentityFile {folder}/user_key
    IdentitiesOnly yes
    IdentityAgent none
    HostKeyAlias lab
    UserKnownHostsFile {folder}/known_hosts
    GlobalKnownHostsFile /dev/null
    StrictHostKeyChecking yes
"""


def _run(*argv):
    subprocess.run(argv, check=True, timeout=PATIENCE, stdout=subprocess.DEVNULL)


def _find_sshd():
    installed = Path("/usr/sbin/sshd")
    return installed if installed.exists() else unpacked("sshd", "openssh-server") / "usr/sbin/sshd"


class SshLab:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        require(IP and shutil.which("ssh"), "iproute2 and openssh-client are needed")
        private = ["unshare", "--user", "--map-root-user", "--net"]
        probe = subprocess.run([*private, "true"], timeout=PATIENCE, check=False)
        require(probe.returncode == 0, "cannot make user and network namespaces")
        sshd = _find_sshd()
        self.holders = {"desk": self._hold(private)}
        for name in SSH_ADDRESSES:
            self.holders[name] = self._hold([*self.inside("desk"), "unshare", "--net"])
        for subnet, ends in enumerate(
            [("desk", "storage"), ("desk", "client"), ("storage", "client")], start=1
        ):
            self._join(subnet, *ends)
        self._write_files()
        for name in SSH_ADDRESSES:
            self._serve(sshd, name)
        self.ssh = shlex.join([*self.inside("desk"), "ssh", "-F", f"{folder}/ssh_config"])

    def inside(self, name):
        return ["nsenter", "--target", str(self.holders[name]), "--user", "--net", "--preserve-credentials"]

    def network(self, name):
        return Path(f"/proc/{self.holders[name]}/ns/net").readlink()

    def _start(self, argv, **options):
        process = subprocess.Popen(argv, **options)
        self._stack.callback(process.wait, PATIENCE)
        self._stack.callback(process.terminate)
        return process

    def _hold(self, prefix):
        pid = self._start([*prefix, "cat"], stdin=subprocess.PIPE).pid
        wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "cat\n", "the namespace exists")
        return pid

    def _join(self, subnet, first, second):
        peer = ["peer", f"to-{first}", "netns", str(self.holders[second])]
        _run(*self.inside(first), IP, "link", "add", f"to-{second}", "type", "veth", *peer)
        for host, (name, other) in enumerate([(first, second), (second, first)], start=1):
            _run(*self.inside(name), IP, "address", "add", f"198.18.{subnet}.{host}/24", "dev", f"to-{other}")
            _run(*self.inside(name), IP, "link", "set", f"to-{other}", "up")

    def _write_files(self):
        folder = self.folder
        for key in "host_key", "user_key":
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "test", "-f", folder / key)
        (folder / "known_hosts").write_text("lab " + (folder / "host_key.pub").read_text())
        (folder / "ssh_config").write_text(CLIENT_CONFIG.format(folder=folder, **SSH_ADDRESSES))
        (folder / "passwd").write_text(f"tester:*:{USER_ID}:{USER_ID}::{folder}:/bin/bash\n")
        (folder / ".bashrc").write_text("printf 'a login script that talks'\n")

    def _serve(self, sshd, name):
        """As a made-up user without privileges, so that sshd needs no account or folder of this machine."""
        config, log = self.folder / f"{name}.config", self.folder / f"{name}.log"
        config.write_text(SERVER_CONFIG.format(folder=self.folder, address=SSH_ADDRESSES[name]))
        with_passwd = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"']
        as_user = ["unshare", "--user", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
        argv = [*self.inside(name), *with_passwd, self.folder / "passwd", *as_user, sshd, "-De", "-f", config]
        with log.open("w") as errors:
            server = self._start(argv, stderr=errors)
        wait_until(lambda: "listening" in log.read_text() or server.poll() is not None, "sshd listens")
        assert server.poll() is None, log.read_text()
