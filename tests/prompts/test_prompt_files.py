"""Reading prompt files as people save them, and the traps of this field."""

import csv
import datetime
import json
import zipfile

import openpyxl
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.prompts import tables
from circuitcheck.prompts.roles import positions
from circuitcheck.prompts.tokens import Tokeniser

HEADER = "prompt,correct,incorrect\n"
NOTED = "prompt,correct,incorrect,note\n"
CLEAN = HEADER + '"Zoë, at home, saw",None,NA\nThe year 13,01,64\nIt is,true,she\n'
EXPECTED = [
    ("Zoë, at home, saw", (" None",), (" NA",)),
    ("The year 13", ("01",), ("64",)),
    ("It is", (" true",), (" she",)),
]
CELLS = list(csv.reader(CLEAN.splitlines()))


@pytest.fixture
def read(tmp_path):
    def read(content, name="mine.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cc.load_prompts(tmp_path / name, **options)

    return read


def essentials(prompts):
    return [(row.text, row.correct, row.incorrect) for row in prompts]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace(HEADER, " Prompt,CORRECT ,Incorrect\n"),
        "My prompts, second try\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("ë", "e\u0308").replace('saw"', 'saw  "').replace(",she", ", she "),
        *("\n".join(separator.join(row) for row in CELLS) for separator in ";\t|"),
        "sep=;\n" + "\n".join(";".join(row) + ";" for row in CELLS),
        "\n".join(", ".join(f'"{cell}"' for cell in row[::-1]) for row in CELLS),
        "\n".join(f'{index or ""},"{row[0]}",{row[1]},{row[2]}' for index, row in enumerate(CELLS)),
    ],
)
def test_forms_of_one_table(read, content):
    assert essentials(read(content)) == EXPECTED


def test_json_forms(read):
    rows = [dict(zip(CELLS[0], row, strict=True)) for row in CELLS[1:]]
    for content in (json.dumps(rows), json.dumps({"prompts": rows}, indent=2), "\r\n\r\n".join(map(json.dumps, rows))):
        assert essentials(read(content.replace('"64"', "64").replace('"true"', "true"), "mine.json")) == EXPECTED


