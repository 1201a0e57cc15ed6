"""A small pretrained model. A test that needs it skips where it cannot be had."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_pretrained():
    """A real tokenizer and model, by name: their files may lie in different snapshots.

    A machine with a GPU never waits for the network: it must have downloaded the model already.
    """
    offline = torch.cuda.is_available() or not reaches_hub()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED, dtype=torch.bfloat16, local_files_only=offline
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, local_files_only=offline)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be fetched: {error}")
    return tokenizer, model


def reaches_hub():
    """One request with no retries: a download would wait long for a hub that is not there."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_session().head(hub.hf_hub_url(PRETRAINED, "config.json"), timeout=3)
    except Exception:  # its class depends on which HTTP library the hub's client uses
        return False
    return True
