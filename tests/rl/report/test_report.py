import io
import json
import math
import re
import subprocess
import sys
from functools import partial
from itertools import pairwise

import matplotlib
import pytest
from matplotlib.figure import Figure
from PIL import Image

from nibble.core.errors import InputError
from nibble.envs.mario.report import draw_endings, endings_by_level
from nibble.envs.reporting import report_of
from nibble.rl.report import replays
from nibble.rl.report.curves import Curve, draw_curves, look
from nibble.rl.report.env_charts import periods_of
from nibble.rl.report.metric_charts import draw_plot, plots
from nibble.rl.report.page import write_report
from nibble.rl.report.stored_run import read_runs
from nibble.rl.watch.display import StepDisplay, print_summary
from tests.support.local import run_on
from tests.support.reports import HOSTILE, Page, dropped, episode, mario, new_run, page_of, run_with

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture
def report(tmp_path):
    return partial(page_of, tmp_path)


def evaluate(folder, name, colour):
    """Gives the GIF."""
    folder.write_episodes(f"{name}-eval", [episode(f"played in {name}")])
    Image.new("RGB", (4, 4), colour).save(file := io.BytesIO(), "GIF")
    folder.video_path(name).write_bytes(file.getvalue())
    return file.getvalue()


def figure_of(title, *folders):
    runs = read_runs([folder.path for folder in folders])
    return draw_plot(next(plot for section in plots(runs).values() for plot in section if plot.title == title), runs)


def endings_of(folder):
    return endings_by_level(list(periods_of(read_runs([folder.path])[0], 0)))


def lines_in(figure):
    """By the label of their panel."""
    return {
        axes.get_xlabel(): [(line.get_linestyle(), list(zip(*line.get_data(), strict=True))) for line in axes.lines]
        for axes in figure.axes
    }


def test_the_report_of_a_real_run_draws_what_the_loop_stored(tmp_path, report):
    keys = ("dapo.steps=3", "dapo.kl=0.01", "eval={episodes: 2, every: 2, at_start: true}")
    with run_on(tmp_path / "run", *keys) as (_, folder, train):
        train()
    rows = [json.loads(line) for line in (folder.path / "metrics.jsonl").read_text().splitlines()]

    def stored(metric):
        return [(row["step"], row[metric]) for row in rows]

    evaluations = [(0, rows[0]["start_eval/reward"]), (2, rows[1]["eval/reward"]), (3, rows[2]["eval/reward"])]
    for title, lines in {
        "Reward": [("-", stored("rollout/raw_reward")), ("--", evaluations)],
        "Log-probability": [("-", stored("rollout/log_probs"))],
        "Entropy": [("-", stored("train/entropy"))],
        "KL from the reference": [("-", stored("train/kl"))],
        "Constant groups": [("-", stored("rollout/constant_groups")), ("--", stored("rollout/identical_groups"))],
        "Gap between trainer and engine": [("-", stored(GAP))],
        "Routed experts": [("-", stored("adapter/experts/b_norm")), ("--", stored("adapter/experts/a_norm"))],
    }.items():
        assert lines_in(figure_of(title, folder)) == {"DAPO step": lines}, title
    page = report(folder)
    assert list(page.sections)[1:] == [
        *("Summary", "Learning", "Health", "Adapter norms", "Where the time went", "Episodes")
    ]
    assert len(page.all("svg")) == 2 + 6 + 5
    drawn = {f"training at DAPO step {row['step']}": row["rollout/drawn_groups"] for row in rows}
    assert {title: len({one["group"] for one in page.episodes(title)}) for title in drawn} == drawn
    assert len(page.episodes("evaluation at DAPO step 3")) == 2
    assert "evaluation" in page.sections["Where the time went"]


def test_the_svg_holds_the_stored_values(tmp_path, report):
    rewards = [0.25, 1.25, 0.5, 1.0]
    page = report(run_with(tmp_path / "run", dapo=[{"rollout/raw_reward": reward} for reward in rewards]))
    (line,) = (path for path in page.all("path") if "clip-path" in path and look(0).colour in path["style"])
    heights = [float(y) for y in re.findall(r"[ML] \S+ (\S+)", line["d"])]
    assert [(y - heights[0]) / (heights[1] - heights[0]) + 0.25 for y in heights] == pytest.approx(rewards, abs=1e-4)


