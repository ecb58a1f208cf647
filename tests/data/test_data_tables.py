"""Users' own tables, as people and spreadsheets write them."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from symfx.data import DataError, layout, load_table, sheet

RANDOM = np.random.default_rng(0)
CODES = np.arange(150) // 50
X = (RANDOM.normal(size=(150, 3)) * [1, 2, 900] + [5, 0, 5000]).round(2)
KINDS = np.array(["ash", "birch", "épicéa"])[CODES]
HEADER = "length,width,mass,tree\n"


def table(form="{0},{1},{2},{kind}", header=HEADER):
    rows = (form.format(*X[i], kind=KINDS[i], code=CODES[i], i=i, odd=i % 2) for i in range(150))
    return header + "".join(f"{row}\n" for row in rows)


TEXT = table()
LINES = TEXT.splitlines(keepends=True)
GERMAN = str.maketrans(",.", ";,")


@pytest.fixture
def read(tmp_path, monkeypatch):
    # Several blocks, and rows beyond those that decide the layout.
    monkeypatch.setattr(sheet, "BLOCK_CELLS", 200)
    monkeypatch.setattr(layout, "HEAD_ROWS", 120)

    def read(content, label=None, **options):
        path = tmp_path / ("mine.npz" if isinstance(content, dict) else "mine.csv")
        if isinstance(content, dict):
            np.savez(path, **content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_table(str(path), label, **options)

    return read


def check(data, inputs=X):
    """Each row is there once, with its label, standardised by the training rows."""
    rows = np.empty(150, int)
    rows[np.argsort(data.inputs[:, 2])] = np.argsort(inputs[:, 2])
    train = inputs[rows[data.train]]
    assert_allclose(data.inputs, (inputs[rows] - train.mean(axis=0)) / train.std(axis=0), atol=1e-6)
    assert_array_equal(data.labels, CODES[rows].astype("int32"), strict=True)
    assert (data.classes, data.divisor, data.inputs.dtype) == (3, 1, "float32")
    assert data.inputs.flags.c_contiguous
    return rows


SPELLINGS = {
    "plain": TEXT,
    "gzip": gzip.compress(TEXT.encode()),
    **{code: TEXT.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "utf-16 with a padded label": TEXT.replace("ash", "ash\0", 1).encode("utf-16"),
    "utf-32": TEXT.encode("utf-32"),
    "a header in shift-jis": table("{0},{1},{2},{code}", "長さ,幅,重さ,木\n").encode("cp932"),
    "excel's hint after a mark": ("sep=;\n" + TEXT.replace(",", ";")).encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", "   "),
    "padded": table(' {0} , {1}, {2} , "{kind}" '),
    "excel's hint": "sep=;\n" + TEXT.replace(",", ";"),
    "decimal commas": TEXT.translate(GERMAN),
    "thousands": table('{0},{1},"${2:,.2f}",{kind}'),
    "german thousands": table("{0};{1};{2:,.2f};{kind}", HEADER.replace(",", ";")).translate(
        str.maketrans(",.", ".,")
    ),
    "quoted": table('"{0}","{1}","{2}","{kind}"'),
    "titles": "Trees of 2024,,,\nRows:,150\n\n" + TEXT + "\nSource: the forest\n",
    "units and total": HEADER + "m,m,kg,\n" + table(header="") + "Total,1,2,\n",
    "blank rows": TEXT.replace("ash\n", "ash\n\n,,,\n"),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "joined": "".join([*LINES[:70], HEADER, "# more trees\n", *LINES[70:]]),
    "case and accents": TEXT.replace("ash", "ASH.", 3).replace("é", "e\u0301", 3),
    "no header": table(header=""),
    "no header, label first": table("{code},{0},{1},{2}", ""),
    "numbered header": table("{0},{1},{2},{code}", "0,1,2,3\n"),
    "years": table(header="2019,2020,2021,tree\n"),
    "savetxt": table("{0:e} {1:e} {2:e} {code:e}", "# a b c d\n"),
    "pandas": table("{i},{0},{1},{2},{kind}", "," + HEADER),
    "pandas, sampled": table("{code}{odd},{0},{1},{2},{kind}", "," + HEADER),
    "pandas, saved twice": table("{i},{code},{0},{1},{2},{kind}", ",Unnamed: 0," + HEADER),
    "pandas, reset": table("{code}{odd},{0},{1},{2},{kind}", "index," + HEADER),
    "decimal commas, no header": table(header="").translate(GERMAN),
    "r": table('"r{i}",{0},{1},{2},{kind}'),
    "identifiers": table("{i}7,tree {i},{code},{0},{1},{2}", "TreeId,name,Class,a,b,c\n"),
    "1 and 1.0": table("{0},{1},{2},{code}").replace(",1\n", ",1.0\n", 9),
    "npz": {"X": X, "y": KINDS},
    "sklearn": {"data": X, "target": CODES * 2 - 1, "names": np.array([None])},
    "unnamed, one-hot images": {"arr_0": X.reshape(150, 1, 3), "arr_1": np.eye(3)[CODES]},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_table(spelling, read):
    data = read(SPELLINGS[spelling])
    check(data)
    assert data[2:5] == (range(100), range(100, 125), range(125, 150))
    assert set(data.labels[data.test]) == {0, 1, 2}  # although the file is sorted
    assert data.digest == read(TEXT).digest


UNICODE = [(mark, code) for mark in ("", "\ufeff") for code in ("utf-8", "utf-16-le", "utf-16-be")]
WESTERN = ["café", "müller", "niño", "œuf", "l’été", "ærø", "são paulo", "é"]
FOREIGN = ["łódź", "кошка", "γάτα", "猫", "ねこ", "고양이", "🙂"]


def drinks(label, rows, ending="\n"):
    body = "".join(f"{i}.5,{7 * i % 5},{label if i % 2 else 'tea'}\n" for i in range(rows))
    return f"a,b,label\n{body[:-1]}{ending}"


def classes(*names):
    return f"{len(names)} classes: {', '.join(sorted(names))}"


@pytest.mark.parametrize("ending", ["\n", ""])  # An even number of bytes could also be UTF-16.
@pytest.mark.parametrize("rows", [6, 300])
@pytest.mark.parametrize(("mark", "encoding"), [*UNICODE, ("", "cp1252")])
def test_labels_keep_their_letters(mark, encoding, rows, ending, read):
    for label in WESTERN if encoding == "cp1252" else WESTERN + FOREIGN:
        data = read((mark + drinks(label, rows, ending)).encode(encoding))
        assert classes("tea", label) in data.notes


@pytest.mark.parametrize("rows", [8, 5000])
@pytest.mark.parametrize(("mark", "encoding"), [*UNICODE, ("", "cp1252")])
def test_a_single_accent_at_the_end_decides_the_encoding(mark, encoding, rows, read):
    for label in ("café", "œuf"):
        data = read(f"{mark}{drinks('milk', rows)}1,2,{label}\n".encode(encoding))
        assert classes("tea", "milk", label) in data.notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_settles_the_encoding(encoding, read):
    for label in ("\x1b[32mgreen\x1b[0m", "58€ or more", "≥5"):
        assert classes("tea", label) in read(drinks(label, 8).encode(encoding)).notes


@pytest.mark.parametrize("label", ["Kind", "kind", "1"])
def test_the_label_can_be_chosen(label, read):
    data = read(table("{code},{0},{1},{2},{odd}", "Kind,a,b,c,class\n"), label)
    check(data, np.c_[X, np.arange(150) % 2])
    assert "the label is column 1 ('Kind'), as asked" in data.notes


def test_categories_become_one_input_each(read):
    data = read(table("{0},{1},{2},side {odd},{kind}", "a,b,c,side,label\n"))
    check(data, np.c_[X, np.eye(2)[np.arange(150) % 2]])
    assert any("column 4 ('side') is text" in note for note in data.notes)


def test_constant_columns_and_large_offsets_are_safe(read):
    data = read({"x": np.c_[X + 1e8, np.full(150, 0.1)], "y": CODES})
    assert not data.inputs[:, 3].any()
    check(data._replace(inputs=data.inputs[:, :3].copy()))


def test_given_parts_are_kept(read):
    arrays = {"x_train": X[:120], "y_train": CODES[:120], "x_test": X[120:], "y_test": CODES[120:]}
    data = read(arrays)
    assert check(data)[data.test].tolist() == list(range(120, 150)) and len(data.valid) == 20
    arrays |= {
        "x_train": X[:110],
        "y_train": CODES[:110],
        "X_val": X[110:120],
        "y_val": CODES[110:120],
    }
    data = read(arrays)
    assert check(data)[data.valid].tolist() == list(range(110, 120))
    check(read({"x": X, "y": X[:, 0], "tree": KINDS}, "tree"))


def with_line(number, text):
    return "".join([*LINES[: number - 1], f"{text}\n", *LINES[number:]])


REFUSALS = [
    (b"", "is empty"),
    (HEADER, "no rows of data"),
    ("Just a sentence.\nAnd\nmore\n", "no table"),
    (b"PK\x03\x04", "workbook"),
    (gzip.compress(TEXT.encode())[:-30], "cannot read"),
    (TEXT.encode() + bytes(99), "not text"),
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504), "workbook or an archive"),
    (TEXT.encode("utf-16")[:-1], "damaged"),
    (TEXT.encode("utf-16-le") + bytes(100), "is zero"),
    ("Just a sentence.\nAnd\nmore\n".encode("utf-16-le"), "it looks like UTF-16"),
    (np.random.default_rng(0).bytes(4096), "damaged, or not text"),
    (X.tobytes(), "or not text"),
    (with_line(140, "1,oops,3,ash"), "line 140, column 2 ('width') holds 'oops'"),
    (with_line(2, "#DIV/0!,2,3,ash"), "line 2, column 1 ('length') holds '#DIV/0!'"),
    (with_line(2, "1,,3,ash"), "line 2, column 2 ('width') is empty"),
    (with_line(9, "1,2,NaN,ash"), "line 9, column 3 ('mass') holds 'NaN'"),
    (with_line(9, "1,2,1_0,ash"), "holds '1_0'"),
    (with_line(9, '1,2,"3,5",ash'), "same decimal mark"),
    (with_line(9, "1,2,3,"), "line 9, column 4 ('tree') is empty: every row needs a label"),
    (with_line(9, "1,2,3,5,ash"), "line 9 has 5 cells"),
    (with_line(9, '1,2,3,"ash'), "line 9 has a quote"),
    (with_line(151, "1,2"), "line 151"),
    ("1,?,3,ash\n" + table(header=""), "line 1, column 2 holds '?'"),
    (table("{0},{1},{2},{code}") + "1,2,3,x\n", "line 152, column 4 ('tree') holds 'x'"),
    (table("{odd};1.{i:03};{kind}", "a;b;c\n"), "line 2: '1.000' may have thousands or decimals"),
    (table("{0},{1},{2},x{odd};y,{kind}", ""), "';' and ',' split its rows equally well; say with"),
    (with_line(9, "1,2,,ash"), "give --missing drop or --missing mean"),
    (table("{0},{1},{2},{kind}").replace("birch", "ASH").replace("épicéa", "Ash"), "--verbatim"),
    (table(header="a,b,c,d,e\n"), "the header on line 1 has 5 columns"),
    (table("{odd},{1},{2}", "a,b,price\n"), "looks continuous"),
    (table("{0},{1},{2},ash"), "every label"),
    (table("{i},{kind}", "id,label\n"), "no column of numbers"),
    ("".join(LINES[::40]), "too few"),
    ({"a": X, "b": X, "c": X}, "it has a, b, c"),
    ({"x": X, "y": CODES[1:]}, "x has 150 rows, but y has 149"),
    ({"x": np.where(X == X[7, 2], np.nan, X), "y": CODES}, "x[7, 2] is nan"),
    ({"x": X * 1e200, "y": CODES}, "too large"),
    ({"x": X, "y": X}, "one-hot"),
    ({"x": X, "y": KINDS.astype(object)}, "Python objects"),
    ({"x": X, "y": CODES, "x_test": X[:, :2], "y_test": CODES}, "test has 2 features"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_a_bad_table_is_named_with_its_cause(content, message, read):
    with pytest.raises(DataError) as caught:
        read(content)
    assert message in str(caught.value) and "mine." in str(caught.value)


def test_an_unknown_label_lists_the_columns(read):
    with pytest.raises(DataError, match="from 1 to 4, or one of 'length', 'width'"):
        read(TEXT, "height")


@pytest.mark.parametrize(
    "spellings",
    [("BB", "Bb", "bb"), ("1.1", "1.10", "1.100"), ("007", "07", "7"), ("x2", "x²", "X2")],
)
def test_classes_are_never_merged_in_silence(spellings, read):
    rows = [f"{i % 7}.5,{[*spellings, '9'][i % 4]}\n" for i in range(80)]
    merged = read("a,label\n" + "".join(rows))
    (note,) = (note for note in merged.notes if "--verbatim" in note)
    assert merged.classes == 2 and all(repr(spelling) in note for spelling in spellings)
    assert read("a,label\n" + "".join(rows), verbatim=True).classes == 4


@pytest.mark.parametrize("word", ["average", "Total", "mean"])
@pytest.mark.parametrize("last", [1, 50])
def test_a_class_that_is_called_like_a_summary_is_no_footer(word, last, read):
    kinds = [word] * (51 - last) + ["poor"] * 99 + [word] * last
    assert (
        len(read("rating,a\n" + "".join(f"{k},{i}.5\n" for i, k in enumerate(kinds))).labels) == 150
    )


@pytest.mark.parametrize("mark", ";|")
@pytest.mark.parametrize(
    ("header", "quote", "options"),
    [("a,b,c,tags,label\n", "", {}), ("", '"', {}), ("", "", {"separator": ","})],
)
def test_a_list_in_a_cell_does_not_decide_the_separator(mark, header, quote, options, read):
    data = read(
        table(f"{{0}},{{1}},{{2}},{quote}x{{odd}}{mark}z{quote},{{kind}}", header), **options
    )
    check(data, np.c_[X, np.eye(2)[np.arange(150) % 2]])


def test_the_separator_and_the_header_can_be_given(read):
    check(read(TEXT.replace(",", "^"), separator="^"))
    numbered = table("{0},{1},{2},{code}", "10,20,40,1\n")
    assert len(read(numbered).labels) == 151
    check(read(numbered, header=True))
    check(read("1,2,3,0\n\n" + numbered, header=3))
    words = "y,n,class\n" + "y,n,a\nn,y,b\n" * 20
    assert "the header is 'y n class'; --header says otherwise" in read(words).notes
    assert len(read(words, header=False).labels) == 41
    with pytest.raises(DataError, match="line 900 is blank or too far down"):
        read(TEXT, header=900)


@pytest.mark.parametrize("kind", ["csv", "npz"])
def test_rows_with_holes_can_be_dropped(kind, read):
    content = with_line(9, "1,NA,3,ash\n,2,3,ash\n1,2,3,\n" + LINES[8].strip())
    if kind == "npz":
        inputs = np.insert(X, 7, [[1, np.nan, 3], [np.inf, 2, 3], [1, 2, 3]], axis=0)
        content = {"x": inputs, "y": np.insert(np.float32(CODES), 7, [0, 0, np.nan])}
    data = read(content, missing="drop")
    check(data)
    assert any(note.startswith("dropped 3 of 153 rows") for note in data.notes)
    with pytest.raises(DataError, match="give --missing drop"):
        read(content, missing="mean")


@pytest.mark.parametrize("kind", ["csv", "npz"])
def test_holes_can_be_filled_with_the_training_mean(kind, read):
    inputs = X.copy()
    inputs[::4, 1] = np.nan
    text = "".join(f"{a},{b},{c},{k}\n" for (a, b, c), k in zip(inputs, KINDS, strict=True))
    data = read(HEADER + text if kind == "csv" else {"x": inputs, "y": KINDS}, missing="mean")
    training = check(read(TEXT))[data.train]
    inputs[::4, 1] = np.nanmean(inputs[training, 1])
    check(data, inputs)
    assert "filled 38 missing values with their columns' training means" in data.notes
