"""The arguments that the client examples share."""

import argparse
import os

from openai import OpenAI


def connect(description):
    """A client, and the name of the model."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="harmony-guard-standin")
    args = parser.parse_args()
    api_key = os.environ.get("OPENAI_API_KEY", "unused")
    return OpenAI(base_url=args.base_url, api_key=api_key), args.model