def test_each_stage_begins_at_the_evaluation_before_it(tmp_path, report):
    sft = [
        {"train/loss": 3.0, "start_eval/reward": 0.1, "start_eval/is_success": 0.0},
        {"train/loss": 2.0, "val/loss": 2.5, "eval/reward": 0.5, "eval/is_success": 0.25},
    ]
    dapo = [
        {"train/loss": -0.1, "rollout/raw_reward": 0.6, "eval/reward": 0.7, "eval/is_success": 0.5},
        {"train/loss": -0.2, "rollout/raw_reward": 0.8, "eval/reward": 0.9, "eval/is_success": 0.75},
    ]
    folder = run_with(tmp_path / "run", "dapo.steps=9", sft=sft, dapo=dapo)
    assert lines_in(figure_of("Reward", folder)) == {
        "SFT step": [("--", [(0, 0.1), (2, 0.5)])],
        "DAPO step": [("-", [(1, 0.6), (2, 0.8)]), ("--", [(0, 0.5), (1, 0.7), (2, 0.9)])],
    }
    assert lines_in(figure_of("SFT loss", folder)) == {"SFT step": [("-", [(1, 3), (2, 2)]), ("--", [(2, 2.5)])]}
    rows = report(folder).rows
    assert rows["DAPO steps"] == ["2 of at most 9"]
    assert rows["Evaluated at"] == ["the start → SFT step 2 → DAPO step 2"]
    assert rows["Evaluation: flag rate"] == ["0% → 25% → 75%"]


def test_sft_has_a_reward_panel_only_for_what_dapo_does_not_repeat(tmp_path):
    both = run_with(tmp_path / "both", sft=[{"eval/reward": 0.5}], dapo=[{}])
    cloned = run_with(tmp_path / "cloned", sft=[{"eval/reward": 0.25}])
    assert lines_in(figure_of("Reward", both)) == {"DAPO step": [("--", [(0, 0.5)])]}
    assert lines_in(figure_of("Reward", both, cloned))["SFT step"] == [("--", [(1, 0.5)]), ("--", [(1, 0.25)])]


def test_sections_with_no_data_are_left_out(tmp_path, report):
    cloned = report(run_with(tmp_path / "cloned", "dapo=null", sft=[{"train/loss": 2.0}]))
    assert (list(cloned.sections)[1:], len(cloned.all("svg"))) == (["Summary", "Learning"], 1)
    loading = run_with(tmp_path / "loading")
    for name in ("recipe.yaml", "metrics.jsonl"):
        (loading.path / name).unlink()
    assert list((page := report(loading)).sections)[1:] == ["Summary"]
    assert "not finished a step" in page.sections["Summary"]


def test_only_mario_has_flags_and_deaths(tmp_path, report):
    folder = run_with(tmp_path / "run", "env={id: Maze-v0}", dapo=[{"env/is_success": 0.5}])
    folder.write_episodes("dapo-000001", [mario("1-1", "dead", 300)])
    page = report(folder)
    assert "Success rate" in page.sections["Learning"]
    assert "Where Mario dies" not in page.sections


MAZE_REPORT = """
from nibble.envs.reporting import EnvChart, EnvReport

def charts(periods):
    rooms = [[outcome.info["rooms"] for outcome in period.outcomes] for period in periods]
    rows = [(period, [max(seen)]) for period, seen in zip(periods, rooms)]
    yield EnvChart("Rooms seen", lambda figure: figure.subplots().hist(rooms), ["most"], rows)

REPORT = EnvReport("exit rate", "In the maze", charts=charts)
"""


@pytest.fixture
def installed_maze(tmp_path, monkeypatch):
    (package := tmp_path / "site/maze-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: maze\nVersion: 1\n")
    entries = "acme/Maze = maze_report:REPORT\nacme/Lost = maze_report:ABSENT\nacme/Odd = maze_report:charts"
    (package / "entry_points.txt").write_text(f"[nibble.reports]\n{entries}\n")
    (tmp_path / "site/maze_report.py").write_text(MAZE_REPORT)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    report_of.cache_clear()
    sys.modules.pop("maze_report", None)


