import gzip
import json

import pytest

from culet.bench.prompts import read_prompts
from culet.errors import ConfigError

PROMPTS = ["Un café ?", "[1] one\u2028line"]
SHAREGPT = [
    {"id": 1, "conversations": [{"from": "gpt", "value": "Hello"}, {"from": "human", "value": PROMPTS[0]}]},
    {"id": 2, "conversations": []},
    {"id": 3, "conversations": [{"from": "human", "value": " "}, {"from": "user", "value": PROMPTS[1]}]},
]


def lines(records, **options):
    return "\n".join(json.dumps(record, ensure_ascii=False, **options) for record in records)


FORMS = {
    "sharegpt.json": json.dumps(SHAREGPT, indent=2),
    "sharegpt.json.txt": json.dumps(SHAREGPT),
    "sharegpt.jsonl": lines(SHAREGPT) + "\n\n",
    "indented.JSONL": lines(SHAREGPT, indent=1),
    "keyed": lines([{"prompt": PROMPTS[0]}, {"prompt": None, "text": PROMPTS[1]}]),
    "openai.jsonl": lines({"messages": [{"role": "user", "content": [{"text": text}]}]} for text in PROMPTS),
    "turns.jsonl": lines([{"role": "system", "content": "Hi"}, {"role": "user", "content": text}] for text in PROMPTS),
    "strings.json": json.dumps(PROMPTS),
    "plain.txt": "\n \n".join(PROMPTS),
}
SAVERS = {
    "utf-8": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(name, saver, tmp_path):
    (tmp_path / name).write_bytes(SAVERS[saver](FORMS[name]))
    assert read_prompts(tmp_path / name, 10) == PROMPTS
    assert read_prompts(tmp_path / name, 1) == PROMPTS[:1]


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "cut', "line 2"),
        ("a.jsonl", b'{"prompt": "a"}\n{"query": "b"}', "Record 2 of .* none of the keys"),
        ("a.json", b"[1]", "neither a text nor a conversation"),
        ("a.txt", "tea\ncafé".encode("cp1252"), "Line 2 of .* not UTF-8"),
        ("a.txt", b"\n \n", "no prompts"),
        ("a.csv", b"id,prompt\n1,Hi", "is a table"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(name, data, complaint, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=complaint):
        read_prompts(tmp_path / name, 10)