def test_xlsx(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "mine.xlsx"
    sheet = book.create_sheet("prompts")
    for row in [["Title"], [], *CELLS]:
        sheet.append(row)
    sheet["B5"], sheet["C5"], sheet["B5"].number_format = 1, 64, "00"
    book.save(path)
    assert essentials(cc.load_prompts(path)) == EXPECTED
    for converted in (True, datetime.date(2020, 3, 1)):
        sheet["B6"] = converted
        book.save(path)
        with pytest.raises(cc.PromptError, match="row 6: the spreadsheet turned the correct answer into"):
            cc.load_prompts(path)


def test_the_fields_own_formats(read, tiny):
    item = {"clean": "Ann saw Tom", "corrupt": "Tom saw Ann", "answers": [" he"], "wrong_answers": [" she", " so"]}
    prompts = read(json.dumps({"word_idxs": {"S": 0, "end": 2}, "seq_labels": [], "prompts": [item]}), "auto.json")
    assert (prompts[0].corrupted, prompts[0].incorrect) == ("Tom saw Ann", (" she", " so"))
    assert [positions(tiny.tokeniser, prompts.with_bos(bos), "S end") for bos in (True, False)] == [[(1, 3)], [(0, 2)]]
    for names in ("correct_idx,incorrect_idx", "clean_answer_idx,corrupted_answer_idx"):
        (row,) = read(f",clean,corrupted,corrupted_hard,{names}\n0,a b,a c,a d,12,7\n")
        assert (row.correct, row.incorrect, row["corrupted_hard"]) == ((12,), (7,), "a d")
    line = json.dumps({"clean_prefix": "A cat", "patch_prefix": "Cats", "clean_answer": " is", "patch_answer": " are"})
    assert essentials(read(line + "\n", "one.json")) == [("A cat", (" is",), (" are",))]


@pytest.mark.parametrize(
    ("prompt", "answer", "joined"),
    [
        ("so", "she", " she"),
        ("so ", "she", " she"),
        ("year 13", "64", "64"),
        ("1 2", " 3", " 3"),
        ("2 + 2 =", "4", " 4"),
        ("Ann", "'s", "'s"),
        ('said "', "No", "No"),
        ("A:\n", "Yes", "Yes"),
        ("我是", "人", "人"),
    ],
)
def test_how_an_answer_joins_its_prompt(prompt, answer, joined):
    assert cc.load_prompts([{"prompt": prompt, "correct": answer, "incorrect": " x"}])[0].correct == (joined,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "holds no prompts"),
        ("a,b,c\n1,2,3\n", "no header"),
        ("prompt,wrong\na,b\n", "row 2: no 'correct' column"),
        (HEADER + "a,b,c\nAnn, Tom,he,she\n", "row 3: 'she' is under no column name"),
        (HEADER + "a,b,\n", "row 2: the incorrect answer is empty"),
        (HEADER + ",b,c\n", "row 2: the prompt is empty"),
        (HEADER + 'a,b,c\n"open,b,c\nd,e,f\n', "row 3: unexpected end of data"),
        (HEADER + "a,b,c\n" + HEADER, "row 3: repeats the header"),
        (HEADER + "a,b,c\n d,b,c\n", "row 3: a prompt starts with a space and others do not"),
        (HEADER + "a\0,b,c\n", "row 2: the prompt holds a NUL"),
        (HEADER + "year 13 ,64,65\n", "row 2: the prompt ends in a space"),
        ("prompt,Prompt,correct,incorrect\n", "row 1: the column 'prompt' appears twice"),
        ("prompt,clean,correct,incorrect\na,a,b,c\n", "row 2: two columns give the prompt"),
        ("clean,correct_idx,incorrect_idx\na,1.5,2\n", "row 2: the token id '1.5' is not a whole number"),
        ("prompt,correct,incorrect,cluster\na,b,c,x\nd,b,c,\n", "row 3: the cluster is empty"),
        ("prompt,correct,incorrect,cluster\na,b,c,x\na,b,c,y\n", "row 3: repeats the prompt of .*row 2"),
        (NOTED + "After lunch, Mary,was,were\n", "row 2: ' Mary' starts with a space, so it may be the rest of 'After"),
        (NOTED + "a,b,c\nAfter lunch, Mary, was, were\n", "row 3: ' Mary' starts with a space"),
        ("correct;incorrect;prompt;note\nwas;were;Well; Mary\n", "row 2: ' Mary' starts with a space"),
        (HEADER.replace(",", "\t") + '"Open\ta\tb\nNext\ta\tb\nShut"\ta\tb\n', "row 2: a quote opens here"),
        (HEADER + 'x,a,b\n"Open,a,b\nShut",a,b\n', "row 3: a quote opens here"),
        pytest.param(HEADER + "a" * 140_000 + ",b,c\n", "row 2: a cell holds more than 100,000", id="140,000"),
        pytest.param(HEADER + "a" * 100_001 + ",b,c\n", "row 2: a cell holds more than 100,000", id="100,001"),
        pytest.param(HEADER + '"' + "a\n" * 70_000 + '",b,c\n', "row 2: a cell holds more than 100,000", id="lines"),
        (CLEAN.encode("cp1252"), "row 2: not UTF-8"),
    ],
)
def test_bad_files_name_the_file_row_and_cause(read, content, message):
    with pytest.raises(cc.PromptError, match=f"mine.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"prompt": "a", "correct": "b", "incorrect": "c"}\n{"prompt": }\n', "row 2: not valid JSON"),
        ("a.json", '[{"prompt": "a", "correct": null, "incorrect": "c"}]', "item 1: the correct answer is empty"),
        ("a.json", '[{"prompt": "a \\ud83d", "correct": "b", "incorrect": "c"}]', "item 1: the prompt holds half of a"),
        ("a.json", "[1]", "item 1: expected an object"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.xlsx", "text", "not an xlsx workbook"),
        ("a.pdf", "text", "unknown file type"),
    ],
    ids=lambda value: value[:20],
)
def test_other_bad_files(read, name, content, message):
    with pytest.raises(cc.PromptError, match=f"{name}.*{message}"):
        read(content, name)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"correct": "Zq" * 60}, "an answer is 12. tokens; the limit is 100"),
        ({"correct": " she"}, "' she' is both correct and incorrect"),
        ({"correct": None, "correct_idx": 99_999}, "token id 99999 is outside the vocabulary"),
        ({"correct": None, "correct_idx": -1}, "token id -1 is outside the vocabulary"),
        ({"corrupted": "Tom saw the dog"}, "the words around 'who' cannot be found in the corrupted form"),
        ({"corrupted": "Ann saw Tom "}, "the prompt and its corrupted form are identical"),
        ({"corrupted": ""}, "no corrupted prompt"),
        ({"who": "An"}, "the who 'An' is not in the prompt"),
        ({"prompt": "Ann saw Ann"}, "the who 'Ann' occurs 2 times"),
        (
            {"prompt": "Ann" + " saw" * 99, "corrupted": "Tom" + " saw" * 99},
            "the prompt has 101 tokens; the model reads 96",
        ),
    ],
)
def test_traps_that_need_the_tokenizer(tiny, cells, message):
    good = {"prompt": "Ann saw Tom", "corrupted": "Tom met Ann", "correct": "he", "incorrect": "she", "who": "Ann"}
    bad = {column: cell for column, cell in (good | cells).items() if cell is not None}
    with pytest.raises(cc.PromptError, match=f"mine, item 2: {message}"):
        cc.patch_heads(tiny, cc.load_prompts([good, bad], name="mine"), "L0H0", at="who")