@pytest.mark.usefixtures("installed_maze")
def test_an_installed_environment_brings_its_label_and_its_chart(tmp_path, report):
    maze = run_with(tmp_path / "maze", "env={id: 'acme:acme/Maze-v2'}", dapo=[{"env/is_success": 0.5}])
    maze.write_episodes("dapo-000001", [episode("left", info={"rooms": count}) for count in (3, 8)])
    page = report(maze)
    assert "Exit rate" in page.sections["Learning"] and "Rooms seen" in page.sections["In the maze"]
    assert (page.rows[""], page.rows["late"]) == (["most"], ["8.0"])
    other = run_with(tmp_path / "other", dapo=[{"env/is_success": 0.5}])
    other.write_episodes("dapo-000001", [mario("1-1", "dead", 300)])
    page = report(other, maze)
    assert "Success rate" in page.sections["Learning"]
    assert (page.rows["● other: late"], page.rows["■ maze: late"]) == (["1", "100%", "0%", "0%"], ["8.0"])


@pytest.mark.usefixtures("installed_maze")
@pytest.mark.parametrize(("name", "message"), [("Lost", "cannot load maze_report:ABSENT"), ("Odd", "not an EnvReport")])
def test_a_broken_entry_point_is_named(tmp_path, report, name, message):
    with pytest.raises(InputError, match=message):
        report(run_with(tmp_path / "run", f"env.id=acme/{name}-v0", dapo=[{}]))


@pytest.mark.parametrize("env_id", ["{folder}/mine.py:Maze", "mine:Maze-v0"])
def test_a_report_runs_no_code_that_the_recipe_names(tmp_path, report, monkeypatch, env_id):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = run_with(tmp_path / "run", f"env.id={env_id.format(folder=tmp_path)}", dapo=[{"env/is_success": 0.5}])
    assert "Success rate" in report(folder).sections["Learning"]


@pytest.mark.parametrize(("env_id", "label"), [("nibble/Mario-v0", "flag rate"), ("Maze-v0", "success rate")])
def test_the_terminal_has_the_environments_label_too(tmp_path, capsys, caplog, monkeypatch, env_id, label):
    monkeypatch.setattr("nibble.rl.watch.display.log.handlers", [caplog.handler])
    caplog.set_level("INFO", "nibble")
    row = {"stage": "dapo", "step": 1, "rollout/raw_reward": 1, "rollout/kept_groups": 1, "perf/step_time": 1}
    rows = [row | {"env/is_success": 0.25}]
    StepDisplay(env_id).show(rows, 1, is_last=True)
    print_summary(rows, tmp_path, None, env_id)
    assert f"{label} 25%" in caplog.text and re.search(f"{label} +25%", capsys.readouterr().out)


def test_several_runs_are_overlaid_and_told_apart(tmp_path, report):
    folders = [
        run_with(tmp_path / "a/run", "dapo.lr=0.01", dapo=[{"rollout/raw_reward": 1.0}]),
        run_with(tmp_path / "b/run", "dapo.lr=0.02", "sft=null", dapo=[{"rollout/raw_reward": 2.0}]),
        run_with(tmp_path / "b/idle", "dapo.lr=0.02"),
    ]
    page = report(*folders, folders[0])
    assert page.rows[""] == ["● a/run", "■ b/run", "▲ idle"]
    assert (page.rows["dapo.lr"], page.rows["sft"]) == (["0.01", "0.02", "0.02"], ["(set)", "null", "(set)"])
    assert not {"run_dir", "seed", "sft.lr"} & set(page.rows)
    lines = figure_of("Reward", *reversed(folders)).axes[0].lines
    assert [(line.get_color(), *line.get_ydata()) for line in lines] == [(look(1).colour, 2), (look(2).colour, 1)]
    assert len({look(index) for index in range(35)}) == 35


