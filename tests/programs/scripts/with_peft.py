import sys

import record
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
AutoModelForCausalLM.from_config(config).save_pretrained("base")
base = AutoModelForCausalLM.from_pretrained("base", device_map="auto")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).train()
assert "bitsandbytes" in sys.modules  # PEFT imports it wherever it is installed.
optimizer = torch.optim.AdamW(model.parameters())

losses = []
for tokens in torch.randint(64, (5, 2, 12)):
    record.step(model)
    tokens = tokens.to(device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())

model.save_pretrained("adapter")
base = AutoModelForCausalLM.from_pretrained("base", device_map="auto")
merged = PeftModel.from_pretrained(base, "adapter").merge_and_unload()
record.results(losses=losses, logits=merged(tokens).logits)
