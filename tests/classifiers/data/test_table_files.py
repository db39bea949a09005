"""Parsing feature tables from CSV, Excel and Parquet files."""

import pandas as pd
import pytest

import feint
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.csv_reader import TableFile
from feint.classifiers.data.dataset import Dataset
from feint.classifiers.data.table_files import read_table_file

EXPECTED_COLUMNS = {"age": [31, 45, 27], "income": [1250.5, 0.25, -3.0], "label": ["yes", "no", "no"]}


def parse_table(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return {name: column.tolist() for name, column in read_table_file(tmp_path / "table.csv")[0].items()}


@pytest.mark.parametrize(
    "text",
    [
        "age,income,label\n31,1250.5,yes\n45,0.25,no\n27,-3,no",
        "\ufeffage;income;label\r\n31;1.250,5;yes\r\n45;0,25;no\r\n27;-3,0;no\r\n",
        "age\tincome\tlabel\r31\t1 250,5\tyes\r45\t,25\tno\r27\t−3\tno\r",
        'age, income ,label\n\n 31.0 ,"1,250.50",yes \n,,\n45,2.5E-1,no\n# checked\n27,-3,no\n\n',
        "Loans, 2024;;\nsep=;\n;;\nage;income;label;\n31;1250,5;yes;\n45;0,25;no;\n27;-3;no;\n",
        ",age,income,label\n0,31,1250.5,yes\n1,45,0.25,no\n2,27,-3.0,no\n",
    ],
)
def test_csv_dialects_parse_to_the_same_columns(tmp_path, text):
    assert parse_table(tmp_path, text) == EXPECTED_COLUMNS


def test_other_delimiters_inside_text_do_not_split_cells(tmp_path):
    assert parse_table(tmp_path, 'a,tags\n1,"x;y|z"\n2,x;y|w\n') == {"a": [1, 2], "tags": ["x;y|z", "x;y|w"]}


@pytest.mark.parametrize("header", ["", "0,1,2\n"])
def test_unnamed_columns_are_numbered(tmp_path, header):
    assert parse_table(tmp_path, f"{header}5,6,0\n7,8,1\n") == {"0": [5, 7], "1": [6, 8], "2": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,250;1\n2,500;0\n", "line 2: 1,250 may have a decimal or a thousands separator"),
        ("a;b\n1.5;1\n2,5;0\n", "line 2: 1.5 has a decimal point, but 2,5 on line 3"),
        ("a,b\n1,5,1\n2,5,0\n", "line 2: it has 3 cells and the header 2"),
        ("a,b\n1,1\n2,0\n3,0\n4o,1\n", "line 5: '4o' in the column 'a'"),
        ("a,b\n10%,1\n20%,0\n", "line 2: '10%' in the column 'a'"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("a,b\n", "contains no numbers"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected(tmp_path, text, message):
    with pytest.raises(feint.FeintError, match=message):
        parse_table(tmp_path, text)


def test_first_row_with_a_missing_value_is_not_the_header(tmp_path):
    table = parse_table(tmp_path, "age,income,label\n31,n/a,yes\n45,0.25,no\n27,-3,no")
    assert list(table) == list(EXPECTED_COLUMNS) and table["age"] == EXPECTED_COLUMNS["age"]


@pytest.mark.parametrize("units", ["-,-,", "years,EUR,", "years,EUR,outcome", "[a],[k$],[-]", ",%,", "u,u,u"])
def test_unit_row_is_skipped_with_a_note(tmp_path, units):
    assert (
        parse_table(tmp_path, f"age,income,label\n{units}\n31,1250.5,yes\n45,0.25,no\n27,-3,no")
        == EXPECTED_COLUMNS
    )
    assert read_table_file(tmp_path / "table.csv")[1] == [
        "Line 2 of table.csv was skipped as a row of units."
    ]


def test_group_header_and_text_only_row_are_not_unit_rows(tmp_path):
    table = parse_table(tmp_path, "Person,Money,Result\nage,income,label\n-,-,no\n45,0.25,no\n27,-3,yes")
    assert list(table) == list(EXPECTED_COLUMNS) and table["label"] == ["no", "no", "yes"]


def load_table(path, text, input_spec=None, **settings):
    (path / "table.csv").write_text(text)
    return Dataset(feint.Data(path / "table.csv", **settings), input_spec or InputSpec())


@pytest.mark.parametrize(
    "rows",
    ['2,"check\n3,ok\n4,ok\n', '2,"check\n3,"again\n4,ok\n', '2,"\n3,"\n4,ok\n', '2,"check\n'],
)
def test_unclosed_quote_is_rejected_with_its_line(tmp_path, rows):
    with pytest.raises(feint.FeintError, match=r"line 3: .*close or remove the quote"):
        load_table(tmp_path, f"a,remark\n1,ok\n{rows}")


def test_quoted_line_break_and_padding_are_accepted(tmp_path):
    (tmp_path / "table.csv").write_text('a,remark\n"1" , "two\nlines" \n2,5" disk\n')
    expected = [(1, ["a", "remark"]), (2, ["1", "two\nlines"]), (4, ["2", '5" disk'])]
    assert TableFile(tmp_path / "table.csv").rows == expected


@pytest.mark.parametrize(
    ("header", "input_spec", "features"),
    [
        ("400,450,500", InputSpec(), ("400", "450", "500")),
        ("2,3,label", InputSpec(), ("2", "3")),
        ("3,2,1", InputSpec(feature_names=["2", "3", "1"]), ("2", "3", "1")),
        ("", InputSpec(), ("0", "1", "2")),
    ],
)
def test_numeric_header_is_not_a_row(tmp_path, header, input_spec, features):
    rows = "".join(f"{index}.5,{6 - index},{index % 2}\n" for index in range(6))
    dataset = load_table(tmp_path, f"{header}\n{rows}", input_spec)
    assert (len(dataset), dataset.space.feature_names) == (6, features)


def test_outlier_below_a_text_header_is_a_row(tmp_path):
    assert load_table(tmp_path, "a,b\n400,450\n" + "1,2\n" * 6).get_raw_input(0).tolist() == [400, 450]


def test_leading_zeros_are_kept_unless_the_column_is_known_to_be_numeric(tmp_path):
    text = "zip,a,label\n01234,0.5,00\n10001,0.7,01\n"
    dataset = load_table(tmp_path, text)
    assert dataset.space.categories == {0: ["01234", "10001"]} and dataset.labels.tolist() == [0, 1]
    assert load_table(tmp_path, text, integer=["zip"]).get_raw_input(0)[0] == 1234
    assert load_table(tmp_path, text, InputSpec(feature_count=2)).get_raw_input(0)[0] == 1234


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_workbook_and_parquet_tables_match_the_data_frame(tmp_path, suffix):
    frame = pd.DataFrame({"zip": ["01234", "10001"], "a": [1.125, 2e-7], "n": [3, 4], "label": ["no", "yes"]})
    path = tmp_path / f"table.{suffix}"
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path)
    dataset = Dataset(feint.Data(path), InputSpec())
    assert dataset.space.stored_format == Dataset(feint.Data(frame), InputSpec()).space.stored_format
    assert dataset.get_raw_input(1).tolist() == [1, 2e-7, 4] and dataset.labels.tolist() == [0, 1]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(feint.FeintError, match=f"cannot read .*table.{suffix}"):
        Dataset(feint.Data(path), InputSpec())
