"""Text as people save it gives the clean file's result, or one line that names the cause."""

from pathlib import Path

import pytest

CLEAN = "name,x,y\na,1.5,1200\nb,-2,0.25\n"
SUMS = "name,sum\na,1201.5\nb,-1.75\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n\n" + CLEAN + "\n,,\n",
        CLEAN.replace("\nb", "\n  \n,,\nb"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        "name,x,y\na,1.5,1200,\nb,-2,0.25,\n",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "name;x;y\na;1,5;1.200,00\nb;-2;0,25\n",
        "name;x;y\na;1,5;1\u00a0200\nb;\u22122;2,5E-1\n",
        'name,x,y\na,1.5,"1,200"\nb,-2,.25\n',
        '"name","x","y"\n"a","1,5","1200"\n"b","-2","0,25"\n',
        "Measurements\n" + CLEAN,
        "Measurements,,\n,,\n" + CLEAN,
        "Measurements, first batch\n\n" + CLEAN,
        "Measurements, 2024\n" + CLEAN,
        "Measured in May 2024\n" + CLEAN.replace(",", " "),
        "Report\nRows:,2\n\n" + CLEAN,
        "# a comment\n" + CLEAN,
        "\ufeffReport, May;;\r\n\r\nname;x;y\r\na;1,5;1200\r\n;;\r\nb;-2;0,25\r\n",
    ],
)
def test_variants_give_the_clean_result(cli, text):
    assert cli("reduce", text)[:2] == (0, SUMS)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("3,4\n6,8\n", "", "7\n14\n"),
        ("\ufeff3,4\r\n", "", "7\n"),
        ("1,5;2,25\n3;4\n", "", "3.75\n7\n"),
        ("a,1,1\nb,3,4\n", "", "a,2\nb,7\n"),
        ("Title\n1.5,2\n3,4\n", "", "3.5\n7\n"),
        ("# x y\n1.0e+00 2.0e+00\n", "--skip-rows 1", "3\n"),
        ("# x,y\n1,2\n", "--columns x", "x\n1\n"),
        ("1\n2\n3\n", "", "6\n"),
        ("Title\n\nvalue\n1\n2\n", "", "value\n3\n"),
        ("value\n1,5\n2,25\n", "--decimal ,", "value\n3.75\n"),
        ("x,y\n1,5\n2,25\n", "", "sum\n6\n27\n"),
        (",0,1\n0,1,2\n1,3,4\n", "", ",sum\n0,3\n1,7\n"),
        ("id,x,y\n007,1,2\n", "", "id,sum\n007,3\n"),
        ("zip,x,y\n01234,1,2\n", "--labels ZIP", "zip,sum\n01234,3\n"),
        ("n,2019,2020\na,1,2\n", "--header", "n,sum\na,3\n"),
        ("0,1\n0.5,2\n", "--no-header", "1\n2.5\n"),
        ("1.234;2\n", "--decimal ,", "1236\n"),
        ("1.234;2\n", "--decimal .", "3.234\n"),
        ("1.234,2\n", "", "3.234\n"),
        ("x,y\n1,\nNA,2\n", "--skip-nan", "sum\n1\n2\n"),
        ("x,y\n1,\n", "--missing zero", "sum\n1\n"),
        ("nan,1\n-inf,1\n", "", "nan\n-inf\n"),
        (CLEAN + "Total,-0.5,1200.25\n", "--skip-footer 1", SUMS),
        ("a,1,1\ntotal,1,2\n", "--skip-footer 0", "a,2\ntotal,3\n"),
        ("k,a,b,c,d\nr,1,2,4,8\n", "-c b:c,5", "k,sum\nr,14\n"),
        ('"a\nb, ""c""",1,1\n', "", '"a\nb, ""c""",2\n'),
        (
            'n\tx\ty\n"a\t1\t1\nb"\t2\t2\n',
            "--no-quotes --format tsv",
            'n\tsum\n"""a"\t2\n"b"""\t4\n',
        ),
        ('the 1 2\n" 3 4\n7 5 6\n', "", 'the,3\n"""",7\n7,11\n'),
        ("[0.5, 2]\n[3, 4]\n", "", "2.5\n7\n"),
        ("2 2\nfig 0.5 2 \n1984 3 4 \n", "", "fig,2.5\n1984,7\n"),
        ('"x" "y"\n"1" 3 4\n"2" 6 8\n', "", ",sum\n1,7\n2,14\n"),
        ('n,v\na,"[1, 2]"\nb,\nc,"[4, null]"\n', "--skip-nan", "n,sum\na,3\nb,0\nc,4\n"),
        ("x,y\n9007199254740993,2\n", "", "sum\n9007199254740995\n"),
        ("x,y\n9007199254740991,2\n", "", "sum\n9007199254740993\n"),
        ("x,y\n9007199254740993,\n2,2\n", "--missing zero", "sum\n9007199254740993\n4\n"),
        ("x,y\n9007199254740993,0.5\n", "--round", "sum\n9007199254740992\n"),
        ("é,1,1\n".encode("cp1252"), "--encoding cp1252", "é,2\n"),
        ("é\t1\t1\r\n".encode("utf-16"), "--encoding utf-16", "é,2\n"),
    ],
)
def test_other_layouts(cli, text, options, expected):
    assert cli(f"reduce {options}", text)[:2] == (0, expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("x,y\n", "no rows of data"),
        ("a,b\nc,d\n", "no column holds numbers"),
        ("x,y\n1,2\n3,abc\n", "line 3, column 'y': 'abc' is not a number"),
        ("x,y\n1,abc\n3,4\n", "line 2, column 'y': 'abc' is not a number"),
        ("1,abc\n3,4\n", "line 1, column 2: 'abc' is not a number"),
        ("#DIV/0!,#DIV/0!\n3,4\n", "line 1, column 1: '#DIV/0!'"),
        ("NA,NA\n3,4\n", "line 1, column 1: 'NA' marks a missing value"),
        ("x,y\n1,\n3,4\n", "line 2, column 'y': the cell is empty"),
        ("x,y\n1,5%\n2,7%\n", "'5%' is not a number"),
        ("x,y\n1,2\n1_0,2\n", "'1_0' is not a number"),
        ("x,y\n1,2\n+,2\n", "'+' is not a number"),
        ("x,y\n1,1e999\n", "too large"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 ('4,5') has 2 cells, not 3"),
        ("1,2\n4,5,6\n6,7\n", "line 2 ('4,5,6') has 3 cells, not 2"),
        ("1\n4,5,6\n6,7,8\n", "line 1 ('1') has 1 cell, not 3"),
        ("1,2,3\n4,5\n6,7\n", "line 2 ('4,5') has 2 cells, not 3"),
        ("a,1\nb,2,3\nc,4,5\n", "line 1 ('a,1') has 2 cells, not 3"),
        ("5,2\n" * 300 + "1,2,3\n", "line 301"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells, but the header in line 1 has 2"),
        ("x,y,z\n1,2\n3,4\n", "line 2 ('1,2') has 2 cells, not 3"),
        ('n,x\n"a,1\nb,2\n', "line 2"),
        ("x;y\n1.234;2\n", "'1.234' may have decimals or thousands"),
        ('x,y\n"1,234",2\n', "'1,234' may have decimals or thousands"),
        ("x;y\n1,5;2.5\n", "'2.5' is not a number where the decimal mark is ','"),
        ("value\n1,5\n2,25\n", "'1,5' may be one number or two"),
        ("1 234\n12 345\n", "columns or thousands"),
        ("0,1,2\n0.5,1,1\n", "--header or --no-header"),
        ("n,2019,2020\na,1,2\n", "--header or --no-header"),
        ("x,y\nkg,cm\n1,2\n", "line 2 has 'kg' and no numbers"),
        (CLEAN + "Total,-0.5,1200.25\n", "line 4 ('Total') looks like a row of totals"),
        ("é,1\n".encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (
            "x,y\n1,2\n0.5,9007199254740993\n",
            "line 3, column 'y': 9007199254740993 would be rounded",
        ),
        ('n\tx\n"a\t1\nb"\t2\n', "--quotes or --no-quotes"),
        ('n,v\na,"[1, 2]"\nb,"[1, 2]"\nc,[3]\n', "line 4, column 'v': the vector has 1 numbers"),
        ('n,v\na,"[1, 2]"\nb,\nc,"[1, null]"\n', "line 3, column 'v': a value is missing"),
        ('n,v\na,"[1, 2]"\nb,\nc,"[1, 2-]"\n', "line 4, column 'v': '2-' is not a number"),
        ("n,v\na,[1 2]\nb,[1 2]\nc,[1 ... 2]\n", "line 4, column 'v': the vector was cut short"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_cannot_be_read_is_one_line_with_the_cause(cli, text, cause):
    status, out, err = cli("reduce", text)
    assert (status, out) == (1, "")
    assert cause in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("Title\nx,y\n1,2\n", "skipped line 1 as a title ('Title')"),
        ("x\n1\n\n2\n", "skipped empty line 3"),
        ("x,y\n1,2 kg\n", "took 'y' for labels"),
        ("user_id,x\n1,2\n", "took 'user_id' for labels"),
        ("0,1\n5,6\n", "read line 1 as data"),
        ("400,410\n0.5,0.6\n", "read line 1 as data"),
        ("x,y\n1,1\n2,1\n3,1\n6,3\n", "line 5 is the sum of those above"),
        ('x,y\n1.5,"1,200"\n', "read '1,200' as 1200"),
        ("n,note,x\na,,1\n", "left out 'note', where every cell is empty"),
    ],
)
def test_every_guess_is_noted(cli, text, remark):
    status, _, err = cli("reduce", text)
    assert status == 0
    assert remark in err


def test_a_clean_file_gets_no_notes(cli):
    assert cli("reduce", CLEAN).err == ""


def test_text_is_never_written_as_a_formula(cli):
    text = "=name,x,y\n=1+1,-1,-1\n@a,1,1\n-b,1,1\n-5,1,1\ne,1,1\nf,1,1\n"
    expected = "'=name,sum\n'=1+1,-2\n'@a,2\n'-b,2\n-5,2\ne,2\nf,2\n"
    assert cli("reduce -o out.csv", text).status == 0
    assert Path("out.csv").read_bytes().decode() == expected
    assert cli("reduce", '{"n": "c\\r=d", "x": 1, "y": 1}').out == 'n,sum\n"c\r=d","2"\n'
