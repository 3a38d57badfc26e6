"""Projects that share a folder, and the ranks of a distributed run, keep their own goldens."""

import os
import socket
import subprocess
import sys

import pytest

from pytest_numgold import load_golden


@pytest.fixture
def two_projects(project):
    for name in "ab":
        project.ini("golden_dir = ../goldens", name)
        project.write(f"def test_array(): assert_golden({name!r})", f"{name}/test_it.py")
        project.record(name)
    return project


def test_projects_with_tests_of_one_name_do_not_overwrite_each_other(two_projects):
    for name in "ab":
        two_projects.run(name, "--golden-strict").expect("1 bitwise", passed=1)


def test_a_project_prunes_only_its_own(two_projects):
    two_projects.write("def test_other(): pass", "a/test_it.py")
    two_projects.run("a", "--prune-goldens").expect("deleted test_it.py::test_array", passed=1)
    assert list(load_golden(two_projects.path()).values()) == ["b"]
    two_projects.run("b").expect("1 bitwise", passed=1)


@pytest.mark.parametrize("variable", ["RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"])
def test_each_rank_has_its_own_entry(project, variable):
    project.without_settings()
    project.write(f"def test_array(): assert_golden(knob({variable!r}) + knob('SHIFT'))")
    for rank in (1, 0, 2):
        run = project.record("--prune-goldens", **{variable: rank})
        run.expect("not calibrated, since a probe can't take a rank's place")
    for rank in range(3):
        project.run("--golden-strict", **{variable: rank}).expect("1 bitwise", passed=1)
    project.run(SHIFT=-1, **{variable: 1}).expect(failed=1)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.slow
@pytest.mark.thorough
def test_two_processes_of_a_gloo_group(project):
    project.write("""
        import torch, torch.distributed as dist

        def test_array():
            dist.init_process_group("gloo")
            shard = torch.arange(99.0) + dist.get_rank()
            assert_golden(shard, "shard")
            dist.all_reduce(shard)
            if dist.get_rank() == 0:
                assert_golden(shard, "total")
            dist.destroy_process_group()
    """)

    def launch(*flags):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        command = [sys.executable, "-m", "pytest", "-p", "numgold", "--golden-strict", *flags]
        variables = os.environ | group | {"GLOO_SOCKET_IFNAME": "lo"}
        ranks = [subprocess.Popen(command, env=variables | {"RANK": rank}) for rank in "01"]
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]

    launch("--regen-goldens", "--prune-goldens")
    recorded = project.stored()
    firsts = {name: array[0] for name, array in load_golden(project.path()).items()}
    assert firsts == {"shard": 0, "shard (rank 1)": 1, "total": 1}
    launch("--prune-goldens")
    assert project.stored() == recorded
