"""Options, cores, cases and arithmetic, for machines larger than this one too."""

import pytest
from nvlane.client import Failure
from nvlane.report.cores import physical_cores, share
from nvlane.report.experiments import EXPERIMENTS, Scale
from nvlane.report.load import combine
from nvlane.report.options import Endpoint, parse
from nvlane.report.schedule import timing, turns
from nvlane.report.usage import busy_cores

NQN = "nqn.2026-01.com.example:a"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-e", "latency,speed"], "'speed' is not one of target-cores"),
        (["--rounds", "0"], "from 1 to 1000"),
        (["--seconds", "nan"], "not a number of seconds"),
        (["--peer", "/a", "--peer", "/b"], "two targets are called 'peer'"),
        (["--peer", "x=/no/such"], "/no/such is missing or not executable"),
        (["--flags", "spdk=-u"], "no target called 'spdk'"),
        (["--flags", "nvlane='-u"], "no closing quotation"),
        (["--existing", "127.0.0.1:4420"], "not ADDRESS:PORT/NQN"),
        (["--existing", f"127.0.0.1:99999/{NQN}"], "from 1 to 65535"),
        (["--existing", f"127.0.0.1:1/{NQN} b"], "without spaces or commas"),
        (["--allow-writes", "nvlane"], "no --existing target"),
        (["--without-nvlane"], "leaves no target"),
        (["--target-host=-oOption"], "is not a host"),
        (["--ssh", "false", "--target-host", "storage"], "--address must be"),
        (["--ssh", "/no/ssh", "--target-host", "a", "--initiator-host", "a"], "cannot run /no/ssh"),
        (["--address", "0.0.0.0"], "not an address that an initiator can connect to"),
        (["--target-cpus", "8000"], "has no CPU 8000"),
        (["-o", "absent/report"], "not a writable folder"),
        (["--plot", "absent.json"], "cannot read absent.json"),
    ],
)
def test_bad_input(report, flags, message):
    assert message in report.run("--no-page", *flags, status=2).errors
    assert not report.output


def test_missing_matplotlib_is_reported_before_anything_starts(report):
    report.script("nvmf_tgt", f"touch {report.folder}/started")
    assert "python3-matplotlib" in report.run(status=2, python=["-S", "-E"]).errors
    assert not (report.folder / "started").exists()


def test_an_existing_target_with_ipv6_and_a_namespace():
    target = parse(["--existing", f"k=[::1]:4421/{NQN},ns=3"]).targets[1]
    assert (target.name, target.existing, target.writable) == ("k", Endpoint("::1", 4421, NQN, 3), False)


@pytest.mark.parametrize(
    ("cores", "roles", "parts"),
    [
        ([[0], [1]], 2, [[0], [1]]),
        ([[0]], 2, [[0], [0]]),
        ([[0], [1]], 3, [[0], [1], [1]]),
        ([[0, 1]], 2, [[0], [1]]),
        ([[0], [1], [2]], 2, [[0], [1, 2]]),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], 2, [[0, 2, 1, 3], [4, 6, 5, 7]]),
    ],
)
def test_roles_share_a_core_only_when_they_must(cores, roles, parts):
    assert share(cores, roles) == parts


def test_threads_are_grouped_by_core():
    assert physical_cores([0, 1, 2, 3], {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}) == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("cores", "steps", "shortfall"),
    [(1, [1], "Not scaled"), (5, [1, 2, 4, 5], "only to 5 of 10"), (64, [1, 2, 4, 6, 8, 10], "None")],
)
def test_scaling_follows_the_cores(cores, steps, shortfall):
    experiment = EXPERIMENTS["target-cores"]
    cases = list(experiment.cases(Scale(cores, cores, 1, short=False)))
    assert sorted({case.target_cores for case in cases}) == steps
    assert len({(case.initiator_cores, case.connections_per_core) for case in cases}) == 1
    assert shortfall in str(experiment.shortfall(cases))


@pytest.mark.parametrize("cores", [1, 2, 3, 7, 64])
def test_connections_are_as_published_on_any_machine(cores):
    scale = Scale(cores, cores, 1, short=False)
    for name, per_step in ("adq", 3), ("connections", 1):
        for case in EXPERIMENTS[name].cases(scale):
            assert case.initiator_cores * case.connections_per_core == per_step * int(case.step)
            assert max(case.initiator_cores, case.target_cores) <= cores


@pytest.mark.parametrize("peers", [[], ["--peer", "/other"]])
def test_the_short_version_plans_for_about_two_minutes(peers):
    options = parse(["--short", *peers])
    count = len(list(turns(options, Scale(1, 1, 1, short=True))))
    assert 60 < count * sum(timing(options, count)) < 120


def test_machines_add_up():
    first = {"iops": 300, "ios": 3, "mean_us": 10, "p99_us": 50}
    second = {"iops": 100, "ios": 1, "mean_us": 30, "p99_us": 40}
    assert combine([first, second]) == {"iops": 400, "ios": 4, "mean_us": 15, "p99_us": 50}


def test_cpu_use_leaves_out_the_start():
    idle_then_half_busy = [(second, max(0, second - 10) / 2) for second in range(21)]
    assert busy_cores(idle_then_half_busy, seconds=10) == 0.5
    assert busy_cores([], seconds=10) is None


def test_rdma_reaches_existing_targets_and_leaves_adq_out():
    options = parse(["--transport", "RDMA", "--without-nvlane", "--existing", "192.0.2.1:4420/nqn.a"])
    assert options.targets[0].existing.transport == "rdma"
    assert set(EXPERIMENTS) - set(options.experiments) == {"adq"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "that of an RDMA device"), (["--address", "192.0.2.1", "-e", "adq"], "only TCP")],
)
def test_what_rdma_cannot_do_is_refused(flags, message):
    with pytest.raises(Failure, match=message):
        parse(["--transport", "rdma", *flags])
