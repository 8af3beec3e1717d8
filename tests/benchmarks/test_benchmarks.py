"""The benchmark commands work. Their speeds are not judged here."""

from tests.benchmarks import chaos, report, speed


def test_a_short_chaos_run_breaks_no_promise():
    result = chaos.run(chaos.parse_arguments(["--requests", "400", "--clients", "32"]))
    assert result["faults"]
    assert {"crashing, failed", "oversized, refused"} <= result["outcomes"].keys()
    assert chaos.broken_promises(result) == [], result


def test_the_speed_benchmark_compares_running_servers(server, capsys):
    servers = [f"--server={label}={server.url},{server.script()}" for label in ("ours", "theirs")]
    speed.main([*servers, "--rounds", "1", "--workloads", "solo", "crowd"])
    rows = [
        line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")
    ]
    assert [row[0] for row in rows] == ["| Workload", "| ---", "| solo", "| crowd"]
    assert float(rows[2][3].split()[0]) > 0


def test_a_ratio_above_one_means_faster():
    assert report.ratios("solo", [120], [100]) == [1.2]
    assert report.ratios("cold", [0.5], [1.0]) == [2.0]


def test_the_interval_of_a_median_has_the_sign_tests_ranks():
    found = {count: report.interval(range(1, count + 1)) for count in (1, 5, 8, 9, 15, 25)}
    assert found == {1: (1, 1), 5: (1, 5), 8: (1, 8), 9: (2, 8), 15: (4, 12), 25: (8, 18)}


def test_runs_of_one_workload_add_their_rounds():
    runs = [
        {"solo": {"ours": [1], "theirs": [2]}},
        {"solo": {"theirs": [4], "ours": [3]}, "cold": {"ours": [5]}},
    ]
    assert report.pooled(runs) == {
        "solo": {"ours": [1, 3], "theirs": [2, 4]},
        "cold": {"ours": [5]},
    }
