import logging
import tracemalloc

import numpy as np
import pytest

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array, read_signals

TABLE = [[1.5, -2, 0.25], [4, 5e-3, 6]]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_array(tmp_path / "table.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1.5,-2,0.25\n4,5e-3,6",
        "\ufeff1.5,-2,0.25\r\n\r\n4,5e-3,6\r\n\r\n",
        "1.5, -2, 0.25 \r4, 5E-03, 6\r",
        "Run 3, 2024\n\nRate,360,\na,b,c\nmV,mV,mV\n1.5,-2,0.25\n4,5e-3,6\n,,\n",
        "sep=;\nMessung; März\n1,5;−2;0,25;\n4;0,005;6;\n",
        "1,5\t-2\t0,25\n4\t0,005\t6\n",
        "  1,5   -2  0,25\n  4  0,005  6\n",
        '"1,5","-2","0,25"\n"4","0,005","6"\n',
        ",,,\n,a,b,c\n,1.5,-2,0.25\n,4,5e-3,6\n",
        '"","V1","V2","V3"\n"1",1.5,-2,0.25\n"2",4,0.005,6\n',
        "name,a,b,c\nleft,1.5,-2,0.25\nright,4,5e-3,6\n",
        "a,b,c,class\n1.5,-2,0.25,healthy\n4,5e-3,6,ill\n",
        "1,5;-2;0,25;gut, alt\n4;0,005;6;neu\n",
        "a,b,c,note\n1.5,-2,0.25,\n4,5e-3,6,clipped\n",
        "01.02.2024;08:15;1,5;-2;0,25\n02.02.2024;08:15;4;0,005;6\n",
        "#X,YY,ZZ\n1.5,-2,0.25\n#TODO\n# gain, 3\n4,5e-3,6\n#END\n",
        '1 Jan 2024,1.5,-2,0.25,"70 ℃, 41 µm"\n2 Jan 2024,4,5e-3,6,"9 ℃, 2 µm"\n',
        "400nm,410nm,420nm\n1.5,-2,0.25\n4,5e-3,6\n",
        "# 400,410,420\n1.5,-2,0.25\n4,5e-3,6\n",
        "| a | b | c |\n|---|---|---|\n| 1.5 | -2 | 0.25 |\n| 4 | 5e-3 | 6 |\n",
        "% from MATLAB\n# 2 3\n1.5 -2 0.25\n4 5e-3 6\n",
    ],
)
@pytest.mark.filterwarnings("error")
def test_tables_as_people_save_them(read, text):
    np.testing.assert_array_equal(read(text), TABLE)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_encodings(read, encoding):
    np.testing.assert_array_equal(read("µV\tb\tc\n1.5\t-2\t.25\n4\t.005\t6\n", encoding), TABLE)


