"""FLAN-T5 gives a NaN loss in float16, on any sentence. The guard names the projection that overflows.

Run it with `python examples/flan_t5_fp16.py`. It needs `transformers`, and downloads google/flan-t5-small (300 MB).
"""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import sapwood as sw

NAME = "google/flan-t5-small"


def find(core_dir="cores"):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).eval()
    text = "translate English to German: The house is wonderful."
    batch = tokenizer(text, text_target="Das Haus ist wunderbar.", return_tensors="pt")

    @sw.Guard(model, core_dir=core_dir)
    def evaluate(batch):
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.float16):
            return model(**batch).loss

    try:
        evaluate(batch)
    except sw.NonFiniteError as error:
        return error.finding
    return None


if __name__ == "__main__":
    print(find() or "The loss is finite.")
