import torch
from transformers import AutoModel, AutoTokenizer

import rlsched

name = "google-bert/bert-base-uncased"
tokens = AutoTokenizer.from_pretrained(name)("Hello.", padding="max_length", max_length=128, return_tensors="pt")
model = torch.compile(AutoModel.from_pretrained(name), backend="rlsched", options={"trials": 16})
with torch.no_grad():
    print(model(**tokens).last_hidden_state.shape, rlsched.report(model), sep="\n")
