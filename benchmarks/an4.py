"""CMU's AN4 corpus: its transcripts, and what wav2vec2 hears in its test set."""

import re
from pathlib import Path

import numpy as np

MODEL = "facebook/wav2vec2-base-960h"


def transcripts(folder: Path, part: str) -> list[str]:
    lines = (folder / f"etc/an4_{part}.transcription").read_text("utf-8-sig").splitlines()
    return [" ".join(re.sub(r"</?s>|\(.*?\)", "", line).split()) for line in lines if line.strip()]


def test_log_probs(folder: Path, cache: Path) -> tuple[list[np.ndarray], list[str]]:
    """Each test utterance's log-probabilities `[T, V]`, and the tokens. The blank is the first."""
    if not cache.exists():
        _listen(folder, cache)
    with np.load(cache) as saved:
        rows = np.split(saved["log_probs"], saved["lengths"].cumsum()[:-1])
        return rows, saved["tokens"].tolist()


def _listen(folder: Path, cache: Path) -> None:
    import soundfile
    import torch
    from tqdm import tqdm
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    processor, model = (
        Wav2Vec2Processor.from_pretrained(MODEL),
        Wav2Vec2ForCTC.from_pretrained(MODEL),
    )
    rows = []
    for name in tqdm(
        (folder / "etc/an4_test.fileids").read_text("utf-8-sig").split(), disable=None
    ):
        samples, rate = soundfile.read(next((folder / "wav").glob(f"{name}.*")))
        with torch.inference_mode():
            logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits
        rows.append(logits[0].log_softmax(-1).numpy())
    tokens = processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    np.savez(cache, log_probs=np.concatenate(rows), lengths=list(map(len, rows)), tokens=tokens)
