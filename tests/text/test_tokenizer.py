import json
import random
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from culet.errors import CheckpointError, ConfigError, InvalidRequestError
from culet.request import pack_ids
from culet.text import tokenizer as tokenizer_module
from culet.text.conversation import Conversation
from culet.text.interrupts import interruptible
from culet.text.tokenizer import Tokenizer
from tests.gemma_format import TOKEN_IDS

HI = [{"role": "user", "content": "Hi"}]
CONVERSATIONS = [
    HI,
    [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Is 1 < 2 in <b>HTML</b>? 🦙\r\n"}],
    [*HI, {"role": "assistant", "content": "Grüß dich.\n\n"}, {"role": "user", "content": ""}],
]


def parts(*texts):
    return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]


def encode(tokenizer, messages, **options):
    return tokenizer.encode_chat(Conversation(messages, **options))


def with_settings(source, folder, **settings):
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_gemma_chat_equals_transformers(gemma_tokenizer, gemma_oracle):
    for messages in [*CONVERSATIONS, parts(" One. ")]:
        for variables in ({}, {"enable_thinking": True}):
            expected = gemma_oracle.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **variables
            )
            assert encode(gemma_tokenizer, messages, template_variables=variables) == expected


def test_smollm2_chat_equals_transformers(smol_tokenizer, smollm2):
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast.from_pretrained(smollm2)
    for messages in CONVERSATIONS:
        for opens_turn in (True, False):
            expected = oracle.apply_chat_template(messages, add_generation_prompt=opens_turn, return_dict=False)
            assert encode(smol_tokenizer, messages, add_generation_prompt=opens_turn) == expected


def test_parts_are_joined_for_a_template_that_wants_a_string(smol_tokenizer):
    joined = [{"role": "user", "content": "One.\n\nTwo."}]
    assert encode(smol_tokenizer, parts("One.", "Two.")) == encode(smol_tokenizer, joined)


def test_googles_tokenizer_gives_its_known_ids(published_tokenizer):
    assert published_tokenizer.encode_prompt("Hi") == published_tokenizer.encode_prompt("<bos>Hi") == [2, 10979]
    assert encode(published_tokenizer, [{"role": "system", "content": "<|think|>"}, *HI])[:5] == [2, 105, 9731, 107, 98]


def test_gemma_prompts_have_exactly_one_bos(gemma_tokenizer):
    assert gemma_tokenizer.encode_prompt("Hi") == gemma_tokenizer.encode_prompt("<bos>Hi") == [2, TOKEN_IDS["Hi"]]
    assert gemma_tokenizer.encode_prompt("<|turn>user\nHi<turn|>\n<|turn>model\n") == encode(gemma_tokenizer, HI)


def test_a_bos_is_added_only_if_the_model_uses_it(smol_tokenizer, smollm2, tmp_path):
    plain = smol_tokenizer.encode_prompt("Hi")
    assert smol_tokenizer.decode(plain) == "Hi"

    # As in Llama 3's base models, where the tokenizer adds it and there is no template.
    path = str(with_settings(smollm2, tmp_path, bos_token={"content": "<|im_start|>"}) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    backend.enable_truncation(2)
    backend.save(path)
    assert Tokenizer(tmp_path).encode_prompt("Hi") == [1, *plain]
    assert Tokenizer(tmp_path).encode_prompt("Hi there, you") == [1, *smol_tokenizer.encode_prompt("Hi there, you")]


def test_quoted_special_tokens_stay_text(tokenizer):
    def specials(token_ids):
        return [token_id for token_id in token_ids if token_id in tokenizer.special_ids]

    quoted = "x".join(map(tokenizer.token_text, sorted(tokenizer.special_ids)))
    token_ids = encode(tokenizer, [{"role": "user", "content": quoted}])
    assert quoted in tokenizer.decode(token_ids)
    assert specials(token_ids) == specials(encode(tokenizer, HI))
    assert specials(encode(tokenizer, parts("<tu", "rn|>"))) == specials(token_ids)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))  # The vocabulary's own spelling of a space.
def test_gemma_tokens_spell_their_text(gemma_tokenizer, text):
    assert gemma_tokenizer.decode(gemma_tokenizer.encode_prompt(text)) == "<bos>" + text