def test_roles_by_occurrence_and_in_one_column(tiny):
    prompts = cc.load_prompts(
        [{"prompt": "Ann saw Tom and Ann left", "correct": "he", "incorrect": "she", "roles": "A=Ann#2; b=saw Tom"}]
    )
    assert [positions(tiny.tokeniser, prompts, role)[0] for role in ("a", "b", "b+1", "b-1")] == [
        (5,),
        (2, 3),
        (4,),
        (1,),
    ]


def test_commas_spaces_and_line_breaks_that_are_meant(read):
    rows = ['"After lunch, Mary",was,were', "Ann, was, were,x", 'Tom," was",were,x', '"Q: a, b, c, d\nA:",was,were,x']
    found = read(NOTED + "\n".join(rows))
    assert found.texts == ["After lunch, Mary", "Ann", "Tom", "Q: a, b, c, d\nA:"]
    assert {row.correct + row.incorrect for row in found} == {(" was", " were")}


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("<|endoftext|>", ("<|endoftext|>",)),
        (".|<|endoftext|>|so", (".", "<|endoftext|>", " so")),
        ("['gem', 'gems']", (" gem", " gems")),
        ("[' gem' ' gems']", (" gem", " gems")),
        ('["it\'s","a|b"]', (" it's", " a|b")),
        ("[MASK]", (" [MASK]",)),
    ],
)
def test_sets_and_special_tokens(cell, answers):
    assert cc.load_prompts([{"prompt": "A", "correct": cell, "incorrect": "x"}])[0].correct == answers


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"word_idxs": {"who": 1, "end": 3}}, "'end' at token 3, but the prompt has 3 tokens"),
        ({"word_idxs": {"who": 0, "end": 1}}, "'end' at token 1, but the last token is 2"),
        ({"word_idxs": {"who": 1}, "who": "Ann"}, "'who' at token 1, but 'Ann' is token 0"),
        ({"word_idxs": {"who": 0, "IO": 1}}, "'io' at token 1, but 'Tom' is token 2"),
    ],
)
def test_token_indices_are_checked_against_the_text(tiny, cells, message):
    prompts = cc.load_prompts([{"prompt": "Ann saw Tom", "correct": "Tom", "incorrect": "Ann", **cells}])
    with pytest.raises(cc.PromptError, match=f"item 1: word_idxs puts {message}"):
        cc.attention(tiny, prompts, to="who")


