"""`bertmill predict` with pretrained encoders and fine-tuned models."""

import csv

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bertmill.cli.main import main
from bertmill.config.schema import TaskConfig
from bertmill.predict import command
from bertmill.tasks.splits import TaskData
from support.task_data import generate_questions, generate_reviews, read_json_lines, write_json_lines, write_table


@pytest.fixture
def run_predict(capsys):
    """A function that runs the command and returns the printed rows, or the printed output path."""

    def run_command(model_path, *overrides):
        capsys.readouterr()
        main(["predict", f"model.pretrained={model_path}", *overrides])
        stdout = capsys.readouterr().out
        return read_json_lines(stdout) if stdout.startswith("{") else stdout

    return run_command


@pytest.fixture(scope="module")
def run_directory(trained_pipeline):
    return trained_pipeline.run.directory


@pytest.fixture(scope="module")
def hf_tokenizer(trained_pipeline):
    return transformers.AutoTokenizer.from_pretrained(trained_pipeline.run.export_directory)


@pytest.fixture(scope="module")
def run_hf_model(trained_pipeline, hf_tokenizer):
    """A function that returns the output of transformers for a text or a pair of texts."""
    model = transformers.BertForPreTraining.from_pretrained(trained_pipeline.run.export_directory).eval()

    def run_model(*texts):
        return model(**hf_tokenizer(*texts, return_tensors="pt"), output_hidden_states=True)

    return run_model


def test_fill_mask_matches_transformers(run_directory, run_predict, run_hf_model, hf_tokenizer):
    text = "[MASK] river stone [MASK] wheel."
    [row] = run_predict(run_directory, f"predict.text={text}")
    is_masked = torch.tensor(hf_tokenizer(text).input_ids) == hf_tokenizer.mask_token_id
    top_predictions = run_hf_model(text).prediction_logits[0, is_masked].softmax(1).topk(5)
    for actual, probabilities, token_ids in zip(
        row["probabilities"], top_predictions.values.tolist(), top_predictions.indices.tolist(), strict=True
    ):
        expected = dict(zip(hf_tokenizer.convert_ids_to_tokens(token_ids), probabilities, strict=True))
        assert actual == pytest.approx(expected, abs=1e-5)


def test_fill_mask_on_overlong_text_predicts_every_mask(run_directory, run_predict):
    [row] = run_predict(run_directory, f"predict.text=[MASK] {'the mill ' * 90} [MASK]")
    assert len(row["prediction"]) == 2


def test_next_sentence_prediction_matches_transformers(run_directory, run_predict, run_hf_model):
    [row] = run_predict(run_directory, "predict.text=the mill turns.", "predict.text_pair=山水。")
    probabilities = run_hf_model("the mill turns.", "山水。").seq_relationship_logits[0].softmax(0)
    assert row["prediction"] == ["continues", "random"][probabilities.argmax()]
    assert row["probability"] == pytest.approx(probabilities.max().item(), abs=1e-5)


