"""A container's limit, read from a stand-in for its control group."""

import pytest

from leakmagic.counters import headroom

V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700}
V2 = {"memory.max": 1000, "memory.current": 700}


@pytest.mark.parametrize(
    ("membership", "folder", "files", "room"),
    [
        ("0::/job/step", "job", {**V2, "memory.stat": "inactive_file 100\nactive_file 50"}, [450]),
        ("0::/", "", V2, [300]),
        ("0::/", "", {**V2, "memory.max": "max"}, []),
        ("4:memory:/job", "memory/job", {**V1, "memory.stat": "total_inactive_file 100\ntotal_active_file 50"}, [450]),
        (
            "4:memory:/pod/container",
            "memory",
            {**V1, "memory.limit_in_bytes": 2**63 - 4096, "memory.stat": "hierarchical_memory_limit 900"},
            [200],
        ),
    ],
)
def test_containers_limit_is_read(tmp_path, membership, folder, files, room):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (tmp_path / folder / name).write_text(f"{content}\n")

    assert headroom.container_free(tmp_path / "cgroup", tmp_path) == room
