from benchmarks import bench_guard, bench_watch, gpu, workloads


def test_the_table_of_make_gpu(device, monkeypatch):
    monkeypatch.setattr(bench_guard, "WORKLOADS", {"MLP": (workloads.mlp, 1.08, 12, 1)})
    monkeypatch.setattr(bench_watch, "WORKLOADS", {"MLP": (workloads.mlp, 1.25, 2, 1)})
    _, tests, *rows = gpu.table(device, "3 passed")
    cells = [[cell.strip() for cell in row.split("|")] for row in rows]
    assert "3 passed" in tests
    assert [cells[i][1] for i in (0, 1, -1)] == ["MLP: watched", "MLP: guarded", "MLP: time to explain a fault"]
    assert all(float(row[3]) > 0 and not row[5] for row in cells)  # the limits are the CPU's
