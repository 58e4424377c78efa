"""What Transformers makes of a folder. It runs in an environment of its own: `python theirs.py FUNCTION JSON`."""

import functools
import json
import sys
from pathlib import Path

import torch
import transformers


def load(folder, architecture=None):
    architecture = architecture or transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, loading = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    return model.eval(), sorted(map(str, (*loading["missing_keys"], *loading["unexpected_keys"])))


def save_tiny(family, folder):
    """A random model with a softmax of its own, as Transformers itself saves it."""
    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 2, "num_layers": 3, "num_decoder_layers": 1}
    sizes |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    if family == "mt5":
        model = transformers.MT5ForConditionalGeneration(transformers.MT5Config(vocab_size=48, **sizes))
    else:
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=384, **sizes))
        transformers.ByT5Tokenizer().save_pretrained(folder)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 8)
    model.save_pretrained(folder)


def save_again(name, folder):
    """As after fine-tuning there, which leaves no spiece.model."""
    for part in (transformers.AutoTokenizer.from_pretrained(name), load(name)[0]):
        part.save_pretrained(folder)


def add_tokens(name, folder, usual, special):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), load(name)[0]
    tokenizer.add_tokens(usual)
    tokenizer.add_tokens(special, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(folder)


def tokenize(folder, lines):
    """Returns the ids of each, and their text with special tokens and without."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(lines, add_special_tokens=False).input_ids
    decode = functools.partial(tokenizer.batch_decode, ids, clean_up_tokenization_spaces=False)
    return [ids, decode(), decode(skip_special_tokens=True)]


def compare(original, folder):
    """Returns the number of tensors, those that differ, and any that the folder lacks or has too many."""
    model, faults = load(folder)
    ours, theirs = model.state_dict(), load(original, type(model).__name__)[0].state_dict()
    differing = [name for name in theirs if not torch.equal(ours[name], theirs[name])]
    return {"class": type(model).__name__, "tensors": len(theirs), "differing": differing, "faults": faults}


def run_t5(folder, pairs, length):
    tokenizer, (model, faults) = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
    assert not faults, faults
    results = []
    for source, target in pairs:
        inputs, labels = (tokenizer(text, return_tensors="pt").input_ids for text in (source, target))
        greedy = model.generate(inputs, max_new_tokens=length, do_sample=False)[0]
        text = tokenizer.decode(greedy, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        logits = model(input_ids=inputs, labels=labels).logits[0].tolist()
        results.append({"ids": [inputs[0].tolist(), labels[0].tolist()], "logits": logits, "greedy": text})
    return results


def run_bert(folder, text):
    tokenizer, (model, faults) = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
    assert not faults, faults
    inputs = tokenizer(text, return_tensors="pt")
    return {"ids": inputs.input_ids[0].tolist(), "logits": [part[0].tolist() for part in model(**inputs).to_tuple()]}


if __name__ == "__main__":
    with torch.no_grad():
        Path("theirs.json").write_text(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
