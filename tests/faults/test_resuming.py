"""What a resumed run may change, and what it is told when it may not."""

import json
from pathlib import Path

import pytest

from tests.support import stored_bytes

TUNE = "finetune -m model.gguf -f text.txt -c 32 -val-split 0.2 --eval-every 2 --checkpoint-every 2 --json"


def test_patience_may_be_added_and_keeps_the_best_from_then_on(nbllm):
    line = f"{TUNE} -lr 2e-2 --log log.jsonl -o out.gguf"
    nbllm(f"{line} --steps 4")
    result = json.loads(nbllm(f"{line} --steps 400 --resume --patience 2").stdout)
    lines = map(json.loads, Path("log.jsonl").read_text().splitlines())
    losses = {x["after_step"]: x["val_loss"] for x in lines if x.get("after_step", 0) >= 4}
    assert (result["status"], result["best_step"]) == ("early_stopped", min(losses, key=losses.get))
    nbllm(f"{TUNE} -lr 2e-2 --steps {result['best_step']} -o best.gguf")
    assert stored_bytes("out.gguf") == stored_bytes("best.gguf")


def test_the_best_weights_are_never_those_of_a_step_that_was_not_kept(nbllm):
    line = f"{TUNE} -lr 1e-2 -val-split 0.8 -o out.gguf"  # so little to train on that it soon overfits
    passed = json.loads(nbllm(f"{line} --steps 120 --no-keep-best").stdout)["best_step"]
    assert 0 < passed < 120
    for steps in (122, 124):
        result = json.loads(nbllm(f"{line} --steps {steps} --resume --keep-best").stdout)
        assert result["best_step"] in (0, 120, 122, 124)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: bytes(len(x)), lambda x: b""])
def test_a_damaged_checkpoint_gets_advice_that_fits_one(nbllm, damage):
    nbllm(f"{TUNE} --steps 2 -o out.gguf")
    latest = Path("out.gguf.checkpoints/latest.checkpoint")
    latest.write_bytes(damage(latest.read_bytes()))
    message = nbllm(f"{TUNE} --steps 2 -o out.gguf --resume", code=1).stderr
    assert f"To start afresh, delete {latest}." in message
    assert "ownload" not in message
    assert "Hugging Face" not in message


def test_one_more_epoch_of_an_adapter_points_to_lora(nbllm):
    nbllm(f"{TUNE} --lora-rank 2 -epochs 1 -o out.gguf")
    assert (
        "an adapter with --lora"
        in nbllm(f"{TUNE} --lora-rank 2 -epochs 2 -o out.gguf --resume", code=1).stderr
    )