def test_embeddings_keep_input_order_across_chunks(run_directory, run_predict, run_hf_model, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_CHARACTER_CHUNK_SIZE", 500)
    texts = [f'{row["text"]}, {"old, " * (index % 3)}"new' for index, row in enumerate(generate_reviews(40))]
    input_path = tmp_path / "a.txt"
    input_path.write_text("\n".join(texts) + "\n\n", "utf-8")
    stdout = run_predict(run_directory, f"predict.input={input_path}", f"predict.output={tmp_path}/out/a.npy")
    expected = [run_hf_model(text).hidden_states[-1][0].mean(0).detach() for text in texts]
    np.testing.assert_allclose(np.load(stdout.strip()), torch.stack(expected), atol=1e-5)

    input_path.write_text("\n\n".join(texts), "utf-8")
    with pytest.raises(SystemExit, match="would not align"):
        run_predict(run_directory, f"predict.input={input_path}", f"predict.output={tmp_path}/b.npy")
    rows = run_predict(run_directory, f"predict.input={input_path}")
    assert [(row["row"], row["text"]) for row in rows] == [(2 * index + 1, text) for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    "text", ["costs ${seed} or \\${5}", "'quoted'", "null", "a, b", "[a]", "1.10", "C:\\", "range(3)"]
)
def test_predict_text_is_not_parsed_as_override_syntax(run_directory, run_predict, text):
    assert run_predict(run_directory, f"predict.text={text}")[0]["text"] == text


@pytest.mark.parametrize("task_name", ["classify", "regress", "tag", "qa"])
def test_saved_task_model_reproduces_test_predictions(make_finetuning_pipeline, run_predict, task_name):
    pipeline = make_finetuning_pipeline(task_name)
    output_directory = pipeline.finetune()
    expected_rows = read_json_lines((output_directory / "test_predictions.jsonl").read_text("utf-8"))
    rows = run_predict(output_directory, f"predict.input={pipeline.config.task.test}")
    for row, expected_row in zip(rows, expected_rows, strict=True):
        if task_name == "regress":
            assert row["prediction"] == pytest.approx(expected_row["prediction"], rel=1e-5)
        else:
            assert row["prediction"] == expected_row["prediction"]


def test_token_classification_extracts_entities_from_raw_text(make_finetuning_pipeline, run_predict):
    [row] = run_predict(make_finetuning_pipeline("tag").finetune(), "predict.text=the Miller turns old river cold")
    entities = [(entity["type"], entity["text"]) for entity in row["entities"]]
    assert entities == [("PER", "Miller"), ("LOC", "river cold")]
    assert [row["text"][slice(*entity["characters"])] for entity in row["entities"]] == ["Miller", "river cold"]


def test_question_answering_extracts_answer_from_raw_text(make_finetuning_pipeline, run_predict):
    example = list(generate_questions(2))[1]
    [row] = run_predict(
        make_finetuning_pipeline("qa").finetune(),
        f"predict.text={example['question']}",
        f"predict.text_pair={example['context']}",
    )
    assert example["answers"] == {"text": [row["prediction"]], "answer_start": [row["start"]]}


GREETINGS = [f"{['Hi', 'Hello'][index % 2]}, the mill turns {index} times" for index in range(12)]
CLAUSES = [f"the mill turns {index} times, the river runs {index} miles" for index in range(12)]
KEYWORDS = ["bread", "flour", "review", "mill wheel", "content"]
CHINESE_REVIEWS = ["很好", "服务很差不会再来了", "房间很大也很干净"]


@pytest.mark.parametrize(
    ("file_name", "lines", "expected_texts"),
    [
        ("a.jsonl", ['{"text": "half \\ud83d"}'], ["half ?"]),
        ("a.txt", GREETINGS, GREETINGS),
        ("a.txt", KEYWORDS, KEYWORDS),
        ("a.txt", ["id,text", "7,the mill", "9,the river"], ["the mill", "the river"]),
        ("a.csv", CLAUSES, CLAUSES),
        ("a.csv", ["Comment", *GREETINGS], GREETINGS),
        ("a.csv", ["review", *KEYWORDS], KEYWORDS),
    ],
)
def test_predict_input_reads_text_column(run_directory, run_predict, tmp_path, file_name, lines, expected_texts):
    input_path = tmp_path / file_name
    input_path.write_text("\n".join(lines) + "\n", "utf-8")
    rows = run_predict(run_directory, f"predict.input={input_path}")
    assert [row["text"] for row in rows] == expected_texts


@pytest.mark.parametrize(
    ("file_name", "lines", "message", "column", "expected_texts"),
    [
        ("a.csv", CHINESE_REVIEWS, "line 1: this row could be a header or data", "1", CHINESE_REVIEWS),
        ("a.csv", ["Remark", *CLAUSES], "one of: Remark. If it is data", "Remark", CLAUSES),
        ("a.csv", KEYWORDS, "line 3: this row could be a header or data", "1", KEYWORDS),
        ("a.csv", GREETINGS, "one text, or 2 columns", "1", ["Hi", "Hello"] * 6),
        ("a.txt", [f"{text};ab" for text in KEYWORDS], "one text, or columns", "1", KEYWORDS),
    ],
)
def test_predict_rejects_ambiguous_input_until_column_is_set(
    run_directory, run_predict, tmp_path, file_name, lines, message, column, expected_texts
):
    input_path = tmp_path / file_name
    input_path.write_text("\n".join(lines) + "\n", "utf-8")
    with pytest.raises(SystemExit, match=message):
        run_predict(run_directory, f"predict.input={input_path}")
    rows = run_predict(run_directory, f"predict.input={input_path}", f"task.text={column}")
    assert [row["text"] for row in rows] == expected_texts


def test_matrix_output_rejects_repeated_header(run_directory, run_predict, tmp_path):
    input_path = tmp_path / "a.csv"
    input_path.write_text("id,text\n1,the mill\n" * 2)
    with pytest.raises(SystemExit, match="repeated headers, so the rows"):
        run_predict(run_directory, f"predict.input={input_path}", f"predict.output={tmp_path}/a.npy")


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".tsv", ".jsonl"])
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.lists(st.sampled_from(["text", "review", "Hi,", "a;", '"', '5"', "7", "山"]), min_size=1).map(" ".join),
        min_size=1,
    )
)
def test_predict_writes_one_output_for_each_row(run_directory, run_predict, tmp_path, suffix, texts):
    input_path = tmp_path / f"a{suffix}"
    input_rows = [{"text": text} for text in texts]
    if suffix == ".txt":
        input_path.write_text("\n".join(texts), "utf-8")
    elif suffix == ".jsonl":
        write_json_lines(input_path, input_rows)
    else:
        write_table(input_path, input_rows, delimiter="," if suffix == ".csv" else "\t")
    assert [row["text"] for row in run_predict(run_directory, f"predict.input={input_path}")] == texts


