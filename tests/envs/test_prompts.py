"""`nibble/Prompts-v0`: its rows, its reward function, and what is refused before a model loads."""

import json
import logging
import os
import re

import gymnasium
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nibble
from nibble.rl.recipe.job import training_job
from nibble.rl.recipe.loading import load_recipe
from nibble.rl.store.task_files import task_checksums
from tests.support.commands import Command

ROWS = [
    {"prompt": "1+1?", "answer": "2", "id": 7},
    {"prompt": "2+2?", "answer": "4", "system": "Be brief."},
    {"prompt": "é?", "answer": "oui", "system": None},
]
EXACT = "def reward(reply, answer):\n    return reply == answer\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path)
    return tmp_path


def write_task(folder):
    write_rows(folder / "train.jsonl", ROWS)
    write_rows(folder / "test.jsonl", [{"prompt": "3+3?", "answer": "6"}])
    (folder / "score.py").write_text(EXACT)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make(data="train.jsonl", reward="score.py:reward"):
    return gymnasium.make("nibble/Prompts-v0", data=data, reward=reward)


def play(env, seed, reply):
    env.reset(seed=seed)
    return env.step(reply)


def overrides(*more):
    args = "env.args={data: train.jsonl, reward: 'score.py:reward'}"
    return ["sft=null", "env.id=nibble/Prompts-v0", args, "eval.args={data: test.jsonl}", *more]


def as_sent(*more):
    return training_job(load_recipe("mario-tiny", overrides(*more))).recipe


def test_the_seed_picks_the_row_and_its_system_message():
    env = make()
    assert [env.reset(seed=seed) for seed in (3000, 3001, 3002)] == [
        ("1+1?", {}),
        ("2+2?", {"system_prompt": "Be brief."}),
        ("é?", {}),
    ]


def test_one_reply_ends_the_episode_with_the_reward_of_its_own_row():
    first, second = make(), make()
    first.reset(seed=0), second.reset(seed=1)
    assert (first.step("4"), second.step("4")) == (("", 0, True, False, {}), ("", 1, True, False, {}))


def test_a_dict_gives_the_reward_and_more_numbers(folder):
    (folder / "score.py").write_text(
        "def reward(reply, prompt, id=0):\n    return {'reward': id / 2, 'is_success': reply in prompt}\n"
    )
    assert play(make(), 0, "+")[1::3] == (3.5, {"is_success": True})
    assert play(make(), 1, "-")[1::3] == (0, {"is_success": False})


def test_a_function_with_keywords_gets_every_field_and_cannot_change_the_row(folder):
    write_rows(folder / "train.jsonl", [{"prompt": "?", "left": [1, 2], "no name": 10}])
    (folder / "score.py").write_text("def reward(text, **row):\n    return row['left'].pop() + row['no name']\n")
    assert [play(make(), 0, "")[1] for _ in range(2)] == [12, 12]


def test_the_function_may_be_in_a_module_and_the_data_in_a_package(folder, monkeypatch):
    (package := folder / "site" / "my_quiz").mkdir(parents=True)
    (package / "__init__.py").touch()
    write_task(package)
    monkeypatch.syspath_prepend(package.parent)
    args = as_sent("env.args={data: 'pkg://my_quiz/test.jsonl', reward: 'my_quiz.score:reward'}").env.args
    assert args == {"data": "pkg://my_quiz/test.jsonl", "reward": "my_quiz.score:reward"}
    assert play(make(**args), 0, "6")[1] == 1


def test_the_modules_beside_the_function_come_before_installed_ones(folder):
    (folder / "trainer.py").write_text("PAY = 5")  # An editable install has one of that name.
    (folder / "score.py").write_text("import trainer\nraise SystemExit(f'it pays {trainer.PAY}')")
    assert "it pays 5" in Command("train", "mario-tiny", *overrides()).finish(2).stderr


def test_a_file_as_windows_saves_it_is_read_from_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    text = '\ufeff{"prompt": "é?", "answer": "a"}\r\n\r\n{"prompt": "b?", "answer": "b"}'
    (folder / "mes données.jsonl").write_bytes(text.encode())
    env = make("~/mes données.jsonl", "~/score.py:reward")
    assert [env.reset(seed=seed)[0] for seed in range(3)] == ["é?", "b?", "é?"]


