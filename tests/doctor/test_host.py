import psutil

from mtflms.doctor import host

GIB = 1 << 30
MEMINFO = f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\n"


def kernel(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_v2_takes_the_tightest_ancestor_and_counts_cached_files_as_free(tmp_path):
    files = {
        "proc/meminfo": MEMINFO,
        "proc/vmstat": "pgfault 9\noom_kill 7",
        "proc/self/cgroup": "0::/job/step",
        "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/memory.events": "oom 3\noom_kill 2",
        "sys/fs/cgroup/job/memory.max": 8 * GIB,
        "sys/fs/cgroup/job/memory.current": 7 * GIB,
        "sys/fs/cgroup/job/memory.stat": f"anon {5 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
    }
    assert host.memory(kernel(tmp_path, files)) == host.Memory(64 * GIB, 3 * GIB, 8 * GIB)
    assert host.oom_kills(tmp_path) == host.OomKills(in_cgroup=2, on_machine=7)


def test_v1_in_a_container_that_mounts_only_its_own_group(tmp_path):
    files = {
        "proc/meminfo": MEMINFO,
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n0::/",
        "proc/self/mountinfo": "37 36 0:33 /docker/a1 /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "40 36 0:36 /docker/a1 /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 1",
    }
    assert host.memory(kernel(tmp_path, files)) == host.Memory(64 * GIB, 2 * GIB, 4 * GIB)
    assert host.oom_kills(tmp_path) == host.OomKills(in_cgroup=1, on_machine=None)
    kernel(tmp_path, {"sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712})
    assert host.memory(tmp_path) == host.Memory(64 * GIB, 40 * GIB, None)


def test_without_proc_the_machine_still_has_memory(tmp_path):
    assert host.memory(tmp_path).total_bytes == psutil.virtual_memory().total
    assert 0 < host.available_ram_bytes() <= psutil.virtual_memory().total
