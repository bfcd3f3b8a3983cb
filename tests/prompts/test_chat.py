"""What goes before a prompt, and chats in the model's own template."""

import json

import pytest
import torch
import transformers
from helpers import assert_close, tiny_model, tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.prompts.roles import positions
from circuitcheck.prompts.tokens import Tokeniser

# Its own words include a name that the prompts use, and it trims messages, as Gemma's and Llama's do.
TEMPLATE = (
    "{{ bos_token }}Ann is here\n{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
SPACED = "{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
ANSWERS = {"correct": "she", "incorrect": "he"}
TALK = [("system", "at home"), ("user", "Ann saw Tom"), ("assistant", "Then")]


def tokeniser(family="llama", adds_bos=True, **options):
    return Tokeniser(tiny_tokenizer(adds_bos, **options), 400, 200, family)


def listed(talk):
    return [{"role": role, "content": content} for role, content in talk]


def written(tokeniser, tokens):
    return "".join(map(tokeniser.decode, tokens))


@pytest.mark.parametrize(
    ("family", "options", "usual"),
    [
        ("llama", {"adds_bos": True}, "<|endoftext|>Ann"),
        ("llama", {"adds_bos": False}, "Ann"),
        ("gpt2", {"adds_bos": False}, "<|endoftext|>Ann"),
        ("gpt_neox", {"adds_bos": False}, "<|endoftext|>Ann"),
        ("gpt2", {"adds_bos": False, "bos_token": None}, "Ann"),
    ],
)
def test_a_prompt_starts_as_its_own_tokenizer_starts_it_unless_asked(family, options, usual):
    own, prompts = tokeniser(family, **options), cc.load_prompts([{"prompt": "Ann", **ANSWERS}])
    assert written(own, *own.prompts(prompts)) == usual
    assert prompts.bos  # Claims ask this to tell the usual prompts from those of `with_bos(False)`.
    assert written(own, *own.prompts(prompts.with_bos(False))) == "Ann"
    if "bos_token" in options:
        with pytest.raises(cc.PromptError, match="item 1: BOS was asked for, but this model has no such token"):
            own.prompts(prompts.with_bos(True))
    else:
        assert written(own, *own.prompts(prompts.with_bos(True))) == "<|endoftext|>Ann"


def test_a_model_with_no_bos_gets_none_and_its_grids_still_run(tmp_path, mixed):
    tiny_tokenizer(bos_token=None).save_pretrained(tmp_path)
    tiny_model("qwen3").save_pretrained(tmp_path)
    model, evidence = cc.load_model(tmp_path), cc.Evidence()
    assert cc.measure(model, mixed, lambda logits, prompt: len(prompt.tokens))[0] == 3
    (check,) = evidence.above(cc.ablation_grid(model, mixed, "L1H1")).checks
    assert [cell.choices["bos"] for cell in check.cells] == ["off"] * 6
    assert evidence.sets[0].bos is False


@pytest.mark.parametrize("talk", [TALK[1:2], TALK[:2], TALK, [*TALK, ("user", "the dog left")]], ids=len)
def test_messages_get_the_templates_tokens_and_one_bos(talk):
    own, prompts = tokeniser(chat_template=TEMPLATE), cc.load_prompts([{"messages": listed(talk), **ANSWERS}])
    begun = talk[-1][0] == "assistant"
    expected = own._tokenizer.apply_chat_template(
        listed(talk), add_generation_prompt=not begun, continue_final_message=begun, return_dict=False
    )
    assert expected.count(0) == 1
    assert own.prompts(prompts) == own.prompts(prompts.with_bos(True)) == [tuple(expected)]
    assert own.prompts(prompts.with_bos(False)) == [tuple(expected[1:])]
    assert prompts[0].correct == (" she" if begun else "she",)


def test_every_way_of_writing_a_chat_gives_the_same_prompts(tmp_path):
    twin = listed([TALK[0], ("user", "Tom saw Ann"), TALK[2]])
    cells = {**dict(TALK), "corrupted": "Tom saw Ann", **ANSWERS}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": listed(TALK), "corrupted": twin, **ANSWERS}))
    (tmp_path / "b.csv").write_text("Chats\n\n" + ";".join(map(str.title, cells)) + "\n" + ";".join(cells.values()))
    (tmp_path / "c.toml").write_text("[[templates]]\n" + "".join(f'{key} = "{text}"\n' for key, text in cells.items()))
    (tmp_path / "d.tsv").write_text(
        f"messages\tcorrupted\tcorrect\tincorrect\n{json.dumps(listed(TALK))}\t{json.dumps(twin)}\tshe\the"
    )
    every = [cc.load_prompts(file) for file in sorted(tmp_path.iterdir())]
    every.append(
        cc.load_prompts([{"prompt" if key == "user" else key: text for key, text in cells.items()}], chat=True)
    )
    every.append(
        cc.load_prompts([cells | {"user": " Ann saw Tom ", "corrupted": "", "other": "Tom saw Ann"}]).corrupted_by(
            "other"
        )
    )
    own = tokeniser(chat_template=TEMPLATE)
    assert {written(own, *own.corrupted(prompts)) for prompts in every} == {
        "<|endoftext|>Ann is here\n[system]\nat home\n[user]\nTom saw Ann\n[assistant]\nThen"
    }
    assert len({(each[0].text, each[0].speakers, each[0].correct) for each in every}) == 1


def test_beside_a_prompt_column_those_names_are_plain_labels():
    (row,) = cc.load_prompts([{"prompt": "Ann saw", "user": "Ann", "system": "a", "messages": "3", **ANSWERS}])
    assert (row.text, row.speakers, row["user"], row["messages"]) == ("Ann saw", (), "Ann", "3")


WORDS = st.lists(st.sampled_from(["saw", "here", "user", "assistant", "is", "\n", "é"]), max_size=3).map(" ".join)


@given(before=WORDS, after=WORDS, system=WORDS, bos=st.sampled_from(["auto", False]))
def test_a_role_is_found_in_the_message_and_never_in_the_template(before, after, system, bos):
    own = tokeniser(chat_template=TEMPLATE)
    row = {"system": system, "user": f"{before} Ann {after}", "who": "Ann", **ANSWERS}
    prompts = cc.load_prompts([row], bos=bos)
    (tokens,), (found,) = own.prompts(prompts), positions(own, prompts, "who")
    assert written(own, [tokens[at] for at in found]).strip() == "Ann"
    assert "[user]" in written(own, tokens[: found[0]])


def test_a_reply_starts_with_a_space_only_if_the_template_writes_one():
    prompts = cc.load_prompts([{"user": "Ann saw", "correct": "Ann", "incorrect": "Tom"}])
    for template, expected in ((TEMPLATE, "Ann"), (SPACED, " Ann")):
        own = tokeniser(chat_template=template)
        assert written(own, own.continuations(prompts)[0].correct[0]) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hello"}, "expected messages like"),
        ({"messages": [{"role": "user"}]}, "message 1 has role; expected"),
        ({"messages": listed([("tool", "a")])}, "message 1 is from 'tool'"),
        ({"messages": listed([("user", ["a"])])}, "the user's message must be text"),
        ({"messages": listed(TALK[:1])}, "must end with the user's message"),
        ({"messages": listed(TALK), "system": "a"}, "both 'messages' and 'system'"),
        ({"messages": listed(TALK), "corrupted": listed(TALK[1:])}, "the same speakers"),
        ({"user": " "}, "the user's message is empty"),
        ({"user": "a ␞ b"}, "separates messages"),
    ],
)
def test_a_bad_chat_is_refused_by_row(row, message):
    with pytest.raises(cc.PromptError, match=f"item 1: .*{message}"):
        cc.load_prompts([row | ANSWERS])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('No system role') }}", r"refuses these messages \(No system role\)"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", "rewrites a message"),
    ],
)
def test_a_template_that_cannot_serve_is_named(template, message):
    with pytest.raises(cc.PromptError, match=f"item 1: .*{message}"):
        positions(
            tokeniser(chat_template=template), cc.load_prompts([{"user": "Ann saw", "who": "Ann", **ANSWERS}]), "who"
        )


