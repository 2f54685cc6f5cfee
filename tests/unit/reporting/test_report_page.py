"""The HTML report."""

from support.reports import get_best_entries, get_texts, parse_page
from support.synthetic_runs import build_peaks, build_record, save_runs


def test_page_has_every_section_despite_nan_score(tmp_path, run_report):
    save_runs(
        tmp_path,
        build_record(),
        build_record(score=float("nan"), method="lst"),
        build_record(method="lst", seed=1),
        step_count=20,
    )
    run_report("--html", tmp_path / "new" / "page.html", "--output", tmp_path / "table.txt")
    assert "Published, not measured here" in (tmp_path / "table.txt").read_text(encoding="utf-8")
    assert not (tmp_path / "report.html").exists()
    html = parse_page(tmp_path / "new" / "page.html")
    assert get_texts(html, ".//h3") == ["CoLA", "All scores", "Learning curves", "Memory per device"]
    assert get_best_entries(html) == (["sherl 60.0"], ["sherl 3.00 MiB/1000"])
    assert "Not ranked, for lack of a score: lst." in get_texts(html, "body")[0]
    assert not [node for node in html.iter() if "src" in node.attrib or "nan" in str(node.attrib)]


def test_page_shows_best_score_and_least_memory_of_trained_methods(tmp_path, run_report):
    for method, score, peak in (("frozen", 50, 2.1), ("lora", 72, 8), ("sherl", 70, 2.5), ("unipt", 72.04, 3)):
        changes = {"method": method, "memory": build_peaks(peak), "trainable_params": 17 * (method != "frozen")}
        save_runs(tmp_path, build_record("cola", score - 1, **changes), build_record("sst2", score + 1, **changes))
    save_runs(
        tmp_path,
        *(build_record(task, 99, method="lst", scored_count=10, memory=build_peaks(5)) for task in ("cola", "sst2")),
    )
    run_report()
    html = parse_page(tmp_path / "report.html")
    assert get_best_entries(html) == (["unipt 72.0", "lora 72.0"], ["sherl 2.50 MiB/1000"])
    assert get_texts(html, ".//thead//th") == [
        *("Method", "Params %", "Train memory", "Test memory", "CoLA", "SST-2", "Avg", "Seeds")
    ]
    assert get_texts(html, ".//td[@class='best']") == ["2.50"]  # no predictions support a best score


def test_row_with_missing_task_is_ranked_on_common_tasks(tmp_path, run_report):
    save_runs(tmp_path, *(build_record(task, method=method) for task in ("cola", "rte") for method in ("lora", "lst")))
    save_runs(tmp_path, build_record("rte", 70, memory=build_peaks(2.5)))
    run_report()
    html = parse_page(tmp_path / "report.html")
    assert get_texts(html, ".//div[@class='ranking']/h3") == ["Mean of CoLA, RTE", "RTE"]
    assert [entries[-1] for entries in get_best_entries(html)] == ["sherl 70.0", "sherl 2.50 MiB/1000"]


def test_cpu_and_gpu_peaks_are_ranked_separately(tmp_path, run_report):
    save_runs(
        tmp_path,
        build_record(),
        build_record(method="lora", memory=build_peaks(9)),
        build_record(method="lst", memory=build_peaks(4, cpu=True)),
    )
    run_report()
    assert get_best_entries(parse_page(tmp_path / "report.html"))[1] == ["lst 4.00† MiB/1000", "sherl 3.00 MiB/1000"]


def test_page_draws_evaluation_curves(tmp_path, run_report):
    save_runs(tmp_path, run := build_record(), step_count=4)
    (tmp_path / run.run_id / "evaluations.csv").write_text("step,split,score,loss\n2,dev,40,0.7\n4,dev,60,\n")
    run_report()
    html = parse_page(tmp_path / "report.html")
    assert get_texts(html, ".//figcaption") == ["CoLA: training loss", "CoLA: dev score", "CoLA: dev loss"]
    assert html.findall(".//figure//polyline")[1].get("points").split()[:2] == ["500,1000", "1000,0"]
