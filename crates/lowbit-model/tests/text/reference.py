"""Answers questions about folders with transformers: a JSON list on standard input, and one on standard output."""

import json
import sys

from jinja2 import TemplateError
from transformers import AutoTokenizer


def chat(tokenizer, question):
    arguments = {"add_generation_prompt": True, **json.loads(question["options"])}
    messages = json.loads(question["messages"])
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
    except (TemplateError, TypeError, ValueError):
        return None
    return [text, tokenizer.apply_chat_template(messages, return_dict=False, **arguments)]


def answer(question):
    tokenizer = AutoTokenizer.from_pretrained(question["folder"])
    tokens = [tokenizer.encode(text) for text in question["texts"]]
    return {
        "markup": tokens,
        "documents": [tokenizer.encode(text, split_special_tokens=True) for text in question["texts"]],
        # After a word, so that no leading space is dropped.
        "decoded": [tokenizer.decode([question["word"], *ids], skip_special_tokens=True) for ids in tokens],
        "chats": [chat(tokenizer, each) for each in question["chats"]],
    }


json.dump([answer(question) for question in json.load(sys.stdin)], sys.stdout)