@pytest.mark.other_models
def test_smollm2_instruct():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = cc.load_model(name, device="cpu"), transformers.AutoTokenizer.from_pretrained(name)
    own = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    capitals = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin", "Japan": "Tokyo"}
    capitals |= {"Egypt": "Cairo", "Greece": "Athens", "Ireland": "Dublin", "Austria": "Vienna", "Russia": "Moscow"}
    rows = [
        {
            "user": f"What is the capital of {country}?",
            "corrupted": f"What is the capital of {other}?",
            "assistant": "It is",
            "country": country,
            "correct": capitals[country],
            "incorrect": capitals[other],
        }
        for country, other in zip(capitals, reversed(capitals), strict=True)
    ]
    prompts, differences, looks = cc.load_prompts(rows), [], []
    for row in rows:
        talk = listed((role, row[role]) for role in ("user", "assistant"))
        ids = tokenizer.apply_chat_template(talk, continue_final_message=True, return_dict=False)
        country, right, wrong = (tokenizer.encode(" " + row[key])[0] for key in ("country", "correct", "incorrect"))
        with torch.no_grad():
            output = own(torch.tensor([ids]), output_attentions=True)
        differences.append(output.logits[0, -1, right] - output.logits[0, -1, wrong])
        looks.append(torch.cat(output.attentions)[:, :, -1, ids.index(country)])
    assert_close(cc.logit_diff(model, prompts), differences)
    assert_close(cc.attention(model, prompts, to="country"), torch.stack(looks))

    # The answer depends on the country, so patching the first MLP there restores it; at a later token it does not.
    evidence = cc.Evidence()
    assert evidence.above(cc.restored_share(model, prompts, "L0MLP", at="country"), 0.5)
    assert evidence.above(cc.restored_share(model, prompts, "L0MLP", at="country+1"), 0.5).verdict == "refuted"
    plain = cc.load_prompts([{"prompt": "The capital of France is", "correct": "Paris", "incorrect": "Rome"}])
    assert model.tokeniser.prompts(plain) == [tuple(tokenizer.encode(plain[0].text))]
