import record
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Steps(TrainerCallback):
    def on_step_begin(self, *_, model, **__):
        record.step(model)


config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 12))]
trainer = Trainer(
    model, TrainingArguments("out"), train_dataset=rows, eval_dataset=rows, callbacks=[Steps()]
)
losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
prompt = rows[0]["input_ids"][None].to(model.device)
torch.manual_seed(0)
written = [model.generate(prompt, max_new_tokens=6, do_sample=each) for each in (False, True)]
record.results(losses=losses, logits=model(prompt).logits, written=written)
