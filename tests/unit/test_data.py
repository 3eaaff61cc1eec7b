"""Data in each format, and the run's copy of it."""

import csv
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from health.faults import Refusal
from orchestrator import config as configs
from orchestrator import corpora, planning
from orchestrator.state import State
from tests.unit.test_inputs import SAVED_AS
from workers.data.corpus import Prompts
from workers.data.lengths import measure
from workers.models.source import find_model
from workers.models.text import Tokenizer

TOOLS = [
    {"type": "function", "function": {"name": "add"}},
    {"type": "function", "function": {"name": "b", "strict": 1}},
]
ROWS = [
    {"prompt": 'Say "a, b; c"\nthen é', "label": "18", "metadata": {"level": 1}},
    {"prompt": "007", "label": "#### 1,080", "metadata": {"level": 2}, "tools": TOOLS},
    {"prompt": "[1, 2]", "label": "0", "metadata": {"level": 3}},
]


def as_table(rows, delimiter=",", encode=json.dumps):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[1]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else encode(v) for key, v in row.items()} for row in rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


TEXTS = {
    "a.jsonl": as_lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "one-line.json": json.dumps(ROWS),
    "lines.json": as_lines(ROWS),
    "a.csv": as_table(ROWS),
    "semicolons.CSV": as_table(ROWS, ";") + ";;;\n",
    "pandas.csv": as_table(ROWS, encode=repr),
    "a.tsv": as_table(ROWS, "\t"),
}


def write(path, content):
    if isinstance(content, list):
        names = dict.fromkeys(key for row in content for key in row)
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in content] for name in names}), path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def task_of(home, *overrides):
    base = {"model": "m", "reward.type": "math"}
    return configs.build(base | configs.read_overrides(overrides, home)).training


def load(home, *overrides):
    (folder := home / "copy").mkdir(exist_ok=True)
    corpus = corpora.update(task_of(home, *overrides), None, folder, distrust=False)
    prompts = Prompts(folder, corpus.digest, 0, shuffle=False)
    return corpus.digest, [prompts[number] for number in range(corpus.rows)]


def digest_of(home, name, content):
    return load(home, f"data.path={write(home / name, content)}")[0]


@pytest.mark.parametrize("name", TEXTS)
def test_every_format_gives_the_same_run_however_it_was_saved(tmp_path, name):
    expected = digest_of(tmp_path, "clean.jsonl", as_lines(ROWS))
    assert digest_of(tmp_path, name, TEXTS[name]) == digest_of(tmp_path, "a.parquet", ROWS) == expected
    for way in ("bom", "crlf", "no last newline"):
        assert digest_of(tmp_path, name, SAVED_AS[way](TEXTS[name])) == expected
    assert digest_of(tmp_path, name, f"\n \n{TEXTS[name]}\n\n") == expected


@pytest.mark.parametrize("name", ["verl.parquet", "verl.jsonl", "verl.csv"])
def test_messages_nested_keys_and_numeric_labels(tmp_path, name):
    chats = [[{"role": "user", "content": "1"}], [{"role": "tool", "content": "2", "name": "add"}]]
    rows = [
        {"prompt": chat, "reward_model": {"ground_truth": n}, "extra_info": {"n": n}} for n, chat in enumerate(chats)
    ]
    write(tmp_path / name, {"parquet": rows, "jsonl": as_lines(rows), "csv": as_table(rows)}[name.partition(".")[2]])
    keys = "data.label_key=reward_model.ground_truth", "data.metadata_key=extra_info", "data.apply_chat_template=true"
    assert [row[1:4] for row in load(tmp_path, f"data.path={name}", *keys)[1]] == [
        (chat, n, {"n": n}) for n, chat in enumerate(chats)
    ]
    with pytest.raises(Refusal, match=r"there is no key 'reward_model\.truth'"):
        load(tmp_path, f"data.path={name}", *keys, "data.label_key=reward_model.truth")


