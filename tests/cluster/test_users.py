"""Several Unix users on one daemon that runs as root."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import uuid

import numpy as np
import pytest

import ptc
from tests.cluster import model_job
from tests.cluster.harness import PTCCTL, PTCD, Cluster, CtlError, accepts, wait_until

# None needs an account.
ALICE, BOB, ADMIN = 40001, 40002, 40003
STATE = {"w": np.arange(1000, dtype=np.int32)}

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and "CI" not in os.environ, reason="only root can be several users"
)


@contextlib.contextmanager
def being(uid):
    groups, gid = os.getgroups(), os.getegid()
    os.setgroups([])
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def start_as(uid, program, *arguments, groups=(), **options):
    # By descriptor, since the user may not be able to reach the build folder.
    with open(program) as file:
        command = [f"/proc/self/fd/{file.fileno()}", *map(str, arguments)]
        ids = {"user": uid, "group": uid, "extra_groups": groups}
        return subprocess.Popen(command, pass_fds=[file.fileno()], cwd="/", **ids, **options)


def ctl_at(endpoint, uid, *arguments, **options):
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_as(uid, PTCCTL, "--json", "--endpoint", endpoint, *arguments, **options) as process:
        output, error = process.communicate()
    if process.returncode != 0:
        raise CtlError(error)
    return json.loads(output)


class AlicesJob:
    def __init__(self, cluster, groups=()):
        self.cluster = cluster
        self.name = uuid.uuid4().hex
        create = ["job", "create", self.name, "--mesh", "dp=1", "--devices", "n0:0"]
        ctl_at(cluster.endpoint(), ALICE, *create, groups=groups)

    def ctl(self, uid, *arguments, node="n0"):
        return ctl_at(self.cluster.endpoint(node), uid, *arguments)

    def attach(self, uid, node="n0", **options):
        with being(uid):
            return ptc.attach(self.name, endpoint=self.cluster.endpoint(node), **options)

    def save(self):
        with self.attach(ALICE, rank=0) as worker:
            worker.save(1, STATE)
            worker.wait(1, timeout=30)

    def folder(self, uid, mode=0o700):
        """A new folder of that user, with a file `a.txt` that its mode leaves open to all."""
        folder = self.cluster.data / uuid.uuid4().hex
        folder.mkdir()
        (folder / "a.txt").write_text(f"of {uid}\n")
        for path, bits in ((folder, mode), (folder / "a.txt", 0o644)):
            os.chown(path, uid, uid)
            path.chmod(bits)
        return folder

    def add(self, uid, path, name="d"):
        return self.ctl(uid, "dataset", "add", self.name, name, path, "--global-batch", 1)

    def part(self, node="n0", name="d"):
        data = self.cluster.mount(node) / self.name / "data"
        return data / name / "current/dp-0/step-00000000.txt"


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(nodes=2, mount=True, flags=[f"--admin={ADMIN}"]) as cluster:
        for folder in (cluster.dir, cluster.data, cluster.shm):
            folder.chmod(0o755)
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.delete_jobs()


@pytest.fixture
def job(cluster):
    return AlicesJob(cluster)


@pytest.mark.parametrize(
    "command",
    [
        "job show {}",
        "job delete {}",
        "rescale {} --devices n1:0",
        "dataset add {} d /data --global-batch 1",
    ],
)
@pytest.mark.parametrize("node", ["n0", "n1"])
def test_another_user_cannot_manage_a_job(job, command, node):
    before = job.ctl(ALICE, "job", "show", job.name)
    with pytest.raises(CtlError, match=f"belongs to user {ALICE}, not to user {BOB}"):
        job.ctl(BOB, *command.format(job.name).split(), node=node)
    assert job.ctl(ALICE, "job", "show", job.name) == before


def test_only_administrators_choose_between_two_histories(job):
    with pytest.raises(CtlError, match="administrator"):
        job.ctl(ALICE, "job", "resolve", job.name, "--keep", "node")


def folder_of_group(job, gid):
    folder = job.folder(BOB, 0o770)
    os.chown(folder, BOB, gid)
    return folder


@pytest.mark.parametrize("gid", [ALICE, 50300], ids=["primary", "supplementary"])
def test_every_node_uses_files_with_the_groups_of_the_jobs_creator(cluster, gid):
    job = AlicesJob(cluster, groups=range(50000, 50301))
    folder = folder_of_group(job, gid)
    job.add(ADMIN, folder / "a.txt")
    assert job.part("n1").read_text() == f"of {BOB}\n"
    job.save()
    job.ctl(ALICE, "export", job.name, folder / "out", node="n1")
    assert {(f.stat().st_uid, f.stat().st_gid) for f in folder.glob("out/*")} == {(ALICE, ALICE)}


def test_a_job_gets_no_groups_from_other_callers(cluster):
    team = 50000
    job = AlicesJob(cluster)
    file = folder_of_group(job, team) / "a.txt"
    create = ["job", "create", "given", "--mesh=dp=1", "--devices=n0:1", f"--owner={ALICE}"]
    ctl_at(cluster.endpoint(), ADMIN, *create, groups=[team])
    for name in (job.name, "given"):
        add = ["dataset", "add", name, "d", file, "--global-batch=1"]
        with pytest.raises(CtlError, match="Permission denied"):
            ctl_at(cluster.endpoint(), ADMIN, *add, groups=[team])


def test_the_owner_and_administrators_can(job):
    def listed(uid):
        return job.name in [shown["name"] for shown in job.ctl(uid, "job", "list")["jobs"]]

    assert [listed(uid) for uid in (ALICE, BOB, ADMIN, 0)] == [True, False, True, True]
    job.save()
    job.ctl(ALICE, "rescale", job.name, "--devices", "n0:1")
    job.ctl(ADMIN, "rescale", job.name, "--devices", "n1:0")
    with job.attach(ALICE, "n1", rank=0) as worker:
        model_job.assert_same(worker.load()[1], STATE)
    job.ctl(ADMIN, "job", "delete", job.name)


def test_only_an_administrator_cordons_a_node(job):
    for command in ("cordon", "uncordon"):
        with pytest.raises(CtlError, match="only an administrator"):
            job.ctl(BOB, "node", command, "n0")


def test_only_an_administrator_creates_a_job_for_another(job):
    command = ["job", "create", "gift", "--mesh", "dp=1", "--devices", "n0:1", "--owner", ALICE]
    with pytest.raises(CtlError, match="only an administrator"):
        job.ctl(BOB, *command)
    assert job.ctl(ADMIN, *command)["owner_uid"] == ALICE
    job.ctl(ALICE, "job", "delete", "gift")


def test_another_user_cannot_attach_or_open_the_daemons_files(job, cluster):
    job.save()
    for options in ({"rank": 0}, {"read_only": True}):
        with pytest.raises(ptc.Error, match="belongs to"):
            job.attach(BOB, **options)
    assert job.ctl(ALICE, "job", "show", job.name)["generation"] == 1
    job.add(ALICE, job.folder(ALICE))
    files = [*cluster.shm.glob("*/*/*"), *cluster.dir.glob("catalog.db*")]
    files += [path for path in (cluster.dir / "n0").rglob("*") if path.is_file()]
    assert {".block", ".index", ".db"} <= {path.suffix for path in files}
    with being(BOB):
        assert [path for path in files if os.access(path, os.R_OK, effective_ids=True)] == []


@pytest.mark.parametrize("node", ["n0", "n1"])
def test_only_the_owner_enters_a_jobs_folder_in_the_mount(job, node):
    job.add(ALICE, job.folder(ALICE))
    with being(ALICE):
        assert job.part(node).read_text() == f"of {ALICE}\n"
    # Even with every name on the way in the kernel's cache.
    with being(BOB), pytest.raises(PermissionError):
        job.part(node).read_text()


def test_a_dataset_has_only_files_that_the_jobs_owner_can_read(job, cluster):
    closed = job.folder(BOB)
    private = job.folder(BOB, 0o755) / "a.txt"
    private.chmod(0o600)
    roots = job.folder(0, 0o750)
    link = job.folder(ALICE) / "link.txt"
    link.symlink_to(closed / "a.txt")
    for path in (closed, closed / "a.txt", closed / "*", private, roots / "a.txt", link):
        for caller in (ALICE, 0):
            with pytest.raises(CtlError, match=r"Permission denied|matches nothing"):
                job.add(caller, path)

    # Nor through the descriptor that the daemon holds for Bob.
    bobs = f"bobs-{job.name}"
    job.ctl(BOB, "job", "create", bobs, "--mesh", "dp=1", "--devices", "n0:1")
    job.ctl(BOB, "dataset", "add", bobs, "d", closed, "--global-batch", 1)
    (cluster.mount() / bobs / "data/d/current/dp-0/step-00000000.txt").read_text()
    descriptors = f"/proc/{cluster.daemons['n0'].pid}/fd"
    numbers = os.listdir(descriptors)
    (held,) = (n for n in numbers if os.path.realpath(f"{descriptors}/{n}") == f"{closed}/a.txt")
    with pytest.raises(CtlError, match=r"by its own name|Permission denied|leads outside"):
        job.add(ALICE, f"/proc/self/fd/{held}")


def test_a_file_that_was_closed_to_the_owner_comes_from_no_node(job, cluster):
    folder = job.folder(BOB, 0o755)
    job.add(ALICE, folder)
    # Both daemons have it open for root's job.
    roots = f"roots-{job.name}"
    cluster.create_job(roots, "dp=1", "n0:1")
    cluster.ctl("dataset", "add", roots, "d", folder, "--global-batch", 1)
    for node in ("n0", "n1"):
        (cluster.mount(node) / roots / "data/d/current/dp-0/step-00000000.txt").read_text()
    folder.chmod(0o700)
    for node in ("n0", "n1"):
        with being(ALICE), pytest.raises(OSError, match="Input/output error"):
            job.part(node).read_text()


def test_one_users_connections_are_limited_and_leave_room_for_others(job, cluster):
    path = cluster.endpoint().removeprefix("unix:")
    with contextlib.ExitStack() as held:
        with being(BOB):
            for _ in range(256):
                held.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        with pytest.raises(ptc.Error, match="has 256 connections to ptcd, which is the limit"):
            job.attach(BOB, rank=0)
        job.save()

    def let_in():
        with contextlib.suppress(CtlError):
            return job.ctl(BOB, "node", "list")

    wait_until(let_in, "Bob's connections to end")


def test_a_users_own_daemon_serves_only_its_administrators(cluster):
    home = cluster.shm / "home"
    home.mkdir()
    os.chown(home, ALICE, ALICE)
    flags = [f"--dir={home}/own", f"--shm-dir={home}", "--mount=none", "--node=n0"]
    endpoint = f"unix:{home}/own/ptcd.sock"
    create = ["job", "create", "job", "--mesh", "dp=1", "--devices", "n0:0"]
    with start_as(ALICE, PTCD, *flags, f"--admin={ADMIN}") as daemon:
        try:
            wait_until(lambda: accepts(socket.AF_UNIX, endpoint[5:]), "the daemon")
            with pytest.raises(CtlError, match=f"does not serve user {BOB}"):
                ctl_at(endpoint, BOB, *create)
            with pytest.raises(CtlError, match="run it as root"):
                ctl_at(endpoint, ADMIN, *create, "--owner", BOB)
            assert ctl_at(endpoint, ADMIN, *create)["owner_uid"] == ALICE
            with being(BOB), pytest.raises(ptc.Error, match="does not serve"):
                ptc.attach("job", rank=0, endpoint=endpoint)
        finally:
            daemon.terminate()
    shutil.rmtree(home)


def test_checkpoints_are_read_and_written_as_the_jobs_owner(job, cluster):
    own, closed = job.folder(ALICE, 0o700), job.folder(BOB, 0o700)
    job.save()
    job.ctl(0, "export", job.name, own / "out")
    assert (own / "out/model.safetensors").stat().st_uid == ALICE
    with pytest.raises(CtlError, match="Permission denied"):
        job.ctl(0, "export", job.name, closed / "out")

    create = ["job", "create", "second", "--mesh=dp=1", "--devices=n1:5", "--durable"]
    with pytest.raises(CtlError, match="Permission denied"):
        job.ctl(BOB, *create, own / "durable")
    job.ctl(BOB, *create, closed / "durable")
    with pytest.raises(CtlError, match="Permission denied"):
        job.ctl(BOB, "import", "second", own / "out")
    shutil.copy(own / "out/model.safetensors", closed)
    job.ctl(BOB, "import", "second", closed)
    wait_until(lambda: job.ctl(BOB, "job", "show", "second")["durable_step"] == 0, "the folder")
    assert {path.stat().st_uid for path in (closed / "durable").rglob("*")} == {BOB}