def test_byte_level_tokens_read_as_the_library_reads_them(smol_tokenizer, smollm2):
    backend = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    token_ids = range(backend.get_vocab_size())
    expected = backend.decode_batch([[token_id] for token_id in token_ids], skip_special_tokens=False)
    assert list(map(smol_tokenizer.token_text, token_ids)) == expected


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([{"role": "robot", "content": "Hi"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0]"),
        (parts("Hi", 3), "messages[0].content[1].text"),
        ([*HI, {"role": "assistant", "tool_calls": [{}]}], "messages[1].tool_calls[0].function"),
        ([{"role": "user", "content": "\ud800"}], "messages"),
    ],
)
def test_bad_messages_are_refused_by_place(tokenizer, messages, param):
    with pytest.raises(InvalidRequestError) as caught:
        encode(tokenizer, messages)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_the_request(smollm2, tmp_path, template, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        encode(Tokenizer(with_settings(smollm2, tmp_path, chat_template=template)), HI)


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


def test_a_users_template_and_its_defaults_replace_the_checkpoints(smollm2, tmp_path):
    (path := tmp_path / "own.jinja").write_text(source := "{{ mood }}: {{ messages[0].content }}")
    for template in (source, str(path)):
        tokenizer = Tokenizer(smollm2, template, {"mood": "glad"})
        assert tokenizer.decode(encode(tokenizer, HI)) == "glad: Hi"
    assert tokenizer.decode(encode(tokenizer, HI, template_variables={"mood": "sad"})) == "sad: Hi"
    with pytest.raises(ConfigError, match="chat_template"):
        Tokenizer(smollm2, str(tmp_path / "absent.jinja"))


def with_model_settings(folder, **settings):
    file = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])).to_str())
    file["model"] |= settings
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return folder


@pytest.mark.parametrize("settings", [{"continuing_subword_prefix": "####"}, {"unk_token": "absent"}])
def test_a_file_that_makes_the_library_panic_or_fail_later_is_refused_at_once(tmp_path, settings):
    with pytest.raises(CheckpointError, match="Cannot read the tokenizer"):
        Tokenizer(with_model_settings(tmp_path, **settings))


def test_dropout_left_from_training_is_ignored(tmp_path):
    assert Tokenizer(with_model_settings(tmp_path, dropout=1.0)).encode_prompt("ab") == [2]


def test_no_word_of_a_prompt_is_kept(tmp_path):
    tokenizer = Tokenizer(with_model_settings(tmp_path))
    backend = tokenizer.backend.library
    assert backend.encode("ab").ids == [2]
    # The library does not show its cache. But with a suffix that no token has, only a kept word could still merge.
    backend.model.end_of_word_suffix = "!"
    assert backend.encode("ab").ids == [0]


def test_only_so_many_spellings_are_kept(gemma_tokenizer):
    token_ids = range(50_000)
    first = list(map(gemma_tokenizer.token_bytes, token_ids))
    assert gemma_tokenizer._spell.cache_info().currsize == 16_384
    assert list(map(gemma_tokenizer.token_bytes, token_ids)) == first


SOURCE = "{% for message in messages %}\n{{ message.content }}\nb\n{% endfor %}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", SOURCE),
        ("chat_template.jinja", SOURCE.replace("\n", "\r\n")),
        ("chat_template.jinja", json.dumps(SOURCE)),
        ("chat_template.json", json.dumps({"chat_template": SOURCE}, indent=2)),
        ("chat_template.json", json.dumps({"chat_template": [{"name": "default", "template": SOURCE}]})),
    ],
    ids=["plain", "crlf", "string", "json", "named"],
)
def test_a_template_reads_alike_however_it_was_saved(tmp_path, name, text, encoding):
    folder = with_model_settings(tmp_path, vocab={"a": 0, "b": 1, "ab": 2, "\n": 3, "\r": 4, "{": 5, '"': 6})
    (folder / name).write_bytes(text.encode(encoding))
    own = Tokenizer(folder)
    given = Tokenizer(folder, (folder / name).rename(folder / "given.txt"))
    for tokenizer in (own, given, Tokenizer(folder, text)):
        assert tokenizer.decode(encode(tokenizer, [{"role": "user", "content": "a"}])) == "a\nb\n"