def test_several_files_patterns_and_slices(tmp_path):
    (home := tmp_path / "odd [name]").mkdir()
    rows = [{"prompt": "p", "label": number} for number in range(9)]
    write(home / "part-1.parquet", rows[3:6])
    write(home / "part-0.parquet", rows[:3])
    (home / "rest.jsonl").symlink_to(write(home / "blob", "\n" + as_lines(rows[6:]) + "broken\n"))

    def labels(path):
        return [row.label for row in load(home, f"data.path={path}")[1]]

    assert labels("[part-*.parquet, 'rest.jsonl@[:3]']") == list(range(9))
    assert (labels("part-1.parquet@[-2:]"), labels("part-*.parquet@[1:-1]")) == ([4, 5], [1, 4])
    last = load(home, "data.path=[part-0.parquet, 'rest.jsonl@[1:2]']")[1][-1]
    assert (last.label, last.line, last.file) == (7, 3, str(home / "rest.jsonl"))
    for path, words in (("rest.jsonl", "rest.jsonl, line 5"), ("part-0.parquet@[3:]", "no rows in that range")):
        with pytest.raises(Refusal, match=words):
            labels(path)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.json", '[\n{"prompt": "x", "label": 1},\n\n{"prompt": "y"}]', "a.json, line 4: there is no key 'label'"),
        ("a.json", '[\n{"prompt": "x", "label": 1}\n{}]', "line 3: Expecting ','"),
        ("a.json", '[\n{"prompt": "x", "label": 1},\n', "line 3: Expecting value"),
        ("a.json", '[{"prompt": "x", "label": 1}]\n[]', "line 2: There is more"),
        ("a.json", '{\n"data": []\n}', "one list of them"),
        ("a.csv", 'prompt,label\n"x\ny",1\nz,1,080\n', "a.csv, line 4: the row has 3 cells"),
        ("a.csv", "prompt,label\nx\n", "line 2: the row has 1 cells"),
        ("a.csv", "prompt,label\nx,\n", "line 2: the math reward needs"),
        ("a.csv", 'prompt,label\nx,1\n"y,2\nz,3\n', "line 3: unexpected end of data"),
        ("a.csv", "My data\nprompt,label\nx,1\n", "line 1: the first row must name the columns"),
        ("a.csv", "prompt,label,label\nx,1,2\n", "two columns are named 'label'"),
        ("a.csv", "prompt,label,metadata\nx,1,{a\n", "line 2: in 'metadata'"),
        ("a.csv", "prompt,label\né,1\n".encode("cp1252"), "is not UTF-8"),
        ("a.parquet", [{"prompt": "x", "label": 1.0}, {"prompt": "y", "label": float("nan")}], "a.parquet, row 2: "),
        ("a.parquet", [{"question": "x", "label": 1}], "one of the row's keys: 'question'"),
        ("a.parquet", "version https://git-lfs", "cannot be read as Parquet"),
        ("a.jsonl", '{"prompt": "x", "label": 1, "metadata": {"rm_type": "ifbench"}}', "line 1: the metadata's"),
        ("a.jsonl", '{"prompt": "x", "label": 1, "tools": {"a": 1}}', "'tools' must be a JSON list"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, name, content, named):
    with pytest.raises(Refusal) as refusal:
        digest_of(tmp_path, name, content)
    assert named in str(refusal.value)


def test_files_are_read_again_only_when_they_have_changed(tmp_path, monkeypatch):
    path, task = write(tmp_path / "a.jsonl", as_lines(ROWS)), task_of(tmp_path, "data.path=a.jsonl")
    first, reads, real = corpora.update(task, None, tmp_path, distrust=False), [], corpora.read_rows
    monkeypatch.setattr(corpora, "read_rows", lambda *args, **options: reads.append(1) or real(*args, **options))
    assert (corpora.update(task, (task, first), tmp_path, distrust=False), reads) == (first, [])
    assert (corpora.update(task, (task, first), tmp_path, distrust=True), reads) == (first, [1])
    times = path.stat()
    write(path, as_lines(ROWS).replace("18", "19"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert corpora.update(task, (task, first), tmp_path, distrust=False).digest != first.digest
    path.unlink()
    assert corpora.update(task, (task, first), tmp_path, distrust=False) == first


def test_epochs_count_the_prompts_that_fit(tmp_path, assets):
    rows = [{"prompt": "1" * (30 if number % 5 == 4 else 3), "label": 1} for number in range(10)]
    write(tmp_path / "a.jsonl", as_lines(rows))
    config = {"model": str(assets / "model"), "data": {"path": "a.jsonl", "max_prompt_len": 20}}
    write(path := tmp_path / "c.yaml", json.dumps(config | {"reward": {"type": "math"}, "rollout": {"num_epoch": 3}}))
    intent = planning.intend(planning.Command(path, []), State())
    plan = planning.make_plan(intent, State(), tmp_path)
    lengths = measure(intent.config.training, tmp_path, plan.data_digest, Tokenizer(plan.model).encode, 512)
    assert "2 of the 10 prompts are too long" in lengths.report and "a.jsonl, line 5, with 30" in lengths.report
    assert [planning.with_length(plan, {"": n}).settings["rollout.num_rollout"] for n in (0, 2)] == [8, 6]
    assert planning.intend(planning.Command(path, ["rollout.num_rollout=2"]), State()).config.rollout.num_epoch is None
    assert measure(intent.config.training, tmp_path, plan.data_digest, Tokenizer(plan.model).encode, 3).refusal


def test_tools_and_arguments_reach_the_chat_template(tmp_path, assets):
    write(tmp_path / "a.jsonl", as_lines(ROWS))
    settings = "data.path=a.jsonl", "data.apply_chat_template=true", "data.apply_chat_template_kwargs={think: 7}"
    tokenizer = Tokenizer(find_model(str(assets / "model")))
    tokenizer.inner.chat_template = "{% for t in tools or [] %}{{ t.function.name }}+{% endfor %}{{ think }}"
    texts = [tokenizer.encode(row, task_of(tmp_path, *settings).data)[0] for row in load(tmp_path, *settings)[1]]
    assert texts == ["7", "add+b+7", "7"]
