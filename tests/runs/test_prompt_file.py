import math

import numpy as np
import pytest
import torch

from canter.core.errors import UsageError
from canter.sources.prompt_file import Line, Reward, read_prompts

LINE = Line("line 7 of p.jsonl", "2 + 3?", {"answer": [5], "id": 1})


def read(tmp_path, data):
    (tmp_path / "p.jsonl").write_bytes(data)
    return read_prompts(str(tmp_path / "p.jsonl"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_line_ends_and_blank_lines(tmp_path, encoding, newline):
    text = newline.join(['{"prompt": "é\u2028", "answer": 5}', "", " ", '\ufeff{"prompt": "b"}'])
    lines = read(tmp_path, text.encode(encoding))
    assert [(line.place[:6], line.prompt, line.fields) for line in lines] == [
        ("line 1", "é\u2028", {"answer": 5}),
        ("line 4", "b", {}),
    ]


@pytest.mark.parametrize(
    "row",
    [
        b'{"prompt": "a"',
        b'"prompt"',
        b'{"question": "a"}',
        b'{"prompt": 3}',
        b'{"prompt": " "}',
        b'{"prompt": []}',
        b'{"prompt": [{"role": "user"}]}',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "half an emoji \\ud83d"}',
    ],
)
def test_a_malformed_line_is_named_by_its_number(tmp_path, row):
    with pytest.raises(UsageError, match=r"line 3 of .*p\.jsonl"):
        read(tmp_path, b'{"prompt": "a"}\r\n\r\n' + row + b'\r\n{"prompt": "b"}')


def test_an_empty_or_missing_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no prompts"):
        read(tmp_path, b"\n")
    with pytest.raises(UsageError, match="cannot be read"):
        read_prompts(str(tmp_path / "other.jsonl"))


def test_a_reward_gets_copies_of_the_fields_that_it_takes():
    popping = Reward(lambda p, c, answer: answer.pop(), [LINE])
    assert [popping(LINE, "x"), popping(LINE, "x")] == [5, 5]
    assert Reward(lambda p, c, **fields: len(fields), [LINE])(LINE, "x") == 2
    assert Reward(lambda p, c: (p, c) == ("2 + 3?", "x"), [LINE])(LINE, "x") == 1
    with pytest.raises(UsageError, match=r"does not fit line 7 .* 'solution'"):
        Reward(lambda p, c, solution: 0, [LINE])


@pytest.mark.parametrize("value", [True, np.True_, np.float32(1), torch.tensor(1)])
def test_any_kind_of_number_is_a_reward(value):
    assert Reward(lambda p, c: value, [LINE])(LINE, "x") == 1


@pytest.mark.parametrize("value", [math.nan, -math.inf, None, "1", [1.0], np.ones(2), 1j])
def test_what_is_no_finite_number_is_refused(value):
    with pytest.raises(UsageError, match=r"line 7 .* 'x'.* one finite number"):
        Reward(lambda p, c: value, [LINE])(LINE, "x")


def test_a_reward_that_raises_is_reported_with_its_case():
    with pytest.raises(UsageError, match=r"line 7 .* 'x', raised ValueError.*test_prompt_file.py, line"):
        Reward(lambda p, c: int(c), [LINE])(LINE, "x")