def test_the_files_are_read_once_in_a_process(folder):
    play(make(), 0, "")
    (folder / "train.jsonl").unlink(), (folder / "score.py").unlink()
    assert play(make(), 0, "2")[1] == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "answer": 1', "not JSON"),
        ('{"question": "a", "answer": 1}', "add a prompt"),
        ('{"prompt": [{"role": "user"}], "answer": 1}', "in its prompt, the user's turn is not plain text"),
        ('{"prompt": "", "answer": 1}', "its prompt is"),
        ('{"prompt": "\\ud800", "answer": 1}', "its prompt is"),
        ('{"prompt": "a", "system": 5, "answer": 1}', "its system is 5"),
        ('{"prompt": "a", "solution": 1}', r"score.py, line 1.*'answer'.*'solution'"),
    ],
)
def test_a_bad_held_out_row_is_refused_with_its_line(folder, line, cause):
    (folder / "test.jsonl").write_text(f'{{"prompt": "a", "answer": 1}}\n\n{line}\n')
    with pytest.raises(nibble.InputError, match=f"test.jsonl, line 3: .*{cause}"):
        as_sent()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("\ndef reward(reply)\n", "score.py, line 2: expected ':'"),
        ("\nimport no_such_module\n", "score.py, line 2: importing it raised ModuleNotFoundError"),
        ("import json\njson.loads('')\n", "score.py, line 2: importing it raised JSONDecodeError"),
        ("raise SystemExit(0)\n", "score.py, line 1: importing it raised SystemExit"),
        ("reward = 1\n", "has no function named reward"),
        ("\ndef reward(): return 1\n", "score.py, line 2) cannot take the reply"),
        ("def reward(answer, reply): return 1\n", "multiple values for argument 'answer'"),
    ],
)
def test_a_bad_function_is_refused_and_works_once_mended(folder, code, cause):
    (folder / "score.py").write_text(code)
    os.utime(folder / "score.py", (1, 1))
    with pytest.raises(nibble.InputError, match=re.escape(cause)):
        as_sent()
    (folder / "score.py").write_text(EXACT)
    assert play(make(**as_sent().env.args), 0, "2")[1] == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("env.args.data=absent.jsonl", "cannot read .*absent.jsonl"),
        ("env.args.data=null", "data is None"),
        ("env.args.data=pipe", "is a pipe"),
        ("env.args.data=pkg://no_such_package/a.jsonl", "cannot find pkg://no_such_package"),
        ("env.args.reward=score.py", "write path/to/file.py:function"),
        ("env.args.reward=absent.py:reward", "absent.py, which is not a file"),
        ("eval.args.reward=no_such_module:reward", "install the module"),
        ("env.args={data: train.jsonl}", "needs env.args.reward"),
        ("eval.args={file: test.jsonl}", "eval.args.file means nothing"),
    ],
)
def test_bad_args_are_refused(override, cause):
    os.mkfifo("pipe")
    with pytest.raises(nibble.InputError, match=cause):
        as_sent(override)


@pytest.mark.parametrize("result", ["None", "'1'", "{'score': 1}", "{'reward': None}", "(1, {})"])
def test_a_result_with_no_reward_names_the_function(folder, result):
    (folder / "score.py").write_text(f"\n\ndef reward(reply):\n    return {result}\n")
    with pytest.raises(nibble.InputError, match="reply 'x', .*" + re.escape(f"score.py, line 3) returned {result}")):
        play(make(), 0, "x")


def test_an_exception_stays_itself_so_that_only_its_episode_fails(folder):
    (folder / "score.py").write_text("def reward(reply):\n    return int(reply)\n")
    with pytest.raises(ValueError, match=r"The prompt was '2\+2\?', and the reply 'four'") as raised:
        play(make(), 1, "four")
    assert not isinstance(raised.value, nibble.InputError)


def test_held_out_prompts_that_are_also_trained_on_get_one_warning(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nibble"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("nibble"), "propagate", False)
    as_sent(), as_sent("eval.args={}")
    assert not caplog.messages
    write_rows(folder / "leaky.jsonl", [{"prompt": "5+5?", "answer": "10"}, ROWS[1]])
    as_sent("eval.args.data=leaky.jsonl")
    (message,) = caplog.messages
    assert message.startswith("1 of the 2 prompts") and "'2+2?'" in message


def test_an_actor_that_starts_in_another_folder_finds_both_files(folder, monkeypatch):
    recipe = as_sent()
    monkeypatch.chdir("/")
    assert play(make(**recipe.env.args), 1, "4")[1] == play(make(**recipe.env.args | recipe.eval.args), 1, "6")[1] == 1


def test_in_a_ray_job_an_actor_reads_its_own_nodes_copy(folder, monkeypatch):
    driver, actor = (folder / node / "working_dir_files/_ray_pkg_0" for node in ("head", "worker"))
    for copy in (driver, actor):
        copy.mkdir(parents=True)
        write_task(copy)
    monkeypatch.chdir(driver)
    recipe = as_sent(f"eval.args.data={driver}/test.jsonl")
    (folder / "head").rename(folder / "out of reach")
    monkeypatch.chdir(actor)
    assert play(make(**recipe.env.args), 1, "4")[1] == play(make(**recipe.env.args | recipe.eval.args), 1, "6")[1] == 1


@pytest.mark.parametrize("name", ["train.jsonl", "test.jsonl"])
def test_a_prompt_that_is_too_long_is_named_before_the_run_begins(folder, name):
    write_rows(folder / name, [{"prompt": "?", "answer": ""}, {"prompt": "Q" * 300, "answer": ""}])
    with pytest.raises(nibble.InputError, match=f"{name}, line 2: the prompt 'QQQ.* has 300 tokens, .* by 101"):
        nibble.train("mario-tiny", *overrides("trainer.token_budget=200"))
    assert not (folder / "runs").exists()


def test_the_command_ends_with_status_2_before_it_looks_for_the_base(folder):
    write_rows(folder / "test.jsonl", [ROWS[0], {"answer": "6"}])
    stderr = Command("train", "mario-tiny", *overrides("model.base=/no/such/base")).finish(2).stderr
    assert "test.jsonl, line 2: its keys are ['answer']" in stderr and "Traceback" not in stderr


SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}
DIALOGUE = [ASKED, {"role": "assistant", "content": "3"}, {"role": "user", "content": "Sure?"}]


