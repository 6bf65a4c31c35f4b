"""Logs of requests read alike however they were saved, and a faulty one is an error that names the place."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.planner.simulation import request_log, traffic
from tensorcast.planner.simulation.request_log import read_log
from tensorcast.planner.simulation.traffic import traffic_of_rows

ROWS = [[0, 1200, 30, 0], [1.5, 7, 2, 0]]
LOGS = {
    "ours": "arrival_s,input_len,output_len\n10,1200,30\n11.5,7,2\n",
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:59.2500000,1200,30\n"
    "2023-11-16 18:16:00.7500000,7,2",
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,1200,30,1230\n6.5,b,7,2,9\n",
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1200.0,30\n1.5,7.000,2\n",
    "spreadsheet": "Requests, May\n\nTime (ms);Input tokens;Output tokens;\n0,0;1.200;30;\n;;;\n1500,0;7;2;\n",
    "quoted": '"ts", "isl", "osl"\n"1700000000000", "1,200", "30"\n"1700000001500", "7", "2"\n',
    "zones": "time\tisl\tosl\n2025-03-01T10:00:00Z\t1200\t30\n2025-03-01T11:00:01.5+01:00\t7\t2\n",
    "mooncake": '{"timestamp": 0, "input_length": 1200, "output_length": 30, "hash_ids": [0]}\n\n'
    '{"timestamp": 1500, "input_length": 7, "output_length": 2, "hash_ids": [1]}\n',
    "bailian": '{"chat_id": 1, "timestamp": 1, "input_length": 1200, "output_length": 30, "hash_ids": [0]}\n'
    '{"chat_id": 2, "timestamp": 2.5, "input_length": 7, "output_length": 2, "hash_ids": [1]}\n',
    "array": '[{"arrival_s": 0, "input_len": 1200, "output_len": 30},\n{"arrival_s": 1.5, "input_len": 7, '
    '"output_len": 2}]',
}


def read(folder, text, encoding="utf-8", **arguments):
    path = Path(folder) / "log"
    path.write_bytes(text.encode(encoding))
    log = read_log(path, **arguments)
    return np.column_stack(log.traffic).tolist(), log


@pytest.mark.parametrize("name", LOGS)
def test_each_form_of_log_gives_the_same_requests(tmp_path, name):
    for encoding, line_end in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"):
        assert read(tmp_path, LOGS[name].replace("\n", line_end), encoding)[0] == ROWS


def test_an_assumed_unit_of_time_is_noted_and_can_be_given(tmp_path):
    notes = {name: read(tmp_path, text)[1].notes for name, text in LOGS.items()}
    assert {name for name in notes if notes[name]} == {"burstgpt", "vidur", "mooncake", "bailian"}
    assert "milliseconds" in notes["mooncake"][0]
    rows, log = read(tmp_path, LOGS["mooncake"], time_unit="s")
    assert (rows[1][0], log.notes) == (1500, [])


def test_responses_of_an_openai_server_give_their_cached_tokens_and_failed_ones_are_left_out(tmp_path):
    usages = [
        {"prompt_tokens": 9, "completion_tokens": 4},
        {"prompt_tokens": 9, "completion_tokens": 0},
        {"prompt_tokens": 64, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 64}},
    ]
    lines = [json.dumps({"created": 1750000009 - index, "usage": usage}) for index, usage in enumerate(usages)]
    rows, log = read(tmp_path, "\n".join(lines))
    assert rows == [[2, 9, 4, 0], [0, 64, 2, 63]] and "left out: 1" in log.notes[0]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 2**20), st.integers(1, 2**20)), min_size=1, max_size=5))
def test_a_log_reads_as_the_rows_that_were_written(rows):
    expected = np.column_stack(traffic_of_rows(rows)).tolist()
    names = "arrival_s", "input_len", "output_len"
    as_csv = "\n".join(",".join(map(str, row)) for row in [names, *rows])
    as_json = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    with tempfile.TemporaryDirectory() as folder:
        assert read(folder, as_csv)[0] == read(folder, as_json)[0] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("time,isl,osl\n", "no request"),
        ("0,5,5\n", "needs the columns.*'0,5,5'"),
        ("time,isl,osl,isl\n0,5,5,6\n", "two columns named isl"),
        ("time,isl,osl\n0,5,5\n1,five,5\n", "line 3: isl must be a number of tokens, and it is 'five'"),
        ("time,isl,osl\n0,5\n", "line 2: osl .* missing"),
        ("time,isl,osl\n0,1,200,5\n", "line 2 has 4 values for 3 columns"),
        ("time,isl,osl\n\n0,5.5,5\n", "line 3: input_len must be a whole number from 1 to 1048576, not 5.5"),
        ("time,isl,osl\n0,5,-5\n", "line 2: output_len .* not -5"),
        ("time,isl,osl\n# a comment\n#REF!,5,5\n", "line 3: time must be"),
        ("time,isl,osl\nnan,5,5\n", "line 2: arrival_s must be a finite number"),
        ("time,isl,osl\n01/02/2024 10:00,5,5\n", "line 2: time must be a number or a date such as"),
        ("time,isl,osl\n2024-01-02 10:00,5,5\n7,5,5\n", "line 3: .* in one form"),
        ("time,isl,osl,cached_len\n0,5,5,6\n", "line 2: cached_len must be at most input_len"),
        ('{"isl": 5, "osl": 5}\n{"isl": 5, "osl"', "line 2 is not valid JSON"),
        ('{"isl": 5, "osl": true}', "line 1: osl must be a number"),
        ('{"isl": 5, "osl": 5}\n{"time": 4, "isl": 5, "osl": 5}', "line 2 has a time, and the requests before it"),
        ('{"prompt": "Hello"}', "needs the columns.*prompt"),
        ("[5]", "record 1 must be a JSON object"),
    ],
)
def test_a_faulty_log_is_an_error_that_names_the_place(tmp_path, text, message):
    with pytest.raises(tc.TensorcastError, match=message):
        read(tmp_path, text)


def test_a_log_beyond_the_limits_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_SIMULATED", 1)
    with pytest.raises(tc.TensorcastError, match="more than 1 requests"):
        read(tmp_path, LOGS["ours"])
    monkeypatch.setattr(request_log, "MAX_BYTES", 2**20)
    with pytest.raises(tc.TensorcastError, match="larger than 1 MiB"):
        read(tmp_path, "0" * 2**21)