def test_stored_strings_stay_text(tmp_path, report):
    line = {"rollout/raw_reward": 1.0, "eval/reward": 1.0, f"eval/{HOSTILE}": math.nan}
    folders = [run_with(tmp_path / name, dapo=[line]) for name in ("plain", "named")]
    folder = folders[1]
    folder.path = folder.path.rename(tmp_path / (name := '<img src=x onerror="alert(1)">'))
    (folder.path / "recipe.yaml").write_text(json.dumps({"env": {"id": "nibble/Mario-v0", "args": {HOSTILE: HOSTILE}}}))
    (folder.path / "changes.jsonl").write_text(json.dumps({"stage": "sft", "step": 1, "changes": [HOSTILE]}) + "\n")
    fields = {"info": {"distance": 9}, "labels": {"level": HOSTILE}, "system": f"system {HOSTILE}"}
    played = episode(f"reply {HOSTILE}", "\x00\x1b\u202e\ud800", observation=f"seen {HOSTILE}", **fields)
    folder.write_episodes("dapo-eval", [played, dropped(f"cause {HOSTILE}")])
    page = report(*folders)
    for kind in ("system", "seen", "reply", "cause"):
        assert f"{kind} {HOSTILE}" in page.data["texts"]
    assert r"\x00\x1b\u202e\ud800" in page.data["texts"]
    for section in ("Summary", "How the recipes differ", "Where Mario dies"):
        assert HOSTILE in page.sections[section] and name in page.sections[section]
    assert len(page.all("script")) == 2 and not page.all("img")
    assert not [name for _, attributes in page.elements for name in attributes if name.startswith("on")]