def test_csv_output_keeps_every_row_and_escapes_formulas(make_finetuning_pipeline, run_predict, tmp_path):
    input_rows = [{"id": "a", "text": "=warm(mill)"}, {"id": "b", "text": ""}, {"id": "c", "text": "the cold 山"}]
    input_path = write_table(tmp_path / "in.csv", input_rows)
    output_path = tmp_path / "out.csv"
    model_path = make_finetuning_pipeline("classify").finetune()
    run_predict(model_path, f"predict.input={input_path}", f"predict.output={output_path}")
    with output_path.open(encoding="utf-8-sig") as file:
        rows = [(row["id"], row["text"]) for row in csv.DictReader(file)]
    assert rows == [("a", "'=warm(mill)"), ("b", ""), ("c", "the cold 山")]


def test_predict_output_is_never_overwritten_or_partial(make_finetuning_pipeline, run_predict, tmp_path):
    model_path = make_finetuning_pipeline("classify").finetune()
    input_path = write_json_lines(tmp_path / "in.jsonl", [*generate_reviews(1500), {"other": 1}])
    with pytest.raises(SystemExit, match="exists"):
        run_predict(model_path, f"predict.input={input_path}", f"predict.output={input_path}")
    with pytest.raises(SystemExit, match="line 1,501: no field “text”"):
        run_predict(model_path, f"predict.input={input_path}", f"predict.output={tmp_path}/out.jsonl")
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize(
    ("task_name", "overrides", "message"),
    [
        ("regress", ["predict.text=one"], "trained on pairs"),
        ("classify", ["predict.text=one", "predict.text_pair=two"], "trained on single texts"),
        ("classify", ["predict.text=a [MASK]", "predict.mode=fill"], "no MLM head"),
        ("classify", [], "Set either predict.text"),
    ],
)
def test_predict_rejects_input_unsuited_to_model(make_finetuning_pipeline, run_predict, task_name, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_predict(make_finetuning_pipeline(task_name).finetune(), *overrides)


@torch.no_grad()
def test_hub_token_classifier_matches_transformers(real_data, run_predict, tmp_path):
    model_name = "dslim/bert-base-NER"
    data_path = str(real_data / "tasks/wnut17/emerging.test.annotated")
    task_data = TaskData.load(TaskConfig(name="tag", train=data_path, dev=data_path), tmp_path)
    sentences = [example.text for example in task_data.splits["dev"].examples[:12]]
    input_path = write_json_lines(tmp_path / "a.jsonl", [{"tokens": words} for words in sentences])
    rows = run_predict(model_name, f"predict.input={input_path}")

    model = transformers.AutoModelForTokenClassification.from_pretrained(model_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    for words, row in zip(sentences, rows, strict=True):
        encoding = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        label_ids = model(**encoding).logits[0].argmax(1).tolist()
        first_token_indices = [encoding.word_to_tokens(word_index).start for word_index in range(len(words))]
        assert row["prediction"] == [model.config.id2label[label_ids[index]] for index in first_token_indices]
    assert sum(len(row["entities"]) for row in rows) > 5
