"""The files of a report, in each of which users' text must stay text."""

import csv
import re
import shutil
import string
import subprocess
from html import escape, unescape
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from bertmill.report.escaping import escape_latex, escape_markdown
from bertmill.report.render import write_report
from support.stored_results import load_config, write_finetuning, write_pretraining

RUN_NAME = r"=1+1 <b>模型 $\frac$ a|b *c* [d](e) 50% #&_{^~é"
UNDERSCORE_RUN_NAME = "_second"
TASK_TITLE = "@酒店_评论"
SOURCE_NAME = "$wiki_$"
LONG_PATH = "/corpora" + "/long_directory_name" * 12


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("documents")
    for name, path in [(RUN_NAME, LONG_PATH), (UNDERSCORE_RUN_NAME, string.punctuation)]:
        run = write_pretraining(workdir / "runs" / name, [4, 3], [SOURCE_NAME, "books"], {"corpus.path": path})
        write_finetuning(run.directory, TASK_TITLE, [0.5, 0.7], lr=0.1)
        write_finetuning(run.directory, TASK_TITLE, [0.2, 0.4], lr=0.2)
    figure_directory = workdir / "reports/all/figures"
    figure_directory.mkdir(parents=True)
    for file_name in ("loss-7.svg", "edited.svg"):
        (figure_directory / file_name).touch()
    return write_report(load_config(f"workdir={workdir}"))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def render_markdown(text):
    return MarkdownIt().enable(["table", "strikethrough"]).render(text)


def test_html_escapes_text_and_collapses_gradient_flow(report_directory):
    html = (report_directory / "report.html").read_text("utf-8")
    assert "<b>模型" not in html
    assert RUN_NAME in unescape(html)
    assert f'<td class="settings">corpus.path={LONG_PATH}' in html
    assert "<small>best of 2 [1]</small>" in html
    assert "[1] task.lr=0.1." in html
    assert "<details><summary>Gradient flow" in html


def test_markdown_renders_text_literally(report_directory):
    html = render_markdown((report_directory / "report.md").read_text("utf-8"))
    assert f">{escape(RUN_NAME)}<br>corpus.path={LONG_PATH}</td>" in html
    assert "<strong>0.600 ± 0.141</strong><br>best of 2 [1]</td>" in html
    assert re.findall(r'<img src="(.*?)"', html) == ["figures/loss-1.svg", "figures/sources-1.svg"]


@pytest.mark.parametrize("text", [string.punctuation, "- a", "1. a", "# a", "_a_ b_c", "~~a~~", "&amp;", "`a`"])
def test_escape_markdown_round_trips(text):
    html = render_markdown(escape_markdown(text))
    assert unescape(html) == f"<p>{text}</p>\n"
    assert html.count("<") == 2


def test_csv_files_keep_every_metric_and_quote_formulas(report_directory):
    rows = [row for row in read_csv_rows(report_directory / "metrics.csv") if row["run"] == f"'{RUN_NAME}"]
    assert [(row["rank"], row["settings"], row["metric"]) for row in rows] == [
        ("1", "task.lr=0.1", "accuracy"),
        ("1", "task.lr=0.1", "other"),
        ("2", "task.lr=0.2", "accuracy"),
        ("2", "task.lr=0.2", "other"),
    ]
    assert [float(row["mean"]) for row in rows] == pytest.approx([0.6, 0.3, 0.3, 0.15])
    summary_row = read_csv_rows(report_directory / "summary.csv")[0]
    assert summary_row["run"] == f"'{RUN_NAME}"
    assert summary_row[f"'{TASK_TITLE}: accuracy"] == "0.6"


def test_figures_have_literal_legends_and_replace_earlier_ones(report_directory):
    file_names = {path.name for path in report_directory.glob("figures/*")}
    assert file_names == {"loss-1.svg", "loss-1.pdf", "sources-1.svg", "sources-1.pdf", "edited.svg"}
    elements = ElementTree.parse(report_directory / "figures/sources-1.svg").iterfind(".//{*}text")
    text = "".join(element.text for element in elements)
    for expected in (RUN_NAME, UNDERSCORE_RUN_NAME, SOURCE_NAME, LONG_PATH):
        assert expected in text
    assert b"/Type3" not in (report_directory / "figures/loss-1.pdf").read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("50% a_b & $c #1", r"50\% a\_b \& \$c \#1"),
        ("[a]--b\n\nc", "{[}a{]}-{}-b  c"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("-0.5 ± 0.1", r"$-$0.5 $\pm$ 0.1"),
        ("é水", r"é\unicodechar{水}{6C34}"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


def test_latex_summary_escapes_text(report_directory):
    latex = (report_directory / "summary.tex").read_text("utf-8")
    assert escape_latex(RUN_NAME) in latex
    assert escape_latex(TASK_TITLE) in latex
    assert r"\textbf{0.600 $\pm$ 0.141}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_compiles(report_directory):
    characters = escape_latex(" ".join(map(chr, [*range(0x250), 0x2028, 0x1F600])))
    (report_directory / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        rf"\input{{summary}} {characters}\end{{document}}",
        "utf-8",
    )
    for file_name in ("report.tex", "paper.tex"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", file_name]
        result = subprocess.run(command, cwd=report_directory, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stdout[-2000:]
        assert "Float too large" not in result.stdout
