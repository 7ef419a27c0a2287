from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from bertmill.config.loading import load_configs
from bertmill.distributed.device import DeviceSetup
from bertmill.models.config import EncoderConfig
from bertmill.training import batching


def determine_limit_on_gpu(monkeypatch, gigabytes):
    [config] = load_configs(["model=bert_large"])
    device_setup = replace(DeviceSetup.from_config(config.train), device=torch.device("cuda"), precision="bf16")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 10**9))
    encoder_config = EncoderConfig.from_model_config(config.model, 30_000)
    return batching.determine_max_tokens(device_setup, encoder_config, 0, gradient_checkpointing=False), device_setup


def test_small_gpu_gets_every_example_in_a_micro_batch(monkeypatch):
    max_tokens, device_setup = determine_limit_on_gpu(monkeypatch, gigabytes=6)
    lengths = np.array([20, 300, 512, 512])
    partitions = batching.partition_batch(lengths, max_tokens, device_setup.context)
    assert np.concatenate([lengths[partition] for partition in partitions]).tolist() == lengths.tolist()


def test_token_limit_is_that_of_smallest_gpu(monkeypatch):
    small_limit, _ = determine_limit_on_gpu(monkeypatch, gigabytes=16)
    assert determine_limit_on_gpu(monkeypatch, gigabytes=80)[0] > small_limit
    monkeypatch.setattr(batching, "all_reduce_max", lambda values, _: [max(*values, -small_limit)])
    assert determine_limit_on_gpu(monkeypatch, gigabytes=80)[0] == small_limit