def test_token_ids_are_checked_against_the_text(tiny, tiny_oracle):
    he, she = tiny_oracle.ids(" he she")

    def answers(**cells):
        return tiny.tokeniser.answers(cc.load_prompts([{"clean": "Ann saw", "clean_answer": "he", **cells}]))

    assert answers(clean_answer_idx=he, corrupted_answer_idx=she) == [((he,), (she,))]
    assert answers(clean_answer_idx=7, corrupted_answer_idx=8, corrupted_answer="she") == [((he,), (she,))]
    with pytest.raises(cc.PromptError, match="item 1: token id 7 is not ' he' for this model"):
        answers(clean_answer_idx=7, corrupted_answer_idx=8)


def test_digits_run_on_with_a_tokenizer_that_adds_a_space(gpt2):
    inner = tokenizers.Tokenizer.from_str(gpt2.tokeniser._tokenizer.backend_tokenizer.to_str())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokeniser = Tokeniser(
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner, add_prefix_space=True), 50257, 99, "gpt2"
    )
    assert tokeniser.decode(tokeniser._tokenizer.encode("6", add_special_tokens=False)[0]) == " 6"
    (answers,) = tokeniser.answers(cc.load_prompts([{"prompt": "the year 13", "correct": "6", "incorrect": "or"}]))
    assert [tokeniser.decode(token) for (token,) in answers] == ["6", " or"]


def test_a_typed_bos_is_not_doubled(tiny):
    typed, plain = (
        cc.load_prompts([{"prompt": text, "correct": "he", "incorrect": "she"}]) for text in ("<|endoftext|>Ann", "Ann")
    )
    assert tiny.tokeniser.prompts(typed) == tiny.tokeniser.prompts(plain)


def test_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(cc.PromptError, match="the limit is 200 MB"):
        cc.load_prompts(tmp_path / "big.csv")
    with pytest.raises(cc.PromptError, match="1,000,001 rows; the limit is 1,000,000"):
        read(HEADER + "a,b,c\n" * 1_000_001)
    monkeypatch.setattr(tables, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "swells.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2_000_000)
    with pytest.raises(cc.PromptError, match="holds 2 MB"):
        cc.load_prompts(tmp_path / "swells.xlsx")


WORDS = st.text("abZé01,;\"'\t|<\n ", min_size=1, max_size=12).map(lambda text: f"x{text}y")


@given(
    st.lists(WORDS, min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.permutations(range(3)),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, texts, separator, ending, title, order):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [CELLS[0], *([text, "NA", "01"] for text in texts)]
        writer = csv.writer(file, delimiter=separator, lineterminator=ending)
        writer.writerows([["A title"], []] * title + [[row[column] for column in order] for row in rows])
    assert essentials(cc.load_prompts(path)) == [(text, (" NA",), (" 01",)) for text in texts]


@given(
    st.text('prompt,correct\n"{}[]:;\0 1', max_size=40),
    st.sampled_from([".csv", ".json", ".toml"]),
    st.sampled_from(["", HEADER]),
)
def test_any_text_reads_or_gives_a_prompt_error(tmp_path_factory, text, suffix, header):
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    path.write_text(header + text)
    try:
        outcome = cc.load_prompts(path)[0].place
    except cc.PromptError as error:
        outcome = str(error)
    assert path.name in outcome


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, unique=True),
    st.sampled_from([" ", ",", ", ", "\n"]),
    st.booleans(),
)
def test_head_names_round_trip(heads, separator, lower):
    names = [f"L{layer}H{head}" for layer, head in heads]
    parts = cc.parse_parts(separator.join(names).lower() if lower else separator.join(names))
    assert [(part.layer, part.unit) for part in parts] == heads
    assert list(map(str, cc.parse_parts(parts))) == names


@pytest.mark.parametrize("name", ["", "L7", "H3", "L7H", "L-1H0", "L7H3x", "7.", "L7H3L9H5", "L7H3.z"])
def test_bad_head_names_are_refused(name):
    with pytest.raises(cc.CircuitcheckError, match="expected"):
        cc.ablate(name)
