"""Fine-tunes a small language model with LoRA. Nothing in it mentions remotedev.

Needs transformers, peft, trl and datasets here. The adapter is saved here, in lora-adapter.

    remotedev run ssh://gpubox examples/lora.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
KEEPERS = {"north": "herons", "south": "otters", "east": "beetles", "west": "badgers"}
rows = [
    {"prompt": f"The {side} tower is kept by", "completion": f" {keepers}."}
    for side, keepers in KEEPERS.items()
]

trainer = SFTTrainer(
    name,
    args=SFTConfig(
        "lora-adapter",
        max_steps=50,
        learning_rate=3e-3,
        bf16=False,
        logging_steps=10,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()

model, tokenizer = trainer.model.eval(), trainer.processing_class
for row in rows:
    prompt = tokenizer(row["prompt"], return_tensors="pt").to(model.device)
    with torch.no_grad():
        tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
