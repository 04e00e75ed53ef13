import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvjax
from kvjax.cli import main
from kvjax.cli.traces import MAX_LINE_CHARS, read_trace

RECORDS = [
    {"timestamp": 9, "input_length": 1100, "output_length": 2000, "hash_ids": [1, 2, 3]},
    {"timestamp": 5, "input_length": 1024, "output_length": 10, "hash_ids": [7, 8]},
    {"timestamp": 7, "input_length": 1300, "output_length": 10, "hash_ids": [1, 2, 2**63]},
]
TEXT = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def replay(tmp_path, capsys):
    def run(*arguments, data=TEXT):
        path = tmp_path / "trace"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        status = main(["replay", *([str(path)] if data else []), *arguments])
        out, err = capsys.readouterr()
        if status:
            assert not out
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.rstrip(),
        "\n" + TEXT.replace("\n", "\r\n \r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT.replace("\n", "\n\ufeff"),
        TEXT.encode("utf-16"),
        TEXT.replace("1100", "1100.0"),
        gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
        TEXT.encode("utf-16-be"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
        re.sub(r"(\d+)", r'"\1"', TEXT),
        TEXT.replace(": 9,", ": NaN,").replace(": 10,", ': "",'),
        f"# exported\n```jsonl\n{TEXT}// end\n```\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS).replace(" ", " " * MAX_LINE_CHARS, 1),
        ("\n" + json.dumps(RECORDS, indent=2)).encode("utf-16"),
    ],
    ids=range(16),
)
def test_ways_to_save_a_trace(replay, data):
    result = replay("--capacity", "4k", "--json", data=data)
    assert (result["hit_rate"], result["num_requests"]) == (1024 / 3424, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ("[1]", "one JSON object"),
        ('{"input_length": 5}', "'hash_ids' is missing"),
        ('{"input_length": "1,200", "hash_ids": [1]}', "'input_length' must be a whole number"),
        ('{"input_length": 0, "hash_ids": []}', "'input_length' must be a whole number"),
        ('{"input_length": NaN, "hash_ids": []}', "'input_length' must be a whole number"),
        ('{"input_length": 1024, "hash_ids": [1]}', "1 hash ids do not fit 1024 tokens"),
        ('{"input_length": 5, "hash_ids": [1e17]}', "a hash id must be"),
        ('{"input_length": 5, "hash_ids": [[1]]}', "a hash id must be"),
        ('{"input_length": 5, "hash_ids": [1], "timestamp": "noon"}', "'timestamp' must be"),
        ("[" * 100_000, "nested too deeply"),
        (" " * (MAX_LINE_CHARS + 1), "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_with_its_number(replay, line, message):
    error = replay(data=f"{TEXT}\n{line}\n{TEXT}")
    assert "line 5: " in error
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ([], "\n", "holds no requests"),
        ([], "TIMESTAMP,ContextTokens\n1,2\n", "Mooncake's format"),
        ([], '{"messages": []}', "Mooncake's format"),
        ([], gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged gzip"),
        ([], json.dumps([*RECORDS, {}]), "item 4: 'input_length' is missing"),
        ([], f"\n[\n{TEXT}]", "line 4: it is not JSON"),
        (["--by-timestamp"], TEXT.replace(": 5,", ": null,"), "request 2, which has no timestamp"),
        (["missing.jsonl"], "", "missing.jsonl"),
        (["--capacity", "3 apples"], TEXT, "--capacity must be"),
        (["--capacity", "3"], TEXT, "pages of 16 tokens"),
        (["--policy", "belady"], TEXT, "Choose from"),
        (["--workload", "chat"], TEXT, "not both"),
        (["--workload", "poems"], "", "Choose from"),
        (["--plot", "chart.docx"], TEXT, "--plot"),
    ],
)
def test_bad_options(replay, arguments, data, message):
    assert message in replay(*arguments, data=data)


def test_options_change_the_result_as_they_should(replay):
    def hits(*arguments):
        return [run["hit_tokens"] for run in replay(*arguments, "--json")["runs"]]

    assert hits("--capacity", "1200,1600", "--capacity", "4,096") == [0, 576, 1024]
    assert hits("--capacity", "1600", "--policy", "lru,mru") == [576, 576]
    assert hits("--capacity", "1600", "--by-timestamp") == [1024]
    assert hits("--capacity", "1600", "--host-capacity", "8k") == [1024]
    assert hits("--capacity", "1600", "--with-outputs") == [0]
    assert hits("--capacity", "1600", "--requests", "2") == [0]
    assert "too long: up to 1 " in replay("--capacity", "1200")


def test_a_last_block_without_an_id_never_hits(replay):
    lines = [{"input_length": 700, "hash_ids": [1]}] * 2 + [
        {"input_length": 99, "hash_ids": []}
    ] * 2
    result = replay("--capacity", "4k", "--json", data="\n".join(map(json.dumps, lines)))
    assert (result["hit_tokens"], result["num_requests"]) == (512, 4)


def test_a_window_is_priced_once_for_each_request(replay, tmp_path):
    config = {"model_type": "mistral", "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 2, "hidden_size": 128, "max_position_embeddings": 2048}
    for window, size in (None, "4.00 MiB"), (112, "640.00 KiB"):  # 10 of a request's 64 pages
        (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": window}))
        trace = json.dumps(RECORDS[1])
        assert size in replay("--model", str(tmp_path), "--capacity", "4096", data=trace)


def test_generated_traffic_with_a_table_and_a_plot(replay, tmp_path):
    pytest.importorskip("matplotlib")
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"hidden_size": 128, "max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--requests", "60", "--policy", "all", "--model", str(tmp_path)]
    table = replay(*options, "--capacity", "1Mi", "--plot", str(tmp_path / "a.svg"), data="")
    assert "GiB" in table
    assert table.count("%") == 7
    assert "Cache memory (GiB)" in (tmp_path / "a.svg").read_text()


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    st.lists,
    max_leaves=4,
)
records = st.dictionaries(st.sampled_from(list(RECORDS[0])), json_values).map(
    lambda changes: json.dumps(RECORDS[0] | changes).encode()
)


@given(
    st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe"]), st.lists(records | st.binary(), max_size=3)
)
def test_any_file_is_read_or_refused(tmp_path_factory, start, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(start + b"\n".join(lines))
    try:
        requests = list(read_trace(path))
    except kvjax.InvalidArgumentError:
        return
    assert all(len(r.hash_ids) == -(-r.input_length // 512) > 0 for r in requests)
