import numpy as np
import pytest

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array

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
        "% from MATLAB\n# 2 3\n1.5 -2 0.25\n4 5e-3 6\n",
    ],
)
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
        ("nan,1\n2,inf\n", [[np.nan, 1], [2, np.inf]]),
        ("1+2i,3 - 4i\n(5+0j),6\n", [[1 + 2j, 3 - 4j], [5, 6]]),
    ],
)
def test_data_that_resembles_a_header_or_an_index_is_kept(read, text, expected):
    np.testing.assert_array_equal(read(text), expected)


def test_guesses_that_change_the_number_of_rows_are_announced(read):
    with pytest.warns(UserWarning, match="line 1 was read as a header"):
        np.testing.assert_array_equal(read("0\n0.5\n1.5\n"), [[0.5], [1.5]])
    with pytest.warns(UserWarning, match="1 empty row.*line 2"):
        np.testing.assert_array_equal(read("1.5,-2,0.25\n,,\n4,5e-3,6\n"), TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,,6\n7,8,9\n", "line 2, column 2: an empty cell"),
        (",2,3\n4,5,6\n7,8,9\n", "line 1, column 1: an empty cell"),
        ("1,2,\n4,5,6\n7,8,9\n", "line 1, column 3: an empty cell"),
        ("a,b,c\n1,2,\n4,5,\n", "line 2, column 3: an empty cell"),
        ('y\n1.5\n""\n2.5\n', "line 3, column 1: an empty cell"),
        ("x,2,3\n4,5,6\n7,8,9\n", "line 1, column 1: 'x' is not a number"),
        ("1.5x\n2.5\n3.5\n", "line 1, column 1: '1.5x'"),
        ("#N/A,2,3\n4,5,6\n", "line 1, column 1: '#N/A'"),
        ("1,2,3\n4,5,6\nTotal,7,9\n", "line 3, column 1: 'Total'"),
        ("a,1,2\nb,4,5\nTotal,5,7\n", "line 3: this row sums up"),
        ("1,2\n4,5,6\n7,8,9\n", "line 1: this row has 2 values, but others have 3"),
        ("1,2,3\n\n4,5,6\n7,8", "line 4: this row has 2 values"),
        ("1,2,3\n4,5,6,0\n7,8,9", "line 2: this row has 4 values"),
        ("1,2\n3\n", "line 2: this row has 1 values"),
        ("1,2,3\na,b,c\n4,5,6\n", "line 2, column 1: 'a'"),
        ("0,1,2\n7,4,5\n", "line 1: 0, 1, 2, … may be"),
        ("0,.5\n1,.25\n2,.5\n", "line 1: the first column may number the rows"),
        ("1,234\t5\n6\t7\n", "line 1, column 1: the comma in '1,234'"),
        ("1.234;2,5\n6;7\n", "line 1, column 2: the comma"),
        ("1,234\n2,567\n", "may be two numbers, or one"),
        ("a,b,c\n", "no rows of numbers"),
    ],
)
def test_faults_are_located(read, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(text)
