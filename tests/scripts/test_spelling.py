"""sft_train.py --spell_answers"""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

import trierl
from tests.helpers import GRPO, QUIET, ROOT, error_of, run_script, tiny_model

TEXTS = ["abcdefghijkl lkjihgfedcba é 名前 two words"] * 9


def learnt_tokenizer(kind):
    core = kind()
    core.train_from_iterator(TEXTS, vocab_size=400, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")


@pytest.mark.parametrize("kind", [ByteLevelBPETokenizer, SentencePieceBPETokenizer])
@pytest.mark.parametrize("answer", ["lkjihgfedcba", "two words", "é 名前", "two<end>words"])
def test_a_spelled_answer_is_the_same_text_in_single_characters(kind, answer):
    tokenizer = learnt_tokenizer(kind)
    renderer = trierl.Renderer(tokenizer, [tokenizer.eos_token_id])
    usual, spelled = (renderer.written_samples(["two"], [answer], x)[0] for x in (False, True))
    assert spelled.prompt_ids == usual.prompt_ids
    assert tokenizer.decode(spelled.completion_ids) == tokenizer.decode(usual.completion_ids)
    pieces = tokenizer.convert_ids_to_tokens(list(spelled.completion_ids))
    assert {piece for piece in pieces if len(piece) > 1} == {"<end>"}
    assert len(spelled.completion_ids) > len(usual.completion_ids)


def test_later_runs_leave_room_for_spelled_answers(capsys):
    tokenizer = learnt_tokenizer(ByteLevelBPETokenizer)
    for part in (tokenizer, tiny_model("llama", vocab_size=len(tokenizer))):
        part.save_pretrained("model")
    Path("names.txt").write_text("\n".join(["abcdefghijkl", *"abcdefghijklmnop"]))
    tiny = f"{QUIET} --max_steps 1 --batch_size 2 --eval_interval 0 --data names.txt --output_dir"
    run_script("sft_train.py", tiny, "plain --model_name model")
    run_script("sft_train.py", tiny, "sft --model_name model --spell_answers")
    run_script(GRPO, tiny, "rl --sft_model_path sft")
    run_script("sft_train.py", tiny, "more --model_name rl")
    run_script("sft_train.py", tiny, "off --model_name rl --no-spell_answers")
    copy = Path(shutil.copy(ROOT / GRPO, "mine.py")).resolve()
    run_script(copy, tiny, "copy --sft_model_path sft")
    runs = ("plain", "sft", "rl", "more", "off", "copy")
    saved = [json.loads(Path(run, "final/trierl.json").read_text()) for run in runs]
    assert [x["max_new_tokens"] for x in saved] == [10, 13, 13, 13, 10, 13]
    assert "one turn" in error_of(capsys, "sft_train.py", QUIET, "--task taxi --spell_answers")