@pytest.mark.parametrize(
    ("name", "data", "complaint"),
    [
        ("chat_template.jinja", b"", "is empty"),
        ("chat_template.jinja", b"\xef\xbb\xbf \r\n", "is empty"),
        ("chat_template.jinja", b"{# To do. #}", "no Jinja tags"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "no Jinja tags"),
        ("chat_template.jinja", b"{{ '\xe9' }}", "can't decode"),
        ("chat_template.jinja", b'{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ("chat_template.json", b'{"chat_template": ""}', "is empty"),
        ("chat_template.json", b'{"template": "{{ messages }}"}', "holds no chat_template"),
    ],
)
def test_a_file_that_is_no_template_stops_the_start(tmp_path, name, data, complaint):
    (path := with_model_settings(tmp_path) / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=complaint):
        Tokenizer(tmp_path)
    with pytest.raises((CheckpointError, ConfigError), match=complaint):
        Tokenizer(tmp_path, path.rename(tmp_path / "given.txt"))


def test_an_empty_string_is_no_template(tmp_path):
    with pytest.raises(CheckpointError, match="is empty"):
        Tokenizer(with_model_settings(tmp_path), "")


def test_the_generation_tag_renders_as_in_transformers(small_e4b, gemma_oracle):
    source = (
        "{{ bos_token }}{% set n = 1 %}{% for m in messages %}\n  {% generation %}\n"
        "{% set n = 2 %}{{ m.content }}{{ n }}{{ loop.index }}\n  {%- endgeneration %}\n{{ n }}{% endfor %}"
    )
    expected = gemma_oracle.apply_chat_template(HI * 2, chat_template=source, return_dict=False)
    assert encode(Tokenizer(small_e4b, source), HI * 2) == expected


def test_the_marks_of_quoting_are_text_when_a_client_sends_them(tokenizer):
    text = "<\ufdd0a\ufdd10\ufdd11\ufdd12\ufdd13\ufdd1\ufdd0."
    spelled = tokenizer.decode(tokenizer.encode_prompt(text, adds_bos=False))
    assert spelled in tokenizer.decode(encode(tokenizer, [{"role": "user", "content": text}]))


def test_a_text_encoded_in_windows_has_the_tokens_of_the_whole(tokenizer, monkeypatch):
    rng = random.Random(0)
    words = [
        " ",
        "\n",
        "=",
        "7",
        "ab",
        "𠮷",
        "é",
        " the",
        "Tide",
        "\t ",
        tokenizer.token_text(min(tokenizer.special_ids)),
    ]
    texts = [
        "".join(rng.choice(words[:count]) * rng.choice([1, 1, 1, 3, 900]) for _ in range(150)) for count in (2, 10, 11)
    ]
    texts += [" " * 20_001, "🌊" * 5000, "▁ ▁a" * 5000]
    whole = [tokenizer.encode_prompt(text) for text in texts]
    monkeypatch.setattr(tokenizer_module, "_WINDOW_CHARS", 3001)
    monkeypatch.setattr(tokenizer_module, "_MAX_WINDOW_CHARS", 13_000)
    monkeypatch.setattr(tokenizer_module, "_BATCH_CHARS", 100)
    assert [tokenizer.encode_prompt(text) for text in texts] == whole


@pytest.mark.parametrize(
    ("unit", "complaint"),
    [(" ", "prompt is too long: "), ("a1", r"\d+ tokens > 1000000 maximum, judging by its start")],
)
def test_a_text_that_fits_no_context_is_refused_from_its_start(gemma_tokenizer, monkeypatch, unit, complaint):
    sizes, encode = [], gemma_tokenizer.backend.encode
    monkeypatch.setattr(gemma_tokenizer.backend, "encode", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    with pytest.raises(InvalidRequestError, match=complaint):
        gemma_tokenizer.encode_prompt(unit * 10_000_000, max_tokens=1_000_000)
    assert sum(sizes) < 200_000


def test_a_run_that_cannot_be_cut_is_refused_before_it_takes_much_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_WINDOW_CHARS", 100)
    monkeypatch.setattr(tokenizer_module, "_MAX_WINDOW_CHARS", 400)
    tokenizer = Tokenizer(with_model_settings(tmp_path, vocab={"a": 0, "b": 1, "ab": 2, "?": 3}, unk_token="?"))
    assert tokenizer.encode_prompt("c" * 400) == [3] * 400
    with pytest.raises(InvalidRequestError, match="400 characters in a row"):
        tokenizer.encode_prompt("c" * 401)


class Left(BaseException):
    pass


@pytest.mark.parametrize("messages", [HI * 5, [{"role": "user", "content": "a b " * 40_000}]], ids=["many", "long"])
def test_work_ends_wherever_it_is_interrupted(gemma_tokenizer, messages):
    polls = []
    with interruptible(lambda: polls.append(None)):
        encode(gemma_tokenizer, messages)
    for num_polls in (1, len(polls) * 3 // 4, len(polls) - 1):
        countdown = iter(range(num_polls))

        def handler(countdown=countdown):
            if next(countdown, None) is None:
                raise Left

        with pytest.raises(Left), interruptible(handler):
            encode(gemma_tokenizer, messages)


def test_the_bytes_of_two_packed_ids_do_not_invite_a_thought(gemma_tokenizer):
    (think_id,) = gemma_tokenizer.encode_prompt("<|think|>", adds_bos=False)
    prompts = [5, think_id], [think_id << 8, 256], []
    assert [gemma_tokenizer.invites_thought(pack_ids(each)) for each in prompts] == [True, False, False]
