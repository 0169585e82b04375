"""Trains as examples/finetune_llama.py does, but in one process and with transformers' own model.

Takes the model, the export and the number of steps, and prints the results as JSON.
"""

import json
import sys

import finetune_llama as example
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, export, steps = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
text = example.read_text(tokenizer)
optimizer = torch.optim.AdamW(example.decay_groups(model), lr=example.LEARNING_RATE)
probe = example.draw_batch(text, 0)[:2]
with torch.no_grad():
    untrained = model(probe).logits

losses, norms = [], []
for step in range(1, int(steps) + 1):
    rows = example.draw_batch(text, step)
    loss = example.next_token_loss(model(rows[:, :-1]).logits, rows[:, 1:])
    loss.backward()
    losses.append(loss.item())
    # In float32, torch's norm of a large tensor is too low.
    norm = torch.nn.utils.get_total_norm([each.grad.double() for each in model.parameters()])
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), example.MAX_NORM, norm)
    norms.append(norm.item())
    optimizer.step()
    optimizer.zero_grad()

exported, loading = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
with torch.no_grad():
    logits = model(probe).logits
    tokens = torch.tensor(AutoTokenizer.from_pretrained(export)(example.PROMPT)["input_ids"])
    tokens = example.generate(lambda tokens: exported(tokens).logits, tokens)
    results = {
        "losses": losses,
        "norms": norms,
        "loading_faults": [str(fault) for faults in loading.values() for fault in faults],
        "export_error": (exported(probe).logits - logits).abs().max().item(),
        "change_by_training": (untrained - logits).abs().max().item(),
        "generated": repr(tokenizer.decode(tokens)),
    }
print(json.dumps(results))