@pytest.mark.parametrize("shape", [(1, 6), (6, 1), (6, 2), (4, 3), (30, 12)])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
def test_what_pandas_writes(read, shape, binary, options):
    pandas = pytest.importorskip("pandas")
    values = np.random.default_rng(1).standard_normal(shape)
    frame = pandas.DataFrame((values > 0).astype(int) if binary else values)
    frames = [frame, frame.add_prefix("c"), frame.rename(index=lambda row: 7 * row + 3)]
    texts = [frame.to_csv(**options) for frame in frames]
    texts.append(frame.to_csv(index=False, header=False, **options))
    if shape[1] > 2:
        texts.append(frame.to_csv(index=False, **options))
    for text in texts:
        np.testing.assert_array_equal(read(text), frame.to_numpy())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("y\n1,25\n-0,5\n3\n", [[1.25], [-0.5], [3]]),
        ("0\n0.5\n0\n", [[0], [0.5], [0]]),
        ("t,y\n0,.5\n1,.25\n2,.5\n", [[0, 0.5], [1, 0.25], [2, 0.5]]),
        ("y\n21,5\n18\n7,9\n", [[21.5], [18], [7.9]]),
        ("y\n0\n0.5\n1.5\n", [[0], [0.5], [1.5]]),
        ("######\n# y\n######\n1.5\n#note\n2.5\n", [[1.5], [2.5]]),
        ("s1,0,1\ns2,1,0\n", [[0, 1], [1, 0]]),
        ("s1,1,2\ns2,4,5\ns3,5,7\n", [[1, 2], [4, 5], [5, 7]]),
        ("1,0,0\n0,1,0\n0,0,1\n1,1,1\n", [*np.eye(3), [1, 1, 1]]),
        ("a,b,c\n400,410,420\n.5,.7,.6\n", [[400, 410, 420], [0.5, 0.7, 0.6]]),
        ("1.234;0.500\n2.345;7\n", [[1.234, 0.5], [2.345, 7]]),
        ("Run 3 of 5\n\na,b\n0,0\n1,1\n0,1\n", [[0, 0], [1, 1], [0, 1]]),
        ("Run 3 of the day\n\na b\n.5 2\n1 1\n", [[0.5, 2], [1, 1]]),
        ("Run,3\ns1;0,5\ns2;1,5\ns3;4,5\n", [[0.5], [1.5], [4.5]]),
        ("Bern,1\nOslo,0\nRiga,0\nRome,1\n", [[1], [0], [0], [1]]),
        ("id,400,410,420\ns1,350,900,415\ns2,1,700,3\n", [[350, 900, 415], [1, 700, 3]]),
        ("nan,1\n2,inf\n", [[np.nan, 1], [2, np.inf]]),
        ("1+2i,3 - 4i\n(5+0j),6\n", [[1 + 2j, 3 - 4j], [5, 6]]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_data_that_resembles_a_header_or_an_index_is_kept(read, text, expected):
    np.testing.assert_array_equal(read(text), expected)


def test_guesses_that_change_the_number_of_rows_are_announced(read):
    with pytest.warns(UserWarning, match="skipped line 1 .above"):
        np.testing.assert_array_equal(read("0\n0.5\n1.5\n"), [[0.5], [1.5]])
    with pytest.warns(UserWarning, match="skipped line 1 and 1 more"):
        np.testing.assert_array_equal(read("y\nabout 0.2\n0.5\n1.5\n"), [[0.5], [1.5]])
    with pytest.warns(UserWarning, match="skipped line 2 .empty"):
        np.testing.assert_array_equal(read("1.5,-2,0.25\n,,\n4,5e-3,6\n"), TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,,6\n7,8,9\n", "line 2, column 2: an empty cell"),
        (",2,3\n4,5,6\n7,8,9\n", "line 1, column 1: an empty cell"),
        ("1,2,\n4,5,6\n7,8,9\n", "line 1, column 3: an empty cell"),
        ("a,b,c\n1,2,\n4,5,\n", "line 2, column 3: an empty cell"),
        ('y\n1.5\n""\n2.5\n', "line 3, column 1: an empty cell"),
        ('y\n""\n1.5\n2.5\n', "line 2, column 1: an empty cell"),
        ("x,2,3\n4,5,6\n7,8,9\n", "line 1, column 1: 'x' is not a number"),
        ("1.5x\n2.5\n3.5\n", "line 1, column 1: '1.5x'"),
        ("#N/A,2,3\n4,5,6\n", "line 1, column 1: '#N/A'"),
        ("1,2,3\n4,5,6\nTotal,7,9\n", "line 3, column 1: 'Total'"),
        ("a,1,2\nb,4,5\nTotal,5,7\n", "line 3: this row sums up"),
        ("1,2\n4,5,6\n7,8,9\n", "line 1: this row has 2 values, but others have 3"),
        ("1,2,3\n\n4,5,6\n7,8", "line 4: this row has 2 values"),
        ("1,2,3\n4,5,6,0\n7,8,9", "line 2: this row has 4 values"),
        ('id,n,a\ns1,"x\ny",1\ns2,z,2\ns3,z,4\n', "line [23]: a quoted cell holds a line break"),
        ("1,2\n3\n", "line 2: this row has 1 values"),
        ("1,2,3\na,b,c\n4,5,6\n", "line 2, column 1: 'a'"),
        ("0,1,2\n7,4,5\n", "line 1: this row may be a header"),
        ("0,.5\n1,.25\n2,.5\n", "line 1: the first column may number the rows"),
        ("1,234\t5\n6\t7\n", "line 1, column 1: '1,234' may separate thousands"),
        ("1.234;2,5\n6;7\n", "line 1, column 1: '1.234' may separate thousands"),
        ("1,234\n2,567\n", "may be two numbers, or one"),
        ("a,b,c\nNA,NA,0.7\n0.1,0.2,0.3\n0.4,0.5,0.6\n", "line 2, column 1: 'NA'"),
        ("a;b;c\nk.A.;fehlt;0,7\n1;2;3\n4;5;7\n", "line 2, column 1: 'k.A.'"),
        ("?,?,0.7\n1,2,3\n4,5,7\n", r"line 1, column 1: '\?'"),
        ("1;2;3\n#Fehler;5;6\n7;8;9\n", "line 2, column 1: '#Fehler'"),
        ("1 2 3\n# 4 5 6\n7 8 9\n", "line 2"),
        ("a,b,c\n" + "9.5,1.5,2.5\n" * 44 + ",1.5,2.5\n" * 30, "line 2: .*ends early"),
        ("a,b,c\n" + "9.5,1.5,2.5\n" * 44 + "9.5,1.5,\n" * 30, "line 2: .*ends early"),
        ("a,b,c\n" + "9.5,1.5,2.5\n" * 44 + "9.5,1.5,off\n" * 30, "line 2: .*ends early"),
        ("a,b\n1.5,2V\n2.5,3V\n", "line 2, column 2: '2V' is not a number"),
        ("a;b\n1,5;#NV\n2,5;#NV\n", "line 2, column 2: '#NV'"),
        ("y\n" + "21,5\n18,3\n" * 32, "line 2: '21,5' may be two numbers, or one"),
        ("1.234,5;2.345,6\n3.456,7;987,6\n", "line 1, column 1: '1.234,5' may separate thous"),
        ("a;b\n987;1.234\n2.345;12\n", "line 2, column 2: '1.234' may separate thousands"),
        ('"1,234.5",7\n"2,345.6",8\n', "line 1, column 1: .*may separate thousands"),
        ("400,410,420\n0.5,0.6,0.7\n0.1,0.2,0.3\n", "line 1: this row may be a header"),
        ("n;a;b\ns1;0,5;0,6\ns2;0,1;0,2\ns3;0,1;0,1\nSumme;0,7;0,9\n", "line 5: this row sums"),
        ("s1,.5,.6\ns2,.1,.2\ns3,.1,.1\n平均,0.23,0.3\nSD,.23,.26\n", "line 4: this row sums"),
        ("Итого,9,12\nx1,1,2\nx2,3,4\nx3,5,6\n", "line 1: this row sums"),
        ("a,b\n1.5,2\n2.5,3\n2,1\n6,6\n", "line 5: this row sums"),
        ("a,1,2\nb,4,5\nTotal,9,9\n", "line 3: this row sums"),
        ("a,b,c\n", "no rows of numbers"),
    ],
)
def test_faults_are_located(read, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(text)


@pytest.mark.parametrize(
    "error", ["#NV", "#WERT!", "#ДЕЛ/0!", "#Н/Д", "#¡DIV/0!", "#¿NOMBRE?", "#ΤΙΜΗ!", "Err:502"]
)
@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.parametrize(("header", "rest"), [("", ""), ("y\n", ""), ("", ";2,5"), ("a;b\n", ";2")])
def test_a_spreadsheets_error_is_never_a_comment(read, error, row, header, rest):
    cells = ["1,05", "7,25"]
    cells.insert(row, error)
    with pytest.raises(InputError, match=f"line {row + 1 + bool(header)}, column 1"):
        read(header + "".join(f"{cell}{rest}\n" for cell in cells))


def test_an_error_is_found_in_a_legacy_encoding_too(read):
    with pytest.raises(InputError, match="line 2, column 1"):
        read("1,5;2\n#ДЕЛ/0!;3\n4;5\n", "cp1251")


@pytest.mark.parametrize(
    "names", [np.arange(400, 520, 10), np.linspace(3999.6, 650.2, 12).round(2)]
)
@pytest.mark.parametrize("scale", [1, 5000])
def test_wavelengths_are_a_header_beside_labels_and_a_question_without(read, names, scale):
    spectra = (scale * np.random.default_rng(0).random((30, 12))).round(3)
    lines = [",".join(map(str, row)) for row in (names, *spectra)]
    labelled = [f"{f's{n}' if n else 'sample'},{line}" for n, line in enumerate(lines)]
    with pytest.warns(UserWarning, match="skipped line 1"):
        np.testing.assert_array_equal(read("\n".join(labelled)), spectra)
    with pytest.raises(InputError, match="header or data"):
        read("\n".join(lines))
    np.testing.assert_array_equal(read("# " + "\n".join(lines)), spectra)


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_damaged_cell_anywhere_is_refused(read):
    rng = np.random.default_rng(0)
    for _ in range(150):
        values = rng.normal(size=(rng.integers(4, 40), rng.integers(2, 6))).round(2)
        separator, label = rng.choice([*",;\t"]), rng.choice(["", "s{}"])
        rows = [[label.format(n)] * bool(label) + [*map(str, r)] for n, r in enumerate(values)]
        rows.insert(0, [f"c{n}" for n in range(len(rows[0]))])
        np.testing.assert_array_equal(read("\n".join(map(separator.join, rows))), values)
        row, column = rng.choice([1, 2, len(values)]), rng.integers(values.shape[1])
        rows[row][column + bool(label)] = rng.choice(["", "NA", "#NV", "n.d.", "-", "1.5x", "<0.1"])
        with pytest.raises(InputError, match=f"line {row + 1}"):
            read("\n".join(map(separator.join, rows)))


def test_what_is_skipped_is_said_in_one_line(read, caplog):
    with caplog.at_level(logging.INFO):
        read("1.5,2\n3,4\n")
        read("Run 3\nid,a,b,class\ns1,1.5,2,ill\n# pause\ns2,3,4,well\n")
    (message,) = caplog.messages
    assert message.endswith(
        "table.csv: skipped line 1 and 1 more (above the numbers), line 4 (comment), "
        "column 1 (labels), column 4 (labels)."
    )


def test_an_empty_cell_in_one_column_is_named_as_the_cause(tmp_path):
    (tmp_path / "y.csv").write_text("1.5\n2.5\n\n4.5\n\n")
    with pytest.warns(UserWarning, match="line 3 .empty"):
        assert read_signals(tmp_path / "y.csv", 3).tolist() == [[1.5, 2.5, 4.5]]
    with pytest.warns(UserWarning), pytest.raises(InputError, match=r"without line 3 .empty"):
        read_signals(tmp_path / "y.csv", 4)


def test_memory_stays_near_the_size_of_the_array(tmp_path):
    np.savetxt(tmp_path / "y.csv", np.random.default_rng(0).normal(size=20_000), fmt="%.6f")
    tracemalloc.start()
    try:
        size, peak = read_array(tmp_path / "y.csv").nbytes, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * size


def test_pairs_that_could_be_one_signal_with_decimal_commas_are_a_question(tmp_path):
    path = tmp_path / "y.csv"
    path.write_text("21,5\n22,25\n19,75\n")
    for length in (1, 3):
        with pytest.raises(InputError, match=r"line 1: '21,5' may be two numbers, or one\. Name"):
            read_signals(path, length)
    assert read_signals(path, 2).tolist() == [[21, 5], [22, 25], [19, 75]]
    path.write_text("a,b\n21,5\n22,25\n19,75\n")
    assert read_signals(path, 3).tolist() == [[21, 22, 19], [5, 25, 75]]