def test_the_page_needs_nothing_outside_itself_and_no_torch(tmp_path):
    folder = run_with(tmp_path / "run", dapo=[{"rollout/raw_reward": 1.0, "eval/reward": 1.0}])
    gif = evaluate(folder, "dapo", "red")
    folder.write_episodes("dapo-000001", [mario("1-1", "dead", 300)])
    command = [sys.executable, "-X", "importtime", "-m", "nibble", "report", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "report.html\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported and not {"torch", "ray", "nes_py"} & imported
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    (policy,) = (meta["content"] for meta in page.all("meta") if meta.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none';") and re.search(r"script-src 'sha256-[^' ]+';", policy)
    links = [value for _, one in page.elements for name, value in one.items() if name.endswith(("src", "href"))]
    assert all(link.startswith(("#", "data:image/gif;")) for link in links)
    assert "://" not in page.source and page.gifs == [gif] and "Where Mario dies" in page.sections


def test_a_run_in_use_is_read_up_to_its_last_whole_line_and_left_alone(tmp_path, report):
    def contents():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder.path, *folder.path.rglob("*")]}

    with new_run(tmp_path / "run") as folder:
        folder.append({"stage": "dapo", "step": 1, "rollout/raw_reward": 1.0})
        folder.write_episodes("dapo-000001", [episode("recorded")])
        folder.write_episodes("dapo-000002", [episode("not yet recorded")])
        for name in ("start", "dapo", "dapo-000001"):
            evaluate(folder, name, "red")
        for name in ("metrics.jsonl", "episodes/dapo-000001.jsonl"):
            with (folder.path / name).open("ab") as file:
                file.write('{"stage": "é'.encode()[:-1])
        before = contents()
        page = report(folder)
        assert contents() == before
    assert len(page.episodes("training at DAPO step 1")) == len(page.data["episodes"]) == 1
    assert "not yet" not in page.source and "played in" not in page.source and not page.gifs


def test_replays_are_of_the_newest_evaluation_and_of_where_dapo_began(tmp_path, report, monkeypatch):
    """The run ended at step 1, and was then extended."""
    evaluated = {"eval/reward": 1.0}
    folder = run_with(tmp_path / "run", sft=[evaluated | {"start_eval/reward": 0.0}], dapo=[evaluated, evaluated])
    colours = {"start": "red", "sft": "green", "dapo": "blue", "dapo-000002": "white"}
    gifs = {name: evaluate(folder, name, colour) for name, colour in colours.items()}
    page = report(folder)
    assert page.gifs == [gifs["sft"], gifs["dapo-000002"]]
    assert "played in dapo-000002" in page.data["texts"]
    monkeypatch.setattr(replays, "MAX_BYTES", len(gifs["dapo-000002"]) + 1)
    assert (page := report(folder)).gifs == [gifs["dapo-000002"]]
    assert "episodes/sft.gif is left out" in page.sections["Replays"]
    folder.video_path("dapo-000002").write_bytes(gifs["dapo-000002"][:20])
    assert "episodes/dapo-000002.gif is not a whole GIF" in report(folder).sections["Replays"]


def test_a_collapse_is_named_and_numbers_that_are_not_finite_are_marked(tmp_path, report):
    rewards = [1.0, math.nan, 2.0, math.inf, -1e308, None]
    lines = [
        {"rollout/raw_reward": reward, GAP: math.nan, "perf/step_time": math.inf, "guard/unhealthy_steps": count}
        for count, reward in enumerate(rewards)
    ]
    folder = run_with(tmp_path / "run", dapo=lines)
    folder.write_episodes("dapo-000006", [dropped("it hung"), dropped("it hung")])
    curve, crosses = figure_of("Reward", folder).axes[0].lines
    assert list(curve.get_ydata()) == pytest.approx([1, math.nan, 2, *[math.nan] * 3], nan_ok=True)
    assert (curve.get_markevery(), list(crosses.get_xdata())) == ([0, 2], [2, 4, 5, 6])
    assert crosses.axes.get_xlim()[1] >= 6
    page = report(folder)
    assert "at its end: 5. The collapse guard stopped it." in page.sections["Summary"]
    assert f"first at DAPO step 1: {GAP}" in page.sections["Summary"]
    assert [page.data["texts"][one["failure"]] for one in page.data["episodes"]] == ["it hung"] * 2


def test_a_gap_of_zero_stays_on_its_chart(tmp_path):
    for name, gaps, scale in (("exact", [0.0, 1e-7, 0.5], "linear"), ("rounded", [1e-7, 0.5], "log")):
        (axes,) = figure_of(
            "Gap between trainer and engine", run_with(tmp_path / name, dapo=[{GAP: gap} for gap in gaps])
        ).axes
        assert axes.get_yscale() == scale and axes.get_ylim()[0] <= gaps[0] and axes.get_ylim()[1] >= 0.5


def test_deaths_are_counted_by_level_early_and_late(tmp_path, report):
    folder = run_with(tmp_path / "run", dapo=[{}] * 3)
    early = [
        mario("1-1", "dead", 300),
        mario("1-1", "dead", 301),
        mario("1-1", "stuck", 302),
        mario("1-1", "flag", 3161),
    ]
    folder.write_episodes("dapo-000001", [*early, dropped("it hung")])
    folder.write_episodes("dapo-000002", [mario("1-1", "dead", 999)])
    folder.write_episodes("dapo-000003", [mario("1-1", "dead", 2000), mario("4-2", "turns", 50)])
    levels = endings_of(folder)
    assert {level: [(e.period.name, e.dead, e.stopped, e.flags) for e in found] for level, found in levels.items()} == {
        "1-1": [("early", [300, 301], [302], [3161]), ("late", [2000], [], [])],
        "4-2": [("late", [], [50], [])],
    }
    draw_endings(levels["1-1"], figure := Figure())
    panels = [[(bar.get_x(), bar.get_y(), bar.get_height()) for bar in axes.patches] for axes in figure.axes]
    near = [pytest.approx(x, abs=110) for x in (300, 2000)]
    assert panels == [[(near[0], 0, 0.5), (near[0], 0.5, 0.25)], [(near[1], 0, 1)]]
    page = report(folder)
    assert page.rows["early"] == ["4", "50%", "25%", "25%"]
    assert "Early is DAPO step 1. Late is DAPO step 3." in page.sections["Where Mario dies"]


def test_episodes_without_labels_are_placed_by_the_recipe_and_their_stop_reason(tmp_path):
    folder = run_with(tmp_path / "run", "env.args={level: 2-1}", dapo=[{}])
    ends = [(100, False, "terminated"), (200, False, "truncated"), (300, True, "terminated")]
    lines = [
        {"seed": 1, "reward": 0.5, "info": {"distance": x, "is_success": won}, "turns": [], "stop_reason": reason}
        for x, won, reason in ends
    ]
    (folder.path / "episodes/dapo-000001.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (found,) = endings_of(folder)["2-1"]
    assert (found.dead, found.stopped, found.flags) == ([100], [200], [300])


def test_the_time_adds_up(tmp_path, report):
    step = {"perf/step_time": 30, "perf/rollout_time": 20, "perf/actor_train_time": 5, "perf/sync_time": 1}
    sft = [{"perf/step_time": 25, "perf/actor_train_time": 24, "perf/eval_time": 6}]
    page = report(run_with(tmp_path / "run", sft=sft, dapo=[step, step | {"perf/eval_time": 9}]))
    assert re.findall(r"\S.* s \(\d+%\)", page.sections["Where the time went"]) == [
        *("SFT 25 s (25%)", "rollouts 40 s (40%)", "DAPO updates 10 s (10%)", "sync 2 s (2%)"),
        *("evaluation 15 s (15%)", "the rest of DAPO's steps 8 s (8%)"),
    ]


def test_a_long_curve_is_thinned_to_stored_points_and_keeps_its_spikes():
    stored = {step: math.sin(step) for step in range(1, 100_001)} | {31_337: 9.0, 77_777: -9.0, 50_000: math.nan}
    axes = Figure().subplots()
    draw_curves(axes, [Curve(list(stored.items()), look(0), "long")])
    curve, crosses = axes.lines
    drawn = {step: value for step, value in zip(*curve.get_data(), strict=True) if not math.isnan(value)}
    assert len(drawn) <= 600 and drawn.items() <= stored.items() and {1, 31_337, 77_777, 100_000} <= set(drawn)
    assert all(step < following for step, following in pairwise(drawn))
    assert list(crosses.get_xdata()) == [50_000]
    assert [text.get_text() for text in axes.legend().get_texts()] == ["long"]


def test_reward_parts_named_sets_and_pass_at_k_have_curves(tmp_path, report):
    line = {"env/reward/format": 0.5, "env/reward/math": 0.25, "rollout/branches": 1.5, "eval/reward": 1.0}
    line |= {f"eval/n{n}": 0.0 for n in range(12)} | {"eval/reward/math": 0.125, "eval/pass@2": 0.75}
    line |= {"eval/hard/reward": 0.375, "eval/hard/pass@2": 0.625, "start_eval/hard/reward": 0.0}
    folder = run_with(tmp_path / "run", dapo=[line])
    for title, lines in {
        "format": [("-", [(1, 0.5)])],
        "math": [("-", [(1, 0.25)]), ("--", [(1, 0.125)])],
        "Branches in an episode": [("-", [(1, 1.5)])],
        "pass@2": [("--", [(1, 0.75)])],
        "hard: reward": [("--", [(0, 0.0), (1, 0.375)])],
        "hard: pass@2": [("--", [(1, 0.625)])],
    }.items():
        assert lines_in(figure_of(title, folder)) == {"DAPO step": lines}, title
    page = report(folder)
    assert len(page.all("svg")) == 1 + 6 and page.rows["Evaluation: hard/reward"] == ["0 → 0.375"]


def test_the_users_matplotlib_settings_change_nothing(tmp_path, report):
    folder = run_with(tmp_path / "run", sft=[{"train/loss": 2.0}, {"train/loss": 0.01}])
    plain = report(folder).source
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert report(folder).source == plain


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 2}', "upgrade nibble"),
        ("recipe.yaml", "a: [", "cannot read .*recipe.yaml"),
        ("metrics.jsonl", '{"stage": "dapo", "step": 1}\nnonsense\n', "line 2 is not a JSON object: delete"),
        ("metrics.jsonl", '{"stage": "dapo"}\n', "line 1 lacks its stage or its step: delete"),
        ("episodes/dapo-000001.jsonl", '{"seed": 1}\n', "000001.jsonl has a line that is no episode"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, report, name, content, message):
    folder = run_with(tmp_path / "run", dapo=[{}])
    (folder.path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        report(folder)
    assert not (tmp_path / "report.html").exists()


def test_wrong_paths_are_refused_with_the_mend(tmp_path):
    run, out = run_with(tmp_path / "run", dapo=[{}]).path, tmp_path / "report.html"
    for run_dirs, file, message in [
        ([run, tmp_path / "absent"], out, "absent is not a nibble run, as there is no such folder: name the run_dir"),
        ([tmp_path], out, f"it has no run.json: name the run_dir .* such as {re.escape(str(run))}"),
        ([], out, "name the run_dir of one or more"),
        ([run], tmp_path, "cannot write .*: give --out a file"),
        ([run], run / "metrics.jsonl", "could replace one of its files"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(run_dirs, file)
