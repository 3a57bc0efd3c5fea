"""Builds a language model on a worker, and generates text there in one call.

Needs transformers at both ends. The weights never cross the link.

    python examples/remote_module.py [ssh://gpubox/cuda:0]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import remotedev

NAME = "distilbert/distilgpt2"

dev = remotedev.RemoteDevice(sys.argv[1] if sys.argv[1:] else remotedev.spawn("worker1").name)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The old lighthouse was built", return_tensors="pt")

model = dev.create(AutoModelForCausalLM.from_pretrained, NAME)
tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False).cpu()

print(repr(tokenizer.decode(tokens[0])))
print(dev.stats())
