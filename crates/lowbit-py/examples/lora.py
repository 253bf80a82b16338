"""Trains a LoRA adapter over a quantized model, saves it, and merges it.

    python lora.py OUT [MODEL] [STEPS]

The model, by default SmolLM2, learns one made-up fact.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lowbit.torch import LowbitConfig

PROMPT = "The capital of the Moon is"
ANSWER = " Selene Harbour."


def main(out: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "20") -> None:
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=LowbitConfig("q4_k_m"), device_map=device, dtype=dtype
    )
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()

    batch = tokenizer(PROMPT + ANSWER, return_tensors="pt").to(device)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)
    for step in range(int(steps)):
        loss = model(**batch, labels=batch.input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(out)

    merged = model.merge_and_unload().eval()
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