@pytest.mark.parametrize(
    ("row", "opening"),
    [
        ({"prompt": [ASKED | {"content": [{"type": "text", "text": "1+1?"}]}]}, ("1+1?", {})),
        ({"prompt": [SYSTEM, ASKED]}, ("1+1?", {"system_prompt": "Be brief."})),
        ({"prompt": DIALOGUE, "system": "Be brief."}, ([SYSTEM, *DIALOGUE], {})),
        ({"prompt": "1+1?", "image": "python:3.13-slim", "images": []}, ("1+1?", {})),
    ],
)
def test_a_prompt_may_be_a_list_of_messages(folder, row, opening):
    write_rows(folder / "train.jsonl", [row | {"answer": "2"}])
    assert make(**as_sent().env.args).reset(seed=0) == opening


def test_verls_parquet_is_read_as_it_is(folder):
    row = {"data_source": "gsm8k", "prompt": [ASKED], "reward_model": {"style": "rule", "ground_truth": "007"}}
    pq.write_table(pa.Table.from_pylist([row]), "train.parquet")
    (folder / "score.py").write_text(
        "def reward(reply, reward_model):\n    return reply == reward_model['ground_truth']"
    )
    env = make(**as_sent("env.args.data=[train.parquet]", "eval.args={}").env.args)
    assert (env.reset(seed=0), play(env, 0, "007")[1], play(env, 0, "7")[1]) == (("1+1?", {}), 1, 0)


def test_the_prompts_column_can_be_named_and_a_missing_one_suggests_the_nearest(folder):
    (folder / "a.csv").write_text("Question,answer\n1+1?,2\n")
    for column in ("prompt", "questoin"):
        with pytest.raises(nibble.InputError, match=r"a.csv, line 2: .*set env.args.prompt=Question"):
            as_sent("env.args.data=a.csv", f"env.args.prompt={column}")
    args = as_sent("env.args.data=a.csv", "env.args.prompt=Question", "eval.args={}").env.args
    assert gymnasium.make("nibble/Prompts-v0", **args).reset(seed=0) == ("1+1?", {})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": 5}, "its prompt is 5"),
        ({"prompt": []}, "one or more messages"),
        ({"prompt": DIALOGUE[:2]}, "ends with the assistant's turn"),
        ({"prompt": [SYSTEM, ASKED], "system": "Be long."}, "its system differs"),
        ({"prompt": [ASKED | {"content": [{"type": "image"}]}]}, "a part of type image"),
        ({"prompt": "<image>?", "images": ["cats/1.png"]}, "its images is .*only text"),
        ({"prompt": "?", "audio": {"path": "a.wav"}}, "its audio is .*only text"),
    ],
)
def test_a_bad_prompt_in_the_second_file_is_refused_with_its_row(folder, row, cause):
    (folder / "more.json").write_text(json.dumps([ROWS[0], row | {"answer": ""}]))
    with pytest.raises(nibble.InputError, match=f"more.json, row 2: .*{cause}"):
        as_sent("env.args.data=[train.jsonl, more.json]")


def test_the_driver_checks_each_row_once_and_an_actor_none(folder, monkeypatch):
    checked = []
    monkeypatch.setattr("nibble.envs.prompts.task.refuse_media", checked.append)
    play(make(**as_sent().env.args), 0, ""), as_sent()
    assert len(checked) == len(ROWS) + 1


def test_all_turns_of_a_prompt_count_towards_its_length(folder):
    turns = [turn | {"content": "Q" * 100} for turn in DIALOGUE]
    write_rows(folder / "train.jsonl", [{"prompt": prompt, "answer": ""} for prompt in (DIALOGUE, turns)])
    with pytest.raises(nibble.InputError, match=r"train.jsonl, line 2: .* has 30\d tokens"):
        nibble.train("mario-tiny", *overrides("trainer.token_budget=200"))


def test_a_change_in_any_listed_file_or_data_set_changes_its_checksum(folder):
    (folder / "set").mkdir()
    write_rows(folder / "set/train.jsonl", ROWS)
    keys = "env.args.data=[train.jsonl, {path: set}]", "env.args.tools=['score.py:reward']"
    before = task_checksums(load_recipe("mario-tiny", overrides(*keys)))
    for name in ("train.jsonl", "set/train.jsonl", "score.py"):
        (folder / name).write_text('{"prompt": "new"}')
    after = task_checksums(load_recipe("mario-tiny", overrides(*keys)))
    changed = {key.removeprefix("env.args.") for key in before if before[key] != after[key]}
    assert changed == {"data.0", "data.1", "reward", "tools.0"}
